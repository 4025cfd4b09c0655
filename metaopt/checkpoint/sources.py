"""Decides from which saved rank a rank of this job takes each part of the state."""

from __future__ import annotations

from collections.abc import Sequence

from metaopt.checkpoint.reader import Reader
from metaopt.runtime.state import RunState, Scope


class Sources:
    def __init__(self, reader: Reader, run: RunState) -> None:
        self._reader, self._run = reader, run
        topology, rank = run.job.topology, run.cluster.rank
        replicas, own = topology.grid.replicas, topology.grid.coordinate(rank, "replica")
        self.replica = own if len(replicas) == len(reader.replicas) else None
        """The saved replica that this one continues, if there is one."""
        self.origin = self.replica or 0
        """That replica, or else the first."""
        self.same_ranks = (replicas, topology.grid.readers) == (reader.replicas, reader.readers)
        self.twin = rank if self.same_ranks else reader.replicas[self.origin][0]
        """The saved rank whose own values this one takes."""
        self.place = reader.own(self.twin)["place"]

    @property
    def same_layout(self) -> bool:
        """Whether this rank has the shards that its twin had."""
        return self.same_ranks and not self._run.misfit(self.place)

    def of(self, key: str, scope: Scope) -> Sequence[int]:
        """The saved ranks to load an item from. There are none if it does not fit this job."""
        reader, grid, rank = self._reader, self._run.job.topology.grid, self._run.cluster.rank
        match scope:
            case Scope.PROCESS:
                return [rank] if rank < reader.world_size else []
            case Scope.ALL_DATA_RANKS:
                return reader.readers
            case Scope.DATA_RANK if len(reader.readers) == len(grid.readers):
                return [reader.readers[grid.data_rank(rank)]]
            case Scope.DATA_RANK:
                return reader.readers[:1] if reader.directory.agree(key) else []
            case Scope.SHARDS if not self.same_layout:
                return [self.twin] if reader.directory.agree(key, self.origin) else []
            case Scope.RANK if not self.same_ranks:
                return [self.twin] if reader.directory.agree(key, self.origin) else []
            case _:
                return [self.twin]
