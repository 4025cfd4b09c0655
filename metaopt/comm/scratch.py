"""Buffers for messages in transit."""

import torch


class Scratch:
    """A pool of flat buffers, which keeps up to `budget` bytes of those that are given back.

    On a CPU, fresh memory costs a page fault for every 4 KiB, which is more than filling it. On a
    GPU, torch's allocator already does this job.
    """

    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self._free: list[torch.UntypedStorage] = []

    def take(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A buffer with arbitrary contents."""
        for index, storage in enumerate(self._free):
            if storage.nbytes() >= size * dtype.itemsize and storage.device == device:
                del self._free[index]
                return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (size,), (1,))
        return torch.empty(size, dtype=dtype, device=device)

    def keep(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Like `take`, for a buffer that won't come back."""
        return torch.empty(size, dtype=dtype, device=device)

    def give_back(self, buffer: torch.Tensor) -> None:
        if buffer.is_cpu and buffer.untyped_storage().nbytes() <= self.budget:
            self._free.append(buffer.untyped_storage())
            self._free.sort(key=lambda storage: storage.nbytes())
            while sum(storage.nbytes() for storage in self._free) > self.budget:
                del self._free[0]
