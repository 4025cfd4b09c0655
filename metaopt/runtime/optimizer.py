"""The optimizer that `compose` returns."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.cluster import Cluster
from metaopt.comm.agreement import together
from metaopt.comm.faults import ending_job_on_error
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_tensors, broadcast_tensors
from metaopt.errors import MetaoptError
from metaopt.model.batch import Batch, LossFunction, checked_loss
from metaopt.optim.needs import needs_of
from metaopt.parameters.drift import require_agreement
from metaopt.parameters.frozen_values import FrozenValues
from metaopt.parameters.placement import is_dtensor, is_sharded
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param
from metaopt.planning.plan import Plan
from metaopt.plugin.base import Layer, MetaOptimizer
from metaopt.plugin.job import Job, Outcome
from metaopt.plugin.tiers.compression import compression_in
from metaopt.reduce.micro_batch import Schedule
from metaopt.reduce.passes import BackwardPasses
from metaopt.runtime import inner_optimizer
from metaopt.runtime import state_dict as packing
from metaopt.runtime.healing import Healing
from metaopt.runtime.monitor import Monitor, layer_norms
from metaopt.runtime.own_draws import OwnDraws
from metaopt.runtime.same_batch import SameBatch
from metaopt.runtime.scheduler import WrappedScheduler
from metaopt.runtime.state import RunState, Stateful
from metaopt.topology import Topology

Tracked = TypeVar("Tracked", bound=Stateful)

_CHANGE_NOTHING = {"data_parallel", "skip_nonfinite", "recompute"}


class ComposedOptimizer(Optimizer):
    """The user's optimizer, inside its stack of meta-optimizers.

        for x, y in cluster.iterate(loader):
            optimizer.backward(F.cross_entropy(model(x), y), weight=len(y))
            optimizer.step()
            optimizer.zero_grad()
        optimizer.flush()

    `param_groups`, `state` and `defaults` are the inner optimizer's own, and so are any methods
    that its class adds to torch's, such as a schedule-free optimizer's `train` and `eval`.
    """

    def __init__(
        self,
        plan: Plan,
        stack: Layer,
        members: Sequence[MetaOptimizer],
        job: Job,
        cluster: Cluster,
        same_batch: SameBatch,
        own_draws: OwnDraws | None,
    ) -> None:
        self.plan = plan
        """What `compose` made of the strategy. Print it to see a table."""
        self._stack, self._members, self._job, self._cluster = stack, members, job, cluster
        self._window, self._optimizers = job.window, job.table.optimizers
        self._state = RunState(job, members, cluster)
        self._same_batch, self._own_draws, self._should_stop = same_batch, own_draws, False
        self._needs_train_batch = next((m.name for m in members if m.needs_train_batch), None)
        self._has_replica_tier = any(member.tier == "replica" for member in members)
        self._state_is_fresh = self._holds_averages = False
        self._monitor, self._frozen_values = Monitor(job, members), FrozenValues(job.table)
        self._begin_outcome()
        # Not `__init__`, which would make groups of its own. This sets up the hook tables alone.
        super().__setstate__({})
        torch_private.share_state_dict_hooks(self, self._optimizers[0])
        is_plain = cluster.world_size == 1 and set(plan.applied) <= _CHANGE_NOTHING
        for optimizer in self._optimizers:
            if not is_plain:
                inner_optimizer.guard_step(optimizer, job)
            if not job.shards.are_everything or job.shards.masters.half:
                inner_optimizer.run_methods_on_shards(optimizer, job)
        self._healing = None if job.membership is None else Healing(self._state, job.membership)

    def __getattr__(self, name: str) -> Any:
        """What the user's optimizer adds to torch's. In a list, a method is called on each."""
        if name == torch_private.ASKED_BY_GRAD_SCALER and "_stack" in vars(self):
            self._require_own_scaler_to_work()
        optimizers = vars(self).get("_optimizers", ()) if name[0] != "_" else ()
        found = [getattr(each, name) for each in optimizers if hasattr(each, name)]
        # Trainers that find an optimizer inside this one would go around the stack.
        if not found or isinstance(found[0], Optimizer):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if len(found) == 1 or not callable(found[0]):
            return found[0]
        return lambda *args, **kwargs: [method(*args, **kwargs) for method in found]

    def __reduce__(self) -> NoReturn:
        raise MetaoptError("A composed optimizer can't be pickled or copied. Use its state_dict().")

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        if len(self._optimizers) == 1:
            return self._optimizers[0].param_groups
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        if len(self._optimizers) == 1:
            return self._optimizers[0].state
        return collections.defaultdict(
            dict, {k: v for o in self._optimizers for k, v in o.state.items()}
        )

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """For a list, the settings that all its optimizers have."""
        first, *others = (optimizer.defaults for optimizer in self._optimizers)
        return {key: value for key, value in first.items() if all(key in o for o in others)}

    @property
    def topology(self) -> Topology:
        """Where this rank lies on the axes of the job, and which batch it reads."""
        return self._job.topology

    @property
    def last_step(self) -> Outcome:
        """What the latest `step`, or the latest `flush` of a window, did."""
        return self._job.outcome

    @property
    def updates(self) -> int:
        """Updates applied so far."""
        return self._job.updates

    @property
    def windows(self) -> int:
        """Windows closed so far, skipped ones too."""
        return self._window.closed

    @property
    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1, under `init(handle_signals=True)`.

        It turns true on all ranks as the same window closes, so the loop can save and exit.
        """
        return self._should_stop

    @torch_private.never_compiled
    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor = 1.0) -> None:
        """Add one micro-batch to the window. `loss` is a mean over `weight` items.

        The gradient, with whatever was in `.grad`, moves into a private sum. Weight 0 adds nothing,
        even if the loss is NaN. A weight on a GPU makes the host wait for it.
        """
        if name := self._needs_train_batch:
            raise MetaoptError(
                f"{name} divides the batch itself, so it can't start from a loss. Call "
                "optimizer.train_batch(inputs, targets, loss_fn) in place of forward, backward and "
                "step."
            )
        self._backward(*checked_loss(loss, weight))

    def _backward(self, loss: torch.Tensor, weight: float) -> None:
        if is_dtensor(loss) and self.topology.size("tensor") * self.topology.size("expert") > 1:
            raise MetaoptError(
                "The loss is a DTensor, so a term of it was computed from a split parameter. Call "
                ".full_tensor() on each such term before you add it to the others."
            )
        with span("backward"):
            self._catch_up()
            self._window.backward(loss, self._counted(weight), self._schedule())

    @torch_private.never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. End a micro-batch, empty `.grad`, and update if the window is full.

        Without a `backward` before it, what is in `.grad` is a micro-batch of weight 1.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with span("step"):
            if not self._window.after_backward:
                self._catch_up()
            self._window.end_micro_batch(self._counted(1.0), self._schedule())
            self._state_is_fresh = False
            self._descend(self._stack.step)
        return loss

    @torch_private.never_compiled
    def minimize(self, loss: torch.Tensor, weight: float | torch.Tensor = 1.0) -> Outcome:
        """Collective. `zero_grad`, `backward` and `step` in one. Returns `last_step`."""
        self.zero_grad()
        self.backward(loss, weight)
        self.step()
        return self.last_step

    @torch_private.pausing_compiler
    def train_batch(
        self, inputs: Any, targets: Any = None, loss_fn: LossFunction | None = None
    ) -> torch.Tensor:
        """Collective. Forward, `backward` and `step` for one micro-batch. Returns its loss.

        `inputs` is a tensor, a tuple of arguments or a dict of keyword arguments for the model.
        `loss_fn(output, targets)` returns the mean loss and its weight. Without it, a Hugging Face
        model's `labels` give both. They may be among the inputs, or be `targets`.
        """
        loss = self._run_batch(Batch.of(self._job.table.model, inputs, targets, loss_fn))
        self.step()
        return loss

    def _run_batch(self, batch: Batch) -> torch.Tensor:
        """Collective. Forward and backward."""
        job, size = self._job, self.topology.size
        self._window.require_between_micro_batches("train_batch")
        self.zero_grad()
        self._catch_up()
        is_shared = size("pipeline") * size("context") * size("expert") > 1
        with (
            self._same_batch.checked(job.table.model, batch.args, batch.kwargs),
            ending_job_on_error() if is_shared else contextlib.nullcontext(),
            # A pipeline calls the model several times, and derives all their seeds from one.
            self._own_draws.forked()
            if self._own_draws and size("pipeline") > 1
            else contextlib.nullcontext(),
            torch.enable_grad(),
        ):
            counts = not self._cluster.replaying
            passes = BackwardPasses(self._window, job.reducer, self._schedule(), counts)
            if (loss := self._stack.run_batch(batch, passes)) is not None:
                self._window.end_backward(loss, passes.weight, set())
                return loss
            loss, weight = self._stack.compute_loss(batch)
            self._backward(loss, weight)
        return loss.detach()

    @torch_private.never_compiled
    def flush(self) -> None:
        """Collective. Apply a short last window, and advance wrapped schedulers for it."""
        self._window.require_between_micro_batches("flush")
        self._job.link.require_whole()
        if self._window.micro_batches:
            self._catch_up()
            in_use = [scheduler for scheduler in self._state.schedulers if not scheduler._behind()]
            self._descend(self._stack.flush)
            for scheduler in in_use:
                scheduler.step()

    @torch_private.never_compiled
    def synchronize(self) -> None:
        """Collective. Make weights and buffers agree on all ranks. An open window stays open."""
        self._window.require_between_micro_batches("synchronize")
        self._catch_up()
        with torch.no_grad(), self._cluster._replay.paused():
            self._stack.synchronize()
            self._heal()
        self._job.shards.masters.release()

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Collective. Inside, the model holds the average that `ema` keeps, and can't be trained.

        Where there are replicas it holds the mean of their averages.
        """
        self._window.require_between_micro_batches("averaged_weights")
        self._catch_up()
        with torch.no_grad():
            kept = (each for m in self._members if (each := m.averages()) is not None)
            if (averages := next(kept, None)) is None:
                raise MetaoptError("averaged_weights() needs an average. Set strategy.ema = True.")
            own = {shard: shard.weight.detach().clone() for shard in averages}
            if (replicas := self.topology.collectives("replica")).size > 1:
                averages = {shard: average.clone() for shard, average in averages.items()}
                average_tensors(replicas, list(averages.values()))
        self._put_weights(averages)
        self._holds_averages = True
        try:
            yield
        finally:
            self._holds_averages = False
            self._put_weights(own)

    @torch_private.never_compiled
    def stats(self) -> dict[str, float]:
        """Figures for a log, as this rank sees them. Rates cover the time since the last call."""
        return self._monitor.read()

    @torch_private.never_compiled
    def layer_norms(self) -> dict[str, dict[str, float]]:
        """Collective. Each trained parameter's `weight_norm`, `grad_norm` and `trust_ratio`.

        The gradient is the last window's, before clipping. The ratio is the one that LARS or LAMB
        used, and otherwise `weight_norm / grad_norm`.
        """
        with torch.no_grad():
            norms = layer_norms(self._job)
        self._job.shards.masters.release()
        return norms

    def wrap_scheduler(self, s: Any) -> WrappedScheduler:
        """A scheduler to call after every `step`, which advances `s` once for each update.

        Where there are replicas it advances once for each window, so that they keep one rate.
        """
        for wrapped in self._state.schedulers:
            if s is wrapped or s is wrapped.scheduler:
                return wrapped
        if isinstance(s, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise MetaoptError(
                "ReduceLROnPlateau follows a metric and needs no wrapping. Step it yourself, with "
                "the same value on every rank, such as one from cluster.mean, and have it saved "
                "with optimizer.track."
            )
        if getattr(s, "optimizer", self) not in (self, *self._optimizers):
            raise MetaoptError("This scheduler was built on another optimizer.")
        job, has_replicas = self._job, self._has_replica_tier
        wrapped = WrappedScheduler(s, lambda: job.window.closed if has_replicas else job.updates)
        self._state.schedulers.append(wrapped)
        if self._healing is not None:
            self._healing.catch_up_scheduler(wrapped)
        return wrapped

    def track(self, name: str, thing: Tracked) -> Tracked:
        """Have checkpoints save and load `thing` too, for each data rank. Returns `thing`.

        It is anything with `state_dict` and `load_state_dict`, such as a `StatefulDataLoader` or a
        `ReduceLROnPlateau`. It may come after the `load`. Tracking a name again replaces its thing.
        """
        if not all(callable(getattr(thing, m, None)) for m in ("state_dict", "load_state_dict")):
            raise MetaoptError(
                f"track needs something with state_dict and load_state_dict, but got {thing!r:.80}."
            )
        if not isinstance(name, str):
            raise MetaoptError(f"track needs a string for a name, but got {name!r:.80}.")
        self._state.tracked[name] = thing
        if name in self._state.unclaimed:
            thing.load_state_dict(self._state.unclaimed.pop(name))
        return thing

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective. Parameters that are new to training start from rank 0's values."""
        self._window.require_between_micro_batches("add_param_group")
        group, count = self._cluster._everyone, len(self.param_groups)
        facts: dict[str, str] = {}
        try:
            with together(group, facts):
                if len(self._optimizers) > 1:
                    raise MetaoptError(
                        "Add the group to the optimizer of the list that should have it."
                    )
                needs = needs_of(self._optimizers[0])
                self._optimizers[0].add_param_group(param_group)
                if self._job.shards.are_partial and needs_of(self._optimizers[0]) != needs:
                    raise MetaoptError(
                        "8-bit state needs whole tensors, but compose has cut them already. Give "
                        "the optimizer a group with that state_dtype before compose."
                    )
                added, find = self.param_groups[-1]["params"], self._job.table.find
                tensors = [p for p in added if not (find(p) or is_dtensor(p) or is_sharded(p))]
                facts["the new group's parameters"] = str([(*t.shape, t.dtype) for t in tensors])
        except MetaoptError:
            del self.param_groups[count:]
            raise
        broadcast_tensors(group, tensors)

    @torch_private.never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear `.grad`. The window's sum stays."""
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none)
        self._job.reducer.stamped.clear()

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, an open window included. It involves no other rank."""
        self._window.require_between_micro_batches("state_dict")
        self._catch_up()
        return packing.pack(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's own `state_dict`, or a plain torch optimizer's."""
        self._window.require_between_micro_batches("load_state_dict")
        self._catch_up()
        with torch.no_grad():
            packing.unpack(state_dict, self._state)
        self._state_is_fresh = "metaopt" in state_dict
        self._resumed()
        for scheduler in self._state.schedulers:
            scheduler._skip_to_now()

    def _require_own_scaler_to_work(self) -> None:
        is_alone = self._cluster.world_size == 1 and self._job.membership is None
        if not (is_alone and self._window.grad_is_final(self._schedule())):
            raise MetaoptError(
                "A GradScaler would skip step() for one rank's or one micro-batch's overflow, and "
                "the others would go on without it. Remove the scaler and autocast, set "
                "strategy.amp = True with amp_configs = {'dtype': 'float16'}, and call "
                "optimizer.backward(loss) and optimizer.step()."
            )

    def _require_agreement(self) -> None:
        """Collective over the replica. Raise if its ranks differ in their weights or settings."""
        require_agreement(self._window.group, self._window.drift.all_facts())

    def _loaded_weights(self, params: Sequence[Param]) -> None:
        """A checkpoint has replaced these weights, and no other state."""
        self._job.table.loaded.update(params)
        self._job.table.was_loaded = True
        self._window.drift.note_versions()
        self._state_is_fresh = False

    def _resumed(self) -> None:
        self._job.shards.masters.release()
        self._monitor.restart()
        self._begin_outcome()

    def _heal(self) -> None:
        """Collective. Under `elastic`, after whatever may have been a meeting."""
        if self._healing is not None and self._healing.after_step():
            self._monitor.restart()

    def _put_weights(self, weights: dict[Shard, torch.Tensor]) -> None:
        with torch.no_grad():
            for shard, values in weights.items():
                shard.weight.copy_(values)
            self._job.publish()
        self._job.shards.masters.release()

    def _catch_up(self, replaces_state: bool = False) -> None:
        """Notice what the user has done to the model and the groups since the last call."""
        if self._holds_averages:
            raise MetaoptError(
                "The model holds averaged weights, so it can't be trained, saved or loaded now. "
                "Leave averaged_weights() first. metaopt.full_state_dict(model) works inside it."
            )
        if not replaces_state:
            self._job.link.require_whole()
        self._job.refresh(admit=not replaces_state)
        if self._job.table.was_loaded and not (self.windows or self._window.micro_batches):
            self._frozen_values.note()  # A restart loads them too, before it resumes.
        self._job.table.was_loaded = False
        if loaded := self._job.table.loaded:
            # Weights that are loaded together with our state are the ones that it belongs to.
            if not self._state_is_fresh:
                with torch.no_grad():
                    for member in self._members:
                        member.weights_loaded({param.name for param in loaded})
            if self._job.membership is not None:
                self._job.membership.note_load()
            loaded.clear()
            self._job.shards.masters.release()

    def _schedule(self) -> Schedule:
        stack = self._stack
        return Schedule(stack.loss_scale(), stack.closes_window(), compression_in(stack))

    def _counted(self, weight: float) -> float:
        return 0.0 if self._cluster.replaying else weight

    def _begin_outcome(self) -> None:
        for optimizer in (self, *self._optimizers):
            torch_private.mark_stepped(optimizer)
        self._job.outcome = Outcome(loss_scale=self._stack.loss_scale() or 1.0)

    def _descend(self, call: Callable[[], None]) -> None:
        self._begin_outcome()
        outcome, windows = self._job.outcome, self.windows
        try:
            with torch.no_grad(), self._cluster._replay.paused():
                call()
                self._heal()
        finally:
            self._job.shards.masters.release()
            outcome.loss_scale = self._stack.loss_scale() or 1.0
            if not (outcome.applied or outcome.reason) and self.windows == windows:
                outcome.reason = "accumulating"
        if (cluster := self._cluster)._handles_signals and self.windows > windows:
            self._should_stop = bool(cluster._everyone.largest([cluster._signalled])[0])
            if self._should_stop:
                cluster._signalled = True
