"""What must see the original batch does, and what changes after the trial is an error."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import metaopt
from metaopt.meta.skipping.inputs import read_positions
from metaopt.plugin import is_positionwise
from tests.less_work.jobs import SKIPPING, WIDTH, Decoder, Mlp, chat, next_token_loss, own_loss
from tests.support import jobs
from tests.support.measure import distinct_tokens


class AcrossTheBatch(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH, track_running_stats=False)

    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


class Scaled(nn.Module):
    def forward(self, x):
        return x / x.detach().abs().max()


class ExpertChoice(nn.Module):
    """The tokens with the highest scores, padding among them, get a larger share."""

    def forward(self, x):
        tokens = x.flatten(0, 1)
        chosen = tokens[:, 0].topk(len(tokens) // 2).indices
        return tokens.index_add(0, chosen, tokens[chosen]).view_as(x)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positive", torch.zeros(()))

    def forward(self, x):
        self.positive.copy_((x > 0).double().mean())
        return x * self.positive.clone()


class LookingAhead(nn.Module):
    def forward(self, x):
        return x + x.roll(-1, 1)


class Shuffling(nn.Module):
    """Its layer gets a vector for each position, but in another order."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.layer(x.flatten(0, 1).flip(0)).flip(0).view_as(x)


class Checkpointing(Mlp):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def fallbacks(optimizer):
    return {toggle: names for (toggle, _), names in optimizer.plan.fallbacks.items()}


def check(cluster, extra=nn.Identity, loss=own_loss, fields=SKIPPING):
    job = jobs.Job(fields, functools.partial(Decoder, extra), loss=loss, steps=4)
    return jobs.check(cluster, job)[1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("extra", [AcrossTheBatch, Scaled, ExpertChoice, Counting, LookingAhead])
def test_what_couples_positions_still_sees_the_padding(cluster, extra):
    assert fallbacks(check(cluster, extra))["remove_padding"] == ["Decoder"]


@pytest.mark.ranks(2)
def test_only_a_layer_whose_positions_are_out_of_order_runs_whole(cluster):
    optimizer = check(cluster, Shuffling)
    layers = ["blocks.0.extra.layer", "blocks.1.extra.layer"]
    assert fallbacks(optimizer) == dict.fromkeys(SKIPPING, layers)
    assert optimizer.stats()["skipped_positions"] > 0.1


@pytest.mark.ranks(2)
def test_a_checkpoint_inside_a_block_and_two_passes_before_backward(cluster):
    def loss(model, step, rank):
        (one, weight), (two, _) = (own_loss(model, step + each, rank) for each in (0, 5))
        return one * two, weight

    assert check(cluster, Checkpointing, loss).stats()["skipped_positions"] > 0.1


def with_padding(model, step, rank, since=0, ranks=(0, 1)):
    inputs = chat(step, rank)
    logits = model(inputs["input_ids"], inputs["attention_mask"])
    reads_padding = step >= since and rank in ranks
    return next_token_loss(logits, inputs["input_ids" if reads_padding else "labels"])


@pytest.mark.ranks(2)
def test_a_loss_that_reads_padding_on_one_rank_gets_it(cluster):
    optimizer = check(cluster, loss=functools.partial(with_padding, ranks=[1]))
    assert fallbacks(optimizer) == {"remove_padding": ["Decoder"]}


@pytest.mark.ranks(2)
def test_batches_of_weight_0_end_no_trial(cluster):
    def loss(model, step, rank):
        value, weight = with_padding(model, step, rank)
        return value * (step > 0), weight

    assert "remove_padding" in fallbacks(check(cluster, loss=loss))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("toggle", SKIPPING)
def test_a_change_after_the_trial_is_an_error_on_all_ranks_before_the_update(cluster, toggle):
    def loss(model, step, rank):
        model.seen = 9 * (toggle == "shared_prefix" and step > 1 and rank == 1)
        return with_padding(model, step, rank, 2, [1] if toggle == "remove_padding" else [])

    job = jobs.Job({toggle: True}, Decoder, loss=loss)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(metaopt.MetaoptError, match=f"Set strategy.{toggle} = False"):
        jobs.train(cluster, job, model, optimizer, [2])
    jobs.assert_close(model.state_dict(), before, 0)


@pytest.mark.ranks(1)
def test_a_hook_inside_a_layer_sees_the_whole_batch(cluster):
    job, shapes = jobs.Job(SKIPPING, Decoder, loss=own_loss), []
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, [0])
    model.blocks[0].mlp.down.register_forward_hook(lambda _, x, y: shapes.append(y.shape))
    jobs.train(cluster, job, model, optimizer, [1])
    assert shapes == [(*chat(1, 0)["labels"].shape, WIDTH)]


@pytest.mark.ranks(1)
def test_a_copy_of_the_model_runs_by_itself(cluster):
    job = jobs.Job(
        {"auto": True, "amp": False, "fused_loss": True} | SKIPPING, Decoder, loss=own_loss
    )
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(2))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        jobs.assert_close(own_loss(twin, 0, 0), own_loss(model, 0, 0))


@pytest.mark.ranks(1)
def test_float8_keeps_its_whole_batch(cluster):
    pytest.importorskip("torchao")
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    strategy = metaopt.DistributedStrategy(float8=True, remove_padding=True)
    with pytest.warns(metaopt.StrategyWarning, match="must see the original batch"):
        assert "float8" in metaopt.compose(model, jobs.sgd(model), strategy)[1].plan.applied


# Reading the inputs


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(2, 7), st.integers(1, 6))
def test_positions_are_twins_just_where_their_rows_began_alike(seed, rows, length):
    rng = np.random.default_rng(seed)
    ids = torch.from_numpy(rng.integers(2, size=(rows, length)) * 255 + 1)
    mask = torch.arange(length) < torch.from_numpy(rng.integers(1, length + 1, (rows, 1)))
    found = read_positions(nn.Module(), {"input_ids": ids, "attention_mask": mask}, True, True)
    assert len(np.unique(found.twins[found.real])) == distinct_tokens(ids, mask)
    for a, b, end in np.ndindex(rows, rows, length):
        is_alike = torch.equal(ids[a, : end + 1], ids[b, : end + 1]) and mask[[a, b], end].all()
        assert a == b or (found.twins[a, end] == found.twins[b, end]) == is_alike


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("position_ids", torch.tensor([[0, 1, 2, 3], [0, 1, 2, 3], [1, 2, 3, 4]])),
        ("pixel_values", torch.tensor([0.5, 0.5, 0.5 + 2**-20]).view(3, 1, 1).expand(3, 2, 2)),
        ("task", torch.tensor([7, 7, 8])),
    ],
)
def test_rows_whose_other_inputs_differ_share_nothing(name, value):
    inputs = {"input_ids": torch.ones(3, 4, dtype=torch.long), name: value}
    twins = read_positions(nn.Module(), inputs, False, True).twins
    assert (twins[0] == twins[1]).all()
    assert (twins[0] != twins[2]).all()


class Calling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.log = nn.Linear(WIDTH, WIDTH), []
        self.weight, self.table = (nn.Parameter(torch.ones(s)) for s in (WIDTH, (5, WIDTH)))


def storing(self, x):
    self.weight = self.layer(x)
    return x


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: self.weight * x * x.pow(2).mean(-1, keepdim=True).rsqrt(), True),
        (lambda self, x: F.gelu(self.layer(x.float())).to(x.dtype) + x, True),
        (lambda self, x: F.linear(x, self.table), True),
        (lambda self, x: x - x.mean(1, keepdim=True), False),
        (lambda self, x: x - x.mean(), False),
        (lambda self, x: x + self.table, False),
        (lambda self, x: x * x.shape[1], False),
        (lambda self, x: self.layer(x)[:, :1], False),
        (lambda self, x: F.dropout(self.layer(x)), False),
        (lambda self, x: self.log.append(x) or x, False),
        (lambda self, x: x if x.sum(-1, keepdim=True) > 0 else -x, False),
        (storing, False),
    ],
)
def test_a_module_is_positionwise_only_if_its_code_shows_it(forward, expected):
    module = type("Own", (Calling,), {"forward": forward})()
    assert is_positionwise(module) == expected
    assert not module.log
