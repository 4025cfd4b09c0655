"""The rule for attention: each rank computes some of the heads, at all positions.

Where positions are split, the ranks first trade their positions of all heads for all positions of
some heads, as in Ulysses (Jacobs et al., arXiv 2309.14509).
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from metaopt import torch_private
from metaopt.comm import autograd
from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.elementwise import operand
from metaopt.model.split.layout import Layout
from metaopt.model.split.tensor import (
    Followed,
    SplitTensor,
    is_split,
    part_of,
    rule,
    shared,
    whole_of,
)

HEADS, POSITIONS = 1, 2

Kernel = Callable[[Any, Any, Any, Any], torch.Tensor]
"""From query, key, value and mask to the output. Each is (batch, heads, positions, features)."""

_additive_masks = WeakTensorKeyDictionary()


def attend(
    kernel: Kernel,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    draws: bool,
    axis: SplitAxis | None = None,
) -> Any:
    """Collective. Run an attention kernel, which treats each head by itself, on plain tensors.

    `draws` says whether it draws random numbers. The heads are dealt out along `axis`, or else
    along the outermost one that has split the tensors.
    """
    given = [t.resolved() if isinstance(t, Followed) else t for t in (query, key, value, mask)]
    query, key, value, mask = given
    if not (axes := [axis] if axis else [t.axis for t in given[:3] if isinstance(t, SplitTensor)]):
        return kernel(*map(whole_of, given))
    axis = max(axes, key=lambda axis: axis.name == "context")

    def on_own_heads(*own: Any) -> torch.Tensor:
        with axis.own_draws() if draws else contextlib.nullcontext():
            return kernel(*own)

    if query.ndim == key.ndim == 4:
        if axis.name != "context" and _head_layouts(query, key, axis.size):
            return _by_heads(axis, on_own_heads, query, key, value, mask)
        if axis.name == "context" and _is_cut(query, axis):
            return _by_positions(axis, on_own_heads, query, key, value, mask, draws)
    axis.note_gather("attention")
    return kernel(*map(whole_of, given))


def _head_layouts(query: Any, key: Any, ranks: int) -> tuple[Layout, Layout, int] | None:
    """Those of the query's and the key's heads, and how often each key head is to be repeated."""
    heads, (group, rest) = key.shape[HEADS], divmod(query.shape[HEADS], key.shape[HEADS])
    repeats = ranks // math.gcd(heads, ranks)
    if group % repeats:  # The ranks get unequal numbers of heads.
        repeats = group if heads < ranks else 1
    if rest or heads * repeats < ranks:
        return None
    keys = Layout.even(HEADS, heads * repeats, ranks)
    return Layout(HEADS, tuple(n * group // repeats for n in keys.sizes)), keys, repeats


def _by_heads(
    axis: SplitAxis,
    kernel: Kernel,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    own_heads: Callable[[Any, Layout, SplitAxis], torch.Tensor] = part_of,
) -> SplitTensor:
    layouts = _head_layouts(query, key, axis.size)
    assert layouts is not None
    parts, key_parts, repeats = layouts
    if repeats > 1:
        key, value = (tensor.repeat_interleave(repeats, HEADS) for tensor in (key, value))
    own = own_heads(query, parts, axis), *(own_heads(t, key_parts, axis) for t in (key, value))
    return SplitTensor(kernel(*own, operand(mask, -3, parts, axis)), parts, axis)  # type: ignore[call-arg]


def _is_cut(tensor: Any, axis: SplitAxis) -> bool:
    return is_split(tensor, axis) and (tensor.parts.dim, tensor.parts.repeats) == (POSITIONS, 1)


def _by_positions(
    axis: SplitAxis, kernel: Kernel, query: Any, key: Any, value: Any, mask: Any, draws: bool
) -> SplitTensor:
    """The tensor axis first takes its heads out of this rank's positions.

    It does so even from whole tensors. Whether one is still split can depend on the number of its
    positions, and the ranks that trade must have the same heads.
    """
    tensors = query, key, value
    layouts = [tensor.parts if _is_cut(tensor, axis) else None for tensor in tensors]

    def trade(*own: Any) -> torch.Tensor:
        pairs = zip(own, layouts, strict=False)
        q, k, v = (t if parts is None else SplitTensor(t, parts, axis) for t, parts in pairs)
        if _head_layouts(q, k, axis.size) is None:
            axis.note_gather("attention, which has fewer heads than there are ranks")
            return axis.cut(kernel(*map(whole_of, (q, k, v, own[3]))), query.parts)
        return _to_positions(_by_heads(axis, kernel, q, k, v, own[3], _to_heads), query.parts)

    q, k, v = (t.local if cut else shared(t, axis) for t, cut in zip(tensors, layouts, strict=True))
    mask = mask if mask is None else shared(mask, axis)
    return SplitTensor(attend(trade, q, k, v, mask, draws, axis.inner), query.parts, axis)


def _to_heads(x: Any, heads: Layout, axis: SplitAxis) -> torch.Tensor:
    """Collective. From (batch, all heads, own positions, d) to (batch, own heads, all, d)."""
    if not _is_cut(x, axis) or len(set(heads.sizes)) > 1:
        return part_of(x, heads, axis)
    sizes = x.parts.sizes
    rows = x.local.unflatten(HEADS, (axis.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
    rows = autograd.all_to_all(rows, axis.group, [sizes[axis.rank]] * axis.size, sizes)
    return rows.permute(1, 2, 0, 3)


def _to_positions(x: SplitTensor, positions: Layout) -> torch.Tensor:
    """Collective. The reverse. In memory, heads lie inside positions, as the next layer wants."""
    axis, sizes = x.axis, positions.sizes
    if len(set(x.parts.sizes)) > 1:
        return part_of(x, positions, axis)
    rows = x.local.permute(2, 0, 1, 3)
    rows = autograd.all_to_all(rows, axis.group, sizes, [sizes[axis.rank]] * axis.size)
    by_rank: torch.Tensor = rows.unflatten(0, (axis.size, -1))
    return by_rank.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


@rule("scaled_dot_product_attention")
def _scaled_dot_product(
    axis: SplitAxis,
    func: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def kernel(query: Any, key: Any, value: Any, mask: Any) -> Any:
        if query.ndim == 4:
            kwargs["enable_gqa"] = query.shape[HEADS] > key.shape[HEADS]
        return func(query, key, value, mask, dropout_p, *args, **kwargs)

    if axis.name == "context" and type(attn_mask) is torch.Tensor:
        attn_mask = _additive(attn_mask, query)
    return attend(kernel, query, key, value, attn_mask, draws=dropout_p > 0)


def _additive(mask: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """torch would make such a copy in each layer, and keep it. It covers all pairs of positions."""
    if mask.dtype != torch.bool or not torch.is_grad_enabled() or torch.is_inference(mask):
        return mask
    device, dtype = query.device.type, query.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    if (kept := _additive_masks.get(mask)) is None or kept[0] != (
        torch_private.version(mask),
        dtype,
    ):
        additive = torch.where(mask, mask.new_zeros((), dtype=dtype), -torch.inf)
        kept = _additive_masks[mask] = (torch_private.version(mask), dtype), additive
    return kept[1]  # type: ignore[no-any-return]


@rule("multi_head_attention_forward")
def _multi_head(axis: SplitAxis, func: Any, *args: Any, **kwargs: Any) -> Any:
    """It is written in Python, from operations that have rules."""
    return _opened(func)(*args, **kwargs)


_opened = functools.cache(torch_private.without_overrides)
