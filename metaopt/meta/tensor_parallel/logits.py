"""Loss parallel: logits of which each rank has a part of the vocabulary.

torch's own `loss_parallel` gives a wrong gradient, in silence, for a `log_softmax` that is not
followed by `nll_loss`. Here anything but a plain cross entropy gathers the logits first.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from metaopt import torch_private
from metaopt.plugin import Group, autograd, map_tensors

_OF_THE_LOCAL_TENSOR = {
    *("dtype", "device", "layout", "is_cuda", "is_meta", "ndim", "dim", "is_floating_point"),
    *("requires_grad", "grad_fn", "register_hook", "_is_view", "__hash__"),
}
_KEEP_THE_SHAPE = {"clone", "contiguous", "detach", "double", "float", "to"}


class SplitLogits(torch.Tensor):
    """Behaves as the whole logits do. Once anything has needed them whole, it is those."""

    _local: torch.Tensor
    _group: Group
    _whole: torch.Tensor | None

    @classmethod
    def of(cls, local: torch.Tensor, group: Group) -> SplitLogits:
        logits = local.as_subclass(cls)
        logits._local, logits._group, logits._whole = local, group, None
        return logits

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and first._whole is None:
            name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
            if (
                result := first._without_gathering(name, func, args[1:], kwargs)
            ) is not NotImplemented:
                return result
        args, kwargs = map_tensors(
            lambda t: t._gathered() if isinstance(t, cls) else t, (args, kwargs)
        )
        return func(*args, **kwargs)

    def _gathered(self) -> torch.Tensor:
        """Collective."""
        if self._whole is None:
            sizes = [self._local.shape[-1]] * self._group.size
            with torch.enable_grad():  # A loss may use it after a metric has.
                self._whole = autograd.all_gather(
                    self._local, self._group, -1, sizes, replicated=True
                )
        return self._whole

    def _without_gathering(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        local, group = self._local, self._group
        shape = (*local.shape[:-1], local.shape[-1] * group.size)
        if name in _OF_THE_LOCAL_TENSOR:
            return func(local, *args, **kwargs)
        if name in _KEEP_THE_SHAPE:
            result = func(local, *args, **kwargs)
            return self if result is local else self.of(result, group)
        if name in ("shape", "size", "view", "reshape", "flatten"):
            result = func(torch.empty(shape, dtype=local.dtype, device="meta"), *args, **kwargs)
            if not isinstance(result, torch.Tensor):
                return result
            if result.shape[-1:] == shape[-1:] and result.dtype == local.dtype:
                return self.of(local.reshape(*result.shape[:-1], local.shape[-1]), group)
        if name == "__getitem__" and _spares_last_dim(args[0], local.ndim):
            return self.of(local[args[0]], group)
        if func is F.cross_entropy and local.ndim == 2 and len(args) == 1:
            return _cross_entropy(local, group, *args, **kwargs)
        return NotImplemented


def _spares_last_dim(index: Any, ndim: int) -> bool:
    index = index if isinstance(index, tuple) else (index,)
    if not all(item is ... or type(item) in (int, slice) for item in index):
        return False
    return index[-1] in (slice(None), ...) or (len(index) < ndim and ... not in index)


def _cross_entropy(
    logits: torch.Tensor,
    group: Group,
    target: torch.Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Any:
    """Collective. log Σ exp(logits) − logits[target], sending three numbers for each row."""
    width = logits.shape[1]
    counted = target != ignore_index
    is_plain = target.shape == logits.shape[:1] and all(value is None for value in others.values())
    if not is_plain or (counted & ((target < 0) | (target >= width * group.size))).any():
        return NotImplemented
    if torch.is_autocast_enabled(logits.device.type) or logits.itemsize > 2:
        dtype = torch.promote_types(logits.dtype, torch.float32)
    else:
        dtype = logits.dtype
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    logits = logits - group.all_reduce(logits.detach().amax(1, keepdim=True), dist.ReduceOp.MAX)
    column = target - group.rank * width
    picked = logits.gather(1, column.clamp(0, width - 1)[:, None])[:, 0]
    picked = picked.masked_fill((column < 0) | (column >= width), 0) * (1 - label_smoothing)
    if label_smoothing:
        picked = picked + logits.mean(1) * (label_smoothing / group.size)
    total, picked = autograd.sum_partial(torch.stack([logits.exp().sum(1), picked]), group)
    losses = (total.log() - picked).masked_fill(~counted, 0)
    if reduction != "none":
        losses = losses.sum() / (counted.sum() if reduction == "mean" else 1)
    return losses.to(dtype)
