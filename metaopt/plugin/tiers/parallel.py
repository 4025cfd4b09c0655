"""The base class of the `parallel` tier."""

from __future__ import annotations

import collections
import math

from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.agreement import agree
from metaopt.comm.exchange import Message
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_buffers, broadcast_tensors
from metaopt.model.names import describe_buffers, persistent_buffers
from metaopt.optim.on_device import DeviceUpdate
from metaopt.parameters.drift import is_plain
from metaopt.parameters.placement import is_sharded, placement_of, stored_values
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import LastGradient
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
        self._job.window.close(self._update, self.inner._compression())

    def _update(self, gradient: Gradient | None) -> None:
        if gradient is None:
            self.outcome.reason = "empty"
            return
        job = self._job
        with span("norm"):
            norm = gradient.start_measuring()
        last = job.last_gradient = LastGradient(
            math.nan, *gradient.owned_squares(), gradient.shards
        )
        gains = is_accelerator(self.job.device) and job.shards.are_float32
        if gains and self.inner._can_queue(may_skip=False):
            self._run_ahead(gradient, DeviceUpdate(norm))
        else:
            gradient.finish_measuring()
        self.outcome.grad_norm = last.norm = gradient.norm
        self.inner.step()
        if self.outcome.applied:
            self._job.publish(everything=False)

    def _run_ahead(self, gradient: Gradient, update: DeviceUpdate) -> None:
        """Queue the update first, so that the device has work while the host waits for the norm."""
        skippable = gradient.shards if self.inner._can_queue(may_skip=True) else ()
        states = [(shard, dict(shard.state)) for shard in skippable]
        self.inner._queue(update)
        gradient.finish_measuring(may_overflow=False)
        if update.skip is not None and not gradient.is_finite:
            # The kernels have changed nothing, but the host may have counted, or made new state.
            self._job.last_gradient.trust_ratios = None
            for shard, state in states:
                shard.state.clear()
                shard.state.update(state)
                if not state:
                    del shard.param.optimizer.state[shard.param.tensor]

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
