"""What a rank's device has to offer."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import torch

_FAST_ON_CPU = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def fast_half_dtypes(device: torch.device) -> frozenset[torch.dtype]:
    """Those in which it multiplies matrices faster than in float32. A planned GPU has both."""
    if device.type != "cuda":
        features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        return frozenset(d for d, names in _FAST_ON_CPU.items() if any(map(features.get, names)))
    major = torch.cuda.get_device_capability(device)[0] if torch.cuda.is_available() else 8
    return frozenset(d for d, since in ((torch.float16, 7), (torch.bfloat16, 8)) if major >= since)


def memory_of(device: torch.device, ranks_on_host: int) -> int:
    """Bytes for one rank, or 0 if that is unknown. Not what is free, which differs between runs."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return 0
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits) // ranks_on_host
