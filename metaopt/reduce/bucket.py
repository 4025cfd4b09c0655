"""The gradients of several parameters in one flat buffer, on their way to being reduced."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from metaopt import torch_private
from metaopt.comm.group import Group, Transfer
from metaopt.comm.layout import Layout
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param
from metaopt.reduce.micro_batch import Codec
from metaopt.reduce.widening import Widening

Pairs = list[tuple[torch.Tensor, torch.Tensor]]


class Bucket:
    """Gradients add up in `pending`. Each `send` adds that, summed over ranks, to `total`.

    A bucket may be sent any number of times in a window. So a gradient that comes after the
    bucket has left needs no special care: it is pending for the next time.

    Args:
        stage: 0 leaves the whole total on every rank. 1 and 2 leave each rank its own chunk, and
            2 also holds a full-size buffer only while it is being filled or sent.
        dtype: Of the sums.
        reduce_dtype: A half-precision dtype in which gradients are sent. They are first divided by
            a *divisor*, the weight that all ranks have put in, so no weight can make them overflow.
    """

    def __init__(
        self,
        layout: Layout,
        params: Sequence[Param],
        group: Group,
        stage: int,
        dtype: torch.dtype,
        reduce_dtype: torch.dtype | None,
    ) -> None:
        self.layout = layout
        self.params = params
        self.reduce_dtype = reduce_dtype
        self.nbytes = layout.size * dtype.itemsize
        self.widening = Widening()
        """If it is one that waits, `total` is complete only after its `finish`."""
        self.pending: torch.Tensor | None = None
        self.total: torch.Tensor | None = None
        """It exists once the bucket has been sent in this window."""
        self._group, self._stage, self._dtype = group, stage, dtype
        self._spans = dict(zip(params, layout.spans, strict=True))
        self._written: set[Param] = set()
        self._divisor = 1.0

        own = slice(layout.bounds[group.rank], layout.bounds[group.rank + 1])
        self._scatters = stage > 0 or group.reduces_in_two_phases(reduce_dtype or dtype)
        self._kept = own if stage else slice(0, layout.size)
        self._received = own if self._scatters else self._kept

        # Below stage 2, a window's first gradients go to `_buffer`, and are reduced in place.
        self._buffer: torch.Tensor | None = None
        self._buffer_total: torch.Tensor | None = None
        self._buffer_places: dict[Param, torch.Tensor] = {}
        self._buffer_gradients: dict[Shard, torch.Tensor] = {}

        self.shards: dict[Shard, int] = {}
        """This rank's, each with the start of its gradient in `total`."""
        for position, param in enumerate(params):
            if (place := self._place(position, param)) is not None:
                self.shards[Shard(param, place[0])] = place[1]

    def _place(self, position: int, param: Param) -> tuple[range, int] | None:
        """This rank's part of a tensor, and where in `total` that starts."""
        span = self._spans[param]
        part = self.layout.part(position, self._group.rank) if self._stage else range(len(span))
        return None if part is None else (part, max(span.start + part.start - self._kept.start, 0))

    def add(
        self, gradients: Mapping[Param, torch.Tensor], factor: float, divisor: float | None
    ) -> None:
        """With a `divisor`, they leave in this micro-batch, so they can be in half precision."""
        pending = self._open(divisor)
        factor /= self._divisor
        fresh, further = self._pairs(pending, gradients)
        self._written.update(gradients)
        if len(fresh) > 2 and pending.dtype == self._dtype:
            targets, sources = zip(*fresh, strict=True)
            torch_private.copy_all(targets, sources)
            if factor != 1:
                torch_private.multiply_all(targets, [factor] * len(targets))
        else:
            for target, source in fresh:
                wide = source.to(torch.promote_types(source.dtype, target.dtype))
                torch.mul(wide, factor, out=target)
        if further:
            targets, sources = zip(*further, strict=True)
            torch_private.add_all(targets, sources, alpha=factor)

    def _pairs(
        self, pending: torch.Tensor, gradients: Mapping[Param, torch.Tensor]
    ) -> tuple[Pairs, Pairs]:
        """Places in `pending` with what goes there: those that are empty, and the others."""
        fresh: Pairs = []
        further: Pairs = []
        places = self._places(pending, gradients)
        for param, gradient in gradients.items():
            (further if param in self._written else fresh).append((places[param], gradient))
        return fresh, further

    def _places(
        self, pending: torch.Tensor, params: Mapping[Param, Any]
    ) -> dict[Param, torch.Tensor]:
        if pending is self._buffer:
            return self._buffer_places
        return {param: _view(pending, self._spans[param].start, param.local) for param in params}

    def _gaps(self, pending: torch.Tensor) -> Iterator[torch.Tensor]:
        """The parts of `pending` to which nothing was written."""
        if len(self._written) < len(self.params):
            for param, span in self._spans.items():
                if param not in self._written:
                    yield pending[span.start : span.stop]
        yield pending[self.layout.spans[-1].stop :]

    def move_to_host(self) -> None:
        """Keep what is pending in host memory until it is next needed."""
        if self.pending is not None and self.pending is not self._buffer:
            self.pending = self.pending.cpu()

    def send(self, divisor: float) -> Transfer:
        """Collective. Wait for a bucket's transfers in the order in which they began."""
        scratch, is_first = self._group.scratch, self.total is None
        message = pending = self._take_pending(divisor)
        if self.reduce_dtype is None:
            divisor = 1.0
        elif pending.dtype != self.reduce_dtype:
            message = torch.div(
                pending, divisor, out=scratch.take(len(pending), self.reduce_dtype, pending.device)
            )
        target, received = self._received_total(), message[self._received]

        is_in_place = is_first and self.reduce_dtype is None
        if self._scatters:
            out = target if is_in_place else None
            if self.widening.budget and not is_in_place and message is not self._buffer:
                out = received = torch.empty_like(received)  # It outlives the message.
            transfer = self._group.start_reduce_scatter(message, self.layout.bounds, out)
        else:
            transfer = self._group.start_all_reduce(message)
        if not is_first:
            transfer.then(self.widening.finish).then(lambda: target.add_(received, alpha=divisor))
        elif not is_in_place:
            held = 0 if message is self._buffer else received.nbytes
            transfer.then(lambda: self.widening.add(target, received, divisor, held))
        for buffer in {pending, message} - {self._buffer}:
            transfer.then(lambda buffer=buffer: scratch.give_back(buffer))  # type: ignore[misc]
        return transfer

    def send_encoded(self, codec: Codec, divisor: float) -> Transfer:
        """Collective. Like `send`. Each chunk goes to its owner encoded, and is added up there."""
        group, is_first = self._group, self.total is None
        pending, bounds = self._take_pending(None), self.layout.bounds
        messages = [codec.encode(pending[a:b] / divisor) for a, b in itertools.pairwise(bounds)]
        assert self.total is not None
        start, stop = bounds[group.rank], bounds[group.rank + 1]
        target, own = self.total if self._stage else self.total[start:stop], messages[group.rank]
        inbox, transfer = group.start_all_to_all(
            torch.cat([message.reshape(-1).view(torch.uint8) for message in messages]),
            [message.nbytes for message in messages],
            [own.nbytes] * group.size,
        )

        def add() -> None:
            if is_first:
                target.zero_()
            for message in (
                inbox.view(own.dtype).view(group.size, *own.shape) if len(target) else ()
            ):
                target.add_(codec.decode(message, len(target)), alpha=divisor)

        if pending is not self._buffer:
            group.scratch.give_back(pending)
        return transfer.then(add)

    def hold_back(self) -> dict[Param, torch.Tensor]:
        """In place of `send`: this rank's sums. What the caller leaves in them is the total."""
        return self._places(self._take_pending(None), self._spans)

    def complete(self, copies: Group, divisor: float, was_encoded: bool) -> Transfer:
        """Collective. Make `total` the replica's, where `copies` hold other parts of its sum."""
        gathers, total = (self._scatters or was_encoded) and not self._stage, self.total
        assert total is not None
        if not (gathers or copies.size > 1):
            return Transfer()
        message = total
        if self.reduce_dtype is not None:
            message = torch.div(
                total, divisor, out=torch.empty_like(total, dtype=self.reduce_dtype)
            )
        if gathers:
            transfer = self._group.start_gather_rows(message.view(self._group.size, -1))
        else:
            transfer = copies.start_all_reduce(message)
        return (
            transfer
            if self.reduce_dtype is None
            else transfer.then(lambda: total.copy_(message).mul_(divisor))
        )

    def gradients(self) -> dict[Shard, torch.Tensor]:
        """This rank's shards, each with its view of `total`."""
        total, at_buffer = self.total, self.total is self._buffer_total
        assert total is not None
        if at_buffer and self._buffer_gradients:
            return self._buffer_gradients
        views = {shard: _view(total, start, shard.stored) for shard, start in self.shards.items()}
        if at_buffer:
            self._buffer_gradients = views
        return views

    def clear(self) -> None:
        self.pending, self._written, self.total = None, set(), None

    def state_dict(self) -> dict[str, torch.Tensor | None]:
        return {
            "unsent": None if self.pending is None else self._padded(None).clone(),
            "total": None if self.total is None else self.total.clone(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["total"] is not None:
            self.total = state["total"].to(self._group.device, self._dtype, copy=True)
        if state["unsent"] is not None:
            self._open(None).copy_(state["unsent"])
            self._written = set(self.params)

    def _open(self, divisor: float | None) -> torch.Tensor:
        if self.pending is None:
            dtype, self._divisor = (
                (self.reduce_dtype, divisor)
                if self.reduce_dtype and divisor
                else (self._dtype, 1.0)
            )
            if self._stage < 2 and self.total is None:
                self.pending = self._buffer_in(dtype)
            else:
                self.pending = self._group.scratch.take(self.layout.size, dtype, self._group.device)
        elif self.pending.is_cpu:
            self.pending = self.pending.to(self._group.device)
        return self.pending

    def _buffer_in(self, dtype: torch.dtype) -> torch.Tensor:
        if self._buffer is None or self._buffer.dtype != dtype:
            buffer = self._group.scratch.keep(self.layout.size, dtype, self._group.device)
            self._buffer_places, self._buffer_gradients = self._places(buffer, self._spans), {}
            self._buffer, self._buffer_total = (
                buffer,
                buffer[self._kept] if dtype == self._dtype else None,
            )
        return self._buffer

    def _padded(self, divisor: float | None) -> torch.Tensor:
        """What is pending, with zeros wherever nothing was written."""
        pending = self._open(divisor)
        if not self._written:
            return pending.zero_()
        for gap in self._gaps(pending):
            if gap.numel():
                gap.zero_()
        return pending

    def _take_pending(self, divisor: float | None) -> torch.Tensor:
        """Hand over what is pending, and make sure that there is a `total`."""
        pending = self._padded(divisor)
        self.pending, self._written = None, set()
        if self.total is None:
            self.total = self._buffer_total if pending is self._buffer else None
        if self.total is None:
            self.total = pending.new_empty(self._kept.stop - self._kept.start, dtype=self._dtype)
        return pending

    def _received_total(self) -> torch.Tensor:
        assert self.total is not None
        return self.total if self._stage else self.total[self._received]


def own_sums(
    state: Mapping[str, Any], params: Sequence[Param], group: Group
) -> dict[Param, torch.Tensor]:
    """From the `state_dict` of a bucket at stage 0: this rank's term of each param's sum."""
    pending, total = state["unsent"], state["total"]
    if total is not None:  # It is reduced already, so each rank takes one chunk.
        pending = torch.zeros_like(total) if pending is None else pending.clone()
        pending.view(group.size, -1)[group.rank] += total.view(group.size, -1)[group.rank]
    if pending is None:
        return {}
    flat, starts = (
        pending.to(group.device),
        itertools.accumulate((s.numel for s in params), initial=0),
    )
    return {s: _view(flat, start, s.local) for s, start in zip(params, starts, strict=False)}


def _view(flat: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """With the strides of `like`, so that equal flat indices mean the same element in both."""
    return flat.as_strided(like.shape, like.stride(), flat.storage_offset() + start)
