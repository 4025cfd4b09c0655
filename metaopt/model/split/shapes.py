"""Rules for operations that rearrange a tensor."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.layout import Layout, reshaped
from metaopt.model.split.tensor import (
    SplitTensor,
    copied_view,
    is_split,
    moved_view,
    name_of,
    part_of,
    rule,
    shared,
)

_ALL = slice(None)


def _shape_after(func: Any, shape: Sequence[int], args: Any, kwargs: Any) -> torch.Size | None:
    """`None` unless the arguments are plain numbers."""
    args = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)
    given = (*args, *kwargs.values())
    numbers = (n for arg in given for n in (arg if isinstance(arg, tuple) else (arg,)))
    if not all(type(number) is int for number in numbers):
        return None
    return _on_meta(func, shape, args, tuple(kwargs.items()))


@functools.lru_cache(maxsize=4096)
def _on_meta(func: Any, shape: Sequence[int], args: Any, kwargs: Any) -> torch.Size:
    return func(torch.empty(shape, device="meta"), *args, **dict(kwargs)).shape  # type: ignore[no-any-return]


@rule("view reshape flatten unflatten squeeze unsqueeze")
def _reshape(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if (shape := _shape_after(func, x.shape, args, kwargs)) is None or x.parts.is_ragged:
        return NotImplemented
    if (parts := reshaped(x.parts, x.shape, shape)) is not None:
        return x.view_with(x.local.reshape(parts.local_shape(shape, axis.rank)), parts)
    # As when fused projections become (3, heads, features): deal out the heads.
    inner, outer = math.prod(x.shape[x.parts.dim + 1 :]), math.prod(x.shape[x.parts.dim :])
    for dim, length in enumerate(shape[:-1] if inner and x.local.is_contiguous() else ()):
        fits = math.prod(shape[dim:]) <= outer and math.prod(shape[dim + 1 :]) % inner == 0
        if fits and length and length % axis.size == 0:
            wanted = reshaped(Layout.even(dim, length, axis.size), shape, x.shape)
            if wanted is not None and wanted.dim == x.parts.dim:
                return func(moved_view(x, wanted), *args, **kwargs)
    return NotImplemented


@rule("transpose swapaxes swapdims permute movedim moveaxis t T mT")
def _permute(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    marked = (1,) * x.parts.dim + (2,) + (1,) * (x.ndim - x.parts.dim - 1)
    if (shape := _shape_after(func, marked, args, kwargs)) is None:
        return NotImplemented
    return x.view_with(func(x.local, *args, **kwargs), x.parts.at(shape.index(2)))


@rule("expand broadcast_to")
def _expand(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if (shape := _shape_after(func, x.shape, args, kwargs)) is None:
        return NotImplemented
    parts = x.parts.at(x.parts.dim + len(shape) - x.ndim)
    return x.view_with(x.local.expand(parts.local_shape(shape, axis.rank)), parts)


@rule("repeat")
def _repeat(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if (shape := _shape_after(func, x.shape, args, kwargs)) is None or not all(shape):
        return NotImplemented
    dim, sizes = x.parts.dim + len(shape) - x.ndim, x.parts.sizes
    parts = Layout(dim, sizes, shape[dim] // sum(sizes))
    return SplitTensor(func(x.local, *args, **kwargs), parts, axis)


@rule("repeat_interleave")
def _interleave(
    axis: SplitAxis, func: Any, x: Any, repeats: Any = None, dim: Any = None, **_: Any
) -> Any:
    if not (type(repeats) is int and repeats and dim is not None):
        return NotImplemented
    factor = repeats if dim % x.ndim == x.parts.dim else 1
    parts = x.parts._replace(sizes=tuple(size * factor for size in x.parts.sizes))
    return SplitTensor(func(x.local, repeats, dim), parts, axis)


@rule("view_as_real view_as_complex")
def _complex(axis: SplitAxis, func: Any, x: Any) -> Any:
    if name_of(func) == "view_as_complex" and x.parts.dim == x.ndim - 1:
        return NotImplemented
    return x.view_with(func(x.local), x.parts)


@rule("__getitem__")
def _index(axis: SplitAxis, func: Any, x: Any, index: Any) -> Any:
    if is_split(index, axis) and index.dtype == torch.long and not is_split(x, axis):
        return SplitTensor(shared(x, axis)[index.local], index.parts, axis)
    items = list(index) if type(index) is tuple else [index]
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    are_basic = [item is None or item is ... or type(item) in (int, slice) for item in items]
    if not is_split(x, axis) or sum(are_basic) + len(tensors) < len(items) or len(tensors) > 1:
        return NotImplemented
    for tensor in tensors:  # With an integer beside it, the dimensions could change places.
        is_plain = type(tensor) is torch.Tensor and tensor.dtype in (torch.long, torch.int)
        if not is_plain or (tensor.ndim and any(type(item) is int for item in items)):
            return NotImplemented
    rest = x.ndim - sum(item is not None and item is not ... for item in items)
    dots = next((place for place, item in enumerate(items) if item is ...), len(items))
    items[dots : dots + 1] = [_ALL] * rest
    place = [i for i, item in enumerate(items) if item is not None][x.parts.dim]
    if rest < 0 or type(wanted := items[place]) is not slice:
        return NotImplemented
    if (found := _sliced(x.parts, wanted, axis.rank)) is None:
        return NotImplemented
    items[place], parts = found
    dim = sum(getattr(item, "ndim", type(item) is not int) for item in items[:place])
    result = x.view_with(x.local[tuple(items)], parts.at(dim))
    if parts.sizes == x.parts.sizes or wanted.step not in (None, 1):
        return result
    # The ranks have lost unequal shares, so only copies are laid out alike in their memories.
    kept = result.parts if all(parts.sizes) else Layout.even(dim, parts.length, axis.size)
    copy = part_of(result, kept, axis).clone(memory_format=torch.contiguous_format)
    values = SplitTensor(copy, kept, axis, x.memory.is_weight)
    return copied_view(x, lambda whole: whole[index], values)


def _sliced(parts: Layout, wanted: slice, rank: int) -> tuple[slice, Layout] | None:
    """The slice of this rank's part, and the layout of the result, in which a run may be empty."""
    if wanted == _ALL:
        return wanted, parts
    (start, stop, step), period = wanted.indices(parts.length), sum(parts.sizes)
    if len(range(start, stop, step)) < len(parts.sizes):
        return None
    if step > 1:  # As of gates and values that take turns.
        if start >= step or stop < parts.length or any(size % step for size in parts.sizes):
            return None
        return slice(start, None, step), parts._replace(sizes=tuple(n // step for n in parts.sizes))
    if start % period == stop % period == 0:
        own = slice(start // period * parts.sizes[rank], stop // period * parts.sizes[rank])
        return own, parts._replace(repeats=(stop - start) // period)
    if parts.repeats > 1:
        return None
    kept, first = parts.between(start, stop), max(start - sum(parts.sizes[:rank]), 0)
    return slice(first, first + kept.sizes[rank]), kept


@rule("narrow")
def _narrow(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not all(type(arg) is int for arg in args) or args[1] < 0:
        return NotImplemented
    dim, start, length = args
    return x[(*[_ALL] * (dim % x.ndim), slice(start, start + length))]


@rule("chunk split split_with_sizes")
def _split(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % x.ndim
    if dim != x.parts.dim:
        return tuple(x.view_with(part, x.parts) for part in func(x.local, *args, **kwargs))
    whole = torch.empty(x.shape, device="meta")
    lengths = [part.shape[dim] for part in func(whole, *args, **kwargs)]
    if min(lengths) < axis.size:
        return NotImplemented
    if len(set(lengths)) > 1:
        starts = itertools.accumulate(lengths, initial=0)
        return tuple(x.narrow(dim, *each) for each in zip(starts, lengths, strict=False))
    if x.parts.repeats % (count := len(lengths)):  # Each rank gets a slice of each projection.
        wanted = Layout.even(dim, lengths[0], axis.size, count)
        return func(moved_view(x, wanted), *args, **kwargs)
    parts = x.parts._replace(repeats=x.parts.repeats // count)
    return tuple(x.view_with(part, parts) for part in x.local.chunk(count, dim))


@rule("cat concat concatenate stack")
def _join(axis: SplitAxis, func: Any, tensors: Any, dim: int = 0, **more: Any) -> Any:
    lead = next(tensor for tensor in tensors if is_split(tensor, axis))
    dim, parts, is_stack = more.get("axis", dim), lead.parts, name_of(func) == "stack"
    dim %= lead.ndim + is_stack
    if not is_stack:  # A key-value cache starts with an empty tensor.
        tensors = [t for t in tensors if t is lead or (t.shape != (0,) and t.shape[dim])]
        if dim == parts.dim and len(tensors) > 1:
            return _join_along_split(axis, func, tensors, dim)
    result = func([part_of(tensor, parts, axis) for tensor in tensors], dim)
    return SplitTensor(result, parts.at(parts.dim + (is_stack and dim <= parts.dim)), axis)


def _join_along_split(axis: SplitAxis, func: Any, tensors: Any, dim: int) -> Any:
    """As the tokens of a text and of an image are joined. A growing cache is better off whole."""
    if not torch.is_grad_enabled():
        return NotImplemented
    bounds = list(itertools.accumulate((tensor.shape[dim] for tensor in tensors), initial=0))
    parts = Layout.even(dim, bounds[-1], axis.size)
    pairs = zip(tensors, itertools.pairwise(bounds), strict=True)
    own = [part_of(tensor, parts.between(*ends), axis) for tensor, ends in pairs]
    return SplitTensor(func(own, dim).contiguous(), parts, axis)
