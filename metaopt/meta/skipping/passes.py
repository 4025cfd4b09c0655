"""One forward pass: what it skips, and what it watches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from metaopt.meta.skipping.findings import Form
from metaopt.meta.skipping.inputs import Positions
from metaopt.meta.skipping.selection import Selection, first_with_number, on_device
from metaopt.plugin import SplitTensor

PADDING, PREFIX = "remove_padding", "shared_prefix"


class Area(NamedTuple):
    """The part of the batch that a tensor has: a slice has some rows, and a rank some columns."""

    rows: range
    columns: range

    def of(self, array: Any) -> Any:
        return array[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]

    def fits(self, x: Any) -> bool:
        """Whether `x` has a vector for each position, by rows and columns or in one list."""
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return False
        rows, columns = len(self.rows), len(self.columns)
        return x.shape[:-1] in ((rows, columns), (rows * columns,))

    def holds(self, x: Any) -> bool:
        """Like `fits`, but a position may have a vector for each of several residual streams."""
        has_streams = torch.is_tensor(x) and x.ndim == 4 and x.is_floating_point()
        return self.fits(x) or (has_streams and x.shape[:2] == (len(self.rows), len(self.columns)))

    def own_part(self, x: SplitTensor) -> Area | None:
        """That of `x.local`. `None` if it is no area."""
        parts = x.parts
        if parts.dim == x.ndim - 1:
            return self
        if (parts.dim, parts.repeats) != ((0, len(self.rows)) if x.ndim == 2 else (1, 1)):
            return None
        start = sum(parts.sizes[: x.axis.rank])
        return Area(self.rows, self.columns[start : start + parts.sizes[x.axis.rank]])


@dataclass(eq=False)
class Pass:
    positions: Positions
    forms: Mapping[str, Form]
    """For each toggle that has something to skip."""
    layers: frozenset[str] | None
    """Those that skip. `None` in a trial."""
    start: int
    """The `graph_position` at which it began."""
    compares_twins: bool = False
    """Whether each row computes its last common position too, which shows if the rows differ."""
    stop: float = math.inf
    watched_block: float = math.inf
    """The first block through which a gradient has been seen to pass."""
    _made: dict[Any, Any] = field(default_factory=dict)

    @property
    def area(self) -> Area:
        return Area(*map(range, self.positions.real.shape))

    def selection(self, area: Area) -> Selection:
        def make() -> Selection:
            positions = self.positions
            own = np.arange(positions.real.size).reshape(positions.real.shape)
            common = positions.copies if self.compares_twins else positions.twins
            numbers = common if PREFIX in self.forms else own
            padding = positions.padding & (PADDING in self.forms)
            return Selection(area.of(numbers), area.of(padding), positions.device)

        return self._once(("selection", area), make)  # type: ignore[no-any-return]

    def forget_tensors(self) -> None:
        for each in self._made.values():
            if isinstance(each, Selection):
                each.forget()

    def watch_gradient(
        self, x: Any, area: Area, note: Callable[[torch.Tensor], None], needs_some: bool = False
    ) -> None:
        """Have backward note the largest gradient that `x` gets at padding.

        With `needs_some`, a gradient that is zero everywhere shows nothing, as under a weight of 0.
        """
        if (found := _plain(x, area)) is None or not found[0].requires_grad:
            return
        local, area = found
        where = self._once(
            ("padding", area),
            lambda: on_device(np.flatnonzero(area.of(self.positions.padding)), local.device),
        )

        def hook(gradient: torch.Tensor | None) -> None:
            if gradient is None or not len(where):
                return
            gap = _by_position(gradient).index_select(0, where).abs().amax()
            note(torch.where(gradient.any(), gap, torch.nan) if needs_some else gap)

        local.register_hook(hook)

    def gap_between_twins(self, x: Any, area: Area) -> torch.Tensor | None:
        """Above 0 if `x` differs by more than rounding at positions that should be the same."""
        if (found := _plain(x, area)) is None:
            return None
        local, area = found

        def pairs() -> torch.Tensor:
            twins = first_with_number(area.of(self.positions.twins))
            is_compared = twins != np.arange(len(twins))
            if self.layers is not None:  # The others have been given their twins' results.
                is_compared &= first_with_number(area.of(self.positions.copies)) != twins
            return on_device(np.stack([np.flatnonzero(is_compared), twins[is_compared]]), x.device)

        if not (indices := self._once(("twins", area), pairs)).numel():
            return None
        own, twin = _by_position(local)[indices].float()
        is_half = local.itemsize == 2 or torch.is_autocast_enabled(local.device.type)
        bound = (5e-2 if is_half else 1e-3) * own.norm(dim=1)
        return ((own - twin).norm(dim=1) - bound).amax().clamp_min(0)  # type: ignore[no-any-return]

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def resolved(x: Any) -> Any:
    """A view of a split tensor as a `SplitTensor`, or as a plain one."""
    return x.resolved() if hasattr(x, "resolved") else x


def _by_position(x: torch.Tensor) -> torch.Tensor:
    return x.detach() if x.ndim == 2 else x.detach().flatten(2).flatten(0, 1)


def _plain(x: Any, area: Area) -> tuple[torch.Tensor, Area] | None:
    """What this rank has of a tensor with a vector for each position, and where that lies."""
    own: Area | None = area if area.holds(x) else None
    while own is not None and isinstance(x := resolved(x), SplitTensor):
        x, own = x.local, own.own_part(x)
    return None if own is None or type(x) is not torch.Tensor else (x, own)
