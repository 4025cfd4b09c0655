"""Physical properties of the GPUs' prices, and the figures of their data sheets."""

import dataclasses
import random

import pytest
import torch

from metaopt.comm.rehearsal import Collective
from metaopt.planning.devices import NAMES, SHEETS, hardware_named, peak_flops
from metaopt.planning.prices import Setting, prices_for
from metaopt.planning.trace import Kernel

HOSTS = [str(rank // 8) for rank in range(64)]
NODE, ACROSS, EVERYONE = tuple(range(8)), tuple(range(0, 64, 8)), tuple(range(64))
KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")


def prices(name="h100", *toggles, offload=False, **changes):
    hardware = dataclasses.replace(hardware_named(name), **changes)
    return prices_for(hardware, Setting(HOSTS, frozenset(toggles), offload))


def product(m, k, n, dtype=torch.bfloat16):
    size, shapes = (m * k + k * n) * dtype.itemsize + 2 * m * n, ((m, k), (k, n))
    return Kernel("mm", "product", 2 * m * k * n, size, 0, dtype, tuple(map(torch.Size, shapes)))


def elementwise(name, size=1e9, dtype=torch.bfloat16):
    return Kernel(name, "other", bytes=size, dtype=dtype)


def seconds(priced, kernel, in_update=False):
    return priced.kernel(kernel, in_update).device


@pytest.mark.parametrize("name", NAMES)
def test_no_product_beats_the_data_sheet_and_larger_ones_come_closer(name):
    chance, sheet, priced = random.Random(0), SHEETS[name], prices(name)
    for _ in range(200):
        sizes = [2 ** chance.randrange(15) for _ in range(3)]
        small, large = product(*sizes), product(*(2 * size for size in sizes))
        assert seconds(priced, small) > small.operations / (1e12 * sheet.tflops["half"])
        assert seconds(priced, small) > small.bytes / (1e9 * sheet.memory_gb_per_second)
        assert seconds(priced, small) < seconds(priced, large) < 8 * seconds(priced, small)


@pytest.mark.parametrize("name", NAMES)
def test_no_collective_beats_the_links(name):
    chance, sheet, priced = random.Random(0), SHEETS[name], prices(name)
    for _ in range(200):
        ranks = chance.choice([NODE, ACROSS, EVERYONE])
        collective = Collective(chance.choice(KINDS), 2 ** chance.randrange(34), ranks)
        transit = priced.collective(collective)
        rate = sheet.node_gbps / 8 if ranks == ACROSS else sheet.link_gbps
        assert transit.seconds > 8e-9 * collective.sent / rate
        assert 0 <= transit.device < transit.seconds
        assert transit.between_nodes == (ranks != NODE)


def test_a_ring_crosses_a_slow_link_once_for_each_node_and_an_all_to_all_for_each_rank():
    slow = prices(node_gbps=8)  # A gigabyte a second.
    gather, exchange, send = (
        slow.collective(Collective(kind, 1e9, ranks)).seconds
        for kind, ranks in [("all_gather", EVERYONE), ("all_to_all", EVERYONE), ("send", (0, 8))]
    )
    assert (gather, exchange, send) == pytest.approx((63 / 64, 8 * 56 / 64, 8), rel=0.01)


def test_a_small_all_reduce_takes_a_tree_and_a_small_gather_a_ring():
    priced = prices(link_microseconds=1e-9, node_microseconds=1e6)
    waits = [priced.collective(Collective(kind, 8, ACROSS)).seconds for kind in KINDS[:3]]
    assert waits == pytest.approx([2 * 3, 7, 7], rel=0.01)


def test_compile_shortens_only_the_elementwise_kernels_of_blocks():
    eager, compiled = prices(), prices("h100", "compile")
    assert seconds(compiled, elementwise("mul")) < seconds(eager, elementwise("mul")) / 2
    assert seconds(compiled, elementwise("mul"), True) == seconds(eager, elementwise("mul"))
    for kernel in (product(512, 512, 512), elementwise("_log_softmax"), elementwise("copy_")):
        assert seconds(compiled, kernel) == seconds(eager, kernel)


@pytest.mark.parametrize(("size", "is_faster"), [(512, False), (8192, True)])
def test_float8_pays_for_its_casts_only_in_large_products(size, is_faster):
    priced = prices("h100", "compile", "float8")
    half, float8 = (product(8192, size, size, t) for t in (torch.bfloat16, torch.float8_e4m3fn))
    assert (seconds(priced, float8) < seconds(priced, half)) == is_faster
    assert seconds(priced, elementwise("clamp", dtype=torch.float32)) == 0


def test_a_gpu_without_float8_gains_nothing_from_it():
    half, priced = product(8192, 8192, 8192), prices("a100-80gb")
    assert seconds(priced, half._replace(dtype=torch.float8_e4m3fn)) == seconds(priced, half)


def test_offload_moves_the_optimizers_kernels_to_the_host_and_pays_for_the_copies():
    plain, offloaded = prices(), prices(offload=True)
    step, norm = elementwise("_fused_adamw_", 28e9), elementwise("_foreach_norm")
    assert seconds(offloaded, step, True) > 20 * seconds(plain, step, True)
    assert seconds(offloaded, norm, True) == seconds(plain, norm, True)
    # A billion gradients go down and as many weights come up, in float32.
    slow, fast = (prices(offload=True, host_gbps=gbps) for gbps in (8, 1e9))
    assert seconds(slow, step, True) - seconds(fast, step, True) == pytest.approx(8)


@pytest.mark.parametrize(
    ("device_name", "tflops"),
    [
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA L40S", 362),
        ("Tesla V100-SXM2-16GB", 125),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA T400", None),
        ("NVIDIA L40", None),
    ],
)
def test_the_peak_goes_by_the_name_that_cuda_reports(device_name, tflops):
    assert peak_flops(device_name, torch.float16) == (tflops and 1e12 * tflops)


def test_a_precision_that_a_gpu_lacks_has_no_peak():
    assert peak_flops("NVIDIA A100-SXM4-40GB", torch.float8_e4m3fn) is None
