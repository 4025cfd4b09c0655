"""Masks, and the ways by which weights might get past them."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import metaopt
from metaopt.meta.asp import Asp, mask_of
from tests.axes import jobs as axes
from tests.support import jobs, layers
from tests.support.jobs import ENGINES, Job, toggle
from tests.tensor_parallel import models

ASP = {"asp": True}


@settings(max_examples=40)
@given(
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=2),
    kernel=st.sampled_from([(), (2, 1)]),
    group=st.sampled_from([(2, 4), (1, 4), (1, 2), (2, 3)]),
    algorithm=st.sampled_from(["mask_1d", "mask_2d_greedy", "mask_2d_best"]),
)
def test_a_mask_equals_one_made_entry_by_entry(shape, kernel, group, algorithm):
    weight = torch.randn(*shape, *kernel, generator=torch.Generator().manual_seed(0)).double()
    expected = layers.mask_for(weight, *group, algorithm)
    assert torch.equal(mask_of(weight, Asp.Config(*group, algorithm)), expected.bool())


def is_sparse(weight):
    return all((part != 0).sum(1).max() <= 2 for part in weight.split(4, dim=1))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("engine", ["stage1", "stage3"])
def test_split_weights_get_the_masks_of_whole_ones(cluster, engine):
    jobs.check(cluster, models.job(models.split() | ENGINES[engine] | ASP, steps=3))


@pytest.mark.ranks(2)
def test_a_pipeline_prunes_all_stages_but_no_tied_embedding(cluster):
    job = axes.job(axes.pipeline() | ASP, lambda: axes.llama(tie_word_embeddings=True))
    model, optimizer = jobs.compose(cluster, job)
    axes.train(job, model, optimizer, range(2))
    matrices = {k: v for k, v in metaopt.full_state_dict(model).items() if v.ndim == 2}
    dense = {name for name, weight in matrices.items() if not is_sparse(weight)}
    assert dense == {"model.embed_tokens.weight", "lm_head.weight"}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("engine", ["stage1", "stage3"])
def test_weights_that_are_loaded_later_bring_their_own_mask(cluster, engine):
    job = Job(ASP | ENGINES[engine] | toggle("ema"))
    model, optimizer = jobs.compose(cluster, job)
    torch.manual_seed(5)
    other = jobs.mlp()
    dense = copy.deepcopy(other.state_dict())
    for weight, mask in layers.masks_for(other, n=2, m=4, mask_algo="mask_1d").items():
        weight.data.mul_(mask)
    model.load_state_dict(other.state_dict())
    jobs.train(cluster, job, model, optimizer, range(2))
    with optimizer.averaged_weights():
        averages = metaopt.full_state_dict(model)
    for found, name in itertools.product([metaopt.full_state_dict(model), averages], dense):
        assert torch.equal(found[name] == 0, other.state_dict()[name] == 0)

    model.load_state_dict(dense)
    with pytest.raises(metaopt.MetaoptError, match=r"0\.weight was loaded .* is not sparse"):
        jobs.train(cluster, job, model, optimizer, range(1))


def test_convolutions_in_any_memory_format_and_layers_that_are_left_out():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Sequential(nn.Conv2d(8, 8, 1)))
    model.to(memory_format=torch.channels_last)
    strategy = metaopt.DistributedStrategy(**toggle("asp", exclude=["2"]))
    model, optimizer = metaopt.compose(model, jobs.adamw(model), strategy)
    optimizer.minimize(model(torch.randn(2, 3, 6, 6)).square().mean())
    assert [is_sparse(w) for w in model.parameters() if w.ndim == 4] == [False, True, False]
