"""What a rank chooses and opens as it joins a job."""

import os

import pytest
import torch

import metaopt
from metaopt.cluster import network
from metaopt.cluster.placement import Location, choose_gpus
from metaopt.options.environment import overridden
from metaopt.reduce.deepspeed import device_variables
from tests.cluster.test_jobs import start_by_hand
from tests.support.commands import finish, script


def on_one_host(*visible):
    return [Location("node", (), frozenset(), tuple(gpus)) for gpus in visible], range(len(visible))


def test_each_rank_takes_a_gpu_of_its_own():
    assert choose_gpus(*on_one_host("abcd", "abcd", "abcd")) == [0, 1, 2]
    assert choose_gpus(*on_one_host("a", "b", "c")) == [0, 0, 0]
    with pytest.raises(metaopt.ClusterError, match="Ranks 0 and 1 would share one GPU of node"):
        choose_gpus(*on_one_host("a", "a", "a"))
    with pytest.raises(metaopt.ClusterError, match="Local rank 2 has no GPU: node shows 2"):
        choose_gpus(*on_one_host("ab", "ab", "ab"))


@pytest.mark.parametrize("name", ["site.conf", ".nccl.conf", "own.conf"])
@pytest.mark.parametrize(
    ("line", "guess"), [("NCCL_SOCKET_IFNAME=ib0", None), ("#NCCL_SOCKET_IFNAME=ib0", "=eth1")]
)
def test_nccls_own_files_win_over_our_guess(tmp_path, monkeypatch, name, line, guess):
    (tmp_path / name).write_bytes(b"# \xff\nNCCL_DEBUG=WARN\n" + line.encode())
    own = {"NCCL_CONF_FILE": str(tmp_path / name)} if name == "own.conf" else {}
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), **own})
    monkeypatch.setattr(network, "_SITE_NCCL_FILE", str(tmp_path / "site.conf"))
    monkeypatch.setattr(network, "interfaces", lambda: {"192.0.2.1": "eth1"})
    network.use_interface_of("192.0.2.1")
    assert os.environ.get("NCCL_SOCKET_IFNAME") == guess


def test_deepspeed_is_shown_the_index_of_the_gpu_as_its_local_rank(monkeypatch):
    names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"]
    for name in names:
        monkeypatch.setenv(name, "3")
    with overridden(device_variables(torch.device("cuda", 0))):
        assert [os.environ[name] for name in names] == ["0", "0"]
    assert [os.environ[name] for name in names] == ["3", "3"]


def test_a_large_job_trains_with_few_sockets(tmp_path):
    text = """
import psutil, torch, metaopt
cluster = metaopt.init(timeout=100)
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
sgd = torch.optim.SGD(model.parameters(), lr=1.0)
_, optimizer = metaopt.compose(model, sgd, metaopt.DistributedStrategy())
optimizer.minimize(model(torch.full((1,), float(cluster.rank))).sum())
print(model.weight.item(), len(psutil.Process().net_connections()))
cluster.barrier()
"""
    results = [finish(rank).stdout.split() for rank in start_by_hand(16, script(tmp_path, text))]
    assert {weight for weight, _ in results} == {"-7.5"}
    # Four groups span the job. With all pairs connected they take 60. Rank 0 also has the store.
    assert max(int(sockets) for _, sockets in results[1:]) <= 30
