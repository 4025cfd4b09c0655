"""The `tensor_parallel` toggle."""

from dataclasses import dataclass

import torch
from torch import nn

from metaopt.errors import StrategyError
from metaopt.meta.tensor_parallel.plan import STYLES, SplitPlan, given_mesh, make_split_plan
from metaopt.plugin import Context, ModelTier, Refusal, Topology, option, register, suggest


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
    order = -1  # Other members wrap the layers that this one has split.

    @dataclass
    class Config:
        degree: int = option(2, "Ranks over which each matrix is split.", at_least=2)
        plan: dict[str, str] = option(
            {}, "From a pattern of module names to a style. Empty takes the model's own plan."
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
        if context.is_tight(stage=3, degree=context.data_ranks) or (
            context.is_tight(stage=2, degree=context.data_ranks)
            and len(set(context.data_hosts)) > 1
        ):
            return "it splits activations as well as weights, and sends no weights between nodes"
        return None

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        degree, plan = cls.claim_axis(context)[1], cls._plan(context)
        layers = f"{len(plan.styles)} layers split" if plan.styles else "the model came split"
        return [f"{layers} over {degree} ranks, which read the same batch"]

    @classmethod
    def local_sizes(cls, context: Context) -> dict[torch.Tensor, int]:
        degree = cls.claim_axis(context)[1]
        return {parameter: parameter.numel() // degree for parameter in cls._plan(context).dims}

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        from metaopt.meta.tensor_parallel.apply import split_model  # DTensor is slow to import.

        split_model(model, cls._plan(context), topology)

    @classmethod
    def _plan(cls, context: Context) -> SplitPlan:
        return make_split_plan(context.model, cls.config_in(context))
