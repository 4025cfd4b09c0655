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
from metaopt.stage3.casts import Casts
from metaopt.stage3.order import CollectiveOrder, Request
from metaopt.stage3.share import Share, start_gather

_AGREE_ON_CASTS = 0
"""It takes its turn as a gather does, and brings nothing."""


class _Gather(NamedTuple):
    shares: Sequence[Share]
    casts: bool = False
    """Whether a share that has a `cast` comes in that."""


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
        self.casts = Casts(voters)
        self._reshards = reshards
        self._gathers = [_Gather(())]
        """What each gather brings, by its number."""
        self._numbers: dict[Share, tuple[int, int]] = {}
        """The gather that brings a share alone, and the one that brings its unit, with casts.

        The one after that brings the unit without.
        """
        self._kept: dict[Share, _Copy] = {}
        self._room = 0
        self._last_unit = self._unit_in_use = -1
        self._awaits_backward = False

    def add(self, unit: Sequence[Share]) -> None:
        """In the model's order."""
        self._last_unit = first = len(self._gathers)
        self._gathers += [_Gather(unit, casts=True), _Gather(unit), *(_Gather([s]) for s in unit)]
        self._numbers |= {share: (first + 2 + i, first) for i, share in enumerate(unit)}
        self._room = max(self._room, sum(share.whole_bytes for share in unit))
        for share in unit:
            self.casts.add(share)

    def unit_of(self, share: Share) -> int:
        return self._numbers[share][1]

    def whole(self, share: Share, with_unit: bool, casts: bool = False) -> torch.Tensor:
        """Collective, unless it is at hand. With `casts`, it may come in the share's `cast`."""
        if share.pinned is not None:
            return share.pinned
        if share not in self._numbers:  # These are the values that `.data = ...` has replaced.
            return start_gather([share])()[0]
        alone, unit = self._numbers[share]
        if with_unit and unit != self._unit_in_use and self._is_at_hand(share, casts):
            self.order.send_ready()
        while not self._is_at_hand(share, casts):
            is_plain = not casts and any(each.cast for each in self._gathers[unit].shares)
            self._make_room(unit if with_unit else None)
            with span("gather"):
                self._kept |= self.order.gather(unit + is_plain if with_unit else alone)
        if with_unit:
            self._unit_in_use = unit
        return self._kept[share].whole

    def _is_at_hand(self, share: Share, casts: bool) -> bool:
        if (copy := self._kept.get(share)) is None or copy.stamp != share.stamp:
            return False
        return copy.whole.dtype in (share.dtype, casts and share.cast)

    def agree_on_casts(self) -> None:
        """Inside a pass. It is collective only if this rank has seen a reason to."""
        if self.casts.have_changed:
            self.order.gather(_AGREE_ON_CASTS)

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
        if number == _AGREE_ON_CASTS:
            self.casts.agree()
        shares: list[Share] = []
        finishes, (wanted, may_cast) = [], self._gathers[number]
        for _, alike in itertools.groupby(wanted, key=lambda share: share.group):
            run = list(alike)
            if casts := may_cast and any(share.cast for share in run):
                run.sort(key=lambda share: -(share.cast or share.dtype).itemsize)
            shares += run
            finishes.append(start_gather(run, casts))
        stamps = [share.stamp for share in shares]

        def finish() -> dict[Share, _Copy]:
            wholes = (whole for each in finishes for whole in each())
            return dict(zip(shares, map(_Copy, wholes, stamps), strict=True))

        return finish
