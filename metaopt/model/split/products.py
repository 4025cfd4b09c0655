"""Rules for products of matrices, and for looking up embeddings.

Each dimension of an operand has a letter, as in `einsum`, and the ranks divide one letter. If the
result has that letter it is split, as after a `colwise` layer. Otherwise the ranks' results are
added up, as after a `rowwise` one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from metaopt.comm import autograd
from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.elementwise import operand
from metaopt.model.split.layout import Layout
from metaopt.model.split.tensor import SplitTensor, is_split, name_of, rule, shared, whole_of

_LEADING = "①②③④⑤⑥⑦⑧⑨⑩⑪⑫"
"""Letters for the dimensions that are broadcast. No equation has them."""


def _leading(count: int) -> str:
    return _LEADING[len(_LEADING) - count :]


def _product(
    axis: SplitAxis,
    multiply: Callable[..., torch.Tensor],
    operands: Sequence[Any],
    letters: Sequence[str],
    result: str,
    bias: Any = None,
) -> Any:
    """`multiply` takes the operands and then the bias, if there is one and it is to add it."""
    split = [
        (t, each[t.parts.dim])
        for t, each in zip(operands, letters, strict=True)
        if is_split(t, axis)
    ]
    if not split:
        return NotImplemented
    # A weight is never gathered. Failing that, a letter of the result needs no sum.
    lead, letter = max(split, key=lambda pair: (pair[0].memory.is_weight, pair[1] in result))
    own = [
        operand(tensor, each.index(letter) - len(each), lead.parts, axis)
        if letter in each
        else shared(tensor, axis)
        for tensor, each in zip(operands, letters, strict=True)
    ]
    if letter not in result:
        total = _add_up(multiply(*own), axis)
        return total if bias is None else total + bias.to(total.dtype)
    dim = result.index(letter)
    own += [] if bias is None else [operand(bias, dim - len(result), lead.parts, axis)]
    return SplitTensor(multiply(*own), lead.parts.at(dim), axis)


def _add_up(term: torch.Tensor, axis: SplitAxis) -> torch.Tensor:
    if not (axis.splits_sums and term.ndim == 3 and term.shape[1] >= axis.size):
        return axis.add_up(term)
    axis.forget()
    parts = Layout.even(1, term.shape[1], axis.size)
    return SplitTensor(
        autograd.scatter(term, axis.group, 1, parts.sizes, replicated=False), parts, axis
    )


@rule("linear")
def _linear(axis: SplitAxis, func: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    if weight.ndim != 2:
        return NotImplemented
    rows = _leading(x.ndim - 1)
    return _product(axis, func, (x, weight), (f"{rows}k", "nk"), f"{rows}n", bias)


def _matrix_letters(a: torch.Tensor, b: torch.Tensor) -> tuple[tuple[str, str], str]:
    letters = f"{_leading(a.ndim - 2)}mk", f"{_leading(b.ndim - 2)}kn"
    return letters, f"{_leading(max(a.ndim, b.ndim) - 2)}mn"


@rule("matmul __matmul__ __rmatmul__ mm bmm")
def _matmul(axis: SplitAxis, func: Any, a: Any, b: Any = None, **more: Any) -> Any:
    if more or min(a.ndim, b.ndim) < 2:
        return NotImplemented
    a, b = (b, a) if name_of(func) == "__rmatmul__" else (a, b)
    return _product(axis, torch.matmul, (a, b), *_matrix_letters(a, b))


@rule("addmm baddbmm")
def _add_product(
    axis: SplitAxis,
    func: Any,
    bias: Any,
    *matrices: Any,
    beta: Any = 1,
    alpha: Any = 1,
    **more: Any,
) -> Any:
    matrices += tuple(more.pop(key) for key in ("mat1", "mat2", "batch1", "batch2") if key in more)
    if more:
        return NotImplemented

    def multiply(a: torch.Tensor, b: torch.Tensor, bias: Any = None) -> torch.Tensor:
        if bias is None:
            return a @ b if alpha == 1 else a @ b * alpha
        return func(bias, a, b, alpha=alpha)  # type: ignore[no-any-return]

    bias = None if beta == 0 else bias if beta == 1 else bias * beta
    return _product(axis, multiply, matrices, *_matrix_letters(*matrices), bias)


@rule("grouped_mm _grouped_mm")
def _grouped(axis: SplitAxis, func: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    """The rows are sorted by expert, so only features can be divided."""
    is_usual = (a.ndim, b.ndim) == (2, 3) and not args and kwargs.get("bias") is None
    if not (is_usual and is_split(b, axis) and b.parts.dim and b.memory.is_weight):
        return NotImplemented
    if any(size * b.itemsize % 16 for size in b.parts.sizes):  # The kernels need aligned rows.
        return NotImplemented

    def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = func(a.contiguous(), b, **kwargs)
        if product.requires_grad:
            product.register_hook(torch.Tensor.contiguous)
        return product

    return _product(axis, multiply, (a, b), ("mk", "ekn"), "mn")


@rule("einsum")
def _einsum(axis: SplitAxis, func: Any, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not (isinstance(equation, str) and "->" in equation):
        return NotImplemented
    inputs, result = equation.replace(" ", "").split("->")
    counts = [t.ndim - len(each) + 3 for t, each in zip(operands, inputs.split(","), strict=True)]
    pairs = list(zip(inputs.split(","), counts, strict=True))
    letters = [each.replace("...", _leading(count)) for each, count in pairs]
    most = max((count for each, count in pairs if "..." in each), default=0)
    if any(len(set(each)) < len(each) for each in letters):
        return NotImplemented
    result = result.replace("...", _leading(most))
    return _product(axis, lambda *own: func(equation, *own), operands, letters, result)


@rule("embedding")
def _embedding(axis: SplitAxis, func: Any, ids: Any, weight: Any, **options: Any) -> Any:
    if func is not F.embedding or options.get("max_norm") or options.get("scale_grad_by_freq"):
        return NotImplemented
    if not is_split(weight, axis):
        return SplitTensor(func(ids.local, shared(weight, axis), **options), ids.parts, axis)
    ids, parts = whole_of(ids), weight.parts
    if parts.dim == 1:
        return SplitTensor(func(ids, weight.local, **options), parts.at(ids.ndim), axis)
    if parts.repeats > 1:
        return NotImplemented
    start, padding = sum(parts.sizes[: axis.rank]), options.get("padding_idx")
    rows = range(start, start + parts.sizes[axis.rank])
    is_own = padding is not None and padding % parts.length in rows
    options["padding_idx"] = padding % parts.length - start if is_own else None
    # An id that no rank has stays out of range, so that the lookup fails as it should.
    elsewhere = ((ids < start) | (ids >= rows.stop)) & (ids >= 0) & (ids < parts.length)
    found = func((ids - start).masked_fill(elsewhere, 0), weight.local, **options)
    return axis.add_up(found.masked_fill(elsewhere[..., None], 0))
