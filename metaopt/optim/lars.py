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

    `foreach` suits a GPU: it takes few launches and never waits for `rates`. On a CPU it is three
    times as fast to finish each tensor while it is in the cache.
    """
    if not foreach:
        for w, g, v, rate, momentum, decay in zip(
            weights, gradients, velocities, rates.tolist(), momenta, decays, strict=True
        ):
            v.mul_(momentum).add_(g, alpha=rate)
            if decay:
                v.add_(w, alpha=rate * decay)
            w.sub_(v)
    elif weights:
        for decay in set(decays) - {0.0}:
            alike = [index for index, other in enumerate(decays) if other == decay]
            torch_private.add_all([gradients[i] for i in alike], [weights[i] for i in alike], decay)
        torch_private.multiply_all(gradients, rates.unbind())
        torch_private.multiply_all(velocities, momenta)
        torch_private.add_all(velocities, gradients, alpha=1.0)
        torch_private.add_all(weights, velocities, alpha=-1.0)
