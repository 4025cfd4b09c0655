"""The `recompute` toggle, and the wrapper that decides how each call of a block runs."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from metaopt import torch_private
from metaopt.meta.recompute.budget import Budget
from metaopt.meta.recompute.replay import checkpointed
from metaopt.meta.recompute.slices import Slicer
from metaopt.plugin import (
    Context,
    ModelTier,
    Refusal,
    Strategy,
    WrappedForward,
    families,
    find_blocks,
    option,
    register,
)


@register
class Recompute(ModelTier):
    """Drops a block's activations after forward, and runs it again for backward.

    The gradient is the same, dropout included, and running statistics move only once.

        strategy.recompute = True
        strategy.recompute_configs = {"checkpoints": ["TransformerEncoderLayer"]}

    Chen et al., "Training Deep Nets with Sublinear Memory Cost". Korthikanti et al., "Reducing
    Activation Recomputation in Large Transformer Models".
    """

    name = "recompute"
    order = -1
    automatic = True

    @dataclass
    class Config:
        checkpoints: list[str | type] = option(
            [], "The modules to run again, by name or class. Empty finds the repeated blocks."
        )
        share: float | None = option(
            1.0,
            "Of the blocks, from the first on. None is as many as memory needs for each batch.",
            at_least=0,
            at_most=1,
        )
        policy: Literal["full", "selective"] = option(
            "full", "selective keeps the outputs of products and attention, and redoes the rest."
        )
        offload: bool = option(False, "On a GPU, what such a block keeps waits in host memory.")
        slices: int = option(
            1, "Such a block runs its rows in so many parts, one after another.", at_least=1
        )

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if problem := context.unknown_module("checkpoints", cls.config_in(context).checkpoints):
            return Refusal(problem)
        if not (context.has_blocks or cls.config_in(context).checkpoints):
            return Refusal("the model has no repeated blocks. Name modules in checkpoints.")
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        # A pipeline can't split the backward pass of a block that may run again.
        is_free = context.axis_size("pipeline") == 1 and context.reducer.chosen_blocks
        if context.memory and (is_free or context.strategy.memory_gb):
            return "it runs a block again only if a batch would not fit otherwise"
        # Sharding is chosen later, and goes as far as it must to leave half the memory.
        most = {} if context.strategy.sharding else {"stage": 3}
        if context.share_of_memory(**most) > 0.5:
            return "weights, gradients and state leave less than half the memory for activations"
        return None

    @classmethod
    def enable(cls, strategy: Strategy, context: Context) -> None:
        super().enable(strategy, context)
        strategy.recompute_configs = {"share": None}

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        is_idle = cls.config_in(context).offload and context.device_type == "cpu"
        return ["offload has nothing to do on a CPU"] * is_idle

    def setup(self) -> None:
        torch_private.prefer_oldest_graph()
        blocks = find_blocks(self.model, self.config_in(self.context).checkpoints)
        share = self.config.share
        self._budget = None
        if share is None:
            self._budget = Budget(blocks, self.context, self.job)
        for block in blocks if share is None else blocks[: math.ceil(share * len(blocks) - 1e-9)]:
            _Recomputed(block, self.config, self._budget)

    def step(self) -> None:
        if self._budget is not None:
            self._budget.release()
        self.inner.step()

    def stats(self) -> dict[str, float]:
        return {} if self._budget is None else self._budget.stats()


class _Recomputed(WrappedForward):
    slot, toggle = "recompute", "recompute"

    def __init__(self, block: nn.Module, config: Recompute.Config, budget: Budget | None) -> None:
        super().__init__(block)
        self.config, self.budget, self.slicer = config, budget, Slicer(block)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if self.budget is None else self.without("budget")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        config = self.config
        is_whole_graph = torch.compiler.is_compiling() and torch_private.forbids_graph_breaks()
        if self.budget is not None and is_whole_graph:
            return self.__wrapped__(*args, **kwargs)
        if (self.budget is None and config.slices == 1) or is_whole_graph:
            return checkpointed(self.module, self.__wrapped__, config, args, kwargs)
        return self._as_needed(args, kwargs)

    torch_private.starts_no_graph(__call__, recursive=False)

    @torch_private.pausing_compiler
    def _as_needed(self, args: Any, kwargs: Any) -> Any:
        block, forward, slices = self.module, self.__wrapped__, self.config.slices
        if self.budget is not None:
            is_repeated = families.checkpoints_itself(block) or torch_private.is_in_checkpoint()
            if is_repeated or torch_private.is_transforming():
                return torch_private.resuming_compiler(forward, args, kwargs)
            choice = self.budget.choose(block, args, kwargs)
            forward, slices = choice.counted(forward), max(slices, choice.slices)
            if not choice.recomputes:
                return torch_private.resuming_compiler(forward, args, kwargs)
        run = functools.partial(checkpointed, block, forward, self.config)
        return self.slicer.run(run, self.__wrapped__, slices, args, kwargs)
