"""What the reducers will hold and send, worked out from shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.comm.layout import balance
from metaopt.comm.process_groups import Partition
from metaopt.model.blocks import find_regions
from metaopt.optim.norms import widened
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.placement import inner_tensors
from metaopt.parameters.table import held
from metaopt.reduce.settings import ReducerSettings, bucket_bytes_for
from metaopt.topology import DATA_AXES, Grid


class Footprint:
    """Bytes for one rank, for `metaopt plan`. Each member of a stack adds its own.

    Memory is that of the rank with most, as an update begins. Traffic is the mean over ranks, for
    one update. A window has `micro_batches`, and each takes so many backward `passes`.
    """

    elements: int
    """Of all trainable parameters."""
    optimizer_state: float
    """Bytes of the user's optimizer's state on one rank."""
    state: float
    """Bytes of state on one rank."""
    in_passing: float
    """Bytes of whole weights, their casts and their fresh gradients during a pass."""
    precise_share: float
    """Bytes of one full-precision tensor for each shard."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        settings: ReducerSettings,
        *,
        hosts: Sequence[str],
        grid: Grid,
        local_sizes: Mapping[Any, int],
        experts: Collection[Any],
        device_type: str,
        micro_batches: int,
        passes: int,
        autocasts: bool = False,
        probes: bool = True,
    ) -> None:
        self._hosts, self._grid, self._on_cpu = hosts, grid, device_type == "cpu"
        self._data = data = grid.partition(*DATA_AXES)
        self._sharers, self._copies = grid.subdivide(settings.degree)
        self._experts, self._expert_degree = experts, grid.expert_degree(settings.degree)
        self._local_sizes, numel = local_sizes, self._numel
        self._settings, self._masters = settings, MasterWeights(model, settings.half_weights)
        self._traffic: dict[str, list[float]] = {}

        entries = [entry for entry in held(model, optimizers).values() if entry[0].requires_grad]
        trained: list[Any] = [parameter for parameter, *_ in entries]
        self.elements = sum(p.numel() for p in trained)
        self._local_elements = sum(map(numel, trained))
        self._precise = sum(numel(p) * widened(p.dtype).itemsize for p in trained)
        self._share = self._largest_share(trained)
        self.precise_share = self._precise * self._share

        dtype_of = self._masters.dtype_of
        units = find_regions(model, settings.wrap, dtype_of)[1] if settings.stage == 3 else []
        sharded = {parameter for unit in units for parameter in unit}
        self._published = self._stored([p for p in trained if p not in sharded])
        self.weights = self._stored(list({*model.parameters(), *trained} - sharded))
        for kind in (list(sharded & set(trained)), list(sharded - set(trained))):
            self.weights += self._stored(kind) * self._largest_share(kind)
        self.weights += sum(buffer.nbytes for buffer in model.buffers())
        staying = {p for unit in units[: settings.units_kept(len(units))] for p in unit}
        self.weights += self._stored(list(staying))

        halved = set(settings.half_weights.parameters(model) if settings.half_weights else ())
        self.optimizer_state = self._share * (
            _state_bytes(entries, halved, numel) if probes else 2 * self._precise
        )
        self.state = self.optimizer_state
        if settings.half_weights is not None and settings.half_weights.masters:
            masters = [numel(p) * widened(p.dtype).itemsize for p in trained if p in halved]
            self.state += self._share * sum(masters)

        widths = {
            p: 2 if settings.reduce_dtype or p in halved else widened(p.dtype).itemsize
            for p in trained
        }
        sent = sum(numel(p) * width for p, width in widths.items())
        alone = len(data[0]) == 1
        self.gradients = self.precise_share if settings.stage > 1 else self._precise
        if settings.stage < 2 and micro_batches == 1 and sent < self._precise and not alone:
            self.gradients = sent + self.precise_share
        limit = int(settings.bucket_mb * 2**20)
        bucket = bucket_bytes_for(int(self._stored(trained)), limit, settings.stage)
        self.buffers = 0.0 if alone else 2.0 * min(bucket, self._precise)

        # Backward finds the last two units still there, and reads no embedding's values.
        layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
        read = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
        again = [unit for unit in units[:-2] if not read.isdisjoint(unit)]
        gathers = [p for unit in units + again * settings.reshard_after_forward for p in unit]
        # Under autocast, trained matrices travel in half precision, unless an embedding has them.
        tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        matrices = {p for p in trained if p.ndim > 1 and p.dtype is torch.float32}
        casts = matrices - {*tables, *local_sizes} if autocasts and not halved else set()
        for is_expert, axes, degree in (
            (False, DATA_AXES, settings.degree),
            (True, ("expert_data",), self._expert_degree),
        ):
            own = {p for p in (*trained, *gathers) if (p in experts) == is_expert}
            size = sum(numel(p) * width for p, width in widths.items() if p in own)
            sharers, copies = grid.subdivide(degree, axes)
            rounds = micro_batches * passes if settings.stage > 1 else 1
            if degree == 1:
                self._send("gradients", copies, 2 * rounds * size, ring=sent == self._precise)
                continue
            self._send("gradients", sharers, rounds * size)
            self._send("gradients", copies, 2 * size / degree, ring=True)
            self._send("weights", sharers, self._stored([*(own & {*trained}) - sharded]))
            sizes = [(p, self._stored([p]) / (1 + (p in casts))) for p in gathers if p in own]
            gathered = rounds * sum(size for p, size in sizes if p not in staying)
            once = staying.intersection(trained)
            gathered += sum(size for p, size in dict(sizes).items() if p in once)
            self._send("weights", sharers, gathered)

        largest = max((self._stored(unit) for unit in units), default=0)
        whole = [self._stored([p]) for p in trained if p not in sharded]
        self.in_passing = 4 * largest + max(whole, default=0) + self._stored([*casts - sharded]) / 2
        self.in_passing += (
            0 if settings.reshard_after_forward else self._stored([*sharded - staying])
        )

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
        self._send("gradients", self._data, 2 * summed * width, ring=True)
        self._send("gradients", self._data, gathered * width * len(self._data[0]))

    def add_block_steps(self, every: int, keeps_velocity: bool, in_half: bool) -> None:
        """Replicas meet at an anchor once in `every` updates."""
        size = self._grid.size(*DATA_AXES)
        self.state += (1 + keeps_velocity) * self._precise / self._grid.size("replica", *DATA_AXES)
        self.state += self._precise / size if in_half else 0
        piece = (2 * self._local_elements if in_half else self._precise) / size
        self._send("block steps", self._grid.partition("replica"), 2 * piece / every)
        self._spread_block_steps(every)

    def add_whole_block_steps(self, every: int, tensors: int, bits: float | None) -> None:
        """Each replica keeps so many tensors, and sends the others `bits` for each element."""
        size, replicas = self._grid.size(*DATA_AXES), self._grid.partition("replica")
        self.state += tensors * self._precise / size
        sent = len(replicas[0]) * self._local_elements * bits / 8 if bits else 2 * self._precise
        self._send("block steps", replicas, sent / size / every)
        self._spread_block_steps(every)

    def _spread_block_steps(self, every: int) -> None:
        self._send("block steps", self._copies, self._precise / self._settings.degree / every)
        self._send("block steps", self._sharers, self._published / every)

    def _numel(self, parameter: torch.Tensor) -> int:
        return self._local_sizes.get(parameter, parameter.numel())

    def _stored(self, parameters: Sequence[Any]) -> float:
        tensors = [t for p in parameters for t in inner_tensors(p).values() or [p]]
        return sum(self._numel(t) * self._masters.dtype_of(t).itemsize for t in tensors)

    def _share_of(self, parameter: torch.Tensor) -> float:
        """Stage 3 deals out whole rows, of which a tensor of experts has few."""
        degree, rows = self._settings.degree, max(parameter.shape[:1], default=1)
        if parameter in self._experts:
            degree, rows = self._expert_degree, rows // self._grid.size("expert")
        by_rows = self._settings.stage == 3 and not self._settings.keep_whole and rows
        return -(-rows // degree) / rows if by_rows else 1 / degree

    def _largest_share(self, parameters: Sequence[Any]) -> float:
        """The fraction of their elements that the rank with most has."""
        degree, sizes = self._settings.degree, [self._numel(p) for p in parameters]
        if not any(sizes):
            return 1 / degree
        if not self._settings.keep_whole or self._experts:
            shares = map(self._share_of, parameters)
            return sum(size * share for size, share in zip(sizes, shares, strict=True)) / sum(sizes)
        loads = [0] * degree
        for size, owner in zip(sizes, balance(sizes, degree), strict=True):
            loads[owner] += size
        return max(loads) / sum(sizes)

    def _send(self, kind: str, groups: Partition, size: float, ring: bool = False) -> None:
        """Each rank sends all but its own share of `size`: through relays, or on round a ring."""
        count, crossing = len(groups[0]), 0.0
        for group in groups if count > 1 else ():
            hosts = [self._hosts[rank] for rank in group]
            if ring or not self._on_cpu:
                crossing += sum(hosts[index - 1] != host for index, host in enumerate(hosts))
            else:
                crossing += (len(set(hosts)) - 1) * count / (count - 1)
        sent, between = size * (count - 1) / count, crossing / len(self._hosts)
        sizes = self._traffic.setdefault(kind, [0.0, 0.0])
        sizes[0] += sent * (1 - between)
        sizes[1] += sent * between


def _state_bytes(
    entries: Sequence[tuple[Any, Optimizer, int]], halved: set[Any], numel: Callable[[Any], int]
) -> float:
    widths: dict[tuple[Any, ...], float] = {}
    total = 0.0
    for parameter, optimizer, index in entries:
        dtype = widened(parameter.dtype) if parameter in halved else parameter.dtype
        if (key := (optimizer, index, dtype, min(parameter.ndim, 2))) not in widths:
            widths[key] = _state_width(*key)
        total += numel(parameter) * widths[key]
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
