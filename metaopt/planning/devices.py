"""The GPUs that `--hardware` knows by name: their data sheets, and how much of those jobs reach."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

import torch

from metaopt.planning.hardware import Hardware


class Constants(NamedTuple):
    """What no data sheet says. `benchmarks/published_runs.py` fits them to published runs."""

    ampere_product: float
    """The share of the peak that a large product reaches in half precision."""
    hopper_product: float
    float8_product: float
    ampere_attention: float
    """The same for a long fused attention."""
    hopper_attention: float
    memory: float
    """The share of the memory's bandwidth that an elementwise kernel reaches."""
    link: float
    """The share of NVLink's bandwidth that NCCL reaches."""
    node: float
    """The same for a node's link to other nodes."""
    unhidden: float
    """The share of the shorter of a kernel's computing and moving that the longer does not hide."""
    unfused: float
    """The share of elementwise kernels, and of their bytes, that remains under `compile`."""
    contention: float
    """The seconds that kernels lose for each second in which a collective runs beside them."""


FITTED = Constants(
    ampere_product=0.727,
    hopper_product=0.616,
    float8_product=0.674,
    ampere_attention=0.299,
    hopper_attention=0.184,
    memory=0.842,
    link=0.792,
    node=0.911,
    unhidden=0.444,
    unfused=0.198,
    contention=0.254,
)

# Published runs say little about the following, so they are usual figures and are not fitted.
_FLOAT32_PRODUCT, _FLOAT32_ATTENTION, _HOST_LINK = 0.8, 0.5, 0.75
_LAUNCH_MICROSECONDS, _LINK_MICROSECONDS, _NODE_MICROSECONDS = 6.0, 1.0, 5.0


class DataSheet(NamedTuple):
    """NVIDIA's figures for the SXM part in a DGX node. Products are dense, and links one way."""

    generation: Literal["ampere", "hopper"]
    memory_gb: float
    """As CUDA reports it."""
    tflops: dict[str, float]
    memory_gb_per_second: float
    link_gbps: float
    node_gbps: float
    host_gbps: float


_A100 = {"float32": 19.5, "half": 312.0}
_H100 = {"float32": 67.0, "half": 989.0, "float8": 1979.0}
SHEETS = {
    "a100-40gb": DataSheet("ampere", 42.3, _A100, 1555, 2400, 1600, 256),
    "a100-80gb": DataSheet("ampere", 85.0, _A100, 2039, 2400, 1600, 256),
    "h100": DataSheet("hopper", 85.0, _H100, 3350, 3600, 3200, 512),
    "h200": DataSheet("hopper", 150.0, _H100, 4800, 3600, 3200, 512),
}
NAMES = tuple(SHEETS)

_PEAKS = {
    r"\bMIG\b": {},  # A slice of a GPU has only a part of its peak.
    r"\bH[12]00 NVL\b": {"float32": 60.0, "half": 835.0, "float8": 1671.0},
    r"\bH100 PCIe\b": {"float32": 51.0, "half": 756.0, "float8": 1513.0},
    r"\b(H100|H200|GH200)\b": _H100,
    r"\bA[18]00\b": _A100,
    r"\bB200\b": {"half": 2250.0, "float8": 4500.0},
    r"\bL40S\b": {"float32": 91.6, "half": 362.0, "float8": 733.0},
    r"\bL4\b": {"float32": 30.3, "half": 121.0, "float8": 242.0},
    r"\bV100-SXM2\b": {"float32": 15.7, "half": 125.0},
    r"\bV100-PCIE\b": {"float32": 14.0, "half": 112.0},
    r"\bT4\b": {"float32": 8.1, "half": 65.0},
}
"""In TFLOP/s, for the first pattern that matches `torch.cuda.get_device_name()`."""


def hardware_named(name: str) -> Hardware:
    return hardware_of(name, SHEETS[name], FITTED)


def hardware_of(name: str, sheet: DataSheet, constants: Constants) -> Hardware:
    product, attention = {
        "ampere": (constants.ampere_product, constants.ampere_attention),
        "hopper": (constants.hopper_product, constants.hopper_attention),
    }[sheet.generation]
    products = {"float32": _FLOAT32_PRODUCT, "half": product, "float8": constants.float8_product}
    attentions = {"float32": _FLOAT32_ATTENTION, "half": attention}
    return Hardware(
        name=name,
        device="cuda",
        memory_gb=sheet.memory_gb,
        tflops={key: products[key] * peak for key, peak in sheet.tflops.items()},
        peak_tflops=dict(sheet.tflops),
        attention_tflops={key: share * sheet.tflops[key] for key, share in attentions.items()},
        memory_gb_per_second=constants.memory * sheet.memory_gb_per_second,
        launch_microseconds=_LAUNCH_MICROSECONDS,
        link_gbps=constants.link * sheet.link_gbps,
        link_microseconds=_LINK_MICROSECONDS,
        node_gbps=constants.node * sheet.node_gbps,
        node_microseconds=_NODE_MICROSECONDS,
        host_gbps=_HOST_LINK * sheet.host_gbps,
    )


def precision_of(dtype: torch.dtype) -> str:
    """The key of `Hardware.tflops` for products in this dtype."""
    return {1: "float8", 2: "half"}.get(dtype.itemsize, "float32")


def peak_flops(device_name: str, dtype: torch.dtype) -> float | None:
    """Operations a second by the data sheet, for the GPU that CUDA calls so, if it is known."""
    found = (peaks for pattern, peaks in _PEAKS.items() if re.search(pattern, device_name))
    tflops = next(found, {}).get(precision_of(dtype))
    return tflops and 1e12 * tflops
