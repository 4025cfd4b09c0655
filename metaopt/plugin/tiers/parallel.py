"""The base class of the `parallel` tier."""

from __future__ import annotations

import collections

from metaopt.comm.agreement import agree
from metaopt.comm.exchange import Message
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_buffers, broadcast_tensors
from metaopt.model.names import describe_buffers, persistent_buffers
from metaopt.parameters.drift import is_plain
from metaopt.parameters.placement import is_sharded, placement_of, stored_values
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import LastGradient
from metaopt.plugin.tiers.compression import compression_in
from metaopt.reduce.gradient import Gradient


class ParallelTier(MetaOptimizer):
    """Closes the window, and gives those inside it the reduced gradient to work on.

    Override `configure_reducer` to say how it is reduced.
    """

    tier = "parallel"
    needs = "elementwise"
    edits_gradient = False
    closes_windows = True

    def step(self) -> None:
        self._job.window.close(self._update, compression_in(self.inner))

    def _update(self, gradient: Gradient | None) -> None:
        if gradient is None:
            self.outcome.reason = "empty"
            return
        job = self._job
        with span("norm"):
            norm = gradient.measure()
        job.last_gradient = LastGradient(norm, *gradient.owned_squares(), gradient.shards)
        if not gradient.runs_ahead:
            job.settle()
        try:
            self.inner.step()
        finally:
            job.settle()
        if job.outcome.applied:
            job.publish(everything=False)

    def synchronize(self) -> None:
        job = self._job
        agree(job.window.group, {**job.table.describe(), **describe_buffers(self.model)})
        holders = collections.defaultdict(list)
        for tensor in filter(is_plain, job.table.named_tensors().values()):
            placement, values = placement_of(tensor), stored_values(tensor)
            peers = job.reducer.peers_of(placement)
            holders[0, peers.copies if is_sharded(tensor) else peers.group].append(values)
            if placement.split_axis != "tensor":
                holders[1, job.topology.collectives("tensor")].append(values)
            if placement.home is None:
                holders[2, job.topology.collectives("pipeline")].append(values)
        for turn, group in sorted(holders, key=lambda key: key[0]):
            broadcast_tensors(group, holders[turn, group])
        if (buffers := persistent_buffers(self.model)) and job.window.meet is not None:
            job.meet("nothing", Message(), at_once=True, with_buffers=True)
        else:
            average_buffers(job.window.group, buffers.values())
        job.window.drift.note_versions()
        self.inner.synchronize()
