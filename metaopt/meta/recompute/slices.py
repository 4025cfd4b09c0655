"""Runs a block on some of its rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.meta.recompute.replay import EarlierAttributes, EarlierBuffers
from metaopt.plugin import (
    Anatomy,
    Rows,
    families,
    in_slice,
    local_of,
    map_tensors,
    note_fallback,
    tensors_in,
    wrappers_of,
)

Run = Callable[[Any, Any, range | None], Any]
"""Takes the arguments, the keyword arguments, and the rows of the batch that they have."""


class Slicer:
    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._probed: dict[bool, str | None] = {}
        """What a probe has found, in training and in evaluation."""

    def run(self, run: Run, forward: Any, slices: int, args: Any, kwargs: Any) -> Any:
        """A block that can't be sliced runs whole, and the plan says why."""
        if slices == 1 or (rows := Rows(None, args, kwargs, None)).count < 2:
            return run(args, kwargs, None)
        if obstacle := self._obstacle(rows, forward, args, kwargs):
            note_fallback(self._block, "recompute", f"runs all rows at once, since {obstacle}")
            return run(args, kwargs, None)
        slices = min(slices, rows.count)
        bounds = [index * rows.count // slices for index in range(slices + 1)]
        # The backward of one `split` is one `cat`. That of each slice would fill a whole tensor.
        stream = next(iter(tensors_in((args, kwargs))))
        parts = stream.split([stop - start for start, stop in itertools.pairwise(bounds)])
        outputs = []
        for part, (start, stop) in zip(parts, itertools.pairwise(bounds), strict=True):
            args, kwargs = _with_stream(rows.select(slice(start, stop))[:2], part)
            outputs.append(run(args, kwargs, range(start, stop)))
        joined = map(torch.cat, zip(*map(tensors_in, outputs), strict=True))
        return map_tensors(lambda _: next(joined), outputs[0])

    def _obstacle(self, rows: Rows, forward: Any, args: Any, kwargs: Any) -> str | None:
        block, stream = self._block, next(iter(tensors_in((args, kwargs))))
        for value in (*args, *kwargs.values()):
            if families.is_cache(value):
                return "it writes to a cache. Pass use_cache=False"
            if isinstance(value, MutableMapping | list):
                return "it may write to one of its arguments"
        if any(map(torch_private.count_hooks, list(block.modules())[1:])):
            return "a hook inside it must see the whole batch"
        shared = (t for t in tensors_in((args, kwargs))[1:] if 0 < t.ndim < 3)
        is_square = stream.ndim > 2 and len(stream) == stream.shape[1]
        if rows.obstacle or (is_square and any(len(t) == rows.count for t in shared)):
            return "it is not known to which rows an argument belongs"
        if block.training not in self._probed:
            self._probed[block.training] = self._coupling() or self._probe(rows, forward)
        return self._probed[block.training]

    def _coupling(self) -> str | None:
        modules = list(self._block.modules())
        if Anatomy.of(self._block).experts:
            return "a router must see the whole batch"
        if any("BatchNorm" in type(module).__name__ for module in modules):
            return "BatchNorm must see the whole batch"
        if any(wrapper.toggle == "float8" for each in modules for wrapper in wrappers_of(each)):
            return "a scale must see the whole batch"
        if any(getattr(module, "batch_first", True) is False for module in modules):
            return "its rows are not the first dimension"
        return None

    def _probe(self, rows: Rows, forward: Any) -> str | None:
        """Run three rows twice, with other values in the last. The first must not notice."""
        given = map_tensors(torch.Tensor.detach, rows.select(slice(min(rows.count, 3)))[:2])
        stream = next(iter(tensors_in(given)))
        if not stream.is_floating_point():
            return "its first argument is no activation"
        runs = []
        for values in (stream.clone(), torch.cat([stream[:-1], 1 - 2 * stream[-1:]])):
            runs.append(self._without_trace(forward, given, values.requires_grad_()))
            if isinstance(runs[-1], str):
                return runs[-1]
        for one, two in zip(*runs, strict=True):
            if not one.ndim or len(one) != len(stream):
                return "it returns a tensor that belongs to no row"
            if not torch.allclose(one[0].float(), two[0].float(), 1e-6, 0, equal_nan=True):
                return "its rows depend on each other"
        return None

    def _without_trace(self, forward: Any, given: Any, stream: torch.Tensor) -> Any:
        """The outputs of one run, or what else the block has done that slices would repeat."""
        devices = [stream.device] * (stream.device.type != "cpu")
        buffers, attributes = EarlierBuffers(self._block), EarlierAttributes(self._block)
        args, kwargs = _with_stream(given, stream.clone())
        with (
            torch.compiler.set_stance("force_eager"),
            torch.random.fork_rng(devices),
            in_slice(range(0)),
            buffers,
        ):
            outputs = tensors_in(forward(*args, **kwargs))
            if attributes.take_back() or buffers.have_changed():
                return "it keeps something of the batch"
            roots = [local for local in map(local_of, outputs) if local.requires_grad]
            zeros = [torch.zeros_like(root) for root in roots]
            found = roots and torch.autograd.grad(roots, local_of(stream), zeros, allow_unused=True)
        if any(gradient is not None and gradient.any() for gradient in found):
            return "it adds a gradient of its own"
        return [output.detach() for output in outputs]


def _with_stream(arguments: Any, stream: torch.Tensor) -> Any:
    """With another first tensor."""
    first = iter([stream])
    return map_tensors(lambda tensor: next(first, tensor), arguments)
