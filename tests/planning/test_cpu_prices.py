"""The prices of kernels and collectives on CPUs, against sums done by hand."""

import dataclasses

import pytest
import torch

from metaopt.comm.rehearsal import Collective
from metaopt.planning.hardware import Hardware
from metaopt.planning.prices import Setting, prices_for
from metaopt.planning.trace import Kernel

HARDWARE = Hardware(
    name="a test",
    device="cpu",
    memory_gb=8,
    tflops={"float32": 0.1, "half": 0.4},
    attention_tflops={"float32": 0.05, "half": 0.05},
    memory_gb_per_second=40,
    launch_microseconds=2,
    link_gbps=80,
    node_gbps=1,
    fresh_memory_gb_per_second=2,
    socket_gbps=8,
)


def prices(hosts="a", **changes):
    return prices_for(dataclasses.replace(HARDWARE, **changes), Setting(hosts, frozenset()))


def seconds(kernel, **changes):
    return sum(prices(**changes).kernel(kernel, in_update=False))


def elementwise(name, elements, count=1):
    size = 4 * elements * count
    return Kernel(name, "other", 0, 2 * size, size, shapes=(torch.Size([elements]),) * count)


@pytest.mark.parametrize(("name", "count"), [("neg", 1), ("_foreach_neg", 16)])
def test_only_large_new_tensors_pay_for_page_faults(name, count):
    def faults(kernel):
        return seconds(kernel) - seconds(kernel, fresh_memory_gb_per_second=0.0)

    assert faults(elementwise(name, 10**6, count)) == 0
    assert faults(elementwise(name, 10**7, count)) == pytest.approx(count * 4e7 / 2e9)


def test_a_transcendental_kernel_is_limited_by_arithmetic_and_not_by_memory():
    tanh, neg = (elementwise(name, 10**6) for name in ("tanh_", "neg"))
    assert seconds(tanh) == seconds(tanh, memory_gb_per_second=400) > seconds(neg)
    assert seconds(neg) > seconds(neg, memory_gb_per_second=400)


@pytest.mark.parametrize(("length", "share"), [(512, 1), (1024, 3 / 4), (8192, 17 / 32)])
def test_causal_attention_skips_only_whole_blocks_of_keys(length, share):
    whole, shapes = 4 * 8 * length**2 * 64, (torch.Size([1, 8, length, 64]),) * 3
    causal = Kernel("flash_attention", "attention", whole / 2, shapes=shapes)
    assert seconds(causal) == pytest.approx(share * whole / 0.05e12, rel=1e-3)


@pytest.mark.parametrize(("bulky", "expected"), [(True, 0.01), (False, 0.1)])
def test_a_collective_inside_a_host_takes_the_ranks_own_time(bulky, expected):
    transit = prices("aa").collective(Collective("all_reduce", 1e8, (0, 1), bulky))
    assert (transit.seconds, transit.device) == (0, pytest.approx(expected))


@pytest.mark.parametrize(
    ("collective", "crossing"),
    [
        (Collective("all_gather", 1e8, (0, 1, 2, 3), bulky=True), 0.5e8),  # A node's half, once.
        (Collective("all_gather", 1e8, (0, 1, 2, 3)), 1e8),  # Two quarters, to two ranks each.
        (Collective("all_reduce", 1e8, (0, 1, 2, 3)), 1.5e8),  # One edge of the ring.
        (Collective("all_reduce", 1e8, (0, 2)), 2e8),  # Ranks 1 and 3 send as much.
    ],
)
def test_the_ranks_of_a_node_share_its_link(collective, crossing):
    transit = prices("aabb").collective(collective)
    assert transit.seconds == pytest.approx(8 * crossing / 1e9)
    assert transit.between_nodes
    assert 0 < transit.device < transit.seconds
