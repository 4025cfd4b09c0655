"""Which elements of a parameter this rank holds.

A pipeline gives a parameter a *home* on its axis, and on the other ranks it is *remote*. The tensor
or the expert axis may *split* it along one dimension, which leaves each rank a *local* tensor.
Stage 3 may *shard* that again, which leaves it one range of the local tensor's elements.
A split parameter is a DTensor. A sharded one knows its share, or has DeepSpeed's marks.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from metaopt import torch_private
from metaopt.cluster import init
from metaopt.comm.faults import communicating
from metaopt.comm.group import Group
from metaopt.comm.layout import balance, flat_view, memory_order
from metaopt.topology import DATA_AXES, Topology

Key = TypeVar("Key")

SHARD_DIM = "metaopt_shard"
"""The name of the mesh dimension over which stage 3 shards."""

HOME = "_metaopt_home"
"""The attribute in which a parameter keeps its `Home`."""


class Split(NamedTuple):
    """One of `parts` equal slices along a dimension."""

    dim: int
    part: int
    parts: int

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.chunk(self.parts, self.dim)[self.part]

    def joined(self, local: torch.Tensor, group: Group) -> torch.Tensor:
        """Collective. The whole tensor. `local` is overwritten, so that no more room is needed."""
        shape = [n * self.parts if dim == self.dim else n for dim, n in enumerate(local.shape)]
        self.of(whole := local.new_empty(shape)).copy_(local := local.contiguous())
        for part, place in enumerate(whole.chunk(self.parts, self.dim)):
            if part == self.part:
                local.copy_(place)
            group.broadcast(local.view(-1).view(torch.uint8), part)
            place.copy_(local)
        return whole


class Home(NamedTuple):
    """The rank of the pipeline axis that holds a parameter."""

    group: Group
    rank: int

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy of the parameter is in no pipeline.

    def share(self, whole: torch.Tensor) -> torch.Tensor:
        """Collective. The values that `whole` has at home."""
        whole = whole.contiguous()
        if whole.numel():
            self.group.broadcast(whole.view(-1).view(torch.uint8), self.rank)
        return whole


@dataclass(frozen=True)
class Placement:
    shape: torch.Size
    """Of the whole parameter."""
    order: tuple[int, ...]
    """The dimensions of the local tensor, from the one whose steps through memory are longest."""
    split: Split | None = None
    shards: int = 1
    """Over how many ranks stage 3 has sharded the local tensor."""
    shard: range | None = None
    """This rank's elements of the local tensor, if it is sharded or remote."""
    split_axis: str | None = None
    """`"tensor"` or `"expert"`, if it is split."""
    home: Home | None = None

    @property
    def is_remote(self) -> bool:
        return self.home is not None and self.home.rank != self.home.group.rank

    @property
    def data_axes(self) -> tuple[str, ...]:
        """Those over which its gradient is reduced, and over which it is sharded."""
        return ("expert_data",) if self.split_axis == "expert" else DATA_AXES

    @property
    def local_shape(self) -> torch.Size:
        dim, _, parts = self.split or (0, 0, 1)
        return torch.Size(n // parts if d == dim else n for d, n in enumerate(self.shape))

    @property
    def stored(self) -> range:
        """The elements of the local tensor that this rank has in memory."""
        return range(self.local_shape.numel()) if self.shard is None else self.shard

    def cut(self, whole: torch.Tensor, elements: range) -> torch.Tensor:
        """Of a tensor in the whole shape, the values at these elements of the local one."""
        local = whole if self.split is None else self.split.of(whole)
        return local.permute(self.order).reshape(-1)[elements.start : elements.stop]

    def copy_among(self, topology: Topology, shards: int) -> tuple[int, int]:
        """This rank's index among the ranks of its replica that have its elements, and their count.

        Args:
            shards: The number of ranks along `data_axes` that divide the local tensor.
        """
        data = topology.collectives(*self.data_axes)
        index, count = data.rank // shards, data.size // shards
        for axis, differs in (("pipeline", self.home), ("tensor", self.split_axis == "tensor")):
            if not differs:
                size = topology.size(axis)
                index, count = index * size + topology.rank(axis), count * size
        return index, count


def owned_by(
    topology: Topology, parts: Mapping[Key, tuple[Placement, range]], shards: int | None = None
) -> list[Key]:
    """Give each part one owner among the ranks that have it, evenly. Returns this rank's.

    Args:
        shards: The sharding degree. By default, each placement's own number of shards.
    """
    alike = collections.defaultdict(list)
    for key, (placement, _) in parts.items():
        count = shards or placement.shards
        if shards and placement.split_axis == "expert":
            count = topology.grid.expert_degree(shards)
        if not placement.is_remote:
            alike[placement.split_axis, placement.home is None, count].append(key)
    owned = []
    for (*_, count), keys in alike.items():
        copy, copies = parts[keys[0]][0].copy_among(topology, count)
        owners = balance([len(parts[key][1]) for key in keys], copies)
        owned += [key for key, owner in zip(keys, owners, strict=True) if owner == copy]
    return owned


def share_of(tensor: torch.Tensor) -> Any:
    """The `stage3.share.Share` of a parameter that our own stage 3 has sharded, or `None`."""
    return getattr(tensor, "metaopt_share", None)


def home_of(parameter: torch.Tensor) -> Home | None:
    return getattr(parameter, HOME, None)


def is_remote(parameter: torch.Tensor) -> bool:
    """Whether another rank of the pipeline axis holds it."""
    return (home := home_of(parameter)) is not None and home.rank != home.group.rank


def placement_of(parameter: Any) -> Placement:
    if (share := share_of(parameter)) is not None:
        return share.placement  # type: ignore[no-any-return]
    if is_remote(parameter):
        order, axis = tuple(memory_order(parameter)), _split_axis(parameter)
        return Placement(parameter.shape, order, None, 1, range(0), axis, home_of(parameter))
    if hasattr(parameter, "ds_tensor"):
        shape, step, rank = parameter.ds_shape, parameter.ds_tensor.ds_numel, dist.get_rank()
        shard = range(shape.numel())[rank * step : (rank + 1) * step]
        return Placement(shape, tuple(range(len(shape))), None, dist.get_world_size(), shard)
    if not is_dtensor(parameter):
        return Placement(parameter.shape, tuple(memory_order(parameter)), home=home_of(parameter))

    mesh, last = parameter.device_mesh, parameter.placements[-1]
    placement = Placement(parameter.shape, tuple(range(parameter.ndim)), home=home_of(parameter))
    if mesh.ndim > is_sharded(parameter) and last.is_shard():
        split = Split(last.dim, mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1))
        placement = replace(placement, split=split, split_axis=_split_axis(parameter))
    if is_sharded(parameter):
        shard = row_range(placement.local_shape, mesh.get_local_rank(0), mesh.size(0))
        placement = replace(placement, shards=mesh.size(0), shard=shard)
    return placement


def _split_axis(parameter: Any) -> str | None:
    if not is_dtensor(parameter):
        return None
    return "expert" if parameter.device_mesh.mesh_dim_names == ("expert",) else "tensor"


def split_axis_of(parameter: torch.Tensor) -> Any:
    """The `SplitAxis` of a parameter that a member has split, or `None`."""
    return getattr(parameter, "split_axis", None)


def from_local(local: torch.Tensor, mesh: Any, placements: Any, axis: Any) -> torch.Tensor:
    """A DTensor which, if there is a `SplitAxis`, behaves as the whole tensor."""
    from torch.distributed.tensor import DTensor  # It is slow to import.

    from metaopt.model.split.parameter import SplitParameter

    dtensor = DTensor.from_local(local, mesh, placements)
    return dtensor if axis is None else SplitParameter.of(dtensor, axis)


def is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # Importing the class takes a second.


def is_sharded(tensor: Any) -> bool:
    """Whether stage 3 has sharded it."""
    if is_dtensor(tensor):
        return SHARD_DIM in (tensor.device_mesh.mesh_dim_names or ())
    return share_of(tensor) is not None or hasattr(tensor, "ds_tensor")


def is_partial(tensor: torch.Tensor) -> bool:
    """Whether a rank may hold less than all of it."""
    inner = inner_tensors(tensor).values()
    is_spread = is_dtensor(tensor) or is_sharded(tensor) or home_of(tensor) is not None
    return is_spread or any(map(is_partial, inner))


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """Those of which a subclass is made, such as a quantised weight's integers and scales."""
    if is_dtensor(tensor) or not hasattr(tensor, "__tensor_flatten__"):
        return {}
    return {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}


def attributes_of(parameter: torch.Tensor) -> dict[str, Any]:
    """What the user or a library has set on a parameter."""
    if (share := share_of(parameter)) is not None:
        return share.attributes  # type: ignore[no-any-return]
    own = {} if inner_tensors(parameter) else vars(parameter)
    return {
        key: value for key, value in own.items() if key not in ("_is_param", HOME, "split_axis")
    }


def row_range(shape: torch.Size, rank: int, ranks: int) -> range:
    """The elements in the rows that stage 3 gives to `rank`."""
    step = -(-shape[0] // ranks) * shape[1:].numel()
    return range(shape.numel())[rank * step : (rank + 1) * step]


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor behind a DTensor or a sharded parameter. Any other is returned as it is."""
    if (share := share_of(tensor)) is not None:
        return share.local.detach()  # type: ignore[no-any-return]
    if is_remote(tensor):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return torch_private.local_tensor(tensor).detach() if is_dtensor(tensor) else tensor


def stored_values(parameter: Any) -> torch.Tensor:
    """A flat view of what this rank has in memory."""
    if hasattr(parameter, "ds_tensor"):  # It ends in padding.
        return flat_view(parameter.ds_tensor)[: len(placement_of(parameter).stored)]
    return flat_view(local_tensor(parameter))


def unsharded(parameter: torch.Tensor) -> torch.Tensor:
    """Collective at stage 3. The parameter as its module's forward sees it, with its gradient.

    Outside forward, and when a checkpoint inside it runs again, `to_local` would give only a share.
    """
    return parameter if share_of(parameter) is None else parameter.clone()


def gathered(parameter: Any) -> torch.Tensor:
    """Collective for a parameter that `is_partial`. A copy of the whole tensor."""
    if (home := home_of(parameter)) is None:
        return _gathered_at_home(parameter)
    if home.rank == home.group.rank:
        return home.share(_gathered_at_home(parameter))
    return home.share(torch.empty(parameter.shape, dtype=parameter.dtype, device=home.group.device))


def _gathered_at_home(parameter: Any) -> torch.Tensor:
    with torch.no_grad(), communicating("gathering weights"):
        if hasattr(parameter, "ds_tensor"):
            groups, own = init().process_groups, parameter.ds_tensor
            everyone = groups.shared([groups.everyone.ranks], own.device)
            rows: torch.Tensor = own.new_empty(everyone.size, len(own))
            rows[everyone.rank] = own
            everyone.gather_rows(rows)
            return rows.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
        if inner := {key: gathered(tensor) for key, tensor in inner_tensors(parameter).items()}:
            _, context = parameter.__tensor_flatten__()
            shape, stride = parameter.shape, parameter.stride()
            return parameter.__tensor_unflatten__(inner, context, shape, stride)  # type: ignore[no-any-return]
        if (share := share_of(parameter)) is not None:
            parameter = share.gather()
            if not is_dtensor(parameter) and parameter.nbytes == parameter.untyped_storage().size():
                return parameter  # type: ignore[no-any-return]
        if (axis := split_axis_of(parameter)) and (split := placement_of(parameter).split):
            local = local_tensor(parameter)
            return split.joined(local.clone() if share is None else local, axis.group)
        whole = parameter.detach().full_tensor() if is_dtensor(parameter) else parameter.detach()
        return whole.clone()  # type: ignore[no-any-return]


def store(parameter: Any, whole: torch.Tensor) -> None:
    """Copy this rank's part of `whole` into a parameter."""
    if inner := inner_tensors(parameter):
        for key, tensor in inner.items():
            store(tensor, getattr(whole, key))
        return
    placement = placement_of(parameter)
    stored_values(parameter).copy_(placement.cut(whole.detach(), placement.stored))
    if hasattr(parameter, "ds_tensor") and parameter.shape == whole.shape:
        parameter.data.copy_(whole)  # DeepSpeed has it gathered right now.


def replace_local(tensor: Any, local: torch.Tensor) -> None:
    """Give a tensor values of another dtype or device. It stays the object that it was."""
    values = local
    if is_dtensor(tensor):
        values = type(tensor).from_local(local, tensor.device_mesh, tensor.placements)
    elif not tensor.is_meta:
        tensor.data = local
        return
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
    if split_axis_of(tensor):
        values.__class__ = type(tensor)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)
