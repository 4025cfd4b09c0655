"""Replaces a model's parameters by sharded ones, a unit at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view, is_odd
from metaopt.model.blocks import Region, find_regions, is_ordinary
from metaopt.model.forward import own_methods
from metaopt.model.names import names_in
from metaopt.parameters.initial_values import InitialValues
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.placement import (
    HOME,
    SHARD_DIM,
    attributes_of,
    inner_tensors,
    local_tensor,
    placement_of,
    row_range,
)
from metaopt.parameters.table import ParameterTable, all_tensors
from metaopt.stage3.forward import GatheredForward, GuardedExport, Place, ServedMethod
from metaopt.stage3.gatherer import Gatherer
from metaopt.stage3.share import Share, allocate
from metaopt.stage3.tensor import LazyTensor, ShardedTensor, SplitLazyTensor, SplitShardedTensor

INNER_DIM = "metaopt_inner"
"""The name of the mesh dimension along which a parameter is split."""


class Sharers(NamedTuple):
    """The ranks over which a parameter is sharded."""

    group: Group
    submesh: Callable[[tuple[str, ...]], DeviceMesh]


def shard_model(
    table: ParameterTable,
    masters: MasterWeights,
    initial: InitialValues,
    gatherer: Gatherer,
    sharers_of: Callable[[torch.Tensor], Sharers],
    wrap: Sequence[str],
    owner_of: Callable[[torch.Tensor], int | None],
) -> None:
    """Collective. No rank holds more of a model on the meta device than its shares and one unit."""
    model, names = table.model, names_in(table.model)
    regions, units = find_regions(model, wrap, masters.dtype_of)
    # The expert axis may leave no other rank with which to share an expert.
    unshared = [[p for p in unit if sharers_of(p).group.size == 1] for unit in units]
    taken = {p for unit in units for p in unit} - {p for unit in unshared for p in unit}
    units = [[p for p in unit if p in taken] for unit in units]
    for tensors_of_unit in unshared:
        initial.fill_meta(tensors_of_unit)
    initial.fill_meta(t for t in all_tensors(model, table.optimizers).values() if t not in taken)
    masters.cast(parameter for parameter in model.parameters() if parameter not in taken)

    places: dict[torch.Tensor, list[tuple[dict[str, Any], str]]] = {p: [] for p in taken}
    for module in model.modules():
        parameters = torch_private.tensor_tables(module)[0]
        for key, parameter in parameters.items():
            places.get(parameter, []).append((parameters, key))
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # In evaluation, bitsandbytes would repack the weight into another shape.
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]

    for unit in units:
        tensors = {}
        for parameter in unit:
            for suffix, holder, key, tensor in _plain_tensors(parameter):
                tensors[tensor] = names[parameter] + suffix
                if holder is not None:
                    places[tensor] = [(vars(holder), key)]
        sharded = _shard_unit(tensors, masters, initial, gatherer, sharers_of, owner_of)
        for old, new in sharded.items():
            new._with_unit = not (old in taken and is_ordinary(old))
            _take_over(old, new)
            for holder, key in places[old]:
                holder[key] = new
        table.rebind(sharded)

    for region in regions:
        GatheredForward(region.module, gatherer, list(_places_in(region)))
    for module in model.modules():
        for name in own_methods(module) if module is model or hasattr(module, "generate") else ():
            ServedMethod(module, gatherer, name)
        if hasattr(type(module), "save_pretrained"):
            GuardedExport(module, gatherer, "save_pretrained")


def _plain_tensors(parameter: torch.Tensor) -> Iterator[tuple[str, Any, str, torch.Tensor]]:
    """The parameter or, of a quantised one, the tensors inside, each with its holder and key."""
    if not (inner := inner_tensors(parameter)):
        yield "", None, "", parameter
    for key, tensor in inner.items():
        if tensor.ndim and tensor.numel() and tensor.is_contiguous() and not inner_tensors(tensor):
            yield f".{key}", parameter, key, tensor


def _shard_unit(
    names: Mapping[torch.Tensor, str],
    masters: MasterWeights,
    initial: InitialValues,
    gatherer: Gatherer,
    sharers_of: Callable[[torch.Tensor], Sharers],
    owner_of: Callable[[torch.Tensor], int | None],
) -> dict[torch.Tensor, LazyTensor]:
    by_group: dict[Group, dict[torch.Tensor, Share]] = {}
    for tensor in names:
        placement, owner, group = placement_of(tensor), owner_of(tensor), sharers_of(tensor).group
        if placement.is_remote:
            continue
        if owner is None:
            part = row_range(placement.local_shape, group.rank, group.size)
        else:
            part = placement.stored if owner == group.rank else range(0)
        placement = dataclasses.replace(placement, shards=group.size, shard=part)
        share = Share(names[tensor], tensor, masters.dtype_of(tensor), placement, group, owner)
        by_group.setdefault(group, {})[tensor] = share
    shares: dict[torch.Tensor, Share] = {}
    for group, own in by_group.items():
        ordered = dict(sorted(own.items(), key=lambda pair: _order_of(pair[1])))
        allocate(list(ordered.values()), group.device)
        shares |= ordered
    if shares:
        gatherer.add(list(shares.values()))

    blank = {t: shares[t].placement if t in shares else placement_of(t) for t in names if t.is_meta}
    ready = {t: s.values.view(-1) for t, s in shares.items() if t.is_meta and s.dtype == t.dtype}
    values = initial.parts(blank, into=ready) if blank else {}
    sharded = {}
    for tensor, share in shares.items():
        stored = share.placement.stored
        own_values = (
            values.pop(tensor) if tensor.is_meta else flat_view(local_tensor(tensor), stored)
        )
        share.values.view(-1).copy_(own_values)
        masters.note_rows(tensor, own_values, stored.start)
        sharded[tensor] = _stand_in(share, sharers_of(tensor).submesh)
        sharded[tensor].metaopt_share, sharded[tensor]._gatherer = share, gatherer
        setattr(sharded[tensor], HOME, share.placement.home)
    return sharded


def _order_of(share: Share) -> tuple[int, bool]:
    """In this order, the most slots are aligned. It is the same on all ranks."""
    size = share.slot_bytes // share.dtype.itemsize
    return -share.dtype.itemsize, share.owner is None and is_odd(size)


def _stand_in(share: Share, submesh: Callable[[tuple[str, ...]], DeviceMesh]) -> LazyTensor:
    like = torch.empty(share.placement.shape, dtype=share.dtype, device="meta")
    if share.owner is not None:
        return (SplitLazyTensor if share.split_axis else LazyTensor)(like, share.group.device)
    dims, placements = (SHARD_DIM,), [Shard(0)]
    if share.tensor_axis:
        dims, placements = (SHARD_DIM, INNER_DIM), [Shard(0), *share.tensor_axis[1]]  # type: ignore[assignment]
        if (split := share.placement.split) and split.dim == 0:
            placements[0] = torch_private.strided_shard(split.parts)
    plain = DTensor.from_local(
        share.local, submesh(dims), placements, shape=like.shape, stride=like.stride()
    )
    kind = SplitShardedTensor if share.split_axis else ShardedTensor
    return torch_private.dtensor_maker(kind, plain)(share.local)  # type: ignore[no-any-return]


def _take_over(old: torch.Tensor, new: LazyTensor) -> None:
    """Give `new` what the user had put on `old`, and free that."""
    attributes = new.metaopt_share.attributes = attributes_of(old)
    vars(new).update(attributes)
    if not isinstance(old, nn.Parameter):
        return
    torch_private.mark_as_parameter(new)
    if old.is_floating_point():
        new.requires_grad_()  # A frozen one may have hooks from earlier.
        for hook in torch_private.gradient_hooks(old).values():
            new.register_hook(hook)  # type: ignore[no-untyped-call]
        for hook in torch_private.accumulation_hooks(old).values():
            new.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
        new.requires_grad_(old.requires_grad)
    local = torch_private.local_tensor(old) if isinstance(old, DTensor) else old
    local.data = local.new_empty(0)
    if type(old) is nn.Parameter:
        old.grad, old.__class__ = None, _Replaced
        vars(old)["successor"] = new


class _Replaced(nn.Parameter):
    """What a parameter from before `compose` becomes: any use of it goes to its successor."""

    successor: LazyTensor

    @property
    def data(self) -> torch.Tensor:
        return self.successor.data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.successor.data = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_private.map_leaves(
            lambda leaf: leaf.successor if isinstance(leaf, cls) else leaf, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def _places_in(region: Region) -> Iterator[Place]:
    """Integer weights stay lazy, since their kernels keep them for backward without autograd."""
    for module in region.holders:
        table = torch_private.tensor_tables(module)[0]
        for key, parameter in table.items():
            if isinstance(parameter, LazyTensor) and not parameter._with_unit:
                yield Place(table, key, parameter)
