"""One rank's tensors: their bytes end to end, with a checksum for each block.

So a reader can fetch and check any range, and small tensors cost neither a header nor a request
each. A *record* is a tensor's offset, dtype and shape.
"""

from __future__ import annotations

import collections
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from metaopt.checkpoint.files import Damaged, reading
from metaopt.checkpoint.location import Bytes, Location
from metaopt.comm.layout import flat_view
from metaopt.progress import progress_bar

BLOCK_BYTES = 256 << 10
TRANSFER_BYTES = 8 << 20
"""The most that is read from a store, or copied from a device, at once."""
CACHED_BLOCKS = 8

BlockCache = collections.OrderedDict[tuple[Location, int], bytes]


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of its indices. It is a view wherever the tensor is contiguous."""
    return flat_view(tensor.resolve_conj().resolve_neg().contiguous()).view(torch.uint8)


def tensor_of(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class TensorWriter:
    """Collects tensors, and later writes them. With `copy`, they may change in between."""

    def __init__(self, copy: bool) -> None:
        self._copy, self._size = copy, 0
        self._tensors: list[torch.Tensor] = []

    def add(self, tensor: torch.Tensor) -> list[Any]:
        """Returns its record."""
        record = [self._size, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
        # The copy is in host memory, so a thread that writes it never uses a device.
        self._tensors.append(tensor.detach().to("cpu", copy=True) if self._copy else tensor)
        self._size += tensor.nbytes
        return record

    def write(self, folder: Location, shows_progress: bool = False) -> dict[str, Any]:
        """Returns what a `TensorReader` needs to know."""
        checksums: list[int] = []

        def checked(block: Bytes) -> Bytes:
            checksums.append(zlib.crc32(block))
            bar.update(len(block))
            return block

        blocks, per_file = map(checked, self._blocks()), folder.file_bytes // BLOCK_BYTES
        with progress_bar("Saving rank 0's part", self._size, "B", shows_progress) as bar:
            for number in range(math.ceil(self._size / folder.file_bytes)):
                _file(folder, number).write(itertools.islice(blocks, per_file))
        return {"size": self._size, "block": BLOCK_BYTES, "per_file": per_file, "crc32": checksums}

    def _blocks(self) -> Iterator[Bytes]:
        begun = bytearray()
        for tensor in self._tensors:
            for chunk in bytes_of(tensor).split(TRANSFER_BYTES):
                rest = chunk.cpu().numpy().data
                while rest:
                    part, rest = rest[: BLOCK_BYTES - len(begun)], rest[BLOCK_BYTES - len(begun) :]
                    if len(part) == BLOCK_BYTES:
                        yield part
                        continue
                    begun += part
                    if len(begun) == BLOCK_BYTES:
                        yield begun
                        begun = bytearray()
        if begun:
            yield begun


class TensorReader:
    """`cache` holds the latest blocks of which only a part was needed, for all ranks' readers."""

    def __init__(
        self,
        folder: Location,
        layout: Mapping[str, Any],
        cache: BlockCache,
        on_read: Callable[[int], object] | None = None,
    ) -> None:
        self.size: int = layout["size"]
        self._folder, self._cache, self._checksums = folder, cache, layout["crc32"]
        self._block, self._per_file = layout["block"], layout["per_file"]
        self._unread, self._on_read = set(range(len(self._checksums))), on_read

    def dtype(self, record: Sequence[Any]) -> torch.dtype:
        if not isinstance(dtype := vars(torch).get(record[1]), torch.dtype):
            raise ValueError(f"{record[1]!r} is no dtype.")
        return dtype

    def tensor(self, record: Sequence[Any]) -> torch.Tensor:
        dtype, shape = self.dtype(record), record[2]
        self._require_inside(record[0], math.prod(shape) * dtype.itemsize)
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self.read_into(tensor, record, 0)
        return tensor

    def read_into(self, out: torch.Tensor, record: Sequence[Any], first: int) -> None:
        """Fill a contiguous tensor of the record's dtype, from the record's element `first` on."""
        at, room = record[0] + first * out.itemsize, bytes_of(out).numpy().data
        self._require_inside(at, len(room))
        while room:
            number, skipped = divmod(at, self._block)
            if (cached := self._cache.get((self._folder, number))) is not None:
                data = memoryview(cached)
            else:
                data = self._fetch(range(number, math.ceil((at + len(room)) / self._block)))
                if skipped:
                    self._remember(number, data[: self._block])
                if skipped + len(room) < len(data):
                    last = (len(data) - 1) // self._block
                    self._remember(number + last, data[last * self._block :])
            part = data[skipped : skipped + len(room)]
            room[: len(part)] = part
            at, room = at + len(part), room[len(part) :]

    def verify(self) -> None:
        """Check the blocks that have not been read."""
        for number in sorted(self._unread):
            if number in self._unread:
                limit = number + TRANSFER_BYTES // self._block
                read = (n for n in range(number, limit) if n not in self._unread)
                self._fetch(range(number, next(read, limit)))

    def _fetch(self, blocks: range) -> memoryview:
        """As many of these blocks as one request brings."""
        number, first = divmod(blocks.start, self._per_file)
        blocks = blocks[: min(self._per_file - first, TRANSFER_BYTES // self._block)]
        length = min(blocks.stop * self._block, self.size) - blocks.start * self._block
        with reading(path := _file(self._folder, number)):
            data = memoryview(path.read(first * self._block, length))
        found = [zlib.crc32(data[at : at + self._block]) for at in range(0, length, self._block)]
        if len(data) != length or found != self._checksums[blocks.start : blocks.stop]:
            raise Damaged(f"{path} is damaged: it is cut short, or a checksum is wrong.")
        self._unread.difference_update(blocks)
        if self._on_read is not None:
            self._on_read(length)
        return data

    def _remember(self, number: int, block: memoryview) -> None:
        self._cache[self._folder, number] = bytes(block)
        if len(self._cache) > CACHED_BLOCKS:
            self._cache.popitem(last=False)

    def _require_inside(self, start: int, length: int) -> None:
        if not 0 <= start <= start + length <= self.size:
            raise ValueError("A tensor lies outside the files.")


def _file(folder: Location, number: int) -> Location:
    return folder / f"tensors-{number}.bin"
