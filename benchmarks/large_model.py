"""A Llama of 1 GB at stage 3: a rank's peak memory in each phase, and the cost of loading.

    launch/torchrun.sh 3 benchmarks/large_model.py              memory, and bytes read
    launch/torchrun.sh 2 benchmarks/large_model.py --rounds 9   time to load

It needs Linux, and 5 GB in the temporary folder.
"""

import contextlib
import gc
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import contenders
import instruments
import tables
import torch
import transformers
import workloads
from transformers import AutoConfig, AutoModelForCausalLM

import metaopt

VOCABULARY = 16_000
"""The embedding is then 1.3 times a block, about as in a Llama of 70B."""
SLACK = 1.25
UPDATES = 2


def publish_model(folder: Path, width: int, depth: int, batch: workloads.Batch) -> dict[str, float]:
    """Collective. Rank 0 saves a model. Returns the megabytes of its parts."""
    sizes = [{}]
    if metaopt.init().is_main:
        torch.manual_seed(0)
        model = workloads.llama(width, width * 11 // 4, depth, VOCABULARY * width // 1024)
        model.save_pretrained(folder, max_shard_size="300MB")
        sizes[0] = {
            "weights": sum(p.nbytes for p in model.parameters()) / 1e6,
            "block": sum(p.nbytes for p in model.model.layers[0].parameters()) / 1e6,
            "activations": activations(model, batch) / 1e6,
        }
    torch.distributed.broadcast_object_list(sizes)
    return sizes[0]


def activations(model: torch.nn.Module, batch: workloads.Batch) -> int:
    """The bytes, other than weights, that one process keeps for backward."""
    kept = {}

    def note(tensor: torch.Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        workloads.loss_of(model, tuple(tensor.cpu() for tensor in batch))
    for parameter in model.parameters():
        kept.pop(parameter.data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())


def load(folder: Path) -> tuple[torch.nn.Module, metaopt.ComposedOptimizer]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    strategy = metaopt.DistributedStrategy(
        sharding=True, sharding_configs={"stage": 3}, gradient_clip=True, strict=True
    )
    return metaopt.compose(model, contenders.adamw(model), strategy, weights=folder)


def train(model: torch.nn.Module, optimizer: metaopt.ComposedOptimizer, batch) -> None:
    for _ in range(UPDATES):
        optimizer.minimize(workloads.loss_of(model, batch))


@torch.no_grad()
def logits(model: torch.nn.Module, batch: workloads.Batch) -> torch.Tensor:
    return model(batch[0][:1, :8].to(model.device)).logits.cpu()


def bytes_read() -> int:
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def life(folder: Path, batch: workloads.Batch) -> dict:
    """Each phase's peak above the idle size, and what loading reads, in megabytes."""
    peaks, (idle, _) = {}, instruments.held_and_peak()

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        instruments.held_and_peak()
        yield
        (peaks[name],) = instruments.most_of_any_rank(instruments.held_and_peak()[1] - idle)

    with phase("load"):
        before = bytes_read()
        model, optimizer = load(folder / "model")
        (read,) = instruments.most_of_any_rank((bytes_read() - before) / 1e6)
    with phase("train"):
        train(model, optimizer, batch)
    with phase("save"):
        metaopt.save(folder / "checkpoint", model, optimizer)
    trained = logits(model, batch)

    del model, optimizer
    gc.collect()
    with phase("resume"):
        model, optimizer = load(folder / "model")
        metaopt.load(folder / "checkpoint", model, optimizer)
    with phase("export"):
        metaopt.save_pretrained(model, folder / "export")

    if metaopt.init().is_main:
        exported = AutoModelForCausalLM.from_pretrained(folder / "export")
        torch.testing.assert_close(logits(exported, batch), trained, rtol=0, atol=1e-4)
    return {"peaks": peaks, "read": read}


def memory(width: int, depth: int, batch: workloads.Batch) -> dict:
    ranks = metaopt.init().world_size
    for shape in [(64, 2), (width, depth)]:  # The first pays for imports and caches.
        with instruments.shared_folder() as folder:
            sizes = publish_model(folder / "model", *shape, batch)
            figures = life(folder, batch)
    share, blocks = sizes["weights"] / ranks, 2 * sizes["block"]
    # AdamW has two moments. While weights load, there is nothing else yet.
    bounds = dict.fromkeys(figures["peaks"], SLACK * 4 * share + sizes["activations"] + blocks)
    bounds["load"] = SLACK * share + blocks
    return {"ranks": ranks, **sizes, **figures, "bounds": bounds}


def times(width: int, depth: int, batch: workloads.Batch, rounds: int) -> dict[str, list[float]]:
    """The files are in the page cache."""
    cluster, kept = metaopt.init(), []

    def one_process(folder: Path) -> None:
        if cluster.is_main:  # from_pretrained only maps the files, so the copy is what reads them.
            model = AutoModelForCausalLM.from_pretrained(folder)
            kept.extend([model, *(p.to(cluster.device, copy=True) for p in model.parameters())])

    calls = {"compose": lambda folder: kept.append(load(folder)), "from_pretrained": one_process}
    figures = {name: [] for name in calls}
    with instruments.shared_folder() as folder:
        publish_model(folder, width, depth, batch)
        for _ in range(1 + rounds):
            for name, call in calls.items():
                figures[name].append(instruments.timed(partial(call, folder)))
                kept.clear()
                gc.collect()
    return {name: each[1:] for name, each in figures.items()}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=0, help="time that many loads instead")
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 64")
    parser.add_argument("--depth", type=int, default=17)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    cluster = metaopt.init()
    tokens = workloads.tokens(torch.Generator().manual_seed(cluster.rank), rows=1, length=64)
    batch = tuple(tensor.to(cluster.device) for tensor in tokens)

    if args.rounds:
        instruments.publish(args, times(args.width, args.depth, batch, args.rounds), tables.loading)
    else:
        instruments.return_freed_memory_at_once()
        figures = memory(args.width, args.depth, batch)
        instruments.publish(args, figures, lambda figures: tables.large_model([figures]))


if __name__ == "__main__":
    main()
