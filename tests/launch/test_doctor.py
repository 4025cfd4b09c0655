import contextlib
import io
import os
import re
import socket
import sys
from unittest import mock

import pytest

from metaopt.cli import main
from metaopt.launch.host_checks import check_host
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
