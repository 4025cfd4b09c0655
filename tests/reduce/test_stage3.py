"""What is special to stage 3. The other files here run at stage 3 too, and so does tests/stage3."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.profiler import profile

import metaopt
from metaopt.model.blocks import find_units
from tests.reduce.test_uneven_ranks import routed
from tests.support import jobs
from tests.support.jobs import CLIP, LARS, Job, accumulate, check, regression

several = pytest.mark.ranks(2, 3)
each_reshard = pytest.mark.parametrize("reshard", [True, False])


def stage3(**configs):
    return jobs.toggle("sharding", stage=3, **jobs.TINY_BUCKETS, **configs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))

    def forward(self, x, expert):
        return x + self.experts[expert](x).tanh()


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(5, 3)
        self.double()

    def forward(self, x, expert=0):
        for block in self.blocks:
            x = block(x, expert)
        return self.head(x)


def names(model, *wrap):
    return [unit.name for unit in find_units(model, wrap)]


def test_blocks_are_found_without_help_or_by_name():
    model = Tower()
    assert names(model) == ["blocks.0", "blocks.1", "blocks.2", "blocks.3", ""]
    assert names(model, "head", "blocks.1") == ["blocks.1", "head", ""]
    assert names(model, "Tower") == [""]
    assert names(nn.ModuleDict({"a": model.head, "b": jobs.mlp()})) == [
        "b.0",
        "b.2",
        "b.4",
        "a",
        "b",
    ]
    model._no_split_modules = ["Linear"]
    assert len(names(model)) == 4 * 3 + 2


@several
@each_reshard
def test_ranks_may_take_different_branches_inside_a_block(cluster, reshard):
    def loss(model, step, rank):
        return regression(model, step, rank, (rank * step) % 2)  # Expert 2 never runs.

    strategy = stage3(reshard_after_forward=reshard) | LARS | CLIP | accumulate(2)
    check(cluster, Job(strategy, Tower, loss=loss))


@several
def test_wrap_puts_a_branch_inside_a_block(cluster):
    check(cluster, routed(stage3(wrap=["Routed"]), lambda step, rank: [step % 4, rank]))


@several
def test_rank_0_alone_may_take_state_dicts(cluster):
    model, optimizer = jobs.compose(cluster, Job(stage3()))
    if cluster.is_main:
        state, buffer = model.state_dict(), io.BytesIO()
        assert list(state) == list(jobs.mlp().state_dict())
        assert optimizer.state_dict()["state"] == {}
        torch.save(copy.deepcopy(state), buffer)
        torch.save(state, buffer)


@several
@each_reshard
def test_an_edit_after_evaluation_holds(cluster, reshard):
    @torch.no_grad()
    def evaluate_and_clamp(model, optimizer, step):
        regression(model, 99, 0)
        for p in model.parameters():
            p.clamp_(-0.3, 0.3)

    check(cluster, Job(stage3(reshard_after_forward=reshard), Tower, before=evaluate_and_clamp))


@several
def test_a_block_whose_output_is_a_view_that_is_edited_in_place(cluster):
    def model():
        layers = [nn.Linear(5, 6), nn.ReLU(inplace=True), nn.Linear(6, 6), nn.ReLU(inplace=True)]
        return nn.Sequential(
            nn.Unflatten(1, (1, 5)), *layers, nn.Linear(6, 3), nn.Flatten()
        ).double()

    check(cluster, Job(stage3(), model))


@several
def test_a_weight_tied_across_blocks_stays_whole(cluster):
    def model():
        net = Tower()
        net.blocks[2].experts[0].weight = net.blocks[0].experts[0].weight
        return net

    net, _ = check(cluster, Job(stage3() | CLIP, model))
    assert type(net.blocks[2].experts[0].weight) is nn.Parameter


@several
def test_parameters_are_dtensors(cluster):
    torch.manual_seed(0)
    whole = jobs.mlp()[0].weight.detach()
    model, optimizer = jobs.compose(cluster, Job(stage3()))
    weight = model[0].weight
    assert isinstance(weight, DTensor) == (torch.__version__ >= "2.12")
    assert isinstance(weight, nn.Parameter)
    jobs.assert_close(weight.to_local(), whole.chunk(cluster.world_size)[cluster.rank], 0)
    jobs.assert_close(weight.full_tensor(), whole, 0)
    jobs.assert_close(copy.deepcopy(model.state_dict())["0.weight"].full_tensor(), whole, 0)
    jobs.assert_close((weight.detach() ** 2).sum().full_tensor(), whole.square().sum())
    with pytest.raises(metaopt.MetaoptError, match=r"0\.weight\.to_local\(\)"):
        weight.to_local().sum().backward()
    with pytest.raises(metaopt.MetaoptError, match="already sharded"):
        metaopt.compose(model, jobs.sgd(model), optimizer.plan.strategy)


@several
@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.AdamW])
def test_optimizers_are_rebound_with_their_state(cluster, optimizer):
    model, composed = check(cluster, Job(stage3(), optimizer=lambda m: optimizer(m.parameters())))
    assert list(map(id, composed.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert [p.shape for p in model.parameters()] == [p.shape for p in jobs.mlp().parameters()]


@several
def test_lars_takes_one_collective_more_than_sgd(cluster):
    def count(strategy):
        model, optimizer = jobs.compose(cluster, Job(strategy, Tower))
        with profile(acc_events=True) as profiler:
            optimizer.minimize(*regression(model, 0, 0))
        return sum(event.name.startswith("c10d::") for event in profiler.events())

    assert count(stage3() | LARS) == count(stage3()) + 1


@several
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("rule", [{}, LARS], ids=["sgd", "lars"])
def test_the_update_on_host_copies_that_offload_uses(cluster, stage, rule):
    def loop(model, optimizer, loss, weight):
        optimizer._job.shards.offload = True  # On a CPU the option leaves it off.
        jobs.micro_batch(model, optimizer, loss, weight)

    strategy = jobs.toggle("sharding", stage=stage, offload=True) | CLIP | rule
    _, optimizer = check(cluster, Job(strategy), loop)
    assert "nothing to do on a CPU" in str(optimizer.plan)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("degree", "refused"), [(1, True), (3, True), (8, True), (4, False)])
def test_a_sharding_degree_must_divide_the_replica(cluster, degree, refused):
    warns = pytest.warns(metaopt.StrategyWarning, match="divide a replica's 4 data ranks")
    with warns if refused else contextlib.nullcontext():
        check(cluster, Job(stage3(sharding_degree=degree), steps=2))
