"""Reads an open window that other ranks, or other shards, have saved."""

from __future__ import annotations

from typing import Any

from metaopt.checkpoint.directory import WINDOW
from metaopt.checkpoint.reader import Reader
from metaopt.checkpoint.sources import Sources
from metaopt.plugin.job import Job
from metaopt.reduce.carried import Carried


def carried_window(reader: Reader, sources: Sources, job: Job) -> dict[str, Any] | None:
    """For `Window.load_state_dict`. At another number of replicas, each gets an equal share."""
    if (weights := reader.summary.get("window_weights")) is None:
        return None
    saved = range(len(weights)) if sources.replica is None else [sources.replica]
    share = 1 / job.topology.collectives("replica").size if sources.replica is None else 1.0
    used = [
        param.name
        for param in job.table.params
        if any(any(reader.directory.pieces(WINDOW, param.name, r, range(0))) for r in saved)
    ]
    sums = {}
    for shard in job.shards.all:
        place = shard.name, shard.param.placement, shard.elements
        terms = [term for r in saved if (term := reader.part(WINDOW, *place, r)) is not None]
        if terms:
            sums[shard.name] = sum(terms[1:], terms[0]) * share
    carried = Carried(share * sum(weights[r] for r in saved), sums, used)
    return {"micro_batches": reader.summary["micro_batches"], "carried": carried._asdict()}
