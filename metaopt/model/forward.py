"""Changes how a module's forward runs, and leaves the module the object that it was."""

from __future__ import annotations

import contextlib
import copy
import copyreg
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.model.chain import Wrapper, install, uninstall

_FRAMEWORKS = r"(torch|lightning|pytorch_lightning|peft|huggingface_hub|transformers(?!\.models))\b"


class WrappedForward(Wrapper):
    """Takes the place of `module.forward`, or of another method.

    Override `__call__`, and call `self.__wrapped__` there. A later `compose` takes it off again.
    It is an object and not a closure, so that a copy of the model runs its own weights.
    """

    method = "forward"
    """The name of the method whose place it takes."""
    slot = "plugin"
    """Its place among the module's other wrappers: one of `SLOTS`."""
    toggle = ""
    """The name under which the plan shows it. By default, that of its class."""

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.module = module
        """The one whose forward this is."""
        self.method = method
        install(self, module, method)  # `inspect.signature` follows the name `__wrapped__`.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__code__":  # `torch.export` reads it.
            return self.__wrapped__.__code__
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def remove(self) -> None:
        """Take it off the module. The other wrappers stay."""
        uninstall(self, self.module, self.method)

    def without(self, *names: str) -> Any:
        """For `__reduce_ex__`: a copy that lacks these attributes, and only passes calls on."""
        state = {name: value for name, value in vars(self).items() if name not in names}
        state["slot"] = self.slot
        return copyreg._reconstructor, (WrappedForward, object, None), state  # type: ignore[attr-defined]


def prepare_to_compile(block: nn.Module) -> None:
    """Let blocks that are alike share compiled code, though layers inside them are wrapped.

    `torch.compile` tells one callable object from another, but takes their methods for the same.
    """
    for layer in list(block.modules())[1:]:
        if isinstance(wrapper := vars(layer).get("forward"), WrappedForward):
            vars(layer)["forward"] = wrapper.__call__


def own_methods(module: nn.Module) -> list[str]:
    """`generate`, and the public methods that a model adds to its framework's, such as `encode`."""
    own, inherited = set[str](), set[str]()
    for base in type(module).__mro__:
        is_frameworks = re.match(_FRAMEWORKS, base.__module__)
        methods = (name for name, value in vars(base).items() if inspect.isfunction(value))
        (inherited if is_frameworks else own).update(name for name in methods if name[0] != "_")
    names = (own - inherited - {"forward"}) | (inherited & {"generate"})
    return sorted(name for name in names if callable(getattr(module, name)))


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
