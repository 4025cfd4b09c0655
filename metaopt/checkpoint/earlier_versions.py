"""Reads versions 1 and 2, which have no summary, and keep each tensor as `torch.save` wrote it."""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from metaopt.checkpoint.directory import OTHER_STATE, compile_directory
from metaopt.checkpoint.files import Damaged, read_json, reading
from metaopt.checkpoint.location import Location


def read_earlier(
    data: Location, manifest: dict[str, Any]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The summary and all indices, as version 3 has them."""
    indices = [
        read_json(data / f"rank-{rank}" / "index.json", checksum)
        for rank, checksum in enumerate(manifest["indices"])
    ]
    if manifest["version"] == 1:
        _upgrade_from_version_1(manifest, indices)
    reports = []
    for index in indices:
        for key, value in index["values"].items():
            if key.startswith("state/"):
                name = key.removeprefix("state/")
                extent = index["shards"].get(name, [0, 0, None])
                index["pieces"].append([OTHER_STATE, name, value, *extent])
        extents = [[kind, name, *extent] for kind, name, _, *extent in index["pieces"]]
        reports.append({"pieces": extents, "digests": index["digests"]})
    directory = compile_directory(reports, manifest["replicas"], manifest["readers"])
    return manifest | {"directory": directory, "of_readers": {}}, indices


class RecordReader:
    """Has the methods of `TensorReader`. A record is a key of the index's table of records."""

    def __init__(self, folder: Location, records: Mapping[str, Sequence[int]]) -> None:
        self._path, self._records = folder / "__0_0.distcp", records
        self._dtypes: dict[str, torch.dtype] = {}
        self.size = sum(length for _, length, _ in records.values())

    def dtype(self, record: str) -> torch.dtype:
        return self._dtypes.get(record) or self.tensor(record).dtype

    def tensor(self, record: str) -> torch.Tensor:
        """The checksum comes first, and torch's restricted loader then builds tensors only."""
        offset, length, checksum = self._records[record]
        with reading(self._path):
            if zlib.crc32(data := self._path.read(offset, length)) != checksum:
                raise Damaged(f"{self._path} is damaged: it is cut short, or a checksum is wrong.")
            try:
                tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                tensor = None
            if type(tensor) is not torch.Tensor:
                raise Damaged(f"{self._path} holds something other than a tensor.")
        self._dtypes[record] = tensor.dtype
        return tensor

    def read_into(self, out: torch.Tensor, record: str, first: int) -> None:
        out.copy_(self.tensor(record)[first : first + len(out)])

    def verify(self) -> None:
        for record in self._records:
            self.dtype(record)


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
