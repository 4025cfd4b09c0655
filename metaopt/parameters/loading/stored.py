"""A tensor that is still in files, and of which any part can be read without the rest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from metaopt.errors import CheckpointError


class Origin(Protocol):
    def read(self, view: torch.Tensor, out: torch.Tensor) -> None:
        """Copy the elements that `view`, a tensor on the meta device, has the strides of."""


@dataclass(frozen=True)
class FileOrigin:
    """Elements that lie in a file from the byte `start` on.

    It reads and does not map: mapped pages would count as the rank's memory, and a mapped file
    that is cut short kills the process.
    """

    path: Path
    start: int

    def read(self, view: torch.Tensor, out: torch.Tensor) -> None:
        order = sorted(range(view.ndim), key=view.stride, reverse=True)
        view, out = view.permute(order), out.permute(order)
        fits = type(out) is torch.Tensor and out.is_cpu and out.dtype == view.dtype
        is_direct = fits and out.is_contiguous()
        buffer = out if is_direct else torch.empty(view.shape, dtype=view.dtype, device="cpu")
        memory = buffer.view(-1).view(torch.uint8).numpy().data
        starts = _run_starts(view)
        length = len(memory) // len(starts)
        try:
            with self.path.open("rb", buffering=0) as file:
                for index, start in enumerate(starts):
                    file.seek(self.start + start * view.itemsize)
                    rest = memory[index * length : (index + 1) * length]
                    while len(rest):
                        if not (count := file.readinto(rest)):
                            raise CheckpointError(f"{self.path} is cut short. Fetch it again.")
                        rest = rest[count:]
        except OSError as error:
            raise CheckpointError(f"{self.path} can't be read: {error}") from None
        if not is_direct:
            out.copy_(buffer)


@dataclass(frozen=True)
class ComputedOrigin:
    """Elements that only exist once the whole tensor has been computed."""

    compute: Callable[[], torch.Tensor]

    def read(self, view: torch.Tensor, out: torch.Tensor) -> None:
        whole = self.compute().clone(memory_format=torch.contiguous_format)
        out.copy_(whole.as_strided(view.shape, view.stride(), view.storage_offset()))


class Tile(NamedTuple):
    origin: Origin
    view: torch.Tensor
    """On the meta device. Its strides and offset say which of the origin's elements it has."""
    corner: tuple[int, ...]
    """The index of its first element in the tensor of which it is a piece."""

    def moved(self, dim: int, by: int) -> Tile:
        corner = list(self.corner)
        corner[dim] += by
        return self._replace(corner=tuple(corner))


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Slicing, joining and transposing it only rearranges its pieces.

    It takes torch's calls for those, so transformers' conversions run on it and read nothing.
    """

    shape: torch.Size
    dtype: torch.dtype
    pieces: Sequence[Tile]

    @classmethod
    def of(cls, origin: Origin, view: torch.Tensor) -> StoredTensor:
        return cls(view.shape, view.dtype, [Tile(origin, view, (0,) * view.ndim)])

    def read(self) -> torch.Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def read_into(self, out: torch.Tensor) -> torch.Tensor:
        """`out` has this shape, and any dtype and device."""
        for origin, view, corner in self.pieces:
            place = out.detach()
            for dim, (start, length) in enumerate(zip(corner, view.shape, strict=True)):
                place = place if length == self.shape[dim] else place.narrow(dim, start, length)
            if view.numel():
                origin.read(view, place)
        return out

    def sample(self) -> torch.Tensor:
        """A few elements from the middle, by which to tell two tensors apart."""
        part = self
        for dim, size in enumerate(self.shape):
            length = min(size, 8 if dim == len(self.shape) - 1 else 1)
            part = part.narrow(dim, (size - length) // 2, length)
        return part.read()

    def narrow(self, dim: int, start: int, length: int) -> StoredTensor:
        pieces = []
        for piece in self.pieces:
            at = piece.corner[dim]
            first, last = max(start, at), min(start + length, at + piece.view.shape[dim])
            if first < last:
                view = piece.view.narrow(dim, first - at, last - first)
                pieces.append(piece._replace(view=view).moved(dim, first - at - start))
        return StoredTensor(_resized(self.shape, dim, length), self.dtype, pieces)

    def split(self, sizes: Sequence[int], dim: int = 0) -> list[StoredTensor]:
        if sum(sizes) != self.shape[dim]:
            raise ValueError(f"the shape {tuple(self.shape)} does not split into {list(sizes)}")
        ends = itertools.accumulate(sizes)
        return [self.narrow(dim, end - size, size) for size, end in zip(sizes, ends, strict=True)]

    def chunk(self, chunks: int, dim: int = 0) -> list[StoredTensor]:
        parts = torch.empty(self.shape[dim], device="meta").chunk(chunks)
        return self.split([len(part) for part in parts], dim)

    def transpose(self, dim0: int, dim1: int) -> StoredTensor:
        order = list(range(len(self.shape)))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        pieces = [
            Tile(origin, view.permute(order), tuple(corner[dim] for dim in order))
            for origin, view, corner in self.pieces
        ]
        return StoredTensor(torch.Size(self.shape[dim] for dim in order), self.dtype, pieces)

    def unsqueeze(self, dim: int) -> StoredTensor:
        dim %= len(self.shape) + 1
        pieces = [
            Tile(origin, view.unsqueeze(dim), (*corner[:dim], 0, *corner[dim:]))
            for origin, view, corner in self.pieces
        ]
        shape = torch.Size([*self.shape[:dim], 1, *self.shape[dim:]])
        return StoredTensor(shape, self.dtype, pieces)

    def contiguous(self) -> StoredTensor:
        return self

    @staticmethod
    def cat(tensors: Sequence[StoredTensor], dim: int = 0) -> StoredTensor:
        if len({_resized(tensor.shape, dim, 0) for tensor in tensors}) > 1:
            shapes = sorted({tuple(tensor.shape) for tensor in tensors})
            raise ValueError(f"the shapes {shapes} can't be joined")
        pieces, length = [], 0
        for tensor in tensors:
            pieces += [piece.moved(dim, length) for piece in tensor.pieces]
            length += tensor.shape[dim]
        return StoredTensor(_resized(tensors[0].shape, dim, length), tensors[0].dtype, pieces)

    @staticmethod
    def stack(tensors: Sequence[StoredTensor], dim: int = 0) -> StoredTensor:
        return StoredTensor.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return getattr(cls, function.__name__)(*args, **kwargs or {})


def _resized(shape: torch.Size, dim: int, length: int) -> torch.Size:
    sizes = list(shape)
    sizes[dim] = length
    return torch.Size(sizes)


def _run_starts(view: torch.Tensor) -> list[int]:
    """The offset of each stretch of neighbouring elements. All have the same length."""
    outer, length = list(zip(view.shape, view.stride(), strict=True)), 1
    while outer and (outer[-1][0] == 1 or outer[-1][1] == length):
        length *= outer.pop()[0]
    starts = [int(view.storage_offset())]
    for size, stride in outer:
        starts = [start + index * stride for start in starts for index in range(size)]
    return starts
