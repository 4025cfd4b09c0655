"""The `pipeline` toggle."""

import collections
import functools
import itertools
from dataclasses import dataclass, replace

import torch

from metaopt.errors import MetaoptError, StrategyError
from metaopt.meta.pipeline.model import Needs, StagedModel
from metaopt.meta.pipeline.schedule import INTERLEAVED, Mode
from metaopt.meta.pipeline.stages import Stages, make_stages
from metaopt.meta.pipeline.timetable import timetables
from metaopt.meta.pipeline.training import BatchRun, Part
from metaopt.plugin import (
    BackwardPasses,
    Batch,
    Context,
    ModelTier,
    Refusal,
    modules_in,
    option,
    register,
    tensors_in,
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
    order = -2  # A block that a stage skips runs nothing of the other members.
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
            cls._stages(context)
        except StrategyError as error:
            return Refusal(str(error))
        return True

    @classmethod
    def narrow(cls, context: Context) -> Context:
        return replace(context, passes=cls.config_in(context).micro_batches)

    @classmethod
    def advice(cls, context: Context) -> str | None:
        if (
            context.is_tight(stage=2, degree=context.data_ranks)
            and len(set(context.data_hosts)) > 1
        ):
            return "it sends only activations between nodes, where stage 3 sends every weight"
        return None

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        stages, degree = cls._stages(context), cls.config_in(context).degree
        names = {module: name for name, module in modules_in(context.model).items()}
        notes = []
        for stage, group in itertools.groupby(stages.blocks, stages.blocks.__getitem__):
            first, *others = (names[block] for block in group)
            notes.append(f"rank {stage % degree}: {first}{f' to {others[-1]}' if others else ''}")
        return notes

    @classmethod
    def place_parameters(cls, context: Context) -> dict[torch.Tensor, int]:
        degree = cls.config_in(context).degree
        return {p: stage % degree for p, stage in cls._stages(context).parameters().items()}

    @classmethod
    def local_sizes(cls, context: Context) -> dict[torch.Tensor, int]:
        """Those of the rank that holds most."""
        ranks, loads = cls.place_parameters(context), collections.Counter[int]()
        for parameter, rank in ranks.items():
            loads[rank] += parameter.numel()
        return {p: 0 for p, rank in ranks.items() if rank != loads.most_common(1)[0][0]}

    @classmethod
    def _stages(cls, context: Context) -> Stages:
        config = cls.config_in(context)
        each = config.virtual_stages if config.schedule_mode in INTERLEAVED else 1
        return make_stages(context.model, config.degree * each, config.split_points)

    def setup(self) -> None:
        topology, extras = (
            self.job.topology,
            [p for g in self.job.param_groups for p in g["params"]],
        )
        stages = self._stages(self.context)
        self._staged, self._blocks = (
            StagedModel(self.model, stages, topology, extras),
            stages.blocks,
        )
        self._replica = topology.collectives("pipeline", "data", "context", "tensor")
        self._needs: dict[bool, Needs] = {}

    def run_batch(self, batch: Batch, passes: BackwardPasses) -> torch.Tensor:
        if any(t.requires_grad for t in tensors_in((batch.args, batch.kwargs, batch.targets))):
            raise MetaoptError(
                "Under pipeline, no gradient reaches the inputs of train_batch. Detach them, or "
                "make what computes them a part of the model."
            )
        staged, parts, mode = self._staged, self._cut(batch), self.config.schedule_mode
        if (training := self.model.training) not in self._needs:
            self._needs[training] = staged.survey(parts[0].compute_loss, self._replica)
        # The second half of a split backward would compute each block again for every weight.
        recomputes = self.context.strategy.recompute or any(
            getattr(block, "gradient_checkpointing", False) for block in self._blocks
        )
        timetable = timetables(mode, staged.group.size, staged.count, len(parts))[staged.group.rank]
        return BatchRun(staged, self._needs[training], parts, passes, not recomputes).run(timetable)

    def _cut(self, batch: Batch) -> list[Part]:
        """Collective. All data ranks run as many micro-batches, since they reduce together."""
        own = batch.split(self.config.micro_batches)
        (count,) = self.job.topology.collectives("data").largest([len(own)])
        fillers = [batch.select(slice(1)) for _ in range(count - len(own))]
        return [
            Part(functools.partial(self.inner.compute_loss, each), is_filler=index >= len(own))
            for index, each in enumerate([*own, *fillers])
        ]
