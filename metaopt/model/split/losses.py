"""The rule for cross entropy, on logits of which each rank has some rows or some classes.

torch's own `loss_parallel` gives a wrong gradient, in silence, for a `log_softmax` that is not
followed by `nll_loss`. Here anything but a plain cross entropy gathers split classes first.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.tensor import SplitTensor, is_split, rule, whole_of


@rule("cross_entropy")
def _cross_entropy(
    axis: SplitAxis,
    func: Any,
    logits: Any,
    target: Any,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Any:
    if logits.ndim > 2 and target.shape == logits.shape[:1] + logits.shape[2:]:
        options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, **others}
        rows = logits.movedim(1, -1).reshape(-1, logits.shape[1])
        loss = func(rows, target.flatten(), reduction=reduction, **options)
        return loss.view(target.shape) if reduction == "none" else loss
    is_plain = logits.ndim == 2 and target.shape == logits.shape[:1]
    if not (is_plain and is_split(logits, axis)) or any(v is not None for v in others.values()):
        return NotImplemented
    target, parts = whole_of(target), logits.parts
    counted = target != ignore_index
    if parts.dim == 0:
        options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        own = func(logits.local, axis.cut(target, parts), reduction="none", **options)
        losses = axis.join(own, parts)
    elif parts.repeats > 1 or (counted & ((target < 0) | (target >= parts.length))).any():
        return NotImplemented
    else:
        losses = _over_split_classes(logits, target, label_smoothing)
    return reduced(losses, counted, ignore_index, reduction)


def reduced(
    losses: torch.Tensor, counted: torch.Tensor, ignore_index: int, reduction: str
) -> torch.Tensor:
    """Through `nll_loss`, so that the graph says over how many items the loss is a mean."""
    ignored = -100 if ignore_index == -100 else -1
    column = torch.where(counted, 0, ignored)
    return F.nll_loss(-losses[:, None], column, ignore_index=ignored, reduction=reduction)


def _over_split_classes(split: SplitTensor, target: torch.Tensor, smoothing: float) -> torch.Tensor:
    """Collective. log Σ exp(logits) − logits[target], sending three numbers for each row."""
    axis, logits = split.axis, whole_of(split.local)
    width, wide = logits.shape[1], torch.promote_types(logits.dtype, torch.float32)
    dtype = wide if torch.is_autocast_enabled(logits.device.type) else logits.dtype
    logits = logits.to(wide)
    logits = logits - axis.group.all_reduce(logits.detach().amax(1, True), dist.ReduceOp.MAX)
    column = target - sum(split.parts.sizes[: axis.rank])
    picked = logits.gather(1, column.clamp(0, width - 1)[:, None])[:, 0]
    picked = picked.masked_fill((column < 0) | (column >= width), 0) * (1 - smoothing)
    if smoothing:
        picked = picked + logits.sum(1) * (smoothing / split.parts.length)
    total, picked = axis.add_up(torch.stack([logits.exp().sum(1), picked])).unbind()
    return (total.log() - picked).to(dtype)
