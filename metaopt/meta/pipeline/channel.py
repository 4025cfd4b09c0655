"""Messages between neighbouring stages. Each says its own shapes, so batches may change freely."""

from __future__ import annotations

import collections
import struct
from typing import Any, NamedTuple

import torch

from metaopt.meta.pipeline.packing import Form, pack, unpack
from metaopt.plugin import Group, Topology, Transfer

FORWARD, BACKWARD = 1, -1

_PREFIX = struct.Struct("qq")
"""A header's length, and how many messages its sender has had from its receiver."""
_FIRST_BYTES = 4096
"""A longer header takes a second message."""


class Received(NamedTuple):
    value: Any
    leaves: list[torch.Tensor | None]
    """For each of its tensors that needs a gradient, the tensor in whose `.grad` that ends up."""


class Channel:
    """Sends never block. What was sent is freed once a message from the receiver says it came."""

    def __init__(self, topology: Topology, is_ring: bool) -> None:
        """Collective. NCCL queues a pair's messages in one line, so each way has its own group."""
        self._axis = axis = topology.collectives("pipeline")
        self._groups = {
            (step, wraps): topology.new_collectives("pipeline")
            for step in (FORWARD, BACKWARD)
            for wraps in (False, True)[: 1 + is_ring]
        }
        self._unconfirmed = {
            step: collections.deque[tuple[int, list[Transfer], Any]]()
            for step in (FORWARD, BACKWARD)
        }
        self._sent, self._received = collections.Counter[int](), collections.Counter[int]()
        if axis.device.type == "cuda":
            self._connect()

    def send(self, step: int, value: Any) -> list[torch.Tensor]:
        """Returns its tensors, in the order of the receiver's `leaves`."""
        group, peer = self._route(step, self._axis.rank), self._neighbour(step)
        data, tensors = pack(value)
        data = _PREFIX.pack(len(data), self._received[-step]) + data
        header = torch.frombuffer(bytearray(data.ljust(_FIRST_BYTES)), dtype=torch.uint8)
        values = [bytes_of(t.detach().to(group.device).contiguous()) for t in tensors]
        messages = [m for m in (header[:_FIRST_BYTES], header[_FIRST_BYTES:], *values) if len(m)]
        self._sent[step] += 1
        transfers = [group.start_send(message, peer) for message in messages]
        self._unconfirmed[step].append((self._sent[step], transfers, messages))
        return tensors

    def receive(self, step: int) -> Received | None:
        """The next message that goes this way. In a rehearsal there is none."""
        peer = self._neighbour(-step)
        if not (group := self._route(step, peer)).has_real_peers:
            self.flush()
            return None
        data = _read(group, peer, _FIRST_BYTES)
        length, confirmed = _PREFIX.unpack_from(data)
        if (rest := _PREFIX.size + length - _FIRST_BYTES) > 0:
            data += _read(group, peer, rest)
        self._received[step] += 1
        self._free(-step, confirmed)

        leaves: list[torch.Tensor | None] = []

        def receive_tensor(form: Form) -> torch.Tensor:
            if (tensor := form.empty(group.device)).numel():
                group.start_receive(bytes_of(tensor), peer).wait()
            tensor, leaf = with_leaf(tensor) if form.requires_grad else (tensor, None)
            leaves.append(leaf)
            return tensor

        return Received(unpack(data[_PREFIX.size :], receive_tensor)[0], leaves)

    def flush(self) -> None:
        """Wait until all that was sent has been received."""
        for step, count in self._sent.items():
            self._free(step, count)

    def _free(self, step: int, count: int) -> None:
        unconfirmed = self._unconfirmed[step]
        while unconfirmed and unconfirmed[0][0] <= count:
            for transfer in unconfirmed[0][1]:
                transfer.wait()
            unconfirmed.popleft()

    def _neighbour(self, step: int) -> int:
        return (self._axis.rank + step) % self._axis.size

    def _route(self, step: int, sender: int) -> Group:
        return self._groups[step, not 0 <= sender + step < self._axis.size]

    def _connect(self) -> None:
        """A pair's first message makes the host wait for the peer, so all go in one order now."""
        axis, message = self._axis, torch.zeros(1, device=self._axis.device)
        for (step, wraps), group in self._groups.items():
            for sender in range(axis.size):
                if wraps == (0 <= sender + step < axis.size):
                    continue
                if sender == axis.rank:
                    group.start_send(message, self._neighbour(step)).wait()
                elif sender == self._neighbour(-step):
                    group.start_receive(message, sender).wait()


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


def _read(group: Group, peer: int, size: int) -> bytes:
    message = torch.empty(size, dtype=torch.uint8, device="cpu")
    group.start_receive(message, peer).wait()
    return message.numpy().tobytes()
