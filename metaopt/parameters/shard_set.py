"""All the shards that one rank updates, and what relates them to whole tensors."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from metaopt.comm import autograd
from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.comm.tensors import sum_tensors
from metaopt.errors import MetaoptError
from metaopt.model.names import names_in
from metaopt.optim.needs import needs_of
from metaopt.optim.on_device import to_device
from metaopt.parameters.host_copy import HostCopy, settings_for_host
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.placement import Placement, gathered, owned_by
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param, ParameterTable, nested_optimizers
from metaopt.topology import STAGE_AXES, Topology

partial_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
"""Those whose state covers only one rank's share."""

_AT_MOST_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)


class PreciseWeight(NamedTuple):
    """The full precision behind a parameter that is stored in half precision."""

    dtype: torch.dtype
    """The one in which the model was built. A master may be more precise than that."""
    gather: Callable[[], torch.Tensor]
    """Collective. A whole copy, as precise as is known."""


class ShardSet:
    """This rank's shards.

    Args:
        group: The ranks that divide one copy of the update among them, if there are several.
        expert_group: The same for the update of experts.
        keep_whole: Whether they divide it by tensors, and never cut through one.
        offload: Whether optimizer state lives in host memory.
    """

    def __init__(
        self,
        table: ParameterTable,
        masters: MasterWeights,
        topology: Topology,
        group: Group | None,
        expert_group: Group | None,
        *,
        keep_whole: bool,
        offload: bool,
    ) -> None:
        self.table, self.masters, self.offload = table, masters, offload
        self.all: list[Shard] = []
        self._by_param: dict[Param, Shard] = {}
        self.owned: set[Shard] = set()
        """Of the ranks that have a shard, one owns it: it counts it in norms, and saves it."""
        self.count = 1 if group is None else group.size
        """Into how many shares the data axis divides an update."""
        self.are_float32 = True
        """Whether every rank's shards have their `weight` and `gradient` in float32."""
        self._topology, self._group, self._expert_group = topology, group, expert_group
        self._is_split = topology.size("tensor") * topology.size("expert") > 1
        self._slices = group is not None and not keep_whole

    @property
    def are_partial(self) -> bool:
        """Whether any rank's shards may be less than whole tensors."""
        return self._slices or self._is_split

    @property
    def are_everything(self) -> bool:
        """Whether every rank updates all of every parameter."""
        return self.count == 1 and not self._is_split and self._topology.size("pipeline") == 1

    def of(self, param: Param) -> Shard | None:
        """This rank's shard of a parameter, if it has one."""
        return self._by_param.get(param)

    def add(self, params: Sequence[Param], shards: Sequence[Shard]) -> None:
        """Take in this rank's shards of a new generation."""
        self.all += shards
        self._by_param |= {shard.param: shard for shard in shards}
        self.masters.attach(shards, self.offload)
        self.masters.forget_initial_values(param.name for param in params)
        parts = {shard: (shard.param.placement, shard.elements) for shard in shards}
        self.owned.update(owned_by(self._topology, parts, self.count))
        dtype_of = self.masters.original_dtypes.get
        self.are_float32 = all(
            param.tensor.dtype is torch.float32 or dtype_of(param.name) in _AT_MOST_FLOAT32
            for param in self.table.params
        )
        self.fit_state(params)

    def clear(self) -> None:
        self.all, self.owned, self.masters.shards, self.masters.blocks = [], set(), [], []
        self._by_param = {}

    def sum_per_tensor(self, shards: Sequence[Shard], values: torch.Tensor) -> torch.Tensor:
        """Collective. Row i, a sum over `shards[i]`, becomes the sum over its whole tensor."""
        if not self.are_partial:
            return values
        rows = to_device([shard.param.index for shard in shards], torch.long, values.device)
        sums = values.new_zeros(len(self.table.params), *values.shape[1:])
        sums.index_copy_(0, rows, values)
        if self._group is not None and not self._is_split:
            return self._group.all_reduce(sums)[rows]
        copies = [shard.param.index for shard in shards if shard not in self.owned]
        sums.index_fill_(0, to_device(copies, torch.long, sums.device), 0)
        return self._topology.collectives(*STAGE_AXES).all_reduce(sums)[rows]

    def join(
        self, parts: Mapping[Shard, torch.Tensor], params: Sequence[Param]
    ) -> list[torch.Tensor]:
        """Collective. For each parameter, a whole tensor from the ranks' `parts`, or else zeros."""
        device = self._topology.collectives("data").device
        local = {
            param: torch.empty_permuted(
                param.placement.local_shape,
                param.placement.order,
                dtype=self.masters.sum_dtype(param),
                device=device,
            ).zero_()
            for param in params
        }
        for shard, values in parts.items():
            target = local[shard.param]
            (target if shard.part is None else flat_view(target, shard.part)).copy_(values)
        for group, is_expert in ((self._group, False), (self._expert_group, True)):
            held = [p for p in params if not p.placement.is_remote]
            held = [p for p in held if (p.placement.split_axis == "expert") == is_expert]
            if group is not None:
                sum_tensors(group, [local[param] for param in held])
        for param in params:
            if (split := param.placement.split) and (axis := param.placement.split_axis):
                local[param] = split.joined(local[param], self._topology.collectives(axis))
        return [home.share(w) if (home := p.placement.home) else w for p, w in local.items()]

    def unsplit(self, param: Param, local: torch.Tensor) -> torch.Tensor:
        """Collective along its split. From tensors like the local ones, one like the whole."""
        if (split := param.placement.split) is None or (axis := param.placement.split_axis) is None:
            return local
        group, sizes = self._topology.collectives(axis), [local.shape[split.dim]] * split.parts
        return autograd.all_gather(local, group, split.dim, sizes, replicated=True)

    def precise_weights(
        self, earlier: Callable[[], dict[torch.Tensor, PreciseWeight]] = dict
    ) -> dict[torch.Tensor, PreciseWeight]:
        """One for each half-precision parameter. Nothing is sent until one is gathered.

        `earlier` gives those of the model's other composed optimizers.
        """
        masters, shard_of = self.masters, {shard.param: shard for shard in self.masters.shards}
        precise = {
            tensor: PreciseWeight(dtype, functools.partial(_gathered_as, tensor, dtype))
            for tensor, name in names_in(self.table.model).items()
            if (dtype := masters.original_dtypes.get(name))
        } | earlier()
        for param in self.table.params:
            if masters.keeps(param.name):
                join = functools.partial(self._join_master, param, shard_of.get(param))
                precise[param.tensor] = PreciseWeight(masters.original_dtypes[param.name], join)
        return precise

    @torch.no_grad()
    def _join_master(self, param: Param, shard: Shard | None) -> torch.Tensor:
        parts = {}
        if shard is not None and shard.master is not None:
            # So that it takes in edits of the model, now and afterwards.
            shard.master.block.release()
            parts[shard] = shard.weight
            shard.master.block.release()
        return self.join(parts, [param])[0]

    def state_placement(self, shard: Shard) -> tuple[Placement, range]:
        """What the optimizer's state covers: the shard, or a tensor that it must see whole."""
        param = shard.param
        if param.placement.split and needs_of(param.optimizer) != "elementwise":
            return replace(param.placement, split=None, split_axis=None), range(param.shape.numel())
        return param.placement, shard.elements

    def fit_state(self, params: Sequence[Param]) -> None:
        """Cut optimizer state that covers whole tensors down to the shards, and move it.

        Some optimizers make their state when they are built, and some come with a history.
        """
        nested = {optimizer: nested_optimizers(optimizer) for optimizer in self.table.optimizers}
        for param in params:
            shard = self.of(param)
            if shard is None or shard.part is not None or param.placement.split:
                partial_optimizers.add(param.optimizer)
            for states in (each.state for each in nested[param.optimizer]):
                if shard is None:
                    states.pop(param.tensor, None)
                elif state := states.get(param.tensor):
                    state |= {key: self._fit(shard, value) for key, value in state.items()}

    def _fit(self, shard: Shard, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_meta:
            raise MetaoptError(
                f"{type(shard.param.optimizer).__name__} made its state on the meta device, where "
                "it has no values. Build the model on a real device."
            )
        placement, elements = self.state_placement(shard)
        if value.shape == shard.shape and len(elements) < value.numel():
            shape = placement.local_shape if shard.part is None else (-1,)
            value = placement.cut(gathered(value), elements).reshape(shape).clone()
        return value.cpu() if self.offload else value

    @contextlib.contextmanager
    def on_host(self, shards: Sequence[Shard]) -> Iterator[None]:
        """Inside, the shards are copies in host memory, where offloaded state is."""
        gradients = [shard.gradient for shard in shards]
        gradient_copy = HostCopy(gradients)
        blocks = {block for block in self.masters.blocks if block.open_on_host()}
        moved = [s for s in shards if s.master is None or s.master.block not in blocks]
        weight_copy = HostCopy([shard.weight for shard in moved])
        weights = dict(zip(moved, weight_copy.wait(), strict=True))
        for shard, gradient in zip(shards, gradient_copy.wait(), strict=True):
            shard.attach(gradient, weights.get(shard))
        with settings_for_host(self.table.optimizers):
            yield
        weight_copy.copy_back()
        for block in blocks:
            block.write_back(seed="")
            block.release()
        for shard, gradient in zip(shards, gradients, strict=True):
            shard.attach(gradient)


def _gathered_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return gathered(tensor).to(dtype)
