"""How far a replica's state has come, to compare it with what another replica has stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from metaopt.errors import CheckpointError


class Superseded(CheckpointError):
    """Another replica has stored the same state or a later one, and the job goes on."""


class Standing(NamedTuple):
    """Both counts rise at every meeting, and a load never lowers them."""

    job: str
    meetings: int
    attendance: int
    """The number of replicas that were counted, summed over those meetings."""
    lineage: str
    """Names the last of them."""
    step: int = 0
    """Orders what is stored between two meetings."""

    @classmethod
    def read(cls, stored: Any) -> Standing | None:
        """From JSON. What no elastic job has stored has none."""
        is_one = isinstance(stored, list) and list(map(type, stored)) == [str, int, int, str, int]
        return cls(*stored) if is_one else None

    def is_behind(self, other: Standing) -> bool:
        """Whether `other` has had meetings that this state has missed.

        A replica that has gone on alone may have had as many meetings, but not as well attended.
        """
        if other.job != self.job or other.lineage == self.lineage:
            return False
        return self.meetings < other.meetings or self.attendance <= other.attendance
