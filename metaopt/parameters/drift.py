"""Notices when ranks that should hold the same weights and rates don't.

Each rank adds up a signed checksum of every fact. Among the n ranks that should agree on one, the
first counts its checksum -(n - 1) times and the others count theirs once. So the sum over a
replica is 0 if all agree, and that one number can ride on an all-reduce that is made anyway.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.group import Group
from metaopt.comm.layout import is_dense
from metaopt.comm.readback import Readback
from metaopt.errors import ClusterError
from metaopt.parameters.placement import (
    Placement,
    is_remote,
    local_tensor,
    placement_of,
    stored_values,
)
from metaopt.parameters.table import ParameterTable
from metaopt.topology import AXES, STAGE_AXES, Topology

PERIOD = 99
"""Every weight is compared once in so many windows. On an accelerator, it takes one window more."""

_INTEGERS = {1: torch.int8, 2: torch.int16}

_SETTINGS = (
    "Step a scheduler such as ReduceLROnPlateau with one value on every rank, such as one from "
    "cluster.mean."
)
_WEIGHTS = (
    "Something changed it differently on them: an edit, a load, or a module that changes its "
    "weight from its input. Make the same change on every rank, or call optimizer.synchronize() "
    "to take the first rank's values."
)


class Fact(NamedTuple):
    """Something on which `copies` ranks should agree. This rank is number `copy` among them."""

    subject: str
    value: str
    copy: int
    copies: int
    remedy: str


def signed_sum(facts: Iterable[Fact]) -> float:
    """This rank's term of a sum that is 0 if all facts agree. It is exact in float64."""
    return sum(
        (1 if fact.copy else 1 - fact.copies) * (zlib.crc32(repr(fact[:2]).encode()) >> 8)
        for fact in facts
    )


def require_agreement(group: Group, facts: list[Fact]) -> None:
    """Collective. Raise on all ranks if they differ in one of `facts`."""
    own = torch.tensor([signed_sum(facts)], dtype=torch.float64, device="cpu")
    if not (group.all_reduce(own).item() and group.has_real_peers):
        return
    first: dict[str, tuple[int, str]] = {}
    for rank, theirs in zip(group.ranks, group.gather_objects(facts), strict=True):
        for subject, value, *_, remedy in theirs:
            other, expected = first.setdefault(subject, (rank, value))
            if value != expected:
                raise ClusterError(
                    f"The ranks differ in {subject}: rank {other} has {expected}, but rank {rank} "
                    f"has {value}. {remedy}"
                )
    raise ClusterError("The ranks differ in their parameters or groups. Change them on all alike.")


def checksum(tensor: torch.Tensor) -> int:
    """Of the bits, since a sum of floats depends on the number of threads. Their order counts."""
    return _start_checksum(tensor)()


def _start_checksum(tensor: torch.Tensor) -> Callable[[], int]:
    """Only the call that is returned waits for the device."""
    if not tensor.numel():
        return lambda: 0
    size = 2**24 if is_accelerator(tensor.device) else 2**18
    bits = tensor.detach().reshape(-1).contiguous()
    bits = bits.view(_INTEGERS.get(bits.itemsize, torch.int32))
    odd = torch.arange(1, 2 * min(len(bits), size), 2, dtype=torch.int32, device=bits.device)
    sums = torch.stack([(chunk * odd[: len(chunk)]).sum() for chunk in bits.split(size)])
    readback = Readback(sums)
    return lambda: zlib.crc32(readback.wait().numpy().data)


def weight_facts(tensors: Mapping[str, torch.Tensor], topology: Topology) -> list[Fact]:
    return [
        _weight_fact(name, tensor, placement_of(tensor), topology)()
        for name, tensor in tensors.items()
        if is_plain(tensor)
    ]


def stable_repr(value: Any) -> str:
    """Like `repr`, but with no address or device in it."""
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return repr(value.tolist())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(stable_repr, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(sorted(f'{k!r}: {stable_repr(v)}' for k, v in value.items()))}}}"
    return f"a {type(value).__name__}"


class DriftCheck:
    """The facts to compare as a window closes, over the ranks of the replica in `group`."""

    def __init__(self, table: ParameterTable, topology: Topology, group: Group) -> None:
        self._table, self._topology, self._group = table, topology, group
        self._watched: list[tuple[str, torch.Tensor, Placement]] = []
        self._versions: list[int] = []
        self._shares: list[list[tuple[int, float, float]]] = []
        self._started: list[Callable[[], Fact]] = []
        self._left_out: set[torch.Tensor] = set()

    def leave_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """Another composed optimizer updates these, and checks them."""
        self._left_out.update(tensors)
        self.extend()

    def watch(self) -> None:
        """Start afresh with the table's parameters, which are known to agree."""
        named = self._table.named_tensors() if self._group.size > 1 else {}
        named = {name: tensor for name, tensor in named.items() if tensor not in self._left_out}
        self._watched = [(name, t, placement_of(t)) for name, t in named.items() if is_plain(t)]
        self._shares, self._started = [[] for _ in range(PERIOD)], []
        # Whole sizes decide the shares, since ranks may store different amounts.
        sizes = [placement.shape.numel() for *_, placement in self._watched]
        share, start = -(-sum(sizes) // PERIOD), 0
        for index, size in enumerate(sizes):
            for turn in range(start // share, -(-(start + size) // share)) if size else ():
                first, last = max(turn * share - start, 0), min((turn + 1) * share - start, size)
                self._shares[turn].append((index, first / size, last / size))
            start += size
        self.note_versions()

    def extend(self) -> None:
        """Take in new parameters, and still know which of the others were edited."""
        edited = {self._watched[index][0] for index in self._edited()}
        self.watch()
        for index, (name, *_) in enumerate(self._watched):
            self._versions[index] -= name in edited

    def note_versions(self) -> None:
        """What has changed the weights so far has changed them alike on all ranks."""
        self._versions = self._current_versions()

    def facts_of_window(self, window: int) -> list[Fact]:
        """The settings, the weights that were edited, and this window's share of all weights."""
        if self._group.size == 1:
            return []
        facts = [self._fact("the settings", repr(self._settings()), _SETTINGS)]
        for index in self._edited():
            facts += self._facts_of(index, edited=True)
        share = [
            _weight_fact(*self._watched[index], self._topology, first, last)
            for index, first, last in self._shares[window % PERIOD]
        ]
        if is_accelerator(self._group.device):  # The last window's can be read with no wait.
            share, self._started = self._started, share
        return facts + [finish() for finish in share]

    def all_facts(self) -> list[Fact]:
        edited = set(self._edited())
        facts = [self._fact(*setting, _SETTINGS) for setting in self._settings().items()]
        return facts + [
            f for i in range(len(self._watched)) for f in self._facts_of(i, i in edited)
        ]

    def rates(self) -> list[Fact]:
        """To compare over all ranks, where replicas meet."""
        everyone = self._topology.collectives(*AXES)
        return [
            Fact(subject, value, everyone.rank, everyone.size, _SETTINGS)
            for subject, value in self._settings().items()
            if subject.endswith("['lr']")
        ]

    def _edited(self) -> list[int]:
        if (current := self._current_versions()) == self._versions:
            return []
        pairs = enumerate(zip(current, self._versions, strict=True))
        return [index for index, (now, seen) in pairs if now != seen]

    def _current_versions(self) -> list[int]:
        return torch_private.versions([tensor for _, tensor, _ in self._watched])

    def _facts_of(self, index: int, edited: bool) -> list[Fact]:
        name, tensor, placement = self._watched[index]
        facts = [_weight_fact(name, tensor, placement, self._topology)()]
        if placement.split or placement.shards > 1:  # Other ranks hold other elements of it.
            value = "new ones" if edited else "the old ones"
            group = self._topology.collectives(*STAGE_AXES) if placement.home else self._group
            facts.append(Fact(f"the values of {name}", value, group.rank, group.size, _WEIGHTS))
        return facts

    def _settings(self) -> dict[str, str]:
        """Keys that the optimizer did not declare may hold each rank's own bookkeeping."""
        pairs = [(each, group) for each in self._table.optimizers for group in each.param_groups]
        return {
            f"param_groups[{number}][{key!r}]": stable_repr(value)
            for number, (optimizer, group) in enumerate(pairs)
            for key, value in group.items()
            if key == "lr" or key in getattr(optimizer, "defaults", ())
        }

    def _fact(self, subject: str, value: str, remedy: str) -> Fact:
        return Fact(subject, value, self._group.rank, self._group.size, remedy)


def _weight_fact(
    name: str,
    tensor: torch.Tensor,
    placement: Placement,
    topology: Topology,
    first: float = 0.0,
    last: float = 1.0,
) -> Callable[[], Fact]:
    """Of the stored elements from the fraction `first` of them to the fraction `last`."""
    copy, copies = placement.copy_among(topology, placement.shards)
    values = stored_values(tensor)
    values = values[int(first * len(values)) : int(last * len(values))]
    subject = f"the values of {name}"
    if placement.split or placement.shards > 1:
        part = placement.split.part if placement.split else 0
        shard = topology.collectives(*placement.data_axes).rank % placement.shards
        subject += f" (part {part}, shard {shard})"
    finish = _start_checksum(values if copies > 1 else values[:0])
    return lambda: Fact(subject, f"checksum {finish()}", copy, copies, _WEIGHTS)


def is_plain(tensor: torch.Tensor) -> bool:
    """A frozen parameter may be anything, such as a quantised tensor with no memory of its own."""
    if is_remote(tensor):
        return False
    local = local_tensor(tensor)
    is_ordinary = type(local) in (torch.Tensor, torch.nn.Parameter) and not local.is_quantized
    return is_ordinary and local.layout is torch.strided and is_dense(local)
