"""Memory that one rank writes and the other ranks of its Linux host read."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from metaopt.comm.scratch import Scratch

LEAST_BYTES = 1 << 18
"""A smaller message gains nothing from shared memory."""

_PAGE = 4096


def create_file(stack: contextlib.ExitStack) -> tuple[str, str]:
    """One with no name in any folder: it has no quota, and goes when its last user does."""
    name = f"metaopt-{os.urandom(8).hex()}"
    descriptor = os.memfd_create(name)
    stack.callback(os.close, descriptor)
    # Only the pages that are written take memory.
    os.ftruncate(descriptor, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return f"/proc/{os.getpid()}/fd/{descriptor}", name


class SharedBuffer:
    """One rank's file. Its first page holds a few numbers, and the rest its messages."""

    def __init__(self, path: str, name: str) -> None:
        if name not in os.readlink(path):  # In another container, that number is another process.
            raise OSError(path)
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        memory.madvise(mmap.MADV_DONTDUMP)  # Or a core dump would be as large as the file.
        self.bytes = np.frombuffer(memory, dtype=np.uint8)
        self.first_unread = self.bytes[:8].view(np.int64)
        """The first round in which its owner has yet to read the others' messages."""
        self.announced = self.bytes[8:16].view(np.int64)
        """The number of rounds in which its owner has sent the start of its message."""

    def read(self, start: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        """`size` elements, from byte `start` on."""
        return _tensor(self.bytes[start : start + size * dtype.itemsize], dtype)


@dataclass
class _Allocation:
    span: range
    memory: weakref.ref[Any]
    """It lives as long as any tensor that views it."""
    last_round: int = -1


class SharedScratch(Scratch):
    """Allocates tensors in this rank's shared buffer, so that sending one copies nothing.

    An allocation is freed once no tensor views it and all readers are done with it.
    """

    def __init__(self, own: SharedBuffer, readers: Sequence[SharedBuffer]) -> None:
        super().__init__()
        self._own, self._readers = own, readers
        self._allocations: list[_Allocation] = []

    def take(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if size * dtype.itemsize < LEAST_BYTES:
            return torch.empty(size, dtype=dtype, device=device)
        return self.take_shared(size, dtype)

    keep = take

    def take_shared(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """From the first gap that will do, so that few pages are ever used."""
        unread = min(int(reader.first_unread[0]) for reader in self._readers)
        self._allocations = [
            each
            for each in self._allocations
            if each.memory() is not None or each.last_round >= unread
        ]
        start, length, index = _PAGE, max(size * dtype.itemsize, 1), 0
        while (
            index < len(self._allocations) and start + length > self._allocations[index].span.start
        ):
            start, index = -(-self._allocations[index].span.stop // _PAGE) * _PAGE, index + 1
        if start + length > len(self._own.bytes):
            raise MemoryError("The messages of this rank need more memory than the host has.")
        memory = self._own.bytes[start : start + size * dtype.itemsize]
        self._allocations.insert(
            index, _Allocation(range(start, start + length), weakref.ref(memory))
        )
        return _tensor(memory, dtype)

    def give_back(self, buffer: torch.Tensor) -> None:
        pass

    def expose(self, message: torch.Tensor, round_: int) -> int | None:
        """Keep `message` until all have read that round. Returns its start, if it lies here."""
        start = message.data_ptr() - self._own.bytes.ctypes.data
        for each in self._allocations:
            if start in each.span:
                each.last_round = round_
                return start
        return None


def _tensor(memory: np.ndarray[Any, Any], dtype: torch.dtype) -> torch.Tensor:
    if not len(memory):
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.from_numpy(memory).view(dtype)
