"""What the stages need from each other, and how trial runs find that out."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.meta.pipeline.caches import CachePath
from metaopt.meta.pipeline.calls import Attribute, Effects, Key, Value
from metaopt.meta.pipeline.loans import Loan
from metaopt.plugin import map_tensors


@dataclass
class Needs:
    loans: set[Loan] = field(default_factory=set)
    values: dict[Value, int] = field(default_factory=dict)
    """Each that goes past the first block of a stage, with the last stage that needs it."""
    attributes: dict[str, set[Attribute]] = field(default_factory=dict)
    """Those that a call of each module sets."""
    computed: dict[tuple[int, str], set[Key]] = field(default_factory=dict)
    """For a stage and its first block, the arguments that need not be sent."""
    cached: set[CachePath] = field(default_factory=set)
    """The tensors that one stage puts in a cache and a later one reads."""

    def add(self, other: Needs) -> bool:
        """Returns whether anything was lacking."""
        lacks = not (other.loans <= self.loans and other.cached <= self.cached)
        self.loans |= other.loans
        self.cached |= other.cached
        for value, stage in other.values.items():
            lacks |= stage > self.values.get(value, 0)
            self.values[value] = max(stage, self.values.get(value, 0))
        for name, attributes in other.attributes.items():
            self.attributes.setdefault(name, set()).update(attributes)
        for key, computed in other.computed.items():
            self.computed[key] = self.computed.get(key, computed) & computed
        return lacks


class Findings:
    """What one trial run shows on this rank."""

    def __init__(self) -> None:
        self.needs = Needs()
        self._calls: list[tuple[str, range, set[int]]] = []
        self._attributes: list[tuple[dict[str, Any], str]] = []

    def note_call(
        self, name: str, module: nn.Module, effects: Effects, start: int, results: Iterable[Any]
    ) -> None:
        """`start` was autograd's position before the call, and `results` are of its `effects`."""
        self.needs.attributes.setdefault(name, set()).update(effects.attributes)
        self._attributes += [(vars(module.get_submodule(m)), key) for m, key in effects.attributes]
        positions = {torch_private.graph_position(t) for t in results if t.grad_fn is not None}
        self._calls.append((name, range(start, torch_private.graph_position()), positions))

    def forget_calls(self, count: int) -> None:
        """All but the first so many. The stage that computes the loss may keep what it likes."""
        del self._calls[count:]

    @property
    def calls(self) -> int:
        return len(self._calls)

    def drop_graphs(self) -> None:
        for attributes, key in self._attributes:
            attributes[key] = map_tensors(torch.Tensor.detach, attributes[key])

    def find_escape(self, allows_results: bool) -> str | None:
        """After the run: a module from inside which something still holds a tensor with a gradient.

        That is a hook's or a global list's. No other stage could add it to the loss.
        """

        def maker(tensor: Any) -> str | None:
            if not (issubclass(type(tensor), torch.Tensor) and _has_own_graph(tensor)):
                return None
            place = torch_private.graph_position(tensor)
            found = ((name, results) for name, span, results in self._calls if place in span)
            name, results = next(found, (None, set[int]()))
            return None if allows_results and place in results else name

        if not (self._calls and any(map(maker, gc.get_objects()))):
            return None
        gc.collect()
        # Autograd's graph also keeps tensors, but in no container of Python's.
        alive = tuple(filter(maker, gc.get_objects()))
        for holder in gc.get_referrers(*alive) if alive else ():
            is_container = holder is not alive and isinstance(holder, list | dict | tuple | deque)
            for name in filter(None, map(maker, gc.get_referents(holder) if is_container else ())):
                return name
        return None


def _has_own_graph(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.grad_fn is not None
