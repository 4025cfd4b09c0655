"""Collectives among CPU ranks that share hosts."""

import collections
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from metaopt.comm.backends.relay import RelayGroup
from tests.support import jobs
from tests.support.jobs import BMUF, CLIP, ENGINES, Job, accumulate, toggle

SHARE = 40_000


def placed_on(cluster, hosts):
    return mock.patch.object(cluster.process_groups, "_hosts", hosts)


def bytes_between_hosts(cluster, hosts, transfer):
    """The most that a host sends to the others, by the sends that reach torch."""
    with mock.patch.object(dist, "isend", wraps=dist.isend) as send:
        transfer()
    calls = [c for c in send.call_args_list if hosts[c.kwargs["group_dst"]] != hosts[cluster.rank]]
    own, totals = sum(call.args[0].nbytes for call in calls), collections.Counter()
    for host, size in zip(hosts, cluster.everyone.gather_objects(own), strict=True):
        totals[host] += size
    return max(totals.values())


def check_collectives(cluster, hosts, sizes):
    with placed_on(cluster, hosts):
        group = cluster.process_groups.private([range(len(hosts))], torch.device("cpu"), bulky=True)
    bounds = [sum(sizes[:rank]) for rank in range(group.size + 1)]
    own, values = slice(*bounds[group.rank :][:2]), torch.arange(1.0, 1 + bounds[-1]).double()

    terms, gathered = values * 2**group.rank, torch.zeros_like(values)
    gathered[own] = values[own]
    rows = torch.full((group.size, SHARE), group.rank, dtype=torch.float64)
    sent = [
        bytes_between_hosts(cluster, hosts, transfer)
        for transfer in (
            lambda: group.start_reduce_scatter(terms, bounds).wait(),
            lambda: group.start_all_gather(gathered.tensor_split([3, 5]), bounds).wait(),
            lambda: group.gather_rows(rows),
        )
    ]
    assert torch.equal(terms[own], values[own] * (2**group.size - 1))
    assert torch.equal(gathered, values)
    assert torch.equal(rows, torch.arange(group.size).double()[:, None].expand_as(rows))
    return sent


def on_eight_ranks(cluster):
    ring = 7 * SHARE * 8
    for hosts in ("aaaabbbb", "abababab"):
        assert check_collectives(cluster, hosts, [SHARE] * 8) == [ring * 4 / 7] * 3
    check_collectives(cluster, "abacbbab", [0, SHARE, 3, 0, 7, 1, SHARE, 2])


def test_two_hosts_of_four_ranks_send_each_other_less_than_a_ring_would(on_ranks):
    on_ranks(8, on_eight_ranks, keep=False)


@pytest.mark.ranks(2)
def test_a_gather_leaves_while_an_earlier_transfer_holds_the_thread(cluster):
    with placed_on(cluster, "ab"):
        group = cluster.process_groups.private([range(2)], torch.device("cpu"), bulky=True)
    rows, has_arrived = torch.full((2, SHARE), cluster.rank), threading.Event()
    if cluster.is_main:
        group._queue(has_arrived.wait)
    transfer = group.start_gather_rows(rows)
    if not cluster.is_main:
        transfer.wait()
    cluster.barrier()
    has_arrived.set()
    transfer.wait()
    assert rows.sum(1).tolist() == [0, SHARE]


@pytest.mark.parametrize(
    ("hosts", "stage"), [("aabb", "stage1"), ("aba", "stage2"), ("abb", "stage3")]
)
def test_training_equals_the_oracle(on_ranks, hosts, stage):
    def train(cluster):
        with placed_on(cluster, hosts), mock.patch("metaopt.reduce.create.LEAST_BYTES", 0):
            _, optimizer = jobs.check(cluster, Job(ENGINES[stage] | accumulate(2) | CLIP))
        assert isinstance(optimizer._job.reducer.group, RelayGroup)

    on_ranks(len(hosts), train)


@pytest.mark.parametrize(
    ("hosts", "fields"),
    [
        ("abb", BMUF),
        ("aabb", toggle("localsgd", k_steps=3, replica_size=2) | ENGINES["stage2"]),
        ("aba", toggle("diloco", inner_steps=2, comm_dtype="int8")),
    ],
)
def test_replicas_equal_the_oracle(on_ranks, hosts, fields):
    def train(cluster):
        spy = mock.patch.object(
            RelayGroup, "_exchange", autospec=True, side_effect=RelayGroup._exchange
        )
        with placed_on(cluster, hosts), spy as relayed:
            jobs.check(cluster, Job(fields))
        assert relayed.called

    on_ranks(len(hosts), train)


@pytest.mark.ranks(4)
def test_as_replicas_meet_the_weights_cross_the_link_once_each_way(cluster):
    def model():
        return torch.nn.Linear(400, 100, bias=False)

    with placed_on(cluster, "aabb"):
        net, optimizer = jobs.compose(cluster, Job(toggle("localsgd"), model))
    sent = bytes_between_hosts(cluster, "aabb", lambda: optimizer.minimize(net.weight.sum()))
    assert sent == pytest.approx(net.weight.nbytes, rel=0.01)
