"""`metaopt plan --search`: rehearses the most promising layouts until no other may be faster."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Callable, Collection, Sequence

from metaopt.errors import MetaoptError
from metaopt.model.anatomy import Anatomy
from metaopt.planning.changes import Changes, changed
from metaopt.planning.forecast import Forecast
from metaopt.planning.hardware import Hardware
from metaopt.planning.layouts import PLAIN, Layout, all_layouts, recompute_shares
from metaopt.planning.peak import BatchShape
from metaopt.planning.prices import Setting, prices_for
from metaopt.planning.ranking import Candidate, Ranking
from metaopt.planning.screening import Screening
from metaopt.planning.shortlist import Guess, Shortlist
from metaopt.progress import progress_bar
from metaopt.runtime.planner import Planner
from metaopt.runtime.rehearsal.one_rank import sample_of
from metaopt.strategy import DistributedStrategy

SHOWN = 5
EFFORT = 240_000
"""The search ends after so many rehearsed operations, which take about half a minute."""
_DOUBT = 1.15
"""By so many times a guess may be too high."""
_MOST_FAILURES = 30
_CHOICES = {
    "pipeline": operator.attrgetter("pipeline", "schedule"),
    "context_parallel": operator.attrgetter("split.context"),
    "tensor_parallel": operator.attrgetter("split.tensor", "split.sequence_parallel"),
    "expert_parallel": operator.attrgetter("split.expert"),
    "sharding": operator.attrgetter("stage", "sharding_degree"),
}
"""For each toggle, the part of a layout on which it depends whether the toggle is refused."""


class Search:
    """It decides what `Layout.toggles` has, except for the `fixed` toggles and options.

    Unless it may `fill` the memory, it leaves the share that `auto` leaves to the allocator.
    """

    def __init__(
        self,
        planner: Planner,
        strategy: DistributedStrategy,
        hardware: Hardware,
        length: int | None,
        *,
        fixed: Collection[str] = (),
        fill: bool = False,
    ) -> None:
        self._strategy, self._hardware, self._length = strategy, hardware, length
        self._fixed = [name.partition(".")[::2] for name in fixed]
        self._planner, unsplit = planner, changed(strategy, PLAIN.toggles())[0]
        self._optimizer, plain = planner.choose_optimizer(unsplit)
        self._plain, self._context = plain.plan, plain.plan.stack[0].context
        self._rehearser = planner.rehearser(self._optimizer)
        self._limit = self._context.memory if fill else self._context.usable_memory
        self._rehearsed: list[Candidate] = []
        self._fitting: list[Candidate] = []
        """The fastest first."""

    def run(self, global_batch: int) -> Ranking:
        shares, failures = self._layouts_for(global_batch), list[MetaoptError]()
        shortlist = Shortlist(shares, self._screening(), self._limit)
        with progress_bar("Searching layouts", EFFORT, "op") as bar:
            while (guess := shortlist.pop()) and self._is_worth(guess):
                try:
                    layout, found = self._try(guess.layout, shares[guess.layout])
                except MetaoptError as error:
                    failures.append(error)
                    if len(failures) == _MOST_FAILURES:
                        break
                    shortlist.drop(self._fails_like(guess.layout))
                    continue
                shortlist.learn(layout, _seconds(found), found.peak.total)
                if found.peak.total <= self._limit:
                    bisect.insort(self._fitting, found, key=_seconds)
                bar.update(min(self._rehearser.effort, EFFORT) - bar.n)
        if not self._rehearsed:
            raise MetaoptError(f"No layout for this batch works. The first fails: {failures[0]}")
        smallest = min(self._rehearsed, key=lambda each: each.peak.total)
        return Ranking(
            self._fitting[:SHOWN],
            self._limit,
            considered=sum(map(len, shares.values())),
            rehearsed=len(self._rehearsed),
            smallest=None if self._fitting else smallest,
        )

    def _layouts_for(self, global_batch: int) -> dict[Layout, Sequence[float]]:
        """Each with the shares of recomputed blocks that it may have."""
        anatomy, hosts = Anatomy.of(self._context.model), self._context.hosts
        experts = len(next(anatomy.experts[0].parameters())) if anatomy.experts else 0
        shares = recompute_shares(blocks := len(anatomy.blocks))
        if ("recompute", "share") in self._fixed:
            shares = [self._strategy.recompute_configs["share"]]
        if None in shares:
            raise MetaoptError("--search chooses recompute.share, so don't set that to null.")
        layouts = all_layouts(
            hosts, global_batch, blocks=blocks, experts=experts, length=self._length
        )
        shares = [each for each in shares if self._keeps(PLAIN._replace(recompute=each), True)]
        if found := {layout: shares for layout in layouts if shares and self._keeps(layout, False)}:
            return dict(found)
        raise MetaoptError(
            f"No layout of {len(hosts)} ranks gives a global batch of {global_batch} rows"
            f"{' with what --set fixes' if self._fixed else ''}. The number of ranks that read "
            "different rows must divide it."
        )

    def _keeps(self, layout: Layout, of_recompute: bool) -> bool:
        """Whether it agrees with what is fixed, either of `recompute` or of the other toggles."""
        toggles = layout.toggles() if self._fixed else {}
        for name, key in self._fixed:
            if name not in toggles or (name == "recompute") != of_recompute:
                continue
            if getattr(self._strategy, name) != ((options := toggles[name]) is not None):
                return False
            given = getattr(self._strategy, f"{name}_configs")
            if options and key in options and options[key] != given[key]:
                return False
        return True

    def _screening(self) -> Screening:
        setting = Setting(self._context.hosts, frozenset(self._plain.applied))
        prices = prices_for(self._hardware, setting)
        return Screening(sample_of(self._rehearser, self._plain, self._length, prices), prices)

    def _is_worth(self, guess: Guess) -> bool:
        if self._rehearser.effort >= EFFORT:
            return False
        if guess.overflow > _DOUBT:  # One such layout shows how far the job is from fitting.
            return not self._rehearsed
        return not self._is_too_slow(guess.seconds / _DOUBT)

    def _is_too_slow(self, seconds: float) -> bool:
        return len(self._fitting) >= SHOWN and seconds > _seconds(self._fitting[SHOWN - 1])

    def _try(self, layout: Layout, shares: Sequence[float]) -> tuple[Layout, Candidate]:
        """With the least recomputation that fits, or else with the most."""

        @functools.cache
        def at(share: float) -> Candidate:
            return self._rehearse(layout._replace(recompute=share))

        def fits(share: float) -> bool:
            return at(share).peak.total <= self._limit

        share = shares[0]
        if not (fits(share) or self._is_too_slow(_seconds(at(share)))):
            share = shares[-1]
            if fits(share):
                share = shares[bisect.bisect_left(shares, True, 1, len(shares) - 1, key=fits)]
        return layout._replace(recompute=share), at(share)

    def _rehearse(self, layout: Layout) -> Candidate:
        found, settings = self._plan(layout.toggles())
        batch = BatchShape(layout.batch_size, self._length)
        found = self._planner.with_batch(found, self._optimizer, batch)
        assert found.peak is not None
        assert found.timing is not None, "the planner has hardware"
        self._rehearsed.append(candidate := Candidate(settings, found.peak, found.timing))
        return candidate

    def _plan(self, toggles: Changes) -> tuple[Forecast, list[str]]:
        """It raises if the layout would displace a toggle, or be left out itself."""
        strategy, settings = changed(self._strategy, toggles)
        strategy.strict = False
        plan = (found := self._planner.forecast_with(strategy, self._optimizer)).plan
        for name, reason in {**plan.disabled, **plan.lowered}.items():
            if name in self._plain.applied or toggles.get(name):
                raise MetaoptError(f"{name} can't be applied: {reason}")
        return found, settings

    def _fails_like(self, failed: Layout) -> Callable[[Layout], bool]:
        """A test for the layouts that will fail as this one has."""
        toggles = failed.toggles()
        refused = (choice for name, choice in _CHOICES.items() if self._refuses(name, toggles))
        choice = next(refused, operator.attrgetter("split", "pipeline", "stage"))
        return lambda layout: choice(layout) == choice(failed)

    def _refuses(self, name: str, toggles: Changes) -> bool:
        """Whether the model or the strategy refuses that one of the toggles by itself."""
        try:
            self._plan({**PLAIN.toggles(), name: toggles[name]})
        except MetaoptError:
            return True
        return False


def _seconds(candidate: Candidate) -> float:
    return candidate.timing.seconds_per_update
