"""Reads any part of a checkpoint, however it was split. It needs no cluster."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from metaopt.checkpoint import files
from metaopt.checkpoint.codec import decode
from metaopt.checkpoint.storage import DATA_FILE, read_tensor
from metaopt.parameters.placement import Placement, Split


class _Piece(NamedTuple):
    rank: int
    key: str
    start: int
    stop: int
    split: Split | None


class Reader:
    def __init__(self, folder: Path) -> None:
        self.path = folder / files.MANIFEST
        self.manifest = manifest = files.read_manifest(folder)
        self._pieces: dict[tuple[str, str], list[_Piece]] = collections.defaultdict(list)
        self.kinds: dict[str, set[str]] = collections.defaultdict(set)
        """For each parameter, what there are pieces of."""
        with files.reading(self.path):
            self._folders = [
                folder / manifest["data"] / f"rank-{r}" for r in range(len(manifest["indices"]))
            ]
            self.indices = [
                files.read_json(own / "index.json", checksum)
                for own, checksum in zip(self._folders, manifest["indices"], strict=True)
            ]
            if manifest["version"] == 1:
                _upgrade_from_version_1(manifest, self.indices)
            self.replicas: list[list[int]] = manifest["replicas"]
            self.readers: list[int] = manifest["readers"]
            """One rank for each data rank."""
            for rank, index in enumerate(self.indices):
                for kind, name, key, start, stop, split in index["pieces"]:
                    piece = _Piece(rank, key, start, stop, split and Split(*split))
                    self._pieces[kind, name].append(piece)
                    self.kinds[name].add(kind)
        self._was_read: set[tuple[int, str]] = set()

    def has(self, rank: int, key: str) -> bool:
        return key in self.indices[rank]["values"]

    def value(self, rank: int, key: str) -> Any:
        """Something that is one rank's own."""
        with files.reading(self._folders[rank] / "index.json"):
            return decode(self.indices[rank]["values"][key], lambda key: self._tensor(rank, key))

    def agree(self, ranks: Collection[int], key: str) -> bool:
        """Whether these ranks saved the same value."""
        return len({self.indices[rank]["digests"].get(key) for rank in ranks}) == 1

    def part(
        self, kind: str, name: str, placement: Placement, part: range, ranks: Collection[int]
    ) -> torch.Tensor | None:
        """Flat elements of the local tensor that `placement` describes, from what `ranks` wrote."""
        saved = self.manifest["parameters"][name]
        by_split = collections.defaultdict(list)
        for piece in sorted(self._pieces[kind, name], key=lambda piece: piece.start):
            if piece.rank in ranks:
                by_split[piece.split].append(piece)
        if not by_split:
            return None
        if placement.split in by_split and list(placement.order) == saved["order"]:
            return self._join(by_split[placement.split], part, name)

        parts = []
        for split in sorted(by_split, key=lambda split: split or ()):
            shape = Placement(torch.Size(saved["shape"]), (), split).local_shape
            flat = self._join(by_split[split], range(shape.numel()), name)
            parts.append(unflatten(flat, shape, saved["order"]))
        whole = parts[0] if split is None else torch.cat(parts, split.dim)
        if list(whole.shape) != saved["shape"]:
            raise self._incomplete(name)
        return placement.cut(whole, part).clone()

    def weight(
        self, name: str, placement: Placement, part: range, replica: int | None
    ) -> tuple[torch.Tensor, bool]:
        """One replica's, or with `None` the mean of all. Also whether they differed."""
        replicas = self.replicas if replica is None else [self.replicas[replica]]
        copies = []
        for ranks in replicas:
            if (values := self.part("weight", name, placement, part, ranks)) is None:
                raise files.Damaged(f"{self.path} lists {name}, but no rank wrote it.")
            copies.append(values)
        if all(torch.equal(copies[0], other) for other in copies[1:]):
            return copies[0], False
        return torch.stack(copies).mean(0), True

    def state_dict(self) -> dict[str, Any]:
        """The plain model's, with the mean of the replicas' weights and rank 0's buffers."""
        state = {}
        for key, name in self.manifest["keys"].items():
            shape = torch.Size(self.manifest["parameters"][name]["shape"])
            whole = Placement(shape, tuple(range(len(shape))))
            state[key] = self.weight(name, whole, whole.stored, None)[0].view(shape)
        return state | dict(self.value(0, "buffers"))

    def verify(self, ranks: Sequence[int]) -> None:
        """Check what these ranks wrote and this reader has not read."""
        for rank in ranks:
            for key in self.indices[rank]["records"]:
                if (rank, key) not in self._was_read:
                    self._tensor(rank, key)

    def _join(self, pieces: Sequence[_Piece], part: range, name: str) -> torch.Tensor:
        chunks, reached = [], part.start
        for piece in pieces:
            if piece.start <= reached < min(piece.stop, part.stop):
                values = self._tensor(piece.rank, piece.key)
                if (piece.start, piece.stop) == (part.start, part.stop):
                    return values
                chunks.append(values[reached - piece.start : part.stop - piece.start])
                reached += len(chunks[-1])
        if reached != part.stop:
            raise self._incomplete(name)
        return torch.cat(chunks) if chunks else self._tensor(pieces[0].rank, pieces[0].key)[:0]

    def _incomplete(self, name: str) -> files.Damaged:
        return files.Damaged(f"{self.path} lists {name}, but a part of it was not written.")

    def _tensor(self, rank: int, key: str) -> torch.Tensor:
        self._was_read.add((rank, key))
        return read_tensor(self._folders[rank] / DATA_FILE, self.indices[rank]["records"][key])


def unflatten(flat: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """The tensor whose memory is `flat`, with its dimensions running in `order`."""
    order = list(order)
    return flat.view([shape[d] for d in order]).permute([order.index(d) for d in range(len(order))])


def _upgrade_from_version_1(manifest: dict[str, Any], indices: Sequence[dict[str, Any]]) -> None:
    """It has no tensor axis, and keeps members' state and step counts in tables of their own."""
    manifest["readers"] = list(range(len(indices)))
    for index in indices:
        values = index["values"]
        index["pieces"] = [
            [kind, name, key, a, b, None] for kind, name, a, b, key in index["pieces"]
        ]
        index["digests"] = {f"members/{name}": digest for name, digest in index["digests"].items()}
        index["shards"] = {}
        values |= {f"members/{name}": value for name, value in index.pop("members").items()}
        values |= {f"state/{name}": value for name, value in values.pop("state")["dict"]}
        values["windows"] = manifest["windows"]
