"""Runs PyTorch code for its memory alone: large tensors get addresses that nothing ever touches.

They are ordinary CPU tensors, unlike torch's fake ones, so code that reads a value, takes an
address or checks a type runs unchanged. The system gives a page only to what is written, and every
kernel that would read or write such a tensor is left out. Small tensors and indices keep true
values, unless they are computed from large ones. Then they are zeros.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from metaopt import torch_private
from metaopt.planning.trace import Kernel
from metaopt.runtime.rehearsal.kernels import describe
from metaopt.runtime.replaced import replaced

_SMALL = 2**12
"""A floating-point tensor of more elements is hollow."""
_LARGE = 2**24
"""Any tensor of more elements is."""
_VIEW_OR_COPY = {torch.ops.aten.to, torch.ops.aten.contiguous, torch.ops.aten.reshape}
"""They arrive whole only when a tensor subclass calls them, since autograd decomposes them."""
_SORTS = {torch.ops.aten.sort.default, torch.ops.aten.sort.stable}
_MUST_RUN = object()
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


@dataclasses.dataclass(frozen=True)
class _Form:
    """All that a kernel's meta function sees of a tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Form:
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def empty(self, device: str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def is_hollow(self, from_hollow: bool) -> bool:
        """Indices and the sums that ranks decide by have 8 bytes, and masks come from indices."""
        matters = self.dtype.itemsize == 8 or not (from_hollow or self.dtype.is_floating_point)
        return self.shape.numel() > (_LARGE if matters else _SMALL)


@dataclasses.dataclass(frozen=True)
class _Number:
    """1, 1.0 and True are equal as keys, but give results of different dtypes."""

    value: float
    kind: type


@dataclasses.dataclass(frozen=True)
class _Given:
    """Stands for a result that is one of the operation's own tensors."""

    position: int


class HollowMemory(torch_private.TorchDispatchMode):
    """Counts the bytes of all tensors that operations make or meet inside `counting`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = 0
        self.peak = 0
        self._sizes: dict[int, int] = {}
        self._hollow: set[int] = set()
        self.listener: Callable[[Kernel], None] | None = None
        """It is told of each operation on the CPU."""

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            if storage.resizable():
                resize(storage, size)
            self._count(storage, size)
            return storage

        # Resizing a storage is no operation, so the mode would not see it.
        with replaced(torch.UntypedStorage, resize_=resize_and_count), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_private.is_tracing_shapes():
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass calls operations on plain tensors, which we see.
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func.overloadpacket in _VIEW_OR_COPY:
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            if self.listener is not None:
                self.listener(Kernel(func.overloadpacket.__name__, "view"))
            return func(*args, **kwargs)
        tensors = _find(torch.Tensor, (args, tuple(kwargs.values())))
        device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        if torch.device(device).type != "cpu":
            return func(*args, **kwargs)

        reads_hollow = not self._hollow.isdisjoint([self._meet(tensor) for tensor in tensors])
        if func.namespace == "c10d":
            skipped = torch_private.finished_collective
            return skipped(func, args) if reads_hollow else func(*args, **kwargs)
        result = self._run(func, args, kwargs, tensors, reads_hollow)
        if self.listener is not None:
            outputs = _find(torch.Tensor, result)
            self.listener(describe(func, args, kwargs, result, tensors, outputs))
        return result

    def _run(
        self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor], reads_hollow: bool
    ) -> Any:
        forms = _result_forms(func, _map(_hashable, (args, tuple(kwargs.items()))))
        if forms is _MUST_RUN or not (
            reads_hollow or any(form.is_hollow(False) for form in _find(_Form, forms))
        ):
            is_sort = func in _SORTS and args[0].dtype is torch.long
            result = _sorted(func, args, kwargs) if is_sort else func(*args, **kwargs)
            for tensor in _find(torch.Tensor, result):
                self._meet(tensor)
            return result

        def make(form: Any) -> Any:
            if isinstance(form, _Form):
                return self._allocate(form, reads_hollow)
            return tensors[form.position] if isinstance(form, _Given) else form

        result = _map(make, forms)
        if func is torch.ops.aten.topk.default:  # So that a router uses all its experts alike.
            _fill_in_turn(result[1], args[0].shape[args[2] if len(args) > 2 else -1])
        return result

    def _allocate(self, form: _Form, from_hollow: bool) -> torch.Tensor:
        try:
            tensor = form.empty("cpu")
        except RuntimeError:  # The allocator refuses a tensor that is larger than this machine.
            size = form.empty("meta").untyped_storage().nbytes()
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
            tensor = torch.frombuffer(pages, dtype=form.dtype)
            tensor.as_strided_(form.shape, form.strides)
        key = self._meet(tensor)
        if form.is_hollow(from_hollow):
            self._hollow.add(key)
            return tensor
        return tensor.zero_()

    def _meet(self, tensor: torch.Tensor) -> int:
        """Count its storage if that is new, and return the storage's key."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes and tensor.is_cpu:
            self._count(storage, storage.nbytes())
        return id(storage)

    def _count(self, storage: torch.UntypedStorage, size: int) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key).atexit = False
        self.held += size - self._sizes.get(key, 0)
        self.peak, self._sizes[key] = max(self.peak, self.held), size

    def _forget(self, key: int) -> None:
        self.held -= self._sizes.pop(key)
        self._hollow.discard(key)


def _map(function: Callable[[Any], Any], nest: Any) -> Any:
    """Operations nest only lists and tuples, for which this is ten times as fast as a pytree."""
    if isinstance(nest, list | tuple):
        return tuple([_map(function, item) for item in nest])
    return function(nest)


def _find(kind: type, nest: Any) -> list[Any]:
    if isinstance(nest, list | tuple):
        return [found for item in nest for found in _find(kind, item)]
    return [nest] if isinstance(nest, kind) else []


def _hashable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Form.of(value)
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, bool | float):
        return _Number(value, type(value))
    return torch.device("meta") if isinstance(value, torch.device) else value


def _on_meta(key: Any) -> Any:
    if isinstance(key, _Form):
        return key.empty("meta")
    return key.value if isinstance(key, _Number) else key


@functools.lru_cache(2**14)
def _result_forms(func: Any, keys: Any) -> Any:
    """The result, with forms for its tensors. A view, or a shape that needs values, has to run."""
    is_grouped = func.overloadpacket.__name__ == "_grouped_mm"
    if is_grouped and (dtype := keys[0][0].dtype) is not torch.bfloat16:
        # Its meta function takes only bfloat16, and its kernel takes other dtypes too.
        form = _result_forms(func, _map(functools.partial(_with_dtype, torch.bfloat16), keys))
        return _with_dtype(dtype, form)
    args, keywords = _map(_on_meta, keys)
    tensors = _find(torch.Tensor, (args, keywords))
    try:
        result = func(*args, **dict(keywords))
    except (NotImplementedError, RuntimeError):
        return _MUST_RUN
    given = {id(tensor): _Given(position) for position, tensor in enumerate(tensors)}
    storages = {id(tensor.untyped_storage()) for tensor in tensors}
    new = [tensor for tensor in _find(torch.Tensor, result) if id(tensor) not in given]
    was_resized = list(map(_Form.of, tensors)) != _find(_Form, keys)
    if was_resized or any(id(tensor.untyped_storage()) in storages for tensor in new):
        return _MUST_RUN
    return _map(lambda r: given.get(id(r)) or _Form.of(r) if torch.is_tensor(r) else r, result)


def _with_dtype(dtype: torch.dtype, key: Any) -> Any:
    is_floating = isinstance(key, _Form) and key.dtype.is_floating_point
    return dataclasses.replace(key, dtype=dtype) if is_floating else key


def _fill_in_turn(indices: torch.Tensor, count: int) -> None:
    if (size := indices.numel()) <= _LARGE:
        indices.copy_(torch.arange(count).repeat(-(-size // count))[:size].view(indices.shape))


def _sorted(func: Any, args: Any, kwargs: Any) -> tuple[torch.Tensor, ...]:
    """Every layer of experts sorts the same indices, which would take most of a rehearsal."""
    first, *others = args
    data, options = first.numpy().tobytes(), tuple(kwargs.items())
    return tuple(t.clone() for t in _sort(func, data, first.shape, tuple(others), options))


@functools.lru_cache(8)
def _sort(func: Any, data: bytes, shape: torch.Size, args: Any, options: Any) -> Any:
    return func(torch.tensor(np.frombuffer(data, np.int64)).view(shape), *args, **dict(options))
