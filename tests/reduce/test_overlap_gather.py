"""`overlap_gather` changes when weights arrive, and never a bit of what a script sees."""

import contextlib
import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import metaopt
from metaopt.parameters.in_flight import ArrivingParameter
from tests.support import jobs
from tests.support.jobs import CLIP, Job, accumulate, toggle
from tests.support.measure import on_accelerator_path, over_sockets
from tests.support.spread import on_sizes

MASTER = toggle("amp", mode="master")


def sharding(stage, overlap, bucket_mb=jobs.TINY_BUCKETS["bucket_mb"]):
    return toggle("sharding", stage=stage, overlap_gather=overlap, bucket_mb=bucket_mb)


def in_flight(model):
    return [name for name, p in model.named_parameters() if isinstance(p, ArrivingParameter)]


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@torch.no_grad()
def evaluate(model, optimizer):
    return model(jobs.batch(50, 0)[0].to(model[0].weight.dtype))


@torch.no_grad()
def edit(model, optimizer):
    model[2].weight.mul_(0.9)
    model[4].bias.data.add_(0.01)
    model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3)


def per_sample_gradients(model, optimizer):
    x = jobs.batch(50, 0)[0].to(model[0].weight.dtype)
    return torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x).detach()


BETWEEN_STEPS = [
    evaluate,
    lambda model, _: copy.deepcopy(model.state_dict()),
    edit,
    lambda model, _: [p.tolist() for p in reversed(list(model.parameters()))],
    lambda model, _: metaopt.full_state_dict(model),
    lambda model, _: list(copy.deepcopy(model).parameters()),
    lambda model, _: pickle.loads(pickle.dumps(list(model.parameters()))),
    lambda model, _: torch.cat([model[4].bias, model[0].bias]).detach(),
    lambda model, optimizer: saved_and_loaded(optimizer.state_dict())["state"],
    lambda model, optimizer: optimizer.layer_norms(),
    lambda model, _: (
        model.load_state_dict(dict.fromkeys(["4.bias"], torch.ones(3)), strict=False) and None
    ),
    lambda model, optimizer: optimizer.synchronize(),
    per_sample_gradients,
]


def story(cluster, fields):
    """All that a script sees, which does something else after each update."""
    model, optimizer = jobs.compose(cluster, job := Job(fields, optimizer=jobs.adamw))
    seen, overlapped = [], []
    for step, look in enumerate(BETWEEN_STEPS):
        jobs.train(cluster, job, model, optimizer, [2 * step, 2 * step + 1])
        overlapped.append(bool(in_flight(model)))
        seen.append(look(model, optimizer))
    return [seen, jobs.weights(optimizer)], overlapped


@on_sizes(
    ["stage", "fields", "path"],
    [
        (3, "stage1", 1, CLIP, contextlib.nullcontext),
        (2, "stage2-masters", 2, MASTER | accumulate(2), contextlib.nullcontext),
        (3, "stage2-accelerator", 2, {}, on_accelerator_path),
    ],
)
def test_whatever_comes_between_steps_sees_the_same_bits(cluster, stage, fields, path):
    with path():
        expected, _ = story(cluster, sharding(stage, False) | fields)
        actual, overlapped = story(cluster, sharding(stage, True) | fields)
    jobs.assert_close(actual, expected, 0)
    assert all(overlapped)


@pytest.mark.ranks(2)
def test_a_module_waits_for_its_own_bucket_and_a_rank_may_look_alone(cluster):
    def model():
        return nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(3))).double()

    net, optimizer = jobs.compose(cluster, Job(sharding(1, True), model))
    optimizer.minimize(net(torch.ones(7).double()).sum())
    optimizer.zero_grad()
    assert next(net.parameters()).device.type == "cpu"
    assert in_flight(net) == ["0.weight", "1.weight", "2.weight"]
    if cluster.is_main:
        net[1](torch.ones(7).double())
        assert in_flight(net) == ["0.weight", "2.weight"]
    jobs.assert_same_on_all_ranks(cluster, net.parameters())
    assert {type(p) for p in net.parameters()} == {nn.Parameter}


@pytest.mark.ranks(2)
def test_a_view_from_before_the_step_has_the_new_values(cluster):
    net, optimizer = jobs.compose(cluster, job := Job(sharding(1, True)))
    view = net[2].weight.detach().numpy()
    jobs.train(cluster, job, net, optimizer, [0])
    seen = view.copy()
    assert in_flight(net)
    assert seen.tolist() == net[2].weight.tolist()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", [contextlib.nullcontext, over_sockets])
def test_a_transformer_evaluates_and_saves_the_same_bits(cluster, way, tmp_path):
    def model():
        layers = [nn.TransformerEncoderLayer(128, 2, 256, 0.0, batch_first=True) for _ in range(2)]
        return nn.Sequential(*layers)

    def run(overlap, folder):
        with way():
            net, optimizer = jobs.compose(cluster, Job(sharding(1, overlap, 0.3), model))
        x = torch.randn(2, 3, 128, generator=torch.Generator().manual_seed(cluster.rank))
        optimizer.minimize(net(x).sin().mean())
        with torch.no_grad():
            output = net.eval()(x)
        optimizer.minimize(net.train()(x).sin().mean())
        assert bool(in_flight(net)) == overlap
        metaopt.save(folder, net, optimizer)
        optimizer.minimize(net(x).sin().mean())
        metaopt.load(folder, net, optimizer)
        return output, net.state_dict()

    jobs.assert_close(run(True, tmp_path / "on"), run(False, tmp_path / "off"), 0)


@pytest.mark.ranks(2)
def test_code_that_was_compiled_before_compose_turns_it_off_too(cluster):
    net = jobs.mlp()
    compiled, x = torch.compile(lambda x: net(x).sum(), backend="eager"), jobs.batch(0, 0)[0]
    compiled(x)
    _, optimizer = metaopt.compose(
        net, jobs.sgd(net), metaopt.DistributedStrategy(**sharding(1, True))
    )
    with pytest.warns(metaopt.StrategyWarning, match="overlap_gather is off"):
        optimizer.minimize(compiled(x))
    assert not in_flight(net)


@pytest.mark.ranks(2)
def test_torch_compile_turns_it_off_with_a_warning(cluster):
    job = Job(sharding(1, True), steps=4)
    net, optimizer = jobs.compose(cluster, job)
    torch.compiler.reset()
    jobs.train(cluster, job, net, optimizer, range(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = torch.compile(net, backend="eager", fullgraph=True)
        jobs.train(cluster, job, compiled, optimizer, range(2, 4))
    assert [w.category for w in caught].count(metaopt.StrategyWarning) == 1
    assert not in_flight(net)
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), 1e-9)
