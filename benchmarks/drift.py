"""The time of the drift check by itself, beside that of the step of which it is a part.

launch/torchrun.sh 2 benchmarks/drift.py
"""

from functools import partial

import contenders
import instruments
import tables
import torch
from workloads import TRANSFORMER

import metaopt
from metaopt.parameters.drift import PERIOD, DriftCheck, signed_sum


def check_every_share(check: DriftCheck) -> None:
    """What `PERIOD` windows do as they close. The sum joins an all-reduce that is made anyway."""
    for window in range(PERIOD):
        signed_sum(check.facts_of_window(window))
        check.note_versions()


def measure(stage: int, rounds: int) -> dict[str, list[float]]:
    """The milliseconds of a step, and of the mean check, which are taken in turn."""
    cluster = metaopt.init()
    contender = contenders.ours(TRANSFORMER.model(cluster.device), stage)
    checks = partial(check_every_share, contender.optimizer._window.drift)
    data, times = torch.Generator().manual_seed(cluster.rank), {"step": [], "check": []}
    for _ in range(instruments.WARM_UP + rounds):
        window = [TRANSFORMER.batch(data, cluster.device)]
        times["step"].append(instruments.timed(partial(contender.step, window)))
        times["check"].append(round(instruments.timed(checks) / PERIOD, 4))
    return {name: values[instruments.WARM_UP :] for name, values in times.items()}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    torch.set_num_threads(1)
    figures = {contenders.our_name(stage): measure(stage, args.rounds) for stage in range(4)}
    instruments.publish(args, figures, tables.drift)


if __name__ == "__main__":
    main()
