"""LARS as a plain optimizer, and the arithmetic that `metaopt.meta.lars` shares with it."""

from collections.abc import Sequence

import torch
from torch.optim.optimizer import ParamsT

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator
from metaopt.optim.base import BatchedOptimizer, StateDtype
from metaopt.optim.batch import EntryBatch
from metaopt.optim.norms import squared_norms
from metaopt.optim.on_device import scale_each


class Lars(BatchedOptimizer):
    """Momentum SGD, with a step for each tensor in proportion to the tensor's norm.

        r = lars_coeff·‖w‖ / (‖g‖ + weight_decay·‖w‖ + eps)      1 if either norm is 0
        v ← momentum·v + lr·r·(g + weight_decay·w)
        w ← w − v

    Without `trust_ratio`, r is 1. It needs whole tensors. `strategy.lars` computes the same on
    slices.

    You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks".
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0005,
        *,
        lars_coeff: float = 0.001,
        eps: float = 0.0,
        trust_ratio: bool = True,
        state_dtype: StateDtype = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "lars_coeff": lars_coeff,
            "eps": eps,
            "trust_ratio": trust_ratio,
            "state_dtype": state_dtype,
        }
        super().__init__(params, defaults)

    def _update(self, batch: EntryBatch) -> None:
        group, count = batch.group, len(batch.weights)
        norms = squared_norms([*batch.weights, *batch.gradients], batch.weights[0].device).sqrt_()
        ratios = trust_ratios(
            norms[:count], norms[count:], group["weight_decay"], group["lars_coeff"], group["eps"]
        )
        if not group["trust_ratio"]:
            ratios.fill_(1.0)
        batch_step(batch, ratios * float(group["lr"]), [group["weight_decay"]] * count)


def batch_step(batch: EntryBatch, rates: torch.Tensor, decays: Sequence[float]) -> None:
    """`momentum_step` on a batch."""
    foreach = is_accelerator(batch.weights[0].device)
    momentum_step(
        batch.weights,
        [g.clone() for g in batch.gradients] if foreach else batch.gradients,
        batch.moments("velocity"),
        rates=rates,
        momenta=[float(batch.group["momentum"])] * len(decays),
        decays=decays,
    )


def trust_ratios(
    weight_norms: torch.Tensor,
    gradient_norms: torch.Tensor,
    decays: torch.Tensor | float,
    coefficient: torch.Tensor | float,
    epsilon: torch.Tensor | float,
) -> torch.Tensor:
    """One ratio for each tensor, and 1 where either of its norms is 0."""
    ratios = coefficient * weight_norms / (gradient_norms + decays * weight_norms + epsilon)
    return torch.where((weight_norms == 0) | (gradient_norms == 0), 1.0, ratios)


def momentum_step(
    weights: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor],
    velocities: Sequence[torch.Tensor],
    *,
    rates: torch.Tensor,
    momenta: Sequence[float],
    decays: Sequence[float],
    skip: torch.Tensor | None = None,
) -> None:
    """v ← momentum·v + rate·(g + decay·w), then w ← w − v. The gradients may be overwritten.

    On an accelerator it takes few launches and never waits for `rates`. On a CPU it is
    faster to finish each tensor while it is in the cache.

    Where `skip`, a float32, is 1, nothing changes. That needs momenta above 0, and tensors that are
    laid out alike.
    """
    if weights and not is_accelerator(weights[0].device):
        for w, g, v, rate, momentum, decay in zip(
            weights, gradients, velocities, rates.tolist(), momenta, decays, strict=True
        ):
            # SGD's fused kernel does this in one pass, with 1 − dampening for the rate. That keeps
            # 1e-16 of the rate's absolute size, which is below float32's rounding from 1e-8 up.
            alike = w.dtype == g.dtype == torch.float32 and w.stride() == g.stride() == v.stride()
            if alike and momentum and rate > 1e-8:
                torch_private.fused_sgd([w], [g], [v], momentum, dampening=1 - rate, decay=decay)
            else:
                w.sub_(v.mul_(momentum).add_(g, alpha=rate).add_(w, alpha=rate * decay))
    elif weights:
        add_decay(gradients, weights, decays)
        scale_each(gradients, rates)
        if skip is None:
            torch_private.multiply_all(velocities, momenta)
            torch_private.add_all(velocities, gradients, alpha=1.0)
            torch_private.add_all(weights, velocities, alpha=-1.0)
            return
        for momentum in set(momenta):
            ws, gs, vs = _having(momentum, momenta, weights, gradients, velocities)
            torch_private.fused_sgd(ws, gs, vs, momentum, skip=skip)


def add_decay(
    gradients: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], decays: Sequence[float]
) -> None:
    """g ← g + decay·w"""
    for decay in set(decays) - {0.0}:
        own_gradients, own_weights = _having(decay, decays, gradients, weights)
        torch_private.add_all(own_gradients, own_weights, decay)


def _having(
    value: float, values: Sequence[float], *lists: Sequence[torch.Tensor]
) -> list[list[torch.Tensor]]:
    """Of each list, the tensors in whose place `values` has `value`."""
    return [[t for t, own in zip(each, values, strict=True) if own == value] for each in lists]
