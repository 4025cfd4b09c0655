"""Gathers weights as they are needed, and keeps the latest of them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from metaopt.comm.group import Group
from metaopt.comm.meter import span
from metaopt.errors import ClusterError
from metaopt.stage3.casts import Casts
from metaopt.stage3.order import CollectiveOrder, Request
from metaopt.stage3.ready import Ready
from metaopt.stage3.share import Share, start_gather

_AGREE_ON_CASTS = 0
"""It takes its turn as a gather does, and brings nothing."""
_EVALUATES, _TRAINS, _TRAINS_AGAIN = 0, 1, -2
"""The kinds of forward pass. A window's later ones gather less, so they have their own record."""
_WAITS_FOR_ALL = min(Request) - 1
"""The least urgent request, so a rank that makes it serves all others until they make it too."""


class _Gather(NamedTuple):
    shares: Sequence[Share]
    casts: bool = False
    """Whether a share that has a `cast` comes in that."""
    is_scattered: bool = False
    """Whether the shares don't lie side by side."""


class _Copy(NamedTuple):
    whole: torch.Tensor
    stamp: tuple[int, int]


class Gatherer:
    """A *unit* is the shares that are gathered together, such as a block's.

    It keeps one unit, or single tensors up to the size of one, beside those that stay.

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
        self._staying: set[Share] = set()
        self.ready: Ready | None = None
        """Inside `holding`, the weights that modules have ready for their next call."""
        self._renewals: dict[int, int] = {}
        """For a unit that stays and has frozen shares, the gather that brings only the others."""
        self._has_trained = False
        self._room = self._held_bytes = 0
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

    @property
    def units(self) -> int:
        return len({unit for _, unit in self._numbers.values()})

    def keep_first(self, count: int, trained: Collection[Share]) -> None:
        """So many units stay gathered until their values change."""
        for unit in sorted({unit for _, unit in self._numbers.values()})[:count]:
            self._staying.update(shares := self._gathers[unit].shares)
            if 0 < len(changing := [share for share in shares if share in trained]) < len(shares):
                self._renewals[unit] = len(self._gathers)
                self._gathers.append(_Gather(changing, casts=True, is_scattered=True))

    def stays(self, share: Share) -> bool:
        return share in self._staying

    @property
    def does_all_stay(self) -> bool:
        return len(self._staying) == len(self._numbers)

    @contextlib.contextmanager
    def holding(self, shares: Collection[Share], room: float) -> Iterator[None]:
        """Collective. Inside, the first units of these shares that fit in `room` bytes stay too.

        A rank that leaves serves the gathers of the others until they have left.
        """
        staying, outer, held = self._staying, self.ready, list[Share]()
        room -= self._held_bytes
        for unit in sorted({self.unit_of(share) for share in shares}):
            new = [share for share in self._gathers[unit].shares if share not in staying]
            if (size := sum(share.whole_bytes for share in new)) <= room:
                held, room = held + new, room - size
        size = sum(share.whole_bytes for share in held)
        self._staying, self._held_bytes = staying.union(held), self._held_bytes + size
        self.ready = ready = outer or Ready()

        def end() -> None:
            ready.settle()
            self.order.request(_WAITS_FOR_ALL)

        try:
            with self._ending(end):
                for share in (share for share in shares if share in self._staying):
                    self.whole(share, with_unit=True)
                self.order.request(_WAITS_FOR_ALL)
                yield
        finally:
            self._staying, self._held_bytes = staying, self._held_bytes - size
            self.ready = outer
            for share in held:
                self._kept.pop(share, None)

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
        if with_unit and self._lacks_only_trained(share, unit):
            with span("gather"):
                self._kept |= self.order.gather(self._renewals[unit])
        while not self._is_at_hand(share, casts):
            is_plain = not casts and any(each.cast for each in self._gathers[unit].shares)
            self._make_room(unit if with_unit else None)
            with span("gather"):
                self._kept |= self.order.gather(unit + is_plain if with_unit else alone)
        if with_unit:
            self._unit_in_use = unit
        return self._kept[share].whole

    def _lacks_only_trained(self, share: Share, unit: int) -> bool:
        if unit not in self._renewals or share in self._kept:
            return False
        trained = self._gathers[self._renewals[unit]].shares
        return all((each in trained) != (each in self._kept) for each in self._gathers[unit].shares)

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
        if self.ready:
            self.ready.take_out()
        self.order.note_edit(share.name, fact)
        if whole is not None and share in self._kept:
            self._kept[share] = _Copy(whole, share.stamp)

    def drop(self) -> None:
        self._kept = {share: copy for share, copy in self._kept.items() if share in self._staying}
        self._has_trained |= self._awaits_backward and bool(self._staying)
        self._awaits_backward = False

    def note_update(self, shares: Iterable[Share]) -> None:
        """The optimizer may have changed these, which no stamp shows."""
        self.drop()
        self._has_trained = False
        if self.ready:
            self.ready.forget()
        for share in shares:
            self._kept.pop(share, None)

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Around a module's forward. Only the outermost one counts."""
        if self.order.kind is not None:
            yield
            return
        trains = torch.is_grad_enabled()
        kind = (_TRAINS_AGAIN if self._has_trained else _TRAINS) if trains else _EVALUATES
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
        except (ClusterError, KeyboardInterrupt, SystemExit, GeneratorExit):
            self.order.abandon()
            raise
        except BaseException:  # A stage of a pipeline ends with one that is no `Exception`.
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
        trains = self.order.kind in (_TRAINS, _TRAINS_AGAIN)
        keeps_one = unit is None or (unit == self._last_unit and trains)
        passing = [share for share in self._kept if share not in self._staying]
        size = sum(share.whole_bytes for share in passing)
        for share in passing:
            if size > self._room * keeps_one:
                size -= share.whole_bytes
                del self._kept[share]

    def _start(self, number: int) -> Callable[[], dict[Share, _Copy]]:
        if number == _AGREE_ON_CASTS:
            self.casts.agree()
        shares: list[Share] = []
        finishes, (wanted, may_cast, is_scattered) = [], self._gathers[number]
        for _, alike in itertools.groupby(wanted, key=lambda share: share.group):
            run = list(alike)
            if casts := is_scattered or (may_cast and any(share.cast for share in run)):
                run.sort(key=lambda share: -(share.cast or share.dtype).itemsize)
            shares += run
            finishes.append(start_gather(run, casts))
        stamps = [share.stamp for share in shares]

        def finish() -> dict[Share, _Copy]:
            wholes = (whole for each in finishes for whole in each())
            return dict(zip(shares, map(_Copy, wholes, stamps), strict=True))

        return finish
