"""Leaves each rank of a pipeline only the parameters of its own stages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.errors import MetaoptError
from metaopt.model.blocks import is_ordinary
from metaopt.model.placeholder import Placeholder
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.placement import (
    HOME,
    Home,
    attributes_of,
    from_local,
    is_dtensor,
    is_remote,
    split_axis_of,
)
from metaopt.parameters.table import ParameterTable, all_tensors


class RemoteParameter(Placeholder):
    """Takes the place of a parameter that another rank of the pipeline axis holds."""

    _split: Any = None

    def from_local(self, local: torch.Tensor) -> torch.Tensor:
        """Its holder's local tensor, as the kind of tensor that the parameter is there."""
        return local if self._split is None else from_local(local, *self._split)

    @property
    def local_shape(self) -> torch.Size:
        """That of its holder's local tensor."""
        return self._local_shape

    _local_shape: torch.Size


def give_homes(table: ParameterTable, ranks: Mapping[torch.Tensor, int], pipeline: Group) -> None:
    """What only an optimizer holds goes to the last rank, where the loss is computed.

    Quantised weights stay on every rank.
    """
    own = set(table.model.buffers())
    for tensor in all_tensors(table.model, table.optimizers).values():
        if tensor not in own and (is_ordinary(tensor) or tensor.is_complex()):
            setattr(tensor, HOME, Home(pipeline, ranks.get(tensor, pipeline.size - 1)))


def drop_remote(table: ParameterTable, masters: MasterWeights, device: torch.device) -> None:
    """Put a `RemoteParameter` wherever the model or an optimizer has one that is remote."""
    named = all_tensors(table.model, table.optimizers)
    replacements = {
        tensor: _stand_in(name, tensor, masters, device)
        for name, tensor in named.items()
        if is_remote(tensor)
    }
    for module in table.model.modules() if replacements else ():
        parameters = torch_private.tensor_tables(module)[0]
        parameters.update({k: replacements[p] for k, p in parameters.items() if p in replacements})
    table.rebind(replacements)
    for tensor in replacements:  # The user may still hold it.
        local = torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor
        local.data = local.new_empty(0)


def _stand_in(name: str, old: Any, masters: MasterWeights, device: torch.device) -> torch.Tensor:
    like = torch.empty_strided(old.shape, old.stride(), dtype=masters.dtype_of(old), device="meta")
    new = RemoteParameter(like, device, name)
    vars(new).update(attributes_of(old), **{HOME: getattr(old, HOME)})
    new._local_shape = old.shape
    if is_dtensor(old):
        new._split = old.device_mesh, old.placements, split_axis_of(old)
        new._local_shape = torch_private.local_tensor(old).shape
    if isinstance(old, nn.Parameter):
        torch_private.mark_as_parameter(new)

    def refuse(_: torch.Tensor) -> None:
        raise MetaoptError(
            f"The loss depends on {name} in a way that can't reach the stage that holds it, such "
            "as a custom autograd function outside the blocks. Choose other split_points."
        )

    new.requires_grad_().register_hook(refuse)
    masters.forget(old)
    return new.requires_grad_(old.requires_grad)
