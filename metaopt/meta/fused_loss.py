"""The `fused_loss` toggle."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.plugin import (
    Context,
    ModelTier,
    Readback,
    Refusal,
    WrappedForward,
    entry_points,
    families,
    find_head,
    is_accelerator,
    lazy_logits,
    note_fallback,
    option,
    register,
    wrappers_of,
)

_LOGITS_IN_A_CHUNK = 2**25
_SMALLEST_VOCABULARY = 4096
"""For `auto`. With fewer classes, the logits are no larger than a block's activations."""


@register
class FusedLoss(ModelTier):
    """The head gives logits that are computed only when they are read.

    Cross entropy, and the log-probabilities of chosen tokens, are taken in chunks and only at
    positions that have a label. Any other use computes the whole logits.

        strategy.fused_loss = True
        loss = F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    """

    name = "fused_loss"
    order = 30
    automatic = True

    @dataclass
    class Config:
        chunk_size: int | None = option(
            None, "Positions whose logits exist at once. None goes by the vocabulary.", at_least=1
        )

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not (reducer := context.reducer).chosen_blocks:
            return Refusal(f"{reducer.name} watches the head's output. {reducer.remedy}")
        if find_head(context.model) is None:
            return Refusal("the model does not end in a plain nn.Linear outside its blocks.")
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        head, strategy = find_head(context.model), context.strategy
        if head is None or head.out_features < _SMALLEST_VOCABULARY:
            return None
        # Split logits can be read only by all ranks together, which is the user's to choose.
        if (
            context.axis_size("tensor") > 1
            and not strategy.tensor_parallel_configs["loss_parallel"]
        ):
            return None
        return f"a loss needs few of the {head.out_features:,} logits of each position"

    @classmethod
    def chunk_size(cls, context: Context, head: nn.Linear) -> int:
        """A chunk adds to the whole weight's gradient, so a wide head gets a larger one."""
        usual = max(_LOGITS_IN_A_CHUNK // head.out_features, head.in_features // 2)
        if limit := context.strategy.memory_gb:  # A chunk's four tensors get a tenth of it.
            usual = min(usual, max(int(limit * 1e8) // (16 * head.out_features), 1))
        return cls.config_in(context).chunk_size or usual

    def setup(self) -> None:
        if (head := find_head(self.model)) is None:
            return
        for wrapper in wrappers_of(head):
            if wrapper.slot == "layer" and wrapper.toggle != "tensor_parallel":
                note_fallback(head, self.name, f"is computed by {wrapper.toggle}")
                return
        lazy_head = _LazyHead(head, self.chunk_size(self.context, head))
        for entry in entry_points(self.model):
            if entry is not head and hasattr(entry, "config"):
                _WithLabels(entry, lazy_head)


class _LazyHead(WrappedForward):
    toggle = "fused_loss"

    def __init__(self, head: nn.Linear, chunk_size: int) -> None:
        super().__init__(head)
        self.chunk_size = chunk_size
        self.made: list[Any] | None = None
        """During a forward pass that has `labels` on an accelerator, the logits so far."""
        self.labels: Readback | None = None

    def __call__(self, input: torch.Tensor) -> Any:
        if torch.compiler.is_compiling() and torch_private.forbids_graph_breaks():
            return self.__wrapped__(input)
        return self._lazy(input)

    torch_private.starts_no_graph(__call__, recursive=False)

    @torch_private.never_compiled
    def _lazy(self, hidden: torch.Tensor) -> Any:
        head: Any = self.module
        positions = hidden.shape[:-1].numel()
        gains = torch.is_grad_enabled() or positions > self.chunk_size
        if not (gains and hidden.ndim > 1 and positions) or torch_private.is_transforming():
            return self.__wrapped__(hidden)
        if hidden.dtype != head.weight.dtype and not torch.is_autocast_enabled(hidden.device.type):
            return self.__wrapped__(hidden)  # It raises torch's own error.
        logits = lazy_logits(hidden, head.weight, head.bias, self.chunk_size)
        if (labels := self.labels) is not None and self.made is not None:
            logits.projection.most_labels = lambda: int(labels.wait())
            self.made.append(logits.projection)
        return logits


class _WithLabels(WrappedForward):
    """For a Hugging Face model, which takes its own loss.

    Its labels are counted before the blocks are queued, so the loss need not wait for those.
    """

    toggle = "fused_loss"

    def __init__(self, model: nn.Module, head: _LazyHead) -> None:
        super().__init__(model)
        self.head = head

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_whole_graph = torch.compiler.is_compiling() and torch_private.forbids_graph_breaks()
        if is_whole_graph or not torch.is_tensor(kwargs.get("shift_labels", kwargs.get("labels"))):
            return self.__wrapped__(*args, **kwargs)
        return self._counted(args, kwargs)

    torch_private.starts_no_graph(__call__, recursive=False)

    @torch_private.pausing_compiler
    def _counted(self, args: Any, kwargs: Any) -> Any:
        head, labels = self.head, kwargs.get("shift_labels", kwargs.get("labels"))
        if is_accelerator(labels.device) and families.uses_stock_loss(self.module):
            head.labels, head.made = Readback(labels.ne(-100).sum()), []
        try:
            with families.scoring_only_labels():
                return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)
        finally:
            for projection in head.made or ():  # A later loss may have other labels.
                projection.most_labels = None
            head.labels = head.made = None
