"""The positions that a layer computes, and how its input and its output get to and from those."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from metaopt import torch_private
from metaopt.meta.skipping.inputs import Mask, Numbers

_PADDING_FOR_A_WITNESS = 64


class Selection:
    """Of the positions that have one number, the first is computed and the others get its result.

    A run of padding gets the result of its first position, the *witness*. So the values stay in
    their usual range, and a gradient for any of them comes to light at the witness.
    """

    def __init__(self, numbers: Numbers, padding: Mask, device: torch.device) -> None:
        self.shape, self._device, self._padding = numbers.shape, device, padding
        runs = np.cumsum(padding).reshape(padding.shape) // _PADDING_FOR_A_WITNESS
        firsts = first_with_number(np.where(padding, -1 - runs, numbers))
        self._is_kept = firsts == np.arange(numbers.size)
        source = (np.cumsum(self._is_kept) - 1)[firsts]
        order = np.argsort(source, kind="stable")
        starts = np.flatnonzero(np.diff(source[order], prepend=-1))
        self.kept, self.source, self.order, self.starts = (
            on_device(each, device)
            for each in (np.flatnonzero(self._is_kept), source, order, starts)
        )
        self._known: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def expect_other_sizes(self) -> None:
        for tensor in (self.kept, self.source, self.order, self.starts):
            torch_private.expect_other_sizes(tensor, 0)

    def compact(self, x: torch.Tensor) -> torch.Tensor:
        """One row for each position that is computed."""
        if torch.compiler.is_compiling():
            return _Compact.apply(x.flatten(0, -2), self.kept)  # type: ignore[no-any-return, no-untyped-call]
        # Query, key and value take one tensor, and an MLP takes what a norm has just given.
        for whole, version, compact in self._known:
            is_watched = torch_private.gradient_hooks(x) or x.retains_grad
            is_same = whole is x and version == _versions(x, compact) and not is_watched
            if is_same and compact.requires_grad == x.requires_grad:
                return compact
        compact = _Compact.apply(x.flatten(0, -2), self.kept)  # type: ignore[no-untyped-call]
        self._remember(x, compact)
        return compact  # type: ignore[no-any-return]

    def expand(self, compact: torch.Tensor, shape: Any) -> torch.Tensor:
        """The inverse, for an input that had this shape before its last dimension."""
        flat = _Expand.apply(compact, self.source, self.order, self.starts)  # type: ignore[no-untyped-call]
        whole: torch.Tensor = flat.view(*shape, *compact.shape[1:])
        if not torch.compiler.is_compiling():
            self._remember(whole, compact)
        return whole

    def _remember(self, whole: torch.Tensor, compact: torch.Tensor) -> None:
        if not (whole.is_inference() or compact.is_inference()):
            self._known = [(whole, _versions(whole, compact), compact), *self._known[:3]]

    def forget(self) -> None:
        self._known = []

    @functools.cached_property
    def _spans(self) -> tuple[list[tuple[int, slice, slice]], torch.Tensor]:
        """Each row's queries and keys, and where the kept positions are among all those queries."""
        asked = self._is_kept.reshape(self.shape) & ~self._padding
        spans, places, count = [], np.zeros(self.shape, dtype=np.int64), 0
        for row in np.flatnonzero(asked.any(1)):
            queries, keys = (_span(each) for each in (asked[row], ~self._padding[row]))
            places[row, queries] = count + np.arange(queries.stop - queries.start)
            spans.append((int(row), queries, keys))
            count += queries.stop - queries.start
        return spans, on_device(places.ravel()[self._is_kept], self._device)

    def attend(
        self,
        attention: Callable[..., torch.Tensor],
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """Causal attention, a row at a time, for the positions that are computed.

        Heads come before positions in the arguments, and after them in the result.
        """
        rows, length = self.shape
        spans, places = self._spans
        if not spans or any((len(t), t.shape[2]) != self.shape for t in (query, key, value)):
            return None
        if mask is None:
            mask = torch.ones(length, length, dtype=torch.bool, device=self._device).tril()
        masks = mask.expand(rows, mask.shape[1] if mask.ndim == 4 else 1, length, length).split(1)
        q, k, v = query.split(1), key.split(1), value.split(1)
        parts = [
            attention(
                q[row][:, :, own],
                k[row][:, :, seen],
                v[row][:, :, seen],
                masks[row][..., own, seen],
            )[0]
            for row, own, seen in spans
        ]
        heads = parts[0].shape[1:]
        compact = torch.cat(parts).flatten(1).index_select(0, places)
        return self.expand(compact, self.shape).unflatten(-1, heads)  # type: ignore[no-any-return]


def first_with_number(numbers: Numbers) -> Numbers:
    """For each position, the first that has its number. Both count through all rows."""
    _, firsts, which = np.unique(numbers.ravel(), return_index=True, return_inverse=True)
    return firsts[which]


def on_device(array: Any, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(array).to(device, non_blocking=True)


def _span(where: Mask) -> slice:
    found = np.flatnonzero(where)
    return slice(int(found[0]), int(found[-1]) + 1)


def _versions(*tensors: torch.Tensor) -> int:
    return sum(torch_private.versions(tensors))


# These two save no tensor, so a checkpoint's second run may take either more or less often.


class _Compact(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
        ctx.kept, ctx.length = kept, x.shape[0]
        return x.index_select(0, kept)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        zeros = gradient.new_zeros(ctx.length, gradient.shape[1])
        return zeros.index_copy_(0, ctx.kept, gradient), None


class _Expand(torch.autograd.Function):
    """The backward of `index_select` would add in an order that differs between runs on a GPU."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, source: torch.Tensor, order: torch.Tensor, starts: torch.Tensor
    ) -> torch.Tensor:
        ctx.order, ctx.starts = order, starts
        return x.index_select(0, source)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return F.embedding_bag(ctx.order, gradient, ctx.starts, mode="sum"), None, None, None
