"""Gathers weights as they are needed, and keeps the latest of them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from metaopt.comm.group import Group
from metaopt.comm.meter import span
from metaopt.errors import ClusterError
from metaopt.stage3.order import CollectiveOrder, Request
from metaopt.stage3.share import Share, start_gather


class _Copy(NamedTuple):
    whole: torch.Tensor
    stamp: tuple[int, int]


class Gatherer:
    """A *unit* is the shares that are gathered together, such as a block's.

    It keeps one unit, or single tensors up to the size of one.

    Args:
        reshards: If false, all that a forward pass gathers is kept until backward has ended.
    """

    def __init__(self, voters: Group, prefetches: bool, reshards: bool) -> None:
        self.order = CollectiveOrder(voters, self._start, prefetches)
        self._reshards = reshards
        self._gathers: list[Sequence[Share]] = []
        """What each gather brings, by its number."""
        self._numbers: dict[Share, tuple[int, int]] = {}
        """The gather that brings a share alone, and the one that brings its unit."""
        self._kept: dict[Share, _Copy] = {}
        self._room = 0
        self._last_unit = self._unit_in_use = -1
        self._awaits_backward = False

    def add(self, unit: Sequence[Share]) -> None:
        """In the model's order."""
        self._last_unit = first = len(self._gathers)
        self._gathers += [unit, *([share] for share in unit)]
        self._numbers |= {share: (first + 1 + i, first) for i, share in enumerate(unit)}
        self._room = max(self._room, sum(share.whole_bytes for share in unit))

    def unit_of(self, share: Share) -> int:
        return self._numbers[share][1]

    def whole(self, share: Share, with_unit: bool) -> torch.Tensor:
        """Collective, unless it is at hand."""
        if share.pinned is not None:
            return share.pinned
        if share not in self._numbers:  # These are the values that `.data = ...` has replaced.
            return start_gather([share])()[0]
        alone, unit = self._numbers[share]
        if with_unit and unit != self._unit_in_use and self.is_at_hand(share):
            self.order.send_ready()
        while not self.is_at_hand(share):
            self._make_room(unit if with_unit else None)
            with span("gather"):
                self._kept |= self.order.gather(unit if with_unit else alone)
        if with_unit:
            self._unit_in_use = unit
        return self._kept[share].whole

    def is_at_hand(self, share: Share) -> bool:
        return share in self._kept and self._kept[share].stamp == share.stamp

    def note_edit(self, share: Share, whole: torch.Tensor | None = None, fact: int = 0) -> None:
        """A share has changed. If `whole` is given, it has the change too."""
        share.edits += 1
        self.order.note_edit(share.name, fact)
        if whole is not None and share in self._kept:
            self._kept[share] = _Copy(whole, share.stamp)

    def drop(self) -> None:
        self._kept, self._awaits_backward = {}, False

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Around a module's forward. Only the outermost one counts."""
        if self.order.kind is not None:
            yield
            return
        kind = int(trains := torch.is_grad_enabled())
        self._awaits_backward |= trains
        self.order.open(kind)
        with self._ending(lambda: self._end_forward(kind)):
            yield

    @contextlib.contextmanager
    def method(self) -> Iterator[None]:
        """Around a call such as `generate`, in which the ranks may run different numbers of passes.

        One that has used no weight waits for no rank, so rank 0 alone may call it.
        """
        gathers = self.order.gathers

        def end() -> None:
            if self.order.kind is None and self.order.gathers > gathers:
                self.order.request(Request.END_OF_METHOD)
                self._drop_unless_training()

        with self._ending(end):
            yield

    @contextlib.contextmanager
    def _ending(self, end: Callable[[], None]) -> Iterator[None]:
        """After an error of its own too, a rank does its part of what the others wait for."""
        try:
            yield
        except (ClusterError, KeyboardInterrupt, SystemExit):
            self.order.abandon()
            raise
        except Exception:
            end()
            raise
        end()

    def _end_forward(self, kind: int) -> None:
        if self.order.kind == kind:
            self.order.close(Request.END_OF_FORWARD)
        self._drop_unless_training()

    def _drop_unless_training(self) -> None:
        if not self._awaits_backward:
            self.drop()

    def _make_room(self, unit: int | None) -> None:
        if self._awaits_backward and not self._reshards:
            return
        # Backward starts with the last two units, which are in memory at the peak anyway.
        keeps_one = unit is None or (unit == self._last_unit and self.order.kind == 1)
        size = sum(share.whole_bytes for share in self._kept)
        for share in list(self._kept):
            if size > self._room * keeps_one:
                size -= share.whole_bytes
                del self._kept[share]

    def _start(self, number: int) -> Callable[[], dict[Share, _Copy]]:
        shares = self._gathers[number]
        stamps = [share.stamp for share in shares]
        runs = itertools.groupby(shares, key=lambda share: share.group)
        finishes = [start_gather(list(run)) for _, run in runs]

        def finish() -> dict[Share, _Copy]:
            wholes = (whole for each in finishes for whole in each())
            return dict(zip(shares, map(_Copy, wholes, stamps), strict=True))

        return finish
