"""Divides a model into blocks, which stage 3 gathers and `recompute` runs again one at a time."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from metaopt.model.forward import entry_points
from metaopt.model.names import labels_of, plain_name


@dataclass(frozen=True, eq=False)
class Unit:
    name: str
    module: nn.Module
    parameters: list[nn.Parameter]
    """Those that are used inside it and in no other unit."""


def find_units(model: nn.Module, wrap: Collection[str] = ()) -> list[Unit]:
    """The blocks in the model's order, and then the roots, which have what is left.

    Blocks are the outermost modules that `wrap` names, else those that the model names in Hugging
    Face's `_no_split_modules`, else the layers of which a list holds several of one class.
    """
    names = {module: plain_name(name) for name, module in model.named_modules()}
    chosen = _candidates(names, wrap)
    roots = [getattr(root, "_orig_mod", root) for root in entry_points(model)]

    users: dict[nn.Parameter, set[nn.Module | None]] = collections.defaultdict(set)
    blocks: dict[nn.Module, None] = {}

    def visit(module: nn.Module, unit: nn.Module | None) -> None:
        if unit is None and module in roots:
            unit = module
        elif unit in roots and module in chosen and entry_points(module) == [module]:
            unit, blocks[module] = module, None
        for parameter in module.parameters(recurse=False):
            users[parameter].add(unit)
        for child in module.children():
            visit(child, unit)

    visit(model, None)
    return [
        Unit(names[module], module, [p for p in module.parameters() if users[p] == {module}])
        for module in [*blocks, *roots]
    ]


def find_blocks(model: nn.Module, labels: Collection[str] = ()) -> list[nn.Module]:
    """The outermost modules that `labels` name, else the model's repeated blocks."""
    chosen = _candidates({m: plain_name(name) for name, m in model.named_modules()}, labels)

    def visit(module: nn.Module) -> list[nn.Module]:
        if module in chosen:
            return entry_points(module)
        return [block for child in module.children() for block in visit(child)]

    return list(dict.fromkeys(visit(model)))


def shardable(
    parameters: Sequence[nn.Parameter], dtype_of: Callable[[nn.Parameter], torch.dtype]
) -> list[nn.Parameter]:
    """`fully_shard` takes tensors that have rows, lie in row order, and share one dtype."""
    fit = [
        p
        for p in parameters
        if p.ndim and p.numel() and p.is_contiguous() and p.is_floating_point()
    ]
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for parameter in fit:
        sizes[dtype_of(parameter)] += parameter.numel()
    return [p for p in fit if dtype_of(p) == sizes.most_common(1)[0][0]]


def _candidates(names: dict[nn.Module, str], labels: Collection[str]) -> set[nn.Module]:
    named = set(labels) or {
        label for module in names for label in getattr(module, "_no_split_modules", None) or ()
    }
    chosen = {m for m, name in names.items() if named and named & labels_of(name, type(m))}
    return chosen or {layer for module in names for layer in _repeated(module)}


def _repeated(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    layers = [child for child in module.children() if next(child.parameters(), None) is not None]
    counts = collections.Counter(map(type, layers))
    return [layer for layer in layers if counts[type(layer)] > 1]
