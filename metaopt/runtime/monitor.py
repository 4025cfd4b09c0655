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
from metaopt.plugin.job import Job
from metaopt.runtime.watch.figures import Figures
from metaopt.runtime.watch.watch import Watch


class Monitor:
    """Each reading covers the time since the one before."""

    def __init__(self, job: Job, members: Sequence[MetaOptimizer], watch: Watch) -> None:
        self._job, self._members, self._watch = job, members, watch
        self._figures, self._for_trainer = Figures(watch), Figures(watch)
        self._logged = job.window.closed
        self._start_reading()

    def restart(self) -> None:
        """The run's state has been replaced."""
        self._watch.skip()
        self._figures.restart()
        self._for_trainer.restart()
        self._logged = self._job.window.closed
        self._start_reading()

    def _start_reading(self) -> None:
        job = self._job
        self._time, self._meter = time.perf_counter(), dataclasses.replace(meter)
        self._updates, self._windows, self._items = job.updates, job.window.closed, job.window.items

    def read(self) -> dict[str, float]:
        job, window = self._job, self._job.window
        seconds, windows = time.perf_counter() - self._time, max(window.closed - self._windows, 1)
        stats = {
            "updates": job.updates,
            "skipped_windows": window.closed - job.updates,
            "updates_per_second": (job.updates - self._updates) / seconds,
            "items_per_second": (window.items - self._items) / seconds,
            "grad_norm": math.nan if (norm := job.last_gradient.norm) is None else norm.item(),
            "loss_scale": job.outcome.loss_scale,
            "bytes_sent_per_window": (meter.bytes_sent - self._meter.bytes_sent) / windows,
            "collectives_per_window": (meter.collectives - self._meter.collectives) / windows,
            "seconds_waiting": meter.seconds_waiting - self._meter.seconds_waiting,
        } | self._figures.read()
        for member in self._members:
            stats |= member.stats()
        self._start_reading()
        return {key: float(value) for key, value in stats.items()}

    def read_for_trainer(self) -> dict[str, float]:
        """Speed, memory and phases, if a window has closed since. It takes nothing from `read`."""
        logged, self._logged = self._logged, self._job.window.closed
        return {} if logged == self._logged else self._for_trainer.read()


def layer_norms(job: Job) -> dict[str, dict[str, float]]:
    """Collective."""
    params, owned, last = job.table.params, job.shards.owned, job.last_gradient
    counted = [shard for shard in job.shards.all if shard in owned]
    # Squares of the weights and of the gradient, the rule's ratio, and whether there is one.
    table = torch.zeros(len(params), 4, dtype=torch.float64, device="cpu")
    weights = squared_norms([shard.weight for shard in counted], job.reducer.group.device)
    table[[shard.param.index for shard in counted], 0] = weights.cpu()
    table[[param.index for param in last.params], 1] = last.squares.cpu()
    if last.trust_ratios is not None:
        for shard, ratio in zip(last.shards, last.trust_ratios.tolist(), strict=True):
            if shard in owned:
                table[shard.param.index, 2:] = table.new_tensor([ratio, 1.0])

    norms = {}
    rows = job.window.group.all_reduce(table).tolist()
    for param, (weight, gradient, ratio, count) in zip(params, rows, strict=True):
        weight, gradient = math.sqrt(weight), math.sqrt(gradient)
        plain = weight / gradient if weight and gradient else 1.0
        norms[param.name] = {
            "weight_norm": weight,
            "grad_norm": gradient,
            "trust_ratio": ratio / count if count else plain,
        }
    return norms
