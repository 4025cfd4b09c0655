"""The interface behind which gradients and weights move between the ranks of the data axis."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.placement import Placement
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param, ParameterTable
from metaopt.reduce.micro_batch import Compression, MicroBatch, Schedule
from metaopt.reduce.own_gradient import stamp
from metaopt.reduce.packing import Packing
from metaopt.reduce.weighting import Weighting

Names = list[list[str]]

SMALL = 2**14
"""Gradients of fewer elements wait in `.grad` and are moved together, which spares Python."""

_BEFORE_ANY = MicroBatch(
    Schedule(None, False, Compression()), Weighting(0.0, None, None, frozenset(), 1), 0.0, set()
)


@dataclass(frozen=True)
class Totals:
    """What the ranks of a replica know together once their window has closed."""

    weight: float
    used: Set[Param]
    pending: Set[Param]
    """What `Reducer.pending` gave on any rank."""
    factor: float
    """Multiplies the weighted mean."""
    compression: Compression


@dataclass(frozen=True)
class Reduced:
    """The window's gradient is `factor` × `gradients`, which lie in `buffers`."""

    gradients: Mapping[Shard, torch.Tensor]
    buffers: Sequence[torch.Tensor]
    factor: float


class Peers(NamedTuple):
    """The ranks that have the same local tensor of a parameter, and each a term of its gradient."""

    group: Group
    sharers: Group
    """Those of them that divide one copy of the update."""
    copies: Group
    """Those of them that have the same shards."""

    @classmethod
    def unsharded(cls, group: Group) -> Peers:
        return cls(group, group.alone(), group)


Consumer = Callable[[Reduced | None], None]
"""Runs the update. It gets `None` for a gradient that was dropped for holding inf or NaN."""


class Reducer(abc.ABC):
    """Holds a window's sum of gradients, reduces it, and publishes updated shards.

    For each micro-batch the window calls `begin`, `backward` if there is a loss, and `end`. As it
    closes it calls `reduce`, and then `release`.
    """

    kind: str
    """Names it in saved state."""
    expert_peers: Peers | None = None
    can_admit_later = True
    """Whether parameters may join after the first generation."""
    uses_shared_groups = False
    """Whether its collectives in backward can't be told from the user's."""
    reduces_apart_from_update = True
    """Whether `reduce` may be called before `step`, and its result be kept."""
    gathers_in_backward = False
    """Whether a backward pass needs the other ranks, even if it sends no gradient."""
    gatherer: Any = None
    """At stage 3, what gathers the model's weights."""
    packing: Packing | None = None
    """How it fills its buckets, if it has any."""
    batch: MicroBatch = _BEFORE_ANY

    def __init__(self, table: ParameterTable, masters: MasterWeights, group: Group) -> None:
        self.table, self.masters, self.group = table, masters, group
        self.peers = Peers.unsharded(group)
        self.params: list[Param] = []
        """The table's, without those that are remote."""
        self._moves_from: float = SMALL
        """The size from which a gradient is moved as it arrives."""
        self.stamped: set[Param] = set()
        """Those to which a plain backward pass has given a gradient since `.grad` was emptied."""
        self.gradient_may_be_final = False
        """Whether such a gradient has so far always been the whole of its window's."""
        self.on_plain_gradient: Callable[[], Callable[[Param], None] | None] = lambda: None
        """A weak reference to what hears of the gradients of a plain backward pass."""
        self.rivals: weakref.WeakSet[Reducer] = weakref.WeakSet()
        """Those of other composed optimizers that have some of the same parameters."""
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)

    @property
    def in_backward(self) -> bool:
        return self.batch.in_backward

    def peers_of(self, placement: Placement) -> Peers:
        is_expert = placement.split_axis == "expert"
        return self.expert_peers if self.expert_peers and is_expert else self.peers

    # Parameters

    def admit(self, params: Sequence[Param]) -> list[Shard]:
        """Make room for a new generation, and return this rank's shards of it."""
        self.params += (params := [param for param in params if not param.placement.is_remote])
        for param in params:
            for other in torch_private.accumulation_hooks(param.tensor).values():
                if isinstance(other, GradientHook) and (rival := other.reducer()) is not None:
                    self.rivals.add(rival)
                    rival.rivals.add(self)
            hook = GradientHook(self, param)
            tensor = param.tensor.requires_grad_()  # A load may admit one that is frozen now.
            self._hooks.append(tensor.register_post_accumulate_grad_hook(hook))
            tensor.requires_grad_(param.trainable)
        return self._lay_out(params)

    def clear(self) -> None:
        """Forget all parameters."""
        self.release()
        self.params = []
        _remove(self._hooks)

    def accept_layout(self) -> None:
        """Every rank is known to have admitted the same parameters."""

    def layout(self) -> Names:
        """The names of the parameters, grouped as they are stored."""
        return [[param.name for param in self.params]]

    def accepts(self, layout: Names, packing: Packing | None) -> bool:
        """Whether a rank's own state, saved with that `layout`, fits under that `packing`."""
        return layout == self.layout()

    # A micro-batch

    def sends(self, schedule: Schedule) -> bool:
        """Whether such a micro-batch has a *round*, in which every bucket leaves once."""
        return False

    def is_busy(self) -> bool:
        """Whether another optimizer of the model has a round under way, and must end it first."""
        return False

    def serve_gathers(self) -> None:
        """Collective. Take part in what other ranks gather, until all have called this."""

    def begin(self, batch: MicroBatch) -> None:
        self.batch = batch

    def backward(self, loss: torch.Tensor) -> None:
        with self.running_autograd():
            loss.backward()

    def running_autograd(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def on_gradient(self, param: Param) -> None:
        """Autograd has left a gradient in `.grad`, which is usually the parameter's only one."""
        if self.batch.in_backward and param.trainable:
            self.batch.has_begun = True
            if param.numel >= self._moves_from or param.placement.shard is not None:
                self._collect([param])
            self._arrived(param)
        elif param.tensor.grad is not None:
            self.stamped.add(param)
            stamp(param.tensor.grad, watch_data=not self.gradient_may_be_final)

    def end(self) -> None:
        """The micro-batch's gradients have all come."""
        self._collect(self.params)
        self.stamped.clear()

    def before_step(self) -> None:
        """The user's `step` has been called."""

    def _collect(self, params: Sequence[Param]) -> None:
        if gradients := self.batch.take(params):
            self._add(gradients, self.batch.unit)

    def _arrived(self, param: Param) -> None:
        pass

    # The window

    def pending(self) -> Set[Param]:
        """A parameter of each bucket that has something left to send as the window closes."""
        return set()

    @abc.abstractmethod
    def reduce(self, totals: Totals, consume: Consumer) -> None:
        """Collective. Call `consume` with the weighted mean."""

    def publish(self, params: Set[Param] | None) -> None:
        """Collective. Copy this rank's shards to the other ranks: those of `params`, or all."""

    @abc.abstractmethod
    def release(self) -> None:
        """Forget the sum."""

    @abc.abstractmethod
    def state_dict(self) -> Any:
        """This rank's part of the sum."""

    @abc.abstractmethod
    def load_state_dict(self, state: Any, layout: Names) -> None: ...

    @abc.abstractmethod
    def _lay_out(self, params: Sequence[Param]) -> list[Shard]: ...

    @abc.abstractmethod
    def _add(self, gradients: dict[Param, torch.Tensor], factor: float) -> None:
        """Add `factor` × each gradient to the sum."""


class GradientHook:
    """A parameter holds it, so it must not keep a discarded optimizer's reducer alive."""

    def __init__(self, reducer: Reducer, param: Param) -> None:
        self.reducer, self._index = weakref.ref(reducer), param.index

    @torch_private.never_compiled
    def __call__(self, tensor: torch.Tensor) -> None:
        if (reducer := self.reducer()) is None:
            return
        param, batch = reducer.table.params[self._index], reducer.batch
        if not batch.in_backward and (listener := reducer.on_plain_gradient()) is not None:
            listener(param)
        hooks = torch_private.accumulation_hooks(tensor)
        if len(hooks) > 1 and self._goes_last(hooks) and reducer.in_backward:
            return  # The script's later hooks must find the gradient. It moves as backward ends.
        reducer.on_gradient(param)

    def _goes_last(self, hooks: Any) -> bool:
        """Get behind the script's hooks from the next gradient on. Returns whether it had to."""
        keys = list(hooks)
        own = next((key for key in keys if hooks[key] is self), None)
        others = [] if own is None else keys[keys.index(own) + 1 :]
        if has_to := any(not isinstance(hooks[key], GradientHook) for key in others):
            hooks[own] = hooks.pop(own)
        return has_to


@torch_private.never_compiled
def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
