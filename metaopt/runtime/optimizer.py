"""The optimizer that `compose` returns."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.comm.agreement import together
from metaopt.comm.tensors import broadcast_tensors
from metaopt.errors import MetaoptError
from metaopt.model.batch import Batch, LossFunction, checked_loss
from metaopt.optim.needs import needs_of
from metaopt.parameters.placement import is_dtensor, is_sharded
from metaopt.parameters.saved_shares import SavedShare
from metaopt.planning.plan import Plan
from metaopt.plugin.job import Outcome
from metaopt.runtime import inner_optimizer
from metaopt.runtime import state_dict as packing
from metaopt.runtime.driver import Driver
from metaopt.runtime.monitor import layer_norms
from metaopt.runtime.scheduler import WrappedScheduler
from metaopt.runtime.state import Stateful
from metaopt.runtime.watch.report import Reporter, TimeReport
from metaopt.runtime.whole_optimizer_state import whole_state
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

    def __init__(self, plan: Plan, driver: Driver) -> None:
        self.plan = plan
        """What `compose` made of the strategy. Print it to see a table."""
        self._driver, self._state = driver, driver.state
        self._job = job = driver.job
        self._window, self._optimizers = job.window, job.table.optimizers
        self._reporter = Reporter(job, driver.watch)
        # Not `__init__`, which would make groups of its own. This sets up the hook tables alone.
        super().__setstate__({})
        torch_private.mark_stepped(self)
        torch_private.share_state_dict_hooks(self, self._optimizers[0])
        is_plain = driver.cluster.world_size == 1 and set(plan.applied) <= _CHANGE_NOTHING
        for optimizer in self._optimizers:
            if not is_plain:
                inner_optimizer.guard_step(optimizer, job)
            if not job.shards.are_everything or job.shards.masters.half:
                inner_optimizer.run_methods_on_shards(optimizer, job)

    def __getattr__(self, name: str) -> Any:
        """What the user's optimizer adds to torch's. In a list, a method is called on each."""
        if name == torch_private.ASKED_BY_GRAD_SCALER and "_driver" in vars(self):
            self._require_own_scaler_to_work()
        if name == torch_private.ASKED_BY_ACCELERATE and "_driver" in vars(self):
            self._require_stock_accelerate_to_work()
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
        return self._driver.should_stop

    @torch_private.never_compiled
    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor = 1.0) -> None:
        """Add one micro-batch to the window. `loss` is a mean over `weight` items.

        The gradient, with whatever was in `.grad`, moves into a private sum. Weight 0 adds nothing,
        even if the loss is NaN. A weight on a GPU makes the host wait for it.
        """
        if name := self._driver.needs_train_batch:
            raise MetaoptError(
                f"{name} divides the batch itself, so it can't start from a loss. Call "
                "optimizer.train_batch(inputs, targets, loss_fn) in place of forward, backward and "
                "step."
            )
        self._driver.backward(*checked_loss(loss, weight))

    @torch_private.never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. End a micro-batch, empty `.grad`, and update if the window is full.

        Without a `backward` before it, what is in `.grad` is a micro-batch of weight 1. A closure
        is called as often as the user's optimizer asks, and its first result is returned.
        """
        if closure is not None:
            return self._driver.step_with(closure)
        self._driver.step()
        return None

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
        loss = self._driver.run_batch(Batch.of(self._job.table.model, inputs, targets, loss_fn))
        self.step()
        return loss

    @torch_private.never_compiled
    def flush(self) -> None:
        """Collective. Apply a short last window, and advance wrapped schedulers for it."""
        self._driver.flush()

    @torch_private.never_compiled
    def synchronize(self) -> None:
        """Collective. Make weights and buffers agree on all ranks. An open window stays open."""
        self._driver.synchronize()

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Collective. Inside, the model holds the average that `ema` keeps, and can't be trained.

        Where there are replicas it holds the mean of their averages.
        """
        with self._driver.averaged_weights():
            yield

    @torch_private.never_compiled
    def stats(self) -> dict[str, float]:
        """Figures for a log, as this rank sees them. Rates cover the time since the last call."""
        return self._driver.monitor.read()

    @torch_private.never_compiled
    def report(self) -> TimeReport:
        """Collective. Where each rank's time went since the last call, and who holds the others up.

        Print the result to see a table and advice.
        """
        return self._reporter.report(self._driver.cluster.everyone, self.plan)

    @torch_private.never_compiled
    def layer_norms(self) -> dict[str, dict[str, float]]:
        """Collective. Each trained parameter's `weight_norm`, `grad_norm` and `trust_ratio`.

        The gradient is the last window's, before clipping. The ratio is the one that LARS or LAMB
        used, and otherwise `weight_norm / grad_norm`.
        """
        with self._job.using_shards():
            return layer_norms(self._job)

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
        job, has_replicas = (
            self._job,
            any(member.tier == "replica" for member in self._driver.members),
        )
        wrapped = WrappedScheduler(s, lambda: job.window.closed if has_replicas else job.updates)
        self._state.schedulers.append(wrapped)
        if self._driver.healing is not None:
            self._driver.healing.catch_up_scheduler(wrapped)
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
        group, count = self._driver.cluster.everyone, len(self.param_groups)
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
        self._driver.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, an open window included. It involves no other rank."""
        self._window.require_between_micro_batches("state_dict")
        self._driver.catch_up()
        with self._job.using_shards():
            packed = packing.pack(self._state)
        if not self._job.shards.are_everything:
            packed["metaopt"] = SavedShare(packed["metaopt"], self._window.group.ranks)
        return packed

    def full_state_dict(self, main_only: bool = False) -> dict[str, Any]:
        """Collective. A copy of the whole state on the CPU, which the plain optimizer loads.

        It lacks what only the strategy keeps, such as a loss scale. `metaopt.save` has all.

        Args:
            main_only: Only rank 0 gets it, and the other ranks an empty dict.
        """
        self._window.require_between_micro_batches("full_state_dict")
        if self._window.micro_batches:
            raise MetaoptError(
                "A plain optimizer's state can't hold the open window's gradient. Call flush() "
                "first, or use metaopt.save."
            )
        self._driver.catch_up()
        keeps = not main_only or self._driver.cluster.is_main
        with self._job.using_shards():
            own = [whole_state(each, self._job, keeps) for each in self._optimizers]
        return packing.joined(own) if keeps else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's own `state_dict`, or a plain torch optimizer's."""
        self._window.require_between_micro_batches("load_state_dict")
        self._driver.catch_up()
        with self._job.using_shards():
            packing.unpack(state_dict, self._state)
        self._driver.state_is_fresh = "metaopt" in state_dict
        self._driver.note_resumed()
        for scheduler in self._state.schedulers:
            scheduler._skip_to_now()

    def _require_own_scaler_to_work(self) -> None:
        if self.topology.size("replica") > 1 or self._job.membership is not None:
            raise MetaoptError(
                "A GradScaler would skip step() for one replica's overflow, and the others would "
                "go on without it. Remove the scaler and autocast, set strategy.amp = True with "
                "amp_configs = {'dtype': 'float16'}, and call optimizer.backward(loss) and "
                "optimizer.step()."
            )

    def _require_stock_accelerate_to_work(self) -> None:
        if self._driver.cluster.world_size > 1 or "gradient_accumulation" in self.plan.applied:
            raise MetaoptError(
                "Accelerate's own Accelerator can't prepare a composed optimizer: it would reduce "
                "and accumulate a second time, and save only rank 0's state. Leave out compose, "
                "and use metaopt.integrations.accelerate.Accelerator(strategy=...)."
            )


def driver_of(optimizer: ComposedOptimizer) -> Driver:
    """The way in for metaopt's other packages.

    It is no attribute, since the optimizer's public names must not hide those of the user's.
    """
    return optimizer._driver
