"""Decides how each module is split, and finds what can't be. Nothing here changes the model."""

from __future__ import annotations

import collections
import fnmatch
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from metaopt import compat
from metaopt.errors import StrategyError
from metaopt.plugin import find_blocks, modules_in, suggest


class Style(NamedTuple):
    splits: str | None
    """Which side of the layer is split: `"output"`, `"input"`, or neither."""
    is_closed: bool = False
    """Whether the layer takes and gives whole activations, and so needs no partner."""
    is_packed: bool = False
    """Whether the output is several projections side by side, such as query, key and value."""
    sums_gradient: bool = False
    """Whether it is not split, but sees only a part of the activations."""


STYLES = {
    "colwise": Style("output"),
    "colwise_gather_output": Style("output", is_closed=True),
    "packed_colwise": Style("output", is_packed=True),
    "rowwise": Style("input"),
    "rowwise_split_input": Style("input", is_closed=True),
    "embedding_colwise": Style("output", is_closed=True),
    "embedding_rowwise": Style("input", is_closed=True),
    "replicated_with_grad_allreduce": Style(None, sums_gradient=True),
    "replicate": Style(None),
}

_BERT_ATTENTION = dict.fromkeys(["query", "key", "value"], "colwise")
_KNOWN_MODULES = {
    "GPT2Attention": {"c_attn": "packed_colwise", "q_attn": "colwise", "c_proj": "rowwise"},
    "GPT2MLP": {"c_fc": "colwise", "c_proj": "rowwise"},
    "BertSelfAttention": _BERT_ATTENTION,
    "BertCrossAttention": _BERT_ATTENTION,
    "BertSelfOutput": {"dense": "rowwise"},
    "BertIntermediate": {"dense": "colwise"},
    "BertOutput": {"dense": "rowwise"},
}
"""The styles of the children of Hugging Face modules that come with no plan."""


@dataclass
class SplitPlan:
    styles: dict[str, Style] = field(default_factory=dict)
    """By the module's name, in the model's order."""
    dims: dict[torch.Tensor, int] = field(default_factory=dict)
    """The dimension along which each parameter is split."""
    sequence_blocks: list[nn.Module] = field(default_factory=list)
    """The blocks that split the sequence."""
    head: str | None = None
    """The layer whose logits stay split."""


def given_mesh(model: nn.Module) -> Any:
    """The mesh over which the user has split the model already, if there is one."""
    return next(
        (mesh for p in model.parameters() if (mesh := getattr(p, "device_mesh", None))), None
    )


def make_split_plan(model: nn.Module, config: Any) -> SplitPlan:
    """Raises a `StrategyError` that says what is wrong with it."""
    if (mesh := given_mesh(model)) is not None:
        _check_given_split(model, mesh, config)
        return SplitPlan()
    modules = modules_in(model)
    chosen = _match(config.plan, modules) if config.plan else _own_plan(modules, config.degree)
    _follow_ties(chosen, modules)
    plan = SplitPlan({name: chosen[name] for name in modules if name in chosen})
    for name, style in plan.styles.items():
        if style.splits:
            _check_layer(name, modules, style, config.degree)
            for parameter, dim in _split_dims(modules[name], style).items():
                if plan.dims.setdefault(parameter, dim) != dim:
                    raise StrategyError(
                        f"{name} shares its weight with a layer that the plan splits the other way."
                    )
    if not plan.dims:
        raise StrategyError(
            "the model has no plan of its own. Set tensor_parallel_configs['plan']."
        )
    if config.sequence_parallel:
        plan.sequence_blocks = _sequence_blocks(model, modules, plan)
    if config.loss_parallel:
        plan.head = _head(modules, plan)
    return plan


def packed_parts(layer: nn.Module, parent: nn.Module) -> int:
    """GPT-2's attention says how wide each projection is. Otherwise they are a gate and an up."""
    width = layer.weight.shape[_output_dim(layer)]  # type: ignore[index]
    return int(width // getattr(parent, "split_size", width // 2))


def _match(patterns: dict[str, str], modules: dict[str, nn.Module]) -> dict[str, Style]:
    chosen: dict[str, Style] = {}
    for pattern, style in patterns.items():
        if not (names := [name for name in modules if _matches(name, pattern)]):
            raise StrategyError(
                f"the plan's pattern {pattern!r} matches no module. {suggest(pattern, modules)}"
            )
        chosen |= dict.fromkeys(names, STYLES[style])
    return chosen


def _matches(name: str, pattern: str) -> bool:
    """A wildcard stays within one level of the name."""
    return name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def _own_plan(modules: dict[str, nn.Module], degree: int) -> dict[str, Style]:
    chosen: dict[str, Style] = {}
    for prefix, module in modules.items():
        own = compat.tensor_plan_of(module) or _KNOWN_MODULES.get(type(module).__name__, {})
        inside = (
            {name: f"{prefix}.{name}".lstrip(".") for name, _ in module.named_modules()}
            if own
            else {}
        )
        for pattern, style in own.items():
            if style not in STYLES:
                raise StrategyError(
                    f"the model's own plan gives {pattern} the style {style!r}, which metaopt "
                    "lacks. Set tensor_parallel_configs['plan'] to the layers that it should split."
                )
            chosen |= {inside[n]: STYLES[style] for n in inside if _matches(n, pattern)}
    # Where we make the plan, the vocabulary is split too if it can be.
    head = _output_embeddings(modules)
    if chosen and head and head not in chosen and modules[head].weight.shape[0] % degree == 0:  # type: ignore[index]
        chosen[head] = STYLES["colwise_gather_output"]
    return chosen


def _output_embeddings(modules: dict[str, nn.Module]) -> str | None:
    getters = (getattr(module, "get_output_embeddings", None) for module in modules.values())
    head = next((found for getter in getters if getter and (found := getter()) is not None), None)
    return next((name for name, module in modules.items() if module is head), None)


def _follow_ties(chosen: dict[str, Style], modules: dict[str, nn.Module]) -> None:
    """A layer that shares the weight of a split layer is split too, along the same dimension."""
    holders = collections.defaultdict(list)
    for name, module in modules.items():
        if _is_layer(module):
            holders[module.weight].append(name)
    for name, style in list(chosen.items()):
        if style.splits and _is_layer(layer := modules[name]):
            dim = _split_dims(layer, style)[layer.weight]  # type: ignore[index]
            for other in holders[layer.weight]:
                side = "output" if dim == _output_dim(modules[other]) else "input"
                chosen.setdefault(other, Style(side, is_closed=True))


def _is_layer(module: nn.Module) -> bool:
    """Whether its forward is known to be linear in its weight."""
    forward, name = type(module).forward, type(module).__name__
    if isinstance(module, nn.Embedding):
        return forward is nn.Embedding.forward or name.endswith("ScaledWordEmbedding")
    # MultiheadAttention reads the weight of its own kind of Linear, and never calls it.
    return name == "Conv1D" or (forward is nn.Linear.forward and not name.startswith("NonDynamic"))


def _output_dim(layer: nn.Module) -> int:
    return 0 if isinstance(layer, nn.Linear) else 1


def _split_dims(layer: Any, style: Style) -> dict[torch.Tensor, int]:
    if style.splits == "input":
        return {layer.weight: 1 - _output_dim(layer)}
    bias = getattr(layer, "bias", None)
    return {layer.weight: _output_dim(layer)} | ({} if bias is None else {bias: 0})


def _check_layer(name: str, modules: dict[str, nn.Module], style: Style, degree: int) -> None:
    layer: Any = modules[name]
    parent = modules[name.rpartition(".")[0]]
    if not _is_layer(layer) or not isinstance(layer.weight, nn.Parameter):
        raise StrategyError(
            f"{name} is a {type(layer).__name__}, but only a Linear, a Conv1D or an Embedding with "
            "a plain weight can be split."
        )
    if getattr(layer, "scale_grad_by_freq", False) or getattr(layer, "max_norm", None):
        raise StrategyError(f"{name} has scale_grad_by_freq or max_norm, so it can't be split.")
    size = layer.weight.shape[_split_dims(layer, style)[layer.weight]]
    size //= packed_parts(layer, parent) if style.is_packed else 1
    noun = "rows" if isinstance(layer, nn.Embedding) and style.splits == "input" else "features"
    head_dim = getattr(parent, "head_dim", None) or getattr(parent, "attention_head_size", None)
    if head_dim and style.splits == "output" and not style.is_closed and size % head_dim == 0:
        size, noun = size // head_dim, "heads"
    if size % degree:
        raise StrategyError(
            f"{name} has {size} {noun}, which a degree of {degree} does not divide. Choose another "
            "degree, or a plan that leaves it whole."
        )


def _sequence_blocks(
    model: nn.Module, modules: dict[str, nn.Module], plan: SplitPlan
) -> list[nn.Module]:
    rowwise = {modules[name] for name, style in plan.styles.items() if style == STYLES["rowwise"]}
    if blocks := [block for block in find_blocks(model) if not rowwise.isdisjoint(block.modules())]:
        return blocks
    raise StrategyError("sequence_parallel needs repeated blocks with a rowwise layer in them.")


def _head(modules: dict[str, nn.Module], plan: SplitPlan) -> str:
    heads = [
        name
        for name, style in plan.styles.items()
        if style == STYLES["colwise_gather_output"] and not isinstance(modules[name], nn.Embedding)
    ]
    if (own := _output_embeddings(modules)) is not None:
        heads = [name for name in heads if name == own]
    if not heads:
        raise StrategyError(
            "loss_parallel needs the output layer to be split as 'colwise_gather_output', so the "
            "degree must divide the vocabulary."
        )
    return heads[-1]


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
