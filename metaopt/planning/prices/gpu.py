"""Kernels and collectives on GPUs."""

from __future__ import annotations

from metaopt.comm.rehearsal import Collective
from metaopt.planning.devices import precision_of
from metaopt.planning.prices.base import KernelTime, Prices, Transit
from metaopt.planning.trace import Kernel


class GpuPrices(Prices):
    def kernel(self, kernel: Kernel, in_update: bool) -> KernelTime:
        hardware = self.hardware
        rates = hardware.attention_tflops if kernel.kind == "attention" else hardware.tflops
        computing = kernel.operations / (1e12 * rates.get(precision_of(kernel.dtype), 1.0))
        moving = kernel.bytes / (1e9 * hardware.memory_gb_per_second)
        launch = 1e-6 * hardware.launch_microseconds
        return KernelTime(launch, max(computing, moving))

    def collective(self, collective: Collective) -> Transit:
        hardware, nodes = self.hardware, self.nodes_of(collective)
        inside = 8e-9 * collective.sent / hardware.link_gbps + 1e-6 * hardware.link_microseconds
        if nodes == 1:
            return Transit(inside, False)
        sharers = self.ranks_per_node() * nodes / len(collective.ranks)
        between = 8e-9 * collective.sent * sharers / hardware.node_gbps
        return Transit(max(inside, between + 1e-6 * hardware.node_microseconds), True)
