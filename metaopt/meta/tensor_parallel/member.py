"""The `tensor_parallel` toggle."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from metaopt.errors import StrategyError
from metaopt.meta.tensor_parallel.plan import SplitPlan, given_mesh, make_split_plan
from metaopt.meta.tensor_parallel.styles import STYLES
from metaopt.plugin import (
    Anatomy,
    Context,
    ModelTier,
    Refusal,
    SplitAxis,
    SplitTensor,
    Topology,
    WrappedForward,
    follow_splits,
    map_tensors,
    option,
    register,
    split_parameters,
    suggest,
)
from metaopt.torch_private import never_compiled


@register
class TensorParallel(ModelTier):
    """Splits the matrices of each layer over `degree` ranks, which read the same batch.

        colwise:  yᵣ = x·Wᵣᵀ              rank r computes some of the output's features
        rowwise:  y = Σᵣ xᵣ·Wᵣᵀ           and consumes them, so that a pair needs one all-reduce

    The result is that of one process.

        strategy.tensor_parallel = True
        strategy.tensor_parallel_configs = {"plan": {"*.up": "colwise", "*.down": "rowwise"}}

    Shoeybi et al., "Megatron-LM: Training Multi-Billion Parameter Language Models Using Model
    Parallelism".
    """

    name = "tensor_parallel"
    order = -2

    @dataclass
    class Config:
        degree: int = option(2, "Ranks over which each matrix is split.", at_least=2)
        plan: dict[str, str] = option(
            {}, "From a pattern of module names to a style. Empty finds a plan."
        )
        sequence_parallel: bool = option(
            False, "Between the split layers of a block, each rank keeps a part of the sequence."
        )
        loss_parallel: bool = option(
            False, "Each rank keeps a part of the logits, from which cross_entropy is computed."
        )

        def __post_init__(self) -> None:
            for style in self.plan.values():
                if style not in STYLES:
                    raise ValueError(f"{style!r} is no style. {suggest(style, STYLES)}")

    config: Config

    @classmethod
    def is_required(cls, context: Context) -> bool:
        return given_mesh(context.model) is not None

    @classmethod
    def claim_axis(cls, context: Context) -> tuple[str, int]:
        mesh = given_mesh(context.model)
        return "tensor", cls.config_in(context).degree if mesh is None else mesh.size()

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not (reducer := context.reducer).subgroups:
            return Refusal(
                f"{reducer.name} averages every gradient over all ranks. {reducer.remedy}"
            )
        for member in context.members:
            if member.needs != "elementwise":
                return Refusal(
                    f"{member.name} must see whole tensors, but each rank has a part. If a part "
                    f"will do, set {member.__name__}.needs to 'elementwise'."
                )
        try:
            cls._plan(context)
        except StrategyError as error:
            return Refusal(str(error))
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        stage = 2 if len(set(context.data_hosts)) > 1 else 3
        if context.share_of_memory(stage=stage, sharding_degree=None) > 0.5:
            return "it splits activations as well as weights, and sends no weights between nodes"
        return None

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        degree, plan = cls.claim_axis(context)[1], cls._plan(context)
        split = f"{len(plan.dims)} parameters split" if plan.dims else "the model came split"
        whole = f"{len(plan.whole)} layers can't be split and stay whole, such as {plan.whole[:1]}"
        return [
            f"{split} over {degree} ranks, which read the same batch",
            *[whole] * bool(plan.whole),
        ]

    @classmethod
    def local_sizes(cls, context: Context) -> dict[torch.Tensor, int]:
        degree = cls.claim_axis(context)[1]
        return {parameter: parameter.numel() // degree for parameter in cls._plan(context).dims}

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        config, plan = cls.config_in(context), cls._plan(context)
        if not plan.dims:
            return
        cuts = config.sequence_parallel
        axis = SplitAxis(topology, "tensor", cls.name, cuts, keeps_logits=config.loss_parallel)
        split_parameters(model, plan.dims, axis)
        follow_splits(model, set(Anatomy.of(model).blocks), axis, cuts)
        for layer in plan.gathering:
            _Gathering(layer)

    @classmethod
    def _plan(cls, context: Context) -> SplitPlan:
        claims = [member.claim_axis(context) for member in context.members]
        splits_experts = all(claim[0] != "expert" for claim in claims if claim)
        return make_split_plan(context.model, cls.config_in(context), splits_experts)


class _Gathering(WrappedForward):
    slot, toggle = "layer", "tensor_parallel"

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return map_tensors(_with_all_features, self.__wrapped__(*args, **kwargs))


def _with_all_features(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.whole_along("tensor") if isinstance(tensor, SplitTensor) else tensor
