"""Keeps the backward method of a `torch.autograd.Function` exact under a weight or a loss scale.

torch's own operations are linear in the gradient that they get, and stay on their rank. A custom
function need be neither: it may exchange gradients, or inject one, as for a router's side loss.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from metaopt import torch_private
from metaopt.comm.crossing import Crossing
from metaopt.reduce.injection import InjectionScaler

_COLLECTIVE = re.compile(
    r"(?i)all_?(reduce|gather|to_?all)|reduce_?scatter|c10d|^(dist|distributed|isend|irecv)$"
)
_TORCHS_COLLECTIVE = re.compile(r"^torch\.distributed\.(nn|_functional)|c10d|\.SyncBatchNorm$")

Kind = Literal["local", "exchanges", "recomputes"]
"""One that recomputes runs autograd itself, whose own custom functions then come here."""

_kinds: weakref.WeakKeyDictionary[type, Kind] = weakref.WeakKeyDictionary()
_transforming: weakref.WeakSet[type] = weakref.WeakSet()
"""Functions that were seen to compute new gradients and to inject none, as fused kernels do."""


def weighting_custom_functions(
    crossing: Crossing, in_loss: float
) -> contextlib.AbstractContextManager[None]:
    """Around a backward pass whose loss was multiplied by `in_loss`."""

    def run(function: type, backward: Callable[..., Any], gradients: tuple[Any, ...]) -> Any:
        kind = _kind_of(function)
        crossing.has_happened |= kind == "exchanges"
        factor = crossing.factor if kind == "exchanges" else 1.0
        gradients = _times(gradients, factor)
        with contextlib.nullcontext() if kind == "local" else crossing.accounted_for():
            is_linear = _is_of_framework(function) or function in _transforming
            if factor * in_loss == 1 or is_linear or kind == "recomputes":
                return _times(backward(*gradients), 1 / factor)
            scaler = InjectionScaler(gradients, factor * in_loss)
            results = scaler.run(backward)
        if scaler.only_transforms:
            _transforming.add(function)
        return _times(results, 1 / factor)

    return torch_private.intercepting_custom_backward(run)


def _times(gradients: Any, factor: float) -> Any:
    if factor == 1:
        return gradients
    return torch_private.map_leaves(lambda g: g * factor if torch.is_tensor(g) else g, gradients)


def _is_of_framework(function: Any) -> bool:
    return str(function.__module__).startswith(("torch.", "metaopt."))


def _kind_of(function: Any) -> Kind:
    """This must be known before its backward runs, so it goes by the names in its code.

    A collective that this misses is counted by `UnweightedCollectives`, and is then an error.
    """
    if function not in _kinds:
        if _is_of_framework(function):
            name = f"{function.__module__}.{function.__name__}"
            recomputes = name == "torch.utils.checkpoint.CheckpointFunction"
            exchanges = bool(_TORCHS_COLLECTIVE.search(name))
        else:
            names = set(_names_in(function.backward, depth=3))
            recomputes = not names.isdisjoint(["enable_grad", "set_grad_enabled"])
            exchanges = any(map(_COLLECTIVE.search, names))
        _kinds[function] = "recomputes" if recomputes else "exchanges" if exchanges else "local"
    return _kinds[function]


def _names_in(thing: Any, depth: int) -> Iterator[str]:
    """Those in a function's code, and in that of the user's functions that it refers to."""
    if inspect.isclass(thing) and issubclass(thing, torch.autograd.Function):
        thing = thing.forward
    function = inspect.unwrap(thing) if inspect.isfunction(thing) else None
    if not (depth and inspect.isfunction(function)) or _is_of_framework(function):
        return
    yield from (names := _all_names(function.__code__))
    for name in names:
        yield from _names_in(function.__globals__.get(name), depth - 1)


def _all_names(code: Any) -> set[str]:
    inner = (_all_names(each) for each in code.co_consts if inspect.iscode(each))
    return set(code.co_names).union(*inner)
