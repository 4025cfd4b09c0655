"""`metaopt plan --search`: rehearses the most promising layouts until no other may be faster."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from metaopt.errors import MetaoptError
from metaopt.model.anatomy import Anatomy
from metaopt.planning.changes import changed
from metaopt.planning.hardware import Hardware
from metaopt.planning.layouts import Layout, Split, all_layouts, recompute_shares
from metaopt.planning.peak import BatchShape
from metaopt.planning.plan import make_plan
from metaopt.planning.prices import Setting, prices_for
from metaopt.planning.ranking import Candidate, Ranking
from metaopt.planning.screening import Screening
from metaopt.progress import progress_bar
from metaopt.runtime.planner import Planner
from metaopt.runtime.rehearsal.sample import sample_of
from metaopt.strategy import DistributedStrategy

SHOWN = 5
EFFORT = 400_000
"""The search ends after so many rehearsed operations, which is about half a minute."""
_DOUBT = 1.15
"""A layout is still rehearsed if its guess is up to so many times the best time so far."""
_PLAIN = Layout(Split(), 1, ("1F1B", 1), 0, None, 1, 1)


class _Error(NamedTuple):
    """How many times its guess a layout's time and memory turned out to be."""

    seconds: float
    memory: float


class Search:
    """It decides the toggles of `Layout.toggles`, except for the `fixed` toggles and options."""

    def __init__(
        self,
        planner: Planner,
        strategy: DistributedStrategy,
        hardware: Hardware,
        length: int | None,
        fixed: Collection[str] = (),
    ) -> None:
        self._planner, self._strategy, self._hardware = planner, strategy, hardware
        self._length, self._fixed = length, fixed
        self._optimizer, plain = planner.choose_optimizer(changed(strategy, _PLAIN.toggles())[0])
        self._plain, self._context = plain.plan, plain.plan.innermost()
        self._rehearser, self._anatomy = (
            planner.rehearser(self._optimizer),
            Anatomy.of(planner.model),
        )
        self._job = self._plain.stack[0].context
        self._limit = self._context.usable_memory
        self._errors: dict[Split, _Error] = {}
        self._rehearsed: list[Candidate] = []
        self._refusal: MetaoptError | None = None

    def run(self, global_batch: int) -> Ranking:
        waiting = self._layouts_for(global_batch)
        considered = sum(len(self._shares(each)) for same in waiting.values() for each in same)
        queues = {split: self._ranked(layouts) for split, layouts in waiting.items()}
        found: list[Candidate] = []
        with progress_bar("Searching layouts", EFFORT, "op") as bar:
            while any(queues.values()) and self._rehearser.effort < EFFORT * (1 if found else 2):
                split = min(filter(queues.get, queues), key=lambda s: self._rank(*queues[s][0]))
                overflow, seconds = self._rank(*queues[split][0])
                if found and (overflow > _DOUBT or self._is_hopeless(seconds, found)):
                    break
                layout = queues[split][0][-1]
                try:
                    candidate = self._try(layout)
                except MetaoptError as error:
                    self._refusal = self._refusal or error
                    self._drop_like(layout, queues)
                    continue
                rest = [each for *_, each in queues[split][1:]]
                queues[split] = self._ranked(rest)
                found += [candidate] * (candidate.peak.total <= self._limit)
                found.sort(key=lambda each: each.timing.seconds_per_update)
                bar.update(min(self._rehearser.effort, EFFORT) - bar.n)
        if not self._rehearsed:
            raise MetaoptError(f"No layout for this batch works. The first fails: {self._refusal}")
        smallest = None if found else min(self._rehearsed, key=lambda each: each.peak.total)
        return Ranking(found[:SHOWN], self._limit, considered, len(self._rehearsed), smallest)

    def _layouts_for(self, global_batch: int) -> dict[Split, list[Layout]]:
        anatomy, hosts = self._anatomy, self._context.hosts
        experts = len(next(anatomy.experts[0].parameters())) if anatomy.experts else 0
        by_split = collections.defaultdict(list)
        for layout in all_layouts(
            hosts, global_batch, blocks=len(anatomy.blocks), experts=experts, length=self._length
        ):
            if self._shares(layout):
                by_split[layout.split].append(layout)
        if not by_split:
            raise MetaoptError(
                f"No layout of {len(hosts)} ranks gives a global batch of {global_batch} rows"
                f"{' with what --set fixes' if self._fixed else ''}. The number of ranks that read "
                "different rows must divide it."
            )
        return by_split

    def _shares(self, layout: Layout) -> list[float]:
        """Of recomputed blocks, with which the layout keeps what is fixed."""
        shares = recompute_shares(len(self._anatomy.blocks))
        if "recompute.share" in self._fixed:
            shares = [self._strategy.recompute_configs["share"] or 0.0]
        if not self._fixed:
            return shares
        return [share for share in shares if self._keeps_fixed(layout._replace(recompute=share))]

    def _keeps_fixed(self, layout: Layout) -> bool:
        for name, options in layout.toggles().items():
            keys = [key.partition(".")[2] for key in self._fixed if key.partition(".")[0] == name]
            if keys and getattr(self._strategy, name) != (options is not None):
                return False
            for key in set(keys) & set(options or ()):
                if options and getattr(self._strategy, f"{name}_configs")[key] != options[key]:
                    return False
        return True

    # Guesses

    @functools.cached_property
    def _screening(self) -> Screening:
        setting = Setting(self._context.hosts, frozenset(self._plain.applied))
        prices = prices_for(self._hardware, setting)
        return Screening(sample_of(self._rehearser, self._plain, self._length, prices), prices)

    def _ranked(self, layouts: Sequence[Layout]) -> list[tuple[float, float, Layout]]:
        """Each with its guessed overflow and seconds, recomputing as little as may fit."""
        guesses = []
        for layout in layouts:
            error = self._errors.get(layout.split, _Error(1.0, 1.0)).memory
            for share in self._shares(layout):
                layout = layout._replace(recompute=share)
                if (overflow := error * self._screening.memory(layout) / self._limit) <= 1:
                    break
            guesses.append((max(overflow, 1.0), self._screening.seconds(layout), layout))
        return sorted(guesses, key=lambda guess: guess[:2])

    def _rank(self, overflow: float, seconds: float, layout: Layout) -> tuple[float, float]:
        """A split that has not been tried gets the benefit of the doubt."""
        least = min((error.seconds for error in self._errors.values()), default=1.0)
        error = self._errors.get(layout.split)
        return overflow, seconds * (error.seconds if error else least)

    @staticmethod
    def _is_hopeless(seconds: float, found: Sequence[Candidate]) -> bool:
        times = [each.timing.seconds_per_update for each in found]
        return len(times) >= SHOWN and seconds > max(_DOUBT * times[0], times[SHOWN - 1])

    # Rehearsals

    def _try(self, layout: Layout) -> Candidate:
        """With the least recomputation that fits, or else with the most."""
        shares = self._shares(layout)

        @functools.cache
        def at(share: float) -> Candidate:
            return self._rehearse(layout._replace(recompute=share))

        def fits(share: float) -> bool:
            return at(share).peak.total <= self._limit

        share = shares[0]
        if not fits(share) and fits(share := shares[-1]):
            most, least = at(shares[0]).peak.total, at(share).peak.total
            needed = (most - self._limit) / (most - least)
            share = next(each for each in shares if each >= needed and fits(each))
        layout, candidate = layout._replace(recompute=share), at(share)
        seconds = candidate.timing.seconds_per_update / self._screening.seconds(layout)
        memory = candidate.peak.total / self._screening.memory(layout)
        known = self._errors.get(layout.split, _Error(math.inf, math.inf))
        self._errors[layout.split] = _Error(min(seconds, known.seconds), min(memory, known.memory))
        return candidate

    def _rehearse(self, layout: Layout) -> Candidate:
        toggles = layout.toggles()
        strategy, settings = changed(self._strategy, toggles)
        strategy.strict = False
        plan = make_plan(dataclasses.replace(self._job, strategy=strategy))
        wanted = {*self._plain.applied, *filter(toggles.get, toggles)}
        for name, reason in {**plan.disabled, **plan.lowered}.items():
            if name in wanted:
                raise MetaoptError(f"{name} can't be applied: {reason}")
        rehearsal = self._rehearser.rehearse(plan, BatchShape(layout.batch_size, self._length))
        timing = self._rehearser.timing(rehearsal, self._hardware)
        self._rehearsed.append(candidate := Candidate(settings, rehearsal.peak, timing))
        return candidate

    @staticmethod
    def _drop_like(layout: Layout, queues: dict[Split, list[tuple[float, float, Layout]]]) -> None:
        """A refusal does not depend on the batch, or on the size of an axis that is not its own."""

        def form(each: Layout) -> object:
            return each.pipeline > 1, each.schedule, each.stage

        queue = queues[layout.split]
        queue[:] = [guess for guess in queue if form(guess[-1]) != form(layout)]
