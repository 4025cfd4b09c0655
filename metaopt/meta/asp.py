"""Automatic sparsity: n of every m weights stay."""

import collections
import functools
import itertools
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.plugin import (
    Context,
    GradientTier,
    Param,
    Piece,
    Refusal,
    Shard,
    find_layers,
    modules_in,
    option,
    register,
)

_TILES_AT_ONCE = 2**16


@register
class Asp(GradientTier):
    """Prunes linear and 2-D convolution layers at `compose`, and keeps them pruned.

        w ← w ⊙ mask        after each update

    Along a layer's input axis, the mask keeps `n` of every `m` weights. Weights that are loaded or
    unfrozen later get their mask at the next update. Frozen weights, and those that an embedding
    shares, stay dense.

    Mishra et al., "Accelerating Sparse Deep Neural Networks".
    """

    name = "asp"
    order = 90  # Members outside it see only masked weights.
    needs = "elementwise"
    edits_gradient = False

    @dataclass
    class Config:
        n: int = option(2, "Weights that stay in each group.", at_least=1)
        m: int = option(4, "Weights in a group.", at_least=2)
        mask_algo: Literal["mask_1d", "mask_2d_greedy", "mask_2d_best"] = option(
            "mask_1d", "The 2-D masks hold along the output axis too. The best one takes m up to 4."
        )
        exclude: list[str | type] = option([], "Modules to leave dense, by name or class.")

        def __post_init__(self) -> None:
            if self.n >= self.m:
                raise ValueError(f"n must be below m, but they are {self.n} and {self.m}.")
            if self.mask_algo == "mask_2d_best" and self.m > 4:
                raise ValueError("mask_2d_best tries every mask, so m must be at most 4.")

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        config = cls.config_in(context)
        if problem := context.unknown_module("exclude", config.exclude):
            return Refusal(problem)
        if not cls._trained_shapes(context):
            return Refusal(f"no linear or 2-D convolution layer with {config.m} inputs is trained.")
        return True

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        return [f"{len(cls._trained_shapes(context))} layers pruned"]

    @classmethod
    def _trained_shapes(cls, context: Context) -> list[torch.Size]:
        names = _prunable(context.model, cls.config_in(context))
        return [shape for name, shape in context.parameter_shapes.items() if name in names]

    def setup(self) -> None:
        self._names = _prunable(self.model, self.config)
        self._masks: dict[Shard, torch.Tensor] = {}
        self._masked: set[str] = set()
        """The parameters whose masks were made from the weights that they have now."""
        self._make_masks(self._lacking_masks())
        self._apply_masks()
        self.publish()

    def step(self) -> None:
        if lacking := self._lacking_masks():
            self._make_masks(lacking, must_be_sparse=self._has_copies())
        self.inner.step()
        self._apply_masks()

    def weights_loaded(self, names: Set[str]) -> None:
        self._masked -= names

    def pieces(self) -> list[Piece]:
        return [shard.piece("mask", mask) for shard, mask in self._current_masks().items()]

    def state_dict(self) -> dict[str, Any]:
        return {"masked": sorted(self._masked)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._masked = set(state["masked"])

    def _has_copies(self) -> bool:
        """Whether an average or an anchor has started from the weights as they are."""
        return any(member.tier in ("average", "replica") for member in self.context.members)

    def _lacking_masks(self) -> list[Param]:
        return [p for p in self.job.params if p.name in self._names and p.name not in self._masked]

    def _current_masks(self) -> dict[Shard, torch.Tensor]:
        self._masks = {
            s: self._masks[s] if s in self._masks else torch.ones_like(s.weight, dtype=torch.bool)
            for s in self.job.shards
            if s.name in self._names
        }
        return self._masks

    def _make_masks(self, params: list[Param], must_be_sparse: bool = False) -> None:
        """Collective. One whole tensor at a time."""
        masks, shard_of = self._current_masks(), {shard.param: shard for shard in self.job.shards}
        for param in params:
            own = [shard_of[param]] if param in shard_of else []
            (whole,) = self.job.join({shard: shard.weight for shard in own}, [param])
            mask = mask_of(whole, self.config)
            if must_be_sparse and whole.masked_fill(mask, 0).any():
                raise MetaoptError(
                    f"{param.name} was loaded or unfrozen after compose and is not sparse, so its "
                    "average or anchor would be dense. Load and unfreeze it before compose."
                )
            for shard in own:
                masks[shard].copy_(self.job.cut(mask, shard))
            self._masked.add(param.name)

    def _apply_masks(self) -> None:
        if masks := self._current_masks():
            torch_private.multiply_all([shard.weight for shard in masks], list(masks.values()))


def _prunable(model: nn.Module, config: Any) -> set[str]:
    layers = set(find_layers(model, (nn.Linear, nn.Conv2d), config.exclude))
    holders = collections.defaultdict(list)
    for name, module in modules_in(model).items():
        if isinstance(weight := getattr(module, "weight", None), nn.Parameter):
            holders[weight].append((f"{name}.weight".lstrip("."), module))
    return {
        each[0][0]
        for weight, each in holders.items()
        if layers.issuperset(module for _, module in each) and weight.shape[1] >= config.m
    }


def mask_of(weight: torch.Tensor, config: Asp.Config) -> torch.Tensor:
    """For a weight with outputs along its first dimension, and inputs along its second."""
    n, m, sizes = config.n, config.m, weight.abs().movedim((0, 1), (-2, -1))
    outputs, inputs = sizes.shape[-2:]
    height = 1 if config.mask_algo == "mask_1d" else m
    padded = F.pad(sizes, (0, -inputs % m, 0, -outputs % height))
    tiles = padded.unflatten(-1, (-1, m)).unflatten(-3, (-1, height)).transpose(-2, -3)
    choose = _best if config.mask_algo == "mask_2d_best" else _greedy
    runs = tiles.reshape(-1, height, m).split(_TILES_AT_ONCE)
    kept = torch.cat([choose(run, n) for run in runs]).view(tiles.shape).transpose(-2, -3)
    return kept.reshape(padded.shape)[..., :outputs, :inputs].movedim((-2, -1), (0, 1))


def _greedy(tiles: torch.Tensor, n: int) -> torch.Tensor:
    """From the largest down, keep each entry unless its row or its column has n already."""
    order = tiles.flatten(1).argsort(descending=True, stable=True)
    kept, width = torch.zeros_like(tiles, dtype=torch.bool), tiles.shape[2]
    if tiles.shape[1] == 1:
        return kept.scatter_(2, order[:, None, :n], True)
    every = torch.arange(len(tiles), device=tiles.device)
    for row, column in zip(order.T // width, order.T % width, strict=True):
        has_room = (kept[every, row].sum(1) < n) & (kept[every, :, column].sum(1) < n)
        kept[every, row, column] = has_room
    return kept


def _best(tiles: torch.Tensor, n: int) -> torch.Tensor:
    masks = _all_masks(n, tiles.shape[2]).to(tiles.device)
    return masks[(tiles.flatten(1) @ masks.flatten(1).T.to(tiles.dtype)).argmax(1)]


@functools.cache
def _all_masks(n: int, m: int) -> torch.Tensor:
    """Those with n entries in every row and every column."""
    rows = [row for row in itertools.product([True, False], repeat=m) if sum(row) == n]
    masks = torch.tensor(list(itertools.product(rows, repeat=m)), device="cpu")
    return masks[(masks.sum(1) == n).all(1)]
