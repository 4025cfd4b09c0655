"""Divides a model into blocks, which stage 3 gathers and `recompute` runs again one at a time."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from metaopt.model.families.plain import repeated_layers
from metaopt.model.families.transformers import declared_blocks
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

    Blocks are the outermost modules that `wrap` names, else those that the model declares, as
    Hugging Face's do, else the layers of which a list holds several of one class.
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


def find_layers(
    model: nn.Module, kinds: type | tuple[type, ...], exclude: Collection[str] = ()
) -> list[nn.Module]:
    """Those of these classes that have a plain `weight`, outside what `exclude` names."""
    left_out = {
        inner
        for name, module in model.named_modules()
        if not labels_of(plain_name(name), type(module)).isdisjoint(exclude)
        for inner in module.modules()
    }
    return [
        module
        for module in model.modules()
        if isinstance(module, kinds) and module not in left_out
        for name, parameter in module.named_parameters(recurse=False)
        if name == "weight" and is_ordinary(parameter)
    ]


@dataclass(frozen=True, eq=False)
class Region:
    """A module whose forward stage 3 wraps."""

    module: nn.Module
    holders: list[nn.Module]
    """The modules whose parameters are whole while it runs."""


def find_regions(
    model: nn.Module, wrap: Collection[str], dtype_of: Callable[[nn.Parameter], torch.dtype]
) -> tuple[list[Region], list[list[nn.Parameter]]]:
    """The modules to wrap, and the parameters to gather together, in the model's order.

    Each block's are gathered together, and so are those that lie between two blocks. So an
    embedding and a head are not in memory at once.
    """
    units = find_units(model, wrap)
    roots = [getattr(root, "_orig_mod", root) for root in entry_points(model)]
    blocks = {unit.module for unit in units if unit.module not in roots}
    left = {p for unit in units for p in shardable(unit.parameters, dtype_of)}
    regions: dict[nn.Module, Region] = {}
    runs: list[list[nn.Parameter]] = [[]]

    def visit(module: nn.Module, region: Region | None, is_inside: bool) -> None:
        if is_own_run := module in blocks or module in roots:
            runs.append([])
        can_wrap = entry_points(module) == [module] and not hasattr(module, "_orig_mod")
        if can_wrap and not is_inside and next(module.parameters(), None) is not None:
            region = regions.setdefault(module, Region(module, []))
            is_inside = module in blocks or blocks.isdisjoint(module.modules())
        if region is not None and module not in region.holders:
            region.holders.append(module)
        runs[-1] += [p for p in module.parameters(recurse=False) if p in left]
        left.difference_update(runs[-1])
        for child in module.children():
            visit(child, region, is_inside)
        if is_own_run:
            runs.append([])

    visit(model, None, False)
    return list(regions.values()), [run for run in runs if run]


def is_ordinary(parameter: torch.Tensor) -> bool:
    """Whether it holds floating-point weights as they are, and not quantised ones."""
    is_wrapper = hasattr(parameter, "__tensor_flatten__") and not hasattr(parameter, "device_mesh")
    is_packed = is_wrapper or getattr(parameter, "quant_state", None) is not None
    return parameter.is_floating_point() and not is_packed


def shardable(
    parameters: Sequence[nn.Parameter], dtype_of: Callable[[nn.Parameter], torch.dtype]
) -> list[nn.Parameter]:
    """Those that have rows and lie in row order. Of ordinary ones, those of the main dtype.

    The others are few, such as adapters on a model in half precision. A rank's saved state relies
    on this rule.
    """
    fit = [p for p in parameters if p.ndim and p.numel() and p.is_contiguous()]
    # bitsandbytes' 8-bit layers compute with `CB`, a second reference to the weight's memory.
    fit = [p for p in fit if p.is_floating_point() or not hasattr(p, "CB")]
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for parameter in filter(is_ordinary, fit):
        sizes[dtype_of(parameter)] += parameter.numel()
    return [
        p
        for p in fit
        if (dtype_of(p) == sizes.most_common(1)[0][0] if is_ordinary(p) else not p.requires_grad)
    ]


def _candidates(names: dict[nn.Module, str], labels: Collection[str]) -> set[nn.Module]:
    named = set(labels) or {label for module in names for label in declared_blocks(module)}
    chosen = {m for m, name in names.items() if named and named & labels_of(name, type(m))}
    return chosen or {layer for module in names for layer in repeated_layers(module)}
