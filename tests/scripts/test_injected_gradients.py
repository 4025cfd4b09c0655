"""A micro-batch's weight, and the loss scale, reach all of its gradient.

The one process that these are compared with injects nothing: it has the side loss in its loss.
"""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import metaopt
from tests.axes import jobs as axes
from tests.scripts import plain
from tests.scripts import test_gradients_across_ranks as across
from tests.support import jobs
from tests.support.injections import INJECTIONS, side_loss
from tests.support.jobs import ENGINES, FLOAT16, Job, accumulate, toggle

FUNCTIONS = [name for name in INJECTIONS if name != "hook"]


class Block(nn.Linear):
    inject = None

    def forward(self, x):
        y = super().forward(x).tanh()
        if self.inject is None:
            self.side_loss = side_loss(y)
            return y
        return self.inject(y)


def network(injection=None):
    model = nn.Sequential(Block(5, 5), Block(5, 5), Block(5, 5), Block(5, 5), nn.Linear(5, 3))
    for block in model[:4]:
        block.inject = INJECTIONS.get(injection)
    return model.double()


def tokens(step, rank):
    return (256, 0, 7, 90)[(step + rank) % 4]


def loss_of(model, step, rank):
    loss, _ = jobs.regression(model, step, rank)
    return loss + sum(getattr(each, "side_loss", 0) for each in model), tokens(step, rank)


def in_one_process(cluster, k_steps=1, loss=loss_of):
    model, optimizer = plain.build(Job(model=network))
    for first in range(0, 4, k_steps):
        steps, ranks = range(first, first + k_steps), range(cluster.world_size)
        plain.update(optimizer, [loss(model, step, rank) for step in steps for rank in ranks])
    return model


def train(cluster, fields, injection, loss=loss_of):
    job = Job(fields, functools.partial(network, injection), loss=loss)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(4))
    return model


@pytest.mark.ranks(2, 3)
@plain.at_stages(0, 3)
@pytest.mark.parametrize("injection", INJECTIONS)
@pytest.mark.parametrize("k_steps", [1, 2])
def test_under_unequal_weights(cluster, engine, injection, k_steps):
    model = train(cluster, engine | accumulate(k_steps), injection)
    plain.assert_same_weights(model, in_one_process(cluster, k_steps))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("injection", FUNCTIONS)
@pytest.mark.parametrize("fields", [{}, toggle("recompute", checkpoints=["Block"])], ids=str)
def test_under_a_loss_scale(cluster, injection, fields):
    """Autocast leaves float64 alone, but the loss is scaled."""
    model = train(cluster, FLOAT16 | accumulate(2) | fields, injection)
    plain.assert_same_weights(model, in_one_process(cluster, 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [{}, FLOAT16], ids=["full precision", "float16"])
def test_inside_a_reentrant_checkpoint(cluster, fields):
    def loss(model, step, rank):
        x, y = jobs.batch(step, rank)
        output = checkpoint(model, x.requires_grad_(), use_reentrant=True)
        return (output - y).square().mean(), tokens(step, rank)

    plain.assert_same_weights(train(cluster, fields, "rider", loss), in_one_process(cluster))


@pytest.mark.ranks(2)
def test_inside_compiled_blocks(cluster):
    jobs.reset_compiler()
    model = train(cluster, toggle("compile", backend="aot_eager"), "rider")
    plain.assert_same_weights(model, in_one_process(cluster))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("mode", ["1F1B", "ZeroBubble"])
@pytest.mark.parametrize("fields", [{}, FLOAT16], ids=["full precision", "float16"])
def test_in_a_pipeline(cluster, mode, fields):
    def loss_fn(output, y):
        return (output - y).square().mean(), 1 + int(y.gt(0).sum())

    job = Job(axes.pipeline(schedule_mode=mode) | fields, functools.partial(network, "rider"))
    model, optimizer = jobs.compose(cluster, job)
    expected, plain_optimizer = plain.build(Job(model=network))
    for step in range(3):
        optimizer.train_batch(*jobs.batch(step, optimizer.topology.data_rank, 5), loss_fn)
        terms = []
        for rank in range(optimizer.topology.data_size):
            for x, y in zip(*(t.split([2, 2, 1]) for t in jobs.batch(step, rank, 5)), strict=True):
                loss, weight = loss_fn(expected(x), y)
                terms.append((loss + sum(block.side_loss for block in expected[:4]), weight))
        plain.update(plain_optimizer, terms)
    plain.assert_same_weights(model, expected)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("fields", [{}, FLOAT16], ids=["full precision", "float16"])
def test_beside_tokens_that_travel_to_experts(cluster, fields):
    def build(inject):
        model = axes.plain(blocks=2)
        for block in model.blocks:
            block.router.register_forward_hook(lambda _, __, output: inject(output))
        return model

    def loss(model, step, rank):
        ids, labels, loss_fn = axes.batch(model, step, rank)
        return loss_fn(model(ids), labels)[0], tokens(step, rank)

    def with_side_losses(model, step, rank):
        value, weight = loss(model, step, rank)
        return value + sum(side_loss(kept.pop()) for _ in model.blocks), weight

    kept = []
    strategy = axes.expert(axes.plain, cluster.world_size) | fields
    job = Job(strategy, functools.partial(build, INJECTIONS["rider"]), loss=loss, steps=3)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(3))
    alone = Job(model=functools.partial(build, kept.append), loss=with_side_losses)
    expected, plain_optimizer = plain.build(alone)
    plain.train(cluster, alone, expected, plain_optimizer, range(3))
    plain.assert_same_weights(model, expected)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("fields", [{}, ENGINES["stage3"], FLOAT16], ids=["0", "3", "float16"])
@pytest.mark.parametrize("form", ["ignores its gradient", "uses its gradient", "is halved"])
def test_a_hook_on_the_loss_that_runs_the_real_backward(cluster, fields, form):
    """As GradCache does: the loss is a leaf, and its hook runs the model again in two chunks."""

    def cached(model, step, rank):
        x, y = jobs.batch(step, rank)
        with torch.no_grad():
            output = model(x)
        loss = (output.requires_grad_() - y).square().mean() * (2 if form == "is halved" else 1)
        loss.backward()

        def run_again(gradient):
            with torch.enable_grad():
                for rows, known in zip(x.tensor_split(2), output.grad.tensor_split(2), strict=True):
                    surrogate = (model(rows) * known).sum()
                    (
                        surrogate if form == "ignores its gradient" else surrogate * gradient
                    ).backward()

        (leaf := loss.detach().requires_grad_()).register_hook(run_again)
        return leaf / 2 if form == "is halved" else leaf, tokens(step, rank)

    def direct(model, step, rank):
        return jobs.regression(model, step, rank)[0], tokens(step, rank)

    plain.assert_same_weights(
        train(cluster, fields, None, cached), in_one_process(cluster, 1, direct)
    )


@pytest.mark.ranks(2, 3)
def test_a_hook_that_clamps_the_gradient_of_an_activation(cluster):
    def loss(model, step, rank):
        x, y = jobs.batch(step, rank)
        (output := model(x)).register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        return (output - y).square().mean(), 1 + tokens(step, rank)

    jobs.check(cluster, Job(loss=loss))


class Scaled(torch.autograd.Function):
    """As fused losses do, it scales a gradient from forward, out of torch's sight."""

    @staticmethod
    def forward(context, output, target, form):
        context.form = form
        context.save_for_backward(2 * (output - target) / target.numel())
        return (output - target).square().mean()

    @staticmethod
    def backward(context, gradient):
        (known,) = context.saved_tensors
        if context.form == "item":
            return known * gradient.item(), None, None
        result = torch.empty_like(known) if context.form == "new" else known
        result.numpy()[:] = known.numpy() * gradient.numpy()
        return result, None, None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["item", "new", "in place"])
def test_a_kernel_of_its_own_is_not_taken_for_an_injection(cluster, form):
    function = type("Fresh", (Scaled,), {})  # What is known of a class would hide the other forms.

    def loss(model, step, rank):
        x, y = jobs.batch(step, rank)
        return function.apply(model(x), y, form), len(y)

    plain.check(cluster, Job(FLOAT16, loss=loss))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_collective_that_a_checkpoint_runs_again_carries_no_gradient(cluster, reentrant):
    def counting(model, x):
        dist.all_reduce(torch.tensor(len(x)))
        return model(x)

    def loss(model, step, rank):
        x, y = jobs.batch(step, rank)
        output = checkpoint(counting, model, x.requires_grad_(), use_reentrant=reentrant)
        return (output - y).square().mean(), tokens(step, rank)

    plain.assert_same_weights(train(cluster, {}, "rider", loss), in_one_process(cluster))


def by_default(cluster, z):
    return cluster.gather(z)


def with_a_helper(cluster, z):
    return ThroughAHelper.apply(across.padded(cluster, z))


def summed(tensor):
    dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
    return total


class ThroughAHelper(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: summed(tensor))
    backward = staticmethod(lambda context, gradient: summed(gradient))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("join", [by_default, with_a_helper, across.with_own_function])
def test_gradients_that_cross_ranks_of_which_one_has_weight_0(cluster, join):
    plain.assert_same_weights(
        *across.run(cluster, Job({}, across.Contrastive), join, weight=tokens)
    )


def in_a_hook(cluster, z):
    own = across.padded(cluster, z)
    own.register_hook(summed)
    return own + (summed(own.detach()) - own.detach())


def out_of_sight(cluster, z):
    class Hidden(torch.autograd.Function):
        forward = staticmethod(
            lambda context, tensor, call: (setattr(context, "call", call), call(tensor))[1]
        )
        backward = staticmethod(lambda context, gradient: (context.call(gradient), None))

    return Hidden.apply(across.padded(cluster, z), summed)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("join", [in_a_hook, out_of_sight])
def test_any_other_collective_in_backward_is_exact_or_an_error(cluster, join):
    job = Job({}, across.Contrastive)
    plain.assert_same_weights(*across.run(cluster, job, join, weight=lambda step, rank: 3 + step))
    with pytest.raises(metaopt.MetaoptError, match="weights could not be applied"):
        across.run(cluster, job, join)


@pytest.mark.ranks(2)
def test_so_is_a_gather_whose_backward_came_before_the_weight_was_known(cluster):
    model, optimizer = jobs.compose(cluster, Job({}, across.Contrastive))
    model(*jobs.batch(0, cluster.rank), cluster.gather).mean().backward()
    with pytest.raises(metaopt.MetaoptError, match="weights could not be applied"):
        optimizer.minimize(torch.zeros((), requires_grad=True), weight=1 + cluster.rank)


@pytest.mark.ranks(2)
def test_a_gather_with_gradient_between_replicas_must_say_what_it_means(cluster):
    jobs.compose(cluster, Job(toggle("localsgd", k_steps=2)))
    z = torch.ones(1, requires_grad=cluster.is_main)
    with pytest.raises(metaopt.MetaoptError, match="grad=True"):
        cluster.gather(z)
    assert cluster.gather(z, grad=False).tolist() == [1, 1]
