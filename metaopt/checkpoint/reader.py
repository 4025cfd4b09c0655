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


class _Piece(NamedTuple):
    rank: int
    start: int
    stop: int
    key: str


class Reader:
    def __init__(self, folder: Path) -> None:
        self.path = folder / files.MANIFEST
        self.manifest = manifest = files.read_manifest(folder)
        self._pieces: dict[tuple[str, str], list[_Piece]] = collections.defaultdict(list)
        self.kinds: dict[str, set[str]] = collections.defaultdict(set)
        """For each parameter, what there are pieces of."""
        with files.reading(self.path):
            self.replicas: list[list[int]] = manifest["replicas"]
            self._folders = [
                folder / manifest["data"] / f"rank-{r}" for r in range(len(manifest["indices"]))
            ]
            self.indices = [
                files.read_json(own / "index.json", checksum)
                for own, checksum in zip(self._folders, manifest["indices"], strict=True)
            ]
            for rank, index in enumerate(self.indices):
                for kind, name, start, stop, key in index["pieces"]:
                    self._pieces[kind, name].append(_Piece(rank, start, stop, key))
                    self.kinds[name].add(kind)
        self._was_read: set[tuple[int, str]] = set()

    def value(self, rank: int, key: str, table: str = "values") -> Any:
        """Something that is one rank's own."""
        with files.reading(self._folders[rank] / "index.json"):
            return decode(self.indices[rank][table][key], lambda key: self._tensor(rank, key))

    def part(
        self, kind: str, name: str, part: range, order: Sequence[int], ranks: Collection[int]
    ) -> torch.Tensor | None:
        """Flat elements of a tensor whose dimensions run in `order`, from what `ranks` wrote."""
        saved = self.manifest["parameters"][name]
        pieces = sorted(
            (p for p in self._pieces[kind, name] if p.rank in ranks), key=lambda p: p.start
        )
        if not pieces:
            return None
        if list(order) != saved["order"]:
            everything = range(torch.Size(saved["shape"]).numel())
            whole = unflatten(self._join(pieces, everything, name), saved["shape"], saved["order"])
            return whole.permute(*order).flatten()[part.start : part.stop].clone()
        return self._join(pieces, part, name)

    def weight(
        self, name: str, part: range, order: Sequence[int], replica: int | None
    ) -> tuple[torch.Tensor, bool]:
        """One replica's, or with `None` the mean of all. Also whether they differed."""
        replicas = self.replicas if replica is None else [self.replicas[replica]]
        copies = []
        for ranks in replicas:
            if (values := self.part("weight", name, part, order, ranks)) is None:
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
            state[key] = self.weight(name, range(shape.numel()), range(len(shape)), None)[0].view(
                shape
            )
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
            raise files.Damaged(f"{self.path} lists {name}, but a part of it was not written.")
        return torch.cat(chunks) if chunks else self._tensor(pieces[0].rank, pieces[0].key)[:0]

    def _tensor(self, rank: int, key: str) -> torch.Tensor:
        self._was_read.add((rank, key))
        return read_tensor(self._folders[rank] / DATA_FILE, self.indices[rank]["records"][key])


def unflatten(flat: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """The tensor whose memory is `flat`, with its dimensions running in `order`."""
    order = list(order)
    return flat.view([shape[d] for d in order]).permute([order.index(d) for d in range(len(order))])
