"""Has a model's forward run in half precision."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from metaopt.plugin import (
    HalfWeights,
    WrappedForward,
    entry_points,
    labels_of,
    map_tensors,
    modules_in,
    own_methods,
    substituted,
    tensors_in,
)

_NORMS = (
    nn.LayerNorm,
    nn.RMSNorm,
    nn.GroupNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
)


def cast_forwards(
    model: nn.Module,
    device_type: str,
    half: torch.dtype,
    keep_fp32: Collection[str],
    half_weights: HalfWeights | None,
) -> None:
    """Call it while the parameters still have their own dtypes."""

    def full_dtype(module: nn.Module) -> torch.dtype:
        """That of its outputs, were it not for half precision."""
        dtypes = [p.dtype for p in module.parameters() if p.is_floating_point()]
        uniform = dtypes and (half_weights or all(dtype.itemsize == 2 for dtype in dtypes))
        return dtypes[0] if uniform else torch.float32

    spared = set(half_weights.spared_modules(model) if half_weights else ())
    halved = set(half_weights.parameters(model) if half_weights else ())
    for name, module in modules_in(model).items():
        if module in spared or not labels_of(name, type(module)).isdisjoint(keep_fp32):
            for entry in entry_points(module):
                _FullPrecision(entry, device_type, half, full_dtype(entry))
        elif not halved.isdisjoint(module.parameters(recurse=False)):
            # Inputs and buffers keep their precision, so float32 may meet these weights.
            is_torchs = type(module).forward.__module__.startswith("torch.nn.")
            kind = _HalfInputs if is_torchs and not isinstance(module, _NORMS) else _WideWeights
            if entry_points(module) == [module]:
                kind(module, device_type, half, half)
    for entry in entry_points(model):
        for method in ("forward", *own_methods(entry)):
            _Autocast(entry, device_type, half, full_dtype(entry), method)


class _InPrecision(WrappedForward):
    slot, toggle = "precision", "amp"

    def __init__(
        self,
        module: nn.Module,
        device_type: str,
        half: torch.dtype,
        full: torch.dtype,
        method: str = "forward",
    ) -> None:
        super().__init__(module, method)
        self.device_type, self.half, self.full = device_type, half, full

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        is_half = tensor.dtype == self.half and not isinstance(tensor, nn.Parameter)
        return tensor.to(self.full) if is_half else tensor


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


class _WideWeights(_InPrecision):
    """Autocast would not narrow these inputs, which may be timesteps or positions.

    It casts matrices itself, so only scales and biases have to match the inputs.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dtypes = [t.dtype for t in tensors_in((args, kwargs)) if t.is_floating_point()]
        dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=self.half)
        widened = {
            name: p.to(dtype)
            for name, p in self.module.named_parameters(recurse=False)
            if p.dtype == self.half and (p.ndim <= 1 or isinstance(self.module, _NORMS))
        }
        with substituted(self.module, widened):
            return self.__wrapped__(*args, **kwargs)


class _HalfInputs(_InPrecision):
    """For torch's own layers. Autocast narrows the inputs of most, and the rest need one dtype."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Attention checks whether its inputs are one tensor. Not every Dynamo can trace `id`.
        halves: list[tuple[torch.Tensor, torch.Tensor]] = []

        def narrow(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            for original, half in halves:
                if original is tensor:
                    return half
            halves.append((tensor, tensor.to(self.half)))
            return halves[-1][1]

        args, kwargs = map_tensors(narrow, (args, kwargs))
        return self.__wrapped__(*args, **kwargs)
