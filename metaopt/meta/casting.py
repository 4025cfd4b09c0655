"""Has a model's forward run in half precision."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from metaopt.model.forward import WrappedForward, entry_points, labels_of, map_tensors
from metaopt.parameters.master_weights import Halving
from metaopt.parameters.table import names_in, plain_name


def cast_forwards(
    model: nn.Module,
    device_type: str,
    half: torch.dtype,
    keep_fp32: Collection[str],
    halving: Halving,
) -> None:
    names = names_in(model)
    former = {p: halving.former_dtypes.get(name, p.dtype) for p, name in names.items()}

    def full_dtype(module: nn.Module) -> torch.dtype:
        """That of its outputs, were it not for half precision."""
        dtypes = [former[p] for p in module.parameters() if p.is_floating_point()]
        uniform = dtypes and (halving.wanted or all(dtype.itemsize == 2 for dtype in dtypes))
        return dtypes[0] if uniform else torch.float32

    spared = set(halving.wanted.spared_modules(model) if halving.wanted else ())
    for name, module in model.named_modules():
        if module in spared or not labels_of(plain_name(name), type(module)).isdisjoint(keep_fp32):
            for entry in entry_points(module):
                _FullPrecision(entry, device_type, half, full_dtype(entry))
        elif any(names[p] in halving.former_dtypes for p in module.parameters(recurse=False)):
            # Buffers keep their precision, so an activation may have become float32 on its way.
            for entry in entry_points(module):
                _HalfInputs(entry, device_type, half, half)
    for entry in entry_points(model):
        _Autocast(entry, device_type, half, full_dtype(entry))


class _InPrecision(WrappedForward):
    def __init__(
        self, module: nn.Module, device_type: str, half: torch.dtype, full: torch.dtype
    ) -> None:
        super().__init__(module)
        self.device_type, self.half, self.full = device_type, half, full

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.full) if tensor.dtype == self.half else tensor


class _Autocast(_InPrecision):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device_type, self.half):
            output = self.__wrapped__(*args, **kwargs)
        return map_tensors(self.widen, output)


class _FullPrecision(_InPrecision):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(self.widen, (args, kwargs))
        with torch.autocast(self.device_type, enabled=False):
            return self.__wrapped__(*args, **kwargs)


class _HalfInputs(_InPrecision):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        halves: dict[int, torch.Tensor] = {}  # Attention looks at whether its inputs are one.

        def narrow(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point() and id(tensor) not in halves:
                halves[id(tensor)] = tensor.to(self.half)
            return halves.get(id(tensor), tensor)

        args, kwargs = map_tensors(narrow, (args, kwargs))
        return self.__wrapped__(*args, **kwargs)
