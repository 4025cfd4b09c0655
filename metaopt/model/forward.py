"""Changes how a module's forward runs, and leaves the module the object that it was."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private


class WrappedForward:
    """Takes the place of `module.forward`.

    Override `__call__`, and call `self.__wrapped__` there. A later `compose` takes it off again.
    It is an object and not a closure, so that a copy of the model runs its own weights.
    """

    def __init__(self, module: nn.Module) -> None:
        self.__wrapped__ = module.forward  # `inspect.signature` follows this name.
        self.module = module
        """The one whose forward this is."""
        self.was_attribute = "forward" in vars(module)
        module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def unwrap_forwards(model: nn.Module) -> None:
    """Take off what an earlier `compose` put on."""
    for module in model.modules():
        while isinstance(wrapper := vars(module).get("forward"), WrappedForward):
            if wrapper.was_attribute:
                module.forward = wrapper.__wrapped__
            else:
                del vars(module)["forward"]


def entry_points(model: nn.Module) -> list[nn.Module]:
    """The model itself or, where it is a mere container with no forward, its members."""
    if "forward" in vars(model) or type(model).forward is not nn.Module.forward:
        return [model]
    return [module for child in model.children() for module in entry_points(child)]


@contextlib.contextmanager
def substituted(module: nn.Module, tensors: Mapping[str, torch.Tensor | None]) -> Iterator[None]:
    """Inside, a module has these tensors in the place of its own parameters of those names."""
    table = torch_private.tensor_tables(module)[0]
    originals = {name: table[name] for name in tensors}
    table.update(tensors)
    try:
        yield
    finally:
        table.update(originals)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in tuples, lists, dicts and dataclasses."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Apply `function` to the tensors in tuples, lists, dicts and dataclasses."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return function(leaf)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                value = map_tensors(function, getattr(leaf, field.name))
                object.__setattr__(leaf, field.name, value)  # It may be frozen.
        return leaf

    return torch_private.map_leaves(visit, tree)
