"""Has `torch.compile` split a model's graph into parts, as it does under DDP.

A compiled graph hands over all its gradients at once, as its backward ends. So with one graph for
the whole model, no bucket could leave during backward.
"""

from __future__ import annotations

import weakref

import torch
from torch import nn

from metaopt import torch_private

PARTS = 8
"""Only the last part's gradients are not hidden behind compute, and each cut costs some fusion."""

_LEAST_BYTES = 2**20
"""Dynamo takes no less."""


class _Requests:
    """Dynamo takes it for the DDP module whose forward is running, whenever it counts as true.

    A hook on the model could say when that is, but would go into its copies, pickles and scripts.
    """

    def __init__(self) -> None:
        self.sizes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self.sizes) and torch.is_grad_enabled()

    @property
    def bucket_bytes_cap(self) -> int:
        return max([_LEAST_BYTES, *self.sizes.values()])


_requests = _Requests()


def split_compiled_graphs(model: nn.Module, owner: object) -> None:
    """For as long as `owner` lives, in the graphs that are compiled for training."""
    _requests.sizes[owner] = sum(p.nbytes for p in model.parameters() if p.requires_grad) // PARTS
    torch_private.set_active_ddp_module(_requests)
