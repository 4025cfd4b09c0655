"""Follows a `loss.backward()` that the script calls itself, from its first gradient to its end."""

from __future__ import annotations

import contextlib
import enum
import gc
import weakref
from collections.abc import Callable

import torch

from metaopt import torch_private
from metaopt.comm import crossing
from metaopt.comm.deadlock import expecting_all
from metaopt.model.ddp import syncs_gradients
from metaopt.parameters.table import Param
from metaopt.reduce.micro_batch import WAITS, MicroBatch, Schedule
from metaopt.reduce.passes import Observer
from metaopt.reduce.reducer import Reducer
from metaopt.reduce.window import Window


class _Way(enum.Enum):
    """What becomes of a pass's gradients."""

    OWN = "They stay in `.grad` as this rank's own."
    HELD = "They wait behind stand-ins, for a read or for `step`."
    SENT_AFTER = "They are sent when the pass has ended."
    SENT = "They are sent while it runs."


class PlainBackward:
    """Hears of each gradient from the reducer, and decides at the first what becomes of all."""

    def __init__(self, window: Window, reducer: Reducer, observer: Observer) -> None:
        self._window, self._reducer, self._observer = window, reducer, observer
        self._step: tuple[float, Schedule] | None = None
        self._way: _Way | None = None
        """That of the pass which is under way."""
        self._batch: MicroBatch | None = None
        self._autograd = contextlib.ExitStack()
        self._has_collected = self._trains_in_eval_mode = self._was_in_eval_mode = False
        reducer.on_plain_gradient = weakref.WeakMethod(self._on_gradient)

    def note_step(self) -> None:
        """`step` is about to take the gradient."""
        self._trains_in_eval_mode |= self._was_in_eval_mode and self._window.has_gradient
        self._was_in_eval_mode = False

    def _on_gradient(self, param: Param) -> None:
        if self._way is None and not self._window.after_backward:
            with expecting_all(self._window.group, WAITS):
                self._begin(param)

    def _begin(self, first: Param) -> None:
        creates_graph = torch.is_grad_enabled()
        self._observer.note_first_gradient()
        with torch.no_grad():
            self._window.make_way(first)
            self._step = self._window.describe()
            way = _Way.OWN if self._step is None else self._choose(self._step[1], creates_graph)
            if way is _Way.SENT:
                assert self._step is not None
                self._batch = self._window.begin_plain_round(*self._step)
                self._autograd.enter_context(self._reducer.running_autograd())
                self._batch.in_backward = True
        self._way = way
        torch_private.call_after_backward(_Ending(self._end))

    def _choose(self, schedule: Schedule, creates_graph: bool) -> _Way:
        window, reducer, model = self._window, self._reducer, self._reducer.table.model
        is_own = creates_graph or not syncs_gradients(model) or self._has_rivals()
        if is_own or window.grad_is_final(schedule) or schedule.loss_scale is not None:
            return _Way.HELD if window.has_hidden_gradient else _Way.OWN
        # These passes are often cleared again, and other ranks need not run them.
        self._was_in_eval_mode = not (model.training or reducer.gathers_in_backward)
        is_aside = crossing.is_applied() or (
            self._was_in_eval_mode and not self._trains_in_eval_mode
        )
        if (
            is_aside
            or window.meet
            or window.has_shared_unit(schedule)
            or not reducer.sends(schedule)
        ):
            return _Way.HELD
        return _Way.SENT_AFTER if reducer.is_busy() else _Way.SENT

    def _has_rivals(self) -> bool:
        """Two optimizers that hold one parameter must both find its gradient in `.grad`."""
        if self._reducer.rivals and not self._has_collected:
            gc.collect()  # Or the ranks might differ in whether a discarded one is gone.
            self._has_collected = True
        return bool(self._reducer.rivals)

    def _end(self, has_finished: bool) -> None:
        self._hand_over(has_finished)
        if has_finished:
            self._observer.end_backward()

    def _hand_over(self, has_finished: bool) -> None:
        """After a failure nothing is sent. As in one process, `.grad` has a part of the pass."""
        way, batch, self._way, self._batch = self._way, self._batch, None, None
        if way is _Way.OWN or self._step is None:
            return
        autograd = self._autograd.pop_all()
        if batch is not None:
            batch.in_backward = False
        if way is _Way.HELD or not has_finished:
            self._window.hold(self._step[1])
            return
        with expecting_all(self._window.group, WAITS), torch.no_grad():
            autograd.close()
            self._window.end_plain_round(batch or self._window.begin_plain_round(*self._step))


class _Ending:
    """Autograd calls it as a pass ends. If the pass fails, it only lets go of it."""

    def __init__(self, end: Callable[[bool], None]) -> None:
        self._end: Callable[[bool], None] | None = end

    @torch_private.never_compiled
    def __call__(self, has_finished: bool = True) -> None:
        end, self._end = self._end, None
        if end is not None:
            end(has_finished)

    @torch_private.never_compiled
    def __del__(self) -> None:
        self(has_finished=False)
