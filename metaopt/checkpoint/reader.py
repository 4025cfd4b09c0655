"""Reads any part of a checkpoint, however it was split. It needs no cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from metaopt.checkpoint import files
from metaopt.checkpoint.directory import OTHER_STATE, Directory, SavedPiece
from metaopt.checkpoint.earlier_versions import RecordReader, read_earlier
from metaopt.checkpoint.location import Location
from metaopt.checkpoint.storage import BlockCache, TensorReader, bytes_of
from metaopt.comm.codec import decode
from metaopt.comm.tensors import mean_of_rows
from metaopt.parameters.placement import Placement


class _Index(NamedTuple):
    tensors: TensorReader | RecordReader
    records: dict[tuple[str, str, int], Any]
    """Of each piece, by its kind, its parameter and its start."""
    own: Any
    """The record of the rank's own values."""


class Reader:
    """It reads a rank's index when it first needs something that this rank wrote.

    Args:
        on_read: Gets the number of bytes after each read of tensors.
    """

    def __init__(
        self,
        folder: Location,
        manifest: dict[str, Any],
        on_read: Callable[[int], object] | None = None,
    ) -> None:
        self.folder, self.path = folder, folder / files.MANIFEST
        self.version: int = manifest["version"]
        self._data: Location = folder / manifest["data"]
        self._cache, self._on_read = BlockCache(), on_read
        self._indices: dict[int, _Index] = {}
        self._own: dict[int, dict[str, Any]] = {}
        with files.reading(self.path):
            if self.version >= 3:
                self.summary = files.read_json(self._data / files.SUMMARY, manifest["summary"])
            else:
                self.summary, indices = read_earlier(self._data, manifest)
                for rank, index in enumerate(indices):
                    tensors = RecordReader(self._data / f"rank-{rank}", index["records"])
                    self._indices[rank] = _Index(tensors, _records(index), None)
                    self._own[rank] = index
            self.world_size = len(self.summary["indices"])
            self.replicas: list[list[int]] = self.summary["replicas"]
            self.readers: list[int] = self.summary["readers"]
            """One rank for each data rank."""
            self.directory = Directory(self.summary["directory"], self.replicas)

    def own(self, rank: int) -> dict[str, Any]:
        """A rank's `place`, and its `values` as they were encoded."""
        if rank not in self._own:
            with files.reading(self._index_path(rank)):
                index = self._index(rank)
                self._own[rank] = files.unpack(index.tensors.tensor(index.own).numpy().tobytes())
        return self._own[rank]

    def has(self, rank: int, key: str) -> bool:
        return key in self.own(rank)["values"]

    def value(self, rank: int, key: str) -> Any:
        """Something that is one rank's own."""
        with files.reading(self._index_path(rank)):
            copies = self.summary["of_readers"].get(key)
            return self._decode(
                rank, copies[str(rank)] if copies else self.own(rank)["values"][key]
            )

    def other_state(self, name: str, piece: SavedPiece) -> dict[Any, Any]:
        with files.reading(self._index_path(piece.rank)):
            encoded = self._index(piece.rank).records[OTHER_STATE, name, piece.start]
            return dict(self._decode(piece.rank, encoded))

    def part(
        self, kind: str, name: str, placement: Placement, part: range, replica: int | None
    ) -> torch.Tensor | None:
        """Flat elements of the local tensor that `placement` describes.

        They come from what the ranks of one replica wrote, or with `None` from what all wrote.
        """
        saved = self.summary["parameters"][name]
        if not (splits := {p.split for p in self.directory.pieces(kind, name, replica, range(0))}):
            return None

        def join(split: Any, part: range) -> torch.Tensor:
            pieces = self.directory.pieces(kind, name, replica, part)
            return self._join(kind, name, [piece for piece in pieces if piece.split == split], part)

        if placement.split in splits and list(placement.order) == saved["order"]:
            return join(placement.split, part)

        parts = []
        for split in sorted(splits, key=lambda split: split or ()):
            shape = Placement(torch.Size(saved["shape"]), (), split).local_shape
            parts.append(unflatten(join(split, range(shape.numel())), shape, saved["order"]))
        whole = parts[0] if split is None else torch.cat(parts, split.dim)
        if list(whole.shape) != saved["shape"]:
            raise self._incomplete(name)
        return placement.cut(whole, part).clone()

    def weight(
        self, name: str, placement: Placement, part: range, replica: int | None
    ) -> tuple[torch.Tensor, bool]:
        """One replica's, or with `None` the mean of all. Also whether they differed."""
        copies = []
        for number in range(len(self.replicas)) if replica is None else [replica]:
            if (values := self.part("weight", name, placement, part, number)) is None:
                raise files.Damaged(f"{self.path} lists {name}, but no rank wrote it.")
            copies.append(values)
        # By their bits, since quantised values may be packed into floats that are NaN.
        if all(torch.equal(bytes_of(copies[0]), bytes_of(other)) for other in copies[1:]):
            return copies[0], False
        return torch.stack(copies).mean(0), True

    def state_dict(self) -> dict[str, Any]:
        """What is saved of the plain model's, with the mean of what the ranks differ in."""
        state = {}
        for key, name in self.summary["keys"].items():
            if "checksum" not in (saved := self.summary["parameters"][name]):
                shape = torch.Size(saved["shape"])
                whole = Placement(shape, tuple(range(len(shape))))
                state[key] = self.weight(name, whole, whole.stored, None)[0].view(shape)
        views = [self.value(rank, "buffers") for rank in self.readers]
        return state | {key: _mean([view.get(key) for view in views]) for key in views[0]}

    def verify(self, ranks: Iterable[int]) -> int:
        """Check what these ranks wrote and this reader has not read. Returns the bytes of all."""
        size = 0
        for rank in ranks:
            (tensors := self._index(rank).tensors).verify()
            size += tensors.size
        return size

    def _join(self, kind: str, name: str, pieces: list[SavedPiece], part: range) -> torch.Tensor:
        needed, reached = [], part.start
        for piece in sorted(pieces, key=lambda piece: piece.start):
            if piece.start <= reached < min(piece.stop, part.stop):
                needed.append((piece, range(reached, reached := min(piece.stop, part.stop))))
        if reached != part.stop:
            raise self._incomplete(name)
        out = None
        for piece, elements in needed or [(pieces[0], part)]:
            with files.reading(self._index_path(piece.rank)):
                index = self._index(piece.rank)
                record = index.records[kind, name, piece.start]
                if out is None:
                    out = torch.empty(len(part), dtype=index.tensors.dtype(record), device="cpu")
                if elements:
                    room = out[elements.start - part.start : elements.stop - part.start]
                    index.tensors.read_into(room, record, elements.start - piece.start)
        assert out is not None
        return out

    def _incomplete(self, name: str) -> files.Damaged:
        return files.Damaged(f"{self.path} lists {name}, but a part of it was not written.")

    def _decode(self, rank: int, encoded: Any) -> Any:
        return decode(encoded, lambda record: self._index(rank).tensors.tensor(record))

    def _index_path(self, rank: int) -> Location:
        return self._data / f"rank-{rank}" / (files.INDEX if self.version >= 3 else "index.json")

    def _index(self, rank: int) -> _Index:
        if rank not in self._indices:
            with files.reading(path := self._index_path(rank)):
                index = files.read_json(path, self.summary["indices"][rank])
                folder = self._data / f"rank-{rank}"
                tensors = TensorReader(folder, index["tensors"], self._cache, self._on_read)
                self._indices[rank] = _Index(tensors, _records(index), index["own"])
        return self._indices[rank]


def unflatten(flat: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """The tensor whose memory is `flat`, with its dimensions running in `order`."""
    order = list(order)
    return flat.view([shape[d] for d in order]).permute([order.index(d) for d in range(len(order))])


def _mean(values: list[Any]) -> Any:
    first = values[0]
    if not all(isinstance(each, torch.Tensor) and each.shape == first.shape for each in values):
        return first
    return mean_of_rows(torch.stack(values)).to(first.dtype)


def _records(index: dict[str, Any]) -> dict[tuple[str, str, int], Any]:
    return {(kind, name, start): record for kind, name, record, start, *_ in index["pieces"]}
