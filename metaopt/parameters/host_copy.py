"""Takes tensors to host memory and back, for an update under `offload`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from metaopt import torch_private
from metaopt.comm.group import places
from metaopt.comm.layout import flat_view, joined, pack
from metaopt.comm.readback import Readback

_RUN_BYTES = 2**27


class HostCopy:
    """Dense tensors travel in flat runs, through pinned memory. The constructor starts them off."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._runs = pack([t.nbytes for t in tensors], [t.dtype for t in tensors], _RUN_BYTES)
        self._copies = [Readback(joined([tensors[i] for i in run])) for run in self._runs]

    def wait(self) -> list[torch.Tensor]:
        """The copies, each laid out as its original is."""
        views = {}
        for run, copy in zip(self._runs, self._copies, strict=True):
            for index, part in zip(run, places(copy.wait(), self._flat(run)), strict=True):
                original = self._tensors[index]
                views[index] = part.as_strided(original.shape, original.stride())
        return [views[index] for index in range(len(self._tensors))]

    def copy_back(self) -> None:
        for run, copy in zip(self._runs, self._copies, strict=True):
            targets = self._flat(run)
            flat = copy.wait().to(targets[0].device, non_blocking=True)
            torch_private.copy_all(targets, places(flat, targets))

    def _flat(self, run: Sequence[int]) -> list[torch.Tensor]:
        return [flat_view(self._tensors[index]) for index in run]
