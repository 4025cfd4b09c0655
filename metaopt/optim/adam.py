"""The forms of Adam that torch lacks, on torch's fused kernel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from metaopt.optim.base import BatchedOptimizer, StateDtype
from metaopt.optim.batch import EntryBatch


class Adam(BatchedOptimizer):
    """torch's Adam, with three more settings.

        m ← β₁m + (1 − β₁)g        v ← β₂v + (1 − β₂)g²
        w ← w − lr·m̂/(√v̂ + eps)    m̂ = m/(1 − β₁ⁿ) and v̂ = v/(1 − β₂ⁿ)

    Args:
        bias_correction: If false, m̂ = m and v̂ = v, as in BERT's optimizer.
        eps_before_correction: Adds eps to √v instead of √v̂, as fairseq, Cerebras and TensorFlow do.
        state_dtype: The dtype in which m and v are kept. With `torch.int8` they have a scale for
            each 256 values, so sharding keeps each tensor whole.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization".
    """

    _state_dtypes = (*BatchedOptimizer._state_dtypes, "int8")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        eps_before_correction: bool = False,
        state_dtype: StateDtype = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
            "bias_correction": bias_correction,
            "eps_before_correction": eps_before_correction,
            "state_dtype": state_dtype,
        }
        super().__init__(params, defaults)

    def _update(self, batch: EntryBatch) -> None:
        lr, decay = float(batch.group["lr"]), batch.group["weight_decay"]
        adam_step(batch, batch.weights, lr, decay, batch.group["decoupled_weight_decay"])
        torch.autograd.graph.increment_version(batch.weights)


class AdamW(Adam):
    """`Adam` with decoupled decay: w ← (1 − lr·weight_decay)·w comes before the step."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        **settings: Any,
    ) -> None:
        settings["decoupled_weight_decay"] = True
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **settings)


def adam_step(
    batch: EntryBatch,
    targets: list[torch.Tensor],
    lr: float,
    decay: float,
    decoupled: bool,
    skip: torch.Tensor | None = None,
) -> None:
    """Advance the moments, and take lr·m̂/(√v̂ + eps) from `targets`, in one pass over memory."""
    group, amsgrad = batch.group, batch.group.get("amsgrad", False)
    (beta1, beta2), eps = map(float, group["betas"]), group["eps"]
    step = batch.step if group["bias_correction"] else math.inf  # βⁿ is then 0.
    if group.get("eps_before_correction"):
        eps /= math.sqrt(1 - beta2**step)
    counts = torch.full([len(targets)], step - 1, dtype=torch.float32, device=targets[0].device)
    adam(
        targets,
        batch.gradients,
        batch.moments("exp_avg"),
        batch.moments("exp_avg_sq"),
        batch.moments("max_exp_avg_sq") if amsgrad else [],
        list(counts.unbind()),
        foreach=False,
        fused=True,
        found_inf=skip,
        decoupled_weight_decay=decoupled,
        amsgrad=amsgrad,
        beta1=beta1,
        beta2=beta2,
        lr=lr,
        weight_decay=decay,
        eps=eps,
        maximize=group.get("maximize", False),
    )
