"""Hands an update rule a few tensors at a time, in a form that fused kernels take."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.layout import is_dense
from metaopt.comm.scratch import Scratch
from metaopt.optim import eight_bit
from metaopt.optim.norms import widened

# A CPU does best to finish a tensor while it is in the cache, and a GPU with few launches.
_CPU_ELEMENTS = 2**19
_GPU_ELEMENTS = 2**26
_SPARE_BYTES = 2**27

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Entry(NamedTuple):
    """A tensor to update, or a slice of one."""

    weight: torch.Tensor
    gradient: torch.Tensor
    state: dict[str, Any]
    group: Mapping[str, Any]


class EntryBatch:
    """Entries with one group, step count, device and dtype.

    Its tensors are real, in at least float32, and laid out like their weights. Those that had to
    be copied for that are written back by `finish`. `gradients` are for reading only.
    """

    def __init__(self, entries: Sequence[Entry], indices: list[int], spare: Scratch) -> None:
        self.indices, self._spare = indices, spare
        self._borrowed: list[torch.Tensor] = []
        self._entries = [entries[index] for index in indices]
        self.group = self._entries[0].group
        self.step: int = self._entries[0].state["step"]
        """Counts from 1."""
        self._wide = [_wide(entry.weight) for entry in self._entries]
        self._moments: dict[str, list[torch.Tensor]] = {}
        self.weights = list(map(real, self._wide))
        self.gradients = [
            real(_like(weight, entry.gradient))
            for weight, entry in zip(self._wide, self._entries, strict=True)
        ]

    def moments(self, key: str, initial: float = 0.0) -> list[torch.Tensor]:
        """State with a value for each element, to edit in place. A mean square ends in `_sq`."""
        states, weights = self.states, self._wide
        kept = [state.get(key) for state in states]
        if self.group.get("state_dtype") is None and all(map(_is_like, weights, kept)):
            return list(map(real, kept))  # type: ignore[arg-type]
        is_narrow = self.group.get("state_dtype") in ("bfloat16", "float16")
        # Memory that is used again stays in a CPU's cache, where fresh memory must be paged in.
        spares = self.scratch() if is_narrow and not weights[0].is_complex() else None
        moments = self._moments[key] = []
        for index, (weight, state) in enumerate(zip(weights, states, strict=True)):
            if f"{key}_scale" in state:
                moments.append(_like(weight, eight_bit.decode(state[key], state[f"{key}_scale"])))
            elif (stored := state.get(key, state.get(f"{key}_root"))) is not None:
                wide = _like(weight, stored) if spares is None else spares[index].copy_(stored)
                moments.append(wide if key in state else wide.square_())
            else:
                moments.append(torch.empty_like(weight))
                real(moments[-1]).fill_(initial)
        return list(map(real, moments))

    def scratch(self) -> list[torch.Tensor]:
        """A tensor like each weight, with arbitrary contents, until the batch is finished."""
        first, sizes = self.weights[0], [weight.numel() for weight in self.weights]
        self._borrowed.append(self._spare.take(sum(sizes), first.dtype, first.device))
        parts = zip(self._borrowed[-1].split(sizes), self.weights, strict=True)
        return [part.as_strided(weight.shape, weight.stride()) for part, weight in parts]

    @property
    def states(self) -> list[dict[str, Any]]:
        return [entry.state for entry in self._entries]

    def finish(self) -> None:
        for weight, entry in zip(self._wide, self._entries, strict=True):
            if weight is not entry.weight:
                entry.weight.copy_(weight)
        name = self.group.get("state_dtype")
        dtype = getattr(torch, name) if name and not self._wide[0].is_complex() else None
        for key, moments in self._moments.items():
            forms = {key, f"{key}_root", f"{key}_scale"}
            for moment, state in zip(moments, self.states, strict=True):
                kept = _narrowed(key, moment, dtype, self.step, state)
                for form in forms - kept.keys():
                    state.pop(form, None)
                state.update(kept)
        for buffer in self._borrowed:
            self._spare.give_back(buffer)


def batches(entries: Sequence[Entry], singly: bool = False) -> Iterator[EntryBatch]:
    """Count a step for each entry, and yield them all. A batch is finished when the next is due."""
    filling: dict[tuple[Any, ...], tuple[list[int], int]] = {}
    full, limit = [], functools.cache(batch_elements)
    for index, (weight, _, state, group) in enumerate(entries):
        state["step"] = int(state.get("step", 0)) + 1
        key = (id(group), state["step"], weight.device, weight.dtype)
        indices, size = filling.get(key, ([], 0))
        indices.append(index)
        filling[key] = (indices, size + weight.numel())
        if singly or filling[key][1] >= limit(weight.device):
            full.append(filling.pop(key)[0])
    spare = Scratch(_SPARE_BYTES)
    for indices in [*full, *(indices for indices, _ in filling.values())]:
        batch = EntryBatch(entries, indices, spare)
        yield batch
        batch.finish()


def batch_elements(device: torch.device) -> int:
    """How many to work on at a time."""
    return _GPU_ELEMENTS if is_accelerator(device) else _CPU_ELEMENTS


def real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _wide(weight: torch.Tensor) -> torch.Tensor:
    if weight.dtype.itemsize < 4:
        weight = weight.to(widened(weight.dtype))
    return weight if weight.is_contiguous() or is_dense(weight) else weight.contiguous()


def _is_like(weight: torch.Tensor, tensor: torch.Tensor | None) -> bool:
    return (
        tensor is not None and tensor.dtype == weight.dtype and tensor.stride() == weight.stride()
    )


def _like(weight: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if _is_like(weight, tensor) else torch.empty_like(weight).copy_(tensor)


def _narrowed(
    key: str, moment: torch.Tensor, dtype: torch.dtype | None, step: int, state: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """The entries of the state that hold a moment, which this may overwrite."""
    is_square = key.endswith("_sq")
    if dtype is torch.int8:
        codes, scales = eight_bit.encode(moment, is_square, step * _GOLDEN_RATIO % 1)
        return {key: codes, f"{key}_scale": scales}
    if dtype is None or dtype.itemsize >= 4:
        return {key: moment.to(dtype or moment.dtype)}
    if dtype is torch.float16 and is_square:  # The square of 2e-4 is 0 there, but its root is not.
        key, moment = f"{key}_root", moment.sqrt_()
    rounded, earlier = _dither(moment.float(), dtype, step), state.get(key)
    is_reused = earlier is not None and (earlier.dtype, earlier.shape) == (dtype, moment.shape)
    return {key: state[key].copy_(rounded) if is_reused else rounded.to(dtype)}


def _dither(value: torch.Tensor, dtype: torch.dtype, step: int) -> torch.Tensor:
    """Round `value` in place to what `dtype` can hold, with no bias over the steps.

    To the nearest bfloat16, 0.999·v is v, and an average would never decay. The threshold here
    sweeps evenly from step to step. It depends on nothing else, so slices round as whole tensors
    do, and a resumed run as an unbroken one.
    """
    unit = 1 << (16 if dtype is torch.bfloat16 else 13)  # In float32's last places.
    value.view(torch.int32).add_(int(step * _GOLDEN_RATIO % 1 * unit)).bitwise_and_(-unit)
    return value
