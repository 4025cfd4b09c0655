"""Takes the tensors out of any object, and puts others in their place."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from metaopt.errors import MetaoptError
from metaopt.plugin import families

NO_CACHE = (
    "Under pipeline, a key-value cache that forward makes by itself is lost. Give the first call "
    "an empty one, as generate does, or pass use_cache=False and the whole sequence."
)


class Form(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def pack(value: Any, caches: Sequence[Any] = ()) -> tuple[bytes, list[torch.Tensor]]:
    """The object with forms for tensors, and each distinct tensor once.

    One of `caches` is packed as its place among them, and any other cache is dropped.
    """
    pickler = _Pickler(file := io.BytesIO())
    pickler.tensors, pickler.caches = {}, {id(cache): i for i, cache in enumerate(caches)}
    pickler.dump(value)
    return file.getvalue(), [tensor for _, tensor in pickler.tensors.values()]


def unpack(
    data: bytes, make: Callable[[Form], torch.Tensor], caches: Sequence[Any] = ()
) -> tuple[Any, list[torch.Tensor]]:
    """`make` is called for the tensors in the order in which `pack` listed them."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.make, unpickler.tensors, unpickler.caches = make, [], caches
    return unpickler.load(), unpickler.tensors


class _Pickler(pickle.Pickler):
    tensors: dict[int, tuple[int, torch.Tensor]]
    caches: dict[int, int]

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return ("cache", self.caches.get(id(item))) if families.is_cache(item) else None
        index, _ = self.tensors.setdefault(id(item), (len(self.tensors), item))
        return index, tuple(item.shape), item.dtype, item.requires_grad


class _Unpickler(pickle.Unpickler):
    make: Callable[[Form], torch.Tensor]
    tensors: list[torch.Tensor]
    caches: Sequence[Any]

    def persistent_load(self, key: Any) -> Any:
        if key[0] == "cache":
            return _DroppedCache() if key[1] is None else self.caches[key[1]]
        index, *form = key
        if index == len(self.tensors):
            self.tensors.append(self.make(Form(*form)))
        return self.tensors[index]


def require_cache(value: object) -> None:
    if isinstance(value, _DroppedCache):
        raise MetaoptError(NO_CACHE)


class _DroppedCache:
    """With `None` in its place, a loop that passes only the newest token would go wrong quietly."""

    def get_seq_length(self, *_: Any) -> NoReturn:
        raise MetaoptError(NO_CACHE)
