"""Takes the tensors out of any object, and puts others in their place."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from metaopt.errors import MetaoptError
from metaopt.plugin import families

NO_CACHE = (
    "Under pipeline, each stage would fill only its own layers of a key-value cache. Pass "
    "use_cache=False and the whole sequence."
)


class Form(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def pack(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    """The object with forms for tensors, and each distinct tensor once."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.tensors = {}
    pickler.dump(value)
    return file.getvalue(), [tensor for _, tensor in pickler.tensors.values()]


def unpack(data: bytes, make: Callable[[Form], torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
    """`make` is called for the tensors in the order in which `pack` listed them."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.make, unpickler.tensors = make, []
    return unpickler.load(), unpickler.tensors


class _Pickler(pickle.Pickler):
    tensors: dict[int, tuple[int, torch.Tensor]]

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return "cache" if families.is_cache(item) else None
        index, _ = self.tensors.setdefault(id(item), (len(self.tensors), item))
        return index, tuple(item.shape), item.dtype, item.requires_grad


class _Unpickler(pickle.Unpickler):
    make: Callable[[Form], torch.Tensor]
    tensors: list[torch.Tensor]

    def persistent_load(self, key: Any) -> Any:
        if key == "cache":
            return _DroppedCache()
        index, *form = key
        if index == len(self.tensors):
            self.tensors.append(self.make(Form(*form)))
        return self.tensors[index]


class _DroppedCache:
    """With `None` in its place, a loop that passes only the newest token would go wrong quietly."""

    def get_seq_length(self, *_: Any) -> NoReturn:
        raise MetaoptError(NO_CACHE)
