"""Says which saved rank has which piece, so that a reader opens only the indices that it needs.

Regular pieces are stored as runs, and replicas that are laid out alike share theirs. So its size
follows the number of parameters, and not that times the number of ranks.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from metaopt.parameters.placement import Split

OTHER_STATE = "other state"
"""The kind of a piece that is the state of one shard, and is not shaped like its weight."""
WINDOW = "window"
"""The kind of a piece of the sum of an open window."""


class SavedPiece(NamedTuple):
    rank: int
    start: int
    stop: int
    split: Split | None


class _Run(NamedTuple):
    """Pieces of one length that follow on from each other, on evenly spaced ranks."""

    split: Sequence[int] | None
    position: int
    """Of the first piece's rank, within its replica."""
    spacing: int
    start: int
    length: int
    pieces: int


def compile_directory(
    reports: Sequence[Mapping[str, Any]], replicas: Sequence[Sequence[int]], readers: Sequence[int]
) -> dict[str, Any]:
    """From each rank's `pieces`, and the `digests` of those of its values that are compared."""
    found: dict[tuple[str, str], dict[int, list[Any]]] = collections.defaultdict(dict)
    for replica, ranks in enumerate(replicas):
        for position, rank in enumerate(ranks):
            for kind, name, start, stop, split in reports[rank]["pieces"]:
                found[name, kind].setdefault(replica, []).append(
                    (split or [], start, stop, position)
                )
    pieces: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for (name, kind), of_replicas in found.items():
        runs = [(replica, _runs(each)) for replica, each in of_replicas.items()]
        are_alike = len(runs) == len(replicas) and all(each == runs[0][1] for _, each in runs)
        pieces[name][kind] = [(None, runs[0][1])] if are_alike else runs
    return {
        "pieces": pieces,
        "differ_in_replica": [_differing(reports, ranks) for ranks in replicas],
        "differ_in_readers": _differing(reports, readers),
    }


class Directory:
    def __init__(self, content: Mapping[str, Any], replicas: Sequence[Sequence[int]]) -> None:
        self._pieces, self._replicas = content["pieces"], replicas
        self._differ_in_replica = [set(keys) for keys in content["differ_in_replica"]]
        self._differ_in_readers = set(content["differ_in_readers"])

    def kinds(self, name: str) -> list[str]:
        """What there are pieces of, for a parameter."""
        return sorted(self._pieces.get(name, ()))

    def agree(self, key: str, replica: int | None = None) -> bool:
        """Whether a replica's ranks, or by default all data ranks, saved the same value."""
        return key not in (
            self._differ_in_readers if replica is None else self._differ_in_replica[replica]
        )

    def pieces(
        self, kind: str, name: str, replica: int | None, part: range
    ) -> Iterator[SavedPiece]:
        """One replica's or everyone's: those that overlap `part`, and the first of each run."""
        wanted = range(len(self._replicas)) if replica is None else range(replica, replica + 1)
        for owner, runs in self._pieces.get(name, {}).get(kind, ()):
            for number in wanted if owner is None else [owner] * (owner in wanted):
                for split, position, spacing, start, length, count in runs:
                    first = max((part.start - start) // (length or 1), 1)
                    last = min(-((start - part.stop) // (length or 1)), count)
                    for i in (0, *range(first, last)):
                        rank = self._replicas[number][position + i * spacing]
                        begin = start + i * length
                        yield SavedPiece(
                            rank, begin, begin + length, Split(*split) if split else None
                        )


def _runs(pieces: list[tuple[Sequence[int], int, int, int]]) -> list[_Run]:
    runs: list[_Run] = []
    for split, start, stop, position in sorted(pieces):
        if runs and (run := runs[-1]).split == (split or None) and run.length == stop - start:
            spacing = run.spacing if run.pieces > 1 else position - run.position
            follows = start == run.start + run.pieces * run.length
            if follows and position == run.position + run.pieces * spacing:
                runs[-1] = run._replace(spacing=spacing, pieces=run.pieces + 1)
                continue
        runs.append(_Run(split or None, position, 0, start, stop - start, 1))
    return runs


def _differing(reports: Sequence[Mapping[str, Any]], ranks: Sequence[int]) -> list[str]:
    """A parameter's state is compared among the ranks that have it, and the rest among all."""
    digests = collections.defaultdict(list)
    for rank in ranks:
        for key, digest in reports[rank]["digests"].items():
            digests[key].append(digest)
    return [
        key
        for key, each in digests.items()
        if len(set(each)) > 1 or (len(each) < len(ranks) and not key.startswith("state/"))
    ]
