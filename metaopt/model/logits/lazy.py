"""A tensor whose values are computed when an operation first needs them all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from metaopt import torch_private
from metaopt.model.running import refuse_unseen_function
from metaopt.model.saved import keep_saved
from metaopt.model.split.tensor import OF_THE_FORM, Followed, followed_in, name_of, replaced

_OF_THE_FORM = OF_THE_FORM - {"stride", "storage_offset", "_base", "_is_view"}


class Lazy(Followed, torch_private.HollowTensor):
    """An operation that has a rule may do without the values. Any other gets them, and keeps them.

    So a missing rule costs only time and memory.
    """

    is_lazy = True
    rules: ClassVar[dict[str, Callable[..., Any]]]
    """By the operation's name. Each gets the operation and its arguments, and may decline."""
    has_graph: bool
    """Whether the values will need a gradient."""
    _whole: torch.Tensor | None = None

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def rule(cls, names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def register(function: Callable[..., Any]) -> Callable[..., Any]:
            cls.rules.update(dict.fromkeys(names.split(), function))
            return function

        return register

    @property
    def is_computed(self) -> bool:
        return self._whole is not None

    def compute(self) -> torch.Tensor:
        raise NotImplementedError

    def joined(self) -> torch.Tensor:
        """The values, as they would have been had they been computed at once."""
        if self._whole is None:
            with torch.inference_mode(False), torch.set_grad_enabled(self.has_graph), _unhooked():
                self._whole = self.compute()
        return self._whole

    resolved = joined

    def store(self, whole: torch.Tensor) -> None:
        """An edit of what `joined` gave is in place already."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.joined().__reduce_ex__(protocol)

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _OF_THE_FORM:
            with torch_private.without_subclass_functions():
                return func(*args, **kwargs)
        lazy = [each for each in followed_in(args, kwargs) if isinstance(each, Lazy)]
        if any(each.has_graph for each in lazy):
            refuse_unseen_function()
        if args and not any(each.is_computed for each in lazy) and "out" not in kwargs:
            if name == "requires_grad":
                return args[0].has_graph
            rule = cls.rules.get(name)
            if rule and (result := rule(func, *args, **kwargs)) is not NotImplemented:
                return result
        args, kwargs = replaced(_values_of, args, kwargs)
        return func(*args, **kwargs)

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = torch_private.map_leaves(_values_of, (args, kwargs or {}))
        return op(*args, **kwargs)


def _values_of(value: Any) -> Any:
    return value.joined() if isinstance(value, Lazy) else value


def _unhooked() -> contextlib.AbstractContextManager[Any]:
    """A checkpoint around the first read would miss the saved tensors in its second run."""
    if torch_private.saved_tensors_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(*keep_saved())
