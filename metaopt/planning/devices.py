"""The GPUs that `--hardware` knows by name."""

from __future__ import annotations

from typing import NamedTuple

import torch

from metaopt.planning.hardware import Hardware


class _DataSheet(NamedTuple):
    """NVIDIA's figures for the SXM part in a DGX node. Products are dense."""

    memory_gb: float
    tflops: dict[str, float]
    memory_gb_per_second: float
    link_gbps: float
    node_gbps: float
    host_gbps: float


_AMPERE = {"float32": 19.5, "half": 312.0}
_HOPPER = {"float32": 67.0, "half": 989.0, "float8": 1979.0}
_SHEETS = {
    "a100-40gb": _DataSheet(42.4, _AMPERE, 1555, 2400, 1600, 256),
    "a100-80gb": _DataSheet(85.0, _AMPERE, 2039, 2400, 1600, 256),
    "h100": _DataSheet(85.0, _HOPPER, 3350, 3600, 3200, 512),
    "h200": _DataSheet(150.0, _HOPPER, 4800, 3600, 3200, 512),
}
NAMES = tuple(_SHEETS)


def hardware_named(name: str) -> Hardware:
    sheet = _SHEETS[name]
    return Hardware(
        name=name,
        device="cuda",
        memory_gb=sheet.memory_gb,
        tflops={key: 0.7 * peak for key, peak in sheet.tflops.items()},
        peak_tflops=sheet.tflops,
        attention_tflops={key: 0.4 * peak for key, peak in sheet.tflops.items()},
        memory_gb_per_second=0.8 * sheet.memory_gb_per_second,
        launch_microseconds=5,
        link_gbps=0.8 * sheet.link_gbps,
        link_microseconds=2,
        node_gbps=sheet.node_gbps,
        node_microseconds=10,
        host_gbps=0.8 * sheet.host_gbps,
    )


def precision_of(dtype: torch.dtype) -> str:
    """The key of `Hardware.tflops` for products in this dtype."""
    return {1: "float8", 2: "half"}.get(dtype.itemsize, "float32")


def peak_flops(device_name: str, dtype: torch.dtype) -> float | None:
    """Operations a second by the data sheet, for the GPU that CUDA calls so, if it is known."""
    found = (sheet for name, sheet in _SHEETS.items() if name[:4] in device_name.lower())
    tflops = next((sheet.tflops.get(precision_of(dtype)) for sheet in found), None)
    return tflops and 1e12 * tflops
