"""Divides a model into the units that stage 3 gathers one at a time."""

from __future__ import annotations

import collections
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from metaopt.engines.forward import entry_points, labels_of
from metaopt.engines.parameters import plain_name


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
    named = set(wrap) or {
        label for module in names for label in getattr(module, "_no_split_modules", None) or ()
    }
    chosen = {module for module, name in names.items() if named & labels_of(name, type(module))}
    chosen = chosen or {layer for module in names for layer in _repeated(module)}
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


def _repeated(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    layers = [child for child in module.children() if next(child.parameters(), None) is not None]
    counts = collections.Counter(map(type, layers))
    return [layer for layer in layers if counts[type(layer)] > 1]
