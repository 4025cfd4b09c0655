"""Under `elastic`, all replicas call for an export, and one of them writes their mean."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

import torch

from metaopt.comm.agreement import together
from metaopt.comm.layout import flat_view
from metaopt.comm.tensors import average_buffers
from metaopt.elastic.export_round import ExportRound
from metaopt.elastic.standing import Standing, Superseded
from metaopt.export.folder import STANDING
from metaopt.model.names import persistent_buffers
from metaopt.plugin.job import Job

Write = Callable[[dict[str, str], Callable[[], None]], None]
"""Collective. It takes the texts of further files, and a check to make before the commit."""


def export_once(job: Job, folder: Path, write: Write) -> None:
    """Collective over the replica, whose weights and buffers are afterwards as they were."""
    membership = job.membership
    assert membership is not None
    buffers = list(persistent_buffers(job.table.model).values())
    with job.using_shards():
        weights = [shard.weight.detach().to("cpu", copy=True) for shard in job.shards.all]
    statistics = [buffer.detach().to("cpu", copy=True) for buffer in buffers]
    own, offered = [*weights, *(each.clone() for each in statistics)], [*weights, *statistics]
    average_buffers(job.window.group, statistics)
    round_ = ExportRound(membership, list(map(flat_view, offered)))

    def check() -> None:
        standing, stored = round_.standing, _standing_in(folder)
        membership.require_not_behind(standing, stored, folder)
        if stored and stored.lineage == standing.lineage and stored.step >= standing.step:
            raise Superseded

    def put(values: list[torch.Tensor]) -> None:
        with job.using_shards():
            places = [*(shard.weight for shard in job.shards.all), *(b.data for b in buffers)]
            for place, each in zip(places, values, strict=True):
                place.copy_(each)
            job.publish()

    with round_.turn(), contextlib.suppress(Superseded):
        with together(job.window.group):
            if job.window.group.rank == 0:
                check()
        means = zip(round_.mean(), offered, strict=True)
        try:
            put([flat.as_strided(like.shape, like.stride()) for flat, like in means])
            write({STANDING: json.dumps(round_.standing)}, check)
        finally:
            put(own)


def _standing_in(folder: Path) -> Standing | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return Standing.read(json.loads((folder / STANDING).read_bytes()))
    return None
