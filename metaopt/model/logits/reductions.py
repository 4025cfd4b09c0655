"""Rules for what takes a few numbers from each position's logits. These run in chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from metaopt import torch_private
from metaopt.model.logits.lazy import Lazy
from metaopt.model.logits.tensor import Logits, in_this_precision
from metaopt.model.split.losses import reduced
from metaopt.model.split.tensor import name_of, whole_of


def _reducer(x: Logits, func: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Takes indices into `x.positions`, and gives `func` of the values that `x` has there now."""
    formula, run, has_graph = x.formula, in_this_precision(func, x.device), x.has_graph
    projection, positions = x.projection, x.positions.flatten()

    def reduce(chosen: torch.Tensor | slice, *others: torch.Tensor) -> torch.Tensor:
        with torch.set_grad_enabled(has_graph and torch.is_grad_enabled()):
            return projection.reduce(
                positions[chosen],
                lambda logits, *own: run(formula(logits), *own),
                *(other[chosen] for other in others),
            )

    return reduce


def _only_where(
    needed: torch.Tensor, reduce: Callable[..., torch.Tensor], other: torch.Tensor, count: int
) -> torch.Tensor:
    """At `count` positions, which are the `needed` ones first. The rest get zeros."""
    chosen = needed.argsort(descending=True, stable=True)[: max(count, 1)]
    values = reduce(chosen, other)
    return values.new_zeros(len(needed), *values.shape[1:]).index_copy(0, chosen, values)


@Logits.rule("cross_entropy nll_loss")
def _loss(
    func: Any, x: Any, target: Any, ignore_index: int = -100, reduction: str = "mean", **more: Any
) -> Any:
    if type(x) is not Logits or x.class_dim != 1 or target.shape != x.positions.shape:
        return NotImplemented
    if any(value is not None for key, value in more.items() if key != "label_smoothing"):
        return NotImplemented
    labels = whole_of(target).flatten()
    counted, bound = labels != ignore_index, x.projection.most_labels
    count = bound() if bound and ignore_index == -100 else int(counted.sum())
    each = functools.partial(func, ignore_index=ignore_index, reduction="none", **more)
    losses = _only_where(counted, _reducer(x, each), labels, count)
    if bound:  # A model that made up more labels than it was given must not go unnoticed.
        losses = losses * torch.where(counted.sum() > count, torch.nan, 1.0)
    loss = reduced(losses, counted, ignore_index, reduction)
    return loss.view(target.shape) if reduction == "none" else loss


@Logits.rule("logsumexp sum mean amax argmax")
def _over_classes(func: Any, x: Any, dim: Any = None, keepdim: bool = False, **more: Any) -> Any:
    if not x.is_class_dim(dim) or "axis" in more:
        return NotImplemented
    values = _reducer(x, lambda chunk: func(chunk, 1, **more))(slice(None))
    values = values.view(x.positions.shape)
    return values.unsqueeze(x.class_dim) if keepdim else values


@Logits.rule("gather take_along_dim")
def _gather(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    names = ("dim", "index") if name_of(func) == "gather" else ("indices", "dim")
    given = dict(zip(names, args, strict=False)) | kwargs
    if type(x) is not Logits or given.keys() != set(names) or not x.is_class_dim(given.pop("dim")):
        return NotImplemented
    index = whole_of(*given.values())
    if x.class_dim != x.ndim - 1 or index.shape[:-1] != x.positions.shape or not index.numel():
        return NotImplemented
    reduce = _reducer(x, lambda chunk, own: chunk.gather(1, own))
    return Chosen(x, index.shape, reduce, index.flatten(0, -2).clone())


class Chosen(Lazy):
    """The values of chosen tokens. If a mask is the first thing to meet them, it says where."""

    rules: ClassVar[dict[str, Callable[..., Any]]] = {}

    _reduce: Callable[..., torch.Tensor]
    _index: torch.Tensor
    _source: Chosen | None = None
    """The tensor that this one is a view of."""

    def __new__(
        cls, like: Lazy, shape: torch.Size, reduce: Callable[..., Any], index: torch.Tensor
    ) -> Chosen:
        tensor: Chosen = torch_private.new_hollow(cls, shape, like.dtype, like.device)
        tensor._reduce, tensor._index = reduce, index
        tensor.has_graph = like.has_graph and torch.is_grad_enabled()
        return tensor

    @property
    def is_computed(self) -> bool:
        return super().is_computed or (self._source is not None and self._source.is_computed)

    def compute(self) -> torch.Tensor:
        if self._source is not None:
            return self._source.joined().view(self.shape)
        return self._reduce(slice(None), self._index).view(self.shape)

    def only_where(self, needed: torch.Tensor) -> torch.Tensor:
        needed = needed.expand(self.shape).reshape(self._index.shape).any(1)
        with torch.set_grad_enabled(self.has_graph and torch.is_grad_enabled()):
            values = _only_where(needed, self._reduce, self._index, int(needed.sum()))
        return values.view(self.shape)

    def can_be_masked_by(self, mask: Any) -> bool:
        is_constant = type(mask) is torch.Tensor and mask.ndim and not mask.requires_grad
        return bool(is_constant) and torch.broadcast_shapes(mask.shape, self.shape) == self.shape


@Chosen.rule("squeeze view reshape flatten __getitem__")
def _reshape(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Chosen:
        return NotImplemented
    if name_of(func) == "__getitem__":
        (index,) = args
        if x.can_be_masked_by(index) and index.dtype == torch.bool and index.shape == x.shape:
            return x.only_where(index)[index]
        if not (type(index) is tuple and [*map(type, index)] == [type(...), int]):
            return NotImplemented
    like = func(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    if (like.numel(), like.dtype) != (x.numel(), x.dtype):
        return NotImplemented
    view = Chosen(x, like.shape, x._reduce, x._index)
    view._source = x
    return view


@Chosen.rule("mul multiply __mul__ __rmul__")
def _multiply(func: Any, *operands: Any, **more: Any) -> Any:
    if more or len(operands) != 2:
        return NotImplemented
    x, mask = operands if type(operands[0]) is Chosen else operands[::-1]
    return x.only_where(mask != 0) * mask if x.can_be_masked_by(mask) else NotImplemented


@Chosen.rule("masked_fill")
def _masked_fill(func: Any, x: Any, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not (type(x) is Chosen and x.can_be_masked_by(mask)):
        return NotImplemented
    return func(x.only_where(~mask), mask, *args, **kwargs)
