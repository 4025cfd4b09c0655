"""Measures a job's devices and links. All ranks work at once, as they do in training."""

from __future__ import annotations

import mmap
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from metaopt.cluster import Cluster
from metaopt.comm.group import Group
from metaopt.planning.devices import peak_flops, precision_of
from metaopt.planning.hardware import Hardware
from metaopt.plugin.hardware import fast_half_dtypes, memory_of

ROUNDS, ROUND_SECONDS = 7, 0.05
"""A figure is the median of so many rounds, each of which repeats its work for about so long."""
ENOUGH_SECONDS = 0.01
"""Work grows until it takes this long, so that slow and fast hardware are both measured soon."""

_LARGE_BYTES = {"cpu": 64 << 20, "cuda": 256 << 20}
"""A tensor of this size is too large for the caches."""
_SMALL_OPERATIONS = 100


class Work(NamedTuple):
    amount: float
    """Operations, bytes or bits, as the rate that is wanted counts them."""
    run: Callable[[], object]


def measure_hardware(cluster: Cluster) -> Hardware:
    """Collective. The slowest rank sets each figure. All hosts must have equally many ranks."""
    device, clock = cluster.device, _Clock(cluster)
    on_gpu, ranks_on_host = device.type == "cuda", cluster.hosts.count(cluster.hosts[0])
    name = (
        torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()}-thread CPUs"
    )
    own = (name, memory_of(device, ranks_on_host), fast_half_dtypes(device))
    names, memories, fast = zip(*cluster.everyone.gather_objects(own), strict=True)
    has_only_float16 = frozenset.intersection(*fast) == {torch.float16}
    dtypes = (torch.float32, torch.float16 if has_only_float16 else torch.bfloat16)

    # Other work on a host, such as a job's own start, can only slow a figure. So the device is
    # measured before the links and after them, and the faster figure counts.
    before, figures = _device_rates(device, dtypes, clock), _links(cluster, clock)
    rates = {k: max(rate, before[k]) for k, rate in _device_rates(device, dtypes, clock).items()}
    products, attention = (
        {precision_of(d): _rounded(rates.pop(f"{kind} {d}") / 1e12) for d in dtypes}
        for kind in ("product", "attention")
    )
    peaks = {precision_of(d): (peak_flops(names[0], d) or 0.0) / 1e12 for d in dtypes}
    figures |= {"memory_gb": min(memories) / 1e9, "launch_microseconds": 1e6 / rates.pop("launch")}
    figures |= {field: rate / 1e9 for field, rate in rates.items()}
    rounded: dict[str, Any] = {key: _rounded(value) for key, value in figures.items()}
    return Hardware(
        name=names[0],
        device="cuda" if on_gpu else "cpu",
        tflops=products,
        # Under TF32, a float32 product is faster than the data sheet's float32.
        peak_tflops={
            k: peak for k, peak in peaks.items() if peak >= max(products[k], attention[k])
        },
        attention_tflops=attention,
        **rounded,
    )


def _device_rates(
    device: torch.device, dtypes: Sequence[torch.dtype], clock: _Clock
) -> dict[str, float]:
    """Collective. Operations, bytes or bits for each second."""
    rates = {}
    for dtype in dtypes:
        products = (_product(2**power, dtype, device) for power in range(8, 14))
        attentions = (_attention(2**power, dtype, device) for power in range(8))
        rates[f"product {dtype}"] = clock.rate_of_growing(products)
        rates[f"attention {dtype}"] = clock.rate_of_growing(attentions)
    rates["launch"] = clock.rate(_small_operations(device))
    rates["memory_gb_per_second"] = clock.rate(_addition(device))
    if device.type == "cuda":
        return rates | {"host_gbps": clock.rate(_copy_to_host(device))}
    return rates | {"fresh_memory_gb_per_second": clock.rate(_first_touch())}


def _links(cluster: Cluster, clock: _Clock) -> dict[str, float]:
    """Collective. A link that this job does not cross is left out."""
    hosts, groups, device = cluster.hosts, cluster.process_groups, cluster.device
    nodes = [[r for r, host in enumerate(hosts) if host == own] for own in dict.fromkeys(hosts)]
    sizes = [2**power for power in range(18, _LARGE_BYTES[device.type].bit_length())]
    figures = {}
    if len(nodes) > 1:
        # Ranks in the same place on each node form a group, and all groups share a node's link.
        across = groups.private(list(zip(*nodes, strict=True)), device, bulky=True)
        work = clock.grown(_sharded_sum(across, size) for size in sizes)
        figures["node_gbps"] = len(nodes[0]) * clock.rate(work) / 1e9
        figures["node_microseconds"] = 1e6 / clock.rate(_hops(across))
        if device.type == "cpu":
            figures["socket_gbps"] = clock.rate(work, time.process_time) / 1e9
    if len(nodes[0]) > 1:
        inside = groups.private(nodes, device, bulky=True)
        figures["link_gbps"] = clock.rate_of_growing(_sharded_sum(inside, n) for n in sizes) / 1e9
        figures["link_microseconds"] = 1e6 / clock.rate(_hops(inside))
        if device.type == "cpu":
            plain = groups.private(nodes, device)
            figures["socket_gbps"] = clock.rate_of_growing(_sum(plain, n) for n in sizes) / 1e9
    return figures


class _Clock:
    """Its methods are collective, and give all ranks the same result."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def rate(self, work: Work, now: Callable[[], float] = time.perf_counter) -> float:
        """Its amount for each second that passes on `now`."""
        repeats = max(round(ROUND_SECONDS / self._estimate(work)), 1)
        rounds = [self._seconds(work, repeats, now) for _ in range(ROUNDS)]
        return work.amount * repeats / statistics.median(rounds)

    def grown(self, works: Iterable[Work]) -> Work:
        """The first that takes long enough, or else the last."""
        for work in works:
            if self._estimate(work) >= ENOUGH_SECONDS:
                break
        return work

    def rate_of_growing(self, works: Iterable[Work]) -> float:
        return self.rate(self.grown(works))

    def _estimate(self, work: Work) -> float:
        """A first run also loads kernels, touches memory and connects ranks."""
        return min(self._seconds(work, 1, time.perf_counter) for _ in range(3))

    def _seconds(self, work: Work, repeats: int, now: Callable[[], float]) -> float:
        cluster = self._cluster
        cluster.barrier()
        start = now()
        for _ in range(repeats):
            work.run()
        if cluster.device.type == "cuda":
            torch.cuda.synchronize(cluster.device)
        return cluster.everyone.largest([max(round(1e9 * (now() - start)), 1)])[0] / 1e9


def _product(size: int, dtype: torch.dtype, device: torch.device) -> Work:
    # A GPU draws less power for zeros, and would run faster than it does in training.
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=device)
    return Work(2 * size**3, partial(torch.mm, left, right.T, out=out))


def _attention(heads: int, dtype: torch.dtype, device: torch.device) -> Work:
    """A CPU needs too long for a long causal one. With no mask, a short one has the same rate."""
    is_causal = device.type == "cuda"
    length, width = (4096, 128) if is_causal else (512, 64)
    *inputs, gradient = torch.randn(4, 1, heads, length, width, dtype=dtype, device=device)
    query, key, value = (each.detach().requires_grad_() for each in inputs)

    def run() -> None:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
        torch.autograd.grad(output, (query, key, value), gradient)

    return Work(12 * heads * length**2 * width / (2 if is_causal else 1), run)


def _addition(device: torch.device) -> Work:
    tensors = torch.ones(3, _LARGE_BYTES[device.type] // 4, device=device)
    return Work(tensors.nbytes, partial(torch.add, tensors[0], tensors[1], out=tensors[2]))


def _first_touch() -> Work:
    """Memory that comes fresh from the system has a page fault for each page."""
    size = _LARGE_BYTES["cpu"]

    def run() -> None:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        torch.frombuffer(pages, dtype=torch.uint8).fill_(1)

    return Work(size, run)


def _small_operations(device: torch.device) -> Work:
    """Each has its share of Python and of autograd, and a second operation in backward."""
    layers = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(_SMALL_OPERATIONS // 2)))
    value = torch.ones((), device=device, requires_grad=True)
    return Work(_SMALL_OPERATIONS, lambda: torch.autograd.grad(layers(value), value))


def _copy_to_host(device: torch.device) -> Work:
    source = torch.ones(_LARGE_BYTES["cuda"] // 4, device=device)
    target = torch.empty_like(source, device="cpu", pin_memory=True)
    return Work(8 * source.nbytes, partial(target.copy_, source, non_blocking=True))


def _sharded_sum(group: Group, size: int) -> Work:
    """A reduce-scatter and an all-gather of `size` bytes, as for a bucket of gradients."""
    share = size // 4 // group.size
    flat = group.scratch.keep(share * group.size, torch.float32, group.device).zero_()
    bounds = [share * rank for rank in range(group.size + 1)]

    def run() -> None:
        group.start_reduce_scatter(flat, bounds).wait()
        group.start_all_gather([flat], bounds).wait()

    return Work(_bits_to_sum(flat, group), run)


def _sum(group: Group, size: int) -> Work:
    flat = torch.zeros(size // 4, device=group.device)
    return Work(_bits_to_sum(flat, group), partial(group.all_reduce, flat))


def _bits_to_sum(flat: torch.Tensor, group: Group) -> float:
    return 8 * 2 * flat.nbytes * (1 - 1 / group.size)


def _hops(group: Group) -> Work:
    """A sum of a few numbers goes round the ring twice."""
    return Work(2 * (group.size - 1), _sum(group, 4 * group.size).run)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
