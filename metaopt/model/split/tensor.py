"""Tensors of which each rank has a part, and which behave as whole ones.

Every operation on one is followed. If a rule says how it runs on the parts, it does. Any other
gathers the tensor first. So a result is one process's by construction, whatever the precision, the
weights or the batch, and a missing rule costs only time and memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.model.placeholder import Placeholder
from metaopt.model.running import refuse_unseen_function
from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.layout import Layout
from metaopt.model.split.whole import WholeTensor

Rule = TypeVar("Rule", bound=Callable[..., Any])
View = Callable[[torch.Tensor], torch.Tensor]

RULES: dict[str, Callable[..., Any]] = {}
"""By the operation's name. Each gets the axis, the operation and its arguments.

A rule returns `NotImplemented` to have the arguments gathered. It must decide from what all ranks
know alike. It must leave no rank an empty part, and the parts laid out alike in memory.
"""

OF_THE_FORM = {
    *("__hash__", "__len__", "device", "dim", "dtype", "element_size", "get_device", "is_complex"),
    *("is_cpu", "is_cuda", "is_floating_point", "is_meta", "is_mkldnn", "is_mps", "is_nested"),
    *("is_quantized", "is_sparse", "is_xla", "is_xpu", "itemsize", "layout", "names", "nbytes"),
    *("ndim", "ndimension", "nelement", "numel", "result_type", "shape", "size", "storage_offset"),
    *("stride", "is_conj", "is_neg", "is_inference", "is_pinned", "is_signed", "_base", "_is_view"),
}
"""The operations that read no values."""

_TAKE_A_FORM = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
"""Those that read no values of their second argument."""


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Followed:
    """What a split tensor, a view of one and a split parameter have in common."""

    is_lazy = False
    """Whether it only waits to be computed, as the logits of `fused_loss` do."""

    def resolved(self) -> Any:
        """A `SplitTensor` or a plain tensor with its values, for an operation to read."""
        raise NotImplementedError

    def source(self) -> tuple[Followed, View | None]:
        """The tensor that has its memory, and the view of that which it is."""
        return self, None

    def joined(self) -> torch.Tensor:
        """Collective. Its whole values, as a plain tensor."""
        raise NotImplementedError

    def store(self, whole: torch.Tensor) -> None:
        """Keep this rank's part of these values."""
        raise NotImplementedError

    def full_tensor(self, **_: Any) -> torch.Tensor:
        """Collective. The whole values, as a plain tensor."""
        return whole_of(self)  # type: ignore[no-any-return]


class _Memory:
    """What a split tensor shares with its views."""

    def __init__(self, is_weight: bool) -> None:
        self.edits, self.is_weight = 0, is_weight


class _Hollow(Followed, torch_private.HollowTensor):
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a split tensor, {self.dtype} {tuple(self.shape)}>"

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return follow(func, args, kwargs or {})

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        refuse(str(op))


class SplitTensor(_Hollow):
    """Has the shape of the whole tensor, and holds `local`, which is this rank's part.

    Using it is collective. Its `local` may be split again, along the tensor axis.
    """

    local: torch.Tensor
    """This rank's part."""
    parts: Layout
    axis: SplitAxis
    memory: _Memory
    _shape: torch.Size
    _joined: tuple[object, torch.Tensor] | None = None

    def __new__(
        cls, local: torch.Tensor, parts: Layout, axis: SplitAxis, is_weight: bool = False
    ) -> SplitTensor:
        shape = list(local.shape)
        shape[parts.dim] = parts.length
        tensor: SplitTensor = torch_private.new_hollow(cls, shape, local.dtype, local.device)
        tensor.local, tensor.parts, tensor.axis = local, parts, axis
        tensor._shape, tensor.memory = torch.Size(shape), _Memory(is_weight)
        return tensor

    @classmethod
    def cut(cls, whole: torch.Tensor, dim: int, axis: SplitAxis) -> SplitTensor:
        """Split a tensor that all ranks have. The result has memory of its own."""
        parts = Layout.even(dim, whole.shape[dim], axis.size)
        local = axis.cut(whole := whole_of(whole), parts)
        return cls(local.clone() if _is_alias(local, whole) else local, parts, axis)

    # Models ask for these so often that they go around `__torch_function__`.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._shape)

    def view_with(self, local: torch.Tensor, parts: Layout) -> SplitTensor:
        """The result of an operation on `self.local`, which may be a view of that."""
        result = SplitTensor(local, parts, self.axis, self.memory.is_weight)
        if _is_alias(local, self.local):
            result.memory = self.memory
        return result

    def whole_along(self, axis: str) -> torch.Tensor:
        """Collective. Gathered along the axis of that name. The context axis may still split it."""
        if self.axis.name == axis:
            return self.full_tensor()
        if not isinstance(self.local, SplitTensor):
            return self
        return SplitTensor(self.local.whole_along(axis), self.parts, self.axis)

    def resolved(self) -> SplitTensor:
        """Itself. A view of a split tensor has this method too, and gives what it stands for."""
        return self

    def joined(self) -> torch.Tensor:
        if self._joined is None or self._joined[0] != self.stamp():
            whole = self.axis.join(whole_of(self.local), self.parts)
            if torch.is_inference_mode_enabled():  # Only a normal tensor counts its edits.
                with torch.inference_mode(False), torch.no_grad():
                    whole = whole.clone()
            self._joined = self.stamp(), whole
        return self._joined[1]

    def store(self, whole: torch.Tensor) -> None:
        self.local.copy_(self.axis.cut(whole, self.parts))
        self.memory.edits += 1
        self._joined = self.stamp(), whole

    def stamp(self) -> object:
        """Changes when what was computed from it earlier no longer holds."""
        return self.memory.edits, torch.is_grad_enabled()


class _Indirect(_Hollow):
    """A view whose values are not in its source's memory, since they had to be gathered or moved.

    It is computed again once the source has changed, and an edit of it is made in the source.
    """

    _source: Followed
    _make_view: View
    _latest: tuple[object, torch.Tensor] | None

    def __new__(cls, base: Followed, view: View, values: torch.Tensor) -> _Indirect:
        tensor: _Indirect = torch_private.new_hollow(cls, values.shape, values.dtype, values.device)
        source, earlier = base.source()
        tensor._source = source
        tensor._make_view = view if earlier is None else lambda whole: view(earlier(whole))
        # An optimizer changes a parameter with no word to us.
        tensor._latest = (source.stamp(), values) if isinstance(source, SplitTensor) else None
        return tensor

    def source(self) -> tuple[Followed, View]:
        return self._source, self._make_view

    def resolved(self) -> Any:
        if self._latest is not None and self._latest[0] == self._source.stamp():  # type: ignore[attr-defined]
            values = self._latest[1]
        else:
            values = self._make_view(self._source.resolved())
        return values.resolved() if isinstance(values, Followed) else values


def follow(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operation of which some arguments are `Followed`."""
    if (name := name_of(func)) in OF_THE_FORM:
        with torch_private.without_subclass_functions():
            return func(*args, **kwargs)
    if torch_private.is_in_custom_forward() and _need_gradient(args, kwargs):
        refuse_unseen_function()
    if name in _TAKE_A_FORM and len(args) > 1 and isinstance(other := args[1], Followed):
        return _with_form_of(name, args[0], other, args[2:], kwargs)  # type: ignore[arg-type]
    if not args and (key := "query" if "query" in kwargs else "input") in kwargs:
        args, kwargs = (kwargs[key],), {k: value for k, value in kwargs.items() if k != key}
    if (run := RULES.get(name)) is None or not args or kwargs.get("out") is not None:
        return _on_wholes(func, args, kwargs)
    first, axis = args[0], None
    if is_edit(name, kwargs) and type(first) is not SplitTensor:
        return _on_wholes(func, args, kwargs)
    given, given_kwargs = args, kwargs
    leaves = followed_in(args, kwargs)
    if not all(type(leaf) is SplitTensor for leaf in leaves):
        args, kwargs = replaced(lambda leaf: leaf.resolved(), args, kwargs)
        leaves = followed_in(args, kwargs)
    for leaf in leaves:  # The context axis lies outside the tensor axis.
        axis = leaf.axis if axis is None or leaf.axis.name == "context" else axis
    result = func(*args, **kwargs) if axis is None else run(axis, func, *args, **kwargs)
    if result is NotImplemented:
        return _on_wholes(func, given, given_kwargs)
    if first is args[0] or not isinstance(first, Followed):
        return result
    return _keeping_views(result, first, args[0], func, given[1:], given_kwargs)


@functools.lru_cache(maxsize=4096)
def name_of(func: Any) -> str:
    """That of a function, a method or an attribute. An attribute's setter ends in `=`."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
    module = getattr(func, "__module__", None) or "torch"
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith("torch._ops")
    return name if is_torchs else f"{module}.{name}"


def is_edit(name: str, kwargs: dict[str, Any]) -> bool:
    if name[-1:] != "_":
        return bool(kwargs) and bool(kwargs.get("inplace"))
    return name[-2] != "_" or name == "__setitem__" or (name[2] == "i" and name != "__invert__")


def followed_in(args: Iterable[Any], kwargs: dict[str, Any]) -> list[Any]:
    """torch looks for tensors no deeper than one list."""
    found = []
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, Followed):
            found.append(arg)
        elif type(arg) in (list, tuple):
            found += [item for item in arg if isinstance(item, Followed)]
    return found


def replaced(
    function: Callable[[Any], Any], args: Iterable[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with `function` applied once to each that is `Followed`."""
    visit = functools.partial(_replaced_in, function, {})
    return list(map(visit, args)), {key: visit(value) for key, value in kwargs.items()}


def _replaced_in(function: Callable[[Any], Any], results: dict[int, Any], arg: Any) -> Any:
    """A closure that calls itself would be a reference cycle, and keep activations alive."""
    if isinstance(arg, Followed):
        if id(arg) not in results:
            results[id(arg)] = function(arg)
        return results[id(arg)]
    if type(arg) in (list, tuple):
        return type(arg)(_replaced_in(function, results, each) for each in arg)
    return arg


def is_split(tensor: Any, axis: SplitAxis) -> bool:
    """Two models, such as a teacher and a student, have an axis each over the same ranks."""
    return type(tensor) is SplitTensor and tensor.axis.group.ranks == axis.group.ranks


def whole_of(tensor: Any) -> Any:
    """Collective for a split tensor. Its values as a plain tensor. Anything else stays as it is."""
    if not isinstance(tensor, Followed):
        return Placeholder.resolve(tensor) if isinstance(tensor, Placeholder) else tensor
    source, view = tensor.source()
    return source.joined() if view is None else view(source.joined())


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a split activation, as a plain tensor. Any other stays as it is."""
    while isinstance(tensor, _Hollow):
        tensor = tensor.local if isinstance(tensor, SplitTensor) else tensor.resolved()
    return tensor


def part_of(tensor: Any, parts: Layout, axis: SplitAxis) -> torch.Tensor:
    """Collective. This rank's part under that layout, however the tensor is split now."""
    if is_split(tensor, axis) and tensor.parts.dim == parts.dim:
        if tensor.parts == parts:
            return tensor.local  # type: ignore[no-any-return]
        return axis.move(whole_of(tensor.local), tensor.parts, parts)
    return axis.cut(whole_of(tensor), parts)


def moved_view(tensor: SplitTensor, parts: Layout) -> torch.Tensor:
    """Collective. A view of the same values, of which the ranks have other parts."""
    values = tensor.view_with(part_of(tensor, parts, tensor.axis), parts)
    return copied_view(tensor, lambda whole: whole, values)


def copied_view(base: SplitTensor, view: View, values: SplitTensor) -> torch.Tensor:
    """Behaves as `view(base)`, whose `values` are at hand but lie in other memory."""
    return _Indirect(base, view, values)


def shared(tensor: Any, axis: SplitAxis) -> torch.Tensor:
    """Collective. All of a tensor, for each rank to use with its own part of another."""
    if type(tensor) is not SplitTensor:
        return axis.share(whole_of(tensor))
    if not is_split(tensor, axis):
        return tensor
    key, kept = (tensor.stamp(), "shared"), tensor._joined
    if kept is None or kept[0] != key:
        kept = tensor._joined = key, axis.join(whole_of(tensor.local), tensor.parts, is_shared=True)
    return kept[1]


def refuse(use: str) -> NoReturn:
    raise MetaoptError(
        f"{use} can't take a tensor of which each rank has a part. Give it tensor.full_tensor()."
    )


def _need_gradient(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    for tensor in followed_in(args, kwargs):
        while isinstance(tensor, _Hollow):
            tensor = tensor.local if isinstance(tensor, SplitTensor) else tensor.source()[0]
        if tensor.requires_grad:
            return True
    return False


def _with_form_of(name: str, first: Any, other: torch.Tensor, args: Any, kwargs: Any) -> Any:
    if name in ("to", "type_as"):
        return first.to(other.device, other.dtype, *args, **kwargs)
    return getattr(first, name.removesuffix("_as"))(other.shape)


def _on_wholes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Collective. Gather the arguments, run the operation, and keep what it has changed."""
    name, sources, uses = name_of(func), dict[int, torch.Tensor](), []
    if name.endswith("=") or name in ("data_ptr", "retain_grad", "grad"):
        refuse(f"`{name.rstrip('=')}`")

    def gather(tensor: Followed) -> torch.Tensor:
        source, view = tensor.source()
        if id(source) not in sources:
            sources[id(source)] = source.joined()
            if isinstance(source, SplitTensor):
                source.axis.note_gather(name.strip("_"))
        values = sources[id(source)] if view is None else view(sources[id(source)])
        uses.append((tensor, source, values, values.shape, torch_private.version(values)))
        return values

    whole_args, whole_kwargs = replaced(gather, args, kwargs)
    if not uses:
        refuse(name)
    result = func(*whole_args, **whole_kwargs)
    is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    for tensor, source, values, shape, version in uses:
        if values.shape != shape:
            refuse(name)
        if is_collective or torch_private.version(values) != version:
            source.store(sources[id(source)])
        if result is values:
            return tensor
    if args and isinstance(args[0], Followed):
        result = _keeping_views(result, args[0], whole_args[0], func, args[1:], kwargs)
    if type(result) is torch.Tensor and all(_is_weight(source) for _, source, *_ in uses):
        is_alone = len(torch_private.tensor_leaves((args, kwargs))) == len(uses)
        return result.as_subclass(WholeTensor) if is_alone else result
    return result


def _is_weight(source: Followed) -> bool:
    return not isinstance(source, SplitTensor) or source.memory.is_weight


def _keeping_views(
    result: Any, base: Followed, values: torch.Tensor, func: Any, args: Any, kwargs: Any
) -> Any:
    """`result` was computed from `values`, which stood for `base`. Its views become `base`'s."""
    if result is values:
        return base

    def keep(tensor: Any, index: int | None = None) -> Any:
        if not (isinstance(tensor, torch.Tensor) and _is_alias(tensor, values)):
            return tensor

        def view(whole: torch.Tensor) -> Any:
            views = func(whole, *args, **kwargs)
            return views if index is None else views[index]

        return _Indirect(base, view, tensor)

    if type(result) in (tuple, list):
        return type(result)(keep(tensor, index) for index, tensor in enumerate(result))
    return keep(result)


def _is_alias(one: torch.Tensor, other: torch.Tensor) -> bool:
    return _memory_of(one) == _memory_of(other)


def _memory_of(tensor: Any) -> object:
    while type(tensor) is _Indirect:
        tensor = tensor.source()[0]
    if type(tensor) is SplitTensor:
        return tensor.memory
    return id(tensor) if isinstance(tensor, Followed) else torch_private.storage_identity(tensor)


def keep_out_of_graphs() -> None:
    """Dynamo can't follow them, so it breaks the graph at each use."""
    torch_private.keep_out_of_graphs(SplitTensor)
    torch_private.keep_out_of_graphs(_Indirect)
