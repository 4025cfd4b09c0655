"""Brings a micro-batch's weight into its loss, before backward.

After backward would be too late: a gradient that crosses ranks mixes losses of unequal weights.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.reduce.reducer import GradientHook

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
def hidden_from_user(
    factor: float, trained: Iterable[torch.Tensor], others: Iterable[torch.Tensor]
) -> Iterator[None]:
    """Around a backward pass whose loss was multiplied by `factor`.

    The hooks of the `trained` parameters see the gradient of the loss as it was given. So does the
    `.grad` of the `others`, which the window does not collect.
    """
    with contextlib.ExitStack() as undo:
        if factor not in (0, 1):
            for tensor in trained:
                _wrap(torch_private.gradient_hooks(tensor), _before_accumulation, factor, undo)
                if len(hooks := torch_private.accumulation_hooks(tensor)) > 1:  # One is ours.
                    _wrap(hooks, _after_accumulation, factor, undo)
            for tensor in filter(lambda tensor: tensor.requires_grad, others):
                _wrap(torch_private.gradient_hooks(tensor), _before_accumulation, factor, undo)
                undo.enter_context(tensor.register_hook(lambda gradient: gradient / factor))
        yield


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
