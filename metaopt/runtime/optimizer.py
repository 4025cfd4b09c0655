"""The optimizer that `compose` returns."""

from __future__ import annotations

import collections
import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.comm.agreement import together
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_tensors, broadcast_tensors
from metaopt.errors import MetaoptError
from metaopt.parameters.placement import is_scattered
from metaopt.parameters.shard import Shard
from metaopt.planning.plan import Plan
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import Outcome, Run
from metaopt.runtime.monitor import Monitor, layer_norms
from metaopt.runtime.scheduler import WrappedScheduler
from metaopt.runtime.state_dict import pack_state, unpack_state


class ComposedOptimizer(Optimizer):
    """The user's optimizer, inside its stack of meta-optimizers.

        for x, y in cluster.iterate(loader):
            optimizer.backward(F.cross_entropy(model(x), y), weight=len(y))
            optimizer.step()
            optimizer.zero_grad()
        optimizer.flush()

    `param_groups`, `state` and `defaults` are the inner optimizer's own.
    """

    def __init__(self, plan: Plan, members: Sequence[MetaOptimizer], run: Run) -> None:
        self.plan = plan
        self._members = members
        self._stack = members[0]
        self._run = run
        self._engine = run.engine
        self._optimizers = run.engine.parameters.optimizers
        self._schedulers: list[WrappedScheduler] = []
        self._replicas = plan._innermost().replicas
        self._should_stop = False
        self._state_is_fresh = self._averages_are_in = False
        self._monitor = Monitor(run, members)
        self._begin_outcome()
        # Not `__init__`, which would make groups of its own. This sets up the hook tables alone.
        super().__setstate__({})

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
    def last_step(self) -> Outcome:
        """What the latest `step`, or the latest `flush` of a window, did."""
        return self._run.outcome

    @property
    def updates(self) -> int:
        """Updates applied so far."""
        return self._run.updates

    @property
    def windows(self) -> int:
        """Windows closed so far, skipped ones too."""
        return self._engine.windows

    @property
    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1, under `init(handle_signals=True)`.

        It turns true on all ranks as the same window closes, so the loop can save and exit.
        """
        return self._should_stop

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor = 1.0) -> None:
        """Add one micro-batch to the window. `loss` is a mean over `weight` items.

        The gradient, with whatever was in `.grad`, moves into a private sum. Weight 0 adds nothing,
        even if the loss is NaN. A weight on a GPU makes the host wait for it.
        """
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
            raise MetaoptError(f"The loss must be a tensor of one element, but got {found:.80}.")
        number = (
            weight.item() if isinstance(weight, torch.Tensor) and weight.numel() == 1 else weight
        )
        if not isinstance(number, numbers.Real):
            raise MetaoptError(f"weight must be a single number, but got {weight!r:.80}.")
        with span("backward"):
            self._catch_up()
            self._engine.backward(
                loss,
                self._counted(float(number)),
                self._stack.loss_scale(),
                self._stack.closes_window(),
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. End a micro-batch, empty `.grad`, and update if the window is full.

        Without a `backward` before it, what is in `.grad` is a micro-batch of weight 1.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with span("step"):
            if not self._engine.after_backward:
                self._catch_up()
            self._engine.end_micro_batch(
                self._counted(1.0), self._stack.loss_scale(), self._stack.closes_window()
            )
            self._state_is_fresh = False
            self._descend(self._stack.step)
        return loss

    def minimize(self, loss: torch.Tensor, weight: float | torch.Tensor = 1.0) -> Outcome:
        """Collective. `zero_grad`, `backward` and `step` in one. Returns `last_step`."""
        self.zero_grad()
        self.backward(loss, weight)
        self.step()
        return self.last_step

    def flush(self) -> None:
        """Collective. Apply a short last window, and advance wrapped schedulers for it."""
        self._engine.require_between_micro_batches("flush")
        if self._engine.micro_batches:
            self._catch_up()
            in_use = [scheduler for scheduler in self._schedulers if not scheduler._owed()]
            self._descend(self._stack.flush)
            for scheduler in in_use:
                scheduler.step()

    def synchronize(self) -> None:
        """Collective. Make weights and buffers agree on all ranks. An open window stays open."""
        self._engine.require_between_micro_batches("synchronize")
        self._catch_up()
        with torch.no_grad(), self._run.cluster._replay.paused():
            self._stack.synchronize()
        self._engine.halving.release()

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Collective. Inside, the model holds the average that `ema` keeps, and can't be trained.

        Where there are replicas it holds the mean of their averages.
        """
        self._engine.require_between_micro_batches("averaged_weights")
        self._catch_up()
        with torch.no_grad():
            kept = (each for m in self._members if (each := m.averages()) is not None)
            if (averages := next(kept, None)) is None:
                raise MetaoptError("averaged_weights() needs an average. Set strategy.ema = True.")
            own = {shard: shard.weight.detach().clone() for shard in averages}
            if (counterparts := self._run.counterparts) is not None:
                averages = {shard: average.clone() for shard, average in averages.items()}
                average_tensors(counterparts, list(averages.values()))
        self._put_weights(averages)
        self._averages_are_in = True
        try:
            yield
        finally:
            self._averages_are_in = False
            self._put_weights(own)

    def stats(self) -> dict[str, float]:
        """Figures for a log, as this rank sees them. Rates cover the time since the last call."""
        return self._monitor.read()

    def layer_norms(self) -> dict[str, dict[str, float]]:
        """Collective. Each trained parameter's `weight_norm`, `grad_norm` and `trust_ratio`.

        The gradient is the last window's, before clipping. The ratio is the one that LARS or LAMB
        used, and otherwise `weight_norm / grad_norm`.
        """
        with torch.no_grad():
            norms = layer_norms(self._run)
        self._engine.halving.release()
        return norms

    def wrap_scheduler(self, s: Any) -> WrappedScheduler:
        """A scheduler to call after every `step`, which advances `s` once for each update.

        Where there are replicas it advances once for each window, so that they keep one rate.
        """
        for wrapped in self._schedulers:
            if s is wrapped or s is wrapped.scheduler:
                return wrapped
        if isinstance(s, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise MetaoptError(
                "ReduceLROnPlateau follows a metric and needs no wrapping. Step it yourself, with "
                "the same value on every rank, such as one from cluster.mean."
            )
        if getattr(s, "optimizer", self) not in (self, *self._optimizers):
            raise MetaoptError("This scheduler was built on another optimizer.")
        run, apart = self._run, self._engine.group.size < self._run.cluster.world_size
        wrapped = WrappedScheduler(s, lambda: run.engine.windows if apart else run.updates)
        self._schedulers.append(wrapped)
        return wrapped

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective. Parameters that are new to training start from rank 0's values."""
        self._engine.require_between_micro_batches("add_param_group")
        group, count = self._run.cluster._everyone, len(self.param_groups)
        facts: dict[str, str] = {}
        try:
            with together(group, facts):
                if len(self._optimizers) > 1:
                    raise MetaoptError(
                        "Add the group to the optimizer of the list that should have it."
                    )
                self._optimizers[0].add_param_group(param_group)
                added, slot_of = self.param_groups[-1]["params"], self._engine.parameters.slot_of
                tensors = [p for p in added if not (slot_of(p) or is_scattered(p))]
                facts["the new group's parameters"] = str([(*t.shape, t.dtype) for t in tensors])
        except MetaoptError:
            del self.param_groups[count:]
            raise
        broadcast_tensors(group, tensors)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear `.grad`. The window's sum stays."""
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, an open window included. It involves no other rank."""
        self._engine.require_between_micro_batches("state_dict")
        self._catch_up()
        return pack_state(self._run, self._members)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's own `state_dict`, or a plain torch optimizer's."""
        self._engine.require_between_micro_batches("load_state_dict")
        self._catch_up()
        with torch.no_grad():
            unpack_state(state_dict, self._run, self._members)
        self._state_is_fresh = "metaopt" in state_dict
        self._resumed()
        for scheduler in self._schedulers:
            scheduler._skip_to_now()

    def _resumed(self) -> None:
        self._engine.halving.release()
        self._monitor.restart()
        self._begin_outcome()

    def _put_weights(self, weights: dict[Shard, torch.Tensor]) -> None:
        with torch.no_grad():
            for shard, values in weights.items():
                shard.weight.copy_(values)
            self._engine.publish()
        self._engine.halving.release()

    def _catch_up(self) -> None:
        """Notice what the user has done to the model and the groups since the last call."""
        if self._averages_are_in:
            raise MetaoptError(
                "The model holds averaged weights, so it can't be trained, saved or loaded now. "
                "Leave averaged_weights() first. metaopt.full_state_dict(model) works inside it."
            )
        self._engine.refresh()
        if loaded := self._engine.parameters.loaded:
            # Weights that are loaded together with our state are the ones that it belongs to.
            if not self._state_is_fresh:
                with torch.no_grad():
                    for member in self._members:
                        member.weights_loaded({slot.name for slot in loaded})
            loaded.clear()
            self._engine.halving.release()

    def _counted(self, weight: float) -> float:
        return 0.0 if self._run.cluster.replaying else weight

    def _begin_outcome(self) -> None:
        for optimizer in (self, *self._optimizers):
            torch_private.mark_stepped(optimizer)
        self._run.outcome = Outcome(loss_scale=self._stack.loss_scale() or 1.0)

    def _descend(self, call: Callable[[], None]) -> None:
        self._begin_outcome()
        outcome, windows = self._run.outcome, self.windows
        try:
            with torch.no_grad(), self._run.cluster._replay.paused():
                call()
        finally:
            self._engine.halving.release()
            outcome.loss_scale = self._stack.loss_scale() or 1.0
            if not (outcome.applied or outcome.reason) and self.windows == windows:
                outcome.reason = "accumulating"
        if (cluster := self._run.cluster)._handles_signals and self.windows > windows:
            self._should_stop = bool(cluster._everyone.largest([cluster._signalled])[0])
            if self._should_stop:
                cluster._signalled = True
