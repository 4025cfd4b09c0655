"""Lazy logits, and the rules for their views and for what treats each position by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from metaopt import torch_private
from metaopt.model.logits.lazy import Lazy
from metaopt.model.logits.projection import Projection
from metaopt.model.split.elementwise import ELEMENTWISE
from metaopt.model.split.tensor import is_edit, name_of, whole_of

Formula = Callable[[torch.Tensor], torch.Tensor]
"""From the head's output at some positions, one row for each, to a tensor's values there."""


class Logits(Lazy):
    """Stands for the output of a head, or for what has been made of it position by position."""

    rules: ClassVar[dict[str, Callable[..., Any]]] = {}

    projection: Projection
    positions: torch.Tensor
    """In this tensor's shape without the classes: the position from which each vector comes."""
    class_dim: int
    _formula: Formula
    _source: Logits | None = None
    """The tensor that this one is a view of, so that an edit of either shows in both."""
    _view_of_source: Formula

    def __new__(
        cls,
        projection: Projection,
        positions: torch.Tensor,
        class_dim: int,
        formula: Formula,
        has_graph: bool,
    ) -> Logits:
        with torch.no_grad():
            none = formula(projection.hidden.new_empty(0, projection.shape[-1]))
        shape = list(positions.shape)
        shape.insert(class_dim, none.shape[1])
        tensor: Logits = torch_private.new_hollow(cls, shape, none.dtype, none.device)
        tensor.projection, tensor.positions, tensor.class_dim = projection, positions, class_dim
        tensor._formula, tensor.has_graph = formula, has_graph
        return tensor

    @classmethod
    def of(cls, projection: Projection) -> Logits:
        hidden, shape = projection.hidden, projection.shape[:-1]
        positions = torch.arange(len(hidden), device=hidden.device).view(shape)
        return cls(projection, positions, len(shape), lambda logits: logits, projection.has_graph)

    @property
    def formula(self) -> Formula:
        """As it is now. A later edit does not change it."""
        if self._source is None:
            return self._formula
        base, own = self._source.formula, self._formula
        return lambda logits: own(base(logits))

    @property
    def is_computed(self) -> bool:
        return super().is_computed or (self._source is not None and self._source.is_computed)

    def compute(self) -> torch.Tensor:
        if self._source is not None:
            return self._view_of_source(self._source.joined())
        hidden = self.projection.hidden.index_select(0, self.positions.flatten())
        values = whole_of(self._formula(self.projection.logits(hidden)))
        return values.unflatten(0, self.positions.shape).movedim(-1, self.class_dim)  # type: ignore[no-any-return]

    def is_class_dim(self, dim: Any) -> bool:
        return isinstance(dim, int) and dim in (self.class_dim, self.class_dim - self.ndim)

    def derived(self, formula: Formula, positions: torch.Tensor | None = None) -> Logits:
        """A new tensor. With other `positions`, its classes come last."""
        has_graph = self.has_graph and torch.is_grad_enabled()
        formula = formula if has_graph else _detached(formula)
        if positions is None:
            return Logits(self.projection, self.positions, self.class_dim, formula, has_graph)
        return Logits(self.projection, positions, positions.ndim, formula, has_graph)

    def viewed(
        self, view: Formula, positions: torch.Tensor, class_dim: int, classes: slice | None = None
    ) -> Logits:
        def own(values: torch.Tensor) -> torch.Tensor:
            return values if classes is None else values[:, classes]

        base, has_graph = self.formula, self.has_graph and torch.is_grad_enabled()
        tensor = Logits(self.projection, positions, class_dim, lambda x: own(base(x)), has_graph)
        tensor._source, tensor._view_of_source = self, view
        tensor._formula = own if has_graph else _detached(own)
        return tensor


def _detached(formula: Formula) -> Formula:
    return lambda logits: formula(logits).detach()


def in_this_precision(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Whenever it is called, it runs under the autocast that is in force now."""
    state = (
        device.type,
        torch.get_autocast_dtype(device.type),
        torch.is_autocast_enabled(device.type),
    )

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(*state):
            return function(*args, **kwargs)

    return run


# Each position by itself


@Logits.rule(" ".join(ELEMENTWISE - {"copy_", "where"}))
def _elementwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    """With numbers, and with other values that come from the same logits."""
    x, given = next((a for a in args if type(a) is Logits), None), (*args, *kwargs.values())

    def fits(arg: Any) -> bool:
        if type(arg) is not Logits:
            return not isinstance(arg, torch.Tensor)
        return x is not None and arg.positions is x.positions and arg.shape == x.shape

    edits = is_edit(name_of(func), kwargs)
    if x is None or not all(map(fits, given)) or any(map(torch.is_tensor, kwargs.values())):
        return NotImplemented
    if edits and (
        x is not args[0] or x._source is not None or x.has_graph > torch.is_grad_enabled()
    ):
        return NotImplemented
    run = in_this_precision(functools.partial(func, **kwargs), x.device)
    operands = [arg.formula if type(arg) is Logits else arg for arg in args]

    def formula(logits: torch.Tensor) -> Any:
        first, *others = (each(logits) if callable(each) else each for each in operands)
        return run(first.clone() if edits else first, *others)

    if edits:
        x._formula = formula
        return x
    leader = next((arg for arg in args if type(arg) is Logits and arg.has_graph), x)
    return leader.derived(formula)


@Logits.rule("to type type_as float double half bfloat16")
def _cast(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Logits or not all(_is_plain(each) for each in (*args, *kwargs.values())):
        return NotImplemented
    none = torch.empty(0, dtype=x.dtype, device=x.device)
    if (cast := func(none, *args, **kwargs)) is none:
        return x
    if not (torch.is_tensor(cast) and cast.device == x.device and cast.is_floating_point()):
        return NotImplemented
    earlier, dtype = x.formula, cast.dtype
    return x.derived(lambda logits: earlier(logits).to(dtype))


@Logits.rule("softmax log_softmax")
def _normalise(func: Any, x: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not x.is_class_dim(dim):
        return NotImplemented
    earlier, run = x.formula, in_this_precision(func, x.device)
    return x.derived(lambda logits: run(earlier(logits), 1, *args, **kwargs))


@Logits.rule("contiguous clone")
def _copy(func: Any, x: Logits, **options: Any) -> Any:
    if options or x.class_dim != x.ndim - 1:
        return NotImplemented
    is_whole = x.shape[-1] == x.projection.shape[-1] or x._source is None
    if name_of(func) == "contiguous" and is_whole and x.positions.is_contiguous():
        return x
    return x.derived(x.formula, x.positions.contiguous())


@Logits.rule("detach data")
def _detach(func: Any, x: Logits) -> Any:
    with torch.no_grad():
        return x.viewed(torch.Tensor.detach, x.positions, x.class_dim)


# Views


@Logits.rule("transpose swapaxes permute movedim narrow select squeeze unsqueeze mT")
@Logits.rule("unbind split chunk")
def _view(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The view is taken of two tensors with next to no memory: the classes, and the positions."""
    if type(x) is not Logits or (count := x.shape[x.class_dim]) < 2 or not x.numel():
        return NotImplemented
    strides = [int(dim == x.class_dim) for dim in range(x.ndim)]
    classes = func(torch.empty_strided(x.shape, strides, device="meta"), *args, **kwargs)
    positions = func(x.positions.unsqueeze(x.class_dim).expand(x.shape), *args, **kwargs)

    def one(classes: torch.Tensor, positions: torch.Tensor, index: int | None = None) -> Any:
        def view(whole: torch.Tensor) -> Any:
            views = func(whole, *args, **kwargs)
            return views if index is None else views[index]

        dims = [d for d in range(classes.ndim) if classes.stride(d) == 1 and classes.shape[d] > 1]
        if len(dims) != 1 or classes.ndim == 1:
            return NotImplemented
        start, length = int(classes.storage_offset()), classes.shape[dims[0]]
        own = None if length == count else slice(start, start + length)
        return x.viewed(view, positions.select(dims[0], 0), dims[0], own)

    if isinstance(classes, torch.Tensor):
        return one(classes, positions)
    views = tuple(map(one, classes, positions, range(len(classes))))
    return NotImplemented if any(view is NotImplemented for view in views) else views


@Logits.rule("__getitem__")
def _index(func: Any, x: Any, index: Any) -> Any:
    items = index if type(index) is tuple else (index,)
    if all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return _view(func, x, index)
    if type(x) is not Logits or x.class_dim != x.ndim - 1 or not all(map(_is_plain, items)):
        return NotImplemented
    if not all(type(item) in (int, slice, torch.Tensor) for item in items):
        return NotImplemented
    is_mask = [torch.is_tensor(item) and item.dtype in (torch.bool, torch.uint8) for item in items]
    dims = sum(item.ndim if mask else 1 for item, mask in zip(items, is_mask, strict=True))
    if dims == x.ndim and type(items[-1]) is slice and items[-1] == slice(None):
        items, dims = items[:-1], dims - 1
    if dims >= x.ndim or not any(torch.is_tensor(item) and item.ndim for item in items):
        return NotImplemented
    positions = x.positions[items]
    return x.derived(x.formula, positions) if positions.ndim else NotImplemented


@Logits.rule("view reshape flatten unflatten")
def _reshape(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    like = func(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    keeps_classes = x.class_dim == x.ndim - 1 and like.shape[-1] == x.shape[-1]
    if not (keeps_classes and like.dtype == x.dtype and like.ndim > 1):
        return NotImplemented
    positions = x.positions.reshape(like.shape[:-1])
    if torch_private.storage_identity(positions) != torch_private.storage_identity(x.positions):
        return x.derived(x.formula, positions)
    return x.viewed(lambda whole: whole.reshape(like.shape), positions, positions.ndim)


def _is_plain(value: object) -> bool:
    return not isinstance(value, torch.Tensor) or type(value) in (torch.Tensor, torch.nn.Parameter)
