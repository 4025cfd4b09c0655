"""How `compose`, a step, `save` and `load` grow with the parameters, and with the tensors.

launch/torchrun.sh 2 benchmarks/scaling.py
"""

import statistics
from collections.abc import Callable
from functools import partial

import contenders
import instruments
import tables
import torch
from workloads import WORKLOADS, Workload, small_tensors, vectors

import metaopt

PAIRS = {
    "tensors": tuple(
        Workload(f"{count:,} small tensors", partial(small_tensors, count), vectors)
        for count in (500, 5000)
    ),
    "parameters": (WORKLOADS["transformer"], WORKLOADS["large"]),
}


def cost(call: Callable[[], object], floor: float) -> list[float]:
    """Milliseconds, and the peak in megabytes above `floor`."""
    instruments.held_and_peak()
    milliseconds = instruments.timed(call)
    return [milliseconds, *instruments.most_of_any_rank(instruments.held_and_peak()[1] - floor)]


def life(workload: Workload) -> dict[str, list[float]]:
    """Of one run at stage 1."""
    device, made = metaopt.init().device, []
    floor, _ = instruments.held_and_peak()
    model, window = workload.model(device), [workload.batch(torch.Generator(), device)]
    costs = {"compose": cost(lambda: made.append(contenders.ours(model, stage=1)), floor)}
    step = partial(made[0].step, window)
    step()
    costs["step"] = cost(step, floor)
    with instruments.shared_folder() as folder:
        for call in (metaopt.save, metaopt.load):
            costs[call.__name__] = cost(partial(call, folder, model, made[0].optimizer), floor)
    return costs


def medians(lives: list[dict[str, list[float]]]) -> dict[str, list[float]]:
    """The peak is the first life's, since later ones reuse small objects' freed memory."""
    return {
        key: [statistics.median(each[key][0] for each in lives), peak]
        for key, (_, peak) in lives[0].items()
    }


def count_collectives(workload: Workload) -> list[int]:
    """With the buckets that they serve."""
    device = metaopt.init().device
    contender = contenders.ours(workload.model(device), stage=1)
    step = partial(contender.step, [workload.batch(torch.Generator(), device)])
    return [instruments.collectives(step)[0], len(contender.optimizer._job.reducer.layout())]


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    life(Workload("", partial(small_tensors, 2), vectors))  # This one pays for imports and caches.

    figures = {}
    for kind, pair in PAIRS.items():
        rounds = [[life(workload) for workload in pair] for _ in range(args.rounds)]
        figures[kind] = [
            {"title": each.title, "costs": medians(lives), "calls": count_collectives(each)}
            for each, lives in zip(pair, zip(*rounds, strict=True), strict=True)
        ]
    instruments.publish(args, figures, tables.scaling)


if __name__ == "__main__":
    main()
