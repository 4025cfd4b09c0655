"""What one call of a module leaves for the code after it, so that a later stage can skip the call.

That is its output, and what it has put in attributes, in the containers among its arguments, and in
the lists that a Hugging Face model records.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn

from metaopt.plugin import recorded_outputs, tensors_in

Key = int | str
"""An argument's position or name."""
Attribute = tuple[str, str]
"""The name of a module inside the one that is called, and that of its attribute."""

Container = list[Any] | MutableMapping[Any, Any]


class Value(NamedTuple):
    """Names one tensor of a call's `Effects`, alike on all ranks."""

    module: str
    call: int
    """Which of that module's calls in one forward pass."""
    tensor: int


class Effects(NamedTuple):
    output: Any
    attributes: dict[Attribute, Any]
    containers: dict[Key, Any]
    """The new contents of those that it has changed."""
    recorded: dict[str, list[Any]]

    def repeat(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Do what the call did, and return its output."""
        for (name, attribute), value in self.attributes.items():
            vars(module.get_submodule(name))[attribute] = value
        for key, container in containers_in(args, kwargs):
            if key in self.containers:
                refill(container, self.containers[key])
        for key, entries in recorded_outputs().items():
            entries += self.recorded.get(key, ())
        return self.output


class Watch:
    """Is made before a call. With no `attributes`, it finds out which ones the call sets."""

    def __init__(
        self, module: nn.Module, args: Any, kwargs: Any, attributes: Collection[Attribute] | None
    ) -> None:
        self._module, self._attributes = module, attributes
        self._before = dict(_tensor_attributes(module)) if attributes is None else {}
        self._containers = [(k, each, contents(each)) for k, each in containers_in(args, kwargs)]
        self._recorded = {key: len(entries) for key, entries in recorded_outputs().items()}

    def effects(self, output: Any) -> Effects:
        if self._attributes is None:
            found = _tensor_attributes(self._module)
            attributes = {key: each for key, each in found if self._before.get(key) is not each}
        else:
            holders = {key: vars(self._module.get_submodule(key[0])) for key in self._attributes}
            attributes = {key: own[key[1]] for key, own in holders.items() if key[1] in own}
        containers = {
            key: contents(container)
            for key, container, before in self._containers
            if _identities(contents(container)) != _identities(before)
        }
        added = {
            key: each[self._recorded.get(key, 0) :] for key, each in recorded_outputs().items()
        }
        return Effects(output, attributes, containers, {k: new for k, new in added.items() if new})


def containers_in(args: Any, kwargs: Any) -> Iterator[tuple[Key, Container]]:
    for key, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, list | MutableMapping) and not hasattr(value, "__dataclass_fields__"):
            yield key, value


def contents(container: Container) -> Any:
    return list(container) if isinstance(container, list) else dict(container)


def refill(container: Any, new: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(new)


def _identities(items: Any) -> list[Any]:
    return [(k, id(v)) for k, v in (enumerate(items) if isinstance(items, list) else items.items())]


def _tensor_attributes(module: nn.Module) -> Iterator[tuple[Attribute, Any]]:
    """Where a module may keep a value for the loss, as a router does its auxiliary loss."""
    for name, inner in module.named_modules():
        for key, value in vars(inner).items():
            is_own = key not in vars(_BARE) and isinstance(
                value, torch.Tensor | tuple | list | dict
            )
            if is_own and tensors_in(value):
                yield (name, key), value


_BARE = nn.Module()
