"""A small description of the devices and links of a cluster, by which a rehearsal is priced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Rates are those that large kernels and messages really reach, and are for one rank."""

    name: str
    device: Literal["cpu", "cuda"]
    memory_gb: float
    tflops: dict[str, float]
    """Of a large matrix product, in `"float32"`, `"half"` and, if there is one, `"float8"`."""
    peak_tflops: dict[str, float]
    """The same from the data sheet, against which `mfu` is measured."""
    attention_tflops: dict[str, float]
    """Of a long causal attention, forward and backward, as `operations_of` counts."""
    memory_gb_per_second: float
    """Read and written by an elementwise kernel."""
    launch_microseconds: float
    """The host's time for one operation."""
    link_gbps: float
    """Gbit/s that a rank can send to others in its node."""
    link_microseconds: float
    node_gbps: float
    """Gbit/s that all the ranks of a node together can send to other nodes."""
    node_microseconds: float
    host_gbps: float
    """Gbit/s between a device and the host's memory."""
