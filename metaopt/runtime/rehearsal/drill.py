"""Trains a skeleton under a real stack, and measures what the stack holds and sends.

It needs no process group, and leaves no trace in a job that this process may be running.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.distributed import device_mesh
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.cluster.rehearsal import lone_cluster
from metaopt.comm.meter import meter
from metaopt.comm.rehearsal import Collective, Wait, alone, listening
from metaopt.comm.scratch import Scratch
from metaopt.meta.gradient_accumulation import GradientAccumulation
from metaopt.parameters.placement import stored_values
from metaopt.parameters.table import ParameterTable
from metaopt.planning.cost import Cost, Message
from metaopt.planning.plan import Placed, Plan
from metaopt.plugin.tiers.anchored import AnchoredReplicaTier
from metaopt.plugin.tiers.replica import ReplicaTier
from metaopt.reduce.settings import ReducerSettings
from metaopt.runtime.driver import Driver
from metaopt.runtime.layers import CountUpdates, build_stack
from metaopt.runtime.rehearsal.hollow import HollowMemory
from metaopt.runtime.rehearsal.skeleton import Block, Segment, Skeleton
from metaopt.runtime.replaced import replaced
from metaopt.runtime.same_batch import SameBatch
from metaopt.runtime.start import start
from metaopt.topology import MODEL_AXES, Grid

_LONG_AFTER = 10**9
"""After so many updates, a member that starts late or ramps up is in its steady state."""
_WINDOWS = 10_000
"""In so many, the meetings of replicas are counted."""
_CPU = torch.device("cpu")


class Recipe(NamedTuple):
    """For an optimizer like the user's."""

    kind: Callable[[Any], Optimizer]
    groups: Sequence[Mapping[str, Any]]


class Drill(NamedTuple):
    """A job among ranks that all have the same part of the model. Its first rank is played."""

    stack: Sequence[Placed]
    """Without the `model` tier, whose work shows in `segments`."""
    settings: ReducerSettings
    optimizers: Sequence[Recipe]
    segments: Sequence[Segment]
    grid: Grid
    ranks: Sequence[int]
    """The real job's numbers for those of `grid`."""
    passes: int
    """Backward passes in a window."""


def measure(drill: Drill, pools: bool = True) -> Cost:
    """It runs in a new thread, which has none of the caller's modes, such as autocast.

    Unless `pools` is set, no buffer is kept for later, which is in no proportion to the depth.
    """
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    on_cpu = drill.stack[0].context.device_type == "cpu"  # Only CPUs pool their buffers.

    def run() -> Cost:
        memory = HollowMemory()
        with (
            torch.cuda.device(device),  # torch's optimizers ask it whether a graph is captured.
            _without_trace(drill, pools and on_cpu),
            alone(on_accelerator=not on_cpu),
            memory.counting(),
        ):
            return _Run(drill, memory).cost()

    with ThreadPoolExecutor(1, "metaopt rehearsal") as thread:
        return thread.submit(run).result()


@contextlib.contextmanager
def _without_trace(drill: Drill, pools: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(warnings.catch_warnings(action="ignore"))  # The plan has said them.
        undo.callback(vars(meter).update, dict(vars(meter)))
        if not pools:
            undo.enter_context(replaced(Scratch, give_back=lambda *_: None))
        if drill.settings.stage == 3:
            undo.enter_context(replaced(device_mesh, get_rank=lambda: 0))
            undo.callback(torch_private.forget_meshes)
        # Garbage is collected only when asked, so that all ranks of a job get the same figures.
        if gc.isenabled():
            undo.callback(gc.enable)
        gc.disable()
        gc.collect(0)
        undo.callback(gc.collect, 1)
        yield


class _Run:
    def __init__(self, drill: Drill, memory: HollowMemory) -> None:
        self._drill, self._memory = drill, memory
        self._held: dict[str, float] = {}
        self._in_pass = 0
        self._messages: dict[Message, float] = collections.defaultdict(float)
        self._purpose: str | None = None
        self._count = 0.0
        """How many of an update's messages the next one stands for."""
        self._sums = weakref.WeakValueDictionary[int, torch.Tensor]()
        """The buffers in which the reducer keeps gradients."""
        self._driver = _start(drill)

    def cost(self) -> Cost:
        driver, job = self._driver, self._driver.job
        replicas = next((m for m in driver.members if isinstance(m, ReplicaTier)), None)
        job.updates, updating = _LONG_AFTER, driver.stack
        while not isinstance(updating, CountUpdates):
            updating = updating.inner
        with contextlib.ExitStack() as stack:
            stack.enter_context(listening(self._note))
            stack.enter_context(replaced(job.reducer.peers.sharers.scratch, keep=self._keep))
            if replicas is not None:
                every = self._block_length(replicas)
                stack.enter_context(replaced(replicas, block_ends=lambda: False))
            # The first update makes the state. Stage 3 learns from the first passes what to cast.
            for _ in range(1 + (self._drill.settings.stage == 3)):
                self._window([0])
            if replicas is not None:
                with replaced(replicas.inner, synchronize=lambda: None):
                    self._count = 1 / every
                    self._labelled("block steps", driver.synchronize)()
            gc.collect(0)
            publish = self._labelled("weights", job.reducer.publish)
            step = functools.partial(self._update, updating.step)
            stack.enter_context(replaced(job.reducer, publish=publish))
            stack.enter_context(replaced(updating, step=step))
            passes, self._in_pass = self._drill.passes, 0
            self._window([1] * passes if passes <= 3 else [1, passes - 2, 1])
        return Cost(self._held, self._in_pass, self._messages)

    def _window(self, counts: Sequence[int]) -> None:
        driver = self._driver
        for index, self._count in enumerate(counts, 1):
            if index == len(counts):
                driver.end_window_early()
            driver.zero_grad()
            self._memory.peak = self._memory.held
            number = torch.zeros((), requires_grad=True)
            driver.backward(driver.job.table.model(number).float(), 1.0)
            self._in_pass = max(self._in_pass, self._memory.peak)
            driver.step()

    def _block_length(self, member: ReplicaTier) -> float:
        if isinstance(member, AnchoredReplicaTier):
            return member.block_length(member.config)
        window, meetings = self._driver.job.window, 0
        for window.closed in range(1, _WINDOWS + 1):
            meetings += member.block_ends()
        window.closed = 0
        return _WINDOWS / max(meetings, 1)

    def _labelled(self, purpose: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def labelled(*args: Any) -> Any:
            with replaced(self, _purpose=purpose):
                return call(*args)

        return labelled

    def _note(self, event: Collective | Wait) -> None:
        if isinstance(event, Collective) and self._count:
            gathers = self._drill.settings.stage == 3 and event.kind in ("all_gather", "broadcast")
            purpose = self._purpose or ("weights" if gathers else "gradients")
            ranks = tuple(self._drill.ranks[rank] for rank in event.ranks)
            self._messages[Message(purpose, event.kind, event.bytes, ranks)] += self._count

    def _keep(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        buffer = Scratch().keep(size, dtype, device)
        self._sums[id(buffer)] = buffer
        return buffer

    def _update(self, step: Callable[[], None]) -> None:
        self._take_stock()
        step()

    def _take_stock(self) -> None:
        """Sort what the rank holds into parts. What nothing claims is a buffer."""
        job, members, total = self._driver.job, self._driver.members, self._memory.held
        seen: dict[int, torch.UntypedStorage] = {}

        def new_bytes(nest: Any) -> int:
            before = len(seen)
            for tensor in torch_private.tensor_leaves(nest):
                seen.setdefault(id(storage := tensor.untyped_storage()), storage)
            return sum(storage.nbytes() for storage in list(seen.values())[before:])

        weights = new_bytes([stored_values(p) for p in job.table.model.parameters()])
        gradients = new_bytes([*(s.gradient for s in job.gradient.shards), *self._sums.values()])
        masters = job.shards.masters
        of_update = new_bytes(
            [list(optimizer.state.values()) for optimizer in job.table.optimizers]
            + [shard.weight for shard in masters.shards if masters.keeps(shard.name)]
        )
        of_members = new_bytes([(m.state_dict(), [p.values for p in m.pieces()]) for m in members])
        on_host = of_update * self._drill.settings.offload
        self._in_pass -= on_host
        self._held = {"weights": weights, "gradients": gradients}
        self._held["state"] = min(of_update + of_members, total - weights - gradients) - on_host
        self._held["buffers"] = total - on_host - sum(self._held.values())


def _start(drill: Drill) -> Driver:
    model = Skeleton(drill.segments)
    optimizers = []
    for number, (kind, groups) in enumerate(drill.optimizers):
        own = [
            {**group, "params": model.groups.pop((number, n), [])} for n, group in enumerate(groups)
        ]
        if own := [group for group in own if group["params"]]:
            optimizers.append(kind(own))

    half = drill.settings.half_weights
    settings = dataclasses.replace(
        drill.settings,
        wrap=[Block.__name__],
        half_weights=half and dataclasses.replace(half, keep_fp32=model.spared),
        offload=False,  # On the CPU there is nowhere to offload to.
        overlap_gather=False,
    )
    strategy = copy.deepcopy(drill.stack[0].context.strategy)
    strategy.engine = "native"
    strategy.amp_configs = {"keep_fp32": model.spared if half and not half.only_halves else []}
    strategy.gradient_accumulation_configs = {"k_steps": drill.passes}
    fields: dict[str, Any] = {
        "model": model,
        "parameter_shapes": {n: p.shape for n, p in model.named_parameters() if p.requires_grad},
        "strategy": strategy,
        "grid": drill.grid,
        "device_type": "cpu",
        "is_elastic": False,
    }
    stack = [Placed(m, dataclasses.replace(at, **fields)) for m, at in drill.stack]
    if all(member is not GradientAccumulation for member, _ in stack):  # For a pipeline's passes.
        stack.insert(0, Placed(GradientAccumulation, stack[0].context))
    plan = Plan([member.name for member, _ in stack], {}, strategy, stack)

    cluster = lone_cluster([stack[0].context.hosts[rank] for rank in drill.ranks])
    job = start(cluster, plan, settings, ParameterTable(model, optimizers), _CPU)
    with job.using_shards():
        same_batch = SameBatch(model, job.topology.collectives(*MODEL_AXES))
        return Driver(*build_stack(plan, job), job, cluster, same_batch, None)
