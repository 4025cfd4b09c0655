"""Finds out which tensors of a state dict a library's conversion makes each of its own from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from metaopt.parameters.placement import inner_tensors

Tensors = dict[str, torch.Tensor]


def trace(
    convert: Callable[[Tensors], Tensors], stand_ins: Tensors
) -> tuple[Tensors, dict[str, set[str]]]:
    """What `convert` makes of `stand_ins`, and for each result the names that went into it."""
    with _Tracer(stand_ins) as tracer:
        results = convert(dict(stand_ins))
    return results, {name: tracer.sources.get(tensor, set()) for name, tensor in results.items()}


class _Tracer(TorchFunctionMode):
    def __init__(self, stand_ins: Tensors) -> None:
        self.sources = {
            part: {name}
            for name, tensor in stand_ins.items()
            for part in (tensor, *inner_tensors(tensor).values())
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = _tensors_in([args, list((kwargs or {}).values())])
        names = {name for tensor in inputs for name in self.sources.get(tensor, ())}
        for tensor in _tensors_in(args[:1] if func is torch.Tensor.__setitem__ else result):
            self.sources[tensor] = names
        return result


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
