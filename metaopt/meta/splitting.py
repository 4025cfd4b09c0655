"""Turns a whole parameter into a DTensor of which each rank has one slice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from metaopt import torch_private


def split_parameter(parameter: torch.Tensor, mesh: DeviceMesh, dim: int) -> nn.Parameter:
    local = parameter.detach().chunk(mesh.size(), dim)[mesh.get_local_rank()]
    local = local.clone(memory_format=torch.contiguous_format)
    split = nn.Parameter(DTensor.from_local(local, mesh, [Shard(dim)]), parameter.requires_grad)
    vars(split).update(vars(parameter))
    for hook in torch_private.gradient_hooks(parameter).values() if split.requires_grad else ():
        split.register_hook(functools.partial(_on_whole_gradient, hook))
    return split


@torch_private.never_compiled
def _on_whole_gradient(hook: Callable[[torch.Tensor], Any], gradient: DTensor) -> DTensor:
    """Collective. The user wrote the hook for the whole parameter."""
    whole = gradient.full_tensor()
    whole = whole if (result := hook(whole)) is None else result
    return distribute_tensor(whole, gradient.device_mesh, gradient.placements, src_data_rank=None)
