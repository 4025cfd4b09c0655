"""The seconds that kernels and collectives take on given hardware."""

from __future__ import annotations

from metaopt.planning.hardware import Hardware
from metaopt.planning.prices.base import KernelTime, Prices, Setting, Transit
from metaopt.planning.prices.cpu import CpuPrices
from metaopt.planning.prices.gpu import GpuPrices

__all__ = ["KernelTime", "Prices", "Setting", "Transit", "prices_for"]


def prices_for(hardware: Hardware, setting: Setting) -> Prices:
    hardware.check_links(setting.hosts)
    return (CpuPrices if hardware.device == "cpu" else GpuPrices)(hardware, setting)
