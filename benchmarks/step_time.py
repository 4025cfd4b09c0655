"""Step time, traffic and optimizer state of metaopt and its peers, interleaved in one run.

    launch/torchrun.sh 2 benchmarks/step_time.py                 beside every peer
    launch/torchrun.sh 2 benchmarks/step_time.py --race recipe   four toggles, beside them by hand
    launch/python.sh benchmarks/step_time.py                     beside a plain loop

It fails unless all who compute the same reach the same weights.
"""

import random
import sys
import time
from dataclasses import dataclass
from functools import partial

import contenders
import instruments
import tables
import torch
from contenders import NO_COMMUNICATION, Builder, Contender, our_name
from workloads import WORKLOADS, Workload

import metaopt

FEWEST_ROUNDS = 3
CHECKED_UPDATES, TOLERANCE = 2, 0.001
"""For the gap. Training magnifies a difference in rounding, so later it proves less."""


@dataclass
class Race:
    builders: dict[str, Builder]
    reference: str
    """Whose weights the others must reach."""
    micro_batches: int = 1


RACES = {
    "peers": Race(contenders.EVERYONE, "DDP"),
    "ddp": Race({our_name(0): contenders.ours, "DDP": contenders.ddp}, "DDP"),
    "recipe": Race(
        {
            "metaopt, four toggles": contenders.our_recipe,
            "by hand": contenders.recipe_by_hand,
            NO_COMMUNICATION: partial(contenders.recipe_by_hand, communicate=False),
        },
        "by hand",
        micro_batches=contenders.MICRO_BATCHES,
    ),
    "alone": Race(
        {
            "metaopt, no toggle": partial(contenders.ours, clip=False),
            "plain loop": partial(contenders.plain, clip=False),
            "plain loop that checks for inf and NaN": contenders.checking_plain,
        },
        "plain loop",
    ),
}


class Field:
    """All contenders take each window in turn, so that they must end with the same weights."""

    def __init__(self, race: Race, workload: Workload) -> None:
        self._race, self._workload, self._cluster = race, workload, metaopt.init()
        self._data = torch.Generator().manual_seed(self._cluster.rank)
        self._order = random.Random(0)
        self.contenders = {
            name: build(workload.model(self._cluster.device))
            for name, build in race.builders.items()
        }

    def round(self, instrument):
        """One update of each, in an order in which no one always inherits a warm cache."""
        draw = partial(self._workload.batch, self._data, self._cluster.device)
        window = [draw() for _ in range(self._race.micro_batches)]
        names = self._order.sample(list(self.contenders), len(self.contenders))
        return {name: instrument(partial(self.contenders[name].step, window)) for name in names}

    def times(self, rounds: int, seconds: float) -> dict[str, list[float]]:
        taken, start = [], time.monotonic()
        while len(taken) < rounds:
            taken.append(self.round(instruments.timed))
            spent = self._cluster.mean(time.monotonic() - start)
            if len(taken) >= FEWEST_ROUNDS and spent > seconds:
                break
        return {name: [each[name] for each in taken] for name in self.contenders}

    @torch.no_grad()
    def gaps(self) -> dict[str, float]:
        """How far each one's weights are from the reference's, over how far those have moved."""
        last = list(self.contenders.values())[-1]
        reference = self.contenders.get(self._race.reference, last).weights()

        def distance(weights) -> float:
            pairs = zip(weights, reference, strict=True)
            return sum(torch.dist(a, b).item() ** 2 for a, b in pairs) ** 0.5

        moved = distance(self._workload.model(self._cluster.device).parameters())
        return {name: distance(each.weights()) / moved for name, each in self.contenders.items()}


def state_megabytes(contender: Contender) -> float:
    values = [value for state in contender.optimizer.state.values() for value in state.values()]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    size = sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)
    return instruments.most_of_any_rank(size / 1e6)[0]


def wait_for_link(link: str) -> None:
    if metaopt.init().is_main:
        print(f"Set the link to {link}", flush=True)
        sys.stdin.readline()
    instruments.settle()


def link_rate() -> float:
    """Megabytes each second and each way, in an all-reduce."""
    cluster = metaopt.init()
    message = torch.zeros(2**22, device=cluster.device)
    sent = 2 * message.nbytes * (1 - 1 / cluster.world_size)
    return sent / instruments.timed(lambda: torch.distributed.all_reduce(message)) / 1e3


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--race", choices=RACES, help="default: peers, or in one process alone")
    parser.add_argument("--model", choices=WORKLOADS, default="transformer")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=1e9, help="end the rounds after this long")
    parser.add_argument(
        "--links", nargs="+", metavar="RATE", help="race once for each, after a line on stdin"
    )
    args = parser.parse_args()
    cluster = metaopt.init()
    torch.set_num_threads(1)

    race = RACES[args.race or ("alone" if cluster.world_size == 1 else "peers")]
    race.builders = {k: v for k, v in race.builders.items() if any(p in k for p in args.only)}
    field = Field(race, WORKLOADS[args.model])
    for _ in range(CHECKED_UPDATES):
        field.round(instruments.timed)
    gaps = field.gaps()
    assert all(gaps[name] <= TOLERANCE for name in gaps.keys() - {NO_COMMUNICATION}), gaps
    field.round(instruments.timed)  # DDP makes its buckets anew in this one.
    sent, calls = field.round(instruments.bytes_sent), field.round(instruments.collectives)

    times, rates = {}, {}
    for link in args.links or ["loopback"]:
        if args.links:
            wait_for_link(link)
            rates[link] = link_rate()
        times[link] = field.times(args.rounds, args.seconds)

    gaps = field.gaps()
    facts = {
        name: {
            "sent": sent[name] / 1e6,
            "collectives": calls[name][0],
            "sends": calls[name][1],
            "state": state_megabytes(contender),
            "gap": gaps[name],
        }
        for name, contender in field.contenders.items()
    }
    figures = {"model": WORKLOADS[args.model].title, "ms": times, "rates": rates, "facts": facts}
    instruments.publish(args, figures, tables.steps)


if __name__ == "__main__":
    main()
