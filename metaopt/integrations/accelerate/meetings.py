"""Lets one rank make a call that takes all ranks, as scripts do under `is_main_process`.

The ranks *meet* in one small all-reduce: before each update's first forward pass, and wherever else
they are about to wait for each other. A rank that makes such a call comes to the others' next
meeting with a *request*. All run it, and the others then meet again.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import sys
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from metaopt import torch_private
from metaopt.cluster import Cluster
from metaopt.comm import faults
from metaopt.comm.deadlock import expecting_all
from metaopt.errors import ClusterError

TRAINING = "starts a training step"

_REMEDY = (
    "Give all ranks as many batches, and run a sharded or split model on all of them. At stage 3, "
    "one rank may use the model inside `with metaopt.gathered(model):`, which all ranks enter."
)
_FOR_CALLERS = "Make the call on all ranks, or when sync_gradients is true."

_open: Meetings | None = None
"""Those of the latest Accelerator."""


class Callers(NamedTuple):
    """The ranks that have made a request, as `rank` sees them."""

    ranks: list[int]
    rank: int

    @property
    def is_one(self) -> bool:
        return self.rank in self.ranks

    @property
    def is_first(self) -> bool:
        return self.rank == self.ranks[0]


class _Request(NamedTuple):
    name: str
    arguments: tuple[Hashable, ...]


class Meetings:
    """Collective. `services` has the function for each request. It is given `Callers` first."""

    def __init__(self, cluster: Cluster, services: Mapping[str, Callable[..., Any]]) -> None:
        global _open
        _serve_to_the_end()
        self._group = cluster.process_groups.private(
            [range(cluster.world_size)], torch.device("cpu")
        )
        self._services, self._passed = services, set[str]()
        _open = self if cluster.world_size > 1 else None
        atexit.unregister(_serve_to_the_end)
        atexit.register(_serve_to_the_end)  # So it runs before `init`'s handlers end the job.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy of a model or a loader takes no part in the job.

    @torch_private.never_compiled
    def meet(self, place: str) -> None:
        """Collective. Serve requests until all ranks are here. `place` completes "Rank 0 ..."."""
        self._attend(place, None)
        self._passed.clear()

    @torch_private.never_compiled
    def meet_once(self, place: str) -> None:
        """Collective. Meet unless the ranks have met here since their last update or `meet`."""
        if not self.have_met(place):
            self._attend(place, None)
            self._passed.add(place)

    def have_met(self, place: str) -> bool:
        return place in self._passed

    def note_update(self) -> None:
        self._passed.clear()

    @torch_private.never_compiled
    def request(self, name: str, *arguments: Hashable) -> Any:
        """Have all ranks run a service, and return this rank's result. Any ranks may call it."""
        return self._attend(f"calls {name}", _Request(name, arguments))

    def _attend(self, place: str, own: _Request | None) -> Any:
        group, code = self._group, zlib.crc32(place.encode())
        waits = f"{place}, which takes all ranks. {_FOR_CALLERS if own else _REMEDY}"
        while True:
            with expecting_all(group, waits):
                highest, negated_lowest, is_asked = group.largest([code, -code, own is not None])
            if highest == -negated_lowest and not is_asked:
                return None
            places, requests = zip(*group.gather_objects((place, own)), strict=True)
            if not is_asked:
                rank = next(rank for rank, other in enumerate(places) if other != places[0])
                raise ClusterError(f"Rank 0 {places[0]}, but rank {rank} {places[rank]}. {_REMEDY}")
            # The ranks that make a call alone may be on their way to one that the others have made.
            counts = collections.Counter(filter(None, requests))
            chosen = min(counts, key=counts.__getitem__)
            callers = Callers([r for r, each in enumerate(requests) if each == chosen], group.rank)
            result = self._services[chosen.name](callers, *chosen.arguments)
            if callers.is_one:
                return result


def _serve_to_the_end() -> None:
    """Collective. A script's last lines may be one rank's export, which needs the other ranks."""
    global _open
    meetings, _open = _open, None
    has_failed = hasattr(sys, "last_value") or faults.lost
    if meetings is not None and torch.distributed.is_initialized() and not has_failed:
        with contextlib.suppress(ClusterError):  # The ranks that still run raise it too.
            meetings.meet("has finished")
