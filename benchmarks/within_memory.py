"""What `fused_loss`, `memory_gb` and `batch_sampler` achieve, and stage 3 in FSDP2's memory.

    launch/torchrun.sh 2 benchmarks/within_memory.py

A peak is that of the bytes in torch's allocator on a CPU. `benchmarks/run.py` runs it on two
hosts, with a link of 1 Gbit/s.
"""

import contextlib
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import contenders
import instruments
import numpy as np
import tables
import torch
import torch.nn.functional as F
import workloads
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import metaopt
from metaopt.cluster.even_batches import EvenBatches

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.measure import over_sockets, tensor_bytes, tensor_peak

MICRO_BATCHES, ROWS, LENGTH, ROUNDS = 8, 2, 128, 3

Step = Callable[[torch.Tensor], object]


def head_peaks() -> list[int]:
    """Of a head and its loss, weights included: fused, and with whole logits."""
    hidden, labels = torch.randn(4096, 256, requires_grad=True), torch.randint(128_000, (4096,))

    def peak(**fields: bool) -> int:
        head, strategy = nn.Linear(256, 128_000, bias=False), metaopt.DistributedStrategy(**fields)
        metaopt.compose(head, None, strategy)[0].requires_grad_()
        used = tensor_peak(lambda: F.cross_entropy(head(hidden), labels).backward())
        return head.weight.nbytes + used

    return [peak(fused_loss=True), peak()]


def ours(memory: float, **fields: object) -> Step:
    """It takes the whole window as one batch, and slices it as memory needs."""
    model = workloads.llama()
    fields |= {"amp": instruments.has_bfloat16(), "memory_gb": memory / 1e9}
    strategy = metaopt.DistributedStrategy(auto=True, **fields)
    with over_sockets():
        _, optimizer = metaopt.compose(model, contenders.adamw(model), strategy)
    return lambda ids: optimizer.train_batch({"input_ids": ids}, ids)


def fsdp2(reshards: bool, syncs: bool) -> Step:
    """Weights travel in bfloat16 where it is fast, and gradients in float32, as ours do."""
    model = workloads.llama()
    dtype = torch.bfloat16 if instruments.has_bfloat16() else None
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=policy, reshard_after_forward=reshards)
    optimizer = contenders.adamw(model)

    def step(ids: torch.Tensor) -> None:
        for index, part in enumerate(ids.chunk(MICRO_BATCHES), 1):
            model.set_requires_gradient_sync(syncs or index == MICRO_BATCHES)
            model.set_reshard_after_backward(reshards or index == MICRO_BATCHES)
            (model(part, labels=part).loss / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def tokens(rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(metaopt.init().rank)
    return workloads.tokens(generator, rows, LENGTH)[0]


def peak_of(step: Step, ids: torch.Tensor, before: int) -> float:
    held = tensor_bytes() - before
    return instruments.most_of_any_rank(held + tensor_peak(partial(step, ids)))[0]


def window(build: Callable[[], Step]) -> dict:
    before, ids = tensor_bytes(), tokens(MICRO_BATCHES * ROWS)
    (step := build())(ids)
    peak = peak_of(step, ids, before)
    return {"peak": peak, "ms": [instruments.timed(partial(step, ids)) for _ in range(ROUNDS)]}


def windows() -> dict[str, list[dict]]:
    """For each of FSDP2's ways to run a window, ours with that one's peak as its limit."""
    stage_3 = {"sharding": True, "sharding_configs": {"stage": 3}}
    found = {}
    for name, settings in {
        "frees its weights and gradients": (True, True),
        "keeps its weights": (False, True),
        "keeps both": (False, False),
    }.items():
        theirs = window(partial(fsdp2, *settings))
        found[name] = [window(partial(ours, theirs["peak"], **stage_3)), theirs]
    return found


def growing_batches(limit: float = 450e6) -> list[float]:
    """The peaks over the limit, for batches of 3 to 30 rows."""
    before, step = tensor_bytes(), ours(limit)
    return [peak_of(step, tokens(rows), before) / limit for rows in (3, 30, 6, 12, 20, 30)]


def fullest_rank(ranks: int = 64, batch_size: int = 8, windows: int = 50) -> list[float]:
    """Over the mean or the costliest item, at its worst: evenly dealt, and as a sampler deals."""
    costs = np.random.default_rng(0).lognormal(5, 1, ranks * batch_size * windows).round()
    even = [list(EvenBatches(costs, batch_size, rank, ranks, False, 0)) for rank in range(ranks)]
    plain = np.arange(len(costs)).reshape(windows, batch_size, ranks).transpose(2, 0, 1)

    def fullest(batches: tuple) -> float:
        loads = [costs[batch] for batch in batches]
        best = max(statistics.mean(map(sum, loads)), *map(max, loads))
        return max(map(sum, loads)) / best

    return [max(map(fullest, zip(*dealt, strict=True))) for dealt in (even, plain)]


def main() -> None:
    args = instruments.parser_for(__doc__).parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        figures = {"windows": windows(), "growing": growing_batches(), "head": head_peaks()}
    instruments.publish(args, figures | {"fullest": fullest_rank()}, tables.within_memory)


if __name__ == "__main__":
    main()
