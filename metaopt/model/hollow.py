"""For tensor subclasses that have no memory, and fetch their values as an operation needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

View = Callable[[torch.Tensor], torch.Tensor]
"""Takes the whole values to a view of them."""


def on_meta(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    flat = torch.empty(0, dtype=dtype or tensor.dtype, device="meta")
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def one_at_a_time(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operation on lists for each position, or it would gather the whole model at once."""
    results = [
        op(*([arg[i]] if isinstance(arg, list) else arg for arg in args), **kwargs)
        for i in range(len(args[0]))
    ]
    return None if results[0] is None else [result for (result,) in results]


def lazy_views(
    op: Any, earlier: View | None, args: Any, kwargs: Any, make: Callable[[torch.Tensor, View], Any]
) -> Any:
    """The results of a view operation, each from `make(like, view)`. They read no values yet.

    `earlier` is the view that the operation's first argument is already, if it is one.
    """

    def view(index: int | None, values: torch.Tensor) -> torch.Tensor:
        result = op(values if earlier is None else earlier(values), *rest, **kwargs)
        return result if index is None else result[index]  # type: ignore[no-any-return]

    rest = args[1:]
    shapes = op(on_meta(args[0]), *rest, **kwargs)
    if isinstance(shapes, torch.Tensor):
        return make(shapes, functools.partial(view, None))
    return [make(like, functools.partial(view, index)) for index, like in enumerate(shapes)]
