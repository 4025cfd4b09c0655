"""Gives custom autograd functions plain tensors, and keeps the gradient of what they return.

Autograd hands such a function its inputs with no word to `__torch_function__`. It would attach its
graph to a tensor that only stands for values, where no gradient ever arrives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from metaopt import torch_private
from metaopt.model import running
from metaopt.model.families.transformers import is_elementwise
from metaopt.model.placeholder import Placeholder
from metaopt.model.split.tensor import Followed, SplitTensor, whole_of

_TAKE_DTENSORS = ("torch.distributed.tensor", "metaopt.stage3", "metaopt.model")


def running_function() -> type | None:
    """The custom function inside whose forward this is, if any."""
    return running.function.get()


@functools.cache
def watch_custom_functions() -> None:
    """Once for the process, before the first split tensor or placeholder is made."""
    torch_private.surround_custom_functions(_apply)


def _apply(function: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if function.__module__.startswith(_TAKE_DTENSORS):
        return _with(running.is_own, True, apply, args)
    if any(isinstance(arg, Followed | Placeholder) for arg in args):
        if is_elementwise(function) and type(args[0]) is SplitTensor:
            return _on_own_part(function, args[0])
        args = _with_plain_tensors(function, args)
    result = _with(running.function, function, apply, args)
    if type(result) is tuple:
        return tuple(_Gather.apply(x) if isinstance(x, Followed) else x for x in result)  # type: ignore[no-untyped-call]
    return _Gather.apply(result) if isinstance(result, Followed) else result  # type: ignore[no-untyped-call]


def _with(variable: ContextVar[Any], value: object, apply: Any, args: tuple[Any, ...]) -> Any:
    token = variable.set(value)
    try:
        return apply(*args)
    finally:
        variable.reset(token)


torch_private.starts_no_graph(_apply, recursive=False)
torch_private.starts_no_graph(_with, recursive=False)


@torch_private.never_compiled
def _on_own_part(function: Any, x: SplitTensor) -> SplitTensor:
    return SplitTensor(function.apply(x.local), x.parts, x.axis)


@torch_private.never_compiled
def _with_plain_tensors(function: type, args: tuple[Any, ...]) -> tuple[Any, ...]:
    for arg in args:
        if isinstance(arg, SplitTensor):
            arg.axis.note_gather(function.__name__)
    return tuple(map(whole_of, args))


class _Gather(torch.autograd.Function):
    """For a split tensor that a custom function has returned, and has tied its graph to."""

    @staticmethod
    def forward(ctx: Any, split: torch.Tensor) -> Any:
        return whole_of(split).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient
