"""The `context_parallel` toggle."""

import inspect
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

from metaopt.meta.context_parallel.blocks import CutBlock
from metaopt.meta.context_parallel.sequence import Sequence
from metaopt.plugin import (
    Batch,
    Context,
    ModelTier,
    Refusal,
    Topology,
    autograd,
    find_blocks,
    is_causal,
    modules_in,
    option,
    register,
)

_IGNORED = -100


@register
class ContextParallel(ModelTier):
    """Gives each of `degree` ranks a part of every sequence, and for attention some of the heads.

    The ranks read the same batch. The result is that of one process.

        strategy.context_parallel = True
        loss = optimizer.train_batch(inputs)

    The exchange is that of Ulysses: Jacobs et al., arXiv 2309.14509.
    """

    name = "context_parallel"
    order = 1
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
        config = getattr(context.model, "config", None)
        if getattr(config, "is_encoder_decoder", False):
            return Refusal("it cuts one sequence, but an encoder and a decoder have one each.")
        if not (blocks := _blocks_of(context.model)):
            return Refusal("it cuts the sequence in a list of repeated blocks, and there is none.")
        for name, block in blocks.items():
            if any(hasattr(module, "track_running_stats") for module in block.modules()):
                return Refusal(f"{name} normalises over all positions, of which a rank has some.")
        degree, split = cls.config_in(context).degree, context.axis_size("tensor")
        if (heads := getattr(config, "num_attention_heads", 0)) // split % degree:
            each = f"{heads // split} heads{' on each tensor rank' * (split > 1)}"
            return Refusal(f"attention has {each}, which a degree of {degree} does not divide.")
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        length = getattr(getattr(context.model, "config", None), "max_position_embeddings", 0)
        if length >= 2**15 and context.is_tight(stage=1, degree=context.data_ranks):
            return f"it divides the activations of sequences, which may have {length:,} positions"
        return None

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        degree, count = cls.config_in(context).degree, len(_blocks_of(context.model))
        return [f"{count} blocks run on 1/{degree} of the sequence"]

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        blocks = _blocks_of(model)
        for name, block in blocks.items():
            CutBlock(block, name, topology.collectives("context"), name == list(blocks)[-1])

    def compute_loss(self, batch: Batch) -> tuple[torch.Tensor, float]:
        """A causal language model computes logits only for this rank's positions."""
        group, labels = self.job.topology.collectives("context"), batch.kwargs.get("labels")
        if batch.loss_fn or labels is None or not self._can_keep_logits(batch):
            return self.inner.compute_loss(batch)
        shifted = batch.kwargs.get("shift_labels", F.pad(labels[:, 1:], (0, 1), value=_IGNORED))
        sequence, count = Sequence(shifted.shape[1], group), int(shifted.ne(_IGNORED).sum())
        own = {
            "shift_labels": sequence.cut(shifted, 1),
            "logits_to_keep": torch.arange(sequence.size, device=labels.device) + sequence.start,
            "num_items_in_batch": count / group.size,
        }
        loss, _ = self.inner.compute_loss(replace(batch, kwargs={**batch.kwargs, **own}))
        total = autograd.sum_gradient(autograd.sum_partial(loss, group), group)
        return total / group.size, count

    def _can_keep_logits(self, batch: Batch) -> bool:
        model = getattr(self.model, "get_base_model", lambda: self.model)()
        arguments = inspect.signature(model.forward).parameters
        return (
            is_causal(model)
            and {"logits_to_keep", "kwargs"} <= arguments.keys()
            and not {"logits_to_keep", "num_items_in_batch"} & batch.kwargs.keys()
            and batch.kwargs["labels"].shape[-1] >= self.config.degree
            and getattr(model.loss_function, "__name__", None) == "ForCausalLMLoss"
            and not hasattr(self.model, "prompt_encoder")
        )


def _blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """A Hugging Face model may name its embeddings among its blocks. Those are in no list."""
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    blocks = set(find_blocks(model)) & {child for each in lists for child in each.children()}
    return {name: module for name, module in modules_in(model).items() if module in blocks}
