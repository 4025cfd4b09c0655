"""Runs one stack, for the composed optimizer and for the packages that work behind it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from metaopt import torch_private
from metaopt.cluster import Cluster
from metaopt.comm.faults import ending_job_on_error
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_tensors
from metaopt.errors import MetaoptError
from metaopt.model.batch import Batch
from metaopt.parameters.drift import require_agreement
from metaopt.parameters.frozen_values import FrozenValues
from metaopt.parameters.placement import is_dtensor
from metaopt.parameters.table import Param
from metaopt.plugin.base import Layer, MetaOptimizer
from metaopt.plugin.job import Job, Outcome
from metaopt.plugin.tiers.compression import compression_in
from metaopt.reduce.micro_batch import Schedule
from metaopt.reduce.passes import BackwardPasses
from metaopt.reduce.plain_backward import PlainBackward
from metaopt.reduce.window_sum import Update
from metaopt.runtime.closure import Closure, calls_closure_once
from metaopt.runtime.healing import Healing
from metaopt.runtime.monitor import Monitor
from metaopt.runtime.own_draws import OwnDraws
from metaopt.runtime.same_batch import SameBatch
from metaopt.runtime.state import RunState
from metaopt.runtime.watch.watch import Watch


class Driver:
    """Takes micro-batches through the window and the stack. `driver_of` gives an optimizer's."""

    def __init__(
        self,
        stack: Layer,
        members: Sequence[MetaOptimizer],
        job: Job,
        cluster: Cluster,
        same_batch: SameBatch,
        own_draws: OwnDraws | None,
    ) -> None:
        self.stack, self.members, self.job, self.cluster = stack, members, job, cluster
        self.state = RunState(job, members, cluster)
        self.watch, self.frozen_values = Watch(job), FrozenValues(job.table)
        self.monitor = Monitor(job, members, self.watch)
        self.healing = None if job.membership is None else Healing(self.state, job.membership)
        self.needs_train_batch = next((m.name for m in members if m.needs_train_batch), None)
        """The member that must see the batch, if there is one."""
        self.holds_averages = self.should_stop = False
        self.state_is_fresh = False
        """Whether our own state was loaded since the last micro-batch."""
        self._window, self._same_batch, self._own_draws = job.window, same_batch, own_draws
        self._ends_window = False
        self._plain_backward = PlainBackward(job.window, job.reducer, self.watch)
        job.window.describer = weakref.WeakMethod(self._describe_plain_micro_batch)
        self._begin_outcome()

    # Training

    def backward(self, loss: torch.Tensor, weight: float) -> None:
        size = self.job.topology.size
        if is_dtensor(loss) and size("tensor") * size("expert") > 1:
            raise MetaoptError(
                "The loss is a DTensor, so a term of it was computed from a split parameter. Call "
                ".full_tensor() on each such term before you add it to the others."
            )
        self.watch.begin_backward()
        with span("backward"):
            self.catch_up()
            self._window.backward(loss, self._counted(weight), self.schedule())
        self.watch.end_backward()

    def run_batch(self, batch: Batch) -> torch.Tensor:
        """Collective. Forward and backward."""
        self._window.require_between_micro_batches("train_batch")
        self.watch.begin_forward(batch.args, batch.kwargs)
        try:
            return self._run_batch(batch)
        finally:
            self.watch.end_forward()

    def _run_batch(self, batch: Batch) -> torch.Tensor:
        job, size = self.job, self.job.topology.size
        self.zero_grad()
        self.catch_up()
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
            counts = not self.cluster.replaying
            passes = BackwardPasses(self._window, job.reducer, self.schedule(), counts, self.watch)
            if (loss := self.stack.run_batch(batch, passes)) is not None:
                self._window.end_backward(loss, passes.weight)
                self.watch.end_backward()
                return loss
            loss, weight = self.stack.compute_loss(batch)
            self.backward(loss, weight)
        return loss.detach()

    def step_with(self, closure: Callable[[], Any]) -> Any:
        """Collective. Returns the result of the closure's first call."""
        job, run = self.job, torch.enable_grad()(closure)
        has_rule = any(member.tier == "rule" for member in self.members)
        if has_rule or all(map(calls_closure_once, job.table.optimizers)):
            loss = run()
            self.step()
            return loss

        def evaluate(take: Update) -> Any:
            with self._window.evaluating_again():
                job.shards.masters.release()
                loss, compression = run(), self.schedule().compression
                self._end_micro_batch()
                self._window.close(take, compression)
            return loss

        inner = next((m for m in self.members if m.tier == "gradient"), None)
        lent = Closure(job, evaluate, inner)
        # With a gradient at hand, an optimizer may use that before it calls its closure.
        if not (self._window.has_gradient and self.schedule().is_last):
            lent.loss, lent.is_evaluated, lent.has_run = run(), True, True
        job.step_with_closure = lent.step
        try:
            self.step()
        finally:
            job.step_with_closure = None
        return lent.loss

    def _end_micro_batch(self) -> None:
        if not self._window.after_backward:
            self.catch_up()
        self._plain_backward.note_step()
        self._window.end_micro_batch(self._counted(1.0), self.schedule())

    def step(self) -> None:
        """Collective."""
        self.watch.begin_step()
        with span("step"):
            self._end_micro_batch()
            self.state_is_fresh, ends_window, self._ends_window = False, self._ends_window, False
            self._descend(self.stack.step)
            if ends_window and self._window.micro_batches:
                self._descend(self.stack.flush)
        self.watch.end_step()

    def end_window_early(self) -> None:
        """On all ranks, before a micro-batch's backward: its `step` closes the window."""
        self._ends_window = True

    def flush(self) -> None:
        """Collective."""
        self._window.require_between_micro_batches("flush")
        self.job.link.require_whole()
        if self._window.micro_batches:
            self.catch_up()
            in_use = [scheduler for scheduler in self.state.schedulers if not scheduler._behind()]
            with self._window.without_plain_passes():
                self._descend(self.stack.flush)
            self.watch.end_step()
            for scheduler in in_use:
                scheduler.step()

    def synchronize(self) -> None:
        """Collective."""
        self._window.require_between_micro_batches("synchronize")
        self.catch_up()
        self._call_stack(self.stack.synchronize)

    @torch_private.never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.job.table.optimizers:
            optimizer.zero_grad(set_to_none)
        self._window.note_clearing()

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Collective."""
        self._window.require_between_micro_batches("averaged_weights")
        self.catch_up()
        with self.job.using_shards():
            kept = (each for m in self.members if (each := m.averages()) is not None)
            if (averages := next(kept, None)) is None:
                raise MetaoptError("averaged_weights() needs an average. Set strategy.ema = True.")
            own = {shard: shard.weight.detach().clone() for shard in averages}
            if (replicas := self.job.topology.collectives("replica")).size > 1:
                averages = {shard: average.clone() for shard, average in averages.items()}
                average_tensors(replicas, list(averages.values()))
        self.job.put_weights(averages)
        self.holds_averages = True
        try:
            yield
        finally:
            self.holds_averages = False
            self.job.put_weights(own)

    def schedule(self) -> Schedule:
        """What the stack asks of the coming micro-batch."""
        stack = self.stack
        is_last = self._ends_window or stack.closes_window()
        return Schedule(stack.loss_scale(), is_last, compression_in(stack), stack.closing_factor())

    def _describe_plain_micro_batch(self) -> tuple[float, Schedule] | None:
        if self.holds_averages or self.job.topology.size("pipeline") > 1:
            return None
        if not self._window.after_backward:
            self.catch_up()
        return self._counted(1.0), self.schedule()

    # Edits and loads

    def catch_up(self, replaces_state: bool = False) -> None:
        """Notice what the user has done to the model and the groups since the last call."""
        job = self.job
        if self.holds_averages:
            raise MetaoptError(
                "The model holds averaged weights, so it can't be trained, saved or loaded now. "
                "Leave averaged_weights() first. metaopt.full_state_dict(model) works inside it."
            )
        if not replaces_state:
            job.link.require_whole()
        job.refresh(admit=not replaces_state)
        job.shards.masters.forget_initial_values()
        if job.table.was_loaded and not (self._window.closed or self._window.micro_batches):
            self.frozen_values.note()  # A restart loads them too, before it resumes.
        job.table.was_loaded = False
        if loaded := job.table.loaded:
            # Weights that are loaded together with our state are the ones that it belongs to.
            if not self.state_is_fresh:
                with job.using_shards():
                    for member in self.members:
                        member.weights_loaded({param.name for param in loaded})
            if job.membership is not None:
                job.membership.note_load()
            loaded.clear()

    def require_agreement(self) -> None:
        """Collective over the replica. Raise if its ranks differ in their weights or settings."""
        require_agreement(self._window.group, self._window.drift.all_facts())

    def note_loaded_weights(self, params: Sequence[Param]) -> None:
        """A checkpoint has replaced these weights, and no other state."""
        self.job.table.loaded.update(params)
        self.job.table.was_loaded = True
        self._window.drift.note_versions()
        self.state_is_fresh = False

    def note_resumed(self) -> None:
        """The run's state has been replaced."""
        self.monitor.restart()
        self._begin_outcome()

    def _counted(self, weight: float) -> float:
        return 0.0 if self.cluster.replaying else weight

    def _begin_outcome(self) -> None:
        for optimizer in self.job.table.optimizers:
            torch_private.mark_stepped(optimizer)
        self.job.outcome = Outcome(loss_scale=self.stack.loss_scale() or 1.0)

    def _call_stack(self, call: Callable[[], None]) -> None:
        """Collective. Under `elastic`, the call may be a meeting, after which state moves."""
        with self.job.using_shards(), self.cluster.replay.paused():
            call()
            if self.healing is not None and self.healing.after_step():
                self.monitor.restart()

    def _descend(self, call: Callable[[], None]) -> None:
        self._begin_outcome()
        outcome, windows, cluster = self.job.outcome, self._window.closed, self.cluster
        try:
            self._call_stack(call)
        finally:
            outcome.loss_scale = self.stack.loss_scale() or 1.0
            if not (outcome.applied or outcome.reason) and self._window.closed == windows:
                outcome.reason = "accumulating"
        if cluster.handles_signals and self._window.closed > windows:
            self.should_stop = bool(cluster.everyone.largest([cluster.signalled])[0])
            if self.should_stop:
                cluster.signalled = True
