"""Ranks that the script has seeded alike draw different numbers in forward, and only there."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import metaopt
from tests.axes import jobs as axes
from tests.scripts.plain import from_all_ranks
from tests.support import jobs
from tests.support.jobs import ENGINES, toggle

ONES = torch.ones(4, 32)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Dropout()) for _ in "ab")

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def composed(fields=None, seed=0, build=Dropping):
    torch.manual_seed(seed)
    model = build()
    return metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy(**fields or {}))


def mask(output):
    return str(output.eq(0).tolist())


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "fields", [{}, ENGINES["stage3"], {"recompute": True}, toggle("localsgd")], ids=str
)
def test_masks_differ_and_the_scripts_own_draws_do_not(cluster, fields):
    model, optimizer = composed(fields)
    masks = []
    for _ in cluster.iterate(range(2 + cluster.rank)):
        output = model(torch.ones(4 + cluster.rank, 32))
        masks += from_all_ranks(mask(output[:4]))
        optimizer.minimize(output.sum())
        assert len(set(from_all_ranks(torch.rand(()).item()))) == 1
    assert len(set(masks)) == len(masks)
    assert len(set(from_all_ranks(torch.rand(()).item()))) == 1


class Towers(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.encoder, self.dropout, self.reentrant = Dropping(), nn.Dropout(), reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.encode(x)
        return checkpoint(self.encode, x, use_reentrant=self.reentrant)

    def encode(self, x):
        return self.dropout(self.encoder(x))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("part", ["encode", "encoder", "dropout"])
def test_masks_differ_in_a_part_that_the_script_calls_directly(cluster, part):
    model, _ = composed(build=Towers)
    masks = [each for _ in range(2) for each in from_all_ranks(mask(getattr(model, part)(ONES)))]
    assert len(set(masks)) == len(masks)
    assert len(set(from_all_ranks(torch.rand(()).item()))) == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around", ["a part", "the model", "a part that the script calls"])
def test_a_recomputation_draws_what_forward_drew(cluster, around, reentrant):
    gradients = []
    for recomputes in (False, True):
        inner = reentrant if recomputes and around == "a part" else None
        model, _ = composed(build=functools.partial(Towers, inner))
        run = model.encode if around == "a part that the script calls" else model
        if recomputes and around != "a part":
            run = functools.partial(checkpoint, run, use_reentrant=reentrant)
        run(x := ONES.clone().requires_grad_()).square().sum().backward()
        gradients.append(x.grad)
    assert gradients[0].any()
    assert gradients[0].equal(gradients[1])


@pytest.mark.ranks(2)
def test_scripting_the_model_leaves_its_parts_as_they_are(cluster):
    model, _ = composed(build=lambda: nn.Sequential(nn.Sequential(nn.Dropout()), nn.PReLU()))
    parts = list(model.modules())
    assert torch.jit.script(model).eval()(ONES).equal(ONES)
    assert list(model.modules()) == parts


@pytest.mark.ranks(2)
def test_restoring_the_generator_gives_the_same_masks(cluster, tmp_path):
    model, optimizer = composed()
    metaopt.save(tmp_path, model, optimizer)
    state, first = torch.get_rng_state(), model(ONES)
    torch.set_rng_state(state)
    assert model(ONES).equal(first)
    metaopt.load(tmp_path, *(resumed := composed()))
    assert resumed[0](ONES).equal(first)


@pytest.mark.ranks(2)
def test_ranks_with_seeds_of_their_own_and_evaluation_draw_as_plain_torch_does(cluster):
    model, _ = composed(seed=cluster.rank)
    state, expected = torch.get_rng_state(), Dropping.forward(model, ONES)
    torch.set_rng_state(state)
    assert model(ONES).equal(expected)
    model, _ = composed()
    state = torch.get_rng_state()
    model.eval()(ONES)
    assert torch.get_rng_state().equal(state)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["pipeline", "tensor"])
def test_ranks_that_read_one_batch_draw_alike(cluster, axis):
    _, optimizer = composed(axes.axes(axes.plain, axis), build=lambda: axes.plain(dropout=0.5))
    loss = optimizer.train_batch(*axes.batch(axes.plain(), 0, 0))
    by_data_rank = set(from_all_ranks((optimizer.topology.data_rank, loss.item())))
    assert len(by_data_rank) == len({loss for _, loss in by_data_rank}) == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["model", "whole model", "in place", "function", "sequential"])
@pytest.mark.parametrize("parts", [False, True])
def test_under_the_users_own_compile(cluster, form, parts):
    jobs.reset_compiler()
    graphs = []

    def backend(graph, _):
        graphs.append(sum(node.op == "call_function" for node in graph.graph.nodes))
        return graph

    def build():
        model = Dropping().blocks[0] if form == "sequential" else Dropping()
        return nn.Sequential(model, nn.Identity()) if parts else model

    model, _ = composed(build=build)
    if form == "in place":
        model.compile(backend=backend)
    inner = (lambda x: model(x) * 2) if form == "function" else model
    options = {"backend": backend, "fullgraph": form == "whole model"}
    run = model if form == "in place" else torch.compile(inner, **options)
    masks = [each for _ in range(3) for each in from_all_ranks(mask(run(ONES)))]
    assert len(set(masks)) == 6
    assert graphs == {"function": [4, 1], "sequential": [2]}.get(form, [4])


@pytest.mark.ranks(2)
def test_the_model_can_still_be_copied_traced_and_transformed(cluster):
    model, _ = composed(build=lambda: jobs.mlp().float())
    x, file = torch.ones(2, 5), io.BytesIO()
    torch.save(model, file)
    forms = [
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        torch.export.export(model, (x,)).module(),
        torch.fx.symbolic_trace(model),
        torch.vmap(model),
        torch.compile(lambda x: model(x), backend="eager", fullgraph=True),
        torch.jit.trace(model, x),
        torch.jit.script(model),
    ]
    for form in forms:
        torch.testing.assert_close(form(x), model(x))
