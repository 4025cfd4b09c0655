"""What `optimizer.report()` returns."""

from __future__ import annotations

from dataclasses import dataclass, replace

from metaopt.comm.group import Group
from metaopt.meta.pipeline.schedule import INTERLEAVED
from metaopt.planning.plan import Plan
from metaopt.plugin.job import Job
from metaopt.runtime.watch.advice import advise
from metaopt.runtime.watch.stragglers import RankTimes, find_delays, mean_of, runs_of
from metaopt.runtime.watch.watch import Watch

_LEAST_WINDOWS = 8
"""A report that has fewer new windows takes earlier ones too."""
_GROWTH = 3.0
"""The time that grows with a rank's products is at most so many times that of their kernels."""
_SECONDS_FOR_A_PART, _SECONDS_FOR_A_SPLIT = 1e-3, 1.5e-4
_MOST_ROWS = 32
"""Of a larger job, the table has the stragglers, and the ranks that wait least and most."""


@dataclass(frozen=True, repr=False)
class TimeReport:
    """Where each rank's time went. It is the same on all ranks, and prints as a table."""

    seconds: list[dict[str, float]]
    """For each rank, the mean seconds of a window in each column of the table."""
    stragglers: list[int]
    """The ranks that others wait for, because they are slower than their work explains."""
    advice: list[str]
    """Sentences on what would make the job faster."""

    def __repr__(self) -> str:
        ranks = sorted(range(len(self.seconds)), key=lambda rank: self.seconds[rank]["waiting"])
        ends = {*ranks[: _MOST_ROWS // 2], *ranks[-_MOST_ROWS // 2 :]}
        shown = sorted(ends.union(self.stragglers[:_MOST_ROWS]))
        lines = ["Milliseconds in a window:"]
        lines += ["rank" + "".join(f"{name:>10}" for name in (*self.seconds[0], "total"))]
        for rank in shown:
            own = self.seconds[rank].values()
            cells = "".join(f"{1000 * seconds:10.1f}" for seconds in (*own, sum(own)))
            lines += [f"{rank:4}{cells}{'  straggler' * (rank in self.stragglers)}"]
        if hidden := len(ranks) - len(shown):
            lines += [f"{hidden} more ranks are in report.seconds."]
        return "\n".join([*lines, *self.advice])


class Reporter:
    """Each report covers the windows since the one before, but never the first, which is slow."""

    def __init__(self, job: Job, watch: Watch) -> None:
        self._job, self._watch, self._reported = job, watch, 0

    def report(self, everyone: Group, plan: Plan) -> TimeReport:
        """Collective."""
        ranks: list[RankTimes] = everyone.gather_objects(self._own_times(plan))
        delays, seconds = find_delays(ranks), [mean_of(rank.runs)._asdict() for rank in ranks]
        for own in seconds:
            del own["head"]
        can_fuse = all(group.get("fused", True) is None for group in self._job.table.groups)
        can_fuse &= not any(member.tier == "rule" for member, _ in plan.stack)
        advice = list(advise(ranks, delays, plan, can_fuse))
        self._watch.skip()
        # Otherwise the next report could have too few new windows, and repeat what this one found.
        self._watch.time_next_windows(2 * _LEAST_WINDOWS)
        return TimeReport(seconds, sorted(delays), advice)

    def _own_times(self, plan: Plan) -> RankTimes:
        job, timeline, work = self._job, self._watch.timeline, self._watch.work
        timeline.fold()
        new, self._reported = timeline.folded_windows - self._reported, timeline.folded_windows
        if (count := min(max(new, _LEAST_WINDOWS), timeline.folded_windows - 1)) < 1:
            return RankTimes([])
        times = RankTimes(
            runs=runs_of(list(timeline.windows)[-count:]),
            stage=job.topology.rank("pipeline"),
            operations=work.of_latest_windows(count),
            shards=(len(job.shards.all), sum(len(shard.elements) for shard in job.shards.all)),
        )
        if (second := work.second) is None or not (forward := sum(second.in_forward.values())):
            return times
        operations, mean = sum(second.by_dtype.values()), mean_of(times.runs)
        passes = times.operations / operations
        if self._watch.device.type == "cpu" and (busy := mean.forward + mean.backward):
            kernel_seconds = second.kernel_seconds * passes
            times = replace(times, in_kernels=min(_GROWTH * kernel_seconds / busy, 1.0))
        if job.topology.size("pipeline") > 1:
            repeats = (operations + second.recomputed) / forward
            crowding = 1 + mean.no_core / (mean.own or 1)  # That code then finds cold caches.
            overhead = crowding * passes * _overhead_of_stage(plan, second.forward_calls)
            times = replace(
                times, kinds=dict(second.in_forward), repeats=repeats, overhead=overhead
            )
        return times


def _overhead_of_stage(plan: Plan, products: int) -> float:
    """A later stage skips blocks for each micro-batch, and may split backward at each product."""
    configs = plan.strategy.pipeline_configs
    is_split = configs["schedule_mode"] == "ZeroBubble"
    stages: int = configs["virtual_stages"] if configs["schedule_mode"] in INTERLEAVED else 1
    parts = stages * plan.innermost().passes
    return parts * _SECONDS_FOR_A_PART + (products * _SECONDS_FOR_A_SPLIT if is_split else 0.0)
