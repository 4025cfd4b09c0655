"""Where a step's time goes, for the goals over TCP.

    launch/torchrun.sh 2 benchmarks/phases.py

Each contender takes several steps in a row. The kernel's time is that of the whole machine.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import contenders
import instruments
import psutil
import step_time
import tables
import torch
from contenders import EVERYONE, NO_COMMUNICATION, Contender, our_name
from workloads import TRANSFORMER

import metaopt

STEPS = 3
OVERLAPPED = "metaopt stage 1, overlap_gather"
OVER_TCP = [NO_COMMUNICATION, "DDP", *(f"{our_name(stage)} over TCP" for stage in range(4))]
APART = [NO_COMMUNICATION, "DDP", our_name(1), OVERLAPPED]


class Clock:
    """Notes when a model's forward ends, and when its first layer gets its gradient."""

    def __init__(self, build: Callable[..., Contender]) -> None:
        model = TRANSFORMER.model(metaopt.init().device)
        model.register_forward_hook(lambda *_: self._note("forward"))
        model[0].register_forward_hook(self._watch)
        self._contender = build(model)

    def _watch(self, module: object, inputs: object, output: torch.Tensor) -> None:
        output.register_hook(lambda _: self._note("backward"))

    def _note(self, phase: str) -> None:
        now = time.perf_counter()
        self._spent[phase], self._last = self._spent[phase] + now - self._last, now

    def turn(self, window: list) -> dict[str, float]:
        """Milliseconds for a step, after one that leaves in flight what a step does."""
        self._spent, self._last = dict.fromkeys(["forward", "backward", "rest"], 0.0), 0.0
        instruments.settle()
        for step in range(1 + STEPS):
            if step == 1:
                self._spent, before = dict.fromkeys(self._spent, 0.0), psutil.cpu_times()
            self._contender.step(window)
            self._note("rest")
        after = psutil.cpu_times()
        self._contender.finish()
        kernel = after.system + after.softirq - before.system - before.softirq
        shared = {"kernel": kernel, "idle": after.idle - before.idle}
        spent = self._spent | {k: v / metaopt.init().world_size for k, v in shared.items()}
        return {phase: 1000 * seconds / STEPS for phase, seconds in spent.items()}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--link", metavar="RATE", help="on two hosts, after a line on stdin")
    args = parser.parse_args()
    torch.set_num_threads(1)
    builders = EVERYONE | {OVERLAPPED: contenders.our_overlapped}
    clocks = {name: Clock(builders[name]) for name in (APART if args.link else OVER_TCP)}
    draw = partial(TRANSFORMER.batch, torch.Generator(), metaopt.init().device)
    if args.link:
        step_time.wait_for_link(args.link)
    rounds = [{n: c.turn([draw()]) for n, c in clocks.items()} for _ in range(args.rounds)]
    figures = {
        name: {phase: round(median(each[name][phase] for each in rounds)) for phase in phases}
        for name, phases in rounds[0].items()
    }
    instruments.publish(args, figures, tables.phases)


if __name__ == "__main__":
    main()
