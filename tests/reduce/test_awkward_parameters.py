"""Flattening and splitting must not change the mathematics."""

import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs
from tests.support.jobs import BMUF, CLIP, ENGINES, LARS, Job, accumulate, check, regression

STACKS = {
    **{name: engine | CLIP | accumulate(2) for name, engine in ENGINES.items()},
    "stage1+lars": ENGINES["stage1"] | CLIP | LARS,
    "stage3+lars": ENGINES["stage3"] | CLIP | LARS,
    "bmuf+lars": BMUF | LARS,
}
pytestmark = [
    pytest.mark.ranks(2, 3),
    pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS),
]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(11, 5), nn.Linear(5, 5)
        self.output = nn.Linear(5, 11, bias=False)
        self.output.weight = self.embedding.weight
        self.double()

    def forward(self, x):
        return self.output(self.mix(self.embedding((x[:, 0] * 7).long() % 11)))[:, :3]


def test_tied_weights_stay_one_tensor_that_is_updated_and_counted_once(cluster, stack):
    model, _ = check(cluster, Job(stack, Tied))
    assert model.output.weight is model.embedding.weight
    state = metaopt.full_state_dict(model)
    assert state["output.weight"] is state["embedding.weight"]


class Oddments(nn.Module):
    def __init__(self, *shapes, dtype=torch.float64):
        super().__init__()
        self.all = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)

    def forward(self, x):
        return sum(((x[:, :3] + p.sum()).sin().abs() for p in self.all), start=x[:, :3])


@pytest.mark.parametrize(
    "shapes",
    [[()], [(1,)], [(2,)], [(0,), (3,)], [(), (0, 4), (1, 1), (60,), (0,)], [(0,)]],
    ids=str,
)
def test_tiny_and_empty_parameters(cluster, stack, shapes):
    check(cluster, Job(stack, lambda: Oddments(*shapes)))


def test_complex_parameters(cluster, stack):
    def loss(model, step, rank):
        return model(jobs.batch(step, rank)[0]).real.mean(), 1 + rank

    check(cluster, Job(stack, lambda: Oddments((3, 3), (), dtype=torch.complex128), loss=loss))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(5, 7).double(), nn.Linear(7, 7), nn.Linear(7, 3).double()

    def forward(self, x):
        return self.c(self.b(self.a(x).float()).double())


def test_float32_beside_float64(cluster, stack):
    model, _ = check(cluster, Job(stack, Mixed), tolerance=1e-6)
    assert (model.a.weight.dtype, model.b.weight.dtype) == (torch.float64, torch.float32)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(5, 3, (3, 2)).double().to(memory_format=torch.channels_last)
        self.register_buffer("pattern", torch.rand(5, 3, 2, dtype=torch.float64))

    def forward(self, x):
        return self.conv(x[:, :, None, None] * self.pattern).flatten(1)


def test_channels_last_is_kept(cluster, stack):
    model, _ = check(cluster, Job(stack, Convolution))
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert not model.conv.weight.is_contiguous()


def test_frozen_parameters_rest_and_a_loss_modules_parameter_trains(cluster, stack):
    def model():
        net = jobs.mlp()
        net[2].requires_grad_(False)
        vars(net)["outside"] = nn.Parameter(torch.rand(3, dtype=torch.float64))
        return net

    def optimizer(net):
        return torch.optim.SGD([*net.parameters(), net.outside], 0.1, 0.9, weight_decay=0.1)

    def loss(net, step, rank):
        value, weight = regression(net, step, rank)
        return value * net.outside.exp().mean(), weight

    net, _ = check(cluster, Job(stack, model, optimizer, loss))
    torch.manual_seed(0)
    start = model()
    assert torch.equal(jobs.gathered(net[2].weight), start[2].weight)
    assert not torch.equal(net.outside, start.outside)


def test_a_sparse_gradient_from_a_function_is_made_dense(cluster, stack):
    def loss(model, step, rank, sparse):
        rows = torch.tensor([step % 7, rank, rank])
        return model(rows, sparse).square().mean(), 3

    class Lookup(nn.Linear):
        def forward(self, rows, sparse):
            return nn.functional.embedding(rows, self.weight, sparse=sparse)

    def model():
        return Lookup(5, 7).double()

    dense = check(cluster, Job(stack, model, loss=lambda *a: loss(*a, sparse=False)))[1]
    job = Job(stack, model, loss=lambda *a: loss(*a, sparse=True))
    net, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, net, optimizer, range(job.steps))
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(dense))
