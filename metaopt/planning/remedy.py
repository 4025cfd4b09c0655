"""Finds few and mild changes with which a job fits in the memory of its devices."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from metaopt.planning.forecast import Forecast, Remedy
from metaopt.planning.peak import BatchShape
from metaopt.strategy import DistributedStrategy

Needed = Callable[[DistributedStrategy, BatchShape | None, bool], float]
"""The bytes that a rank needs. Unless the flag is set, any size above the limit may stand in."""

Changes = Mapping[str, Mapping[str, Any]]
"""Toggles to turn on, each with the configs to set."""


def find_remedy(forecast: Forecast, needed: Needed) -> Remedy:
    """Add what keeps the result, then half precision, then smaller batches. Then take away again.

    Each trial may be a rehearsal, so this makes about six and does not search all combinations.
    """
    plan, context = forecast.plan, forecast.plan.innermost()
    first, stage = forecast.peak and forecast.peak.batch, plan.reducer_settings().stage
    trials = {repr(([], first)): Remedy([], first, forecast.needed)}

    def attempt(changes: Changes, batch: BatchShape | None, exact: bool = False) -> Remedy:
        if first and batch and batch != first:  # The window keeps its rows.
            k_steps = context.micro_batches * -(-first.size // batch.size)
            changes = {**changes, "gradient_accumulation": {"k_steps": k_steps}}
        strategy, settings = _changed(plan.strategy, changes)
        key = repr((settings, batch))
        if exact or key not in trials:
            trials[key] = Remedy(settings, batch, needed(strategy, batch, exact))
        return trials[key]

    def fits(changes: Changes, batch: BatchShape | None) -> bool:
        return attempt(changes, batch).needed <= context.memory

    changes: dict[str, Mapping[str, Any]] = {}
    if context.data_ranks > 1 and "sharding" not in plan.disabled:
        changes["sharding"] = {"stage": 3, "sharding_degree": None}
    if first and context.has_blocks:
        changes["recompute"] = {}
    batch = first
    if first and not fits(changes, batch):
        changes["amp"] = {"mode": "master"}
    if first and not fits(changes, batch):
        batch = first._replace(size=1)
    if not fits(changes, batch):
        return attempt(changes, batch, exact=True)

    while first and batch and 2 * batch.size < first.size:
        if not fits(changes, larger := batch._replace(size=2 * batch.size)):
            break
        batch = larger
    for name in ("recompute", "sharding"):
        fewer = {key: value for key, value in changes.items() if key != name}
        changes = fewer if fits(fewer, batch) else changes
    for lower in range(max(stage, 1), 3) if "sharding" in changes else ():
        milder = {**changes, "sharding": {**changes["sharding"], "stage": lower}}
        if fits(milder, batch):
            return attempt(milder, batch)
    return attempt(changes, batch)


def _changed(
    strategy: DistributedStrategy, changes: Changes
) -> tuple[DistributedStrategy, list[str]]:
    """A copy with the changes, and those of them that make a difference, as `--set` takes them."""
    strategy, settings = copy.deepcopy(strategy), []
    strategy.auto = strategy.strict = False
    for name, values in changes.items():
        configs = getattr(strategy, f"{name}_configs")
        settings += [] if getattr(strategy, name) else [f"{name}=true"]
        for key, value in values.items():
            if configs[key] != value:
                settings.append(f"{name}.{key}={'null' if value is None else value}")
        setattr(strategy, name, True)
        configs.update(values)
    return strategy, settings
