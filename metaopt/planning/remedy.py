"""Finds few and mild changes with which a job fits in the memory of its devices."""

from __future__ import annotations

import bisect
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch

from metaopt.meta.fused_loss import FusedLoss
from metaopt.optim import Adam
from metaopt.optim.eight_bit import has_eight_bit_state
from metaopt.planning.changes import Changes, changed
from metaopt.planning.forecast import Forecast, Remedy
from metaopt.strategy import DistributedStrategy

Needed = Callable[[DistributedStrategy, Remedy, bool], float]
"""The bytes that a rank needs. Unless the flag is set, any size above the limit may stand in."""

LORA_RANK = 16
_MOST_RANKS = 1024
"""No more are advised, unless they are only twice as many as the job has."""
_STAGE_3: Changes = {"sharding": {"stage": 3, "sharding_degree": None}}
_OFFLOAD: Changes = {"sharding": {"stage": 3, "sharding_degree": None, "offload": True}}
_MASTER: Changes = {"amp": {"mode": "master"}}
_NO_MASTER: Changes = {"amp": {"mode": "memory_efficient"}}


@dataclasses.dataclass(frozen=True)
class _Trial:
    changes: Changes
    rows: int | None
    nodes: int | None = None
    eight_bit_state: bool = False
    lora: int | None = None

    def plus(self, changes: Changes) -> _Trial:
        return dataclasses.replace(self, changes={**self.changes, **changes})

    def without(self, toggle: str) -> _Trial:
        changes = {name: options for name, options in self.changes.items() if name != toggle}
        return dataclasses.replace(self, changes=changes)


def find_remedies(forecast: Forecast, needed: Needed) -> tuple[Remedy, Sequence[Remedy]]:
    """The mildest settings that fit, or else all that help; and the other ways that fit.

    Each trial may be a rehearsal, so this does not search all combinations.
    """
    return _Search(forecast, needed).run()


class _Search:
    def __init__(self, forecast: Forecast, needed: Needed) -> None:
        self._plan, self._context = forecast.plan, forecast.plan.innermost()
        self._needed, self._batch = needed, forecast.peak and forecast.peak.batch
        self._strategy = copy.deepcopy(self._plan.strategy)
        self._strategy.auto = self._strategy.strict = False
        self._known: dict[str, float] = {repr(Remedy([], self._batch)): forecast.needed}
        self._can_shard = self._context.data_ranks > 1 and "sharding" not in self._plan.disabled

    def run(self) -> tuple[Remedy, Sequence[Remedy]]:
        context, batch = self._context, self._batch
        base = _Trial(_STAGE_3 if self._can_shard else {}, batch and batch.size)
        if batch and context.has_blocks:
            base = base.plus({"recompute": {}})
        if batch and FusedLoss.advice(context) and FusedLoss.can_apply(context):
            base = base.plus({"fused_loss": {}})
        if not self._fits(base):
            base = dataclasses.replace(base, rows=batch and 1)
        if self._fits(base):
            return self._remedy(self._mildest(base)), []

        ways = [next(filter(self._fits, trials), None) for trials in self._harder_ways(base)]
        found = [way for way in ways if way is not None]
        of_settings = [way for way in found if not (way.nodes or way.eight_bit_state or way.lora)]
        others = [self._remedy(way) for way in found if way not in of_settings[:1]]
        if of_settings:
            return self._remedy(self._mildest(of_settings[0])), others
        return self._remedy(self._what_helps(base), exact=True), others

    def _harder_ways(self, base: _Trial) -> Iterator[Sequence[_Trial]]:
        """Each is a few trials, of which the first that fits counts. Some change the result."""
        context, per_node = self._context, self._context.hosts.count(self._context.hosts[0])
        half = base if self._plan.reducer_settings().half_weights else base.plus(_MASTER)
        if self._batch and per_node > 1 and context.axis_size("tensor") == 1:
            split = base.plus({"tensor_parallel": {"degree": per_node, "sequence_parallel": True}})
            yield [split if context.data_ranks > per_node else split.without("sharding")]
        offloads = self._can_shard and context.device_type != "cpu"
        if offloads and self._fits(base.plus(_OFFLOAD)):
            yield [base.plus(_OFFLOAD)]
        yield self._more_nodes(base.plus(_STAGE_3), per_node)
        needs_both = offloads and not self._fits(base.plus(_OFFLOAD))
        yield [half, *[half.plus(_OFFLOAD)] * needs_both] if half != base else []
        is_adam = issubclass(context.optimizer_class, torch.optim.Adam | Adam)
        if is_adam and not has_eight_bit_state(context.groups):
            trials = (base, base.plus(_NO_MASTER))
            yield [dataclasses.replace(each, eight_bit_state=True) for each in trials]
        if 2 * context.trainable_bytes > context.model_bytes:
            yield [dataclasses.replace(each, lora=LORA_RANK) for each in (base, half)]

    def _more_nodes(self, base: _Trial, per_node: int) -> Sequence[_Trial]:
        """The fewest that fit, among multiples of those that the job has."""
        nodes = len(set(self._context.hosts))
        counts = range(2 * nodes, max(2 * nodes, _MOST_RANKS // per_node) + 1, nodes)
        trials = [dataclasses.replace(base, nodes=count) for count in counts]
        if not self._fits(trials[-1]):
            return []
        end = 1
        while end < len(trials) and not self._fits(trials[end - 1]):
            end *= 2
        first = bisect.bisect_left(trials[:end], True, end // 2, key=self._fits)
        return trials[first : first + 1]

    def _mildest(self, trial: _Trial) -> _Trial:
        """Take back what the job fits without."""
        while self._batch and trial.rows and 2 * trial.rows < self._batch.size:
            if not self._fits(larger := dataclasses.replace(trial, rows=2 * trial.rows)):
                break
            trial = larger
        for toggle in ("recompute", "fused_loss", "sharding"):
            trial = trial.without(toggle) if self._fits(trial.without(toggle)) else trial
        if options := trial.changes.get("sharding"):
            for stage in range(max(self._plan.reducer_settings().stage, 1), 3):
                if self._fits(lower := trial.plus({"sharding": {**options, "stage": stage}})):
                    return lower
        return trial

    def _what_helps(self, trial: _Trial) -> _Trial:
        """Leave out what saves less than a hundredth."""
        least = 1.01 * self._remedy(trial, exact=True).needed
        whole = dataclasses.replace(trial, rows=self._batch and self._batch.size)
        if self._remedy(whole, exact=True).needed <= least:
            trial = whole
        for toggle in [name for name in trial.changes if name != "sharding"]:
            if self._remedy(trial.without(toggle), exact=True).needed <= least:
                trial = trial.without(toggle)
        return trial

    def _fits(self, trial: _Trial) -> bool:
        return self._remedy(trial).needed <= self._context.memory

    def _remedy(self, trial: _Trial, exact: bool = False) -> Remedy:
        batch = self._batch
        if batch and (rows := trial.rows) and rows != batch.size:  # The window keeps its rows.
            k_steps = self._context.micro_batches * -(-batch.size // rows)
            trial = trial.plus({"gradient_accumulation": {"k_steps": k_steps}})
            batch = batch._replace(size=rows)
        strategy, settings = changed(self._strategy, trial.changes)
        remedy = Remedy(settings, batch, 0.0, trial.nodes, trial.eight_bit_state, trial.lora)
        if exact or repr(remedy) not in self._known:
            self._known[repr(remedy)] = self._needed(strategy, remedy, exact)
        return remedy._replace(needed=self._known[repr(remedy)])
