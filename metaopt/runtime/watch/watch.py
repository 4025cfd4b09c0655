"""Follows a training loop through its phases."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from metaopt import torch_private
from metaopt.comm import meter
from metaopt.comm.rehearsal import is_rehearsal
from metaopt.model.blocks import find_blocks
from metaopt.model.forward import entry_points
from metaopt.plugin.job import Job
from metaopt.runtime.watch.clocks import clock_for
from metaopt.runtime.watch.products import Place
from metaopt.runtime.watch.timeline import (
    BACKWARD,
    DATA,
    FORWARD,
    HEAD,
    OTHER,
    UNTIMED,
    UPDATE,
    Spent,
    Timeline,
)
from metaopt.runtime.watch.work import Work
from metaopt.torch_private import SurroundedCall

_SHARE_OF_TIME = 0.002
"""Where watching a window would take more than this, it leaves some windows out."""
_FIRST_WINDOWS = 100
"""So many are all watched."""
_SECONDS_FOR_A_WINDOW = 50e-6
"""Roughly what watching costs besides reading the clock."""


class Totals(NamedTuple):
    """Since `compose`."""

    spent: Spent
    unwatched_seconds: float
    operations: float


class Watch:
    """The driver tells it of backward and of steps, and it sees the model's calls by itself.

    The time between two of those belongs to the phase that usually lies there. So `data` is all
    from the end of a step to the next call of the model, and a plain loop's loss is `backward`.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._thread = job, threading.get_ident()
        self.device = job.reducer.group.device
        self.timeline, self.work = Timeline(clock_for(self.device)), Work()
        self._gap = DATA
        """The phase that the present stretch of time has if a call of the model ends it."""
        self._is_on = self._is_in_step = self._has_pass = False
        self._closed, self._trainable = job.window.closed, self._count_trainable()
        self._watched = self._readings = self._windows_to_rest = self._unwatched_windows = 0
        self._unwatched_seconds = self._window_seconds = 0.0
        self._since, self._loading = time.perf_counter(), meter.meter.seconds_loading
        self._calls: list[SurroundedCall] = []
        self._place: Place = "outside"
        if not is_rehearsal():
            self._start()

    def _start(self) -> None:
        model, pipeline = self._job.table.model, self._job.topology.collectives("pipeline")
        self._calls = [SurroundedCall(each, self._begin_call) for each in entry_points(model)]
        for block in (blocks := find_blocks(model) if pipeline.size > 1 else []):
            is_last = block is blocks[-1] and pipeline.rank == pipeline.size - 1
            SurroundedCall(block, self._begin_last_block if is_last else self._begin_block)
        weakref.finalize(self, self.work.stop_counting)
        meter.tell_of_waits(self._note_wait)
        self._is_on = True

    def totals(self) -> Totals:
        self.timeline.fold()
        self._add_unwatched()
        spent = Spent(*self.timeline.seconds)
        return Totals(spent, self._unwatched_seconds, self.work.operations())

    def skip(self) -> None:
        """The time since the last mark was no training, as when a checkpoint was loaded."""
        self._closed = self._job.window.closed
        if self._is_on:
            self.timeline.mark(UNTIMED)

    def time_next_windows(self, count: int) -> None:
        """Leave none of these out, apart from the one that is under way."""
        self._watched = min(self._watched, _FIRST_WINDOWS - count)
        self._windows_to_rest = min(self._windows_to_rest, 1)

    # Forward

    @torch_private.never_compiled
    def _begin_call(self, args: Any, kwargs: Any) -> Callable[[], None] | None:
        if not self._is_on or threading.get_ident() != self._thread:
            return None
        if torch_private.position_in_backward() is not None or torch_private.is_transforming():
            return None
        if self._place in ("blocks", "head"):  # A pipeline calls it for each part of a batch.
            self._move_to("start")
        if self._place != "outside":
            return None
        if torch.is_grad_enabled():
            self.begin_forward(args, kwargs)
            return self.end_forward
        if self._gap != OTHER:
            self.timeline.mark(self._gap)
            self._gap = OTHER
        self._move_to("evaluation")
        return self._end_evaluation

    @torch_private.never_compiled
    def _end_evaluation(self) -> None:
        self._move_to("outside")

    def begin_forward(self, args: Any, kwargs: Any) -> None:
        if self._is_on:
            self.timeline.mark(self._gap)
            self._gap, self._has_pass = FORWARD, True
            self.work.note_call(args, kwargs)
            self._move_to("start")

    @torch_private.never_compiled
    def end_forward(self) -> None:
        self._move_to("outside")
        if self._is_on and self._has_pass:
            self.timeline.mark(FORWARD)

    @torch_private.never_compiled
    def _begin_block(self, *_: Any) -> None:
        if self._place == "start":
            self._move_to("blocks")

    @torch_private.never_compiled
    def _begin_last_block(self, *_: Any) -> Callable[[], None] | None:
        self._begin_block()
        is_forward = self._place == "blocks" and torch_private.position_in_backward() is None
        return self._begin_head if is_forward else None

    @torch_private.never_compiled
    def _begin_head(self) -> None:
        self.timeline.mark(FORWARD)
        self._move_to("head")

    def _move_to(self, place: Place) -> None:
        if self._place == "head":
            self.timeline.mark(HEAD)
        self._place = place
        if self.work.count is not None:
            self.work.count.place = place

    # Backward

    def begin_backward(self) -> None:
        if self._is_on:
            self._note_unseen_forward()
            if self._place == "head":
                self._move_to("start")
            self.timeline.mark(FORWARD)

    def end_backward(self, ends_pass: bool = True) -> None:
        if self._is_on:
            self.timeline.mark(BACKWARD)
        if self._is_on and ends_pass:
            self.work.end_pass()
            self._gap, self._has_pass = UPDATE if self._is_in_step else DATA, False

    def note_first_gradient(self) -> None:
        """A plain backward pass is under way."""
        if self._is_on and not self._has_pass:
            self.begin_backward()

    def _note_unseen_forward(self) -> None:
        """If no call of the model is seen, only `cluster.iterate` can tell data from forward."""
        loading, self._loading = self._loading, meter.meter.seconds_loading
        if not self._has_pass and self._gap == DATA:
            self.timeline.move_to_data(self._loading - loading)

    # Update

    def begin_step(self) -> None:
        if self._has_pass:
            self.end_backward()
        self._is_in_step, self._gap, self._thread = True, UPDATE, threading.get_ident()

    def end_step(self) -> None:
        closed, self._closed = self._closed, self._job.window.closed
        ends_window, self._is_in_step, self._gap = self._closed != closed, False, DATA
        if self._is_on:
            self.timeline.mark(UPDATE)
            self.timeline.end_micro_batch(ends_window)
            if ends_window:
                self._end_window()
            if self._is_on:
                self.work.expect_pass()
        elif ends_window and self._windows_to_rest:
            self._windows_to_rest -= 1
            self._unwatched_windows += 1
            if not self._windows_to_rest:
                self._add_unwatched()
                self._since, self._is_on = time.perf_counter(), True
                self._loading = meter.meter.seconds_loading
                self.timeline.mark(UNTIMED)

    def _end_window(self) -> None:
        timeline, start, self._since = self.timeline, self._since, time.perf_counter()
        self.work.end_window()
        if (trainable := self._count_trainable()) != self._trainable:
            self._trainable = trainable
            self.work.forget()
        for call in self._calls:
            call.restore()
        self._watched += 1
        self._window_seconds += (self._since - start - self._window_seconds) / 8
        cost = (timeline.readings - self._readings) * timeline.clock.cost + _SECONDS_FOR_A_WINDOW
        self._readings = timeline.readings
        if self._watched > _FIRST_WINDOWS:
            self._windows_to_rest = int(cost / _SHARE_OF_TIME / self._window_seconds)
            self._is_on = not self._windows_to_rest

    def _add_unwatched(self) -> None:
        if self._unwatched_windows:
            start, self._since = self._since, time.perf_counter()
            self._unwatched_seconds += self._since - start
            self.work.repeat_window(self._unwatched_windows)
            self._unwatched_windows = 0

    def _count_trainable(self) -> int:
        return sum([param.trainable for param in self._job.table.params])

    def _note_wait(self, has_ended: bool) -> None:
        """A thread of metaopt's own may wait while the rank computes. Autograd's can't."""
        if self._is_on and self._gap != OTHER:
            is_own = threading.get_ident() == self._thread
            if is_own or torch_private.position_in_backward() is not None:
                self.timeline.mark_wait(has_ended)
