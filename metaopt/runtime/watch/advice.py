"""What would make a job faster, from where its ranks' time went."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence

from metaopt.planning.plan import Plan
from metaopt.runtime.watch.stragglers import LEAST_WINDOWS, Delay, RankTimes, median_of
from metaopt.runtime.watch.timeline import Spent

_NOTABLE = 0.15
"""The share of a window from which it is worth the user's time."""
_MOST_NAMED = 8


def advise(
    ranks: Sequence[RankTimes], delays: Mapping[int, Delay], plan: Plan, can_fuse: bool
) -> Iterator[str]:
    """`can_fuse` is whether the optimizer has a fused kernel that it does not use."""
    if any(len(rank.runs) < LEAST_WINDOWS for rank in ranks):
        yield f"It takes {LEAST_WINDOWS} windows after the first to tell a slow rank from chance."
        return
    for rank in sorted(delays, key=delays.__getitem__, reverse=True)[:_MOST_NAMED]:
        yield _about_straggler(rank, delays[rank], plan.innermost().hosts[rank])
    medians = [median_of(rank.runs) for rank in ranks]
    shares = [Spent(*(seconds / (median.total or 1) for seconds in median)) for median in medians]
    usual = median_of(shares)
    no_core = max(share.no_core for share in shares)
    if no_core > _NOTABLE:
        yield (
            f"A rank waits for a core for {no_core:.0%} of its time. Run fewer ranks, threads or "
            "other programs on its host."
        )
    if usual.data > _NOTABLE:
        yield (
            f"{usual.data:.0%} of the time passes between a step and the next forward. If that is "
            "the loader, give it more workers, or prepare the data beforehand."
        )
    if usual.update > _NOTABLE and can_fuse:
        yield f"The update takes {usual.update:.0%} of the time. Give the optimizer fused=True."
    # A slow rank or a crowded host makes the others wait, whatever the layout is.
    waiting = statistics.fmean(share.waiting for share in shares)
    if waiting > _NOTABLE and not delays and no_core <= _NOTABLE:
        yield from _about_waiting(ranks, medians, waiting, plan)


def _about_straggler(rank: int, delay: Delay, host: str) -> str:
    remedy = (
        "Look at its loader and its storage, and at what only this rank does between steps."
        if delay.phase == "data"
        else "Look at its device, at what else runs there, and at code that only this rank runs."
    )
    return (
        f"The others wait for rank {rank} on {host}. It takes {delay.share:.0%} longer than its "
        f"work explains, mostly in {delay.phase}. {remedy}"
    )


def _about_waiting(
    ranks: Sequence[RankTimes], medians: Sequence[Spent], waiting: float, plan: Plan
) -> Iterator[str]:
    grid, start = plan.innermost().grid, f"Ranks wait for {waiting:.0%} of the time"
    busy = [median.forward + median.backward for median in medians]
    most = max(range(len(busy)), key=busy.__getitem__)
    is_uneven = busy[most] - statistics.fmean(busy) > _NOTABLE / 2 * medians[most].total
    if (stages := grid.size("pipeline")) > 1:
        if is_uneven:
            yield (
                f"{start}, and stage {ranks[most].stage} has the most work. If it has several "
                "blocks, give it fewer with pipeline_configs['split_points']."
            )
        if (stages - 1) / (plan.innermost().passes + stages - 1) > _NOTABLE:
            yield (
                f"{start}, partly while the pipeline fills and drains. Raise "
                "pipeline_configs['micro_batches'], if the batch has the rows for it."
            )
    elif is_uneven:
        yield f"{start}, and rank {most} has the most work. Share the tokens out more evenly."
    elif axes := [axis for axis in ("tensor", "context", "expert") if grid.size(axis) > 1]:
        toggles = " or ".join(f"{axis}_parallel" for axis in axes)
        yield f"{start}. If memory allows, lower the degree of {toggles}."
    elif grid.size("data") > 1 and plan.reducer_settings().stage > 1:
        yield f"{start}. If memory allows, use larger micro-batches, or a lower stage of sharding."
    elif grid.size("data") > 1:
        yield f"{start}. With more gradient_accumulation, they would exchange gradients less often."
