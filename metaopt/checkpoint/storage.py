"""One rank's tensors, in a file of `torch.distributed.checkpoint`.

Each rank runs it alone, so that its collectives can neither hang nor hide whose fault an error is.
Its pickled `.metadata` is never written or read: an index in JSON, with checksums, takes its place.
"""

from __future__ import annotations

import io
import mmap
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from metaopt.checkpoint.files import Damaged, reading, sync

DATA_FILE = "__0_0.distcp"


def write_tensors(folder: Path, tensors: Mapping[str, torch.Tensor]) -> dict[str, list[int]]:
    """Returns the offset, length and checksum of each tensor's record."""
    import torch.distributed.checkpoint as dcp  # Importing it takes a second.

    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(dict(tensors), is_coordinator=True)
    writer = dcp.FileSystemWriter(folder, sync_files=False)  # It would sync before it flushes.
    writer.set_up_storage_writer(True)
    (plan,) = writer.prepare_global_plan([writer.prepare_local_plan(planner.create_local_plan())])
    results = writer.write_data(plan, planner).wait()
    sync(folder / DATA_FILE)

    places = {r.index.fqn: (r.storage_data.offset, r.storage_data.length) for r in results}
    with _mapped(folder / DATA_FILE) as data:
        return {
            key: [offset, length, zlib.crc32(data[offset : offset + length])]
            for key, (offset, length) in places.items()
        }


def read_tensor(path: Path, record: Sequence[int]) -> torch.Tensor:
    """The checksum comes first, and torch's restricted loader then builds tensors only."""
    offset, length, checksum = record
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        data = file.read(min(length, path.stat().st_size))
        if zlib.crc32(data) != checksum:
            raise Damaged(f"{path} is damaged: it is cut short, or a checksum is wrong.")
        try:
            tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            tensor = None
        if type(tensor) is not torch.Tensor:
            raise Damaged(f"{path} holds something other than a tensor.")
        return tensor


@contextmanager
def _mapped(path: Path) -> Iterator[Any]:
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
        memoryview(mapping) as data,
    ):
        yield data
