"""SGD with decoupled weight decay."""

from __future__ import annotations

import torch
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from metaopt import torch_private
from metaopt.optim.base import BatchedOptimizer, StateDtype
from metaopt.optim.batch import EntryBatch


class SGDW(BatchedOptimizer):
    """Momentum SGD whose decay stays out of the momentum. With `nesterov` it is fairseq's NAG.

        b ← momentum·b + g
        w ← (1 − lr·weight_decay)·w − lr·b         with nesterov, g + momentum·b in b's place

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization".
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        state_dtype: StateDtype = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "state_dtype": state_dtype,
        }
        super().__init__(params, defaults)

    def _update(self, batch: EntryBatch) -> None:
        group = batch.group
        lr, momentum = float(group["lr"]), group["momentum"]
        if decay := group["weight_decay"]:
            torch_private.scale_all(batch.weights, 1 - lr * decay)
        buffers = batch.moments("momentum_buffer") if momentum else []
        sgd(
            batch.weights,
            batch.gradients,
            buffers or [None] * len(batch.weights),  # type: ignore[arg-type]
            foreach=False,
            fused=True,
            weight_decay=0.0,
            momentum=momentum,
            lr=lr,
            dampening=0.0,
            nesterov=group["nesterov"],
            maximize=False,
        )
        torch.autograd.graph.increment_version(batch.weights)
