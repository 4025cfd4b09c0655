"""Buckets for the parameters that stage 3 has sharded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from metaopt import torch_private
from metaopt.parameters.table import Param
from metaopt.reduce.bucket import Bucket, Pairs


class RowBucket(Bucket):
    """Every rank has rows of each tensor. Its layout comes from `lay_out_rows`."""

    def add(
        self, gradients: Mapping[Param, torch.Tensor], factor: float, divisor: float | None
    ) -> None:
        is_all = self.pending is None and len(gradients) == len(self.params)
        pending = self._open(divisor)
        if not is_all or any(each.itemsize > pending.itemsize for each in gradients.values()):
            super().add(gradients, factor, divisor)
            return
        ordered = [gradients[param].contiguous() for param in self.params]
        torch_private.concatenate_chunks(ordered, out=pending.view(self._group.size, -1))
        if factor != self._divisor:
            pending.mul_(factor / self._divisor)
        self._written, self._is_padded = set(self.params), pending

    _is_padded: torch.Tensor | None = None

    def _place(self, position: int, param: Param) -> tuple[range, int] | None:
        part = param.placement.stored
        return (part, self._spans[param].start) if part else None

    def _pairs(
        self, pending: torch.Tensor, gradients: Mapping[Param, torch.Tensor]
    ) -> tuple[Pairs, Pairs]:
        fresh: Pairs = []
        further: Pairs = []
        for param, gradient in gradients.items():
            grid, flat = self._grid(pending, param), gradient.reshape(-1)
            full, rest = divmod(len(flat), grid.shape[1])
            pairs = further if param in self._written else fresh
            pairs.append((grid[:full], flat[: len(flat) - rest].view(full, -1)))
            if rest:
                pairs.append((grid[full, :rest], flat[-rest:]))
        return fresh, further

    def _gaps(self, pending: torch.Tensor) -> Iterator[torch.Tensor]:
        is_padded, self._is_padded = self._is_padded is pending, None
        for param, span in () if is_padded else self._spans.items():
            full, rest = divmod(param.numel if param in self._written else 0, len(span))
            if full < self._group.size:
                grid = self._grid(pending, param)
                yield from (grid[full, rest:], grid[full + 1 :])

    def _grid(self, pending: torch.Tensor, param: Param) -> torch.Tensor:
        """A tensor's place in the chunk of each rank."""
        span = self._spans[param]
        return pending.view(self._group.size, -1)[:, span.start : span.stop]


class OwnerBucket(Bucket):
    """One rank has all of each tensor, and the others nothing that would give its shape."""

    def _places(
        self, pending: torch.Tensor, params: Mapping[Param, Any]
    ) -> dict[Param, torch.Tensor]:
        spans = {param: self._spans[param] for param in params}
        return {
            p: pending[s.start : s.stop].view(p.placement.local_shape) for p, s in spans.items()
        }


def regroup(
    states: Sequence[Mapping[str, Any]], layout: Sequence[Sequence[str]], buckets: Sequence[Bucket]
) -> list[Any]:
    """The states of buckets that held the parameters in `layout`, as those of `buckets`."""
    widths = {
        param.name: len(span)
        for bucket in buckets
        for param, span in zip(bucket.params, bucket.layout.spans, strict=True)
    }
    by_names = {tuple(names): state for names, state in zip(layout, states, strict=True)}
    columns: dict[tuple[str, str], torch.Tensor] = {}
    for names, state in by_names.items():
        sizes = [widths[name] for name in names]
        for key, flat in state.items():
            if flat is not None and len(flat) % sum(sizes) == 0:
                parts = flat.view(-1, sum(sizes)).split(sizes, dim=1)
                columns |= {(key, name): part for name, part in zip(names, parts, strict=True)}

    def join(key: str, names: tuple[str, ...]) -> torch.Tensor | None:
        if (like := next((columns[key, n] for n in names if (key, n) in columns), None)) is None:
            return None
        parts = [columns.get((key, n), like.new_zeros(len(like), widths[n])) for n in names]
        return torch.cat(parts, dim=1).view(-1)

    wanted = [tuple(param.name for param in bucket.params) for bucket in buckets]
    return [by_names.get(names) or {key: join(key, names) for key in states[0]} for names in wanted]
