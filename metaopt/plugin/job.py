"""The running job: the parts that `compose` puts together, and the view that members have of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from metaopt.cluster.replay import Replay
from metaopt.comm.exchange import Exchange, Message
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_buffers, mean_of_rows
from metaopt.elastic.membership import Membership
from metaopt.errors import MetaoptError
from metaopt.model.names import persistent_buffers
from metaopt.parameters.link import Link
from metaopt.parameters.placement import home_of
from metaopt.parameters.shard import Shard
from metaopt.parameters.shard_set import ShardSet
from metaopt.parameters.table import Param, ParameterTable
from metaopt.reduce.gradient import Gradient, Norm
from metaopt.reduce.packing import Packing
from metaopt.reduce.reducer import Reducer
from metaopt.reduce.window import Window
from metaopt.topology import Topology


@dataclass
class Outcome:
    """What one call of `step` or `flush` did."""

    applied: bool = False
    """Whether the weights were updated."""
    reason: str | None = None
    """If not, why: `"accumulating"`, `"nonfinite"`, `"empty"`, or a plugin's own word."""
    grad_norm: float | None = None
    """Of the replica's whole gradient, unscaled and before clipping, if a window closed on one."""
    loss_scale: float = 1.0
    """The one that the next window will use."""


@dataclass
class LastGradient:
    """What this rank knows of the last window that had a gradient."""

    norm: Norm | None = None
    """As the gradient was reduced."""
    params: Sequence[Param] = ()
    squares: torch.Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float64))
    """This rank's term of the sum of squares of each of `params`."""
    shards: Sequence[Shard] = ()
    trust_ratios: torch.Tensor | None = None
    """For each of `shards`, if a rule has any."""


@dataclass(eq=False)
class Job:
    """What the layers of one stack share. It is not public: members see a `JobView`."""

    topology: Topology
    table: ParameterTable
    shards: ShardSet
    reducer: Reducer
    window: Window
    replay: Replay
    link: Link
    membership: Membership | None = None
    resident_bytes: Callable[[], float] = float
    updates: int = 0
    outcome: Outcome = field(default_factory=Outcome)
    last_gradient: LastGradient = field(default_factory=LastGradient)
    behind_edits: set[str] = field(default_factory=set)
    """The members that may find the gradient edited, by themselves or by one further out."""
    step_with_closure: Callable[[torch.optim.Optimizer, Sequence[Shard]], None] | None = None
    """Steps an optimizer that may call the script's closure again."""
    in_place_of_update: Callable[[], None] | None = None
    """Takes the gradient of such a call, once it has been through the `gradient` tier."""

    @contextlib.contextmanager
    def using_shards(self) -> Iterator[None]:
        """Whatever reads or writes a `shard.weight` runs inside, with no autograd.

        Outside, the user's code may edit the model. So masters take in those edits when they are
        first read inside, and are closed again at the end.
        """
        self.shards.masters.release()
        try:
            with torch.no_grad():
                yield
        finally:
            self.shards.masters.release()

    def put_weights(self, weights: Mapping[Shard, torch.Tensor]) -> None:
        """Collective. Give these shards other values, and publish them."""
        with self.using_shards():
            for shard, values in weights.items():
                shard.weight.copy_(values)
            self.publish()

    def refresh(self, admit: bool = True) -> None:
        """Note what is frozen, and take in parameters that were added or unfrozen."""
        if (new := self.table.find_new()) and admit:
            self.admit(new)

    def admit(self, tensors: Sequence[torch.Tensor]) -> None:
        """Start to train these, as one generation."""
        if self.table.params and not self.reducer.can_admit_later:
            raise MetaoptError(
                f"A parameter of shape {tuple(tensors[0].shape)} became trainable after compose, "
                "but DeepSpeed fixes its partitions at the start. Use engine='native'."
            )
        if self.topology.size("pipeline") > 1 and not all(map(home_of, tensors)):
            raise MetaoptError(
                "A parameter that was made after compose belongs to no stage of the pipeline. Put "
                "it in the model before compose, frozen if need be."
            )
        params = self.table.add(tensors)
        self.shards.add(params, self.reducer.admit(params))

    def clear(self, packing: Packing | None) -> None:
        """Forget all parameters and their shards, so that they can be admitted in another way."""
        self.reducer.clear()
        self.reducer.packing = packing
        self.shards.clear()
        self.table.clear()
        self.last_gradient = LastGradient()

    def publish(self, everything: bool = True) -> None:
        """Collective. Copy shards to the model on all ranks: all, or those that had a gradient."""
        with span("publish"):
            self.shards.masters.write_back(f"{self.window.closed} {everything}")
            self.reducer.publish(None if everything else self.window.used)
        self.link.publications += 1
        if everything:
            self.window.drift.note_versions()

    def meet(self, purpose: str, message: Message, at_once: bool, with_buffers: bool) -> Exchange:
        """Collective. Under `elastic`, begin the one meeting of this step."""
        assert self.membership is not None
        buffers = list(persistent_buffers(self.table.model).values()) if with_buffers else []
        average_buffers(self.window.group, buffers)
        message = Message(message.summed, [*message.gathered, *(b.flatten() for b in buffers)])
        purpose += f" of {sum(param.shape.numel() for param in self.table.params)} values"
        exchange = self.membership.start(
            f"{purpose}, {len(buffers)} buffers", self.window.closed, message, at_once
        )
        if buffers and (received := exchange()) is not None:
            for buffer, rows in zip(buffers, received.rows[-len(buffers) :], strict=True):
                buffer.data.copy_(mean_of_rows(rows).view(buffer.shape))
        return exchange

    def settle(self) -> None:
        """During an update, wait until `outcome` has the norm and what the device has decided."""
        if (gradient := self.window.gradient) is None or self.last_gradient.norm is None:
            return
        self.outcome.grad_norm = self.last_gradient.norm.item()
        if gradient.skip.is_possible and (reason := gradient.skip.wait()):
            self.outcome.reason, self.last_gradient.trust_ratios = reason, None

    def is_skipped(self) -> bool:
        """Whether a condition of this update is false. It waits only if that is possible."""
        if (skip := self.gradient.skip).is_possible:
            self.settle()
        return skip.reason is not None

    @property
    def gradient(self) -> Gradient:
        if self.window.gradient is None:
            raise MetaoptError("The gradient exists only inside the parallel tier.")
        return self.window.gradient


class JobView:
    """The running job, as a meta-optimizer sees it in `self.job`."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def topology(self) -> Topology:
        """This rank's place on the axes, and the groups along them."""
        return self._job.topology

    @property
    def device(self) -> torch.device:
        """The one on which this rank trains."""
        return self._job.reducer.group.device

    @property
    def updates(self) -> int:
        """The number of updates applied so far."""
        return self._job.updates

    @property
    def resident_bytes(self) -> float:
        """What a rank holds in a pass beside activations. It is known under `recompute`."""
        return self._job.resident_bytes()

    @property
    def live_replicas(self) -> int:
        """The number that took part in the last meeting."""
        membership = self._job.membership
        return self.topology.size("replica") if membership is None else len(membership.counted)

    @property
    def is_replaying(self) -> bool:
        """Whether this rank has run out of data, and repeats a batch that must not count."""
        return self._job.replay.active

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of all the user's optimizers."""
        return self._job.table.groups

    @property
    def params(self) -> Sequence[Param]:
        """Every parameter that is or was being trained, in the same order on all ranks."""
        return self._job.table.params

    @property
    def shards(self) -> Sequence[Shard]:
        """All that this rank updates, with a gradient or not."""
        return self._job.shards.all

    @property
    def shards_are_partial(self) -> bool:
        """Whether any rank's shards may be less than whole tensors."""
        return self._job.shards.are_partial

    @property
    def losses(self) -> list[tuple[torch.Tensor | None, float]]:
        """This rank's losses in the open window, with their weights.

        A plain `loss.backward()` leaves `None` for the loss.
        """
        return list(self._job.window.losses)

    def gradient_squares(self) -> torch.Tensor:
        """The sum of squares of each gradient in `shards()`. Call it first, to spare a pass."""
        return self._job.gradient.squares()

    def join(
        self, parts: Mapping[Shard, torch.Tensor], params: Sequence[Param]
    ) -> list[torch.Tensor]:
        """Collective. For each parameter, a whole tensor from the ranks' `parts`, or else zeros."""
        return self._job.shards.join(parts, params)

    def cut(self, whole: torch.Tensor, shard: Shard) -> torch.Tensor:
        """Of a tensor in the parameter's shape, the part that matches `shard.weight`."""
        return shard.cut(whole)

    def fit_state(self) -> None:
        """Cut optimizer state that covers whole tensors down to the shards."""
        self._job.shards.fit_state(self.params)
