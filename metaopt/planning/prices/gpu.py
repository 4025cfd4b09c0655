"""Kernels on GPUs by a roofline, and collectives as NCCL runs them."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass

from metaopt.comm.rehearsal import Collective
from metaopt.planning.devices import FITTED, Constants, precision_of
from metaopt.planning.prices.base import KernelTime, Prices, Transit
from metaopt.planning.trace import Kernel

_SHORTEST_KERNEL, _SHORTEST_COLLECTIVE = 2e-6, 10e-6
"""Seconds on the device."""
_VIEW_LAUNCH = 1 / 3
"""The host's time for a view, as a share of that for a kernel."""

_STAYS_WHOLE = re.compile(r"softmax|loss|norm|gelu|embedding|index|sort|foreach|split|chunk|_$")
"""Kernels that are fused already, or that run outside the blocks, which alone are compiled."""

_OF_OPTIMIZER = re.compile(r"_fused_|_foreach_(?!norm|copy)|(mul|add|div|lerp)_$")
"""The kernels of an update that `offload` moves to the host. Norms and casts stay on the GPU."""
_CROSSING = {"_foreach_addcdiv_": 8 / 16, "_fused_adam_": 8 / 28, "_fused_adamw_": 8 / 28}
"""For the kernel that writes a weight: the bytes of it and its gradient, over all that it moves."""
_HOST_MEMORY_OF_NODE, _HOST_MEMORY_OF_RANK = 200e9, 50e9
"""Bytes a second that a server's cores reach, and the most for one process. Both are assumed."""


@dataclass(frozen=True)
class GpuPrices(Prices):
    constants: Constants = FITTED

    def kernel(self, kernel: Kernel, in_update: bool) -> KernelTime:
        launch = 1e-6 * self.hardware.launch_microseconds
        is_compiled = not in_update and "compile" in self.setting.toggles
        if kernel.kind == "view":
            return KernelTime(0.0 if is_compiled else _VIEW_LAUNCH * launch, 0.0)
        if in_update and self.setting.offload and _OF_OPTIMIZER.search(kernel.name):
            return KernelTime(launch, self._on_host(kernel))
        is_fused = is_compiled and kernel.kind == "other" and _is_fusible(kernel.name)
        if is_fused and "float8" in self.setting.toggles and _may_cast_to_float8(kernel):
            return KernelTime(0.0, 0.0)  # The product pays for its casts, as they are when fused.
        share = self.constants.unfused if is_fused else 1.0
        casts = self._casts(kernel) if is_compiled else 0.0
        return KernelTime(share * launch, share * self._on_device(kernel) + casts)

    def _casts(self, kernel: Kernel) -> float:
        """To float8: 6 bytes to read an element twice and write it twice, for two products."""
        if kernel.kind != "product" or precision_of(kernel.dtype) != "float8":
            return 0.0
        elements = sum(shape.numel() for shape in kernel.shapes)
        return 3 * elements / (1e9 * self.hardware.memory_gb_per_second)

    def _on_device(self, kernel: Kernel) -> float:
        """A roofline with a round corner, so that small and thin products fall short of it."""
        hardware = self.hardware
        moving = kernel.bytes / (1e9 * hardware.memory_gb_per_second)
        if not kernel.operations:
            return _SHORTEST_KERNEL + moving
        rates = hardware.attention_tflops if kernel.kind == "attention" else hardware.tflops
        rate = rates.get(precision_of(kernel.dtype)) or max(rates.values())
        shorter, longer = sorted((moving, kernel.operations / (1e12 * rate)))
        return _SHORTEST_KERNEL + longer + self.constants.unhidden * shorter

    def _on_host(self, kernel: Kernel) -> float:
        """The GPU waits for the host's update, and for the copies before and after it."""
        rate = min(_HOST_MEMORY_OF_NODE / self._ranks_per_node, _HOST_MEMORY_OF_RANK)
        crossing = kernel.bytes * _CROSSING.get(kernel.name, 0.0)
        link = self.hardware.host_gbps
        return kernel.bytes / rate + (link and _seconds(crossing, link))

    def collective(self, collective: Collective) -> Transit:
        hardware, ranks, nodes = self.hardware, len(collective.ranks), self.nodes_of(collective)
        if ranks == 1:
            return Transit(0.0, False)
        neighbours = ranks / nodes  # The ranks of the collective on one node.
        if collective.kind == "all_to_all":
            inside = collective.bytes * (neighbours - 1) / ranks
            outside = collective.bytes * (ranks - neighbours) / ranks
        else:  # NCCL lays its rings so that each neighbour carries a share of what leaves a node.
            inside, outside = collective.sent * (neighbours > 1), collective.sent / neighbours
        seconds = _seconds(inside, hardware.link_gbps) if inside else 0.0
        if nodes > 1:
            seconds = max(seconds, _seconds(outside, hardware.node_gbps / self._ranks_per_node))
        near, far = _hops(collective.kind, neighbours, nodes)
        latency = 1e-6 * (near * hardware.link_microseconds + far * hardware.node_microseconds)
        lost = self.constants.contention * seconds
        return Transit(_SHORTEST_COLLECTIVE + latency + seconds, nodes > 1, lost)

    @functools.cached_property
    def _ranks_per_node(self) -> int:
        return self.ranks_per_node()


@functools.cache
def _is_fusible(name: str) -> bool:
    return not _STAYS_WHOLE.search(name)


def _may_cast_to_float8(kernel: Kernel) -> bool:
    """torchao finds a tensor's largest value, and then scales and clamps it in float32."""
    return kernel.name in ("abs", "max", "amax", "_to_copy") or kernel.dtype.itemsize != 2


def _hops(kind: str, neighbours: float, nodes: int) -> tuple[float, float]:
    """How often a message waits out the latency inside a node, and that between nodes."""
    if kind in ("send", "all_to_all"):
        return nodes == 1, nodes > 1
    if kind == "all_reduce":  # A small one goes up a tree of nodes, and down again.
        return 2 * (neighbours - 1), 2 * math.log2(nodes)
    return (neighbours - 1) * nodes, nodes - 1


def _seconds(size: float, gbps: float) -> float:
    return 8e-9 * size / gbps
