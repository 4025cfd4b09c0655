"""Under float16, hides the weight that is in the loss from the user's hooks and leaves."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from metaopt import torch_private
from metaopt.parameters.placement import is_remote
from metaopt.reduce.reducer import GradientHook, Reducer
from metaopt.reduce.weighting import Weighting

Hook = Callable[[torch.Tensor], torch.Tensor | None]


@contextlib.contextmanager
def hidden_from_user(
    weighting: Weighting, loss: torch.Tensor | None, reducer: Reducer
) -> Iterator[None]:
    """Around the backward pass from `loss`, which is as the user gave it.

    Hooks on parameters see the gradient of that loss, times the loss scale. So does the `.grad` of
    every leaf that the window does not collect, such as an input or another model's parameter. A
    hook on a loss sees neither factor, and a backward pass that it starts gets both.
    """
    share, factor = weighting.share, weighting.factor
    with contextlib.ExitStack() as undo:
        if weighting.is_in_loss and (share, factor) != (1, 1):
            leaves = set() if loss is None else set(_leaves_of(loss))
            losses = {t for t in leaves if t.numel() == 1 and not isinstance(t, nn.Parameter)}
            losses |= set() if loss is None else {loss}
            for tensor in losses:
                run = functools.partial(_on_loss, is_root=tensor is loss)
                _wrap(torch_private.gradient_hooks(tensor), run, factor, undo)
            # A reentrant checkpoint keeps the parameters inside it out of the graph.
            held = itertools.filterfalse(is_remote, reducer.table.named_tensors().values())
            for tensor in {*held, *leaves} if share not in (0, 1) else ():
                if tensor not in losses:
                    _wrap(torch_private.gradient_hooks(tensor), _before_accumulation, share, undo)
                if reducer.table.find(tensor):
                    if len(hooks := torch_private.accumulation_hooks(tensor)) > 1:  # One is ours.
                        _wrap(hooks, _after_accumulation, share, undo)
                elif tensor.requires_grad:
                    undo.enter_context(tensor.register_hook(functools.partial(_divided, share)))
        yield


class _ScaledBackward(TorchFunctionMode):
    """Multiplies what each backward pass inside starts from."""

    def __init__(self, factor: float) -> None:
        self._factor = factor

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.Tensor.backward, torch.autograd.backward):
            with torch.enable_grad():
                roots = torch_private.map_leaves(lambda root: root * self._factor, args[0])
            args = (roots, *args[1:])
        return function(*args, **kwargs or {})


def _on_loss(hook: Hook, factor: float, gradient: torch.Tensor, is_root: bool) -> torch.Tensor:
    plain = torch.ones_like(gradient) if is_root else gradient / (factor or 1)
    with _ScaledBackward(factor):
        result = hook(plain)
    return gradient if result is None else result * factor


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
