"""The operations that a rank has done for its model, from counts of a few of its passes."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from metaopt import torch_private
from metaopt.runtime.watch.products import Count
from metaopt.runtime.watch.timeline import KEPT_WINDOWS

_FIRST_COUNTS = 24
"""So many passes of new sizes are counted whatever that costs."""
_SHARE_OF_TIME = 0.0005
"""Later counts take no more than this."""
_MOST_SIZES = 256
_MOST_ITEMS = 32
"""Of a container among the model's arguments."""


class Size(NamedTuple):
    """Of the inputs of a pass. A transformer's operations are linear in these numbers."""

    calls: int = 0
    elements: int = 0
    pairs: int = 0
    """The elements, each times the length of its sequence."""


class Work:
    """A pass runs from a call of the model to the end of backward.

    Passes of one size count alike, and a size that was never counted follows from the others. Each
    size is counted twice, since its first pass may also compile, or be tried out by a member.
    """

    def __init__(self) -> None:
        self.count: Count | None = None
        """That of the pass under way, if it is counted."""
        self.dtype: torch.dtype | None = None
        """The one in which most operations are."""
        self.second: Count | None = None
        """That of the second pass, which has the same batch on all ranks that split one model."""
        self._size = Size()
        self._settled, self._has_seen_call = 0.0, False
        self._passes = collections.defaultdict[Size, int](int)
        self._window: list[Size] = []
        self._windows = collections.deque[list[Size]](maxlen=KEPT_WINDOWS)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._counted: dict[Size, float] = {}
        self._times_counted = collections.Counter[Size]()
        """By the size of the first call of a pass, which is all that is known as it begins."""
        self._counts, self._next_count = 0, 0.0

    def note_call(self, args: Any, kwargs: Any) -> None:
        calls, elements, pairs = self._size
        self._size = Size(calls + 1, *_add_up((*args, *kwargs.values()), elements, pairs))
        self._has_seen_call = True
        if not calls:
            self._count_if_due()

    def expect_pass(self) -> None:
        """A model that is compiled into its caller shows no call, so counting starts earlier."""
        if not self._has_seen_call:
            self._count_if_due()

    def _count_if_due(self) -> None:
        is_new = self._counts < _FIRST_COUNTS and self._times_counted[self._size] < 2
        if self.count is None and (is_new or time.perf_counter() > self._next_count):
            self.count = Count()
            self._times_counted[self._size] += 1

    def end_pass(self) -> None:
        size, self._size = self._size, Size()
        if size.calls or not self._has_seen_call:
            # `Module.compile` hides the calls of one window, whose passes were probably like this.
            unseen = self._passes.pop(Size(), 0)
            self._passes[size] += 1 + unseen
            self._window.append(size)
        if self.count is not None and self.count.is_listening:
            self._take(size, self.count)
        self.stop_counting()
        if len(self._passes) > _MOST_SIZES:
            self.operations()

    def _take(self, size: Size, count: Count) -> None:
        self._counts += 1
        self._next_count = time.perf_counter() + count.cost / _SHARE_OF_TIME
        if self._counts <= 2:
            self.second = count
        self._counted.pop(size, None)
        self._counted[size] = sum(count.by_dtype.values())
        if len(self._counted) > _MOST_SIZES:
            del self._counted[next(iter(self._counted))]
        self.dtype = max(count.by_dtype, key=count.by_dtype.__getitem__, default=None)

    @torch_private.never_compiled
    def stop_counting(self) -> None:
        if self.count is not None:
            self.count.stop()
            self.count = None

    def end_window(self) -> None:
        self._windows.append(self._window)
        self._window = []

    def repeat_window(self, times: int) -> None:
        """So many windows have gone by unwatched."""
        for size in self._windows[-1]:
            self._passes[size] += times

    def forget(self) -> None:
        """The model now does other work for the same inputs."""
        self.operations()
        self._start_afresh()

    def operations(self) -> float:
        """So far."""
        if self._counted:
            self._settled += self._operations_of(self._passes)
            self._passes.clear()
        return self._settled

    def of_latest_windows(self, count: int) -> float:
        """The mean operations of so many."""
        if not (self._counted and count > 0):
            return 0.0
        windows = list(self._windows)[-count:]
        return self._operations_of(collections.Counter(itertools.chain(*windows))) / len(windows)

    def _operations_of(self, passes: Mapping[Size, int]) -> float:
        known = self._counted
        unknown = {size: times for size, times in passes.items() if size not in known}
        counted = sum(known.get(size, 0) * times for size, times in passes.items())
        return counted + (self._estimate(unknown) if unknown else 0.0)

    def _estimate(self, passes: Mapping[Size, int]) -> float:
        sizes = np.array(list(self._counted), dtype=float)
        counts = np.array(list(self._counted.values()))
        wanted = np.array(list(passes.values())) @ np.array(list(passes), dtype=float)
        # Each term needs a few counts. With fewer, operations are in proportion to the elements.
        terms = [0, 1, 2] if len(sizes) > 5 else [1] if sizes[:, 1].any() else [0]
        scale = sizes[:, terms].max(0).clip(min=1)
        factors = np.linalg.lstsq(sizes[:, terms] / scale, counts, rcond=1e-9)[0]
        return max(float(wanted[terms] / scale @ factors), 0.0)


def _add_up(values: Iterable[Any], elements: int, pairs: int) -> tuple[int, int]:
    for value in values:
        if type(value) is torch.Tensor:
            if not value.is_nested:
                shape = value.shape
                elements += (count := shape.numel())
                pairs += count * shape[1] if len(shape) > 1 else 0
        elif isinstance(value, tuple | list | dict | collections.UserDict):
            items = value if isinstance(value, tuple | list) else value.values()
            elements, pairs = _add_up(itertools.islice(items, _MOST_ITEMS), elements, pairs)
    return elements, pairs
