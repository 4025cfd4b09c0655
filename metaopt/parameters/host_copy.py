"""Takes tensors to host memory and back, for an update under `offload`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.comm.group import places
from metaopt.comm.layout import flat_view, joined, pack
from metaopt.comm.readback import Readback
from metaopt.parameters.table import nested_optimizers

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


@contextlib.contextmanager
def settings_for_host(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Inside, no group is `capturable`, which torch allows only on a GPU, or has a rate there."""
    changes = []
    for optimizer in (each for outer in optimizers for each in nested_optimizers(outer)):
        for group in optimizer.param_groups:
            for key, value in _host_settings(group).items():
                changes.append((group, key, group[key], value))
                group[key] = value
    try:
        yield
    finally:
        for group, key, original, value in changes:
            if group[key] is value:  # Or the optimizer has set it.
                group[key] = original


def _host_settings(group: dict[str, Any]) -> dict[str, Any]:
    def as_number(value: Any) -> Any:
        # Unless it is capturable, an update with `foreach` refuses a tensor on any device.
        is_refused = isinstance(value, torch.Tensor) and (is_capturable or not value.is_cpu)
        return value.item() if is_refused else value

    is_capturable = group.get("capturable", False)
    own = {key: group[key] for key in ("lr", "betas", "weight_decay") if key in group}
    settings: dict[str, Any] = torch_private.map_leaves(as_number, own)
    return settings | ({"capturable": False} if is_capturable else {})
