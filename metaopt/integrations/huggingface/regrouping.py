"""Moves rows between the ranks' micro-batches, so that no rank waits for another's longer ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from metaopt.cluster.even_batches import deal
from metaopt.comm.group import Group
from metaopt.model.families.transformers_loss import IGNORED_LABEL, sums_over_rows
from metaopt.planning.plan import Plan

_PADDING = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED_LABEL}
_LEAST_GAIN = 1 / 32
"""The share of the fullest rank's tokens below which moving rows is not worth a collective."""


def may_regroup(plan: Plan) -> bool:
    """Whether `auto` skips padding, and the update is the same whichever rank has a row."""
    keeps_ranks_apart = any(
        member.tier in ("replica", "compression") or member.name == "qat"
        for member, _ in plan.stack
    )
    skips = plan.strategy.auto and "remove_padding" in plan.applied
    return skips and not keeps_ranks_apart and sums_over_rows(plan.stack[0].context.model)


def regrouped(window: list[Any], group: Group) -> list[Any]:
    """Collective. A row stays in its step of the window, and a rank keeps its number of rows."""
    steps = zip(*group.gather_objects(list(map(_measure, window))), strict=True)
    return [_evened(batch, sizes, group) for batch, sizes in zip(window, steps, strict=True)]


def _measure(batch: Any) -> tuple[int, list[int]] | None:
    """Its width and each row's tokens, if it has nothing but text."""
    if not isinstance(batch, Mapping) or batch.keys() != _PADDING.keys():
        return None
    mask = batch["attention_mask"]
    is_text = all(
        torch.is_tensor(each) and each.dtype == torch.int64 and each.shape == mask.shape
        for each in (mask, *batch.values())
    )
    return (mask.shape[1], mask.ne(0).sum(1).tolist()) if is_text and mask.ndim == 2 else None


def _evened(batch: Any, sizes: tuple[Any, ...], group: Group) -> Any:
    if None in sizes or len({len(lengths) for _, lengths in sizes}) > 1:
        return batch
    widths, lengths = zip(*sizes, strict=True)
    rows, costs = len(lengths[0]), dict(enumerate(n for each in lengths for n in each))
    hands = deal(list(costs), costs, group.size, rows)
    fullest = max(sum(costs[row] for row in hand) for hand in hands)
    if fullest >= (1 - _LEAST_GAIN) * max(map(sum, lengths)):
        return batch

    # All rows get the width that they would have in one process's batch.
    extra = 0, max(widths) - widths[group.rank]
    own = torch.stack([F.pad(batch[k], extra, value=v) for k, v in _PADDING.items()], 1).cpu()
    leaving = [[row % rows for row in hand if row // rows == group.rank] for hand in hands]
    sources = [row // rows for row in hands[group.rank]]
    arrived, transfer = group.start_all_to_all(
        own[[row for each in leaving for row in each]],
        list(map(len, leaving)),
        list(map(sources.count, range(group.size))),
    )
    transfer.wait()
    return dict(zip(_PADDING, arrived.transpose(0, 1).contiguous(), strict=True))
