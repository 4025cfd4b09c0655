"""`cluster.batch_sampler`: the sampler's windows, dealt evenly."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import metaopt
from metaopt.cluster.even_batches import EvenBatches
from metaopt.cluster.sampler import Samplers, ShareSampler
from tests.support import jobs


def long_tailed(size, seed=0):
    return np.random.default_rng(seed).lognormal(5, 1, size).round()


def on_each_rank(make, ranks, k_steps, saved=None):
    """Each rank's `Samplers`, and its sampler."""
    made = []
    for rank in range(ranks):
        (samplers := Samplers(0, 1)).split_over(rank, ranks, k_steps)
        if saved:
            samplers.restore(saved)
        made.append((samplers, samplers.add(make())))
    return made


def batches_of(costs, batch_size, ranks, k_steps):
    made = on_each_rank(lambda: EvenBatches(costs, batch_size, 0, 1, True, 3), ranks, k_steps)
    lengths = [len(sampler) for _, sampler in made]
    batches = [list(sampler) for _, sampler in made]
    assert lengths == list(map(len, batches))
    return batches


sizes = st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3))
quickly = settings(max_examples=150, deadline=None, derandomize=True)


@quickly
@given(st.integers(0, 70), sizes)
def test_each_window_has_the_samplers_items(size, layout):
    batch_size, ranks, k_steps = layout
    batches = batches_of(long_tailed(size), *layout)
    shares = [list(ShareSampler(size, rank, ranks, True, 3)) for rank in range(ranks)]
    assert all(all(own) for own in batches)
    for window in range(size + 1):
        found = [i for own in batches for b in own[window * k_steps :][:k_steps] for i in b]
        count = k_steps * batch_size
        assert sorted(found) == sorted(i for own in shares for i in own[window * count :][:count])


@pytest.mark.parametrize(("batch_size", "k_steps"), [(4, 1), (8, 1), (2, 4), (16, 2)])
def test_the_fullest_of_64_ranks_is_close_to_the_mean(batch_size, k_steps):
    costs = long_tailed(20 * 64 * batch_size * k_steps)
    batches = batches_of(costs, batch_size, 64, k_steps)
    for start in range(0, 20 * k_steps, k_steps):
        loads = [costs[np.concatenate(own[start : start + k_steps])] for own in batches]
        best = max(np.mean([each.sum() for each in loads]), max(each.max() for each in loads))
        assert max(each.sum() for each in loads) <= 1.05 * best


@quickly
@given(st.integers(1, 70), sizes, sizes, st.integers(1, 5), st.booleans(), st.booleans())
def test_an_interrupted_epoch_uses_each_item_once(size, first, second, steps, is_same, is_plain):
    costs, second = long_tailed(size), first if is_same else second
    made = on_each_rank(lambda: EvenBatches(costs, first[0], 0, 1, True, 3), *first[1:])
    steps = min(steps, *(len(sampler) for _, sampler in made))
    if not steps:
        return
    passes = [iter(sampler) for _, sampler in made]
    used = [i for each in passes for batch in itertools.islice(each, steps) for i in batch]
    saved = [samplers.positions() for samplers, _ in made]
    if is_plain:
        resumed = on_each_rank(lambda: ShareSampler(size, 0, 1, True, 3), *second[1:], saved)
        rest = [[list(sampler)] for _, sampler in resumed]
    else:
        resumed = on_each_rank(
            lambda: EvenBatches(costs, second[0], 0, 1, True, 3), *second[1:], saved
        )
        rest = [list(sampler) for _, sampler in resumed]
        assert not is_same or rest == [list(each) for each in passes]
    assert sorted(used + [i for own in rest for batch in own for i in batch]) == list(range(size))


def train(cluster, is_even, folder=None, stop=None, workers=0):
    x, y = jobs.batch(0, 0, 41)
    model, optimizer = jobs.compose(cluster, jobs.Job(jobs.accumulate(2) | jobs.ENGINES["stage2"]))
    data = torch.utils.data.TensorDataset(x, y)
    options = {"sampler": cluster.sampler(data), "batch_size": 3} if not is_even else {}
    options = options or {"batch_sampler": cluster.batch_sampler(long_tailed(41), 3)}
    loader = DataLoader(data, num_workers=workers, **options)
    if folder and stop is None:
        metaopt.load(folder, model, optimizer)
    for step, (x, y) in enumerate(cluster.iterate(loader), 1):
        optimizer.minimize((model(x) - y).square().mean(), len(y))
        if step == stop:
            return metaopt.save(folder, model, optimizer)
    optimizer.flush()
    return jobs.weights(optimizer)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("workers", [0, 1])
def test_it_gives_the_samplers_updates_and_resumes_inside_a_window(cluster, tmp_path, workers):
    whole = train(cluster, True)
    jobs.assert_close(whole, train(cluster, False))
    train(cluster, True, tmp_path, 3, workers)
    jobs.assert_close(train(cluster, True, tmp_path), whole, 0)


@pytest.mark.parametrize(
    ("costs", "batch_size", "message"),
    [
        (["long", "short"], 1, "a number for each item"),
        ([[1, 2]], 1, "a number for each item"),
        ([1, float("nan")], 1, r"costs\[1\] is nan"),
        ([1, 2, -3], 1, r"costs\[2\] is -3"),
        ([1, 2], 0, "batch_size must be"),
    ],
)
def test_bad_arguments_are_named(costs, batch_size, message):
    with pytest.raises(metaopt.MetaoptError, match=message):
        EvenBatches(costs, batch_size, 0, 1, True, 0)
