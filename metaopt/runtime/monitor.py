"""Figures about a running stack, for logs."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Sequence

import torch

from metaopt.comm.meter import meter
from metaopt.optim.norms import squared_norms
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import Run


class Monitor:
    """Each reading covers the time since the one before."""

    def __init__(self, run: Run, members: Sequence[MetaOptimizer]) -> None:
        self._run, self._members = run, members
        self.restart()

    def restart(self) -> None:
        run = self._run
        self._time, self._meter = time.perf_counter(), dataclasses.replace(meter)
        self._updates, self._windows, self._items = (
            run.updates,
            run.engine.windows,
            run.engine.items,
        )

    def read(self) -> dict[str, float]:
        run, engine = self._run, self._run.engine
        seconds, windows = time.perf_counter() - self._time, max(engine.windows - self._windows, 1)
        stats = {
            "updates": run.updates,
            "skipped_windows": engine.windows - run.updates,
            "updates_per_second": (run.updates - self._updates) / seconds,
            "items_per_second": (engine.items - self._items) / seconds,
            "grad_norm": run.last_gradient.norm,
            "loss_scale": run.outcome.loss_scale,
            "bytes_sent_per_window": (meter.bytes_sent - self._meter.bytes_sent) / windows,
            "collectives_per_window": (meter.collectives - self._meter.collectives) / windows,
            "seconds_waiting": meter.seconds_waiting - self._meter.seconds_waiting,
        }
        for member in self._members:
            stats |= member.stats()
        self.restart()
        return {key: float(value) for key, value in stats.items()}


def layer_norms(run: Run) -> dict[str, dict[str, float]]:
    """Collective."""
    engine, last = run.engine, run.last_gradient
    counted = [shard for shard in engine.shards if shard in engine.answers_for]
    # Squares of the weights and of the gradient, the rule's ratio, and whether there is one.
    table = torch.zeros(len(engine.parameters.slots), 4, dtype=torch.float64, device="cpu")
    weights = squared_norms([shard.weight for shard in counted], engine.device)
    table[[shard.slot.index for shard in counted], 0] = weights.cpu()
    table[[slot.index for slot in last.slots], 1] = last.squares.cpu()
    if last.trust_ratios is not None:
        for shard, ratio in zip(last.shards, last.trust_ratios.tolist(), strict=True):
            if shard in engine.answers_for:
                table[shard.slot.index, 2:] = table.new_tensor([ratio, 1.0])

    norms = {}
    rows = engine.group.all_reduce(table).tolist()
    for slot, (weight, gradient, ratio, count) in zip(engine.parameters.slots, rows, strict=True):
        weight, gradient = math.sqrt(weight), math.sqrt(gradient)
        plain = weight / gradient if weight and gradient else 1.0
        norms[slot.name] = {
            "weight_norm": weight,
            "grad_norm": gradient,
            "trust_ratio": ratio / count if count else plain,
        }
    return norms
