"""Reduces a window's gradients over the data axis in flat buckets, while backward still runs.

Buckets leave in index order, and those that backward did not complete leave when it ends. So the
order of collectives never depends on which parameters one rank used.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.group import Group, Transfer
from metaopt.comm.layout import Layout, balance, lay_out
from metaopt.comm.meter import span
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param, ParameterTable
from metaopt.reduce.bucket import Bucket, own_sums
from metaopt.reduce.launch_order import LaunchOrder
from metaopt.reduce.micro_batch import Codec, MicroBatch, Schedule
from metaopt.reduce.packing import Packing
from metaopt.reduce.reducer import Consumer, Names, Peers, Reduced, Reducer, Totals
from metaopt.reduce.settings import ReducerSettings
from metaopt.reduce.widening import Widening

FIRST_BUCKET_BYTES = 2**20
"""Small, so that the link is busy early in backward."""


class DataParallelReducer(Reducer):
    kind = "data parallel"
    stage = 0
    packing: Packing = Packing()

    def __init__(
        self,
        table: ParameterTable,
        masters: MasterWeights,
        settings: ReducerSettings,
        peers: Peers,
        expert_peers: Peers | None,
    ) -> None:
        super().__init__(table, masters, group := peers.group)
        self._settings, self.peers, self.expert_peers = settings, peers, expert_peers
        self._bucket_bytes = int(settings.bucket_mb * 2**20)
        self._groups = list(dict.fromkeys([*peers, *(expert_peers or ())]))
        # A CPU pays for no launches.
        self._widening = Widening(2 * self._bucket_bytes * is_accelerator(group.device))
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[Param, Bucket] = {}
        self._agreed: list[Bucket] = []
        """Buckets made during training are not sent until all ranks are known to have them."""
        self._due: collections.deque[Bucket] = collections.deque()
        """Those that are to leave in this micro-batch."""
        self._awaited: dict[Bucket, set[Param]] = {}
        """The gradients that each of them still lacks."""
        self._divisor = 1.0
        self._transfers: collections.deque[Transfer] = collections.deque()
        self._launch_order = LaunchOrder(group)
        self._adopt(*self._groups)

    def _adopt(self, *groups: Group) -> None:
        """Collective. NCCL connects at a group's first collective, and makes the host wait for it.

        That must not happen in backward, where the ranks may be at different places.
        """
        self._launch_order.leave_out(groups)
        for group in groups:
            if is_accelerator(group.device):
                group.all_reduce(torch.zeros(1, device=group.device))

    # Parameters

    def accept_layout(self) -> None:
        self._agreed = list(self._buckets)

    def layout(self) -> Names:
        return self._layout_under(self.packing)

    def accepts(self, layout: Names, packing: Packing | None) -> bool:
        if self.stage:
            return layout == self._layout_under(packing or self.packing)
        return sorted(itertools.chain(*layout)) == sorted(itertools.chain(*self.layout()))

    def clear(self) -> None:
        super().clear()
        self._buckets, self._bucket_of, self._agreed = [], {}, []

    def _lay_out(self, params: Sequence[Param]) -> list[Shard]:
        buckets = self._pack(params, self.packing)
        for bucket in buckets:
            bucket.widening = self._widening
        self._buckets += buckets
        self._bucket_of |= {param: bucket for bucket in buckets for param in bucket.params}
        if not is_accelerator(self.group.device):  # Its allocator keeps free buffers by itself.
            largest = max((bucket.nbytes for bucket in self._buckets), default=0)
            count = 2 if self.stage > 1 else 1  # Below stage 2, only what is received needs one.
            for group in self._groups:
                group.scratch.budget = count * min(largest, self._bucket_bytes)
        shards = (shard for bucket in buckets for shard in bucket.shards)
        return sorted(shards, key=lambda shard: shard.param.index)

    def _layout_under(self, packing: Packing) -> Names:
        """The `layout` that it would have."""
        buckets = self._buckets
        if packing != self.packing:
            generations = itertools.groupby(self.params, lambda param: param.generation)
            buckets = [b for _, params in generations for b in self._pack([*params], packing)]
        return [[param.name for param in bucket.params] for bucket in buckets]

    def _pack(self, params: Sequence[Param], packing: Packing) -> list[Bucket]:
        size = packing.bucket_bytes(params, self._bucket_bytes, self.stage)
        by_peers = collections.defaultdict(list)
        for param in reversed(params):  # Backward meets them in roughly this order.
            by_peers[self.peers_of(param.placement)].append(param)
        buckets = [
            bucket
            for peers, own in by_peers.items()
            for bucket in self._make_buckets(own, peers, size, packing.aligned)
        ]
        if len(by_peers) > 1:
            buckets.sort(key=lambda bucket: -min(param.index for param in bucket.params))
        return buckets

    def _make_buckets(
        self, params: Sequence[Param], peers: Peers, size: int, aligned: bool
    ) -> list[Bucket]:
        sizes, ranks = [param.numel for param in params], _rounds(peers)[0].size
        layouts = lay_out(
            sizes,
            [param.tensor.dtype for param in params],
            bucket_bytes=size,
            ranks=ranks,
            owners=balance(sizes, ranks) if self._settings.keep_whole else None,
            first_bytes=FIRST_BUCKET_BYTES if self.group.overlaps and not self.stage else None,
            aligned=aligned,
        )
        return [self._make_bucket(Bucket, layout, params) for layout in layouts]

    def _make_bucket(self, kind: type[Bucket], layout: Layout, params: Sequence[Param]) -> Bucket:
        members = [params[index] for index in layout.members]
        dtype = functools.reduce(torch.promote_types, map(self.masters.sum_dtype, members))
        is_half = members[0].name in self.masters.original_dtypes
        reduce_dtype = self._settings.reduce_dtype or (members[0].tensor.dtype if is_half else None)
        reduce_dtype = None if dtype.is_complex else reduce_dtype
        peers = self.peers_of(members[0].placement)
        stage = self.stage if peers.sharers.size > 1 else 0
        return kind(layout, members, _rounds(peers)[0], stage, dtype, reduce_dtype)

    # A micro-batch

    def sends(self, schedule: Schedule) -> bool:
        return (schedule.is_last or self.stage > 1) and schedule.compression.reduce is None

    def begin(self, batch: MicroBatch) -> None:
        super().begin(batch)
        schedule = batch.schedule
        sends = batch.may_send and self.sends(schedule)
        # If some are still due, a backward that raised has left its round unfinished.
        if sends and not self._due:
            self._due.extend(self._agreed)
            if schedule.compression.codec or any(bucket.reduce_dtype for bucket in self._due):
                own = batch.weight + (batch.earlier_weight if self.stage < 2 else 0.0)
                total = torch.tensor([own], dtype=torch.float64, device="cpu")
                self._divisor = self.group.all_reduce(total).item() or 1.0
        self._awaited = {
            bucket: {param for param in bucket.params if param.trainable} for bucket in self._due
        }

    @contextlib.contextmanager
    def running_autograd(self) -> Iterator[None]:
        self._launch_order.begin()
        yield
        self._launch_order.end()

    def _add(self, gradients: dict[Param, torch.Tensor], factor: float) -> None:
        self._poll()
        by_bucket: dict[Bucket, dict[Param, torch.Tensor]] = collections.defaultdict(dict)
        for param, gradient in gradients.items():
            by_bucket[self._bucket_of[param]][param] = gradient
        for bucket, own in by_bucket.items():
            leaves_as_is = bucket in self._awaited and not self.batch.schedule.compression.codec
            bucket.add(own, factor, self._divisor if leaves_as_is else None)

    def _arrived(self, param: Param) -> None:
        if awaited := self._awaited.get(self._bucket_of[param]):
            awaited.discard(param)
            if not awaited:
                self._send_ready()

    def end(self) -> None:
        super().end()
        self._send_due(len(self._due))

    def _send_ready(self) -> None:
        if self._launch_order.may_send():
            self._send_due(self._count_ready())

    def _count_ready(self) -> int:
        """How many of the buckets that are due may leave now."""
        return sum(1 for _ in itertools.takewhile(lambda b: not self._awaited[b], self._due))

    def _send_due(self, count: int) -> None:
        for _ in range(count):
            bucket = self._due.popleft()
            if self.in_backward:
                self._collect(bucket.params)
            del self._awaited[bucket]
            self._send(bucket, self.batch.schedule.compression.codec)

    def _send(self, bucket: Bucket, codec: Codec | None) -> None:
        self._poll()
        with span("send"), torch.no_grad():
            divisor = self._divisor
            transfer = bucket.send_encoded(codec, divisor) if codec else bucket.send(divisor)
            self._transfers.append(transfer)

    def _poll(self) -> None:
        """Finish what has arrived, which frees its buffers.

        This must not wait for another rank, which may be inside a collective of the model's.
        """
        while self._transfers and self._transfers[0].has_arrived():
            self._transfers.popleft().wait()

    def _wait(self, leave: int = 0) -> None:
        """Wait for all but the newest `leave` transfers."""
        while len(self._transfers) > leave:
            self._transfers.popleft().wait()
        if not leave:
            self._widening.finish()

    # The window

    def pending(self) -> Set[Param]:
        return {bucket.params[0] for bucket in self._agreed if bucket.pending is not None}

    def reduce(self, totals: Totals, consume: Consumer) -> None:
        used, codec, self._divisor = totals.used, totals.compression.codec, totals.weight
        buckets = [bucket for bucket in self._buckets if not used.isdisjoint(bucket.params)]
        factor = totals.factor / totals.weight
        if totals.compression.reduce is not None:
            sums = {param: own for bucket in buckets for param, own in bucket.hold_back().items()}
            own = {param: sums[param] for param in self.params if param in used}
            torch_private.multiply_all(list(own.values()), [factor * self.group.size] * len(own))
            totals.compression.reduce(own)
            factor = 1.0
        else:
            for bucket in self._agreed:
                if bucket.params[0] in totals.pending:
                    self._send(bucket, codec)
            self._wait()
            for bucket in buckets:
                self._wait(leave=1)
                copies = _rounds(self.peers_of(bucket.params[0].placement))[1]
                self._transfers.append(bucket.complete(copies, totals.weight, codec is not None))
            self._wait()
        gradients = {s: g for b in buckets for s, g in b.gradients().items() if s.param in used}
        consume(Reduced(gradients, [b.total for b in buckets if b.total is not None], factor))

    def release(self) -> None:
        self._wait()
        for bucket in self._buckets:
            bucket.clear()

    def state_dict(self) -> list[Any]:
        self._wait()  # Buckets may have left for a window that then did not close.
        return [bucket.state_dict() for bucket in self._buckets]

    def load_state_dict(self, state: list[Any], layout: Names) -> None:
        if layout == self.layout():
            for bucket, saved in zip(self._buckets, state, strict=True):
                bucket.load_state_dict(saved)
            return
        params = {param.name: param for param in self.params}
        for names, saved in zip(layout, state, strict=True):
            group = self.peers_of(params[names[0]].placement).group
            self._add(own_sums(saved, [params[name] for name in names], group), 1.0)


def _rounds(peers: Peers) -> tuple[Group, Group]:
    """The ranks among which a bucket is reduced first, and those among which it is after that."""
    return (peers.sharers, peers.copies) if peers.sharers.size > 1 else (peers.group, peers.sharers)
