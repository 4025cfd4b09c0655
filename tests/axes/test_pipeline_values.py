"""Values that a pipeline's later stages need, but that are no arguments of their first block."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import metaopt
from tests.axes.jobs import check, context, job, pipeline, squared_error, train
from tests.support import jobs
from tests.support.injections import INJECTIONS


class Block(nn.Linear):
    def forward(self, x, found=None):
        x = super().forward(x).tanh()
        self.side_loss = x.square().mean()
        if found is not None:
            found.append(x.mean(1, keepdim=True))
        return x


class Model(nn.Module):
    def __init__(self, run, block=Block):
        super().__init__()
        self.blocks, self.run = nn.ModuleList(block(4, 4) for _ in range(4)), run
        self.double()

    def forward(self, x):
        return self.run(self.blocks, x)


def chain(blocks, x, *more):
    for block in blocks:
        x = block(x, *more)
    return x


def long_skip(blocks, x):
    return chain(blocks[1:], skip := blocks[0](x)) + skip


def losses_in_attributes(blocks, x):
    return chain(blocks, x) + sum(block.side_loss for block in blocks)


def list_that_blocks_fill(blocks, x):
    return chain(blocks, x, found := []) + sum(found)


def block_that_runs_again(blocks, x):
    return blocks[0](chain(blocks, x))


def loop_over_all_blocks(blocks, x):
    return chain(blocks, chain(blocks, x))


def rows(model, step, data_rank):
    x = torch.randn(3 + step, 5, 4, generator=torch.Generator().manual_seed(step)).double()
    return x, x.flip(1), squared_error


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "run",
    [
        *(long_skip, losses_in_attributes, list_that_blocks_fill, block_that_runs_again),
        loop_over_all_blocks,
    ],
)
def test_they_reach_the_stage_that_needs_them(cluster, run):
    check(cluster, job(pipeline(cluster.world_size), lambda: Model(run), batches=rows))


def is_refused(cluster, model, message, before=lambda *_: None):
    """An error inside `train_batch` ends the job, so no other test can use these ranks."""
    wanted = job(pipeline(cluster.world_size), model, batches=rows)
    before(wanted, *(run := jobs.compose(cluster, wanted)))
    with pytest.raises(metaopt.MetaoptError, match=message):
        train(wanted, *run, [1])


@pytest.mark.parametrize(("size", "name"), [(2, "rider"), (3, "penalty"), (2, "hook")])
def test_a_gradient_that_two_stages_would_inject_is_an_error(on_ranks, size, name):
    def run(blocks, x):
        return chain(blocks[1:], skip := INJECTIONS[name](blocks[0](x) * 2)) + skip

    message = r"would apply (a hook|the autograd function).* twice"
    on_ranks(size, is_refused, keep=False, model=lambda: Model(run), message=message)


@pytest.mark.ranks(2, 3)
def test_a_hook_may_collect_the_outputs_of_blocks(cluster):
    def collecting():
        model = Model(lambda blocks, x: found.clear() or chain(blocks, x) + sum(found))
        for block in model.blocks:
            block.register_forward_hook(lambda *io: found.append(io[2].square().mean()))
        return model

    found = []
    check(cluster, job(pipeline(cluster.world_size), collecting, batches=rows))


class Nested(nn.Sequential):
    def __init__(self, *sizes):
        super().__init__(nn.Linear(*sizes), nn.Tanh())

    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(("size", "earlier_steps"), [(2, 0), (3, 1)])
def test_a_loss_that_a_hook_collects_inside_blocks_is_an_error(on_ranks, size, earlier_steps):
    def model():
        return Model(lambda blocks, x: found.clear() or chain(blocks, x) + sum(found), Nested)

    def add_hooks(wanted, model, optimizer):
        train(wanted, model, optimizer, range(earlier_steps))
        for block in model.blocks:
            block[0].register_forward_hook(lambda *io: found.append(io[2].square().mean()))

    found, message = [], r"a hook or a list.*inside blocks\.[01]"
    on_ranks(size, is_refused, keep=False, model=model, message=message, before=add_hooks)


@pytest.mark.ranks(2)
def test_a_hook_that_only_watches_is_left_alone(cluster):
    def watched():
        model = Model(chain)
        model.blocks[0].register_forward_hook(lambda *io: sizes.append(io[2].detach().norm()))
        return model

    sizes = []
    check(cluster, job(pipeline(), watched, batches=rows))
    assert sizes


def test_a_reentrant_checkpoint_around_two_stages_is_an_error(on_ranks):
    def run(blocks, x):
        return checkpoint(chain, blocks[1:], blocks[0](x), use_reentrant=True)

    on_ranks(2, is_refused, keep=False, model=lambda: Model(run), message="use_reentrant=False")


class Balancing(nn.Linear):
    """A router whose bias follows a counter of its load, as DeepSeek's does."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("load", torch.zeros(4), persistent=False)
        self.register_buffer("balance", torch.zeros(4))

    def forward(self, x):
        scores = super().forward(x) + self.balance
        self.load += nn.functional.one_hot(scores.argmax(-1), 4).sum((0, 1))
        return x * scores.softmax(-1)


def rebalance(model, optimizer=None, step=None):
    for block in model.blocks:
        block.balance += 0.3 * (block.load.mean() - block.load).sign()
        block.load.zero_()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("axis", [pipeline, context])
def test_a_counter_in_a_buffer_that_is_not_persistent(cluster, axis):
    wanted = job(axis(cluster.world_size), lambda: Model(chain, Balancing), batches=rows)
    wanted.before = rebalance
    model, optimizer = jobs.compose(cluster, wanted)
    for step in range(wanted.steps):
        rebalance(model)
        train(wanted, model, optimizer, [step])
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, wanted), 1e-9)
    assert model.blocks[0].balance.any()
    jobs.assert_same_on_all_ranks(cluster, model.buffers())
