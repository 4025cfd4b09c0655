"""A parameter that the tensor or the expert axis has split, and that behaves as a whole one.

To the optimizer, the reducer and checkpoints it is a DTensor. To any other code, reads and edits
give what they would in one process.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from metaopt import torch_private
from metaopt.cluster import lone_saves
from metaopt.errors import MetaoptError
from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.elementwise import ELEMENTWISE, KEEP_VALUES
from metaopt.model.split.layout import Layout
from metaopt.model.split.tensor import (
    OF_THE_FORM,
    Followed,
    SplitTensor,
    follow,
    is_edit,
    name_of,
    whole_of,
)

_OF_THE_DTENSOR = OF_THE_FORM | {
    *("grad", "_grad", "grad_fn", "grad_dtype", "is_leaf", "output_nr", "requires_grad"),
    *("requires_grad_", "retains_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *("_backward_hooks", "_post_accumulate_grad_hooks", "_version", "_cdata", "is_contiguous"),
    *("data_ptr", "untyped_storage", "is_shared", "_has_compatible_shallow_copy_type", "__dir__"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "backward"),
}
"""What concerns the parameter as an object, or makes state in its form."""

_KEEP_THE_KIND = set(KEEP_VALUES.split())
_NEW = {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}


class BehavesAsWhole(Followed):
    """For a subclass of DTensor, or of the tensor that takes its place at stage 3."""

    split_axis: SplitAxis

    def as_dtensor(self) -> Any:
        """Collective at stage 3. The DTensor along the axis, through which gradients reach this."""
        return self

    def resolved(self) -> torch.Tensor:
        # The ranks of the expert axis read different batches, so they can't share a product.
        return self.joined() if self.split_axis.name == "expert" else self._split()

    def joined(self) -> torch.Tensor:
        return self._split().joined()

    def store(self, whole: torch.Tensor) -> None:
        with torch.no_grad(), torch_private.without_subclass_functions():
            like = self.as_dtensor()
            own = whole.chunk(self.split_axis.size, like.placements[0].dim)[self.split_axis.rank]
            self.copy_(DTensor.from_local(own.contiguous(), like.device_mesh, like.placements))  # type: ignore[attr-defined]

    def _split(self) -> SplitTensor:
        with torch_private.without_subclass_functions():
            dtensor, axis = self.as_dtensor(), self.split_axis
            local, dim = _ToLocal.apply(dtensor), dtensor.placements[0].dim  # type: ignore[no-untyped-call]
        return SplitTensor(local, Layout(dim, (local.shape[dim],) * axis.size), axis, True)

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = name_of(func), kwargs or {}, args[0] if args else None
        if name in _OF_THE_DTENSOR:
            with torch_private.without_subclass_functions():
                return func(*args, **kwargs)
        is_first = isinstance(first, BehavesAsWhole)
        if name in _NEW and is_first:
            return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)  # type: ignore[union-attr]
        if name == "data=" and is_first and not hasattr(args[1], "device_mesh"):
            raise MetaoptError(
                "A weight that an axis has split can't take other memory as its .data. Use "
                "weight.data.copy_(values)."
            )
        keeps_kind = is_first and name in _KEEP_THE_KIND
        if not (keeps_kind or _is_for_the_dtensor(name, args, kwargs)):
            return follow(func, args, kwargs)
        with torch_private.without_subclass_functions():
            result = func(*args, **kwargs)
        is_new = keeps_kind and type(result) is DTensor
        return SplitParameter.of(result, first.split_axis) if is_new else result  # type: ignore[union-attr]


class _ToLocal(torch.autograd.Function):
    """`DTensor.to_local` works out the gradient's placement anew, which a small layer notices."""

    @staticmethod
    def forward(ctx: Any, dtensor: Any) -> torch.Tensor:
        ctx.place = dtensor.device_mesh, dtensor.placements
        ctx.wrap = torch_private.dtensor_maker(DTensor, dtensor)
        return (local := torch_private.local_tensor(dtensor)).view_as(local)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if gradient.requires_grad:
            return DTensor.from_local(gradient, *ctx.place)
        return ctx.wrap(gradient.contiguous())


def _is_for_the_dtensor(name: str, args: Any, kwargs: Any) -> bool:
    if name.endswith("="):
        return True
    if name == "view_as":
        return args[0] is args[1]
    if name in ("linear", "addmm"):
        return any(type(arg) is DTensor for arg in args)
    tensors = torch_private.tensor_leaves((args, kwargs))
    if any(hasattr(t, "device_mesh") and not isinstance(t, Followed) for t in tensors):
        return True  # As an optimizer's state is.
    is_elementwise = name.removeprefix("_foreach_") in ELEMENTWISE and is_edit(name, kwargs)
    return is_elementwise and all(isinstance(t, BehavesAsWhole) or not t.ndim for t in tensors)


class SplitParameter(BehavesAsWhole, DTensor):
    @classmethod
    def of(cls, dtensor: Any, axis: SplitAxis) -> Self:
        """Turn a DTensor into one, in place."""
        dtensor.__class__, dtensor.split_axis = cls, axis
        return dtensor  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        """Of this rank's part alone, as a plain DTensor. So rank 0 alone may copy a state dict."""
        return self._plain().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        lone_saves.note_save()
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> torch.Tensor:
        local = torch_private.local_tensor(self).detach()
        return torch_private.dtensor_maker(DTensor, self)(local)  # type: ignore[no-any-return]


def split(parameter: torch.Tensor, dim: int, axis: SplitAxis, mesh: DeviceMesh) -> Any:
    torch_private.keep_out_of_graphs(SplitParameter)
    local = parameter.detach().chunk(axis.size, dim)[axis.rank]
    local = local.clone(memory_format=torch.contiguous_format)
    result = torch.nn.Parameter(
        DTensor.from_local(local, mesh, [Shard(dim)]), parameter.requires_grad
    )
    vars(result).update(vars(parameter))
    for hook in torch_private.gradient_hooks(parameter).values() if result.requires_grad else ():
        result.register_hook(functools.partial(_on_whole_gradient, hook))
    return SplitParameter.of(result, axis)


@torch_private.never_compiled
def _on_whole_gradient(hook: Callable[[torch.Tensor], Any], gradient: DTensor) -> DTensor:
    """Collective. The user wrote the hook for the whole parameter."""
    whole = gradient.full_tensor()
    whole = whole if (result := hook(whole)) is None else whole_of(result)
    return distribute_tensor(whole, gradient.device_mesh, gradient.placements, src_data_rank=None)
