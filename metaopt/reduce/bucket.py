"""The gradients of several parameters in one flat buffer, on their way to being reduced."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from metaopt import torch_private
from metaopt.comm.group import Group, Transfer
from metaopt.comm.layout import Layout
from metaopt.parameters.placement import stored_part
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Slot

_Pairs = list[tuple[torch.Tensor, torch.Tensor]]


class Bucket:
    """Gradients gather in `unsent`. Each `send` adds that, summed over ranks, to `total`.

    A bucket may be sent any number of times in a window. So a gradient that comes after the
    bucket has left needs no special care: it starts the next load.

    Args:
        stage: 0 leaves the whole total on every rank. 1 and 2 leave each rank its own chunk, and
            2 also holds a full-size buffer only while it is being filled or sent.
        dtype: Of the sums.
        wire: A half-precision dtype in which loads travel. They are divided by a *unit*, the
            weight that all ranks put into them, so that no weight can make them overflow.
    """

    def __init__(
        self,
        layout: Layout,
        slots: Sequence[Slot],
        group: Group,
        stage: int,
        dtype: torch.dtype,
        wire: torch.dtype | None,
    ) -> None:
        self.layout = layout
        self.slots = slots
        self.wire = wire
        self.unsent: torch.Tensor | None = None
        self.total: torch.Tensor | None = None
        """It exists once the bucket has been sent in this window."""
        self._group, self._stage, self._dtype = group, stage, dtype
        self._spans = dict(zip(slots, layout.spans, strict=True))
        self._written: set[Slot] = set()
        self._unit = 1.0

        own = slice(layout.bounds[group.rank], layout.bounds[group.rank + 1])
        self._scatters = stage > 0 or group.reduces_in_two_phases(wire or dtype)
        self._kept = own if stage else slice(0, layout.size)
        self._received = own if self._scatters else self._kept

        # Below stage 2, a window's first load lies in `_home`, and is reduced there if it can be.
        self._home: torch.Tensor | None = None
        self._home_total: torch.Tensor | None = None
        self._home_places: dict[Slot, torch.Tensor] = {}
        self._home_gradients: dict[Shard, torch.Tensor] = {}

        self.shards: dict[Shard, int] = {}
        """This rank's, each with the start of its gradient in `total`."""
        for position, slot in enumerate(slots):
            if (place := self._place(position, slot)) is not None:
                self.shards[Shard(slot, place[0])] = place[1]

    def _place(self, position: int, slot: Slot) -> tuple[range, int] | None:
        """This rank's part of a tensor, and where in `total` that starts."""
        span = self._spans[slot]
        part = self.layout.part(position, self._group.rank) if self._stage else range(len(span))
        return None if part is None else (part, max(span.start + part.start - self._kept.start, 0))

    def add(
        self, gradients: Mapping[Slot, torch.Tensor], weight: float, unit: float | None
    ) -> None:
        """With a `unit`, the load will leave in this micro-batch, so it can be half precision."""
        load = self._load(unit)
        weight /= self._unit
        fresh, further = self._pairs(load, gradients)
        self._written.update(gradients)
        if len(fresh) > 2 and load.dtype == self._dtype:
            targets, sources = zip(*fresh, strict=True)
            torch_private.copy_all(targets, sources)
            if weight != 1:
                torch_private.multiply_all(targets, [weight] * len(targets))
        else:
            for target, source in fresh:
                wide = source.to(torch.promote_types(source.dtype, target.dtype))
                torch.mul(wide, weight, out=target)
        if further:
            targets, sources = zip(*further, strict=True)
            torch_private.add_all(targets, sources, alpha=weight)

    def _pairs(
        self, load: torch.Tensor, gradients: Mapping[Slot, torch.Tensor]
    ) -> tuple[_Pairs, _Pairs]:
        """Places in `load` with what goes there: those that are empty, and the others."""
        fresh: _Pairs = []
        further: _Pairs = []
        places = self._places(load, gradients)
        for slot, gradient in gradients.items():
            (further if slot in self._written else fresh).append((places[slot], gradient))
        return fresh, further

    def _places(self, load: torch.Tensor, slots: Mapping[Slot, Any]) -> dict[Slot, torch.Tensor]:
        if load is self._home:
            return self._home_places
        return {slot: _view(load, self._spans[slot].start, slot.parameter) for slot in slots}

    def _gaps(self, load: torch.Tensor) -> Iterator[torch.Tensor]:
        """The parts of `load` to which nothing was written."""
        if len(self._written) < len(self.slots):
            for slot, span in self._spans.items():
                if slot not in self._written:
                    yield load[span.start : span.stop]
        yield load[self.layout.spans[-1].stop :]

    def send(self, unit: float) -> Transfer:
        """Collective. Wait for a bucket's transfers in the order in which they began."""
        scratch, is_first = self._group.scratch, self.total is None
        message = load = self._depart(unit)
        if self.wire is None:
            unit = 1.0
        elif load.dtype != self.wire:
            message = torch.div(load, unit, out=scratch.take(len(load), self.wire, load.device))
        target, received = self._received_total(), message[self._received]

        lands = is_first and self.wire is None
        if self._scatters:
            out = target if lands else None
            transfer = self._group.start_reduce_scatter(message, self.layout.bounds, out)
        else:
            transfer = self._group.start_all_reduce(message)
        if not is_first:
            transfer.then(lambda: target.add_(received, alpha=unit))
        elif not lands:
            transfer.then(lambda: target.copy_(received).mul_(unit))
        for buffer in {load, message} - {self._home}:
            transfer.then(lambda buffer=buffer: scratch.give_back(buffer))  # type: ignore[misc]
        return transfer

    def hold_back(self) -> dict[Slot, torch.Tensor]:
        """In place of `send`: this rank's sums. What the caller leaves in them is the total."""
        return self._places(self._depart(None), self._spans)

    def complete(self, copies: Group, unit: float) -> Transfer:
        """Collective. Make `total` the replica's, where `copies` hold other parts of its sum."""
        gathers, total = self._scatters and not self._stage, self.total
        assert total is not None
        if not (gathers or copies.size > 1):
            return Transfer()
        message = total
        if self.wire is not None:
            message = torch.div(total, unit, out=torch.empty_like(total, dtype=self.wire))
        if gathers:
            transfer = self._group.start_gather_rows(message.view(self._group.size, -1))
        else:
            transfer = copies.start_all_reduce(message)
        return (
            transfer
            if self.wire is None
            else transfer.then(lambda: total.copy_(message).mul_(unit))
        )

    def gradients(self) -> dict[Shard, torch.Tensor]:
        """This rank's shards, each with its view of `total`."""
        total, at_home = self.total, self.total is self._home_total
        assert total is not None
        if at_home and self._home_gradients:
            return self._home_gradients
        views = {shard: _view(total, start, shard.stored) for shard, start in self.shards.items()}
        if at_home:
            self._home_gradients = views
        return views

    def clear(self) -> None:
        self.unsent, self._written, self.total = None, set(), None

    def state_dict(self) -> dict[str, torch.Tensor | None]:
        return {
            "unsent": None if self.unsent is None else self._completed_load(None).clone(),
            "total": None if self.total is None else self.total.clone(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["total"] is not None:
            self.total = state["total"].to(self._group.device, self._dtype, copy=True)
        if state["unsent"] is not None:
            self._load(None).copy_(state["unsent"])
            self._written = set(self.slots)

    def _load(self, unit: float | None) -> torch.Tensor:
        if self.unsent is None:
            dtype, self._unit = (self.wire, unit) if self.wire and unit else (self._dtype, 1.0)
            if self._stage < 2 and self.total is None:
                self.unsent = self._home_in(dtype)
            else:
                self.unsent = self._group.scratch.take(self.layout.size, dtype, self._group.device)
        return self.unsent

    def _home_in(self, dtype: torch.dtype) -> torch.Tensor:
        if self._home is None or self._home.dtype != dtype:
            home = self._group.scratch.keep(self.layout.size, dtype, self._group.device)
            self._home_places, self._home_gradients = self._places(home, self._spans), {}
            self._home, self._home_total = home, home[self._kept] if dtype == self._dtype else None
        return self._home

    def _completed_load(self, unit: float | None) -> torch.Tensor:
        """The load, with zeros wherever nothing was written."""
        load = self._load(unit)
        if not self._written:
            return load.zero_()
        for gap in self._gaps(load):
            gap.zero_()
        return load

    def _depart(self, unit: float | None) -> torch.Tensor:
        """Give up the load, and make sure that there is a `total`."""
        load = self._completed_load(unit)
        self.unsent, self._written = None, set()
        if self.total is None:
            self.total = self._home_total if load is self._home else None
        if self.total is None:
            self.total = load.new_empty(self._kept.stop - self._kept.start, dtype=self._dtype)
        return load

    def _received_total(self) -> torch.Tensor:
        assert self.total is not None
        return self.total if self._stage else self.total[self._received]


class RowBucket(Bucket):
    """For scattered parameters. Its layout comes from `lay_out_rows`."""

    def _place(self, position: int, slot: Slot) -> tuple[range, int] | None:
        part = stored_part(slot.parameter)
        return (part, self._spans[slot].start) if part else None

    def _pairs(
        self, load: torch.Tensor, gradients: Mapping[Slot, torch.Tensor]
    ) -> tuple[_Pairs, _Pairs]:
        fresh: _Pairs = []
        further: _Pairs = []
        for slot, gradient in gradients.items():
            grid, flat = self._grid(load, slot), gradient.reshape(-1)
            full, rest = divmod(len(flat), grid.shape[1])
            pairs = further if slot in self._written else fresh
            pairs.append((grid[:full], flat[: len(flat) - rest].view(full, -1)))
            if rest:
                pairs.append((grid[full, :rest], flat[-rest:]))
        return fresh, further

    def _gaps(self, load: torch.Tensor) -> Iterator[torch.Tensor]:
        for slot, span in self._spans.items():
            full, rest = divmod(slot.size if slot in self._written else 0, len(span))
            if full < self._group.size:
                grid = self._grid(load, slot)
                yield from (grid[full, rest:], grid[full + 1 :])

    def _grid(self, load: torch.Tensor, slot: Slot) -> torch.Tensor:
        """A tensor's place in the chunk of each rank."""
        span = self._spans[slot]
        return load.view(self._group.size, -1)[:, span.start : span.stop]


def own_sums(
    state: Mapping[str, Any], slots: Sequence[Slot], group: Group
) -> dict[Slot, torch.Tensor]:
    """From the `state_dict` of a bucket at stage 0: this rank's term of each slot's sum."""
    unsent, total = state["unsent"], state["total"]
    if total is not None:  # It is reduced already, so each rank answers for one chunk.
        unsent = torch.zeros_like(total) if unsent is None else unsent.clone()
        unsent.view(group.size, -1)[group.rank] += total.view(group.size, -1)[group.rank]
    if unsent is None:
        return {}
    flat, starts = unsent.to(group.device), itertools.accumulate((s.size for s in slots), initial=0)
    return {s: _view(flat, start, s.parameter) for s, start in zip(slots, starts, strict=False)}


def _view(flat: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """With the strides of `like`, so that equal flat indices mean the same element in both."""
    return flat.as_strided(like.shape, like.stride(), flat.storage_offset() + start)
