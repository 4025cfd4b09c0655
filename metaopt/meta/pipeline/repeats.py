"""A stage repeats the code in front of its first block. That keeps only an ordinary gradient.

The two runs each pass on their share of the gradient, and the shares add up. A hook or a custom
autograd function would see only a share, and would add twice what it adds by itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from metaopt import torch_private


class Repeated:
    """In a trial run, what autograd records of the code that a stage repeats."""

    def __init__(self) -> None:
        self._positions, self._hooked = range(0), set[Any]()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Until the stage takes over."""
        start = torch_private.graph_position()
        with torch_private.noting_tensor_hooks(lambda tensor: self._hooked.add(tensor.grad_fn)):
            yield
        self._positions = range(start, torch_private.graph_position())

    def find_unusual(self, results: Iterable[torch.Tensor]) -> str | None:
        """A hook or a custom function of that code, through which the results' gradient passes."""
        nodes: list[Any] = [tensor.grad_fn for tensor in results if tensor.grad_fn is not None]
        seen = {None, *nodes}
        for node in nodes if self._positions else ():
            function, position = torch_private.function_and_position(node)
            if node in self._hooked:
                return "a hook on a tensor"
            if position in self._positions and not _is_linear(function):
                return f"the autograd function {node.name().removesuffix('Backward')}"
            following = {each for each, _ in node.next_functions} - seen
            seen |= following
            nodes += following
        return None


def _is_linear(function: type | None) -> bool:
    return function is None or function.__module__.partition(".")[0] in ("torch", "metaopt")
