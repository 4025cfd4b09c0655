"""Sharded optimizer state, gradients and weights."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from metaopt.meta import option_docs
from metaopt.plugin import (
    Context,
    MetaOptimizer,
    ParallelTier,
    ReducerSettings,
    Refusal,
    Strategy,
    option,
    register,
)


@register
class Sharding(ParallelTier):
    """Each of a replica's N ranks updates 1/N of the weights, and keeps state for those alone.

    The result is that of data parallel.

        strategy.sharding = True
        strategy.sharding_configs = {"stage": 2}

    Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models".
    """

    name = "sharding"
    order = 0
    automatic = True

    @dataclass
    class Config:
        stage: Literal[1, 2, 3] = option(
            1, "1 shards optimizer state, 2 gradients too, and 3 the weights as well."
        )
        sharding_degree: int | None = option(
            None, "Ranks that share out one copy. None is the whole replica.", at_least=1
        )
        bucket_mb: float = option(ReducerSettings.bucket_mb, option_docs.BUCKET_MB, above=0)
        offload: bool = option(
            False, "On a GPU, keep optimizer state in host memory and update there."
        )
        overlap_gather: bool = option(
            False, "Stages 1 and 2: new weights travel during the next forward pass."
        )
        wrap: list[str | type] = option(
            [], "Stage 3: the modules to gather as one block, by class or name. Empty finds them."
        )
        reshard_after_forward: bool = option(
            True,
            "Stage 3: free a block's weights after forward, and gather them again for backward.",
        )
        keep_gathered: float = option(
            0.0,
            "Stage 3: the share of blocks that stay gathered until their weights change.",
            at_least=0,
            at_most=1,
        )

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        size, reducer = context.data_ranks, context.reducer
        if size == 1:
            return Refusal(
                f"{context.why_one_rank}, so there is nothing to shard. {context.more_ranks}."
            )
        if context.needs == "global" and (source := context.needed_by):
            remedy = (
                f"set {source.__name__}.needs to 'elementwise' or 'per_tensor'"
                if issubclass(source, MetaOptimizer)
                else f"call metaopt.declare({source.__name__}, 'elementwise' or 'per_tensor')"
            )
            return Refusal(
                f"{source.__name__} may need to see all tensors at once. If it doesn't, {remedy}."
            )
        config, degree = cls.config_in(context), cls._degree(context)
        if degree == 1 or size % degree:
            return Refusal(
                f"sharding_degree must be 2 or more and divide a replica's {size} "
                f"data ranks, but is {degree}."
            )
        source = context.needed_by
        if context.needs == "per_tensor" and source and not reducer.whole_tensors:
            return Refusal(
                f"{source.__name__} must see whole tensors, but {reducer.name} cuts them. "
                f"{reducer.remedy}"
            )
        if degree != size and not reducer.subgroups:
            return Refusal(
                f"{reducer.name} shards over all ranks, so sharding_degree must be unset. "
                f"{reducer.remedy}"
            )
        unknown = context.unknown_module("wrap", config.wrap)
        return Refusal(unknown) if unknown else True

    @classmethod
    def fall_back(cls, strategy: Strategy) -> str | None:
        if (stage := strategy.sharding_configs["stage"] - 1) == 0:
            return None
        strategy.sharding_configs = {"stage": stage}
        return f"stage {stage}"

    @classmethod
    def narrow(cls, context: Context) -> Context:
        return replace(
            context,
            skips_nonfinite=context.skips_nonfinite or not context.reducer.nonfinite_gradients,
            scatters_gradients=cls.config_in(context).stage > 1,
        )

    @classmethod
    def advice(cls, context: Context) -> str | None:
        if context.share_of_memory(stage=0) > 0.5:
            return "unsharded, weights, gradients and state take more than half the memory"
        return "stage 1 sends no more than data parallel, and each rank does less of the update"

    @classmethod
    def enable(cls, strategy: Strategy, context: Context) -> None:
        """The lowest stage that leaves half the memory free, within a node if that will do."""
        super().enable(strategy, context)
        size, hosts = context.data_ranks, context.data_hosts
        node = hosts.count(hosts[0])
        runs = [hosts[start : start + node] for start in range(0, size, node)]
        in_nodes = 1 < node < size and all(run == run[:1] * node for run in runs)
        # Stages 2 and 3 send in every micro-batch, which the links inside a node bear best.
        degrees = [node, None] if in_nodes and context.reducer.subgroups else [None]
        choices = [(1, None), *itertools.product((2, 3), degrees)]
        fitting = (
            (stage, degree)
            for stage, degree in choices[:-1]
            if context.share_of_memory(stage=stage, sharding_degree=degree) <= 0.5
        )
        stage, degree = next(fitting, choices[-1])
        if stage > 1:
            strategy.sharding_configs = {"stage": stage, "sharding_degree": degree}

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        config, notes = cls.config_in(context), []
        if context.needs == "per_tensor" and (source := context.needed_by):
            notes.append(f"tensors stay whole for {source.__name__}, so shares may be uneven")
        if config.offload and context.device_type == "cpu":
            notes.append("offload has nothing to do on a CPU")
        if config.overlap_gather and config.stage == 3:
            notes.append("overlap_gather has nothing to do at stage 3")
        if (share := cls._kept_share(context)) > config.keep_gathered:
            notes.append(f"auto keeps {share:.0%} of the blocks gathered through a window")
        chooses = config.wrap or config.overlap_gather or not config.reshard_after_forward
        chooses = chooses or config.keep_gathered
        if chooses and not context.reducer.chosen_blocks:
            notes.append(f"{context.reducer.name} chooses for itself what to gather and free")
        return notes

    @classmethod
    def configure_reducer(cls, settings: ReducerSettings, context: Context) -> ReducerSettings:
        config = cls.config_in(context)
        return replace(
            settings,
            stage=config.stage,
            degree=cls._degree(context),
            bucket_mb=config.bucket_mb,
            keep_whole=context.needs == "per_tensor",
            offload=config.offload,
            overlap_gather=config.overlap_gather and config.stage < 3,
            wrap=config.wrap,
            reshard_after_forward=config.reshard_after_forward,
            keep_gathered=cls._kept_share(context),
        )

    @classmethod
    def _kept_share(cls, context: Context) -> float:
        """Under `auto`, whole weights get what their shares and state leave of half the memory."""
        config: Sharding.Config = cls.config_in(context)
        is_open = context.strategy.auto and context.reducer.chosen_blocks
        if config.stage < 3 or config.keep_gathered or not is_open:
            return config.keep_gathered
        if not context.memory or (least := context.share_of_memory()) >= 0.5:
            return 0.0
        if (most := context.share_of_memory(keep_gathered=1.0)) <= 0.5:
            return 1.0
        return math.floor(100 * (0.5 - least) / (most - least)) / 100

    @classmethod
    def to_deepspeed(cls, config: Config) -> dict[str, Any] | Refusal:
        if config.sharding_degree is not None:
            return Refusal("it shards over all ranks. Unset sharding_degree.")
        zero = ReducerSettings(stage=config.stage, bucket_mb=config.bucket_mb).to_deepspeed()
        if config.offload:
            zero["offload_optimizer"] = {"device": "cpu"}
            return {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
        return {"zero_optimization": zero}

    @classmethod
    def _degree(cls, context: Context) -> int:
        return cls.config_in(context).sharding_degree or context.data_ranks
