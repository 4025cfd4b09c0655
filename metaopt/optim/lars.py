"""The arithmetic of LARS. `metaopt.meta.lars` has the formula."""

from collections.abc import Sequence

import torch

from metaopt import torch_private


def trust_ratios(
    weight_norms: torch.Tensor,
    gradient_norms: torch.Tensor,
    decays: torch.Tensor,
    coefficient: float,
    epsilon: float,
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
    foreach: bool,
) -> None:
    """v ← momentum·v + rate·(g + decay·w), then w ← w − v. The gradients may be overwritten.

    `foreach` suits a GPU: it takes few launches and never waits for `rates`. On a CPU it is
    faster to finish each tensor while it is in the cache.
    """
    if not foreach:
        for w, g, v, rate, momentum, decay in zip(
            weights, gradients, velocities, rates.tolist(), momenta, decays, strict=True
        ):
            # SGD's fused kernel does this in one pass, with 1 − dampening for the rate. That keeps
            # 1e-16 of the rate's absolute size, which is below float32's rounding from 1e-8 up.
            alike = w.dtype == g.dtype == torch.float32 and w.stride() == g.stride() == v.stride()
            if alike and momentum and rate > 1e-8:
                torch_private.fused_sgd(w, g, v, momentum=momentum, dampening=1 - rate, decay=decay)
            else:
                w.sub_(v.mul_(momentum).add_(g, alpha=rate).add_(w, alpha=rate * decay))
    elif weights:
        for decay in set(decays) - {0.0}:
            alike = [index for index, other in enumerate(decays) if other == decay]
            torch_private.add_all([gradients[i] for i in alike], [weights[i] for i in alike], decay)
        torch_private.multiply_all(gradients, rates.unbind())
        torch_private.multiply_all(velocities, momenta)
        torch_private.add_all(velocities, gradients, alpha=1.0)
        torch_private.add_all(weights, velocities, alpha=-1.0)
