"""The `context_parallel` toggle."""

from dataclasses import dataclass
from typing import Any

import torch

from metaopt.plugin import (
    Anatomy,
    Batch,
    Context,
    ModelTier,
    Refusal,
    SplitAxis,
    WrappedForward,
    families,
    follow_splits,
    keeping_outputs_split,
    on_own_rows,
    option,
    register,
)
from metaopt.torch_private import never_compiled


@register
class ContextParallel(ModelTier):
    """Gives each of `degree` ranks a part of every sequence, and for attention some of the heads.

    The ranks read the same batch. An operation that mixes positions in another way gets the whole
    sequence, so the result is that of one process.

        strategy.context_parallel = True
        loss = optimizer.train_batch(inputs)

    The exchange is that of Ulysses: Jacobs et al., arXiv 2309.14509.
    """

    name = "context_parallel"
    order = -3
    needs_train_batch = True

    @dataclass
    class Config:
        degree: int = option(2, "Ranks over which each sequence is cut.", at_least=2)

    config: Config

    @classmethod
    def claim_axis(cls, context: Context) -> tuple[str, int]:
        return "context", cls.config_in(context).degree

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not (reducer := context.reducer).subgroups:
            return Refusal(f"{reducer.name} gives every rank a batch of its own. {reducer.remedy}")
        if not Anatomy.of(context.model).blocks:
            return Refusal("it cuts the sequence in a list of repeated blocks, and there is none.")
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        length = families.longest_sequence(context.model)
        if length >= 2**15 and context.share_of_memory(stage=1, sharding_degree=None) > 0.5:
            return f"it divides the activations of sequences, which may have {length:,} positions"
        return None

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        degree, count = cls.config_in(context).degree, len(Anatomy.of(context.model).blocks)
        return [f"{count} blocks run on 1/{degree} of the sequence"]

    def setup(self) -> None:
        anatomy = Anatomy.of(self.model)
        self._axis = SplitAxis(self.job.topology, "context", self.name)
        follow_splits(self.model, set(anatomy.blocks), self._axis, cuts=True)
        for experts in filter(families.takes_routed_tokens, anatomy.experts):
            _OwnTokens(experts)

    def compute_loss(self, batch: Batch) -> tuple[torch.Tensor, float]:
        """A `loss_fn` gets whole outputs. For any other loss, a rank has only its own logits."""
        if batch.loss_fn is not None and batch.forward is None:
            return self.inner.compute_loss(batch)
        with keeping_outputs_split(self.model, self._axis):
            return self.inner.compute_loss(batch)


class _OwnTokens(WrappedForward):
    """Experts sort their tokens, which would gather them, though each is treated by itself."""

    slot, toggle = "context", "context_parallel"

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return on_own_rows(self.__wrapped__, *args, **kwargs)
