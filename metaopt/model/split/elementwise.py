"""Rules for operations that treat each element by itself, and for those that read none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from metaopt import torch_private
from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.layout import Layout
from metaopt.model.split.tensor import (
    SplitTensor,
    is_edit,
    is_split,
    name_of,
    part_of,
    rule,
    shared,
    whole_of,
)

_FUNCTIONS = """
    abs add addcdiv addcmul atan atan2 bitwise_and bitwise_not bitwise_or ceil celu clamp clamp_max
    clamp_min clip copy cos div divide elu eq erf erfc exp exp2 expm1 fill floor floor_divide fmod
    ge gelu gt hardsigmoid hardswish hardtanh isfinite isinf isnan le leaky_relu lerp log log1p log2
    log_sigmoid logical_and logical_not logical_or lt masked_fill maximum minimum mish mul multiply
    nan_to_num ne neg pow reciprocal relu relu6 remainder round rsqrt rsub selu sigmoid sign silu
    sin softplus sqrt square sub subtract tanh true_divide where zero
"""
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor"
ELEMENTWISE = {
    *(name + ending for name in _FUNCTIONS.split() for ending in ("", "_")),
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge")),
}

KEEP_VALUES = "to type float double half bfloat16 contiguous clone detach data"


def operand(tensor: Any, dim: int, parts: Layout, axis: SplitAxis) -> Any:
    """This rank's share of a tensor that is broadcast with a split one. `dim` is negative."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.ndim < -dim or tensor.shape[dim] == 1:
        return shared(tensor, axis)
    return part_of(tensor, parts.at(tensor.ndim + dim), axis)


@rule(" ".join(ELEMENTWISE))
def elementwise(axis: SplitAxis, func: Any, *args: Any, **kwargs: Any) -> Any:
    lead = next(arg for arg in (*args, *kwargs.values()) if is_split(arg, axis))
    name, parts, dim = name_of(func), lead.parts, lead.parts.dim - lead.ndim
    edits = is_edit(name, kwargs)
    if (edits and lead is not args[0]) or (name == "where" and len(args) + len(kwargs) == 1):
        return NotImplemented
    own = [lead.local if arg is lead else operand(arg, dim, parts, axis) for arg in args]
    result = func(*own, **{key: operand(arg, dim, parts, axis) for key, arg in kwargs.items()})
    if edits:
        lead.memory.edits += 1
        return lead
    if not isinstance(result, torch.Tensor):
        return result
    return SplitTensor(result, parts.at(result.ndim + dim), axis, lead.memory.is_weight)


@rule(f"{KEEP_VALUES} bool int long cpu cuda real imag conj zeros_like ones_like empty_like")
@rule("full_like")
def _same_parts(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_split(x, axis) or (x.parts.is_ragged and name_of(func) == "contiguous"):
        return NotImplemented
    if (result := func(x.local, *args, **kwargs)) is x.local:
        return x
    return x.view_with(result, x.parts) if isinstance(result, torch.Tensor) else result


@rule("requires_grad grad_fn is_leaf is_contiguous untyped_storage _version output_nr")
@rule("new_zeros new_ones new_empty new_full new_tensor requires_grad=")
def _of_the_local_tensor(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_split(x, axis) or (x.parts.is_ragged and name_of(func) == "is_contiguous"):
        return NotImplemented
    return func(x.local, *args, **kwargs)


@rule("requires_grad_")
def _requires_grad(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    func(x.local, *args, **kwargs)
    x.memory.edits += 1
    return x


@rule("dropout")
def _dropout(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("p") == 0 or kwargs.get("training") is False:
        return x
    with axis.own_draws():
        return elementwise(axis, func, x, *args, **kwargs)


@rule("register_hook")
def _register_hook(axis: SplitAxis, func: Any, x: Any, hook: Callable[[Any], Any]) -> Any:
    """The user wrote the hook for the whole gradient."""
    parts, scale = x.parts, 1 if axis.name == "tensor" else axis.size

    @torch_private.never_compiled
    def on_whole(gradient: torch.Tensor) -> torch.Tensor | None:
        whole = axis.join(whole_of(gradient), parts) / scale
        return part_of(whole if (result := hook(whole)) is None else result, parts, axis) * scale

    return x.local.register_hook(on_whole)
