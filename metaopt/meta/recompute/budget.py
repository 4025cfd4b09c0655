"""Decides for each batch which blocks to recompute, from bytes that are counted as it runs.

No decision depends on a clock or on an earlier batch, so a resumed run makes the same ones.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.meta.fused_loss import FusedLoss
from metaopt.plugin import Context, JobView, find_head, keep_saved, rows_of_slice, tensors_in

_WORKING = 2
"""A block's backward holds up to so many times what its forward has saved."""
_FAR = 4
"""If so many times a rough guess fits, nothing is counted."""


@dataclass
class Choice:
    recomputes: bool
    slices: int = 1
    counted: Callable[[Any], Any] = lambda forward: forward
    """Gives the forward to run, which may count what it saves."""


class Budget:
    """Collective to make. It lets a block keep its activations while all later ones still fit."""

    def __init__(self, blocks: Sequence[nn.Module], context: Context, job: JobView) -> None:
        self._places = {block: place for place, block in enumerate(blocks)}
        self._widths = {block: _width_of(block) for block in blocks}
        self._room = context.usable_memory - job.resident_bytes
        self._passes = context.passes
        self._splitters = job.topology.collectives("context", "tensor")
        self._experts = job.topology.collectives("expert")
        self._head = head = find_head(context.model)
        is_fused = head is not None and FusedLoss in context.members
        self._chunk = FusedLoss.chunk_size(context, head) if head and is_fused else None
        self._calls = self._recomputed = 0
        self.release()

    def release(self) -> None:
        """Backward has freed what the passes so far have kept."""
        self._held = self._held_before = 0.0
        self._last_place = math.inf
        self._saved_for_input: dict[type, float] = {}

    def stats(self) -> dict[str, float]:
        calls, recomputed, self._calls, self._recomputed = self._calls, self._recomputed, 0, 0
        return {"recomputed_blocks": recomputed / calls} if calls else {}

    def choose(self, block: nn.Module, args: Any, kwargs: Any) -> Choice:
        """Collective along the axes whose collectives a second run would repeat."""
        stream = next((t for t in tensors_in((args, kwargs)) if t.is_floating_point()), None)
        if stream is None or not stream.numel() or stream.ndim < 2:
            return self._agreed(Choice(False))
        if (place := self._places[block]) <= self._last_place:  # Another forward pass has begun.
            self._saved_for_input = {}
            self._held = self._held_before = self._held if self._passes == 1 else 0.0
        self._last_place = place
        given, later = stream.nbytes, len(self._places) - place - 1
        positions = stream.numel() // stream.shape[-1]
        ratio = self._saved_for_input.get(type(block))
        saved = ratio * given if ratio else self._guess(block, stream)
        room = self._room / self._passes - self._held
        head = self._head_bytes(positions)
        if not ratio and _FAR * ((later + 1 + _WORKING) * saved + head) <= room:
            self._held += saved
            return self._agreed(Choice(False))

        # A later block keeps at least its input. Backward has a few gradients of that size.
        room -= (later + 4) * given
        slices = math.ceil(_WORKING * saved / max(room - 2 * given, 1))
        needed = saved + max(head, (_WORKING - (not later)) * saved)
        choice = self._agreed(Choice(needed > room, min(max(slices, 1), len(stream))))
        if ratio:
            self._held += given if choice.recomputes else saved
        else:
            self._held += given * choice.recomputes
            choice.counted = functools.partial(self._counting, block, stream, choice.recomputes)
        return choice

    def _agreed(self, choice: Choice) -> Choice:
        if self._experts.size > 1:
            choice.recomputes = bool(self._experts.largest([choice.recomputes])[0])
        self._calls, self._recomputed = self._calls + 1, self._recomputed + choice.recomputes
        return choice

    def _guess(self, block: nn.Module, stream: torch.Tensor) -> float:
        """Before anything is counted: a few tensors around each matrix, and attention's scores."""
        positions, width = stream.numel() // stream.shape[-1], stream.shape[-1]
        scores = stream.shape[-2] * width / 32 if stream.ndim > 2 else 0
        return 4.0 * positions * (max(self._widths[block], 16 * width) + 2 * scores)

    def _head_bytes(self, positions: int) -> float:
        """A loss holds logits, their logarithms and the gradients of both, in float32."""
        if (head := self._head) is None:
            return 0
        logits = 4 * 4 * head.out_features * min(positions, self._chunk or positions)
        return logits + 4 * head.in_features * (4 * positions + 3 * head.out_features)

    def _counting(self, block: nn.Module, stream: Any, recomputes: bool, forward: Any) -> Any:
        given, rows = stream.nbytes, len(stream)
        is_first = [True]

        @torch_private.pausing_compiler
        def counted(*args: Any, **kwargs: Any) -> Any:
            if not is_first:
                return torch_private.resuming_compiler(forward, args, kwargs)
            is_first.clear()
            with _saved_memory(block) as sizes:
                output = torch_private.resuming_compiler(forward, args, kwargs)
            saved = sum(sizes.values()) * rows // len(rows_of_slice() or range(rows))
            saved = self._splitters.largest([max(saved, given)])[0]
            self._saved_for_input[type(block)] = saved / given
            self._held += 0 if recomputes else saved
            return output

        return counted


def _width_of(block: nn.Module) -> int:
    return sum(sum(p.shape[-2:]) for p in block.parameters() if p.ndim > 1)


@contextlib.contextmanager
def _saved_memory(block: nn.Module) -> Iterator[dict[int, int]]:
    """The bytes of each storage that autograd saves inside, other than the weights'."""
    weights = {torch_private.storage_identity(p) for p in block.parameters()}
    pack, unpack = torch_private.saved_tensors_hooks() or keep_saved()
    sizes: dict[int, int] = {}
    alive: list[Any] = []  # Or a later storage could take the identity of one that is freed.

    @torch_private.never_compiled
    def count(tensor: torch.Tensor) -> Any:
        identity = torch_private.storage_identity(tensor) if type(tensor) is torch.Tensor else 0
        if identity and identity not in weights:
            alive.append(storage := tensor.untyped_storage())
            sizes[identity] = storage.nbytes()
        return pack(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(count, unpack):
            yield sizes
    finally:
        alive.clear()
