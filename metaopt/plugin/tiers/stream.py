"""Meetings at whole anchors: a fragment of the model at a time, while training goes on."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from metaopt.comm.exchange import Exchange, Message, start_exchange
from metaopt.model.blocks import find_blocks
from metaopt.parameters.shard import Piece, Shard
from metaopt.plugin.job import Job
from metaopt.plugin.tiers import codes
from metaopt.plugin.tiers.bundle import make_bundles
from metaopt.plugin.tiers.whole_anchor import WholeAnchor
from metaopt.topology import AXES

OuterStep = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, float]]


class Streaming(NamedTuple):
    fragments: int = 1
    delay: int = 0
    local_share: float = 0.0


class _Sent(NamedTuple):
    due: int
    """The window after which it is applied."""
    names: list[str]


class Stream:
    """Block i of the model belongs to fragment i mod P, and all other parameters to fragment 0."""

    def __init__(
        self, job: Job, streaming: Streaming, keeps_velocity: bool, comm_dtype: str | None
    ) -> None:
        self._job, self._streaming = job, streaming
        self._keeps_velocity, self._comm_dtype = keeps_velocity, comm_dtype
        self._fragments: dict[torch.Tensor, int] = {
            parameter: index % streaming.fragments
            for index, block in reversed(list(enumerate(find_blocks(job.table.model))))
            for parameter in block.parameters()
        }
        self._anchors: dict[int, list[WholeAnchor]] = collections.defaultdict(list)
        self._sent: dict[int, _Sent] = {}
        self._travelling: tuple[Exchange, list[int]] | None = None
        # Its messages must not hold up those with which the replicas check on each other.
        self._group = job.topology.new_collectives("replica")

    def clear(self) -> None:
        self._arrive()
        self._anchors.clear()

    def add(self, shards: Sequence[Shard]) -> None:
        self._arrive()
        for number in range(self._streaming.fragments):
            own = [
                shard for shard in shards if self._fragments.get(shard.param.tensor, 0) == number
            ]
            for bundle in make_bundles(own, self._job, self._group.alone()):
                self._anchors[number].append(
                    WholeAnchor(
                        bundle, self._keeps_velocity, self._comm_dtype, self._streaming.delay > 0
                    )
                )

    def names_in(self, fragments: Collection[int]) -> set[str]:
        params = self._job.table.params
        return {p.name for p in params if self._fragments.get(p.tensor, 0) in fragments}

    def send(self, fragments: Sequence[int], names: Set[str], at_once: bool) -> None:
        """Collective. Start the changes of these fragments on their way."""
        self._arrive()
        job, anchors = self._job, [anchor for n in fragments for anchor in self._anchors[n]]
        changes = [anchor.change() for anchor in anchors]
        largest = self._largest_of_blocks(anchors, changes)
        parts = [a.message(change, largest) for a, change in zip(anchors, changes, strict=True)]
        message = Message(*([t for part in parts for t in part[kind]] for kind in range(2)))
        at_once = at_once or not self._streaming.delay
        if job.membership is None:
            exchange = start_exchange(self._group, message)
        else:
            exchange = job.meet(f"fragments {fragments}", message, at_once, with_buffers=at_once)
        self._travelling = exchange, list(fragments)
        due = job.window.closed + (0 if at_once else self._streaming.delay)
        self._sent |= {n: _Sent(due, sorted(names & self.names_in([n]))) for n in fragments}

    def apply(
        self, outer_step: OuterStep, everything: bool, may_keep: bool
    ) -> tuple[bool, set[str]]:
        """Collective. Returns whether any was due, and which weights now equal their anchor."""
        now, share = self._job.window.closed, self._streaming.local_share * may_keep
        due = sorted(n for n, sent in self._sent.items() if everything or sent.due <= now)
        if self._travelling is not None and set(due) & set(self._travelling[1]):
            self._arrive()
        kept = {param.name for param in self._job.table.params if share and param.trainable}
        moved = set[str]()
        for number in filter(self._sent.__contains__, due):
            moved |= (names := set(self._sent.pop(number).names))
            for anchor in self._anchors[number]:
                anchor.move(*outer_step(anchor.drift, anchor.velocity), names, kept, share)
        return bool(due), moved - kept

    def restart(self, names: Set[str]) -> None:
        if names:
            self._arrive()
            for anchor in self._all():
                anchor.restart(names)

    def pieces(self) -> list[Piece]:
        self._arrive()
        return [piece for anchor in self._all() for piece in anchor.pieces()]

    def state_dict(self) -> dict[str, Any]:
        self._arrive()
        return {"in_flight": {number: list(sent) for number, sent in self._sent.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._arrive()
        saved = state.get("in_flight", {}).items() if self._streaming.delay else ()
        # By their names, since the run that saved them may have had other fragments.
        self._sent = {
            number: _Sent(due, sorted(own))
            for _, (due, names) in saved
            for number in range(self._streaming.fragments)
            if (own := self.names_in([number]).intersection(names))
        }

    def _all(self) -> list[WholeAnchor]:
        return [anchor for number in sorted(self._anchors) for anchor in self._anchors[number]]

    def _arrive(self) -> None:
        """Wait for what is travelling. All replicas have sent it, so this is not collective."""
        if self._travelling is not None:
            (exchange, fragments), self._travelling = self._travelling, None
            if (received := exchange()) is None:
                self._sent = {n: sent for n, sent in self._sent.items() if n not in fragments}
                return
            sums, rows = iter(received.sums), iter(received.rows)
            for anchor in (anchor for number in fragments for anchor in self._anchors[number]):
                anchor.receive(received.replicas, sums, rows)

    def _largest_of_blocks(
        self, anchors: Sequence[WholeAnchor], changes: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """Collective over the replica, since its ranks may share a block."""
        group, params = self._job.topology.collectives(*AXES[1:]), self._job.table.params
        if self._comm_dtype not in codes.BITS:
            return torch.zeros(0)
        places, length = codes.first_blocks(params)
        placements = {param.name: param.placement for param in params}
        table = torch.zeros(length, dtype=torch.float32, device=group.device)
        for anchor, change in zip(anchors, changes, strict=True):
            if anchor.bits:
                if anchor.runs is None:
                    pieces = anchor.bundle.pieces("", change)
                    anchor.runs = codes.Runs(change, pieces, placements, places)
                anchor.runs.note_largest(change, table)
        return group.all_reduce(table, dist.ReduceOp.MAX)
