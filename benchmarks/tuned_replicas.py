"""Time to a held-out loss of Streaming DiLoCo in 4 bits, and of torch's post-local SGD.

    python benchmarks/run.py tuned_replicas

Each gets as many trials on a seed of their own, and its fastest settings then race on other seeds.
"""

from functools import partial

import convergence
import instruments
import tables
import torch

TARGET, TRIAL_SEED, SEEDS = 2.2, 9, 3


def streaming(inner_steps: int, outer_lr: float, outer_momentum: float) -> tuple:
    configs = {"inner_steps": inner_steps, "outer_lr": outer_lr, "outer_momentum": outer_momentum}
    configs |= {"fragments": 2, "delay": 1, "local_share": 0.5, "comm_dtype": "int4"}
    return partial(convergence.ours, "diloco", configs), 1, max(inner_steps, 10)


def post_local(period: int) -> tuple:
    return partial(convergence.post_local_sgd, period=period), 1, max(period, 10)


TRIALS = [
    {
        "Streaming DiLoCo: inner_steps {}, outer_lr {}, outer_momentum {}".format(*each): streaming(
            *each
        )
        for each in [(5, 1.0, 0.3), (10, 1.0, 0.3), (10, 1.0, 0.6), (25, 0.8, 0.6)]
    },
    {f"post-local SGD: period {period}": post_local(period) for period in (5, 10, 25, 50)},
]


def main() -> None:
    args = instruments.parser_for(__doc__).parse_args()
    torch.set_num_threads(1)
    everyone = TRIALS[0] | TRIALS[1]
    trials = {"target": TARGET, "runs": [convergence.race(everyone, TRIAL_SEED, TARGET)]}
    seconds = {name: tables.arrivals(trials, name)[0] for name in everyone}
    # Rank 0's clock decides, so that all ranks race the same two.
    names = [min(each, key=seconds.get) for each in TRIALS]
    torch.distributed.broadcast_object_list(names)
    best = {name: everyone[name] for name in names}
    runs = [convergence.race(best, seed, TARGET) for seed in range(SEEDS)]
    figures = {"target": TARGET, "runs": runs, "trials": seconds}
    instruments.publish(args, figures, tables.tuned_replicas)


if __name__ == "__main__":
    main()
