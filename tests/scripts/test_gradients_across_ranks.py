"""One rank's loss depends on other ranks' activations, and the ranks' weights differ.

Each model gives one loss for each row, and takes a function that joins the rows of all ranks. In
one process it runs on all the rows at once, and that function does nothing.
"""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_functional
from torch import nn

import metaopt
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import FLOAT16, Job, accumulate, below_stage_3, each_engine, toggle


class CentredLayer(nn.Linear):
    def forward(self, x, join):
        z = super().forward(x).tanh()
        return z - join(z).mean(0)


class Centred(nn.Module):
    """Subtracts the mean over all ranks' rows, as a synchronised BatchNorm does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([CentredLayer(5, 7), CentredLayer(7, 7)])
        self.head = nn.Linear(7, 3)
        self.double()

    def forward(self, x, y, join):
        for layer in self.layers:
            x = layer(x, join)
        return (self.head(x) - y).square().mean(1)


class Contrastive(nn.Module):
    """The keys of all ranks are each query's negatives."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList([nn.Linear(5, 4), nn.Linear(3, 4, bias=False)]).double()

    def forward(self, x, y, join):
        queries, keys = self.towers[0](x), self.towers[1](y)
        return (queries @ join(keys).T).logsumexp(1) - (queries * keys).sum(1)


class Decorrelating(Contrastive):
    """Every rank computes one and the same loss, from the rows of all."""

    def forward(self, x, y, join):
        a, b = join(self.towers[0](x)), join(self.towers[1](y))
        return (a.T @ b / len(a) - torch.eye(4)).square().mean().expand(len(x))


def with_gather(cluster, z):
    return cluster.gather(z, grad=True)


def with_all_reduce(cluster, z):
    return dist_functional.all_reduce(padded(cluster, z))


def with_all_gather(cluster, z):
    return sum(dist_functional.all_gather(padded(cluster, z)))


def with_own_function(cluster, z):
    return SumOverRanks.apply(padded(cluster, z))


def padded(cluster, z):
    """This rank's rows in their place among zeros."""
    sizes = plain.from_all_ranks(len(z))
    return nn.functional.pad(z, (0, 0, sum(sizes[: cluster.rank]), sum(sizes[cluster.rank + 1 :])))


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context, gradient):
        return SumOverRanks.forward(context, gradient)


def two_six_or_three(step, rank):
    return (2, 6, 3)[(step + rank) % 3]


def run(cluster, job, join=with_gather, rows=two_six_or_three, weight=two_six_or_three):
    """Returns the trained model, and the one that one process trained."""
    k_steps = job.strategy.get("gradient_accumulation_configs", {}).get("k_steps", 1)
    model, optimizer = jobs.compose(cluster, job)
    dtype = next(model.parameters()).dtype

    def batch(step, rank):
        return [part.to(dtype) for part in jobs.batch(step, rank, rows(step, rank))]

    for step in range(4):
        losses = model(*batch(step, cluster.rank), lambda z: join(cluster, z))
        optimizer.minimize(losses.mean(), weight(step, cluster.rank))
    optimizer.flush()
    assert optimizer.updates == math.ceil(4 / k_steps)

    plain_model, plain_optimizer = plain.build(job)
    ranks, terms = range(cluster.world_size), []
    for step in range(4):
        x, y = map(torch.cat, zip(*(batch(step, rank) for rank in ranks), strict=True))
        losses = plain_model(x, y, lambda z: z).split([rows(step, rank) for rank in ranks])
        terms += [(losses[rank].mean(), weight(step, rank)) for rank in ranks]
        if (step + 1) % k_steps == 0 or step == 3:
            plain.update(plain_optimizer, terms)
            terms = []
    return model, plain_model


def assert_equal_in_float16(job, model, plain_model):
    """To 1% of the way that each parameter moved. float16 rounds at 0.05%."""
    start, end = plain.build(job)[0].state_dict(), plain_model.state_dict()
    for name, value in metaopt.full_state_dict(model).items():
        assert (value - end[name]).norm() < 0.01 * (start[name] - end[name]).norm(), name


@pytest.mark.ranks(2, 3)
@each_engine
@pytest.mark.parametrize("model", [Centred, Contrastive])
def test_gathered_rows_with_unequal_batches(cluster, engine, model):
    plain.assert_same_weights(*run(cluster, Job(engine, model)))


@pytest.mark.ranks(3)
@plain.at_stages(0, 3)
def test_one_loss_that_all_ranks_compute(cluster, engine):
    plain.assert_same_weights(*run(cluster, Job(engine, Decorrelating)))


@pytest.mark.ranks(3)
@plain.at_stages(1, 3)
@pytest.mark.parametrize("join", [with_all_reduce, with_all_gather, with_own_function])
def test_collectives_that_the_script_calls_itself(cluster, engine, join):
    plain.assert_same_weights(*run(cluster, Job(engine, Centred), join))


@pytest.mark.ranks(2)
@each_engine
@pytest.mark.parametrize(
    "fields",
    [accumulate(3), toggle("recompute", checkpoints=["CentredLayer"])],
    ids=["accumulation", "recompute"],
)
def test_weights_that_count_tokens_under_other_toggles(cluster, engine, fields):
    def tokens(step, rank):
        return 7 + 90 * ((step + 2 * rank) % 3) + 300 * step

    plain.assert_same_weights(*run(cluster, Job(engine | fields, Centred), weight=tokens))


@pytest.mark.ranks(3)
@each_engine
@pytest.mark.parametrize("join", [with_gather, with_all_reduce])
def test_a_rank_of_weight_0_whose_activations_others_use(cluster, engine, join):
    def weight(step, rank):
        return 0 if rank == step % cluster.world_size else two_six_or_three(step, rank)

    plain.assert_same_weights(*run(cluster, Job(engine, Contrastive), join, weight=weight))


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
def test_a_rank_with_no_rows_and_so_a_loss_of_nan(cluster, engine):
    def rows(step, rank):
        return 0 if rank == step % cluster.world_size else two_six_or_three(step, rank)

    plain.assert_same_weights(*run(cluster, Job(engine, Centred), rows=rows, weight=rows))


@pytest.mark.ranks(2)
@plain.at_stages(0, 2, 3)
@pytest.mark.parametrize(
    ("sizes", "k_steps"),
    [([1e9] * 4, 1), ([1e-9] * 4, 1), ([1, 1e9, 1e-9, 1], 1), ([1, 1e9, 1e9, 1], 2)],
    ids=["huge", "tiny", "changing between windows", "changing inside a window"],
)
def test_the_size_of_weights_does_not_matter_in_float16(cluster, engine, sizes, k_steps):
    job = Job(engine | FLOAT16 | accumulate(k_steps), lambda: Contrastive().float())
    trained = run(cluster, job, weight=lambda step, rank: sizes[step] * (1 + 2 * rank))
    assert_equal_in_float16(job, *trained)


@pytest.mark.ranks(3)
@below_stage_3
@pytest.mark.parametrize("fields", [{}, FLOAT16], ids=["full precision", "float16"])
def test_a_rank_that_steps_with_no_backward(cluster, engine, fields):
    def loss(model, step, rank):
        value, rows = jobs.regression(model, step, rank)
        return value, 0 if rank == step % cluster.world_size else 1e6 * rows

    def loop(model, optimizer, value, weight):
        if weight:
            optimizer.backward(value, weight)
        optimizer.step()

    job = Job(engine | fields, loss=loss)  # Autocast leaves its float64 weights alone.
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(4), loop)
    plain_model, plain_optimizer = plain.build(job)
    plain.train(cluster, job, plain_model, plain_optimizer, range(4))
    plain.assert_same_weights(model, plain_model)


@pytest.mark.ranks(2)
@below_stage_3
@pytest.mark.parametrize("when", ["before compose", "after compose"])
def test_a_hook_sees_the_gradient_of_the_ranks_own_mean_loss(cluster, engine, when):
    seen = []

    def hooked(model):
        model[2].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        return model

    early = when == "before compose"
    job = Job(engine | accumulate(2), lambda: hooked(jobs.mlp()) if early else jobs.mlp())
    model, optimizer = jobs.compose(cluster, job)
    model, twin = model if early else hooked(model), jobs.mlp()
    for step in range(4):
        twin.load_state_dict(metaopt.full_state_dict(model))
        optimizer.minimize(*jobs.regression(model, step, cluster.rank))
        loss, _ = jobs.regression(twin, step, cluster.rank)
        jobs.assert_close(seen, list(torch.autograd.grad(loss, twin[2].weight)))
        seen.clear()


@pytest.mark.ranks(2)
def test_gathered_rows_stay_inside_a_replica(cluster):
    jobs.compose(cluster, Job(toggle("localsgd", k_steps=2)))
    z = torch.full((2, 3), float(cluster.rank), requires_grad=True)
    jobs.assert_close(cluster.gather(z, grad=True), z, 0)
