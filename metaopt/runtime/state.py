"""The one list of a run's state, for `state_dict()`, checkpoints and replicas that join.

The model's tensors and the optimizer's own state aside, all state is an `Item`. Its `Owner` says
which of the three carry it, and its `Scope` says where a rank of another job finds it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from metaopt.cluster import Cluster
from metaopt.cluster.generators import generator_states, restore_generators
from metaopt.comm.layout import flat_view
from metaopt.parameters.shard import Piece
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import Job
from metaopt.reduce.packing import Packing
from metaopt.reduce.reducer import Names
from metaopt.runtime.scheduler import WrappedScheduler
from metaopt.runtime.stored_packings import PACKINGS, UNNAMED, version_of

SCHEDULERS = "schedulers"
TRACKED = "tracked/"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Owner(enum.Enum):
    """Whose an item is. A checkpoint carries them all."""

    OPTIMIZER = enum.auto()
    """Its `state_dict()` has these, and a replica that joins takes that."""
    USER = enum.auto()
    """A replica that joins takes these. Loading them runs the user's code, which may fail."""
    DATA = enum.auto()
    """How far the data has been read. A replica that joins takes these."""
    PROCESS = enum.auto()
    """No other replica takes these."""


class Scope(enum.Enum):
    """What an item belongs to, which decides where a rank of another job finds it."""

    REPLICA = enum.auto()
    """It is the same on all ranks of a replica."""
    SHARDS = enum.auto()
    """A rank's shards. It fits the same layout, or any if all ranks had the same."""
    ELEMENTS = enum.auto()
    """The elements of a rank's shards. A checkpoint holds them as pieces, which fit any layout."""
    WINDOW = enum.auto()
    """A rank's terms of the open window. They fit the same layout, and any other gets their sum."""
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
    owner: Owner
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

    def items(self, *owners: Owner, layout: Names | None = None) -> list[Item]:
        """Those of these owners, in the order of a load. `layout` is that of the saved window."""
        return [item for item in self._items(layout or []) if item.owner in owners]

    def _items(self, layout: Names) -> Iterator[Item]:
        job, samplers, device = self.job, self.cluster.samplers, self.job.reducer.group.device
        ours, window = Owner.OPTIMIZER, job.window
        yield Item("updates", ours, Scope.REPLICA, *_attribute(job, "updates"))
        yield Item("windows", ours, Scope.REPLICA, *_attribute(window, "closed"))
        load_window = partial(window.load_state_dict, layout=layout)
        yield Item("window", ours, Scope.WINDOW, window.state_dict, load_window)
        yield Item("masters", ours, Scope.ELEMENTS, self._save_masters, self._load_masters)
        for member in self.members:
            pieces = partial(_save_pieces, member), partial(_load_pieces, member)
            yield Item(f"pieces/{member.name}", ours, Scope.ELEMENTS, *pieces)
            scope = Scope.RANK if member.keeps_own_gradient else Scope.SHARDS
            state = member.state_dict, member.load_state_dict
            yield Item(f"members/{member.name}", ours, scope, *state)

        schedulers = self._save_schedulers, self._load_schedulers
        yield Item(SCHEDULERS, Owner.USER, Scope.REPLICA, *schedulers)
        for name, thing in self.tracked.items():
            save = partial(self._save_tracked, thing)
            yield Item(TRACKED + name, Owner.USER, Scope.DATA_RANK, save, thing.load_state_dict)

        replicas = lambda: samplers.replicas, partial(setattr, samplers, "saved_replicas")
        yield Item("elastic replicas", Owner.DATA, Scope.REPLICA, *replicas)
        positions = samplers.positions, samplers.restore
        yield Item("samplers", Owner.DATA, Scope.ALL_DATA_RANKS, *positions)

        generators = partial(generator_states, device), partial(restore_generators, device=device)
        yield Item("generators", Owner.PROCESS, Scope.PROCESS, *generators)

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
            "packing": version_of(job.reducer.packing),
            "layout": job.reducer.layout(),
        }

    def misfit(self, place: Mapping[str, Any]) -> str | None:
        """The first entry of a saved `place` that keeps its state from being loaded here.

        Another packing does not, since a load takes it over.
        """
        packing, accepts = self.packing_for(place), self.job.reducer.accepts
        here = self.place() | {"packing": version_of(packing)}
        for key, value in ({"split": [], **place} if place else {}).items():
            if not (accepts(value, packing) if key == "layout" else value == here[key]):
                return key
        return None

    def packing_for(self, place: Mapping[str, Any]) -> Packing | None:
        """The one that gives this rank the shards of a saved `place`."""
        reducer = self.job.reducer
        if reducer.packing is None or place.get("engine") != reducer.kind:
            return reducer.packing
        return PACKINGS.get(place.get("packing", UNNAMED), reducer.packing)

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """The members' items of the scope `ELEMENTS`, each with its kind in a checkpoint."""
        for member in self.members:
            yield from ((f"{member.name}/{piece.key}", piece) for piece in member.pieces())

    def resume_schedulers(self, saved: Sequence[tuple[Any, int]]) -> None:
        """Once a load has set the counters, bring the schedulers to where their item had them."""
        for scheduler, (_, behind) in zip(self.schedulers, saved, strict=True):
            scheduler._resume(behind)

    def _save_masters(self) -> dict[str, torch.Tensor]:
        masters = self.job.shards.masters
        return {s.name: flat_view(s.weight) for s in masters.shards if masters.keeps(s.name)}

    def _load_masters(self, saved: Mapping[str, torch.Tensor]) -> None:
        for shard in self.job.shards.all:
            if shard.name in saved:
                shard.load_master(saved[shard.name])

    def _save_tracked(self, thing: Stateful) -> Any:
        with self.cluster.samplers.preserved():  # A loader may start a pass to have a state.
            return thing.state_dict()

    def _save_schedulers(self) -> list[tuple[Any, int]]:
        return [(scheduler.state_dict(), scheduler._behind()) for scheduler in self.schedulers]

    def _load_schedulers(self, saved: Sequence[tuple[Any, int]]) -> None:
        for scheduler, (state, _) in zip(self.schedulers, saved, strict=True):
            scheduler.load_state_dict(state)


def tracked_among(keys: Iterable[str]) -> set[str]:
    """The names of the tracked things that have an item among these."""
    return {key.removeprefix(TRACKED) for key in keys if key.startswith(TRACKED)}


def _attribute(holder: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return partial(getattr, holder, name), partial(setattr, holder, name)


def _save_pieces(member: MetaOptimizer) -> list[torch.Tensor]:
    return [piece.values for piece in member.pieces()]


def _load_pieces(member: MetaOptimizer, saved: Sequence[torch.Tensor]) -> None:
    for piece, values in zip(member.pieces(), saved, strict=True):
        piece.values.copy_(values)
