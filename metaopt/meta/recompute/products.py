"""The selective policy: a block's second run takes its costly results from the first."""

from __future__ import annotations

import collections
from typing import Any

import torch

from metaopt import torch_private

_COSTLY = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "_scaled_mm", "convolution")


def _is_costly(op: Any) -> bool:
    name = op.overloadpacket.__name__
    is_attention = name.startswith("_scaled_dot_product") and not name.endswith("backward")
    return (name in _COSTLY or is_attention) and not op.__name__.endswith("out")


class Products(torch_private.TorchDispatchMode):
    """Enter it for each run. A result that the block has edited in place is computed again.

    torch's own selective checkpoint raises an error for such a result.
    """

    def __init__(self, offloads: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._offloads, self._runs = offloads, 0
        self._results: dict[tuple[Any, int], Any] = {}
        self._by_memory: dict[int, tuple[Any, int]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        self._runs, self._calls = self._runs + 1, collections.Counter[Any]()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_costly(op):
            for tensor in torch_private.written_by(op, args, kwargs) if self._runs == 1 else ():
                if edited := self._by_memory.get(torch_private.storage_identity(tensor)):
                    self._results.pop(edited, None)
            return op(*args, **kwargs)
        self._calls[op] += 1
        if (key := (op, self._calls[op])) in self._results:
            return torch_private.map_leaves(_fetched, self._results.pop(key))
        result = op(*args, **kwargs)
        tensors = torch_private.tensor_leaves(result)
        # Attention with dropout must draw again, or what draws after it would get its numbers.
        draws = torch.Tag.nondeterministic_seeded in op.tags and any(
            type(arg) is float and arg > 0 for arg in (*args, kwargs.get("dropout_p"))
        )
        if self._runs == 1 and not draws and all(type(t) is torch.Tensor for t in tensors):
            self._by_memory |= {torch_private.storage_identity(t): key for t in tensors}
            self._results[key] = torch_private.map_leaves(self._kept, result)
        return result

    def _kept(self, value: Any) -> Any:
        return _Kept(value, self._offloads) if torch.is_tensor(value) else value


class _Kept:
    def __init__(self, tensor: torch.Tensor, offloads: bool) -> None:
        self.device = tensor.device
        self.values = tensor.detach().to("cpu" if offloads else self.device, non_blocking=True)


def _fetched(value: Any) -> Any:
    return value.values.to(value.device, non_blocking=True) if isinstance(value, _Kept) else value
