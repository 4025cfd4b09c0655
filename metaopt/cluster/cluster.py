"""The running job, as one rank sees it."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from datetime import timedelta
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist

from metaopt.cluster import signals
from metaopt.cluster.even_batches import EvenBatches
from metaopt.cluster.iteration import iterate
from metaopt.cluster.replay import Replay
from metaopt.cluster.sampler import Samplers, ShareSampler
from metaopt.cluster.seat import Seat
from metaopt.comm import autograd
from metaopt.comm.process_groups import ProcessGroups
from metaopt.errors import ClusterError, MetaoptError
from metaopt.topology import Topology
from metaopt.torch_private import never_compiled

Batch = TypeVar("Batch")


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
        seat: Seat | None = None,
    ) -> None:
        self.rank = rank
        """This process's number in the job, from 0."""
        self.world_size = len(hosts)
        """The number of processes in the job."""
        self.local_rank = local_rank
        """This process's number on its host."""
        self.local_world_size = local_world_size
        """The number of the job's processes on this host."""
        self.device = device
        """The one on which this rank should train."""
        self.launcher = launcher
        """The name of what started the job."""
        # The rest is for metaopt's other packages. The API reference lists what is for users.
        self.hosts = hosts
        self.timeout = timeout
        self.process_groups = ProcessGroups(rank, hosts, timeout, group)
        self.everyone = self.process_groups.everyone
        self._topology: Topology | None = None
        self._readers: Sequence[int] = range(self.world_size)
        self.replay = Replay(device)
        self.seat = seat
        replica, replicas = seat[:2] if seat else (0, 1)
        self.samplers = Samplers(replica * len(hosts) + rank, replicas * len(hosts), replicas)
        self.handles_signals = False

    def __repr__(self) -> str:
        return f"Cluster(rank {self.rank} of {self.world_size}, {self.device}, {self.launcher})"

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """Which of the job's distinct batches this rank reads, as the latest `compose` has it."""
        return self.samplers.share[0]

    @property
    def data_size(self) -> int:
        """The number of distinct batches. Under `elastic`, dead replicas count too."""
        return self.samplers.share[1]

    @property
    def replaying(self) -> bool:
        """Whether the current batch of `iterate` is a repeat, which your own sums should skip."""
        return self.replay.active

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on rank 0 only."""
        if self.is_main:
            builtins.print(*args, **{"flush": True, **kwargs})

    @never_compiled
    def barrier(self) -> None:
        """Collective. Wait for all ranks."""
        self.everyone.all_reduce(torch.zeros(1, device="cpu"))

    @overload
    def mean(self, value: float, weight: float | torch.Tensor | None = None) -> float: ...
    @overload
    def mean(
        self, value: torch.Tensor, weight: float | torch.Tensor | None = None
    ) -> torch.Tensor: ...
    @never_compiled
    def mean(self, value: Any, weight: Any = None) -> Any:
        """Collective. The weighted mean over data ranks of a number, or of a tensor's elements.

        By default a rank has weight 1, or 0 while `iterate` repeats a batch for it. A value of
        weight 0 is left out even if it is NaN. If all weights are 0, the mean is NaN.
        """
        local = torch.as_tensor(value, dtype=torch.float64).detach().tolist()
        weight = not self.samplers.is_repeating if weight is None else weight
        shares = self.of_each_batch((local, float(weight)))
        values = [torch.tensor(share[0], dtype=torch.float64, device="cpu") for share in shares]
        weights = [share[1] for share in shares]
        _require_equal("cluster.mean needs one shape", [tuple(each.shape) for each in values])
        total = torch.zeros_like(values[0])
        for rank, (each, count) in zip(
            self._readers, zip(values, weights, strict=True), strict=True
        ):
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

    @never_compiled
    def gather(
        self, tensor: torch.Tensor, grad: bool | None = None, *, repeats: bool = False
    ) -> torch.Tensor:
        """Collective. The tensors of all data ranks in order, joined along their first dimension.

        They may differ in that dimension. A 0-dim tensor counts as one row. A rank for which
        `iterate` repeats a batch gives no rows, unless `repeats` is true.

        With `grad=True` it joins those of this rank's replica, and gradients flow back to the rank
        that each row came from, so all of them must run backward. With `grad=False` the result is
        detached. By default, gradients flow if any rank's tensor requires them.
        """
        rows = torch.atleast_1d(tensor)
        rows = rows[:0] if self.samplers.is_repeating and not repeats else rows
        if grad is None:
            needs_grad = tensor.requires_grad and torch.is_grad_enabled()
            grad = bool(self.everyone.largest([needs_grad])[0])
            if grad and self._topology is not None and self._topology.size("replica") > 1:
                raise MetaoptError(
                    "cluster.gather got a tensor that requires grad, but no gradient flows between "
                    "replicas. If a loss depends on the result, pass grad=True to gather inside "
                    "this replica. If none does, pass grad=False."
                )
        if grad:
            return self._gather_with_gradient(rows)
        # A copy, because a view would be sent with all of its storage.
        parts = self.of_each_batch(rows.detach().to("cpu", copy=True))
        _require_equal("cluster.gather needs one kind of row", list(map(_kind_of_row, parts)))
        return torch.cat(parts).to(tensor.device)

    def sampler(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> ShareSampler:
        """Gives each item to exactly one data rank, with no padding, in a new order each epoch.

        Checkpoints hold its position. To evaluate on the same data, make a second sampler.
        """
        return self.samplers.add(
            ShareSampler(len(dataset), self.rank, self.world_size, shuffle, seed)
        )

    def batch_sampler(
        self, costs: Sequence[float], batch_size: int, shuffle: bool = True, seed: int = 0
    ) -> EvenBatches:
        """For a DataLoader's `batch_sampler`. `costs` has a number, such as a length, per item.

        Each window has the items that `sampler` would give it at that batch size, dealt among its
        ranks and micro-batches so that their costs are even. Checkpoints hold its position.
        """
        batches = EvenBatches(costs, batch_size, self.rank, self.world_size, shuffle, seed)
        return self.samplers.add(batches)

    def iterate(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Collective. Yield batches until every rank's loader has run out.

        A rank that has run out repeats its last batch, with `replaying` true. Composed optimizers
        give that batch weight 0, and it leaves no trace in their models' buffers.
        """
        return iterate(loader, self.everyone, self.replay, self.samplers)

    @property
    def signalled(self) -> bool:
        """Whether this rank knows of a stop signal. It is set once all ranks know."""
        return signals.received or signals.agreed

    @signalled.setter
    def signalled(self, agreed: bool) -> None:
        signals.agreed = agreed

    def alone(self) -> Cluster:
        """This rank as a job of its own, for a stack that sends nothing."""
        return Cluster(
            rank=0,
            local_rank=0,
            local_world_size=1,
            device=self.device,
            launcher=self.launcher,
            hosts=(self.hosts[self.rank],),
            timeout=self.timeout,
            group=self.everyone.handle,
        )

    def follow(self, topology: Topology, micro_batches: int = 1) -> None:
        """From now on, data is split and metrics are taken as this topology has it."""
        self._topology, self._readers = topology, topology.grid.readers
        self.samplers.split_over(topology.data_rank, topology.data_size, micro_batches)

    def of_each_batch(self, value: Any) -> list[Any]:
        """Collective. The value of one rank for each of the job's distinct batches."""
        values = self.everyone.gather_objects(value)
        return [values[rank] for rank in self._readers]

    def _gather_with_gradient(self, rows: torch.Tensor) -> torch.Tensor:
        if self._topology is not None:
            group = self._topology.collectives("data")
        else:
            group = self.process_groups.shared([range(self.world_size)], self.device)
        own = (len(rows), _kind_of_row(rows), rows.requires_grad)
        sizes, kinds, wanted = zip(*group.gather_objects(own), strict=True)
        _require_equal("cluster.gather needs one kind of row", kinds)
        if any(wanted) and not rows.requires_grad:  # The others' backward will wait for ours.
            rows = rows.detach().requires_grad_()
        return autograd.all_gather(rows, group, 0, sizes, replicated=False)


def _kind_of_row(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} rows of shape {tuple(tensor.shape[1:])}"


def _require_equal(rule: str, values: Sequence[object]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ClusterError(f"{rule}, but rank 0 has {values[0]} and rank {rank} has {value}.")
