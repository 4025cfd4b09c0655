"""Stages 1 and 2: each rank reduces, updates and publishes its own share of every bucket."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Sequence, Set

import torch

from metaopt.comm.deadlock import expecting_all
from metaopt.comm.group import Transfer
from metaopt.comm.layout import flat_view
from metaopt.parameters.in_flight import Flights
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.table import Param, ParameterTable
from metaopt.reduce.bucket import Bucket
from metaopt.reduce.data_parallel import DataParallelReducer
from metaopt.reduce.micro_batch import WAITS, Codec, MicroBatch
from metaopt.reduce.reducer import Peers
from metaopt.reduce.settings import ReducerSettings


class Stage1Reducer(DataParallelReducer):
    """Parameters keep their own memory and shards are views of it, so none goes stale."""

    kind = "stage 1"
    stage = 1

    def __init__(
        self,
        table: ParameterTable,
        masters: MasterWeights,
        settings: ReducerSettings,
        peers: Peers,
        expert_peers: Peers | None,
    ) -> None:
        super().__init__(table, masters, settings, peers, expert_peers)
        self._flights = Flights() if settings.overlap_gather else None
        if self._flights:
            weakref.finalize(self, self._flights.close).atexit = False

    def clear(self) -> None:
        self._wait_for_weights()
        super().clear()

    def begin(self, batch: MicroBatch) -> None:
        self._wait_for_weights()
        super().begin(batch)

    def publish(self, params: Set[Param] | None) -> None:
        self._wait_for_weights()
        buckets = [
            bucket
            for bucket in reversed(self._agreed)  # Forward needs them in roughly this order.
            if bucket.layout.size
            and bucket.params[0].placement.shard is None
            and self.peers_of(bucket.params[0].placement).sharers.size > 1
            and (params is None or not params.isdisjoint(bucket.params))
        ]
        flights = None if params is None else self._flights
        for bucket in buckets:
            tensors = [param.local for param in bucket.params]
            if flights and flights.may_wait_later(param.tensor for param in bucket.params):
                flights.add(self._start_gather(bucket, [t.data for t in tensors]), tensors)
                continue
            if not flights:  # With them, all start at once, so that the link never idles.
                self._wait(leave=int(self.group.overlaps))
            self._transfers.append(self._start_gather(bucket, tensors))
        self._wait()

    def _start_gather(self, bucket: Bucket, tensors: Sequence[torch.Tensor]) -> Transfer:
        flats = [flat_view(tensor) for tensor in tensors]
        sharers = self.peers_of(bucket.params[0].placement).sharers
        return sharers.start_all_gather(flats, bucket.layout.bounds)

    def _wait_for_weights(self) -> None:
        if self._flights:
            self._flights.wait()


class Stage2Reducer(Stage1Reducer):
    """Every micro-batch is reduced at once, so a rank keeps only its share of the sum."""

    kind = "stage 2"
    stage = 2

    def _send_ready(self) -> None:
        if self._launch_order.is_unknown:  # The device may have no room for all of the gradient.
            for bucket in itertools.islice(self._due, self._count_ready()):
                bucket.move_to_host()
        super()._send_ready()

    def _count_ready(self) -> int:
        # One unused parameter must not keep all other gradients in memory: once two buckets
        # wait for it, they go with those before them. Should it come after all, its bucket
        # goes again.
        complete = [
            index
            for index, bucket in enumerate(self._due)
            if not self._awaited[bucket] and any(param.trainable for param in bucket.params)
        ]
        return max(super()._count_ready(), complete[-1] + 1 if len(complete) > 1 else 0)

    def _send(self, bucket: Bucket, codec: Codec | None) -> None:
        with expecting_all(self.group, WAITS) if self.batch.is_plain else contextlib.nullcontext():
            self._wait(leave=1)
        super()._send(bucket, codec)

    def before_step(self) -> None:
        self._wait()
