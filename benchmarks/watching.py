"""What watching costs a step, and how often a report names a slow rank or a healthy one.

metaopt launch --procs-per-node 2 benchmarks/watching.py
"""

import contextlib
import functools
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import instruments
import planning_tables
import torch
import workloads
from torch import nn

import metaopt
from metaopt.comm.meter import Waiting
from metaopt.runtime.watch.products import Count
from metaopt.runtime.watch.report import TimeReport
from metaopt.runtime.watch.watch import Watch
from metaopt.torch_private import SurroundedCall

ENTRIES = {
    Watch: [
        *("_begin_call", "begin_forward", "end_forward", "begin_backward", "end_backward"),
        *("note_first_gradient", "begin_step", "end_step"),
    ],
    Waiting: ["_tell"],
}
"""All the ways from a step into the watch."""
SMALL_LLAMA = functools.partial(workloads.llama, 128, 352, 4, vocabulary=1024)
STEPS = {
    "One layer of 32": (lambda: workloads.small_tensors(2), workloads.vectors),
    "20 layers of 32": (lambda: workloads.small_tensors(40), workloads.vectors),
    "Llama, 1.1M": (SMALL_LLAMA, workloads.tokens),
    "Llama, 13.8M": (workloads.llama, workloads.tokens),
}


class Stopwatch:
    """Times the outermost of the calls that it wraps. Its own readings count as theirs."""

    seconds, depth = 0.0, 0

    def around(self, method: Callable) -> Callable:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self.depth, start = self.depth + 1, time.perf_counter()
            result = method(*args, **kwargs)
            self.seconds += (time.perf_counter() - start) * (self.depth == 1)
            self.depth -= 1
            return result

        return timed


def added_seconds(call: Callable[[], object], change: contextlib.AbstractContextManager) -> float:
    before = min(timeit.repeat(call, number=500, repeat=10))
    with change:
        return (min(timeit.repeat(call, number=500, repeat=10)) - before) / 500


@contextlib.contextmanager
def counting() -> Iterator[None]:
    count = Count()
    yield
    count.stop()


@contextlib.contextmanager
def surrounded(module: nn.Module) -> Iterator[None]:
    listener = type("Listener", (), {"begin": lambda *_: None})()
    SurroundedCall(module, listener.begin)
    yield


def cost(name: str, seconds: float) -> dict[str, float]:
    """The ways through torch to a counted product, and to a call of the model, are timed apart."""
    (build, draw), x, module = STEPS[name], torch.ones(2, 2), nn.Identity()
    of_product = added_seconds(lambda: x @ x, counting())
    of_call = added_seconds(lambda: module(x), surrounded(module))
    cluster, stopwatch, batch, counted = metaopt.init(), Stopwatch(), draw(torch.Generator()), []
    with contextlib.ExitStack() as stack:
        for kind, names in ENTRIES.items():
            for each in names:
                stack.enter_context(
                    mock.patch.object(kind, each, stopwatch.around(getattr(kind, each)))
                )
        note = Count._note
        stack.enter_context(mock.patch.object(Count, "_note", lambda *a: counted.append(note(*a))))
        model = build()
        model, optimizer = metaopt.compose(
            model, torch.optim.AdamW(model.parameters()), metaopt.DistributedStrategy()
        )

        def run(steps: int) -> float:
            start = time.perf_counter()
            for _ in range(steps):
                workloads.loss_of(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            return time.perf_counter() - start

        run(instruments.WARM_UP)
        steps = cluster.everyone.largest([int(seconds / run(10) * 10) + 1])[0]
        stopwatch.seconds, counted[:] = 0.0, []
        step = run(steps) / steps
    watching = (stopwatch.seconds + len(counted) * of_product) / steps + of_call
    return {"step ms": 1e3 * step, "watching us": 1e6 * watching, "share": watching / step}


def layouts(ranks: int) -> dict[str, dict[str, Any]]:
    def on(toggle: str, **configs: Any) -> dict[str, Any]:
        return {toggle: True, f"{toggle}_configs": configs}

    axes = ["context", "expert", "tensor"] if ranks == 2 else ["context"]
    return {
        "data": {},
        **{f"stage {stage}": on("sharding", stage=stage) for stage in (1, 2, 3)},
        **{axis: on(f"{axis}_parallel", degree=ranks) for axis in axes},
        "pipeline": on("pipeline", degree=ranks),
        "zero bubble": on("pipeline", degree=ranks, schedule_mode="ZeroBubble", virtual_stages=1),
        "replicas": on("localsgd", k_steps=2),
    }


def detection(name: str, fields: dict[str, Any], trials: int, windows: int) -> dict[str, int]:
    """The slow rank spins, in its loader or in a layer, for a fifth of its own time in a window."""
    cluster, delays, calls = metaopt.init(), {}, [0]

    def spin(phase: str) -> None:
        end = time.thread_time() + delays.get(phase, 0.0)
        while time.thread_time() < end:
            pass

    def in_layer(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        calls[0] += 1
        spin("forward")
        if (output := output.view_as(output)).requires_grad:
            output.register_hook(lambda _: spin("backward"))
        return output

    def report() -> TimeReport:
        for _ in range(windows):
            spin("data")
            ids = workloads.tokens(generator, rows=4, length=64)[0]
            optimizer.train_batch({"input_ids": ids, "labels": ids})
        return optimizer.report()

    torch.manual_seed(0)
    model = workloads.mixtral() if name == "expert" else SMALL_LLAMA(num_hidden_layers=6)
    strategy = metaopt.DistributedStrategy(**fields)
    model, optimizer = metaopt.compose(model, torch.optim.AdamW(model.parameters()), strategy)
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(in_layer)
    generator = torch.Generator().manual_seed(optimizer.topology.data_rank)
    report()
    found = {"trials": trials, "named": 0, "false alarms": 0}
    for trial in range(trials):
        calls[0] = 0
        healthy = report()
        phase, slow = ("data", "forward", "backward")[trial % 3], trial % cluster.world_size
        own = [sum(list(each.values())[:4]) for each in healthy.seconds]
        if cluster.rank == slow:
            delays[phase] = max(own) / 5 / (1 if phase == "data" else calls[0] / windows)
        stragglers = report().stragglers
        delays.clear()
        found["named"] += slow in stragglers
        found["false alarms"] += bool(healthy.stragglers or {*stragglers} - {slow})
    return found


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="of steps for each cost")
    parser.add_argument("--trials", type=int, default=6, help="for each layout")
    parser.add_argument("--windows", type=int, default=12, help="in each report")
    parser.add_argument("--layouts", nargs="*", help="by default, all")
    args = parser.parse_args()
    torch.set_num_threads(1)
    ranks = metaopt.init().world_size
    costs = {name: cost(name, args.seconds) for name in STEPS if args.seconds}
    found = {
        name: detection(name, fields, args.trials, args.windows)
        for name, fields in layouts(ranks).items()
        if ranks > 1 and args.trials and name in (args.layouts or [name])
    }
    instruments.publish(args, {"cost": costs, "detection": found}, planning_tables.watching)


if __name__ == "__main__":
    main()
