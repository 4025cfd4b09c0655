"""Runs a module of experts on only some of them, and checks that this changes nothing."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.plugin import full_float32, substituted, tensors_in

_TOLERANCE = 1e-4


@contextlib.contextmanager
def only_experts(
    module: nn.Module, rows: Mapping[str, torch.Tensor], count: int, first: int
) -> Iterator[None]:
    """Inside, the module has these `rows` of its parameters, from expert `first` of `count` on.

    Its buffers with a row for each expert, and its `num_experts`, follow.
    """
    size, buffers = len(next(iter(rows.values()))), torch_private.tensor_tables(module)[1]
    own = {k: b[first : first + size] for k, b in buffers.items() if _has_rows(b, count)}
    number = {"num_experts": size} if "num_experts" in vars(module) else {}
    with substituted(module, rows), _updated(buffers, own), _updated(vars(module), number):
        yield


def runs_on_some_experts(module: nn.Module, given: inspect.BoundArguments, size: int) -> bool:
    """Whether the last `size` experts by themselves give what they give among all.

    Tokens, weights and buffers are random and in float32, so neither their present values nor the
    precision decide. All experts have one set of weights, which takes next to no memory.
    """
    args, first = given.args, next(module.parameters())
    is_routed = len(args) >= 3 and all(
        isinstance(t, torch.Tensor) and t.ndim == 2 for t in args[:3]
    )
    if not is_routed or args[1].is_floating_point() or args[1].shape != args[2].shape:
        return False
    if tensors_in((args[3:], given.kwargs)) or len([*module.parameters()]) > len(
        [*module.parameters(False)]
    ):
        return False
    count, device, generator = len(first), args[0].device, torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return (torch.rand(shape, generator=generator, device="cpu") - 0.4).to(device)

    def forward(*routed: torch.Tensor) -> Any:
        return type(module).forward(module, *routed, *args[3:], **given.kwargs)

    weights = {
        name: (random(*p.shape[1:]) / p.shape[-1] ** 0.5).expand(p.shape)
        for name, p in module.named_parameters(recurse=False)
    }
    table = torch_private.tensor_tables(module)[1]
    buffers = {
        key: random(*b.shape) + 1 if b.is_floating_point() else b.clone()
        for key, b in table.items()
        if b is not None
    }
    before = {key: buffer.clone() for key, buffer in buffers.items()}
    tokens, shares = random(2 * size, args[0].shape[1]), random(2 * size, 2) + 1
    indices = torch.stack([torch.arange(2 * size), torch.arange(2 * size) + 1], 1).to(device) % size
    with (
        torch.no_grad(),
        full_float32(),
        torch.autocast(device.type, enabled=False),
        _updated(table, buffers),
        _evaluating(module),
    ):
        try:
            with substituted(module, weights):
                expected = forward(tokens, indices + count - size, shares)
            some = {name: weight[:size] for name, weight in weights.items()}
            with only_experts(module, some, count, count - size):
                terms = [
                    forward(tokens, indices[:, [k]], torch.ones_like(shares[:, :1])) for k in (0, 1)
                ]
            gap = (terms[0] * shares[:, :1] + terms[1] * shares[:, 1:] - expected).norm()
        except Exception:  # It takes no such call.
            return False
        keeps_buffers = all(table[key].equal(buffer) for key, buffer in before.items())
        return keeps_buffers and bool(gap <= _TOLERANCE * expected.norm())


def _has_rows(buffer: torch.Tensor | None, count: int) -> bool:
    return buffer is not None and buffer.shape[:1] == (count,)


@contextlib.contextmanager
def _updated(table: dict[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    earlier = {key: table[key] for key in values}
    table.update(values)
    try:
        yield
    finally:
        table.update(earlier)


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """With no dropout inside."""
    with contextlib.ExitStack() as undo:
        for each in module.modules():
            undo.enter_context(_updated(vars(each), {"training": False}))
        yield
