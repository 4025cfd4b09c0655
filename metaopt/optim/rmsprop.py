"""RMSprop as TensorFlow computes it."""

from __future__ import annotations

from torch.optim.optimizer import ParamsT

from metaopt.optim.base import BatchedOptimizer, StateDtype
from metaopt.optim.batch import EntryBatch


class RMSpropTF(BatchedOptimizer):
    """The RMSprop of the EfficientNet and MobileNet recipes.

        g ← g + weight_decay·w
        v ← alpha·v + (1 − alpha)·g²               v starts at 1
        b ← momentum·b + lr·g/√(v + eps)
        w ← w − b

    `centered` subtracts the square of g's running mean under the root. torch's RMSprop starts v at
    0, and has eps outside the root and lr outside b.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        state_dtype: StateDtype = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "state_dtype": state_dtype,
        }
        super().__init__(params, defaults)

    def _update(self, batch: EntryBatch) -> None:
        group = batch.group
        lr, alpha, momentum = float(group["lr"]), group["alpha"], group["momentum"]
        squares = batch.moments("exp_avg_sq", initial=1.0)
        means = batch.moments("exp_avg") if group["centered"] else []
        buffers = batch.moments("momentum_buffer") if momentum else []
        for index, (w, g, v) in enumerate(
            zip(batch.weights, batch.gradients, squares, strict=True)
        ):
            if group["weight_decay"]:
                g = g.add(w, alpha=group["weight_decay"])
            v.mul_(alpha).addcmul_(g, g, value=1 - alpha)
            if means:
                mean = means[index].lerp_(g, 1 - alpha)
                v = v.addcmul(mean, mean, value=-1).clamp_(min=0)  # Rounding can take it below.
            root = v.add(group["eps"]).sqrt_()
            if buffers:
                w.sub_(buffers[index].mul_(momentum).addcdiv_(g, root, value=lr))
            else:
                w.addcdiv_(g, root, value=-lr)
