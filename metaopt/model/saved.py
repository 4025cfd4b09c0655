"""Hooks for saved tensors that do what autograd does without any."""

from __future__ import annotations

from typing import Any

import torch

from metaopt import torch_private


def keep_saved() -> tuple[Any, Any]:
    """A pair for `saved_tensors_hooks`. Under hooks, autograd leaves it to them to notice edits."""
    return _pack, _unpack


@torch_private.never_compiled
def _pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), torch_private.version(tensor)


@torch_private.never_compiled
def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = packed
    if torch_private.version(tensor) != version:
        raise modified(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
    return tensor


def modified(what: str) -> RuntimeError:
    return RuntimeError(f"Backward needs {what}, which has been modified by an inplace operation.")
