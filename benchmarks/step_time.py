"""Step time, traffic and optimizer state of metaopt and its peers, interleaved in one run.

    launch/torchrun.sh 2 benchmarks/step_time.py     beside DDP, FSDP2 and DeepSpeed ZeRO
    launch/python.sh benchmarks/step_time.py         beside a plain loop, and timm's LARS

The peers need `pip install deepspeed ninja` and `pip install --no-deps timm`.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import contenders
import torch

import metaopt

WARM_UP = 3

SEVERAL_RANKS = {
    "no communication": contenders.plain,
    "DDP": contenders.ddp,
    "metaopt data parallel": contenders.ours,
    "metaopt stage 1": partial(contenders.ours, stage=1),
    "metaopt stage 2": partial(contenders.ours, stage=2),
    "metaopt stage 3": partial(contenders.ours, stage=3),
    "FSDP2 stage 2": partial(contenders.fsdp2, stage=2),
    "FSDP2 stage 3": partial(contenders.fsdp2, stage=3),
    "DeepSpeed ZeRO-1": partial(contenders.zero, stage=1),
    "DeepSpeed ZeRO-2": partial(contenders.zero, stage=2),
    "DeepSpeed ZeRO-3": partial(contenders.zero, stage=3),
}
ONE_RANK = {
    "plain loop": partial(contenders.plain, clip=False),
    "metaopt, no toggle": partial(contenders.ours, clip=False),
}
RATIOS = [
    ("metaopt data parallel", "DDP"),
    ("metaopt stage 1", "DDP"),
    ("metaopt stage 1", "DeepSpeed ZeRO-1"),
    ("metaopt stage 1", "no communication"),
    ("metaopt stage 2", "DeepSpeed ZeRO-2"),
    ("metaopt stage 2", "FSDP2 stage 2"),
    ("metaopt stage 3", "DeepSpeed ZeRO-3"),
    ("metaopt stage 3", "FSDP2 stage 3"),
    ("metaopt, no toggle", "plain loop"),
    ("metaopt LARS update", "timm LARS update"),
]


class Stopwatch:
    def __init__(self, cluster: metaopt.Cluster) -> None:
        self.cluster = cluster
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.sent: dict[str, list[int]] = defaultdict(list)

    def measure(self, name: str, call: Callable[[], object]) -> object:
        """From when all ranks start until the last has finished."""
        self._settle()
        sent = loopback_bytes()
        self._settle()
        start = time.perf_counter()
        result = call()
        self._settle()
        self.seconds[name].append(time.perf_counter() - start)
        self.sent[name].append(loopback_bytes() - sent)
        return result

    def milliseconds(self, name: str) -> list[float]:
        """The three quartiles."""
        return [1000 * q for q in statistics.quantiles(self.seconds[name][WARM_UP:], n=4)]

    def megabytes(self, name: str) -> float:
        return statistics.median(self.sent[name][WARM_UP:]) / 1e6

    def _settle(self) -> None:
        if self.cluster.device.type == "cuda":
            torch.cuda.synchronize()
        self.cluster.barrier()


def loopback_bytes() -> int:
    counter = Path("/sys/class/net/lo/statistics/tx_bytes")
    return int(counter.read_text()) if counter.exists() else 0


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = [value for state in optimizer.state.values() for value in state.values()]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)


def race_steps(watch: Stopwatch, builders: dict, rounds: int) -> dict[str, str]:
    """Take one step of each in turn, on the same batch. Returns the last columns of the table."""
    cluster = watch.cluster
    field = {
        name: build(contenders.transformer(cluster.device)) for name, build in builders.items()
    }
    batches, order, losses = torch.Generator().manual_seed(cluster.rank), random.Random(0), {}
    for _ in range(WARM_UP + rounds):
        # Few distinct tokens, so that there is something to learn and a wrong update shows.
        tokens = torch.randint(64, (2, 129), generator=batches).to(cluster.device)
        for name in order.sample(list(field), len(field)):  # No one always inherits a warm cache.
            losses[name] = watch.measure(name, partial(field[name].step, tokens)).item()
    columns = {}
    for name, contender in field.items():
        state = cluster.gather(torch.tensor(state_bytes(contender.optimizer))).max() / 1e6
        columns[name] = (
            f"{watch.megabytes(name):.2f} | {state:.1f} | {cluster.mean(losses[name]):.4f}"
        )
    return columns


def race_lars(watch: Stopwatch, rounds: int) -> dict[str, str]:
    """All of `step()`, which for us includes the check for inf and NaN."""
    models = [contenders.transformer(watch.cluster.device) for _ in range(2)]
    sgd = torch.optim.SGD(models[0].parameters(), lr=2.0, momentum=0.9)
    _, ours = metaopt.compose(models[0], sgd, metaopt.DistributedStrategy(lars=True, strict=True))
    timm = contenders.timm_lars()(models[1].parameters(), 2.0, 0.9, weight_decay=0.0005)
    field = {"metaopt LARS update": (models[0], ours), "timm LARS update": (models[1], timm)}
    for seed in range(WARM_UP + rounds):
        for name, (model, optimizer) in field.items():
            torch.manual_seed(seed)
            # Both get gradients that outlive the step, so that neither pays for freeing them.
            gradients = [torch.randn_like(p) for p in model.parameters()]
            for p, gradient in zip(model.parameters(), gradients, strict=True):
                p.grad = gradient
            watch.measure(name, optimizer.step)
    for mine, theirs in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=1e-3)
    return {
        name: f" | {state_bytes(optimizer) / 1e6:.1f} | " for name, (_, optimizer) in field.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    args = parser.parse_args()
    cluster = metaopt.init()
    torch.set_num_threads(1)

    watch = Stopwatch(cluster)
    builders = ONE_RANK if cluster.world_size == 1 else SEVERAL_RANKS
    builders = {k: v for k, v in builders.items() if any(part in k for part in args.only)}
    columns = race_steps(watch, builders, args.rounds)
    if cluster.world_size == 1:
        columns |= race_lars(watch, args.rounds)

    cluster.print(f"\n{cluster}, torch {torch.__version__}, {args.rounds} rounds\n")
    cluster.print("| Contender | Median ms | Quartiles | MB sent | MB of state | Last loss |")
    cluster.print("|---|--:|--:|--:|--:|--:|")
    for name, rest in columns.items():
        low, median, high = watch.milliseconds(name)
        cluster.print(f"| {name} | {median:.1f} | {low:.0f}–{high:.0f} | {rest} |")
    cluster.print("\n| Ours | Against | Ratio of medians |\n|---|---|--:|")
    for ours, peer in RATIOS:
        if ours in columns and peer in columns:
            ratio = watch.milliseconds(ours)[1] / watch.milliseconds(peer)[1]
            cluster.print(f"| {ours} | {peer} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
