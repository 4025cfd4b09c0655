"""Norms that stay accurate for large tensors."""

from collections.abc import Sequence

import torch

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator

_CHUNK = 2**18
_FEW = 2**12


def squared_norms(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The sum of squares of each tensor, as one float64 vector on `device`."""
    if not tensors or not is_accelerator(tensors[0].device):
        # For a small tensor, a call from Python costs more than the sum.
        small = {i: t for i, t in enumerate(tensors) if t.numel() <= _FEW and t.itemsize >= 4}
        squares = [0.0 if i in small else squared_norm(t) for i, t in enumerate(tensors)]
        result = torch.tensor(squares, dtype=torch.float64, device="cpu")
        if small:
            result[list(small)] = _at_once(list(small.values()))
        return result.to(device)
    # In float64 no square of a float32 overflows, so the sum tells whether all are finite.
    reals = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
    return _at_once(reals, torch.float64).to(device)


def _at_once(tensors: Sequence[torch.Tensor], dtype: torch.dtype | None = None) -> torch.Tensor:
    norms = torch_private.norms(tensors, dtype)
    return torch.stack(norms).double().square_()


def squared_norm(tensor: torch.Tensor) -> float:
    """For a CPU, where torch's float32 norm of 10⁷ elements is off by 5e-4 and this by 1e-6."""
    flat = tensor.reshape(-1)
    if flat.dtype.itemsize < 4:
        flat = flat.float()
    if flat.numel() > _CHUNK:
        return sum(torch.vdot(chunk, chunk).item().real for chunk in flat.split(_CHUNK))
    return torch.vdot(flat, flat).item().real


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to sum: a running sum in bfloat16 is 2% off after 512 terms."""
    return torch.promote_types(dtype, torch.float32)
