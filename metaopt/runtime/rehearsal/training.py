"""Trains one rank on hollow tensors until it is in its steady state, and records a window."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.cluster import init
from metaopt.comm.group import Transfer
from metaopt.comm.rehearsal import Collective, Wait, listening
from metaopt.comm.scratch import Scratch
from metaopt.errors import MetaoptError
from metaopt.meta import float8
from metaopt.meta.pipeline.channel import Channel
from metaopt.meta.pipeline.timetable import Exchange
from metaopt.model.batch import Batch
from metaopt.model.blocks import find_blocks
from metaopt.model.split.tensor import SplitTensor
from metaopt.options.environment import overridden
from metaopt.parameters.placement import stored_values
from metaopt.planning.peak import BatchShape
from metaopt.planning.trace import Event, Kernel, Meeting, Phase
from metaopt.runtime.compose import compose
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.runtime.rehearsal.hollow import HollowMemory
from metaopt.runtime.rehearsal.sample_batch import sample_batch
from metaopt.runtime.replaced import replaced
from metaopt.strategy import DistributedStrategy

Build = Callable[[], tuple[nn.Module, Sequence[Optimizer]]]


class Scene(NamedTuple):
    """The job to rehearse, and the rank to play."""

    strategy: DistributedStrategy
    hosts: tuple[str, ...]
    device_type: str
    batch: BatchShape
    accumulates: bool
    """Whether a window has more than one micro-batch."""
    rank: int = 0
    depth: int | None = None
    """To which the model is cut."""


@dataclass
class Recording:
    """Memory is in bytes, and leaves out the state that `offload` keeps on the host."""

    trace: dict[Phase, list[Event]] = field(default_factory=dict)
    held: dict[Phase, list[int]] = field(default_factory=dict)
    """As each phase begins, and after each of its events."""
    weights: int = 0
    activations: int = 0
    """What the window's last forward pass has added when backward begins."""
    peak: int = 0
    """Over all windows."""
    block_output: int = 0
    """What the first block returns on this rank, and so what a pipeline sends between stages."""

    def operations(self) -> float:
        """Of one micro-batch's forward and backward."""
        events = [*self.trace["last forward"], *self.trace.get("last backward", ())]
        return sum(event.operations for event in events if isinstance(event, Kernel))

    def sent(self, micro_batches: int) -> float:
        """Bytes for one update."""
        return sum(
            collective.sent * (micro_batches - 1 if phase in ("forward", "backward") else 1)
            for phase, events in self.trace.items()
            for collective in _collectives_in(events)
        )


def _collectives_in(events: Sequence[Event]) -> Iterator[Collective]:
    for event in events:
        if isinstance(event, Meeting):
            yield from (send for sends in event.sends.values() for send in sends)
        elif isinstance(event, Collective):
            yield event


def record(build: Build, scene: Scene) -> Recording:
    """`build` makes the model and its optimizers on the CPU."""
    memory = HollowMemory()
    with contextlib.ExitStack() as stack:
        stack.callback(_release_heap)
        stack.enter_context(_quick_collections())
        stack.enter_context(_fake_job(scene.hosts, scene.rank))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The plan has said them.
        if scene.device_type == "cuda":
            stack.enter_context(_gpu_kernels())
            stack.enter_context(replaced(float8, _has_float8=lambda context: True))
        if scene.device_type == "cuda" or scene.depth:
            # Only CPUs pool their buffers, and what a pool holds is in no proportion to the depth.
            stack.enter_context(replaced(Scratch, give_back=lambda *_: None))
        # A rank then waits only where it must, and the timeline finds out for how long.
        stack.enter_context(replaced(Transfer, has_arrived=lambda _: False))
        stack.enter_context(memory.counting())
        try:
            return _train(build, scene, memory)
        except MetaoptError:
            raise
        except Exception as error:
            raise MetaoptError(f"The model can't be trained on {scene.batch}: {error!r}") from error


def _train(build: Build, scene: Scene, memory: HollowMemory) -> Recording:
    strategy, on_gpu = copy.deepcopy(scene.strategy), scene.device_type == "cuda"
    offloads = on_gpu and strategy.sharding and strategy.sharding_configs["offload"]
    strategy.auto, strategy.engine, strategy.compile = False, "native", False
    strategy.sharding_configs = {"offload": False}  # On the CPU there is nowhere to offload to.
    model, optimizers = build()
    for group in (group for each in optimizers for group in each.param_groups):
        if on_gpu and not group.get("fused") and group.get("foreach") is None:
            group["foreach"] = True  # It is torch's choice on a GPU, and takes more memory.
    inputs, blocks = sample_batch(model, *scene.batch), find_blocks(model)
    model, optimizer = compose(model.train(), optimizers, strategy)
    gc.collect()
    memory.peak, outputs = memory.held, [0]
    for block in blocks[:1]:
        block.register_forward_hook(lambda *call: outputs.append(_local_bytes(call[-1])))
    # The first update makes the optimizer's state. Stage 3 prefetches from its third pass on.
    for _ in range(1 + (optimizer.plan.reducer_settings().stage == 3)):
        driver_of(optimizer).end_window_early()
        driver_of(optimizer).run_batch(inputs)
        optimizer.step()
    recording = _Recorder(optimizer, memory).window(inputs, scene.accumulates)
    recording.weights = sum(stored_values(p).nbytes for p in model.parameters())
    recording.peak, recording.block_output = memory.peak, outputs[-1]
    if offloads:
        _leave_out_host(recording, optimizer)
    return recording


def _local_bytes(output: Any) -> int:
    tensors = torch_private.tensor_leaves(output)
    return sum(_local_bytes(t.local) if isinstance(t, SplitTensor) else t.nbytes for t in tensors)


def _leave_out_host(recording: Recording, optimizer: ComposedOptimizer) -> None:
    """Under `offload` the update runs on the host, and masters visit the device only for that."""
    job, half = driver_of(optimizer).job, optimizer.plan.reducer_settings().half_weights
    states = [state for each in job.table.optimizers for state in each.state.values()]
    state = sum(tensor.nbytes for tensor in torch_private.tensor_leaves(states))
    elements = sum(len(shard.elements) for shard in job.shards.all)
    masters = torch.float32.itemsize * elements if half and half.masters else 0
    for phase, held in recording.held.items():
        held[:] = [held[0] - state] if phase == "update" else [n - state - masters for n in held]
    recording.held["update"].insert(0, recording.held["update"][0] - masters)
    recording.peak = max(map(max, recording.held.values()))


class _Recorder:
    def __init__(self, optimizer: ComposedOptimizer, memory: HollowMemory) -> None:
        self._optimizer, self._driver, self._memory = optimizer, driver_of(optimizer), memory
        self._recording = Recording()
        self._events: list[Event] = []
        self._held: list[int] = []

    def window(self, inputs: Batch, accumulates: bool) -> Recording:
        self._memory.listener = self._note
        with listening(self._note), self._meetings():
            if accumulates:
                self._micro_batch(inputs, "forward", "backward")
                self._optimizer.step()
            self._driver.end_window_early()
            self._micro_batch(inputs, "last forward", "last backward")
            self._begin("update")
            self._optimizer.step()
        self._memory.listener = None
        return self._recording

    def _micro_batch(self, inputs: Batch, forward: Phase, backward: Phase) -> None:
        self._begin(forward)
        job, held = self._driver.job, [self._memory.held]
        begin = job.reducer.begin

        def note_start_of_backward(micro_batch: Any) -> None:
            if job.topology.size("pipeline") == 1 and backward not in self._recording.trace:
                self._begin(backward)
            held.append(self._memory.held)
            begin(micro_batch)

        with replaced(job.reducer, begin=note_start_of_backward):
            self._driver.run_batch(inputs)
        self._recording.activations = held[1] - held[0]

    def _begin(self, phase: Phase) -> None:
        gc.collect()
        self._events = self._recording.trace[phase] = []
        self._held = self._recording.held[phase] = [self._memory.held]

    def _note(self, event: Event) -> None:
        self._events.append(event)
        self._held.append(self._memory.held)

    def _meetings(self) -> contextlib.AbstractContextManager[Any]:
        """Record a pipeline's exchanges as such, so that the ranks' traces can be joined."""
        exchange = Channel.exchange

        def meet(channel: Channel, messages: Exchange) -> None:
            sends = {}
            for message in messages.sends:
                start = len(self._events)
                exchange(channel, Exchange([message]))
                events = self._events[start:]
                sends[message] = [event for event in events if isinstance(event, Collective)]
                self._events[start:] = [e for e in events if not isinstance(e, Collective | Wait)]
            self._note(Meeting(sends, messages.receives))  # type: ignore[arg-type]

        return replaced(Channel, exchange=meet)


def _release_heap() -> None:
    """Hollow tensors leave touched pages all over glibc's heap, which add up in a search."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def _quick_collections() -> Iterator[None]:
    """Collect garbage only when asked, so that figures repeat, and only among new objects."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
        undo.callback(gc.unfreeze)
        undo.callback(gc.collect)
        gc.disable()
        gc.freeze()
        yield


@contextlib.contextmanager
def _fake_job(hosts: Sequence[str], rank: int) -> Iterator[None]:
    if dist.is_initialized():
        raise MetaoptError("Activations can't be counted in a process that has joined a job.")
    hook = sys.excepthook  # torch wraps it for each process group, to put the rank in each line.
    torch_private.start_fake_process_group(rank=rank, world_size=len(hosts))
    try:
        with overridden({"LOCAL_WORLD_SIZE": str(hosts.count(hosts[0]))}):
            init("gloo")
        yield
    finally:
        dist.destroy_process_group()
        torch_private.forget_meshes()
        sys.excepthook = hook


def _gpu_kernels() -> contextlib.AbstractContextManager[Any]:
    """Have the CPU keep for backward what a GPU would, where the two differ much."""
    attention = F.scaled_dot_product_attention

    def fused_attention(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> torch.Tensor:
        if len(args) > 2 and (extra := args[0].shape[-1] - args[2].shape[-1]) > 0:
            # The CPU's fused kernel needs values as wide as the queries, and a GPU's does not.
            padded = fused_attention(*args[:2], F.pad(args[2], (0, extra)), *args[3:], **kwargs)
            return padded[..., :-extra]
        # With dropout, the CPU keeps every score. A GPU's kernel draws the mask again.
        return attention(*args[:4], *[0.0] * (len(args) > 4), *args[5:], **kwargs)

    def dropout(
        input: torch.Tensor, p: float = 0.5, training: bool = True, *_: Any, **__: Any
    ) -> Any:
        # Its mask has one byte for each element.
        return torch.native_dropout(input, p, True)[0] if training and p else input

    return replaced(F, scaled_dot_product_attention=fused_attention, dropout=dropout)
