"""Stage 3: `fully_shard` gathers and frees the weights, and our buckets reduce the gradients.

FSDP's own reduction knows no weights and no unused parameters. So each gradient is taken from the
gathered parameter as soon as autograd leaves it there, and FSDP finds nothing to reduce.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.group import Group
from metaopt.comm.layout import lay_out_rows
from metaopt.comm.meter import span
from metaopt.comm.order_check import OrderCheck
from metaopt.comm.process_groups import ProcessGroups
from metaopt.errors import MetaoptError
from metaopt.model.blocks import find_units, shardable
from metaopt.model.forward import map_tensors
from metaopt.parameters.initial_values import InitialValues
from metaopt.parameters.placement import SHARD_DIM, is_dtensor, is_sharded
from metaopt.parameters.table import Param, all_tensors
from metaopt.reduce.bucket import Bucket, RowBucket
from metaopt.reduce.guard import holds_values
from metaopt.reduce.micro_batch import MicroBatch
from metaopt.reduce.sharded import Stage2Reducer
from metaopt.topology import MODEL_AXES, Grid

REMEDY = (
    "At stage 3, all ranks must run the same blocks in the same order, in evaluation too. Use "
    "sharding_configs['wrap'] to put a branch inside a larger block, or use stage 2."
)


class Stage3Reducer(Stage2Reducer):
    """Parameters that `fully_shard` can't take stay whole, and are handled as at stage 2."""

    kind = "stage 3"

    def shard_model(self, initial: InitialValues, groups: ProcessGroups, grid: Grid) -> None:
        """Collective. Fill and shard one unit at a time, so that no rank holds two whole ones."""
        degree, device, model = self._settings.degree, self.group.device, self.table.model
        units = find_units(model, self._settings.wrap)
        reshard = self._reshards = self._settings.reshard_after_forward
        order_check = OrderCheck(groups.private(grid.partition("data"), device), REMEDY)
        self._order_check = order_check
        self._begin_point = order_check.point("had finished its forward pass")
        self._end_point = order_check.point("had finished its backward pass")
        self._device_module = torch.get_device_module(device)
        self._stream = self._device_module.current_stream()
        self._units: list[Any] = []
        self._gathers: list[_Gather] = []
        self.sharded_of: dict[torch.Tensor, torch.Tensor] = {}
        """The sharded parameter behind each gathered one."""

        cut = {unit.module: shardable(unit.parameters, self.masters.dtype_of) for unit in units}
        taken = {parameter for parameters in cut.values() for parameter in parameters}
        whole = {parameter for parameter in model.parameters() if parameter not in taken}
        initial.fill_meta(
            t for t in all_tensors(model, self.table.optimizers).values() if t not in taken
        )
        self.masters.cast(whole)

        group, mesh = _shard_mesh(groups, grid, degree, device)
        # On a GPU, a group of their own lets gathers overlap reductions. A CPU shares buffers.
        gathering = group if is_accelerator(device) else self.shard_group
        for unit in units:
            initial.fill_meta(cut[unit.module])
            self.masters.cast(cut[unit.module], rows_of=(group.rank, group.size))
            own = set(cut[unit.module])
            places = [
                (module, name, parameter)
                for module in unit.module.modules()
                for name, parameter in module.named_parameters(
                    recurse=False, remove_duplicate=False
                )
                if parameter in own
            ]
            module = fully_shard(
                unit.module, mesh=mesh, reshard_after_forward=reshard, ignored_params=whole
            )
            self.table.rebind({old: getattr(holder, name) for holder, name, old in places})
            for _, _, old in places:
                _free(old)
            # On a GPU the gather overlaps other work, and memory is what is short.
            keeps = reshard and not is_accelerator(device) and unit in units[-2:]
            name = unit.name or "the model"
            self._connect(module, name, gathering, [place[:2] for place in places], keeps)

    def _connect(
        self,
        module: Any,
        name: str,
        group: Group,
        places: Sequence[tuple[nn.Module, str]],
        keeps: bool,
    ) -> None:
        phases = ("", " in optimizer.backward")
        points = [
            self._order_check.point(f"needed the weights of {name}{phase}") for phase in phases
        ]
        self._gathers.append(_Gather(self, group, points, keeps))
        module.set_custom_all_gather(self._gathers[-1])
        if not is_accelerator(group.device):  # Nothing overlaps: a prefetch only fills the cache.
            module.set_modules_to_backward_prefetch([module])
        module.register_forward_pre_hook(_GradientTap(self, places))
        module.register_forward_hook(_copy_views, prepend=True)
        module.register_forward_hook(_reshard_unless_training)
        self._units.append(module)

    def stands_for_param(self, leaf: torch.Tensor) -> bool:
        return self.table.find(self.sharded_of.get(leaf, leaf)) is not None

    def before_gather(self, points: Sequence[int]) -> None:
        """Collective. Buckets leave now, so that all ranks send and gather in one order."""
        ready = self._count_ready()
        count = self._order_check.reach(points[self.in_backward], ready)
        with self._device_module.stream(self._stream):
            self._send_due(count)

    def _send_ready(self) -> None:
        if not self._reshards:  # Then backward gathers nothing.
            super()._send_ready()

    def begin(self, batch: MicroBatch) -> None:
        self._order_check.reach(self._begin_point)
        self._stream = self._device_module.current_stream()
        super().begin(batch)

    def end(self) -> None:
        self._order_check.reach(self._end_point)
        super().end()
        # A forward pass that had no backward leaves weights gathered, which an update would miss.
        for unit, gather in zip(self._units, self._gathers, strict=True):
            unit.reshard()
            gather.kept = None

    def _make_buckets(self, params: Sequence[Param]) -> list[Bucket]:
        rows = [param for param in params if is_sharded(param.tensor)]
        layouts = lay_out_rows(
            [param.placement.local_shape for param in rows],
            [param.tensor.dtype for param in rows],
            bucket_bytes=self._bucket_bytes,
            ranks=self.shard_group.size,
        )
        buckets = [self._make_bucket(RowBucket, layout, rows) for layout in layouts]
        buckets += super()._make_buckets([s for s in params if not is_sharded(s.tensor)])
        return sorted(buckets, key=lambda bucket: -min(param.index for param in bucket.params))

    def on_gradient(self, param: Param) -> None:
        if (gradient := param.tensor.grad) is not None and is_sharded(gradient):
            param.tensor.grad = None
            raise MetaoptError(
                f"{param.name} was used outside its block's forward, where at stage 3 a rank has "
                "only its share. Compute that term inside forward, or use stage 2."
            )
        super().on_gradient(param)

    def deliver(self, parameter: torch.Tensor, gathered: torch.Tensor) -> None:
        """Move a whole gradient to the sharded parameter, as if autograd had put it there."""
        gradient, gathered.grad = gathered.grad, None
        if gradient is None:
            return
        if parameter.grad is None:
            parameter.grad = gradient
        else:
            parameter.grad.add_(gradient)
        if param := self.table.find(parameter):
            self.on_gradient(param)

    def check_clearable(self, parameter: torch.Tensor) -> None:
        exposed = not self._reshards and torch.is_grad_enabled() and not self.in_backward
        if exposed and self.table.find(parameter) and holds_values(parameter.grad):
            raise MetaoptError(
                "Without reshard_after_forward, model.zero_grad() can't reach .grad after forward, "
                "so .grad must be empty before one. Call step() or zero_grad() first."
            )


def _shard_mesh(
    groups: ProcessGroups, grid: Grid, degree: int, device: torch.device
) -> tuple[Group, DeviceMesh]:
    """Collective. FSDP joins its mesh to a split parameter's, so it is cut from all ranks."""
    ranks = torch.tensor(grid.ranks, device="cpu").view(-1, degree, grid.size(*MODEL_AXES))
    along = [ranks.movedim(dim, -1).flatten(0, 1).sort().values.tolist() for dim in range(3)]
    own = [groups.shared(partition, device) for partition in along]
    names = ("metaopt_outer", SHARD_DIM, "metaopt_inner")
    mesh = DeviceMesh.from_group([g.handle for g in own], device.type, ranks, mesh_dim_names=names)
    return own[1], mesh[SHARD_DIM]


def _free(parameter: torch.Tensor) -> None:
    """Whoever still holds a parameter that FSDP has replaced must not hold its memory."""
    local = torch_private.local_tensor(parameter) if is_dtensor(parameter) else parameter
    local.data = local.new_empty(0)


class _Gather:
    """What `set_custom_all_gather` takes.

    With `keeps`, the message from forward serves backward too. That suits the units with which
    backward starts, since they are in memory at the peak anyway.
    """

    def __init__(
        self, reducer: Stage3Reducer, group: Group, points: Sequence[int], keeps: bool
    ) -> None:
        self._reducer, self._group, self._points, self._keeps = reducer, group, points, keeps
        self.kept: torch.Tensor | None = None

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if self._reuses():
            return self.kept  # type: ignore[return-value]
        scratch, self.kept = self._group.scratch, None
        buffer = scratch.take(math.prod(size), dtype, device)
        alias = buffer.detach()
        weakref.finalize(alias, scratch.give_back, buffer)  # FSDP does not say when it is done.
        return alias

    def __call__(self, output_tensor: torch.Tensor, **_: Any) -> None:
        order_check = functools.partial(self._reducer.before_gather, self._points)
        with span("gather"):
            if self._reuses():
                order_check()
            else:  # Our own row is in place.
                self._group.gather_rows(output_tensor.view(self._group.size, -1), order_check)
        self.kept = output_tensor if self._keeps and not self._reducer.in_backward else None

    def _reuses(self) -> bool:
        return self.kept is not None and self._reducer.in_backward


class _GradientTap:
    """Runs after FSDP's own forward hook, when the modules hold the gathered parameters."""

    def __init__(self, reducer: Stage3Reducer, places: Sequence[tuple[nn.Module, str]]) -> None:
        self._reducer = reducer
        self._places = {getattr(module, name): (module, name) for module, name in places}
        self._untapped = set(self._places)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *_: Any) -> None:
        for parameter, place in self._places.items():
            self._reducer.check_clearable(parameter)
            if parameter.requires_grad and parameter in self._untapped:
                self._untapped.remove(parameter)
                hook = functools.partial(
                    _deliver, weakref.ref(self._reducer), weakref.ref(parameter)
                )
                getattr(*place).register_post_accumulate_grad_hook(hook)
                self._reducer.sharded_of[getattr(*place)] = parameter


def _deliver(reducer: Any, parameter: Any, gathered: torch.Tensor) -> None:
    reducer().deliver(parameter(), gathered)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _copy_views(module: Any, arguments: Any, output: Any) -> Any:
    """FSDP's hook on an output that is a view would not survive, say, an in-place ReLU."""
    return map_tensors(
        lambda t: t.clone() if t.requires_grad and torch_private.is_view(t) else t, output
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _reshard_unless_training(module: Any, *_: Any) -> None:
    if not torch.is_grad_enabled():
        module.reshard()
