"""One rank's step on real tensors and torch's fake process group, beside DDP's and FSDP2's.

    python benchmarks/one_gpu.py --model 8b               on the GPU, as one of 8 ranks
    python benchmarks/one_gpu.py --ranks 1024
    python benchmarks/one_gpu.py --model tiny --rounds 1  on a CPU, to see that it runs

Every contender trains a Llama in bfloat16, on one row of tokens, with fused AdamW and clipping.
Nothing is sent, so this shows what a rank's own kernels, copies and waits for the device cost.
"""

import contextlib
import gc
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import contenders
import counts
import instruments
import tables
import torch
import workloads
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import metaopt

UPDATES = 3


_LLAMA_3 = {"vocabulary": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {
    "tiny": (partial(workloads.llama, 64, 128, 2), 32),
    "1b": (partial(workloads.llama, 2048, 8192, 16, tie_word_embeddings=True, **_LLAMA_3), 4096),
    "8b": (partial(workloads.llama, 4096, 14336, 32, **_LLAMA_3), 1024),
}
"""The shapes of Llama 3.2 1B and of Llama 3.1 8B, each with the length of its row."""


def ddp(model: nn.Module) -> contenders.Contender:
    wrapped = DistributedDataParallel(model, **contenders.DDP)
    wrapped.register_comm_hook(None, counts.all_reduce)
    return contenders.plain(wrapped)


BUILDERS = {
    "DDP": ddp,
    "FSDP2": partial(contenders.fsdp2, stage=3),
    **{contenders.our_name(stage): partial(contenders.ours, stage=stage) for stage in range(4)},
}


@contextlib.contextmanager
def device_waits() -> Iterator[list[warnings.WarningMessage]]:
    """One entry for each time that the host waits until the GPU's stream is empty."""
    on_gpu = torch.cuda.is_available()
    set_mode = torch.cuda.set_sync_debug_mode if on_gpu else lambda _: None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        set_mode("warn")
        try:
            yield caught
        finally:
            set_mode("default")


def measure(build: contenders.Builder, name: str, rounds: int) -> dict[str, float] | None:
    """`None` if it does not fit."""
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.suppress(torch.OutOfMemoryError):
        return _measure(build, *MODELS[name], rounds)
    return None


def _measure(
    build: contenders.Builder, layers: Callable[[], nn.Module], length: int, rounds: int
) -> dict[str, float]:
    device = metaopt.init().device
    floor, _ = instruments.held_and_peak()
    with device:
        model = layers().bfloat16()
    batch = [each.to(device) for each in workloads.tokens(torch.Generator(), 1, length)]
    step = partial(build(model).step, [batch])
    repeat(step)
    instruments.held_and_peak()
    times = [instruments.timed(partial(repeat, step)) / UPDATES for _ in range(rounds)]
    _, peak = instruments.held_and_peak()
    with device_waits() as waits:
        step()
    return {"ms": statistics.median(times), "peak": peak - floor, "waits": len(waits)}


def repeat(step: Callable[[], object]) -> None:
    """Several in a row, so that a host that runs ahead of the device gains from it."""
    for _ in range(UPDATES):
        step()


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--ranks", type=int, default=counts.FEW)
    parser.add_argument("--model", choices=MODELS, default="1b")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with counts.rehearsal(args.ranks):
        figures = {name: measure(each, args.model, args.rounds) for name, each in BUILDERS.items()}
        instruments.publish(args, figures, tables.one_gpu)


if __name__ == "__main__":
    main()
