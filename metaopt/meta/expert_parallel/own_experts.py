"""Runs a module of experts on only some of them, and checks that this changes nothing."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.plugin import full_float32, tensors_in

_TOLERANCE = 1e-4


def weights_by_expert(module: nn.Module) -> dict[str, nn.Parameter]:
    """Its own parameters, and those of the modules inside it that have a row for each expert."""
    count, named = len(next(module.parameters())), module.named_parameters()
    return {name: p for name, p in named if "." not in name or (p.ndim > 1 and len(p) == count)}


@contextlib.contextmanager
def with_tensors(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Inside, these take the place of the parameters and buffers of those names, at any depth."""
    with contextlib.ExitStack() as undo:
        for name, tensor in tensors.items():
            holder, _, key = name.rpartition(".")
            tables = torch_private.tensor_tables(module.get_submodule(holder))
            undo.enter_context(_updated(tables[key not in tables[0]], {key: tensor}))
        yield


@contextlib.contextmanager
def only_experts(
    module: nn.Module, rows: Mapping[str, torch.Tensor], count: int, first: int
) -> Iterator[None]:
    """Inside, the module has these `rows` of its parameters, from expert `first` of `count` on.

    Its buffers with a row for each expert, and its `num_experts`, follow.
    """
    size, buffers = len(next(iter(rows.values()))), module.named_buffers()
    own = {name: b[first : first + size] for name, b in buffers if b.shape[:1] == (count,)}
    number = {"num_experts": size} if "num_experts" in vars(module) else {}
    with with_tensors(module, {**rows, **own}), _updated(vars(module), number):
        yield


def runs_on_some_experts(module: nn.Module, given: inspect.BoundArguments, own: range) -> bool:
    """Whether these experts by themselves give what they give among all.

    Tokens, weights and buffers are random and in float32, so neither their present values nor the
    precision decide. All experts have the same matrices, which takes next to no memory.
    """
    routed, rest = given.args[:3], given.args[3:]
    if len(routed) < 3 or not all(isinstance(t, torch.Tensor) and t.ndim == 2 for t in routed):
        return False
    if routed[1].is_floating_point() or tensors_in((rest, given.kwargs)):
        return False
    by_expert, device, size = weights_by_expert(module), routed[0].device, len(own)
    count, generator = len(next(module.parameters())), torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return (torch.rand(shape, generator=generator, device="cpu") - 0.4).to(device)

    def forward(*routed: torch.Tensor) -> Any:
        return type(module).forward(module, *routed, *rest, **given.kwargs)

    weights = {
        name: random(*p.shape[name in by_expert :]).div(p.shape[-1] ** 0.5).expand(p.shape)
        for name, p in module.named_parameters()
    }
    buffers = {
        n: random(*b.shape) + 1 if b.is_floating_point() else b for n, b in module.named_buffers()
    }
    tokens, shares = random(size, routed[0].shape[1]), random(size, 2) + 1
    indices = (torch.arange(size)[:, None] + torch.arange(2)).remainder(size).to(device)
    with _as_trial(module, weights | {name: b.clone() for name, b in buffers.items()}, device):
        try:
            expected = forward(tokens, indices + own.start, shares)
            some = {name: weights[name][:size] for name in by_expert}
            with only_experts(module, some, count, own.start):
                ones = torch.ones_like(shares[:, :1])
                found = sum(forward(tokens, indices[:, [k]], ones) * shares[:, [k]] for k in (0, 1))
            gap = (found - expected).norm()
        except Exception:  # It takes no such call.
            return False
        keeps_buffers = all(b.equal(buffers[name]) for name, b in module.named_buffers())
    return keeps_buffers and bool(gap <= _TOLERANCE * expected.norm())


@contextlib.contextmanager
def _as_trial(
    module: nn.Module, tensors: Mapping[str, torch.Tensor], device: torch.device
) -> Iterator[None]:
    """On these tensors, in full float32, with no gradient and no dropout."""
    with contextlib.ExitStack() as undo, torch.no_grad(), full_float32():
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.enter_context(with_tensors(module, tensors))
        for each in module.modules():
            undo.enter_context(_updated(vars(each), {"training": False}))
        yield


@contextlib.contextmanager
def _updated(table: dict[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    earlier = {key: table[key] for key in values}
    table.update(values)
    try:
        yield
    finally:
        table.update(earlier)
