"""LAMB as a plain optimizer, and the arithmetic that `metaopt.meta.lamb` shares with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator
from metaopt.optim.adam import adam_step
from metaopt.optim.base import BatchedOptimizer, StateDtype
from metaopt.optim.batch import Entry, EntryBatch, batches, real
from metaopt.optim.norms import squared_norms
from metaopt.optim.on_device import scale_each, to_device


class Lamb(BatchedOptimizer):
    """Adam's direction, with a step for each tensor in proportion to the tensor's norm.

        u = m̂/(√v̂ + eps) + weight_decay·w
        r = min(‖w‖, max_weight_norm)/‖u‖        1 if either side is 0
        w ← w − lr·r·u

    `trust_bounds` holds r between two numbers, and without `trust_ratio` it is 1.
    It needs whole tensors. `strategy.lamb` computes the same on slices.

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        bias_correction: bool = True,
        max_weight_norm: float | None = None,
        trust_ratio: bool = True,
        trust_bounds: tuple[float, float] | None = None,
        state_dtype: StateDtype = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "max_weight_norm": max_weight_norm,
            "trust_ratio": trust_ratio,
            "trust_bounds": trust_bounds,
            "state_dtype": state_dtype,
        }
        super().__init__(params, defaults)

    def _update(self, batch: EntryBatch) -> None:
        directions, squares = _directions(batch)
        _descend(batch.weights, directions, squares, batch.group)


def lamb_step(
    entries: Sequence[Entry],
    device: torch.device,
    sum_per_tensor: Callable[[torch.Tensor], torch.Tensor] | None,
    skip: torch.Tensor | None = None,
) -> torch.Tensor:
    """Update `entries`, whose groups have `Lamb`'s settings, and return their trust ratios.

    Where they are slices, `sum_per_tensor` is called once, with a row for each. Until it returns,
    the gradients' memory holds the directions. Where `skip`, a float32, is 1, nothing changes.
    """
    ratios = torch.ones(len(entries), dtype=torch.float64, device=device)
    table, waiting = ratios.new_zeros(len(entries), 2), []
    for batch in batches(entries):
        directions, squares = _directions(batch, skip)
        rows = to_device(batch.indices, torch.long, device)
        if sum_per_tensor is None:
            ratios[rows] = _descend(batch.weights, directions, squares, batch.group, skip).to(
                device
            )
        else:
            table[rows] = squares.to(device)
            torch_private.copy_all([real(entries[i].gradient) for i in batch.indices], directions)
            waiting.append((rows, [entries[i] for i in batch.indices]))
    if sum_per_tensor is not None:
        table = sum_per_tensor(table)
        for rows, members in waiting:
            weights = [real(entry.weight) for entry in members]
            directions = [real(entry.gradient) for entry in members]
            ratios[rows] = _descend(weights, directions, table[rows], members[0].group, skip)
    return ratios


def _directions(
    batch: EntryBatch, skip: torch.Tensor | None = None
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """u for each tensor, and a row with its ‖w‖² and ‖u‖²."""
    directions, device = batch.scratch(), batch.weights[0].device
    torch_private.copy_all(directions, batch.weights)
    weight_squares = squared_norms(directions, device)
    # AdamW makes (1 − lr·decay)·w − lr·m̂/(√v̂ + eps) of w, and with these settings that is u.
    decay = batch.group["weight_decay"] - 1
    adam_step(batch, directions, lr=-1.0, decay=decay, decoupled=True, skip=skip)
    return directions, torch.stack([weight_squares, squared_norms(directions, device)], dim=1)


def _descend(
    weights: Sequence[torch.Tensor],
    directions: Sequence[torch.Tensor],
    squares: torch.Tensor,
    group: Mapping[str, Any],
    skip: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns the trust ratios."""
    weight_norms, direction_norms = squares.sqrt().unbind(1)
    cap = group["max_weight_norm"] if group.get("trust_ratio", True) else 0.0
    if cap is not None:
        weight_norms = weight_norms.clamp(max=cap)
    ratios = weight_norms / direction_norms
    if bounds := group.get("trust_bounds"):
        ratios = ratios.clamp(*bounds)
    ratios = torch.where((weight_norms == 0) | (direction_norms == 0), 1.0, ratios)

    lr = float(group["lr"])
    if not is_accelerator(weights[0].device):
        for weight, direction, ratio in zip(weights, directions, ratios.tolist(), strict=True):
            weight.sub_(direction, alpha=lr * ratio)
    else:  # The host never waits for the ratios.
        scale_each(directions, ratios if skip is None else ratios.masked_fill(skip.bool(), 0.0))
        torch_private.add_all(weights, directions, alpha=-lr)
    return ratios
