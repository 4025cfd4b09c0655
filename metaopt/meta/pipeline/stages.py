"""Cuts a model into stages, and gives each parameter to one of them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from metaopt.errors import StrategyError
from metaopt.plugin import Anatomy, entry_points, modules_in, suggest

_MOST_BESIDE = 1.2
"""The towers beside the text stay in the first stage if they weigh at most so many stages."""


@dataclass(frozen=True)
class Stages:
    count: int
    blocks: dict[nn.Module, int]
    """The stage of each. A stage starts at the first call of one of its blocks."""
    modules: dict[nn.Module, int]
    """The stage of every module. One outside the blocks goes with the block before it."""

    def parameters(self) -> dict[torch.Tensor, int]:
        """A tied parameter goes to the first stage that has it."""
        stages: dict[torch.Tensor, int] = {}
        for module, stage in self.modules.items():
            for parameter in module.parameters(recurse=False):
                stages.setdefault(parameter, stage)
        return stages


def make_stages(model: nn.Module, count: int, split_points: Sequence[str]) -> Stages:
    """Raises a `StrategyError` that says why the model can't be cut so."""
    anatomy = Anatomy.of(model)
    blocks = _at(model, anatomy, count, split_points) if split_points else _balanced(anatomy, count)
    modules, stage = {}, 0
    for module in model.modules():
        modules[module] = stage = blocks.get(module, stage)
    if anatomy.head is not None and anatomy.head not in blocks:
        modules |= dict.fromkeys(anatomy.head.modules(), count - 1)
    return Stages(count, blocks, modules)


def _balanced(anatomy: Anatomy, count: int) -> dict[nn.Module, int]:
    """Only some batches pass through a vision tower, so it is not cut unless it is too large."""
    blocks = anatomy.blocks
    if len(blocks) < count:
        raise StrategyError(
            f"it makes {count} stages, but the model has {len(blocks)} repeated blocks. Make fewer "
            "stages, or name the modules at which they start in split_points."
        )
    ends = list(itertools.accumulate(sum(p.numel() for p in b.parameters()) for b in blocks))
    beside = sum(len(tower.blocks) for tower in anatomy.towers if not tower.is_main)
    if beside and ends[beside - 1] * count > _MOST_BESIDE * ends[-1]:
        beside = 0
    first, starts = max(min(beside, len(blocks) - count + 1), 1), list[int]()
    for stage in range(1, count):
        possible = range(starts[-1] + 1 if starts else first, len(blocks) - count + stage + 1)
        starts.append(min(possible, key=lambda i: abs(ends[i - 1] * count - ends[-1] * stage)))
    return {block: bisect.bisect(starts, index) for index, block in enumerate(blocks)}


def _at(
    model: nn.Module, anatomy: Anatomy, count: int, split_points: Sequence[str]
) -> dict[nn.Module, int]:
    modules = modules_in(model)
    for name in split_points:
        if not (name and name in modules and entry_points(modules[name])):
            raise StrategyError(
                f"split_points has {name!r}, but no module of that name has a forward. "
                f"{suggest(name, modules)}"
            )
    if len(split_points) != count - 1:
        raise StrategyError(
            f"it makes {count} stages, which takes {count - 1} split_points, but there are "
            f"{len(split_points)}."
        )
    firsts = [entry_points(modules[name])[0] for name in split_points]
    inside = {module for first in firsts for module in first.modules() if module is not first}
    if [module for module in modules.values() if module in {*firsts} - inside] != firsts:
        raise StrategyError(
            f"the split_points {list(split_points)} must be in the model's order, with none inside "
            "another."
        )
    others = {b for b in anatomy.blocks if b not in inside and {*firsts}.isdisjoint(b.modules())}
    blocks, stage = {}, 0
    for module in modules.values():
        stage += module in firsts
        if module in others or module in firsts:
            blocks[module] = stage
    return blocks
