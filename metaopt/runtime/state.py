"""The one list of a run's state. `state_dict()` and checkpoints are both made from it.

Weights and the optimizer's own state aside, state is either an `Item`, which is loaded whole or not
at all, or a `Piece`, which has a value for each element of a parameter and can be resharded.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from metaopt.cluster import Cluster
from metaopt.cluster.generators import generator_states, restore_generators
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import Job
from metaopt.runtime.scheduler import WrappedScheduler


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Scope(enum.Enum):
    """What an item belongs to, which decides where a rank of another job finds it."""

    REPLICA = enum.auto()
    """It is the same on all ranks of a replica."""
    SHARDS = enum.auto()
    """A rank's shards. It fits the same layout, or any if all ranks had the same."""
    RANK = enum.auto()
    """A rank's own gradients. It fits the same ranks, or any if all had the same."""
    DATA_RANK = enum.auto()
    """The data that a rank reads. It fits as many data ranks, or any if all had the same."""
    ALL_DATA_RANKS = enum.auto()
    """It is loaded from a list, with the value of each saved data rank."""
    PROCESS = enum.auto()
    """The rank of that number, if there was one."""


@dataclass(frozen=True)
class Item:
    key: str
    scope: Scope
    save: Callable[[], Any]
    load: Callable[[Any], object]


@dataclass
class RunState:
    job: Job
    members: Sequence[MetaOptimizer]
    cluster: Cluster
    schedulers: list[WrappedScheduler] = field(default_factory=list)
    tracked: dict[str, Stateful] = field(default_factory=dict)
    unclaimed: dict[str, Any] = field(default_factory=dict)
    """The states that a load or a donor has brought for things that are not tracked yet."""

    def counters(self) -> list[Item]:
        job, window = self.job, self.job.window
        return [
            Item(
                key, Scope.REPLICA, functools.partial(getattr, *at), functools.partial(setattr, *at)
            )
            for key, at in {"updates": (job, "updates"), "windows": (window, "closed")}.items()
        ]

    def of_members(self) -> list[Item]:
        return [
            Item(
                f"members/{member.name}",
                Scope.RANK if member.keeps_own_gradient else Scope.SHARDS,
                member.state_dict,
                member.load_state_dict,
            )
            for member in self.members
        ]

    def of_user(self) -> list[Item]:
        """Loading these runs the user's code, which may fail."""
        return [
            Item("schedulers", Scope.REPLICA, self.save_schedulers, self._load_schedulers),
            *(
                Item(
                    f"tracked/{name}",
                    Scope.DATA_RANK,
                    functools.partial(self.save_tracked, thing),
                    thing.load_state_dict,
                )
                for name, thing in self.tracked.items()
            ),
        ]

    def of_process(self) -> list[Item]:
        samplers, device = self.cluster._samplers, self.job.reducer.group.device
        return [
            Item(
                "elastic replicas",
                Scope.REPLICA,
                lambda: samplers.replicas,
                functools.partial(setattr, samplers, "saved_replicas"),
            ),
            Item("samplers", Scope.ALL_DATA_RANKS, samplers.positions, samplers.restore),
            Item(
                "generators",
                Scope.PROCESS,
                functools.partial(generator_states, device),
                functools.partial(restore_generators, device=device),
            ),
        ]

    def items(self) -> list[Item]:
        return [*self.counters(), *self.of_members(), *self.of_user(), *self.of_process()]

    def place(self) -> dict[str, Any]:
        """All that decides how a rank's own state is laid out."""
        job = self.job
        return {
            "world size": self.cluster.world_size,
            "rank": self.cluster.rank,
            "replica": list(job.window.group.ranks),
            "engine": job.reducer.kind,
            "number of shards": job.shards.count,
            "split": [[p.name, *split] for p in job.table.params if (split := p.placement.split)],
            "packing": job.reducer.packing,
            "layout": job.reducer.layout(),
        }

    def misfit(self, place: Mapping[str, Any]) -> str | None:
        """The first entry of a saved `place` that keeps its state from being loaded here.

        Another packing does not, since a load takes it over.
        """
        packing, accepts = self.packing_for(place), self.job.reducer.accepts
        here = self.place() | {"packing": packing}
        for key, value in ({"split": [], **place} if place else {}).items():
            if not (accepts(value, packing) if key == "layout" else value == here[key]):
                return key
        return None

    def packing_for(self, place: Mapping[str, Any]) -> int:
        """The one that gives this rank the shards of a saved `place`."""
        reducer = self.job.reducer
        is_same_engine = place.get("engine") == reducer.kind
        return place.get("packing", 1) if is_same_engine else reducer.packing

    def save_tracked(self, thing: Stateful) -> Any:
        with self.cluster._samplers.preserved():  # A loader may start a pass to have a state.
            return thing.state_dict()

    def save_schedulers(self) -> list[tuple[Any, int]]:
        return [(scheduler.state_dict(), scheduler._behind()) for scheduler in self.schedulers]

    def _load_schedulers(self, saved: Sequence[tuple[Any, int]]) -> None:
        for scheduler, (state, _) in zip(self.schedulers, saved, strict=True):
            scheduler.load_state_dict(state)
