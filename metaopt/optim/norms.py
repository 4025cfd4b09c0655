"""Norms that stay accurate for large tensors."""

from collections.abc import Sequence

import torch

from metaopt import torch_private

_ROW = 4096


def squared_norms(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The sum of squares of each tensor, as one float64 vector on `device`."""
    if not tensors:
        return torch.zeros(0, dtype=torch.float64, device=device)
    if device.type == "cpu":
        norms = [_cpu_norm(tensor) for tensor in tensors]
    else:
        norms = torch_private.norms([tensor.to(widened(tensor.dtype)) for tensor in tensors])
    return torch.stack(norms).double().square_()


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to sum: a running sum in bfloat16 is 2% off after 512 terms."""
    return torch.promote_types(dtype, torch.float32)


def _cpu_norm(tensor: torch.Tensor) -> torch.Tensor:
    """On a CPU, torch's float32 norm of 10⁷ elements is off by 5e-4. Short rows cost no more."""
    dtype = widened(tensor.dtype)
    if tensor.numel() <= 4 * _ROW:
        return torch.linalg.vector_norm(tensor, dtype=dtype)  # type: ignore[no-any-return]
    flat = tensor.reshape(-1)
    end = len(flat) - len(flat) % _ROW
    rows = torch.linalg.vector_norm(flat[:end].view(-1, _ROW), dim=1, dtype=dtype)
    if end < len(flat):
        rows = torch.cat([rows, torch.linalg.vector_norm(flat[end:], dtype=dtype, keepdim=True)])
    return torch.linalg.vector_norm(rows)  # type: ignore[no-any-return]
