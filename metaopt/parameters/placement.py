"""Parameters of which a rank stores only a part, as they are at stage 3.

`fully_shard` makes them DTensors and DeepSpeed marks them. Either way, a rank's part is one
stretch of the flattened tensor. For any other parameter, that stretch is all of it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from metaopt.comm.faults import communicating


def is_scattered(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "device_mesh") or hasattr(parameter, "ds_tensor")


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def row_part(shape: torch.Size, rank: int, ranks: int) -> range:
    """The elements in the rows that `fully_shard` gives to `rank`."""
    step = -(-shape[0] // ranks) * shape[1:].numel()
    return range(shape.numel())[rank * step : (rank + 1) * step]


def stored_part(parameter: Any) -> range:
    if hasattr(parameter, "device_mesh"):
        mesh = parameter.device_mesh
        return row_part(parameter.shape, mesh.get_local_rank(), mesh.size())
    if hasattr(parameter, "ds_tensor"):
        step, rank = parameter.ds_tensor.ds_numel, dist.get_rank()
        return range(parameter.ds_numel)[rank * step : (rank + 1) * step]
    return range(parameter.numel())


def stored_values(parameter: Any) -> torch.Tensor:
    """A flat view of the `stored_part` of a scattered parameter."""
    if hasattr(parameter, "device_mesh"):
        with torch.no_grad():
            values: torch.Tensor = parameter.to_local()
    else:
        values = parameter.ds_tensor[: len(stored_part(parameter))]  # The rest is padding.
    return values.detach().view(-1)


def gathered(parameter: Any) -> torch.Tensor:
    """Collective for a scattered parameter. A copy of the whole tensor."""
    with torch.no_grad(), communicating("gathering weights"):
        if hasattr(parameter, "device_mesh"):
            return parameter.detach().full_tensor()  # type: ignore[no-any-return]
        if not hasattr(parameter, "ds_tensor"):
            return parameter.detach().clone()  # type: ignore[no-any-return]
        parts = [torch.empty_like(parameter.ds_tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, parameter.ds_tensor.detach())
        return torch.cat(parts)[: parameter.ds_numel].view(parameter.ds_shape)


def store(parameter: Any, whole: torch.Tensor) -> None:
    """Copy this rank's part of `whole` into a scattered parameter."""
    part = stored_part(parameter)
    stored_values(parameter).copy_(whole.detach().reshape(-1)[part.start : part.stop])
    if hasattr(parameter, "ds_tensor") and parameter.shape == whole.shape:
        parameter.data.copy_(whole)  # DeepSpeed has it gathered right now.
