"""Reads the quantised weights of bitsandbytes and torchao as floating-point ones."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn


def describes_weight(layer: nn.Module, key: str) -> bool:
    """Whether this entry of a layer's state dict only says how to read its quantised weight."""
    is_of_8_bits = key in ("SCB", "weight_format") and _is_of_8_bits(layer)
    return is_of_8_bits or (key.startswith("weight.") and _state_of_4_bits(layer) is not None)


def dequantised(layer: Any, key: str, whole: Any) -> torch.Tensor:
    """`whole` is a copy of the layer's tensor of that name. If it is not quantised, it stays."""
    if key == "weight" and (state := _state_of_4_bits(layer)) is not None:
        return sys.modules["bitsandbytes"].functional.dequantize_4bit(whole, state)  # type: ignore[no-any-return]
    if key == "weight" and _is_of_8_bits(layer):
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        return whole.float().mul_(scales[:, None] / 127)  # type: ignore[no-any-return]
    return whole.dequantize() if hasattr(whole, "__tensor_flatten__") else whole  # type: ignore[no-any-return]


def _state_of_4_bits(layer: nn.Module) -> Any:
    return getattr(getattr(layer, "weight", None), "quant_state", None)


def _is_of_8_bits(layer: Any) -> bool:
    return hasattr(getattr(layer, "weight", None), "SCB") and not layer.weight.is_floating_point()
