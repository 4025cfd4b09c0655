"""Steps by the sign of a momentum."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.optim.optimizer import ParamsT

from metaopt.comm.accelerator import is_accelerator
from metaopt.optim.base import BatchedOptimizer, StateDtype
from metaopt.optim.batch import EntryBatch

_CHUNK = 2**16


class Lion(BatchedOptimizer):
    """Moves every element by the same amount, and keeps one moment where Adam keeps two.

        w ← (1 − lr·weight_decay)·w − lr·sign(β₁m + (1 − β₁)g)
        m ← β₂m + (1 − β₂)g

    Chen et al., "Symbolic Discovery of Optimization Algorithms".
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        state_dtype: StateDtype = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "weight_decay": weight_decay,
            "state_dtype": state_dtype,
        }
        super().__init__(params, defaults)

    def _update(self, batch: EntryBatch) -> None:
        lr, decay = float(batch.group["lr"]), batch.group["weight_decay"]
        beta1, beta2 = batch.group["betas"]
        for tensors in zip(batch.weights, batch.gradients, batch.moments("exp_avg"), strict=True):
            for w, g, m in _chunks(tensors):
                direction = m.lerp(g, 1 - beta1).sign_()
                m.lerp_(g, 1 - beta2)
                if decay:
                    w.mul_(1 - lr * decay)
                w.sub_(direction, alpha=lr)


def _chunks(tensors: tuple[torch.Tensor, ...]) -> Iterable[tuple[torch.Tensor, ...]]:
    """Pieces that stay in a CPU's cache through all of their passes."""
    first = tensors[0]
    if first.numel() <= _CHUNK or not first.is_contiguous() or is_accelerator(first.device):
        return [tensors]
    return zip(*(tensor.view(-1).split(_CHUNK) for tensor in tensors), strict=True)
