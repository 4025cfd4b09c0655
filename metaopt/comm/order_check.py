"""Checks that ranks are at the same point before they exchange what belongs to that point."""

from __future__ import annotations

from metaopt.comm.group import Group
from metaopt.errors import ClusterError


class OrderCheck:
    """Where the model's control flow decides collectives, ranks that part ways would mix up tensors
    of one size in silence, and crash or hang on others.

    All checks are the same small exchange, so any two pair up.

    Args:
        group: One on which nothing else is under way during a check.
        remedy: Ends the error message.
    """

    def __init__(self, group: Group, remedy: str) -> None:
        self._group = group
        self._remedy = remedy
        self._points: list[str] = []
        self._failure: str | None = None

    def point(self, description: str) -> int:
        """Number a point. `description` completes "one rank ...". All ranks add the same points."""
        self._points.append(description)
        return len(self._points) - 1

    def reach(self, point: int, number: int = 0) -> int:
        """Collective. Raise unless all ranks are at `point`. Returns their largest `number`."""
        if self._failure is None:
            last, negated_first, largest = self._group.largest([point, -point, number])
            if last == -negated_first:
                return largest
            self._failure = (
                f"The ranks ran the model in different ways: one {self._points[-negated_first]}, "
                f"while another {self._points[last]}. No update was made. {self._remedy}"
            )
        raise ClusterError(self._failure)  # The reducer was left half-way.
