"""A batch that `iterate` repeats counts in no metric."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.scripts import plain
from tests.scripts.test_gradients_across_ranks import Contrastive
from tests.support import jobs

ITEMS = torch.arange(7.0)


def loader_of(cluster, items=ITEMS):
    return DataLoader(items, sampler=cluster.sampler(items, shuffle=False))


@pytest.mark.ranks(2, 3)
def test_gather_and_mean_take_each_item_once(cluster):
    seen, means, size = [], [], cluster.world_size
    for batch in cluster.iterate(loader_of(cluster)):
        seen += cluster.gather(batch).tolist()
        means.append(cluster.mean(batch.item()))
        assert len(cluster.gather(batch, repeats=True)) == size
        assert cluster.mean(cluster.rank, weight=1) == (size - 1) / 2
    assert seen == ITEMS.tolist()
    assert means == [batch.mean().item() for batch in ITEMS.split(size)]
    assert cluster.mean(cluster.rank) == (size - 1) / 2


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("iterate", [True, False])
def test_a_validation_in_the_last_step_counts_every_rank(cluster, iterate):
    for _ in cluster.iterate(loader_of(cluster)):
        loader = loader_of(cluster, ITEMS[:5])
        own = [
            x
            for x in (cluster.iterate(loader) if iterate else loader)
            if not (iterate and cluster.replaying)
        ]
        del loader
        assert sorted(cluster.gather(torch.cat(own)).tolist()) == ITEMS[:5].tolist()
        assert cluster.mean(cluster.rank) == (cluster.world_size - 1) / 2


@pytest.mark.ranks(2, 3)
def test_repeated_rows_are_nobodys_negatives(cluster):
    job = jobs.Job(model=Contrastive)
    (model, optimizer), (expected, plain_optimizer) = jobs.compose(cluster, job), plain.build(job)
    for step in cluster.iterate(range(1 + (cluster.rank != 1))):
        losses = model(*jobs.batch(step, cluster.rank), cluster.gather)
        optimizer.minimize(losses.mean(), len(losses))
    for step in range(2):
        ranks = [rank for rank in range(cluster.world_size) if (step, rank) != (1, 1)]
        x, y = map(torch.cat, zip(*(jobs.batch(step, rank) for rank in ranks), strict=True))
        plain.update(plain_optimizer, [(expected(x, y, lambda z: z).mean(), 1)])
    plain.assert_same_weights(model, expected)
