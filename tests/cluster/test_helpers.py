import contextlib
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import metaopt
from metaopt.cluster.sampler import ShareSampler


@pytest.mark.ranks(1, 2, 3)
def test_init_is_idempotent_and_only_rank_0_prints(cluster):
    assert metaopt.init() is cluster
    assert (cluster.local_rank, cluster.local_world_size) == (cluster.rank, cluster.world_size)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        cluster.print("a", "b", sep="-")
    assert out.getvalue() == ("a-b\n" if cluster.rank == 0 else "")


@pytest.mark.ranks(3)
def test_mean(cluster):
    assert cluster.mean(cluster.rank) == 1
    assert cluster.mean([1.0, math.nan, 5.0][cluster.rank], weight=[3, 0, 1][cluster.rank]) == 2
    assert math.isnan(cluster.mean(1.0, weight=0))
    mean = cluster.mean(torch.tensor([1.0, 2.0], requires_grad=True) * cluster.rank)
    torch.testing.assert_close(mean, torch.tensor([1.0, 2.0]))
    with pytest.raises(metaopt.ClusterError, match=r"rank 0 has \(1,\) and rank 1 has \(2,\)"):
        cluster.mean(torch.ones(cluster.rank + 1))
    with pytest.raises(metaopt.ClusterError, match="rank 2 gave -1"):
        cluster.mean(1.0, weight=1 - cluster.rank)


@pytest.mark.ranks(3)
def test_gather(cluster):
    assert cluster.gather(torch.full((cluster.rank, 2), cluster.rank)).tolist() == [
        [1, 1],
        [2, 2],
        [2, 2],
    ]
    assert cluster.gather(torch.tensor(cluster.rank)).tolist() == [0, 1, 2]
    with pytest.raises(metaopt.ClusterError, match="one kind of row"):
        cluster.gather(torch.ones(1, cluster.rank + 1))


@given(st.integers(0, 50), st.integers(1, 6), st.booleans(), st.integers(-5, 2**70))
def test_samplers_give_each_item_to_one_rank(size, ranks, shuffle, seed):
    samplers = [ShareSampler(size, rank, ranks, shuffle, seed) for rank in range(ranks)]
    epochs = [[list(sampler) for sampler in samplers] for _ in range(2)]
    for shares in epochs:
        assert sorted(item for share in shares for item in share) == list(range(size))
        assert list(map(len, shares)) == list(map(len, samplers))
    if size > 15:
        assert (epochs[0] != epochs[1]) == shuffle
    samplers[0].set_epoch(1)
    assert list(samplers[0]) == epochs[1][0]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_has_each_item_once_even_after_rank_0_peeked(cluster, workers):
    sampler = cluster.sampler(range(13))
    context = {"multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(range(13), 2, sampler=sampler, num_workers=workers, **context)
    if cluster.is_main:
        next(iter(loader))
    batches = [(batch, cluster.replaying) for batch in cluster.iterate(loader)]
    seen = cluster.gather(torch.cat([batch for batch, replaying in batches if not replaying]))
    assert sorted(seen.tolist()) == list(range(13))
    assert len(batches) == {2: 4, 3: 3}[cluster.world_size]


@pytest.mark.ranks(2)
def test_a_loop_inside_a_repeat_and_a_break(cluster):
    seen = []
    for outer in cluster.iterate(["a", "b"][: 2 - cluster.rank]):
        inner = [cluster.replaying for _ in cluster.iterate([1, 2][: 1 + cluster.rank])]
        seen.append((outer, cluster.replaying, inner))
        if len(seen) == 2:
            break
    assert seen[1] == [("b", False, [False, True]), ("a", True, [False, False])][cluster.rank]
    assert not cluster.replaying
