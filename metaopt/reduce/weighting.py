"""Brings a micro-batch's weight into its loss, before backward.

After backward would be too late: a gradient that crosses ranks mixes losses of unequal weights.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.parameters.placement import is_remote
from metaopt.reduce.reducer import GradientHook, Reducer

Hook = Callable[[torch.Tensor], torch.Tensor | None]


def shared_unit(weight: float, group: Group, may_overflow: bool) -> float:
    """What all ranks of `group` divide their weights by. Collective only with `may_overflow`."""
    if group.size == 1:
        return weight
    if not may_overflow:
        return 1.0
    # The bits of floats that are not negative sort as the floats do.
    bits = group.largest(struct.unpack("q", struct.pack("d", abs(weight))))
    return float(struct.unpack("d", struct.pack("q", *bits))[0])


@contextlib.contextmanager
def hidden_from_user(factor: float, loss: torch.Tensor | None, reducer: Reducer) -> Iterator[None]:
    """Around the backward pass of a loss that was multiplied by `factor`.

    Hooks on parameters see the gradient of the loss as it was given. So does the `.grad` of every
    leaf that the window does not collect, such as an input or another model's parameter.
    """
    with contextlib.ExitStack() as undo:
        if factor not in (0, 1):
            # A reentrant checkpoint keeps the parameters inside it out of the graph.
            held = itertools.filterfalse(is_remote, reducer.table.named_tensors().values())
            for tensor in {*held, *(() if loss is None else _leaves_of(loss))}:
                _wrap(torch_private.gradient_hooks(tensor), _before_accumulation, factor, undo)
                if reducer.table.find(tensor):
                    if len(hooks := torch_private.accumulation_hooks(tensor)) > 1:  # One is ours.
                        _wrap(hooks, _after_accumulation, factor, undo)
                elif tensor.requires_grad:
                    undo.enter_context(tensor.register_hook(functools.partial(_divided, factor)))
        yield


def _leaves_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        if not (edges := node.next_functions) and hasattr(node, "variable"):
            yield node.variable
        for following, _ in edges:
            if following not in seen:
                seen.add(following)
                nodes.append(following)


def _wrap(
    hooks: dict[int, Hook], wrapper: Callable[..., Any], factor: float, undo: contextlib.ExitStack
) -> None:
    if hooks:
        undo.callback(_restore, hooks, dict(hooks))
        hooks.update(
            {
                key: functools.partial(wrapper, hook, factor)
                for key, hook in hooks.items()
                if not isinstance(hook, GradientHook)
            }
        )


def _divided(factor: float, gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient / factor


def _before_accumulation(hook: Hook, factor: float, gradient: torch.Tensor) -> torch.Tensor:
    plain = gradient / factor
    result = hook(plain)
    return (plain if result is None else result) * factor


def _after_accumulation(hook: Hook, factor: float, tensor: torch.Tensor) -> None:
    if tensor.grad is not None:
        tensor.grad.div_(factor)
    hook(tensor)
    if tensor.grad is not None:
        tensor.grad.mul_(factor)


def _restore(hooks: dict[int, Hook], originals: dict[int, Hook]) -> None:
    hooks.update({key: hook for key, hook in originals.items() if key in hooks})
