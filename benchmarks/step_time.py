"""Step time, traffic and optimizer state of metaopt and its peers, interleaved in one run.

    launch/torchrun.sh 2 benchmarks/step_time.py                 beside every peer
    launch/torchrun.sh 2 benchmarks/step_time.py --race recipe   four toggles, beside them by hand
    launch/torchrun.sh 2 benchmarks/step_time.py --race tensor   tensor parallel, beside it by hand
    launch/torchrun.sh 2 benchmarks/step_time.py --against REV   beside another revision
    launch/python.sh benchmarks/step_time.py                     beside a plain loop

It fails unless all who compute the same reach the same loss and the same weights.
"""

import math
import random
import sys
import time
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import contenders
import instruments
import pipeline_by_hand
import revision
import split_by_hand
import tables
import torch
from contenders import NO_COMMUNICATION, Builder, Contender, our_name
from workloads import WORKLOADS, Workload

import metaopt

FEWEST_ROUNDS = 3
CHECKED_UPDATES, TOLERANCE = 2, 0.001
"""For the gap and the loss. Training magnifies rounding errors, so later they prove less."""


@dataclass
class Race:
    builders: dict[str, Builder]
    reference: str
    """Whose weights the others must reach."""
    micro_batches: int = 1
    same_batch: int = 1
    """So many neighbouring ranks read the same batch."""
    model: str = "transformer"
    updates: int = 1
    """So many are timed together."""


RACES = {
    "peers": Race(contenders.EVERYONE, "DDP"),
    "ddp": Race({our_name(0): contenders.ours, "DDP": contenders.ddp}, "DDP"),
    "plain": Race(
        {
            **{our_name(stage): partial(contenders.our_plain, stage=stage) for stage in range(4)},
            **{
                name: contenders.EVERYONE[name]
                for name in ("DDP", "FSDP2 stage 2", "FSDP2 stage 3")
            },
        },
        "DDP",
    ),
    "hosts": Race(
        {
            "metaopt stage 1, overlap_gather": contenders.our_overlapped,
            **{
                name: contenders.EVERYONE[name]
                for name in (our_name(1), "DDP", our_name(3), "FSDP2 stage 3")
            },
        },
        "DDP",
        updates=4,
    ),
    "recipe": Race(
        {
            "metaopt, four toggles": contenders.our_recipe,
            "by hand": contenders.recipe_by_hand,
            NO_COMMUNICATION: partial(contenders.recipe_by_hand, communicate=False),
        },
        "by hand",
        micro_batches=contenders.MICRO_BATCHES,
    ),
    "tensor": Race(
        {
            "metaopt tensor parallel": contenders.our_tensor_parallel,
            "metaopt tensor parallel over TCP": partial(
                contenders.our_tensor_parallel, over_tcp=True
            ),
            "by hand": split_by_hand.build,
        },
        "by hand",
        same_batch=contenders.TENSOR_DEGREE,
        model="llama",
    ),
    "their_tensor": Race(
        {
            "metaopt tensor parallel": contenders.our_tensor_parallel,
            "transformers": partial(
                split_by_hand.by_transformers, tp_size=contenders.TENSOR_DEGREE
            ),
        },
        "transformers",
        same_batch=contenders.TENSOR_DEGREE,
        model="llama",
    ),
    "experts": Race(
        {
            "metaopt expert parallel over TCP": partial(
                contenders.our_expert_parallel, over_tcp=True
            ),
            "transformers": partial(split_by_hand.by_transformers, fsdp_size=2, ep_size=2),
        },
        "transformers",
        model="mixtral",
    ),
    "pipeline": Race(
        {"metaopt pipeline": contenders.our_pipeline, "by hand": pipeline_by_hand.build},
        "by hand",
        same_batch=2,
        model="llama_8_rows",
    ),
    "compiled": Race(
        {
            **{
                f"{our_name(stage)} over TCP": partial(
                    contenders.ours, stage=stage, compile=True, over_tcp=True
                )
                for stage in (0, 3)
            },
            "DDP": lambda model: contenders.ddp(contenders.compiled(model)),
            "FSDP2 stage 3": lambda model: contenders.fsdp2(contenders.compiled(model), stage=3),
        },
        "DDP",
    ),
    "compiled_whole": Race(
        {
            our_name(0): contenders.compiled_whole(contenders.ours),
            f"{our_name(0)}, one graph": contenders.compiled_whole(contenders.ours, in_parts=False),
            "DDP": contenders.compiled_whole(contenders.ddp),
        },
        "DDP",
    ),
    "autocast": Race(
        {
            our_name(3): partial(
                contenders.ours, stage=3, clip=False, amp=True, amp_configs={"dtype": "bfloat16"}
            ),
            "FSDP2 stage 3": partial(contenders.fsdp2, stage=3, clip=False, autocast=True),
        },
        "FSDP2 stage 3",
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


def race_against(package: ModuleType) -> Race:
    builders = {}
    for stage in range(4):
        builders[our_name(stage)] = partial(contenders.ours, stage=stage)
        builders[f"{our_name(stage)}, {tables.OTHER}"] = partial(
            contenders.ours, stage=stage, package=package
        )
    return Race(builders, our_name(0))


class Field:
    """All contenders take each window in turn, so that they must end with the same weights."""

    def __init__(self, race: Race, workload: Workload) -> None:
        self._race, self._workload, self._cluster = race, workload, metaopt.init()
        self._data = torch.Generator().manual_seed(self._cluster.rank // race.same_batch)
        self._order = random.Random(0)
        self.contenders = {
            name: build(workload.model(self._cluster.device))
            for name, build in race.builders.items()
        }

    def round(self, instrument, updates: int = 1):
        """A turn for each, in an order in which no one always inherits a warm cache."""

        def turn(contender: Contender) -> torch.Tensor:
            for _ in range(updates):
                loss = contender.step(window)
            contender.finish()
            return loss

        draw = partial(self._workload.batch, self._data, self._cluster.device)
        window = [draw() for _ in range(self._race.micro_batches)]
        names = self._order.sample(list(self.contenders), len(self.contenders))
        return {name: instrument(partial(turn, self.contenders[name])) for name in names}

    def losses(self) -> dict[str, float]:
        """Of one more round, as the mean over ranks."""
        return self.round(lambda step: float(self._cluster.mean(step().detach())))

    def times(self, rounds: int, seconds: float) -> dict[str, list[float]]:
        """Milliseconds for an update."""
        taken, start, updates = [], time.monotonic(), self._race.updates
        while len(taken) < rounds:
            taken.append(self.round(instruments.timed, updates))
            spent = self._cluster.mean(time.monotonic() - start)
            if len(taken) >= FEWEST_ROUNDS and spent > seconds:
                break
        return {
            name: [round(each[name] / updates, 2) for each in taken] for name in self.contenders
        }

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
    size = sum(contenders.local(tensor).nbytes for tensor in tensors)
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
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--race", choices=RACES, help="default: peers, or in one process alone")
    which.add_argument("--against", metavar="REV", help="a git revision, or a checkout's folder")
    parser.add_argument("--model", choices=WORKLOADS, help="default: the race's own")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=1e9, help="end the rounds after this long")
    parser.add_argument(
        "--links", nargs="+", metavar="RATE", help="race once for each, after a line on stdin"
    )
    args = parser.parse_args()
    cluster = metaopt.init()
    torch.set_num_threads(1)

    if args.against:
        race = race_against(revision.load(args.against))
    else:
        race = RACES[args.race or ("alone" if cluster.world_size == 1 else "peers")]
    race.builders = {k: v for k, v in race.builders.items() if any(p in k for p in args.only)}
    workload = WORKLOADS[args.model or race.model]
    field = Field(race, workload)
    for _ in range(CHECKED_UPDATES):
        field.round(instruments.timed)
    gaps = field.gaps()
    assert all(gaps[name] <= TOLERANCE for name in gaps.keys() - {NO_COMMUNICATION}), gaps
    losses = field.losses()  # DDP makes its buckets anew in this round.
    same = [loss for name, loss in losses.items() if name != NO_COMMUNICATION]
    assert all(math.isclose(loss, same[0], rel_tol=TOLERANCE) for loss in same), losses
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
    figures = {"model": workload.title, "ms": times, "rates": rates, "facts": facts}
    instruments.publish(args, figures, tables.revisions if args.against else tables.steps)


if __name__ == "__main__":
    main()
