"""Moments as one byte each, with a scale for each block of a whole tensor.

A code is a root of the value's share of its block's largest: the fourth root of a mean, and the
eighth of a mean square. So a step between codes is 3% at the top, and a mean that is a hundred
million times smaller than its neighbour still has a code.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

BLOCK = 256


def has_eight_bit_state(groups: Iterable[Mapping[str, Any]]) -> bool:
    return any(group.get("state_dtype") == "int8" for group in groups)


def encode(moment: torch.Tensor, is_square: bool, threshold: float) -> tuple[torch.Tensor, ...]:
    """Codes in the moment's shape, and scales. A fraction above 1 − `threshold` is rounded up."""
    blocks = _in_blocks(moment)
    scales = (sizes := blocks.abs()).amax(1, keepdim=True)
    roots = sizes.div_(scales.clamp(min=torch.finfo(scales.dtype).tiny)).sqrt_().sqrt_()
    if is_square:  # It must not round to 0, since a step is divided by it.
        codes = roots.sqrt_().mul_(255).add_(threshold).clamp_(1, 255).to(torch.uint8)
    else:
        codes = roots.mul_(127).add_(threshold).clamp_(max=127).copysign_(blocks).to(torch.int8)
    return codes.view(-1)[: moment.numel()].view(moment.shape), scales.view(-1)


def decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    roots = _in_blocks(codes).to(scales.dtype)
    if codes.dtype is torch.uint8:
        shares = roots.div_(255).square_().square_().square_()
    else:
        shares = roots.div_(127).square().square_().copysign_(roots)
    return shares.mul_(scales[:, None]).view(-1)[: codes.numel()].view(codes.shape)


def _in_blocks(tensor: torch.Tensor) -> torch.Tensor:
    flat, short = tensor.reshape(-1), -tensor.numel() % BLOCK
    return (F.pad(flat, (0, short)) if short else flat).view(-1, BLOCK)
