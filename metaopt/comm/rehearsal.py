"""One process in the place of one rank of a job of any size, on torch's "fake" process group.

That group sends nothing. A reduction leaves this rank's term, and a gather repeats this rank's
part. So the ranks seem to agree on everything, and tensors that travel become meaningless.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from metaopt import compat
from metaopt.comm.group import Addressed, Group, Transfer

_FEW = 8
"""A sum of at most so many numbers, such as a squared norm, may decide what the step does next."""

Kind = Literal[
    "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "reduce", "send"
]

_KINDS: dict[Any, Kind] = {
    dist.all_reduce: "all_reduce",
    compat.reduce_scatter_single: "reduce_scatter",
    compat.all_gather_single: "all_gather",
    dist.all_to_all_single: "all_to_all",
    dist.broadcast: "broadcast",
    dist.reduce: "reduce",
}


@dataclass(frozen=True, eq=False)
class Collective:
    """One that the rehearsed rank has started."""

    kind: Kind
    bytes: float
    """Of the whole tensor: the output of an all-gather, and the input of any other."""
    ranks: tuple[int, ...]
    """The job's numbers for those that take part. For a send, the sender and the receiver."""
    bulky: bool = False
    """Whether its group was made for large messages. Among CPUs, those take a faster way."""

    @property
    def sent(self) -> float:
        """Bytes that a rank sends, by the textbook."""
        others = 1.0 if self.kind == "send" else 1 - 1 / len(self.ranks)
        return self.bytes * others * (2 if self.kind == "all_reduce" else 1)


class Wait(NamedTuple):
    """What the rank does next needs the result of this collective."""

    collective: Collective


Listener = Callable[[Collective | Wait], None]

_listeners: list[Listener] = []


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` of each collective that a rehearsal starts or waits for."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


_thread = threading.local()


@contextlib.contextmanager
def alone(on_accelerator: bool) -> Iterator[None]:
    """This thread rehearses with `LoneGroup`s, whatever job the process has joined."""
    _thread.on_accelerator = on_accelerator
    try:
        yield
    finally:
        del _thread.on_accelerator


def is_rehearsal() -> bool:
    """Whether the stack runs only to be measured, on tensors whose values mean nothing."""
    return hasattr(_thread, "on_accelerator") or _has_fake_backend()


def rehearses_accelerator() -> bool:
    return getattr(_thread, "on_accelerator", _has_fake_backend())


def _has_fake_backend() -> bool:
    return dist.is_initialized() and dist.Backend.FAKE in dist.get_backend_config()


class RehearsalGroup(Group):
    """Calls the collectives that an accelerator would, among ranks that don't exist."""

    has_real_peers = False
    bulky = False

    def start_all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Transfer:
        # Meaningless weights can overflow, and an update that is skipped can't be measured.
        if tensor.is_floating_point() and tensor.numel() <= _FEW:
            tensor.nan_to_num_(1.0, 1.0, -1.0)
        return super().start_all_reduce(tensor, op)

    def _start(self, collective: Callable[..., Any], *args: Any) -> Any:
        size = max(each.nbytes for each in args if isinstance(each, torch.Tensor))
        announced = Collective(_KINDS[collective], size, self.ranks, self.bulky)
        return _announce(announced, super()._start(collective, *args))

    def _isend(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Any:
        return _announce(self._send(tensor, peer), super()._isend(tensor, peer, tag))

    def _start_exchange(
        self, sends: Sequence[Addressed], receives: Sequence[Addressed]
    ) -> list[Any]:
        works = super()._start_exchange(sends, receives)
        return works + [_announce(self._send(*send), None) for send in sends]

    def _send(self, tensor: torch.Tensor, peer: int) -> Collective:
        return Collective("send", tensor.nbytes, (self.ranks[self.rank], self.ranks[peer]))


class _Unconnected(Group):
    """Does what the fake process group does for a first rank, without torch knowing of it."""

    def gather_objects(self, value: Any) -> list[Any]:
        return [value] * self.size

    def gather_objects_on_first(self, value: Any) -> list[Any]:
        return self.gather_objects(value)

    def _start(self, collective: Callable[..., Any], *args: Any) -> None:
        kind, out = _KINDS[collective], args[0]
        if kind == "all_gather":
            rows = out.view(self.size, -1)
            rows[0].copy_(args[1].view(-1))
            rows[1:].copy_(rows[0])
        elif kind == "reduce_scatter":
            out.copy_(args[1].view(self.size, -1)[0].view_as(out))
        elif kind == "all_to_all":
            out.zero_()

    def _isend(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> None:
        pass

    def _irecv(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> Any:
        tensor.zero_()
        return SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

    def _start_exchange(
        self, sends: Sequence[Addressed], receives: Sequence[Addressed]
    ) -> list[Any]:
        return [self._irecv(*receive) for receive in receives]


class LoneGroup(RehearsalGroup, _Unconnected):
    """One that needs no process group, so a rank of a real job can rehearse with it."""

    def __init__(self, ranks: Sequence[int], device: torch.device) -> None:
        handle: Any = SimpleNamespace(group_name=f"rehearsal {id(self)}")
        super().__init__(ranks, 0, device, handle)


class _Announced(NamedTuple):
    """Answers as torch's `Work` does."""

    collective: Collective
    work: Any

    def is_completed(self) -> bool:
        return self.work is None or bool(self.work.is_completed())

    def wait(self) -> None:
        for listener in _listeners:
            listener(Wait(self.collective))
        if self.work is not None:
            self.work.wait()


def _announce(collective: Collective, work: Any) -> _Announced:
    for listener in _listeners:
        listener(collective)
    return _Announced(collective, work)
