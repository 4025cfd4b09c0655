"""Counts the floating-point operations of torch's matrix products, convolutions and attention."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from metaopt import torch_private


def is_attention(func: Any) -> bool:
    """Whether this aten operation is one of the kernels behind `scaled_dot_product_attention`."""
    name = func.overloadpacket.__name__
    return bool(name.startswith("_scaled_dot_product_") and "math" not in name)


def operations_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> float:
    """Of one call of an aten operation. A multiply-add is two, and elementwise work is none.

    Causal attention counts only the scores that its mask keeps. The backward of attention counts
    as twice its forward, although a fused kernel also computes the scores again.
    """
    if is_attention(func):
        return _of_attention(torch_private.named_arguments(func, args, kwargs))
    packet = func.overloadpacket
    if packet.__name__ == "_grouped_mm":
        return _of_grouped_product(args[0], args[1])
    formula = flop_registry.get(packet)
    return float(formula(*args, **kwargs, out_val=result)) if formula else 0.0


def _of_attention(given: Mapping[str, Any]) -> float:
    query, value = given["query"], given["value"]
    queries, keys = query.shape[-2], value.shape[-2]
    scores = float(queries * keys)
    if given.get("is_causal"):
        diagonal = min(queries, keys)
        scores = diagonal * (diagonal + 1) / 2 + (queries - diagonal) * keys
    forward = 2 * query.shape[:-2].numel() * scores * (query.shape[-1] + value.shape[-1])
    return float(2 * forward if "grad_out" in given or "grad_out_" in given else forward)


def _of_grouped_product(left: torch.Tensor, right: torch.Tensor) -> float:
    """Each row or column of a two-dimensional operand belongs to one group."""
    if left.ndim == 3 and right.ndim == 2:
        return 2.0 * left.shape[-2] * right.numel()
    return 2.0 * left.numel() * right.shape[-1]
