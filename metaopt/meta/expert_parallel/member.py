"""The `expert_parallel` toggle."""

from dataclasses import dataclass

import torch
from torch import nn

from metaopt.errors import StrategyError
from metaopt.meta.expert_parallel.dispatch import split_experts
from metaopt.meta.expert_parallel.own_experts import weights_by_expert
from metaopt.plugin import (
    Anatomy,
    Context,
    ModelTier,
    Refusal,
    Topology,
    labels_of,
    modules_in,
    option,
    register,
)


@register
class ExpertParallel(ModelTier):
    """Gives each of `degree` ranks some of the experts. Tokens travel to theirs, and back.

    The ranks read different batches, and no token is dropped. The result is that of one process.

        strategy.expert_parallel = True
        strategy.expert_parallel_configs = {"degree": 8}

    Lepikhin et al., "GShard: Scaling Giant Models with Conditional Computation and Automatic
    Sharding".
    """

    name = "expert_parallel"
    order = 2  # It divides the ranks that the other axes have left.

    @dataclass
    class Config:
        degree: int = option(2, "Ranks over which the experts are spread.", at_least=2)
        experts: list[str | type] = option(
            [], "The modules that hold experts, by name or class. Empty finds them."
        )

    config: Config

    @classmethod
    def claim_axis(cls, context: Context) -> tuple[str, int]:
        return "expert", cls.config_in(context).degree

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not (reducer := context.reducer).subgroups:
            return Refusal(
                f"{reducer.name} averages every gradient over all ranks. {reducer.remedy}"
            )
        for member in context.members:
            if member.needs != "elementwise":
                return Refusal(
                    f"{member.name} must see whole tensors, but each rank has some experts. If a "
                    f"part will do, set {member.__name__}.needs to 'elementwise'."
                )
        if problem := context.unknown_module("experts", cls.config_in(context).experts):
            return Refusal(problem)
        try:
            cls._experts(context)
        except StrategyError as error:
            return Refusal(str(error))
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        if context.share_of_memory(stage=2, sharding_degree=None) > 0.5:
            return "it sends tokens to their experts, where stage 3 sends every expert to all ranks"
        return None

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        modules, degree = cls._experts(context), cls.config_in(context).degree
        count = len(next(modules[0].parameters()))
        return [f"each rank has {count // degree} of the {count} experts of {len(modules)} layers"]

    @classmethod
    def local_sizes(cls, context: Context) -> dict[torch.Tensor, int]:
        degree = cls.config_in(context).degree
        return {
            p: p.numel() // degree
            for each in cls._experts(context)
            for p in weights_by_expert(each).values()
        }

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        split_experts(model, cls._experts(context), topology)

    @classmethod
    def _experts(cls, context: Context) -> list[nn.Module]:
        config, modules = cls.config_in(context), modules_in(context.model)
        if config.experts:
            labels = set(config.experts)
            names = [name for name, m in modules.items() if labels & labels_of(name, type(m))]
        else:
            found = Anatomy.of(context.model).experts
            names = [name for name, module in modules.items() if module in found]
        if not names:
            raise StrategyError(
                "no module was found that holds experts, in parameters with one row for each. If "
                "there is one, name it in expert_parallel_configs['experts']."
            )
        for name in names:
            _check(name, modules[name], config.degree)
        return [modules[name] for name in names]


def _check(name: str, module: nn.Module, degree: int) -> None:
    counts = {len(p) if p.ndim else 0 for p in module.parameters(recurse=False)}
    if len(counts) != 1 or 0 in counts or isinstance(module, nn.Linear):
        raise StrategyError(
            f"{name} is no module of experts. It must have parameters of its own, with one row for "
            "each expert."
        )
    if (count := counts.pop()) % degree:
        raise StrategyError(
            f"{name} has {count} experts, which a degree of {degree} does not divide."
        )
