"""Rules for operations along some dimensions. They run on the parts if none of those is split."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.elementwise import elementwise, operand
from metaopt.model.split.tensor import (
    SplitTensor,
    followed_in,
    is_split,
    name_of,
    part_of,
    rule,
    shared,
)

_PLACE_OF_DIM = {
    **dict.fromkeys(["softmax", "log_softmax", "cumsum", "cumprod", "sort", "argsort"], 0),
    **dict.fromkeys(["sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "any", "all"], 0),
    **dict.fromkeys(["max", "min", "var", "std", "logsumexp", "unbind", "select", "flip"], 0),
    **dict.fromkeys(["glu", "index_select"], 0),
    **dict.fromkeys(["topk", "roll", "norm", "normalize", "linalg_norm", "linalg_vector_norm"], 1),
}
"""Among the arguments after the tensor."""

_LAST_BY_DEFAULT = {"sort", "argsort", "topk", "glu"}


@rule(" ".join(_PLACE_OF_DIM))
def _along(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    name = name_of(func)
    if name in ("max", "min") and args and isinstance(args[0], torch.Tensor):
        return elementwise(axis, func, x, *args, **kwargs)
    place, default = _PLACE_OF_DIM[name], -1 if name in _LAST_BY_DEFAULT else None
    dims = args[place] if place < len(args) else kwargs.get("dim", kwargs.get("dims", default))
    if name == "flip" and len(args) > 1:
        dims = args
    dims = [dims] if type(dims) is int else dims
    if not (isinstance(dims, list | tuple) and dims) or followed_in(args, kwargs):
        return NotImplemented
    return _run(axis, func, x, dims, args, kwargs)


def _run(axis: SplitAxis, func: Any, x: Any, dims: Iterable[int], args: Any, kwargs: Any) -> Any:
    if not is_split(x, axis) or x.parts.dim in (dims := [dim % x.ndim for dim in dims]):
        return NotImplemented
    before = sum(dim < x.parts.dim for dim in dims)

    def split(local: torch.Tensor) -> SplitTensor:
        return x.view_with(local, x.parts.at(x.parts.dim - before * (local.ndim < x.ndim)))  # type: ignore[no-any-return]

    result = func(x.local, *args, **kwargs)
    return (
        split(result) if isinstance(result, torch.Tensor) else type(result)([*map(split, result)])
    )


@rule("tril triu")
def _triangle(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return _run(axis, func, x, (-2, -1), args, kwargs)


@rule("pad")
def _pad(axis: SplitAxis, func: Any, x: Any, pad: Any, *args: Any, **kwargs: Any) -> Any:
    dims = [-1 - index // 2 for index, amount in enumerate(pad) if amount]
    return _run(axis, func, x, dims, (pad, *args), kwargs)


@rule("one_hot")
def _one_hot(axis: SplitAxis, func: Any, x: Any, num_classes: int = -1) -> Any:
    return NotImplemented if num_classes < 0 else _run(axis, func, x, (), (num_classes,), {})


@rule("layer_norm rms_norm")
def _norm(axis: SplitAxis, func: Any, x: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_split(x, axis) or x.parts.dim >= x.ndim - len(shape):
        return NotImplemented

    def whole(arg: Any) -> Any:
        return shared(arg, axis) if isinstance(arg, torch.Tensor) else arg

    result = func(x.local, shape, *map(whole, args), **{k: whole(v) for k, v in kwargs.items()})
    return SplitTensor(result, x.parts, axis)


@rule("gather take_along_dim scatter scatter_ scatter_add scatter_add_")
def _with_indices(axis: SplitAxis, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """As a router picks and places its weights: each row has indices of its own."""
    given = (x, *args, *kwargs.values())
    dims = [kwargs["dim"]] if "dim" in kwargs else [arg for arg in args if type(arg) is int]
    lead = next(arg for arg in given if is_split(arg, axis))
    parts, edits = lead.parts, name_of(func).endswith("_")
    forms = {(t.ndim, t.shape[parts.dim :][:1]) for t in given if isinstance(t, torch.Tensor)}
    if not dims or dims[0] % lead.ndim == parts.dim or len(forms) > 1 or (edits and lead is not x):
        return NotImplemented
    dim = parts.dim - lead.ndim
    result = func(
        part_of(x, parts, axis),
        *(operand(arg, dim, parts, axis) for arg in args),
        **{key: operand(arg, dim, parts, axis) for key, arg in kwargs.items()},
    )
    lead.memory.edits += edits
    return x if edits else SplitTensor(result, parts, axis)
