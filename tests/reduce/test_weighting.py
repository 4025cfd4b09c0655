"""The weight is in the loss during backward, where the user's own code must not notice it."""

import pytest
import torch

import metaopt
from tests.support import jobs


@pytest.mark.ranks(2, 3)
def test_both_kinds_of_parameter_hook_see_the_gradient_of_the_ranks_own_loss(cluster):
    model, seen = jobs.mlp(), []
    model[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    model[0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    model, optimizer = metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy())
    loss, weight = jobs.regression(model, 0, cluster.rank)
    (expected,) = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    optimizer.minimize(loss, weight)
    jobs.assert_close(seen[1:], [expected, expected])


@pytest.mark.ranks(2, 3)
@jobs.each_engine
def test_leaves_outside_the_optimizer_get_the_gradient_of_the_ranks_own_loss(cluster, engine):
    def backward(model, run):
        torch.manual_seed(1)
        x, y = jobs.batch(0, cluster.rank)
        leaves = [x.requires_grad_(), (other := torch.nn.Linear(3, 3).double()).weight]
        run((other(model(x)) - y).square().mean(), len(y))
        return [leaf.grad for leaf in leaves]

    model, optimizer = jobs.compose(cluster, jobs.Job(engine))
    found = backward(model, optimizer.minimize)
    torch.manual_seed(0)
    jobs.assert_close(found, backward(jobs.mlp(), lambda loss, _: loss.backward()))
