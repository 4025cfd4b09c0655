"""A cost that grows with the depth of a model."""

from __future__ import annotations

from typing import Any, NamedTuple


class Line(NamedTuple):
    """A figure for one block, and for the model's ends: its embedding, head and loss."""

    block: Any
    ends: Any

    def at(self, blocks: float, ends: Any = 1.0) -> Any:
        return blocks * self.block + ends * self.ends
