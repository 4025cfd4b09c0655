"""Under `elastic`, keeps a replica from replacing a checkpoint with an older state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from metaopt.elastic.standing import Standing, Superseded
from metaopt.plugin.job import Job

Manifest = Mapping[str, Any]


def standing_in(manifest: Manifest | None) -> Standing | None:
    return Standing.read(manifest and manifest.get("standing"))


class ReplicasSave:
    """One save, of the state that the replica has now. `newest` finds what it would supersede."""

    def __init__(self, job: Job, place: object, newest: Callable[[], Manifest | None]) -> None:
        assert job.membership is not None
        self._membership, self._place, self._newest = job.membership, place, newest
        self.standing = job.membership.standing._replace(step=job.window.closed)
        self._has_loaded = job.membership.report.has_loaded

    def check(self) -> None:
        """Raises `Superseded` if the save is to be left out."""
        own, stored = self.standing, standing_in(self._newest())
        self._membership.require_not_behind(own, stored, self._place)
        is_slower = stored and stored.lineage == own.lineage and stored.step > own.step
        if is_slower and not self._has_loaded:
            raise Superseded
