"""The running job, as one rank sees it."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from datetime import timedelta
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from metaopt.cluster.faults import communicating
from metaopt.cluster.replay import Replay
from metaopt.cluster.sampler import Samplers, ShareSampler
from metaopt.errors import ClusterError

Batch = TypeVar("Batch")

_END: Any = object()


class Cluster:
    """Who this process is in the job, and helpers for a training loop. `init` returns it."""

    def __init__(
        self,
        *,
        rank: int,
        local_rank: int,
        local_world_size: int,
        device: torch.device,
        launcher: str,
        hosts: tuple[str, ...],
        timeout: timedelta,
        group: dist.ProcessGroup,
    ) -> None:
        self.rank = rank
        self.world_size = len(hosts)
        self.local_rank = local_rank
        self.local_world_size = local_world_size
        self.device = device
        self.launcher = launcher
        # These are for the rest of the package, not for users.
        self._hosts = hosts
        self._timeout = timeout
        self._group = group
        self._replay = Replay(device)
        self._samplers = Samplers()
        self._handles_signals = self._signalled = False

    def __repr__(self) -> str:
        return f"Cluster(rank {self.rank} of {self.world_size}, {self.device}, {self.launcher})"

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def replaying(self) -> bool:
        """Whether the current batch of `iterate` is a repeat, which metrics should leave out."""
        return self._replay.active

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on rank 0 only."""
        if self.is_main:
            builtins.print(*args, **{"flush": True, **kwargs})

    def barrier(self) -> None:
        """Collective. Wait for all ranks."""
        self._reduce(torch.zeros(1, device="cpu"), "waiting at a barrier")

    @overload
    def mean(self, value: float, weight: float | torch.Tensor = 1.0) -> float: ...
    @overload
    def mean(self, value: torch.Tensor, weight: float | torch.Tensor = 1.0) -> torch.Tensor: ...
    def mean(self, value: Any, weight: Any = 1.0) -> Any:
        """Collective. The weighted mean over ranks of a number, or of a tensor's elements.

        A value of weight 0 is left out even if it is NaN. With no weight at all the mean is NaN.
        """
        local = torch.as_tensor(value, dtype=torch.float64).detach().tolist()
        shares = self._exchange((local, float(weight)), "taking a mean")
        values = [torch.tensor(share[0], dtype=torch.float64, device="cpu") for share in shares]
        weights = [share[1] for share in shares]
        _require_equal("cluster.mean needs one shape", [tuple(each.shape) for each in values])
        total = torch.zeros_like(values[0])
        for rank, (each, count) in enumerate(zip(values, weights, strict=True)):
            if not 0 <= count < math.inf:
                raise ClusterError(
                    f"A weight must be finite and >= 0, but rank {rank} gave {count}."
                )
            if count:
                total += count * each
        mean = total / sum(weights)
        if not isinstance(value, torch.Tensor):
            return mean.item()
        return mean.to(value.device, value.dtype if value.is_floating_point() else torch.float64)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective. All ranks' tensors in rank order, joined along their first dimension.

        They may differ in that dimension. A 0-dim tensor counts as one row.
        """
        # A clone, because a view would be sent with all of its storage.
        local = torch.atleast_1d(tensor.detach()).to("cpu", copy=True)
        parts = self._exchange(local, "gathering")
        kinds = [f"{part.dtype} rows of shape {tuple(part.shape[1:])}" for part in parts]
        _require_equal("cluster.gather needs one kind of row", kinds)
        return torch.cat(parts).to(tensor.device)

    def sampler(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> ShareSampler:
        """Gives each item to exactly one rank, with no padding, in a new order each epoch."""
        return self._samplers.add(
            ShareSampler(len(dataset), self.rank, self.world_size, shuffle, seed)
        )

    def iterate(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Collective. Yield batches until every rank's loader has run out.

        A rank that has run out repeats its last batch, with `replaying` true. Composed optimizers
        give that batch weight 0, and it leaves no trace in their models' buffers.
        """
        # While every rank is known to have a batch, they need not ask each other.
        certain = self._start_pass(loader)
        last = _END
        # This loop may run inside another one's repeat.
        with self._replay.paused(), _counting(loader) as batches:
            for index in itertools.count():
                batch = next(batches, _END)
                if index >= certain:
                    ranks = self._ranks_where(batch is not _END)
                    if not ranks:
                        return
                    if index == 0 and len(ranks) < self.world_size:
                        last = self._borrow(batch, ranks[0])
                if batch is not _END:
                    last = batch
                    yield batch
                    continue
                if last is _END:
                    raise ClusterError("The loader has a length above 0, but gave no batch.")
                self._replay.begin()
                try:
                    yield last
                finally:
                    self._replay.end()

    def _alone(self) -> Cluster:
        """This rank as a job of its own, for a stack that sends nothing."""
        return Cluster(
            rank=0,
            local_rank=0,
            local_world_size=1,
            device=self.device,
            launcher=self.launcher,
            hosts=(self._hosts[self.rank],),
            timeout=self._timeout,
            group=self._group,
        )

    def _start_pass(self, loader: Iterable[Any]) -> int:
        """Collective. Put samplers on one epoch, and return the shortest loader's known length."""
        length, sampler = 0, _sampler_of(loader)
        if isinstance(loader, Sequence):
            length = len(loader)
        elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            with contextlib.suppress(TypeError):  # Its sampler need not have a length.
                length = len(loader)
        # A rank that peeked at a batch by itself is an epoch ahead.
        epoch = 0 if sampler is None else sampler.epoch
        facts = torch.tensor([-length, epoch], device="cpu")
        shortest, epoch = self._reduce(facts, "starting an epoch", dist.ReduceOp.MAX).tolist()
        if sampler is not None:
            sampler.set_epoch(epoch)
        return int(-shortest)

    def _ranks_where(self, condition: bool) -> list[int]:
        flags = torch.zeros(self.world_size, dtype=torch.uint8, device="cpu")
        flags[self.rank] = condition
        return self._reduce(flags, "waiting for the next batch").nonzero().flatten().tolist()

    def _borrow(self, batch: Any, lender: int) -> Any:
        """Collective. A rank with no data at all needs somebody's batch to repeat."""
        parcel = [batch if self.rank == lender else None]
        with communicating("lending a batch"):
            dist.broadcast_object_list(parcel, src=lender, group=self._group)
        return parcel[0]

    def _reduce(
        self, tensor: torch.Tensor, purpose: str, op: Any = dist.ReduceOp.SUM
    ) -> torch.Tensor:
        with communicating(purpose):
            dist.all_reduce(tensor, op, group=self._group)
        return tensor

    def _exchange(self, value: Any, purpose: str) -> list[Any]:
        values = [None] * self.world_size
        with communicating(purpose):
            dist.all_gather_object(values, value, group=self._group)
        return values


def _sampler_of(loader: Any) -> ShareSampler | None:
    sampler = getattr(
        getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None)
    )
    return sampler if isinstance(sampler, ShareSampler) else None


@contextlib.contextmanager
def _counting(loader: Iterable[Batch]) -> Iterator[Iterator[Batch]]:
    """The loader's batches. Its sampler hears how many items the loop has had."""
    sampler = _sampler_of(loader)
    if sampler is None:
        yield iter(loader)
        return
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", 1)

    def count(batches: Iterator[Batch]) -> Iterator[Batch]:
        for number, batch in enumerate(batches, 1):
            sampler._counted = number * size
            yield batch

    sampler._counted = 0
    try:
        # A DataLoader draws a seed as it starts, which the interrupted pass has done already.
        with torch.random.fork_rng(devices=[], enabled=sampler._resume_at is not None):
            batches = iter(loader)
        yield count(batches)
    finally:
        sampler._counted = sampler._pass = None


def _require_equal(rule: str, values: Sequence[object]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ClusterError(f"{rule}, but rank 0 has {values[0]} and rank {rank} has {value}.")
