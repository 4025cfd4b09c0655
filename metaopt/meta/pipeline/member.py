"""The `pipeline` toggle."""

import collections
import itertools
from dataclasses import dataclass, replace

import torch
from torch import nn

from metaopt.errors import MetaoptError, StrategyError
from metaopt.meta.pipeline.model import StagedModel
from metaopt.meta.pipeline.parts import Parts
from metaopt.meta.pipeline.schedule import INTERLEAVED, Mode
from metaopt.meta.pipeline.stages import Stages, make_stages
from metaopt.meta.pipeline.timetable import timetables
from metaopt.meta.pipeline.training import BatchRun
from metaopt.plugin import (
    BackwardPasses,
    Batch,
    Context,
    ModelTier,
    Refusal,
    families,
    modules_in,
    option,
    register,
    tensors_in,
    wrappers_of,
)


@register
class Pipeline(ModelTier):
    """Cuts the model into stages on `degree` ranks, and each batch into micro-batches.

    While one stage works on a micro-batch, the one before it works on the next. The result is that
    of one process that accumulates over the same micro-batches.

        strategy.pipeline = True
        strategy.pipeline_configs = {"degree": 4, "micro_batches": 16}
        loss = optimizer.train_batch(inputs)

    Huang et al., "GPipe: Efficient Training of Giant Neural Networks using Pipeline Parallelism".
    Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters Using
    Megatron-LM". Qi et al., "Zero Bubble Pipeline Parallelism".
    """

    name = "pipeline"
    order = -4
    needs_train_batch = True

    @dataclass
    class Config:
        degree: int = option(2, "Ranks over which the stages are spread.", at_least=2)
        micro_batches: int = option(
            4, "train_batch cuts its batch into so many, unevenly if it must.", at_least=1
        )
        schedule_mode: Mode = option("1F1B", "The order of forward and backward passes.")
        virtual_stages: int = option(
            2, "The stages of each rank under Interleaved1F1B and ZeroBubble.", at_least=1
        )
        split_points: list[str] = option(
            [], "The module at which each stage but the first starts. Empty balances the blocks."
        )

    config: Config

    @classmethod
    def claim_axis(cls, context: Context) -> tuple[str, int]:
        return "pipeline", cls.config_in(context).degree

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not (reducer := context.reducer).subgroups:
            return Refusal(
                f"{reducer.name} averages every gradient over all ranks. {reducer.remedy}"
            )
        if context.needs == "global" and (source := context.needed_by):
            return Refusal(
                f"{source.__name__} may need to see all tensors at once, but a rank has only those "
                "of its stages. If it doesn't, declare it 'elementwise' or 'per_tensor'."
            )
        try:
            cls.stages(context)
        except StrategyError as error:
            return Refusal(str(error))
        return True

    @classmethod
    def narrow(cls, context: Context) -> Context:
        return replace(context, passes=cls.config_in(context).micro_batches)

    @classmethod
    def advice(cls, context: Context) -> str | None:
        if (
            len(set(context.data_hosts)) > 1
            and context.share_of_memory(stage=2, sharding_degree=None) > 0.5
        ):
            return "it sends only activations between nodes, where stage 3 sends every weight"
        return None

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        stages, degree = cls.stages(context), cls.config_in(context).degree
        names = {module: name for name, module in modules_in(context.model).items()}
        notes = []
        for stage, group in itertools.groupby(stages.blocks, stages.blocks.__getitem__):
            first, *others = (names[block] for block in group)
            notes.append(f"rank {stage % degree}: {first}{f' to {others[-1]}' if others else ''}")
        return notes

    @classmethod
    def place_parameters(cls, context: Context) -> dict[torch.Tensor, int]:
        degree = cls.config_in(context).degree
        return {p: stage % degree for p, stage in cls.stages(context).parameters().items()}

    @classmethod
    def local_sizes(cls, context: Context) -> dict[torch.Tensor, int]:
        """Those of the rank that holds most."""
        ranks, loads = cls.place_parameters(context), collections.Counter[int]()
        for parameter, rank in ranks.items():
            loads[rank] += parameter.numel()
        return {p: 0 for p, rank in ranks.items() if rank != loads.most_common(1)[0][0]}

    @classmethod
    def stages(cls, context: Context) -> Stages:
        config = cls.config_in(context)
        each = config.virtual_stages if config.schedule_mode in INTERLEAVED else 1
        return make_stages(context.model, config.degree * each, config.split_points)

    def setup(self) -> None:
        extras = [p for group in self.job.param_groups for p in group["params"]]
        stages, topology = self.stages(self.context), self.job.topology
        self._staged = StagedModel(self.model, stages, topology, extras)
        self._blocks = stages.blocks
        self._parts = Parts(self.model, self._staged, topology, self.inner.compute_loss)

    def run_batch(self, batch: Batch, passes: BackwardPasses) -> torch.Tensor:
        if any(t.requires_grad for t in tensors_in((batch.args, batch.kwargs, batch.targets))):
            raise MetaoptError(
                "Under pipeline, no gradient reaches the inputs of train_batch. Detach them, or "
                "make what computes them a part of the model."
            )
        staged, mode = self._staged, self.config.schedule_mode
        parts, needs = self._parts.of(batch, self.config.micro_batches)
        timetable = timetables(mode, staged.group.size, staged.count, len(parts))[staged.group.rank]
        # The second half of a split backward would compute each block again for every weight.
        splits_backward = mode == "ZeroBubble" and not any(map(_is_recomputed, self._blocks))
        return BatchRun(staged, needs, parts, passes, splits_backward).run(timetable)


def _is_recomputed(block: nn.Module) -> bool:
    slots = {wrapper.slot for module in block.modules() for wrapper in wrappers_of(module)}
    return "recompute" in slots or families.checkpoints_itself(block)
