"""The gradients of several parameters in one flat buffer, on their way to being reduced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from metaopt.comm.group import Group, Transfer
from metaopt.comm.layout import Layout
from metaopt.engines.parameters import Slot
from metaopt.engines.scattered import stored_part
from metaopt.engines.shard import Shard
from metaopt.optim.norms import widened

_Pairs = list[tuple[torch.Tensor, torch.Tensor]]


class Bucket:
    """Gradients gather in `unsent`. Each `send` adds that, summed over ranks, to `total`.

    A bucket may be sent any number of times in a window. So a gradient that comes after the
    bucket has left needs no special care: it starts the next load.

    Args:
        stage: 0 leaves the whole total on every rank. 1 and 2 leave each rank its own chunk, and
            2 also holds a full-size buffer only while it is being filled or sent.
    """

    def __init__(self, layout: Layout, slots: Sequence[Slot], group: Group, stage: int) -> None:
        self.layout = layout
        self.slots = [slots[index] for index in layout.members]
        self.unsent: torch.Tensor | None = None
        self.was_sent = False
        """Whether `total` belongs to this window."""
        self._group = group
        self._spans = dict(zip(self.slots, layout.spans, strict=True))
        self._written: set[Slot] = set()

        own = slice(layout.bounds[group.rank], layout.bounds[group.rank + 1])
        self._scatters = stage > 0
        self._kept = own if self._scatters else slice(0, layout.size)
        like = self.slots[0].parameter
        size = layout.size if stage < 2 else own.stop - own.start
        memory = torch.zeros(size, dtype=widened(like.dtype), device=like.device)
        # Below stage 2, a window's first load is reduced where it lies.
        self._home = memory if stage < 2 else None
        self.total = memory[self._kept] if stage < 2 else memory
        self.share = self.total if self._scatters else self.total[own]
        """The part of `total` that no other rank answers for."""

        self.gradients: dict[Shard, torch.Tensor] = {}
        """This rank's shards, each with its view of `total`."""
        for position, slot in enumerate(self.slots):
            if (place := self._place(position, slot)) is not None:
                shard = Shard(slot, place[0])
                self.gradients[shard] = _view(self.total, place[1], like=shard.weight)

    def _place(self, position: int, slot: Slot) -> tuple[range, int] | None:
        """This rank's part of a tensor, and where in `total` that starts."""
        span = self._spans[slot]
        part = self.layout.part(position, self._group.rank) if self._scatters else range(len(span))
        return None if part is None else (part, max(span.start + part.start - self._kept.start, 0))

    def add(self, slot: Slot, gradient: torch.Tensor, weight: float) -> None:
        for target, source in self._pair(self._load(), slot, gradient):
            if slot in self._written:
                target.add_(source, alpha=weight)
            else:
                torch.mul(source.to(target.dtype), weight, out=target)
        self._written.add(slot)

    def _pair(self, load: torch.Tensor, slot: Slot, gradient: torch.Tensor) -> _Pairs:
        """The gradient in pieces, each with its place in `load`."""
        return [(_view(load, self._spans[slot].start, like=slot.parameter), gradient)]

    def _gaps(self, load: torch.Tensor) -> Iterator[torch.Tensor]:
        """The parts of `load` to which nothing was written."""
        for slot, span in self._spans.items():
            if slot not in self._written:
                yield load[span.start : span.stop]
        yield load[self.layout.spans[-1].stop :]

    def send(self) -> Transfer:
        """Collective. Wait for a bucket's transfers in the order in which they began."""
        load, is_first = self._completed_load(), not self.was_sent
        self.unsent, self._written, self.was_sent = None, set(), True
        if self._scatters:
            out = self.total if is_first else None
            transfer = self._group.start_reduce_scatter(load, self.layout.bounds, out)
        else:
            transfer = self._group.start_all_reduce(load)
        if not is_first:
            transfer.then(lambda: self.total.add_(load[self._kept]))
        if load is not self._home:
            transfer.then(lambda: self._group.scratch.give_back(load))
        return transfer

    def clear(self) -> None:
        self.unsent, self._written, self.was_sent = None, set(), False

    def state_dict(self) -> dict[str, torch.Tensor | None]:
        return {
            "unsent": None if self.unsent is None else self._completed_load().clone(),
            "total": self.total.clone() if self.was_sent else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["total"] is not None:
            self.total.copy_(state["total"])
            self.was_sent = True
        if state["unsent"] is not None:
            self._load().copy_(state["unsent"])
            self._written = set(self.slots)

    def _load(self) -> torch.Tensor:
        if self.unsent is None:
            if self._home is not None and not self.was_sent:
                self.unsent = self._home
            else:
                size, total = self.layout.size, self.total
                self.unsent = self._group.scratch.take(size, total.dtype, total.device)
        return self.unsent

    def _completed_load(self) -> torch.Tensor:
        """The load, with zeros wherever nothing was written."""
        load = self._load()
        if not self._written:
            return load.zero_()
        for gap in self._gaps(load):
            gap.zero_()
        return load


class RowBucket(Bucket):
    """For scattered parameters. Its layout comes from `lay_out_rows`."""

    def _place(self, position: int, slot: Slot) -> tuple[range, int] | None:
        part = stored_part(slot.parameter)
        return (part, self._spans[slot].start) if part else None

    def _pair(self, load: torch.Tensor, slot: Slot, gradient: torch.Tensor) -> _Pairs:
        grid, flat = self._grid(load, slot), gradient.reshape(-1)
        full, rest = divmod(len(flat), grid.shape[1])
        pairs = [(grid[:full], flat[: len(flat) - rest].view(full, -1))]
        return [*pairs, (grid[full, :rest], flat[-rest:])] if rest else pairs

    def _gaps(self, load: torch.Tensor) -> Iterator[torch.Tensor]:
        for slot in self.slots:
            grid = self._grid(load, slot)
            full, rest = divmod(slot.shape.numel() if slot in self._written else 0, grid.shape[1])
            if full < len(grid):
                yield from (grid[full, rest:], grid[full + 1 :])

    def _grid(self, load: torch.Tensor, slot: Slot) -> torch.Tensor:
        """A tensor's place in the chunk of each rank."""
        span = self._spans[slot]
        return load.view(self._group.size, -1)[:, span.start : span.stop]


def _view(flat: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """With the strides of `like`, so that equal flat indices mean the same element in both."""
    return flat.as_strided(like.shape, like.stride(), flat.storage_offset() + start)
