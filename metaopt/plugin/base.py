"""The class from which every meta-optimizer derives, built in or not."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from metaopt.errors import MetaoptError
from metaopt.model.batch import Batch
from metaopt.optim.needs import Needs
from metaopt.parameters.shard import Piece, Shard
from metaopt.plugin.context import Context, Strategy
from metaopt.plugin.job import Job, JobView, Outcome
from metaopt.plugin.registry import TIERS
from metaopt.reduce.gradient import Gradient
from metaopt.reduce.passes import BackwardPasses
from metaopt.reduce.settings import ReducerSettings
from metaopt.topology import Topology


@dataclass(frozen=True)
class Refusal:
    """A no from `can_apply`, with the reason and the remedy. It counts as false."""

    reason: str

    def __bool__(self) -> bool:
        return False


class Layer:
    """One layer of a stack. By default, it passes every call on to the next."""

    def __init__(self, inner: Layer, job: Job) -> None:
        self.inner = inner
        """The next layer of the stack."""
        self._job = job

    def step(self) -> None:
        """Collective. Runs for each micro-batch, or inside the `window` tier for each window."""
        self.inner.step()

    def flush(self) -> None:
        """Collective. Close the window now. Override it if `step` holds some updates back."""
        self.step()

    def synchronize(self) -> None:
        """Collective. Make weights and buffers agree on all ranks."""
        self.inner.synchronize()

    def closes_window(self) -> bool:
        """Whether the coming `step` will reach the `parallel` tier, so that `.grad` is final."""
        return self.inner.closes_window()

    def closing_factor(self) -> float:
        """What `scale_gradient` will get if the coming `step` closes the window. `.grad` has it."""
        return self.inner.closing_factor()

    def loss_scale(self) -> float | None:
        """What to multiply the loss by, if anything. It may change only between windows."""
        return self.inner.loss_scale()

    def compute_loss(self, batch: Batch) -> tuple[torch.Tensor, float]:
        """Collective. For `train_batch`: run forward, and return the mean loss and its weight."""
        return self.inner.compute_loss(batch)

    def run_batch(self, batch: Batch, passes: BackwardPasses) -> torch.Tensor | None:
        """Collective. For `train_batch`: run forward and backward in parts, and return the loss.

        `None` asks for one `compute_loss` and one backward pass.
        """
        return self.inner.run_batch(batch, passes)


class MetaOptimizer(Layer):
    """Wraps the next one as `self.inner`. The innermost wraps the user's optimizer.

    Set the class attributes, override `step`, and decorate the class with `metaopt.register`.
    """

    name: ClassVar[str]
    """Gives `strategy.NAME` and `strategy.NAME_configs`."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """Further names for the toggle."""
    tier: ClassVar[str]
    """Its place in the stack. A tier's base class sets it."""
    order: ClassVar[int] = 100
    """Within a tier, lower is further out. Built-in members are below 100."""
    white_list: ClassVar[Collection[str]] = frozenset(TIERS)
    """What it may wrap: names or whole tiers."""
    black_list: ClassVar[Collection[str]] = frozenset()
    """What it never shares a stack with: names or whole tiers."""
    clash_reason: ClassVar[str] = ""
    """Why its lists keep others out, for the plan to say."""
    needs: ClassVar[Needs] = "global"
    """What `shards` must give it: any slices, whole tensors, or all tensors at once."""
    on_by_default: ClassVar[bool] = False
    """Whether a new strategy has the toggle on."""
    automatic: ClassVar[bool] = False
    """Whether it only saves time or memory.

    Then `strategy.auto` follows its `advice`, and it never displaces a member that doesn't.
    """
    keeps_own_gradient: ClassVar[bool] = False
    """Whether its state belongs to one rank's data, whatever the sharding."""
    needs_train_batch: ClassVar[bool] = False
    """Whether it must see the batch, so that `optimizer.backward` is an error."""
    edits_gradient: bool = True
    """Whether it may change a `shard.gradient`. If not, the gradient's norm is not taken again."""
    runs_ahead: ClassVar[bool] = False
    """Whether `step` may run before the host knows if a member further out skips the update.

    The gradient may then hold inf or NaN, and a skipped update must leave no trace: see
    `skip_flag` and `is_skipped`. If false, the host waits for that decision first.
    """

    @dataclass
    class Config:
        """One field for each option, with its type and default."""

    def __init__(self, inner: Layer, job: Job, context: Context) -> None:
        super().__init__(inner, job)
        self.job = JobView(job)
        """The running job."""
        self.context = context
        """The job as it was planned, narrowed by the members outside."""
        self.config = self.config_in(context)
        """This member's `Config`, as the strategy has it."""

    # Planning. These need no cluster, and change nothing.

    @classmethod
    def config_in(cls, context: Context) -> Any:
        """This class's `Config`, as the context's strategy has it."""
        return getattr(context.strategy, f"{cls.name}_configs").typed

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        """Whether it suits the job. A `Refusal` says why not."""
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        """Why this job would gain from the toggle, if it would."""
        return None

    @classmethod
    def enable(cls, strategy: Strategy, context: Context) -> None:
        """Turn the toggle on, with settings that suit the context."""
        setattr(strategy, cls.name, True)

    @classmethod
    def disable(cls, strategy: Strategy) -> None:
        """Turn the toggle off and reset its configs."""
        setattr(strategy, cls.name, False)
        delattr(strategy, f"{cls.name}_configs")

    @classmethod
    def fall_back(cls, strategy: Strategy) -> str | None:
        """It was refused. Change its configs to the next best, if there are any, and name them."""
        return None

    @classmethod
    def claim_axis(cls, context: Context) -> tuple[str, int] | None:
        """The axis over which it splits the model's work, and its size.

        Ranks along `"pipeline"`, `"context"` and `"tensor"` read the same batch, and each must end
        up with the whole loss. Along `"tensor"`, each has the whole gradient of what is not split.
        Along `"context"`, the gradient is the mean of the ranks'. Along `"expert"`, that of a
        parameter which is split on it is the sum over all the ranks' tokens.

        Leaving the member out would change the batch, so a refusal is a `StrategyError`, except in
        a job of one rank.
        """
        return None

    @classmethod
    def is_required(cls, context: Context) -> bool:
        """Whether to join the stack with the toggle off, if the tier has room."""
        return False

    @classmethod
    def narrow(cls, context: Context) -> Context:
        """The context for those inside."""
        return context

    @classmethod
    def configure_reducer(cls, settings: ReducerSettings, context: Context) -> ReducerSettings:
        """Add to what the members outside have asked for."""
        return settings

    @classmethod
    def local_sizes(cls, context: Context) -> dict[torch.Tensor, int]:
        """For rehearsals: a rank's number of elements of each parameter that it splits."""
        return {}

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        """What the plan should tell the user."""
        return []

    @classmethod
    def warnings(cls, context: Context) -> list[str]:
        """What `compose` should warn of."""
        return []

    @classmethod
    def to_deepspeed(cls, config: Any) -> dict[str, Any] | Refusal:
        """The entries of a DeepSpeed config that mean the same."""
        return Refusal("it has no counterpart there. Turn it off, or train through compose.")

    # Hooks. The stack calls them on every member, so they need not be passed on.

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        """Collective. Change the model in place, before it is sharded. Outer members go first.

        All ranks have rank 0's values, unless a model on the meta device is yet to be split or
        sharded. The optimizer follows a parameter that is replaced under the same name, and a new
        one joins its first group. New tensors get rank 0's values.
        """

    @classmethod
    def place_parameters(cls, context: Context) -> dict[torch.Tensor, int]:
        """For the member that claims `"pipeline"`: the rank along it that holds each parameter.

        The other ranks get a `RemoteParameter` in its place.
        """
        return {}

    def setup(self) -> None:
        """Collective. Called once, when the model has its final form."""

    def weights_loaded(self, names: Set[str]) -> None:
        """`load_state_dict` has replaced these parameters' values since the last micro-batch."""

    def update_shards(self, shards: list[Shard]) -> list[Shard]:
        """Called just before the user's optimizer. Update any of `shards`, and return the rest."""
        return shards

    def state_dict(self) -> dict[str, Any]:
        """This member's state on this rank, as tensors and plain values."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    def pieces(self) -> list[Piece]:
        """Views of per-element state that is spread over all ranks, so that it can be resharded."""
        return []

    def averages(self) -> dict[Shard, torch.Tensor] | None:
        """What `optimizer.averaged_weights` puts in the place of each shard's weight."""
        return None

    def stats(self) -> dict[str, float]:
        """Its entries of `optimizer.stats`, for the time since the last call."""
        return {}

    def flush(self) -> None:
        if TIERS.index(self.tier) <= TIERS.index("window"):
            self.inner.flush()
        else:
            self.step()

    # What the stack offers.

    @property
    def model(self) -> nn.Module:
        """The user's model."""
        return self._job.table.model

    @property
    def outcome(self) -> Outcome:
        """Of the current step. To skip an update, set `reason` and don't call `inner.step`.

        Inside the `parallel` tier, the host waits here for the gradient's norm.
        """
        self._job.settle()
        return self._job.outcome

    @property
    def micro_batches(self) -> int:
        """The number in the open window. During `step`, the current one counts."""
        return self._job.window.micro_batches

    @property
    def windows(self) -> int:
        """The number closed so far, skipped ones too."""
        return self._job.window.closed

    def shards(self) -> list[Shard]:
        """The parts that this rank updates. Inside the `parallel` tier, those with a gradient.

        More come as parameters are unfrozen, and `load` may replace them all.
        """
        gradient = self._job.window.gradient
        return list(self._job.shards.all) if gradient is None else gradient.read()

    def sum_per_tensor(self, values: torch.Tensor | Sequence[torch.Tensor | float]) -> torch.Tensor:
        """Collective. Turn sums over shards into sums over their whole tensors, in float64.

        `values` has a number for each of `shards()`, or is a tensor with a row for each.
        """
        job, device = self._job, self._job.reducer.group.device
        shards = job.shards.all if job.window.gradient is None else job.window.gradient.shards
        if not isinstance(values, torch.Tensor):
            numbers = [torch.as_tensor(v, dtype=torch.float64).to(device) for v in values]
            values = torch.stack([n.reshape(()) for n in numbers]) if numbers else torch.zeros(0)
        if len(values) != len(shards):
            raise MetaoptError(f"sum_per_tensor got {len(values)} values for {len(shards)} shards.")
        return job.shards.sum_per_tensor(shards, values.to(device, torch.float64))

    def publish(self) -> None:
        """Collective. Copy shards to the model on every rank of the replica.

        Needed after changing weights outside the `parallel` tier. Inside it, an update does it.
        """
        self._job.publish()

    def scale_gradient(self, factor: float | torch.Tensor) -> None:
        """Multiply the window's gradient, at no cost. All ranks must give the same factor.

        It may be a tensor of one element, for which the host does not wait.
        """
        window = self._job.window
        if window.gradient is None:
            window.factor *= float(factor)
        else:
            window.gradient.scale(factor)

    def report_trust_ratios(self, ratios: torch.Tensor) -> None:
        """For `optimizer.layer_norms`: a rule's ratio for each of `shards()`."""
        self._job.last_gradient.trust_ratios = ratios

    def gradient_norm(self) -> float:
        """Collective. The 2-norm of the replica's whole gradient, as it is now."""
        return self._measured().norm()

    def gradient_norm_tensor(self) -> torch.Tensor:
        """Collective. `gradient_norm` in a float64 tensor, for which the host does not wait.

        It has no dimensions, and is on the device unless the host has the number already. It is
        finite if `gradient_is_finite`.
        """
        return self._measured().norm_tensor()

    def gradient_is_finite(self) -> bool:
        """Collective. Whether every element on every rank of the replica is finite."""
        return math.isfinite(self._measured().measured.item())

    def step_if(self, condition: torch.Tensor, otherwise: str) -> None:
        """Collective. Call `inner.step()`, or skip the update with `otherwise` as the reason.

        For members inside the `parallel` tier. `condition` is a tensor of one boolean, the same
        on all ranks of the replica. Where it can, the stack queues the update before the host reads
        that. `outcome` is final when this returns.
        """
        job, gradient = self._job, self._job.gradient
        is_on_device = gradient.runs_ahead and condition.device.type == self.job.device.type
        gradient.skip.unless(condition, otherwise, wait=not is_on_device)
        if gradient.skip.reason is None:
            self.inner.step()
            job.settle()
        else:
            job.outcome.reason = gradient.skip.reason

    def skip_flag(self) -> torch.Tensor | None:
        """Under `runs_ahead`: a float32 on the device that is 1 if the update is skipped, else 0.

        It is `None` if no skip is possible. Where it is 1, change no tensor that outlives the
        update. Entries that you put in a `shard.state` after this call are then taken back for you.
        """
        return self._job.gradient.skip.flag()

    def is_skipped(self) -> bool:
        """Under `runs_ahead`: whether a `step_if` skips this update. The host waits to know.

        After `inner.step()` it knows already.
        """
        return self._job.is_skipped()

    def _measured(self) -> Gradient:
        # The stack decides whether to measure again, since only one rank may have made an edit.
        gradient = self._job.gradient
        if self.name in self._job.behind_edits:
            gradient.read()
            gradient.measure()
        return gradient
