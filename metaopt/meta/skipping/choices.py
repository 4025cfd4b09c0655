"""Notices a choice among positions, which padding can sway without getting a gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ALONG_LAST = {"topk": 2, "kthvalue": 2, "sort": 1, "argsort": 1}
"""With the place of their `dim` among their arguments."""
_OVER_ALL = {"max", "min", "amax", "amin", "argmax", "argmin", "median", "cumsum"}
_COUNTS = {"bincount", "histc"}


class Choices(TorchFunctionMode):
    """Routers with a capacity make them, and sparse attention, and a scale for a whole tensor."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.were_made = False
        self._columns, self._count, self._is_paused = columns, rows * columns, False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For experts, which sort their tokens only to group them."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_choice = name in _ALONG_LAST or name in _OVER_ALL or name in _COUNTS
        if is_choice and not self._is_paused and args and torch.is_tensor(args[0]):
            self.were_made |= name in _COUNTS or self._spans_positions(name, args, kwargs)
        return func(*args, **kwargs)

    def _spans_positions(self, name: str, args: Any, kwargs: Any) -> bool:
        x, place = args[0], _ALONG_LAST.get(name, 1)
        dim = kwargs.get("dim", args[place] if len(args) > place else None)
        if name in _ALONG_LAST and dim is None:
            dim = -1
        if dim is None:
            return bool(x.is_floating_point() and x.numel() >= self._count)
        if type(dim) is not int or not x.ndim:
            return False
        if name not in _ALONG_LAST:  # Along a row, these are a part of a softmax or of a scan.
            is_queue = name == "cumsum" and not x.is_floating_point() and x.ndim > 2
            return bool(is_queue or (x.shape[dim] >= self._count and dim % x.ndim == 0))
        is_within_token = len(x) == self._count and dim % x.ndim
        return x.shape[dim] in (self._columns, self._count) and not is_within_token
