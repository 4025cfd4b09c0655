"""The micro-batches of one update: their backward passes, and what the script does to `.grad`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from metaopt.comm.deadlock import expecting_all
from metaopt.comm.group import Group
from metaopt.errors import MetaoptError
from metaopt.parameters.shard_set import ShardSet
from metaopt.parameters.table import Param
from metaopt.reduce.carried import Carried
from metaopt.reduce.final_gradient import FinalGradient
from metaopt.reduce.grad_tensor import Source, assign
from metaopt.reduce.guard import GradGuard
from metaopt.reduce.micro_batch import WAITS, MicroBatch, Schedule
from metaopt.reduce.reducer import Names, Reducer
from metaopt.reduce.user_hooks import hidden_from_user
from metaopt.reduce.weighting import largest_weight
from metaopt.reduce.window_sum import WindowSum
from metaopt.topology import Topology

Describe = Callable[[], tuple[float, Schedule] | None]
"""Gives a plain micro-batch's weight and schedule, or `None` if no plain pass can train now."""

_FURTHER = (
    "A further gradient came after optimizer.backward() and before step(). Add the losses and call "
    "backward once, or call step() after every backward, also under accumulation."
)


class _Before(NamedTuple):
    """The window as it was before the plain backward passes that a script may still clear."""

    state: dict[str, Any] | None
    layout: Names


class Window(WindowSum):
    """Takes each micro-batch's gradient from `.grad` into the sum, and shows the result there."""

    def __init__(
        self, reducer: Reducer, shards: ShardSet, topology: Topology, group: Group
    ) -> None:
        super().__init__(reducer, shards, topology, group)
        self.after_backward = False
        """Whether the current micro-batch has had its `optimizer.backward`."""
        self.unit: float | None = None
        """Under float16, what the current micro-batch's weight is divided by, once it is known."""
        self.last_unit: float | None = None
        self.describer: Callable[[], Describe | None] = lambda: None
        """A weak reference, since the stack holds the window."""
        self.was_cleared = False
        """Whether the script has cleared `.grad` inside `evaluating_again`."""
        self._guard = GradGuard(reducer.table)
        self._before: _Before | None = None
        self._plain_weight = 0.0
        self._is_lost = False
        reducer.gradient_may_be_final = group.size == 1

    def require_between_micro_batches(self, call: str) -> None:
        if self.after_backward:
            raise MetaoptError(f"{call}() came between backward() and step(). Call step() first.")

    # optimizer.backward

    def backward(self, loss: torch.Tensor, weight: float, schedule: Schedule) -> None:
        if self.after_backward:
            raise MetaoptError(_FURTHER)
        weight, unscaled = self.checked(weight), loss.detach()
        self.make_way()
        if self._before is not None:
            weight = self._weight_after_plain_pass(weight, schedule)
        present = self._guard.present(self._reducer.stamped, may_be_edited=False)
        weighting = self.weighting(weight, schedule, self.agree_on_unit(weight, schedule))
        for gradient in present if weighting.factor != 1 else ():
            gradient.mul_(weighting.factor)
        root = weighting.of_loss(loss)

        may_send = self._open_round(schedule)
        batch = MicroBatch(schedule, weighting, self.weight, self.used, may_send=may_send)
        with self.backward_pass(batch, loss):
            if weight or loss.requires_grad:
                self._reducer.backward(root)
        # Which parameters other ranks have used is not known yet, and a read must list them too.
        is_shared = schedule.is_last and self.group.size > 1
        self.end_backward(unscaled, weight, None if is_shared else batch.received)

    def _weight_after_plain_pass(self, weight: float, schedule: Schedule) -> float:
        """That pass is in the ranks' sum with weight 1, so only equal weights can still hold."""
        if weight != self._plain_weight and (self.micro_batches or not schedule.is_last):
            self._fault = self._fault or MetaoptError(
                "A plain backward pass was reduced before optimizer.backward gave its micro-batch "
                "a weight, so the window is dropped. Run that pass inside model.no_sync()."
            )
        if self._plain_weight:
            self.weight -= self.losses.pop()[1]
        if weight != self._plain_weight:
            self.changes.append(
                f"gave optimizer.backward a weight of {weight} after a plain backward pass outside "
                "model.no_sync()"
            )
        self._before = None
        return self._plain_weight

    @contextlib.contextmanager
    def backward_pass(self, batch: MicroBatch, loss: torch.Tensor | None) -> Iterator[None]:
        """Collective. Gradients that autograd delivers inside join the sum."""
        weighting = batch.weighting
        self._unweighted.note(batch.weight)
        self._reducer.begin(batch)
        batch.in_backward = True
        try:
            with (
                self._unweighted.watching(weighting),
                weighting.applied(),
                hidden_from_user(weighting, loss, self._reducer),
            ):
                yield
        except BaseException as error:
            if batch.has_begun:  # What is in the sum can't be taken out again.
                weighting.unit = 0.0
                batch.take(self._reducer.params)
                self._fault = MetaoptError(f"The window is dropped: backward failed with {error!r}")
            raise
        finally:
            batch.in_backward = False
        self._end_round()

    def end_backward(
        self, loss: torch.Tensor, weight: float, moved: Iterable[Param] | None = None
    ) -> None:
        """Stand-ins go in the `.grad` of `moved`, or of all that this rank trains."""
        self._add_weight(loss, weight)
        self.after_backward = True
        self._guard.place(self._trainable() if moved is None else moved, self, reuse=True)

    # A plain backward pass

    def begin_plain_round(self, weight: float, schedule: Schedule) -> MicroBatch:
        """Collective. What the reducer then takes from `.grad` joins the micro-batch."""
        if self._before is None:
            self._before = _Before(super().state_dict(), self._reducer.layout())
            self._plain_weight = weight
            self._add_weight(None, weight)
        self._has_plain_pass = True
        batch = self._plain_batch(self._plain_weight, schedule, self.weight - self._plain_weight)
        self._reducer.begin(batch)
        return batch

    def _plain_batch(self, weight: float, schedule: Schedule, earlier: float) -> MicroBatch:
        self.agree_on_unit(weight, schedule)  # The other ranks may be asking in `backward`.
        weighting, may_send = self.weighting(weight, schedule, None), self._open_round(schedule)
        return MicroBatch(schedule, weighting, earlier, self.used, is_plain=True, may_send=may_send)

    def end_plain_round(self, batch: MicroBatch) -> None:
        """Collective. In the window's last micro-batch, `.grad` then has the mean."""
        self._end_round()
        if batch.schedule.is_last:
            self._guard.place(self._reduce_early(batch.schedule).used, self, reuse=False)
        else:
            self.hold(batch.schedule)

    def hold(self, schedule: Schedule) -> None:
        """Put stand-ins in `.grad`. What is there waits behind them for a read, or for `step`."""
        self._guard.hold()
        is_shared = self.group.size > 1 and (schedule.is_last or self._before is not None)
        params = self._trainable() if is_shared else self.used
        self._guard.place({*params, *self._guard.held}, self, reuse=False)

    @property
    def has_gradient(self) -> bool:
        """Whether the current micro-batch has had a backward pass that is still in `.grad`."""
        return self.after_backward or any(p.tensor.grad is not None for p in self._table.params)

    @property
    def has_hidden_gradient(self) -> bool:
        """Whether a part of the micro-batch's gradient has left `.grad` for the sum."""
        return self._before is not None

    def _open_round(self, schedule: Schedule) -> bool:
        """Collective. Returns whether buckets may leave: before the last micro-batch, only once."""
        self._has_read = False
        if not self._owes_round and schedule.is_last:
            self._announce_round(schedule)
            self._owes_round = True
        self._reopen()
        return self._owes_round

    def _end_round(self) -> None:
        self._reducer.end()
        self._owes_round = False

    # What the script does to `.grad`

    def read(self) -> FinalGradient:
        if self._final is None or self._guard.held:
            weight, schedule = self._require_readable()
            with expecting_all(self.group, WAITS):
                if not self.after_backward and (self._guard.held or self._owes_round):
                    with (
                        self._guard.showing(self._guard.held),
                        torch.inference_mode(False),
                        torch.no_grad(),
                    ):
                        self.begin_plain_round(weight, schedule)
                        self._end_round()
                self._guard.keep_only(self._reduce_early(schedule).used)
        assert self._final is not None
        self._has_read = True
        return self._final

    def confirm_read(self, description: str) -> None:
        with expecting_all(self.group, WAITS):
            super().confirm_read(description)

    def describe(self) -> tuple[float, Schedule] | None:
        describe = self.describer()
        return None if describe is None else describe()

    def _require_readable(self) -> tuple[float, Schedule]:
        if (step := self.describe()) is None:
            problem = "under a pipeline, or inside averaged_weights(). Use a plugin"
        elif not step[1].is_last:
            problem = (
                "before the window's last micro-batch, since it is not the window's gradient yet. "
                "That goes for clip_grad_norm_ and a GradScaler too. Do so in the last one"
            )
        elif not self._reducer.reduces_apart_from_update:
            problem = "under DeepSpeed, which reduces it in step(). Use engine='native'"
        elif self.meet is not None:
            problem = "under elastic, where the replicas' gradients meet in step(). Use a plugin"
        else:
            return step
        raise MetaoptError(
            f".grad can't be read or changed {problem}, or use strategy.gradient_clip, "
            "strategy.amp and optimizer.last_step.grad_norm."
        )

    def make_way(self, arrived: Param | None = None) -> None:
        """Take in what the script has done to `.grad`, and leave only this rank's own there.

        Collective if it has changed only some of the gradients, and those are not reduced yet.
        """
        guard = self._guard
        if guard.stand_ins:
            if self.after_backward and guard.has_further_gradient(self._reducer.stamped):
                raise MetaoptError(_FURTHER)
            is_usual = guard.are_untouched()
            changes, zeroed = ({}, set()) if is_usual else (guard.changes(arrived), guard.zeroed())
            if changes or zeroed:
                self._take_in(changes, zeroed, arrived)
            elif self._is_lost:
                self._refuse_lost_gradient()
            guard.remove(self._final)
        self._is_lost = False

    def note_clearing(self) -> None:
        """The script has cleared all of `.grad`."""
        self._reducer.stamped.clear()
        if not self.after_backward:
            self.make_way()

    def _take_in(
        self, changes: dict[Param, torch.Tensor | None], zeroed: set[Param], arrived: Param | None
    ) -> None:
        guard = self._guard
        kept = guard.stand_ins.keys() - changes.keys() - zeroed
        only_clears = all(gradient is None for gradient in changes.values())
        if self.after_backward and only_clears and not self._has_read:
            # The gradient is in the sum, and `zero_grad` of the optimizer or the model is harmless.
            if set(self._table.model.parameters()).isdisjoint(param.tensor for param in kept):
                return
        elif not self.after_backward and not kept and (only_clears or not self._has_read):
            self.was_cleared = True
            guard.held.clear()
            guard.remove(self._final)
            self._discard()
            return
        elif self._is_lost:
            self._refuse_lost_gradient()
        elif only_clears and self._before is None and not self.after_backward:
            for param in zeroed & guard.held.keys():
                guard.held[param].zero_()
            return
        self._edit(changes, zeroed, arrived)

    def _edit(
        self, changes: dict[Param, torch.Tensor | None], zeroed: set[Param], arrived: Param | None
    ) -> None:
        sources = {param: each.source for param, each in self._guard.stand_ins.items()}
        for param in changes.keys() - {arrived}:
            param.tensor.grad = None
        try:
            self._require_readable()
        except MetaoptError as error:  # It may be this rank's alone, so all raise as they close.
            name = min(param.name for param in (*changes, *zeroed))
            self._fault = self._fault or MetaoptError(
                f"The gradient of {name} was cleared or replaced, so the window is dropped: "
                f"{error} To hold a parameter still, turn off its requires_grad before forward."
            )
            return
        used = set(self.read().used)
        for param in self._table.params:
            if param in changes and (param in used or changes[param] is not None):
                assign(Source(param, self), changes[param])
            elif param in zeroed and param in used:
                sources[param].part()

    def _discard(self) -> None:
        """Take the micro-batch's plain passes out of the sum again."""
        if (before := self._before) is not None:
            self._before, self._has_read = None, False
            self._restore_sum(*before)
            self.changes.append("cleared .grad after a backward pass")

    def without_plain_passes(self) -> contextlib.AbstractContextManager[None]:
        """Around an update from the open window alone, without what is still in `.grad`."""
        self._set_aside_plain_passes()
        return self._guard.showing({})

    def _set_aside_plain_passes(self) -> None:
        if self._before is not None:
            self._discard()
            self._is_lost = True
            for stand_in in self._guard.stand_ins.values():
                stand_in.source.is_gone = True

    def _refuse_lost_gradient(self) -> None:
        self._is_lost = False
        self._guard.remove()
        raise MetaoptError(
            "flush(), a save or a load came between a backward pass and step(), and has dropped "
            "that pass's gradient. Call step() or zero_grad() first."
        )

    def _abandon(self) -> None:
        super()._abandon()
        self._guard.clear()

    def _drop(self) -> None:
        super()._drop()
        self._before, self.after_backward = None, False
        if not (self._is_lost or self._guard.held):
            self._guard.remove()

    # The end of a micro-batch

    def end_micro_batch(self, weight: float, schedule: Schedule) -> None:
        """Leave `.grad` empty. With no `optimizer.backward` before, `.grad` is the micro-batch."""
        self.make_way()
        if self.after_backward:
            self.after_backward = False
        else:
            self._add_present(weight, schedule)
        self._reducer.before_step()
        self._reducer.gradient_may_be_final &= self.grad_is_final(schedule)
        self.micro_batches += 1
        self._loss_scale = schedule.loss_scale or 1.0
        self.last_unit, self.unit = self.unit, None
        self._before, self._owes_round = None, True
        if not isinstance(self._met, MetaoptError):
            self._met = None
            if schedule.is_last:
                self._meet_ahead(schedule)

    def _add_present(self, weight: float, schedule: Schedule) -> None:
        present = self._guard.present(self._reducer.stamped, self.grad_is_final(schedule))
        if present and schedule.loss_scale is not None:
            raise MetaoptError(
                "step() found gradients from a plain loss.backward(), which does not scale "
                "the loss as float16 needs. Call optimizer.backward(loss) in its place."
            )
        earlier = self.weight
        if self._before is None:
            self._add_weight(None, weight := weight if present else 0.0)
        else:
            earlier -= (weight := self._plain_weight)
        if present or self._owes_round:
            self._reducer.begin(self._plain_batch(weight, schedule, earlier))
            self._end_round()
        self._unweighted.note(weight)

    def grad_is_final(self, schedule: Schedule) -> bool:
        """Whether a plain backward pass now leaves the window's whole gradient in `.grad`."""
        is_alone = self.group.size == 1 and self.meet is None
        return is_alone and schedule.is_last and not self.micro_batches and schedule.factor == 1

    def checked(self, weight: float) -> float:
        if 0 <= weight < math.inf:
            return weight
        error = MetaoptError(f"weight must be a finite number >= 0, but got {weight}.")
        if dist.get_world_size() == 1:
            raise error
        # It comes from the data, so the other ranks may be fine. All raise as the window closes.
        self._fault = error
        return 0.0

    def has_shared_unit(self, schedule: Schedule) -> bool:
        return self._has_float16 or schedule.loss_scale is not None

    def agree_on_unit(self, weight: float, schedule: Schedule) -> float | None:
        """Ranks agree once for each micro-batch, though a failed `backward` may be tried again."""
        if not self.has_shared_unit(schedule):
            return None
        if self.unit is None or (self._reducer.group.size == 1 and not self.unit):
            self.unit = largest_weight(weight, self._reducer.group)
        return self.unit

    def _add_weight(self, loss: torch.Tensor | None, weight: float) -> None:
        self.weight += weight
        if weight:
            self.losses.append((loss, weight))

    def _trainable(self) -> list[Param]:
        return [param for param in self._reducer.params if param.trainable]

    @contextlib.contextmanager
    def evaluating_again(self) -> Iterator[None]:
        """During an update: inside, the window is empty, for a micro-batch that counts as none."""
        outer = self.gradient, self.closed, self.items
        self.drift.note_versions()
        self._drop()
        self.gradient, self.was_cleared = None, False
        self._guard.place(self._trainable(), self, reuse=False)  # Only to see them cleared.
        try:
            yield
        finally:
            self.gradient, self.closed, self.items = outer
            self.used = set(self._table.params)

    # State

    def sum_so_far(self) -> Carried:
        self._set_aside_plain_passes()
        return super().sum_so_far()

    def state_dict(self) -> dict[str, Any] | None:
        return super().state_dict() if self._before is None else self._before.state

    def load_state_dict(self, state: Mapping[str, Any] | None, layout: Names) -> None:
        self._set_aside_plain_passes()
        super().load_state_dict(state, layout)
