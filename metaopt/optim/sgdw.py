"""SGD with decoupled weight decay."""

from __future__ import annotations

from torch.optim.optimizer import ParamsT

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
        buffers = batch.moments("momentum_buffer") if momentum else batch.gradients
        for w, g, b in zip(batch.weights, batch.gradients, buffers, strict=True):
            if momentum:
                b.mul_(momentum).add_(g)
            direction = g.add(b, alpha=momentum) if group["nesterov"] else b
            w.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
