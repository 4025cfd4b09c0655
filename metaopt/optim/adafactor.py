"""Adafactor as fairseq and Cerebras compute it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from metaopt.optim.base import BatchedOptimizer, StateDtype
from metaopt.optim.batch import EntryBatch


class Adafactor(BatchedOptimizer):
    """Keeps a matrix's second moment as the means of its rows and of its columns.

        V ← βV + (1 − β)(g² + eps[0])              β = 1 − n^decay_rate
        u = g/√V, divided by max(1, rms(u)/clip_threshold)
        α = lr·max(eps[1], rms(w))                 just lr without scale_parameter
        w ← w − α·(u + weight_decay·w)

    With `beta1`, α·u is averaged over the steps. With `relative_step`, min(0.01, 1/√n) takes the
    place of lr, or with `warmup_init` min(1e-6·n, 1/√n). torch's Adafactor always scales, caps lr
    at 1/√n and decays by lr alone. `state_dtype` is for the moments that are not factored.

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".
    """

    _one_at_a_time = True  # What is kept depends on the shape.

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        eps: tuple[float, float] = (1e-30, 1e-3),
        weight_decay: float = 0.0,
        *,
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        scale_parameter: bool = True,
        relative_step: bool = False,
        warmup_init: bool = False,
        state_dtype: StateDtype = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
            "state_dtype": state_dtype,
        }
        super().__init__(params, defaults)

    def _update(self, batch: EntryBatch) -> None:
        group, n = batch.group, batch.step
        lr, share = float(group["lr"]), n ** group["decay_rate"]
        if group["relative_step"]:
            lr = min(1e-6 * n if group["warmup_init"] else 0.01, 1 / math.sqrt(n))

        (w,), (g,), (state,) = batch.weights, batch.gradients, batch.states
        squares = g.square().add_(group["eps"][0])
        if w.ndim > 1:
            rows = _average(state, "row_var", squares.mean(-1), share)
            columns = _average(state, "col_var", squares.mean(-2), share)
            u = g * (rows / rows.mean(-1, keepdim=True)).rsqrt_().unsqueeze(-1)
            u.mul_(columns.rsqrt().unsqueeze(-2))
        else:
            u = g / batch.moments("exp_avg_sq")[0].lerp_(squares, share).sqrt()
        rate = lr * _rms(w).clamp(min=group["eps"][1]) if group["scale_parameter"] else lr
        u.mul_(rate / (_rms(u) / group["clip_threshold"]).clamp(min=1))
        if group["beta1"] is not None:
            u = batch.moments("exp_avg")[0].lerp_(u, 1 - group["beta1"])
        w.mul_(1 - rate * group["weight_decay"]).sub_(u)


def _average(state: dict[str, Any], key: str, value: torch.Tensor, share: float) -> torch.Tensor:
    average = state[key].to(value.dtype) if key in state else torch.zeros_like(value)
    state[key] = average.lerp_(value, share)
    return average


def _rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean().sqrt()
