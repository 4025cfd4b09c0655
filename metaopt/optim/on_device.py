"""Arithmetic for which the host does not wait for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from metaopt import torch_private
from metaopt.comm.layout import pack

_OWN_LAUNCH = 2**21
"""From this many elements on, a kernel takes longer than its launch."""


def to_device(numbers: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.tensor(numbers, device=device)` would wait for all that the device has queued."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)


def scale_each(tensors: Sequence[torch.Tensor], factors: torch.Tensor) -> None:
    """Multiply dense tensors by a number each, which the host need not know.

    A foreach operation would launch a kernel for each of them. So small ones share a vector that
    repeats the factors element by element.
    """
    sizes = [tensor.numel() for tensor in tensors]
    kinds = [(tensor.dtype, tensor.numel() < _OWN_LAUNCH) for tensor in tensors]
    for run in pack(sizes, kinds, 8 * _OWN_LAUNCH):
        own, lengths = [tensors[index] for index in run], [sizes[index] for index in run]
        rows, repeats = to_device([run, lengths], torch.int32, factors.device)
        chosen = factors.index_select(0, rows).to(own[0].dtype)
        if lengths[0] >= _OWN_LAUNCH:
            torch_private.multiply_all(own, chosen.unbind())
        else:
            parts = chosen.repeat_interleave(repeats, output_size=sum(lengths)).split(lengths)
            alike = [p.as_strided(t.shape, t.stride()) for p, t in zip(parts, own, strict=True)]
            torch_private.multiply_all(own, alike)
