import contextlib
import io
import os
import re
import socket
import sys
from unittest import mock

import pytest

from metaopt.cli import main
from metaopt.errors import MetaoptError, StrategyError
from metaopt.launch import doctor, measuring
from metaopt.launch.host_checks import check_host
from metaopt.planning.hardware_file import read_hardware
from tests.support.commands import run
from tests.support.warm import warm


def examine(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return main(["doctor", *map(str, words)]), out.getvalue()


@pytest.mark.ranks(1, 2, 3)
def test_a_healthy_job(cluster, tmp_path):
    status, report = examine("--shared", tmp_path)
    if cluster.is_main:
        assert report.endswith("No problems.\n"), report
        assert re.search(rf"ranks +{cluster.world_size}, on 1 host", report)
        assert ("Mbit/s" in report) == (cluster.world_size > 1)
    assert (status, bool(report)) == (0, cluster.is_main)


@pytest.mark.ranks(3)
def test_one_ranks_problems_are_reported_once_and_fail_all(cluster, tmp_path):
    broken = {"METAOPT_STRATEGY": "lar", "GLOO_SOCKET_IFNAME": "eth99"}
    with mock.patch.dict(os.environ, broken if cluster.rank == 2 else {}):
        status, report = examine("--shared", tmp_path / "absent")
    assert status == 1
    if cluster.is_main:
        problems = re.findall(r"Problem: (.*)\nRemedy: +\S", report)
        expected = ["absent can't be written", "eth99", "Did you mean 'lars'", "differ in strategy"]
        assert all(part in found for part, found in zip(expected, problems, strict=True))


def test_a_small_dev_shm_is_a_problem():
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(total=64 << 20)):
        assert any("--shm-size" in remedy for _, remedy in check_host(None).problems)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        job["MASTER_PORT"] = str(taken.getsockname()[1])
        ended = run(sys.executable, *warm("-m", "metaopt", "doctor", "--timeout=2"), **job)
    assert "its port is taken. Set MASTER_PORT" in ended.stdout


@contextlib.contextmanager
def measuring_briefly():
    small = {"cpu": 1 << 20, "cuda": 1 << 20}
    brief = {"ROUNDS": 1, "ROUND_SECONDS": 0, "ENOUGH_SECONDS": 0, "_LARGE_BYTES": small}
    with mock.patch.multiple(measuring, **brief):
        yield


@pytest.mark.ranks(1, 2, 3)
def test_the_saved_hardware_has_only_the_links_that_the_job_crosses(cluster, tmp_path):
    path = tmp_path / f"{cluster.rank}.yaml"
    with measuring_briefly():
        status, report = examine("--save", path)
    assert (status, path.exists()) == (0, cluster.is_main)
    if cluster.is_main:
        hardware = read_hardware(path)
        assert hardware.device == "cpu"
        assert hardware.fresh_memory_gb_per_second > 0
        assert (hardware.link_gbps > 0) == (hardware.socket_gbps > 0) == (cluster.world_size > 1)
        assert "between nodes, since this job has none" in report
        with pytest.raises(StrategyError, match="Give --node-gbps"):
            hardware.check_links(["a", "b"])


@pytest.mark.ranks(2, 4)
def test_the_link_between_nodes_is_that_of_all_a_nodes_ranks(cluster):
    hosts = tuple("ab"[rank % 2] for rank in range(cluster.world_size))
    with (
        measuring_briefly(),
        mock.patch.object(cluster, "hosts", hosts),
        mock.patch.object(cluster.process_groups, "_hosts", hosts),
        mock.patch.object(measuring._Clock, "_seconds", return_value=1e-3),
    ):
        hardware = measuring.measure_hardware(cluster)
    # To sum 256 KiB with one other rank, a rank sends half of it twice.
    each = 8 * 2**18 / 1e-3 / 1e9
    assert hardware.node_gbps == pytest.approx(each * len(hosts) / 2, rel=0.01)
    assert hardware.link_gbps == pytest.approx(each * (len(hosts) > 2), rel=0.01)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent/a.yaml", "No such file"), (".", "it is a folder"), ("a.toml", "TOML is not read")],
)
def test_a_bad_path_fails_every_rank_before_any_measuring(cluster, tmp_path, name, cause):
    with (
        mock.patch.object(doctor, "measure_hardware", side_effect=AssertionError),
        pytest.raises(MetaoptError, match=f"--save .*{cause}"),
    ):
        doctor.examine(60, save=tmp_path / name)


@pytest.mark.ranks(3)
def test_hosts_with_unequal_numbers_of_ranks_are_not_measured(cluster, tmp_path):
    with (
        mock.patch.object(cluster, "hosts", ("a", "a", "b")),
        pytest.raises(MetaoptError, match="equally many ranks on every host, but a has 2, b has 1"),
    ):
        doctor.examine(60, save=tmp_path / "a.yaml")
