"""One rank's part of a parameter, and the collective that puts the parts together."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.parameters.placement import (
    Placement,
    from_local,
    is_dtensor,
    local_tensor,
    split_axis_of,
)


class Share:
    """Each rank has an equal number of rows, or else one rank, the `owner`, has them all.

    Of a split parameter, "whole" here means the local tensor.
    """

    def __init__(
        self,
        name: str,
        like: torch.Tensor,
        dtype: torch.dtype,
        placement: Placement,
        group: Group,
        owner: int | None,
    ) -> None:
        self.name, self.placement, self.group, self.owner = name, placement, group, owner
        self.dtype = dtype
        self.tensor_axis: Any = is_dtensor(like) and (like.device_mesh, like.placements)  # type: ignore[attr-defined]
        """The mesh and the placements of a parameter that came as a DTensor."""
        self.split_axis = split_axis_of(like)
        shape = placement.local_shape
        self.whole_bytes = shape.numel() * dtype.itemsize
        rows = -(-shape[0] // group.size)
        padded = rows * shape[1:].numel() if owner is None else len(placement.stored)
        self.slot_bytes = padded * dtype.itemsize
        """What it takes in this rank's message, padding included."""
        self.aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The tensors that view it, other than the parameter."""
        self.attributes: dict[str, Any] = {}
        """Those that the user had set on the parameter."""
        self.edits = 0
        self.pinned: torch.Tensor | None = None
        """The whole values, while the user's code holds them and may edit them."""
        self.are_casts_plain: bool | None = None
        """Whether forward leaves a cast of it as it is, once that has been seen."""
        self.cast: torch.dtype | None = None
        """The narrower dtype in which alone training uses it, if there is one."""

    def place(self, slot: torch.Tensor) -> None:
        """Keep the values in these bytes."""
        self.slot, row, size = slot, self.placement.local_shape[1:], len(self.placement.stored)
        self.values = slot.view(self.dtype)[:size].view(size // row.numel(), *row).data
        """For writes that, like those through `.data`, no version counter is to show."""
        self.local = self.values.data

    @property
    def stamp(self) -> tuple[int, int]:
        """Changes with the values, so that it tells whether a gathered copy still holds."""
        return self.edits, torch_private.version(self.local)

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        stored = self.placement.stored
        flat = local_tensor(whole).detach().reshape(-1)
        return flat[stored.start : stored.stop].view(self.values.shape)

    def dressed(self, whole: torch.Tensor, behaves_as_whole: bool = True) -> torch.Tensor:
        """`whole` as the kind of tensor that the parameter was before it was sharded."""
        if not self.tensor_axis:
            return whole.detach()
        mesh, placements = self.tensor_axis
        return from_local(whole, mesh, placements, self.split_axis if behaves_as_whole else None)

    def gather(self) -> torch.Tensor:
        """Collective, and outside the order of passes. A fresh copy."""
        return self.dressed(start_gather([self])()[0])

    def copy(self) -> Share:
        share = copy.copy(self)
        share.aliases, share.pinned = weakref.WeakValueDictionary(), None
        share.place(self.slot.clone())
        return share


def allocate(shares: Sequence[Share], device: torch.device) -> None:
    """Side by side in one buffer, which is then sent as it is. Wider dtypes must come first."""
    sizes = [share.slot_bytes for share in shares]
    buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
    for share, slot in zip(shares, buffer.split(sizes), strict=True):
        share.place(slot)


def start_gather(shares: Sequence[Share], casts: bool = False) -> Callable[[], list[torch.Tensor]]:
    """Collective. The result waits for the whole tensors.

    The shares lie side by side, or else `casts` has each sent in its `cast`, wider dtypes first.
    """
    group, by_rows = shares[0].group, shares[0].owner is None
    dtypes = [(casts and share.cast) or share.dtype for share in shares]
    shapes = [share.placement.local_shape for share in shares]
    sizes = [shape.numel() * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    with torch.inference_mode(False), torch.no_grad():
        slots = _cast_slots(shares, dtypes) if casts else [share.slot for share in shares]
        padded = [slot.numel() * group.size for slot in slots] if by_rows else sizes
        buffers = [slots[0].new_empty(size) for size in padded]
        wholes = [
            buffer[:size].view(dtype).view(shape)
            for buffer, size, dtype, shape in zip(buffers, sizes, dtypes, shapes, strict=True)
        ]
        if by_rows:
            message = slots[0].as_strided([sum(padded) // group.size], [1])
            columns = [buffer.view(group.size, -1) for buffer in buffers]
            transfer = group.start_gather_columns(message, columns)
        else:
            sent = [0] * group.size
            for share, size in zip(shares, sizes, strict=True):
                sent[share.owner or 0] += size
            pairs = sorted(zip(shares, buffers, strict=True), key=lambda pair: pair[0].owner or 0)
            own = [pair for pair in zip(buffers, slots, strict=True) if pair[1].numel()]
            torch_private.copy_all([buffer for buffer, _ in own], [slot for _, slot in own])
            bounds = list(itertools.accumulate(sent, initial=0))
            transfer = group.start_all_gather([buffer for _, buffer in pairs], bounds)

    def finish() -> list[torch.Tensor]:
        transfer.wait()
        return wholes

    return finish


def _cast_slots(shares: Sequence[Share], dtypes: Sequence[torch.dtype]) -> Sequence[torch.Tensor]:
    """Copies of the shares' slots in these dtypes, side by side."""
    sources = [share.slot.view(share.dtype) for share in shares]
    sizes = [each.numel() * dtype.itemsize for each, dtype in zip(sources, dtypes, strict=True)]
    slots = list(shares[0].slot.new_empty(sum(sizes)).split(sizes))
    for dtype in dict.fromkeys(dtypes):  # With mixed dtypes, each copy is a launch of its own.
        own = [index for index, each in enumerate(dtypes) if each == dtype]
        torch_private.copy_all([slots[i].view(dtype) for i in own], [sources[i] for i in own])
    return slots
