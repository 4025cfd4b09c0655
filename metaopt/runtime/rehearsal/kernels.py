"""The operations and the bytes of one aten call, from the shapes of what it takes and returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch

from metaopt import torch_private
from metaopt.model.operations import is_attention, operations_of
from metaopt.planning.trace import Kernel

_NO_KERNEL = {"_unsafe_view", "_local_scalar_dense", "record_stream", "resize_", "set_"}
_IGNORE_FIRST = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
"""They overwrite their first argument without reading it."""
_SHAPE_ALONE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
"""They read about as much of their first argument as they return."""
_SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_add_"}
"""They touch about as much of their first argument as they are given for it."""


def describe(
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
) -> Kernel:
    """`inputs` and `outputs` are the tensors among the arguments, and those in the result."""
    name, given = func.overloadpacket.__name__, set(map(id, inputs))
    new = sum(_bytes_of(tensor) for tensor in outputs if id(tensor) not in given)
    if name in _NO_KERNEL or "empty" in name:
        return Kernel(name, "view", new_bytes=new * ("empty" in name))
    read = 0 if name in _SHAPE_ALONE else sum(map(_bytes_of, inputs))
    edited = sum(map(_bytes_of, torch_private.written_by(func, args, kwargs)))
    if name in _IGNORE_FIRST or "out" in kwargs:
        read -= edited
    elif name in _LOOKUPS:
        read += new - _bytes_of(inputs[0])
    elif name in _SCATTERS:
        read, edited = 2 * (read - edited), read - edited

    operations = operations_of(func, args, kwargs, result)
    kind: Literal["product", "attention", "other"] = "product" if operations else "other"
    largest = max([*inputs] or outputs, key=torch.Tensor.numel, default=None)
    return Kernel(
        name,
        "attention" if is_attention(func) else kind,
        operations,
        read + edited + new,
        new,
        torch.float32 if largest is None else largest.dtype,
        tuple(tensor.shape for tensor in inputs),
    )


def _bytes_of(tensor: torch.Tensor) -> int:
    """A dimension that is expanded takes no memory."""
    if tensor.layout is not torch.strided:
        return 0
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in sizes if stride or not size) * tensor.itemsize
