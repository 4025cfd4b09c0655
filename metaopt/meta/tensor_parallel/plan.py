"""Decides how each parameter is split, and finds what can't be. Nothing here changes the model."""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from metaopt.errors import StrategyError
from metaopt.meta.tensor_parallel.finder import find_other_dims, find_styles
from metaopt.meta.tensor_parallel.styles import COLWISE, ROWWISE, STYLES, Style
from metaopt.plugin import Anatomy, Matrix, families, is_ordinary, matrices_in, modules_in, suggest

_ENOUGH = 0.85
"""Where a model's own plan splits less than this share of a block, the rest is split too."""


@dataclass
class SplitPlan:
    dims: dict[torch.Tensor, int] = field(default_factory=dict)
    """The dimension along which each parameter is split."""
    gathering: dict[nn.Module, None] = field(default_factory=dict)
    """The layers whose output is gathered at once."""
    whole: list[str] = field(default_factory=list)
    """The layers that stay whole because the degree does not divide them."""


def given_mesh(model: nn.Module) -> Any:
    """The mesh over which the user has split the model already, if there is one."""
    return next(
        (mesh for p in model.parameters() if (mesh := getattr(p, "device_mesh", None))), None
    )


def make_split_plan(model: nn.Module, config: Any, splits_experts: bool) -> SplitPlan:
    """Raises a `StrategyError` that says what is wrong with it."""
    if (mesh := given_mesh(model)) is not None:
        _check_given_split(model, mesh, config)
        return SplitPlan()
    planner = _Planner(model, config.degree)
    if config.plan:
        planner.follow(config.plan)
    else:
        planner.find(splits_experts)
    if not planner.plan.dims:
        raise StrategyError(
            "the plan splits no layer."
            if config.plan
            else f"the model has no linear layer whose features {config.degree} ranks divide."
        )
    if config.sequence_parallel and not planner.anatomy.blocks:
        raise StrategyError("sequence_parallel needs repeated blocks, and the model has none.")
    if config.loss_parallel:
        del planner.plan.gathering[planner.head()]
    return planner.plan


class _Planner:
    def __init__(self, model: nn.Module, degree: int) -> None:
        self.model, self.degree, self.plan = model, degree, SplitPlan()
        self.anatomy, self.modules = Anatomy.of(model), modules_in(model)
        self.matrices = {matrix.name: matrix for matrix in matrices_in(model)}
        for name, module in self.modules.items():
            if isinstance(module, nn.Embedding):
                self.matrices[name] = Matrix(name, module, 1, [], [])
        self.holders = collections.defaultdict[object, list[Matrix]](list)
        for matrix in self.matrices.values():
            self.holders[matrix.layer.weight].append(matrix)

    def follow(self, patterns: dict[str, str]) -> None:
        """The user's plan, in which all that can't be done is an error."""
        chosen: dict[str, Style] = {}
        for pattern, word in patterns.items():
            if not (names := [name for name in self.modules if _matches(name, pattern)]):
                hint = suggest(pattern, self.modules)
                raise StrategyError(f"the plan's pattern {pattern!r} matches no module. {hint}")
            chosen |= dict.fromkeys(names, STYLES[word])
        for name, style in chosen.items():
            if style.splits and (problem := self._add(name, style)):
                raise StrategyError(problem)

    def find(self, splits_experts: bool) -> None:
        """The model's own plan, and our own for what that leaves. The rest stays whole."""
        for name, style in self._own_styles():
            self._try(name, style)
        names, experts = {m: name for name, m in self.modules.items()}, self.anatomy.experts
        for block in self.anatomy.blocks or [self.model]:
            for parameter, dim in find_other_dims(block, experts if splits_experts else ()).items():
                if is_ordinary(parameter) and parameter.shape[dim] % self.degree == 0:
                    self.plan.dims[parameter] = dim
            if not self._is_split_enough(block, () if splits_experts else experts):
                for matrix, style in find_styles(block, experts):
                    self._try(f"{names[block]}.{matrix.name}".strip("."), style)
        if self.plan.dims and self.anatomy.head in names:
            self._try(names[self.anatomy.head], STYLES["colwise_gather_output"])

    def head(self) -> nn.Module:
        heads = [layer for layer in self.plan.gathering if not isinstance(layer, nn.Embedding)]
        if not (heads := [layer for layer in heads if self.anatomy.head in (None, layer)]):
            raise StrategyError(
                "loss_parallel needs the output layer to be split as 'colwise_gather_output', so "
                "the degree must divide the vocabulary."
            )
        return heads[-1]

    def _own_styles(self) -> Iterator[tuple[str, Style]]:
        for prefix, module in self.modules.items():
            if not (own := families.tensor_plan(module)):
                continue
            start = f"{prefix}.".lstrip(".")
            inside = [name for name in self.matrices if name.startswith(start)]
            for pattern, style in own.items():
                side = COLWISE if "colwise" in style else ROWWISE if "rowwise" in style else None
                for name in inside if side else ():
                    is_outer = self.modules[name] in (self.anatomy.head, self.anatomy.embeddings)
                    if side and _matches(name.removeprefix(start), pattern):
                        yield name, side._replace(gathers=is_outer and side == COLWISE)

    def _is_split_enough(self, block: nn.Module, spared: Collection[nn.Module]) -> bool:
        own = [p for m in block.modules() if m not in spared for p in m.parameters(recurse=False)]
        split = sum(p.numel() for p in own if p in self.plan.dims)
        has_layers = any(matrix.layer.weight in self.plan.dims for matrix in matrices_in(block))
        return has_layers and split >= _ENOUGH * sum(p.numel() for p in own)

    def _try(self, name: str, style: Style) -> None:
        if name in self.matrices and self.matrices[name].layer.weight in self.plan.dims:
            if style.gathers:  # A head that is tied to an embedding.
                self.plan.gathering[self.modules[name]] = None
        elif self._add(name, style) and name not in self.plan.whole:
            self.plan.whole.append(name)

    def _add(self, name: str, style: Style) -> str | None:
        """Split a layer, or say why it can't be."""
        matrix = self.matrices.get(name)
        weight = matrix and matrix.layer.weight
        if matrix is None or not (isinstance(weight, nn.Parameter) and is_ordinary(weight)):
            return (
                f"{name} is a {type(self.modules[name]).__name__}, but only a Linear, a Conv1D or "
                "an Embedding with a plain weight can be split."
            )
        dims = _split_dims(matrix, style)
        if (size := weight.shape[dims[weight]]) % self.degree:
            is_rows = isinstance(matrix.layer, nn.Embedding) and style.splits == "input"
            return (
                f"{name} has {size} {'rows' if is_rows else 'features'}, which a degree of "
                f"{self.degree} does not divide. Choose another degree, or a plan that leaves it "
                "whole."
            )
        if any(self.plan.dims.get(parameter, dim) != dim for parameter, dim in dims.items()):
            return f"{name} shares its weight with a layer that the plan splits the other way."
        self.plan.dims |= dims
        for other in self.holders[weight]:  # A tied layer has no partner after it.
            if dims[weight] == other.output_dim and (style.gathers or other is not matrix):
                self.plan.gathering[self.modules[other.name]] = None
        return None


def _matches(name: str, pattern: str) -> bool:
    """A wildcard stays within one level of the name."""
    return name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def _split_dims(matrix: Matrix, style: Style) -> dict[Any, int]:
    """Of each adapter, the layer on the side that is split goes with the base."""
    layer: Any = matrix.layer
    if style.splits == "input":
        downs = {down.weight: 1 for down in matrix.downs if isinstance(down, nn.Linear)}
        return {layer.weight: 1 - matrix.output_dim} | downs
    ups = [p for up in matrix.ups if isinstance(up, nn.Linear) for p in up.parameters()]
    bias = getattr(layer, "bias", None)
    return {layer.weight: matrix.output_dim} | dict.fromkeys(ups + [bias] * (bias is not None), 0)


def _check_given_split(model: nn.Module, mesh: Any, config: Any) -> None:
    if config.plan or config.sequence_parallel or config.loss_parallel:
        raise StrategyError(
            "the model came split, so plan, sequence_parallel and loss_parallel must be unset."
        )
    ranks = mesh.mesh.flatten().tolist()
    first = ranks[0] - ranks[0] % len(ranks)
    if mesh.ndim != 1 or ranks != list(range(first, first + len(ranks))):
        raise StrategyError(
            f"the model is split over the ranks {mesh.mesh.tolist()}, but the tensor axis is a run "
            "of neighbouring ranks. Split it over the last dimension of your mesh."
        )
    for name, parameter in model.named_parameters():
        for placement in getattr(parameter, "placements", ()):
            is_split = type(placement).__name__ == "Shard"
            if parameter.device_mesh != mesh or not (is_split or placement.is_replicate()):  # type: ignore[attr-defined]
                raise StrategyError(
                    f"{name} is not a Shard or a Replicate on the mesh of the rest."
                )
            if is_split and parameter.shape[placement.dim] % len(ranks):
                raise StrategyError(
                    f"{name} has the shape {tuple(parameter.shape)}, which {len(ranks)} ranks do "
                    f"not divide in dimension {placement.dim}."
                )
