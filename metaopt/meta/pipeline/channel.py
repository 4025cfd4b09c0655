"""Messages between neighbouring stages. Each says its own shapes, so batches may change freely."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from metaopt.meta.pipeline.packing import Form, pack, unpack
from metaopt.meta.pipeline.timetable import Exchange, Message
from metaopt.plugin import Group

_LENGTH = struct.Struct("q")
_FIRST_BYTES = 4096
"""Of a header. The rest of a longer one follows when the receiver knows its length."""

Tensors = Mapping[Message, Sequence[torch.Tensor]]


class Received(NamedTuple):
    value: Any
    leaves: list[torch.Tensor | None]
    """For each of its tensors that needs a gradient, the tensor in whose `.grad` that ends up."""


class Channel:
    """A stage `put`s a message, its rank and the next `exchange` it, and that stage `take`s it."""

    def __init__(self, group: Group) -> None:
        """Collective over the pipeline axis."""
        self._group = group
        self._outbox: dict[Message, tuple[torch.Tensor, list[torch.Tensor]]] = {}
        self._inbox: dict[Message, Received] = {}
        # On NCCL, all ranks of a group must take part in its first operation.
        group.all_reduce(torch.zeros(1, device=group.device))

    def put(self, message: Message, value: Any) -> list[torch.Tensor]:
        """Returns its tensors, in the order of the receiver's `leaves`."""
        data, tensors = pack(value)
        data = (_LENGTH.pack(len(data)) + data).ljust(_FIRST_BYTES)
        header = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        values = [bytes_of(t.detach().to(self._group.device).contiguous()) for t in tensors]
        self._outbox[message] = header, values
        return tensors

    def take(self, message: Message) -> Received | None:
        """In a rehearsal there is none."""
        return self._inbox.pop(message) if self._group.has_real_peers else None

    def exchange(self, exchange: Exchange) -> None:
        """The ranks at the other ends must call it too. Headers travel first, between the CPUs."""
        outgoing = {message: self._outbox.pop(message) for message in exchange.sends}
        receives = exchange.receives if self._group.has_real_peers else ()
        headers = self._swap_headers({m: header for m, (header, _) in outgoing.items()}, receives)
        incoming = {message: self._allocate(message, headers[message]) for message in receives}
        self._swap({message: values for message, (_, values) in outgoing.items()}, incoming)

    def _swap_headers(
        self, own: Mapping[Message, torch.Tensor], receives: Sequence[Message]
    ) -> dict[Message, bytes]:
        firsts = {message: [_host_bytes(_FIRST_BYTES)] for message in receives}
        self._swap({message: [header[:_FIRST_BYTES]] for message, header in own.items()}, firsts)
        rests = {}
        for message, (first,) in firsts.items():
            (length,) = _LENGTH.unpack_from(first.numpy().data)
            rests[message] = [_host_bytes(max(_LENGTH.size + length - _FIRST_BYTES, 0))]
        self._swap({message: [header[_FIRST_BYTES:]] for message, header in own.items()}, rests)
        return {m: torch.cat(firsts[m] + rests[m])[_LENGTH.size :].numpy().tobytes() for m in rests}

    def _allocate(self, message: Message, header: bytes) -> list[torch.Tensor]:
        """Put the message in the inbox, and return the memory that its tensors are to arrive in."""
        buffers, leaves = [], []

        def make(form: Form) -> torch.Tensor:
            # Through `.data`, so that autograd takes the arrival for no edit.
            buffers.append(bytes_of((tensor := form.empty(self._group.device)).data))
            tensor, leaf = with_leaf(tensor) if form.requires_grad else (tensor, None)
            leaves.append(leaf)
            return tensor

        self._inbox[message] = Received(unpack(header, make)[0], leaves)
        return buffers

    def _swap(self, outgoing: Tensors, incoming: Tensors) -> None:
        degree = self._group.size
        self._group.exchange(
            [(t, m.target % degree) for m, each in outgoing.items() for t in each if len(t)],
            [(t, m.source % degree) for m, each in incoming.items() for t in each if len(t)],
        )


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Backends don't take every dtype."""
    return tensor.view(-1).view(torch.uint8)


def with_leaf(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`values`, and a leaf that gets their gradient. As a leaf, they could not be edited."""
    leaf = values.new_zeros(()).expand(values.shape).requires_grad_()
    return _StandFor.apply([values], leaf), leaf  # type: ignore[no-untyped-call]


class _StandFor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[torch.Tensor], leaf: torch.Tensor) -> torch.Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, gradient


def _host_bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
