"""The engine's hooks beside the rest of autograd's machinery."""

import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import metaopt
from tests.support import jobs
from tests.support.jobs import ENGINES, LARS, Job, accumulate, check, regression
from tests.support.oracle import Oracle
from tests.support.spread import spread


def gan():
    torch.manual_seed(0)
    return jobs.mlp(), nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1)).double()


def critic_loss(generator, critic, step, rank):
    noise, real = jobs.batch(step, rank, size=4)
    return (F.softplus(critic(generator(noise).detach())) + F.softplus(-critic(real))).mean()


def generator_loss(generator, critic, step, rank):
    return F.softplus(-critic(generator(jobs.batch(step, rank, size=4)[0]))).mean()


@spread(engine=ENGINES, k_steps=[1, 3], set_to_none=[True, False])
def test_gan(cluster, engine, k_steps, set_to_none):
    strategy = metaopt.DistributedStrategy(**engine, **accumulate(k_steps))
    generator, critic = gan()
    _, generator_optimizer = metaopt.compose(generator, jobs.adamw(generator), strategy)
    _, critic_optimizer = metaopt.compose(critic, jobs.adamw(critic), strategy)
    for step in range(9):
        critic_optimizer.zero_grad(set_to_none)
        critic_optimizer.backward(critic_loss(generator, critic, step, cluster.rank))
        critic_optimizer.step()
        generator_optimizer.minimize(generator_loss(generator, critic, step, cluster.rank))

    models = gan()
    players = [(jobs.adamw(models[1]), critic_loss), (jobs.adamw(models[0]), generator_loss)]
    for step in range(9):
        for optimizer, loss in players:
            mean = sum(loss(*models, step, rank) for rank in range(cluster.world_size))
            (mean / cluster.world_size / k_steps).backward(
                inputs=optimizer.param_groups[0]["params"]
            )
            if (step + 1) % k_steps == 0:
                optimizer.step()
                optimizer.zero_grad()
    jobs.assert_close(jobs.weights(critic_optimizer), jobs.weights(players[0][0]))
    jobs.assert_close(jobs.weights(generator_optimizer), jobs.weights(players[1][0]))


@spread(engine=ENGINES, k_steps=[1, 3])
def test_two_forward_passes_for_one_backward_and_one_thrown_away(cluster, engine, k_steps):
    def loss(model, step, rank):
        if rank == 1 or engine == jobs.ENGINES["stage3"]:
            regression(model, 99, rank)
        left, right = (model(jobs.batch(step + side, rank, size=3)[0]) for side in (0, 50))
        return (left - right - 1).square().mean(), 3

    check(cluster, Job(engine | accumulate(k_steps), loss=loss))


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.last, self.twice = nn.Linear(5, 6), nn.Linear(6, 3), nn.Linear(6, 6)
        self.reentrant = reentrant
        self.double()

    def forward(self, x, times):
        x = self.first(x)
        for _ in range(times):
            x = checkpoint(self.twice, x, use_reentrant=self.reentrant).tanh()
        return self.last(x)


@spread(engine=ENGINES, k_steps=[1, 3], reentrant=[True, False])
def test_activation_checkpoints_on_a_layer_used_again(cluster, engine, k_steps, reentrant):
    def loss(model, step, rank):
        return regression(model, step, rank, 1 + (rank + step // 2) % 3)

    check(cluster, Job(engine | accumulate(k_steps), lambda: Recomputed(reentrant), loss=loss))


@spread(engine=ENGINES, when=["before", "after"])
def test_torch_compile(cluster, engine, when):
    def loss(model, step, rank):
        x, y = jobs.batch(step, rank, size=4)
        return (model(x) - y).square().mean(), 1 + rank

    lars = jobs.toggle("lars", lars_coeff=0.05, exclude_from_weight_decay=["0.bias"])
    job = Job(engine | lars | accumulate(2) | jobs.toggle("amp"), jobs.casting_mlp, loss=loss)
    torch.compiler.reset()
    warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo's own look at an input.
    torch.manual_seed(0)
    model = job.model()
    if when == "before":
        model = torch.compile(model, backend="aot_eager")
    strategy = metaopt.DistributedStrategy(**job.strategy)
    model, optimizer = metaopt.compose(model, job.optimizer(model), strategy)
    if when == "after":
        model = torch.compile(model, backend="aot_eager")
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    jobs.assert_equals_oracle(cluster, optimizer, Oracle(job, cluster.world_size).run())
    job.model().load_state_dict(metaopt.full_state_dict(model))


@spread(engine=jobs.WHOLE_WEIGHTS, precision={"unscaled": {}, "scaled": jobs.FLOAT16})
def test_what_was_in_grad_joins_the_micro_batch(cluster, engine, precision):
    def penalty(model):
        return model[0].weight.square().sum() + model.spare.square().sum()

    def model():
        net = jobs.casting_mlp()
        net.spare = nn.Parameter(torch.ones(4, dtype=torch.float64))
        return net

    def loss(net, step, rank):
        value, weight = regression(net, step, rank)
        return value + penalty(net), weight

    job = Job(engine | LARS | accumulate(2) | precision, model, loss=loss)
    net, optimizer = jobs.compose(cluster, job)
    for step in range(job.steps):
        with net.no_sync():  # Outside, it is averaged before its weight is known: an error.
            penalty(net).backward()
        optimizer.backward(*regression(net, step, cluster.rank))
        optimizer.step()
    jobs.assert_equals_oracle(cluster, optimizer, Oracle(job, cluster.world_size).run())


@spread(engine=jobs.WHOLE_WEIGHTS)
def test_a_gradient_penalty(cluster, engine):
    def loss(model, step, rank):
        value, weight = regression(model, step, rank)
        slopes = torch.autograd.grad(value, list(model.parameters()), create_graph=True)
        return value + 0.1 * sum(slope.square().sum() for slope in slopes), weight

    check(cluster, Job(engine, loss=loss))


@spread(engine=ENGINES)
def test_a_collective_of_the_users_inside_backward(cluster, engine):
    def loop(model, optimizer, loss, weight):
        token = torch.ones(1)
        with hidden.pop().register_hook(lambda gradient: dist.all_reduce(token)):
            jobs.micro_batch(model, optimizer, loss, weight)
        assert token == cluster.world_size

    def model():
        net = jobs.mlp()
        net[1].register_forward_hook(lambda module, inputs, output: hidden.append(output))
        return net

    hidden = []
    check(cluster, Job(engine, model, loss=lambda *where: (regression(*where)[0], 3)), loop)
