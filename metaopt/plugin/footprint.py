"""What the engines will hold and send, worked out from shapes alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.comm.layout import balance
from metaopt.comm.process_groups import subdivide
from metaopt.model.blocks import find_units, shardable
from metaopt.optim.norms import widened
from metaopt.parameters.master_weights import Halving
from metaopt.parameters.table import held

if TYPE_CHECKING:
    from metaopt.reduce.create import Parallelism

Partition = Sequence[Sequence[int]]


class Footprint:
    """Bytes for one rank. Each member of a stack adds its own, from the inside out.

    Memory is that of the rank with most, as an update begins. Traffic is the mean over ranks, for
    one update.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        wanted: Parallelism,
        *,
        hosts: Sequence[str],
        replicas: Partition,
        device_type: str,
        micro_batches: int,
    ) -> None:
        self._hosts, self._replicas, self._on_cpu = hosts, replicas, device_type == "cpu"
        self._sharers, self._copies = subdivide(replicas, wanted.degree)
        self._wanted, self._halving = wanted, Halving(model, wanted.half)
        self._traffic: dict[str, list[float]] = {}

        entries = [entry for entry in held(model, optimizers).values() if entry[0].requires_grad]
        trained: list[Any] = [parameter for parameter, *_ in entries]
        self.elements = sum(p.numel() for p in trained)
        self._precise = sum(p.numel() * widened(p.dtype).itemsize for p in trained)
        self._share = 1 / wanted.degree
        if wanted.keep_whole and self.elements:
            sizes, loads = [p.numel() for p in trained], [0] * wanted.degree
            for size, owner in zip(sizes, balance(sizes, wanted.degree), strict=True):
                loads[owner] += size
            self._share = max(loads) / self.elements
        self.precise_share = self._precise * self._share
        """Of one full-precision tensor for each shard."""

        units = find_units(model, wanted.wrap) if wanted.stage == 3 else []
        blocks = [shardable(unit.parameters, self._halving.dtype_of) for unit in units]
        scattered = {parameter for block in blocks for parameter in block}
        self._published = self._stored([p for p in trained if p not in scattered])
        self.weights = self._stored(list({*model.parameters(), *trained} - scattered))
        self.weights += self._stored(list(scattered)) / wanted.degree
        self.weights += sum(buffer.nbytes for buffer in model.buffers())

        halved = set(wanted.half.parameters(model) if wanted.half else ())
        self.optimizer_state = self._share * _state_bytes(entries, halved)
        self.state = self.optimizer_state
        if wanted.half is not None and wanted.half.masters:
            masters = [p.numel() * widened(p.dtype).itemsize for p in trained if p in halved]
            self.state += self._share * sum(masters)

        wire = sum(
            p.numel() * (2 if wanted.wire or p in halved else widened(p.dtype).itemsize)
            for p in trained
        )
        alone = len(replicas[0]) == 1
        self.gradients = self.precise_share if wanted.stage > 1 else self._precise
        if wanted.stage < 2 and micro_batches == 1 and wire < self._precise and not alone:
            self.gradients = wire + self.precise_share
        self.buffers = 0.0 if alone else min(2 * wanted.bucket_mb * 2**20, 2 * self._precise)

        if wanted.stage == 0:
            self._send("gradients", replicas, 2 * wire, ring=wire == self._precise)
        else:
            rounds = micro_batches if wanted.stage > 1 else 1
            self._send("gradients", self._sharers, rounds * wire)
            self._send("gradients", self._copies, 2 * wire / wanted.degree, ring=True)
            self._send("weights", self._sharers, self._published)
        for number, block in enumerate(blocks):
            kept = self._on_cpu and number >= len(blocks) - 2
            gathers = 2 if wanted.reshard_after_forward and not kept else 1
            self._send("weights", self._sharers, micro_batches * gathers * self._stored(block))

    @property
    def traffic(self) -> Mapping[str, Sequence[float]]:
        """For each kind of message, the bytes inside a node and those between nodes."""
        return {kind: sizes for kind, sizes in self._traffic.items() if any(sizes)}

    def compress(self, kept: int, summed: int, gathered: int = 0) -> None:
        """Each rank keeps, all-reduces and all-gathers so many numbers in the gradient's place."""
        width = self._precise / max(self.elements, 1)
        self.gradients, self.state = self._precise, self.state + kept * width
        self.buffers += kept * width  # The next ones, until the update is known to apply.
        self._traffic.pop("gradients", None)
        self._send("gradients", self._replicas, 2 * summed * width, ring=True)
        self._send("gradients", self._replicas, gathered * width * len(self._replicas[0]))

    def add_block_steps(self, every: int, keeps_velocity: bool, wire: str | None) -> None:
        size, counterparts = len(self._replicas[0]), list(zip(*self._replicas, strict=True))
        self.state += (1 + keeps_velocity) * self._precise / len(self._hosts)
        self.state += self._precise / size if wire else 0
        piece = (2 * self.elements if wire else self._precise) / size
        self._send("block steps", counterparts, 2 * piece / every)
        self._send("block steps", self._copies, self._precise / self._wanted.degree / every)
        self._send("block steps", self._sharers, self._published / every)

    def _stored(self, parameters: Sequence[Any]) -> float:
        return sum(p.numel() * self._halving.dtype_of(p).itemsize for p in parameters)

    def _send(self, kind: str, groups: Partition, size: float, ring: bool = False) -> None:
        """Each rank sends all but its own share of `size`: to each peer, or on round a ring."""
        count, crossing = len(groups[0]), 0.0
        for group in groups if count > 1 else ():
            hosts = [self._hosts[rank] for rank in group]
            if ring or not self._on_cpu:
                crossing += sum(hosts[index - 1] != host for index, host in enumerate(hosts))
            else:
                crossing += (count**2 - sum(hosts.count(h) ** 2 for h in set(hosts))) / (count - 1)
        sent, between = size * (count - 1) / count, crossing / len(self._hosts)
        sizes = self._traffic.setdefault(kind, [0.0, 0.0])
        sizes[0] += sent * (1 - between)
        sizes[1] += sent * between


def _state_bytes(entries: Sequence[tuple[Any, Optimizer, int]], halved: set[Any]) -> float:
    widths: dict[tuple[Any, ...], float] = {}
    total = 0.0
    for parameter, optimizer, index in entries:
        dtype = widened(parameter.dtype) if parameter in halved else parameter.dtype
        if (key := (optimizer, index, dtype, min(parameter.ndim, 2))) not in widths:
            widths[key] = _state_width(*key)
        total += parameter.numel() * widths[key]
    return total


def _state_width(optimizer: Optimizer, index: int, dtype: torch.dtype, ndim: int) -> float:
    """Bytes of state for each element, seen by stepping a twin of the optimizer on a stand-in."""
    stand_in = nn.Parameter(torch.ones([4] * max(ndim, 1), dtype=dtype, device="cpu"))
    stand_in.grad = torch.ones_like(stand_in)
    settings = optimizer.param_groups[index].items()
    group = {k: v for k, v in settings if k not in ("params", "param_names", "capturable")}
    try:
        twin = type(optimizer)([{**group, "params": [stand_in]}])  # type: ignore[call-arg]
        twin.step()
    except Exception:  # It takes other arguments, or runs only on a GPU. Assume Adam's two moments.
        return 2.0 * dtype.itemsize
    values = [v for v in twin.state[stand_in].values() if isinstance(v, torch.Tensor)]
    return sum(value.itemsize for value in values if value.shape == stand_in.shape)
