import math

import pytest

from metaopt.cluster.placement import Location, cpu_quota, name_hosts, thread_share


def cores(start, stop):
    return frozenset(range(start, stop))


@pytest.mark.parametrize(
    ("on_host", "quota", "threads"),
    [
        ([cores(0, 64)], math.inf, 64),
        ([cores(0, 64)] * 4, math.inf, 16),
        ([cores(0, 8)] * 2, math.inf, 4),  # a scheduler's part of a larger machine
        ([cores(0, 8), cores(8, 16)], math.inf, 8),  # each rank bound to its own
        ([cores(0, 8), cores(8, 16)] * 2, math.inf, 4),  # two to a socket
        ([cores(0, 64)] * 2, 6.5, 3),  # a container's limit
        ([cores(0, 2)] * 3, 0.5, 1),
    ],
)
def test_ranks_share_the_cores_that_they_may_use(on_host, quota, threads):
    assert thread_share(on_host[0], on_host, quota) == threads


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_a_containers_limit(tmp_path, files, quota):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == quota


def test_two_machines_with_one_name_are_two_hosts():
    machines = [("vm", "192.0.2.1"), ("vm", "192.0.2.2"), ("big", "192.0.2.3"), ("vm", "192.0.2.1")]
    hosts = name_hosts([Location(name, (address,), cores(0, 1)) for name, address in machines])
    assert hosts == ("vm (192.0.2.1)", "vm (192.0.2.2)", "big", "vm (192.0.2.1)")
