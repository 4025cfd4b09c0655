"""All that differs between the versions of torch that metaopt supports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from metaopt import torch_private


def release(version: str) -> tuple[int, ...]:
    """A vendor's build, such as 2.12.0a0, counts as its release."""
    return tuple(int(part) for part in version.split(".")[:2])


_TORCH = release(torch.__version__)

if _TORCH >= (2, 13):
    all_gather_single = dist.all_gather_single
    reduce_scatter_single = dist.reduce_scatter_single
else:
    all_gather_single = dist.all_gather_into_tensor
    reduce_scatter_single = dist.reduce_scatter_tensor


def compile(
    function: Callable[..., Any], recompile_limit: int, **options: Any
) -> Callable[..., Any]:
    """`torch.compile`, which takes a `recompile_limit` from 2.12 on."""
    if _TORCH >= (2, 12):
        options["recompile_limit"] = recompile_limit
        return torch.compile(function, **options)
    return torch_private.with_recompile_limit(torch.compile(function, **options), recompile_limit)


def dtensor_base() -> type[torch.Tensor]:
    """The base class for a DTensor with a `__torch_dispatch__` of its own.

    torch 2.11 never calls that method of a subclass of DTensor, so there the base is a class that
    has DTensor's methods and does not inherit from it.
    """
    from torch.distributed.tensor import DTensor  # The import takes a second.

    return DTensor if _TORCH >= (2, 12) else torch_private.dtensor_lookalike()
