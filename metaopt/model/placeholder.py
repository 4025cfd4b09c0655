"""A tensor whose values are on another rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.model.running import refuse_unseen_function

aten = torch.ops.aten

_METADATA = {
    *("__get__", "__set__", "__hash__", "__len__", "size", "dim", "ndimension", "numel"),
    *("nelement", "stride", "storage_offset", "element_size", "is_contiguous"),
    *("is_floating_point", "is_complex", "is_inference", "get_device"),
}
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}
"""Attributes that hold values."""


class MissingValues(MetaoptError):
    """A placeholder's values were needed."""

    origins: frozenset[Any] = frozenset()
    """Those of the placeholder."""


class Placeholder(torch_private.HollowTensor):
    """Has a shape, a dtype and a device, so code that asks for no more runs on it.

    What is computed from one is a placeholder too, an edit does nothing, and to read a value is an
    error. Once `fetch` returns a tensor, operations see that instead.
    """

    source: str
    """What the values are or come from, for messages."""
    origins: frozenset[Any] = frozenset()
    """Names, of its maker's choice, for the values from which it could be computed."""
    fetch: Callable[[], torch.Tensor | None] | None = None
    """Is called for each operation that needs the values."""

    def __new__(cls, like: torch.Tensor, device: torch.device, source: str) -> Placeholder:
        placeholder = super().__new__(cls, like, device)
        placeholder.source = source
        return placeholder

    def __init__(self, *_: Any) -> None:
        pass

    @staticmethod
    def resolve(tensor: torch.Tensor) -> torch.Tensor:
        """The values of a placeholder, if they can be had. Any other tensor stays as it is."""
        fetch = tensor.fetch if isinstance(tensor, Placeholder) else None
        if fetch is None or (values := fetch()) is None:
            return tensor
        if values.requires_grad:
            refuse_unseen_function()
        return values

    def refuse(self, use: str, origins: frozenset[Any] = frozenset()) -> NoReturn:
        """Raise `MissingValues`, which says where the values are. `use` is what needs them."""
        error = MissingValues(
            f"{use} needs values that come from {self.source}, which another stage of the pipeline "
            "holds. A stage gets what it needed in the first batch of each form, so choose other "
            "split_points. If a hook collects them in a list, empty that as forward starts. "
            "To read weights, use metaopt.gathered or metaopt.full_state_dict."
        )
        error.origins = self.origins | origins
        raise error

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a placeholder from {self.source}, {self.dtype} {tuple(self.shape)}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse("Pickling")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self.refuse("Copying")

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _METADATA or (name == "__get__" and _attribute_of(func) in _VIEWS):
            given = torch_private.tensor_leaves((args, kwargs))
            values = {id(tensor): cls.resolve(tensor) for tensor in given}
            if any(values[id(tensor)] is not tensor for tensor in given):
                args, kwargs = torch_private.map_leaves(
                    lambda leaf: values.get(id(leaf), leaf), (args, kwargs)
                )
                return func(*args, **kwargs)
            if name in ("tolist", "numpy", "__array__"):
                args[0].refuse(name)
        with torch_private.without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, given = kwargs or {}, torch_private.tensor_leaves((args, kwargs))
        first, *others = (tensor for tensor in given if isinstance(tensor, Placeholder))
        origins = first.origins.union(*(other.origins for other in others))
        if written := torch_private.written_by(op, args, kwargs):
            if not all(isinstance(tensor, Placeholder) for tensor in written):
                first.refuse(f"{op}, in place,", origins)
            return None if isinstance(args[0], list) else written[0]
        device = kwargs.get("device") or first.device
        args, kwargs = torch_private.map_leaves(_on_meta, (args, kwargs))
        if op.overloadpacket in torch_private.READ_NO_VALUES:
            return op(*args, **kwargs | {"device": device})
        try:
            result = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except (NotImplementedError, RuntimeError):  # Its result depends on the values.
            first.refuse(str(op), origins)

        def wrap(leaf: Any) -> Any:
            if torch.is_tensor(leaf):
                leaf = Placeholder(leaf, device, first.source)
                leaf.origins = origins
            return leaf

        return torch_private.map_leaves(wrap, result)


def _attribute_of(getter: Any) -> str | None:
    return getattr(getter.__self__, "__name__", None)


def _on_meta(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
