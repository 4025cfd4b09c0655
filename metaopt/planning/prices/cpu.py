"""Kernels and collectives on CPUs, where one core launches, computes and copies in turn."""

from __future__ import annotations

import math

import torch

from metaopt.comm.rehearsal import Collective
from metaopt.planning.devices import precision_of
from metaopt.planning.prices.base import KernelTime, Prices, Transit
from metaopt.planning.trace import Kernel

_FRESH_SHARES = {32 << 20: 1.0, 8 << 20: 0.5}
"""From each size on, the share of an allocation that glibc takes fresh from the system. It maps
the largest anew each time, and gives back the top of its heap when large ones are freed there."""
_COLD_LAUNCH = 4
"""A launch takes so many times as long as in a tight loop, since kernels empty the caches."""
_KEY_BLOCK = 512
"""Causal attention skips keys only in whole blocks of so many."""

_OPERATIONS_PER_ELEMENT = {
    name: operations
    for operations, names in {
        25: "silu silu_backward sigmoid gelu rsqrt native_layer_norm _log_softmax_backward_data",
        40: "sqrt _softmax _safe_softmax _log_softmax native_layer_norm_backward _fused_adamw",
        60: "exp log erf gelu_backward where masked_fill index_put _index_put_impl",
        100: "sin cos",
        200: "tanh",
        500: "bernoulli native_dropout uniform normal",
        800: "topk",
        4000: "sort",
    }.items()
    for name in (name.strip("_") for name in names.split())
}
"""Kernels that arithmetic limits, with the operations of a float32 product that take as long."""


class CpuPrices(Prices):
    def kernel(self, kernel: Kernel, in_update: bool) -> KernelTime:
        seconds = 1e-6 * _COLD_LAUNCH * self.hardware.launch_microseconds
        seconds += self._page_faults(kernel)
        if kernel.kind == "other":
            seconds += max(self._moving(kernel), self._arithmetic(kernel))
        elif kernel.kind != "view":  # A product packs its operands, and then multiplies.
            seconds += self._moving(kernel) + self._multiplying(kernel)
        return KernelTime(0.0, seconds)

    def collective(self, collective: Collective) -> Transit:
        hardware, nodes, bits = self.hardware, self.nodes_of(collective), 8 * collective.sent
        size = len(collective.ranks)
        hops = 2 * (size - 1) if collective.kind == "all_reduce" else 1
        in_sockets = _seconds(bits, hardware.socket_gbps or hardware.link_gbps)
        if nodes == 1:  # The ranks' own cores do the copying, so none of it is hidden.
            copying = _seconds(bits, hardware.link_gbps) if collective.bulky else in_sockets
            return Transit(0.0, False, copying + 1e-6 * hops * hardware.link_microseconds)
        crossing = bits
        if collective.bulky:  # Through relays, each chunk crosses to each other node once.
            crossing *= (1 - 1 / nodes) / (1 - 1 / size)
        elif collective.kind not in ("all_reduce", "broadcast", "send"):  # Straight to each rank.
            crossing *= size / nodes * (size - size / nodes) / (size - 1)
        groups_on_node = self.ranks_per_node() * nodes / size
        latency = 1e-6 * hops * max(hardware.node_microseconds, hardware.link_microseconds)
        seconds = _seconds(crossing * groups_on_node, hardware.node_gbps) + latency
        return Transit(seconds, True, in_sockets)

    def _moving(self, kernel: Kernel) -> float:
        return _seconds(kernel.bytes, self.hardware.memory_gb_per_second)

    def _multiplying(self, kernel: Kernel) -> float:
        rates, operations = self.hardware.tflops, kernel.operations
        if kernel.kind == "attention":
            rates, operations = self.hardware.attention_tflops, _with_masked_scores(kernel)
        return operations / (1e12 * rates.get(precision_of(kernel.dtype), rates["float32"]))

    def _arithmetic(self, kernel: Kernel) -> float:
        operations = _OPERATIONS_PER_ELEMENT.get(kernel.name.removeprefix("_foreach").strip("_"), 0)
        is_list = kernel.name.startswith("_foreach")
        elements = sum(map(torch.Size.numel, kernel.shapes)) if is_list else _largest(kernel)
        return operations * elements / (1e12 * self.hardware.tflops["float32"])

    def _page_faults(self, kernel: Kernel) -> float:
        fresh = _fresh_bytes(kernel.new_bytes)
        if fresh and kernel.name.startswith("_foreach"):  # It allocates one tensor for each.
            sizes = [shape.numel() * kernel.dtype.itemsize for shape in kernel.shapes]
            fresh = kernel.new_bytes * sum(map(_fresh_bytes, sizes)) / sum(sizes)
        return _seconds(fresh, self.hardware.fresh_memory_gb_per_second)


def _seconds(amount: float, billions_per_second: float) -> float:
    """A cost whose rate the hardware's description leaves out is not counted."""
    return amount / (1e9 * billions_per_second) if billions_per_second else 0.0


def _fresh_bytes(size: float) -> float:
    return size * next((share for least, share in _FRESH_SHARES.items() if size >= least), 0.0)


def _largest(kernel: Kernel) -> int:
    return max(map(torch.Size.numel, kernel.shapes), default=0)


def _with_masked_scores(attention: Kernel) -> float:
    """Its operations, with those for the scores that it computes only to mask them."""
    is_backward = "backward" in attention.name
    query, key = attention.shapes[is_backward : is_backward + 2]
    unmasked = 4.0 * query.numel() * key[-2] * (1 + is_backward)
    blocks = math.ceil(key[-2] / _KEY_BLOCK)
    return max(attention.operations, unmasked * (blocks + 1) / (2 * blocks))
