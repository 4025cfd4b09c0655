"""How often blocks are compiled, and when their gradients arrive."""

import copy
import gc

import pytest
import torch
from torch import nn

import metaopt
from metaopt.reduce import graph_splitting
from tests.axes import jobs as axes
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, toggle
from tests.support.measure import over_sockets
from tests.support.spread import on_sizes

graphs = []


@torch._dynamo.register_backend
def counting(graph, inputs):
    graphs.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def same_shape(model, step, rank):
    tokens = torch.randint(
        axes.VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(10 * step + rank)
    )
    return model(tokens, use_cache=False).logits.square().mean(), 1 + rank


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "more",
    [
        ENGINES["data_parallel"],
        ENGINES["stage3"] | {"recompute": True},
        ENGINES["stage3"] | toggle("amp", mode="master"),
        ENGINES["stage2"] | toggle("qat", activation_bits=None),
    ],
    ids=["data_parallel", "stage3-recompute", "stage3-amp", "stage2-qat"],
)
def test_all_blocks_share_one_graph_and_hand_over_gradients_in_turn(cluster, more):
    jobs.reset_compiler()
    graphs.clear()
    fields = toggle("compile", backend="counting") | accumulate(2) | more
    job = Job(fields, axes.llama, loss=same_shape)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(5))
    assert len(graphs) == 1

    sent = []

    def note_traffic(block, arguments):
        arguments[0].register_hook(
            lambda _: sent.append(optimizer.stats()["bytes_sent_per_window"])
        )

    for block in model.model.layers:
        block.register_forward_pre_hook(note_traffic)
    loss, weight = same_shape(model, 5, cluster.rank)
    optimizer.stats()
    optimizer.minimize(loss, weight)
    assert len(sent) == len(model.model.layers)
    assert all(sent[1:])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["tensor", "pipeline", "context"])
def test_it_equals_one_process_on_another_axis(cluster, axis):
    jobs.reset_compiler()
    fields = axes.axes(axes.llama, axis) | toggle("compile", backend="eager")
    fields |= {"recompute": True} | (ENGINES["stage3"] if axis == "context" else {})
    axes.check(cluster, axes.job(fields, axes.llama, steps=1))


def test_inductor_and_a_copy_that_runs_its_own_weights():
    jobs.reset_compiler()
    model, x = torch.nn.Linear(3, 3), torch.ones(2, 3)
    metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy(compile=True, strict=True))
    with torch.no_grad():
        torch.testing.assert_close(model(x), x @ model.weight.T + model.bias)
        twin = copy.deepcopy(model)
        twin.bias += 1
        torch.testing.assert_close(twin(x), model(x) + 1)


def wide():
    """Its graph is cut at 1 MiB, here before an operation in place and between tied weights."""
    layers = [nn.Linear(5, 256), *(nn.Linear(256, 256) for _ in range(6)), nn.Linear(256, 3)]
    layers[-2].weight = layers[2].weight
    pairs = [module for layer in layers for module in (layer, nn.ReLU(inplace=True))]
    return nn.Sequential(*pairs[:-1]).double()


def compiled_by_the_user(job, when, **options):
    jobs.reset_compiler()
    graphs.clear()
    graph_splitting._requests.sizes.clear()  # Those of earlier tests in this process.
    torch.manual_seed(0)
    model, strategy = job.model(), metaopt.DistributedStrategy(**job.strategy)
    options |= {"backend": "counting"}
    model = torch.compile(model, **options) if when == "before" else model
    with over_sockets():
        model, optimizer = metaopt.compose(model, job.optimizer(model), strategy)
    return torch.compile(model, **options) if when == "after" else model, optimizer


@on_sizes(
    ["stage", "when"],
    [(2, "data_parallel", "data_parallel", "after"), (3, "stage2", "stage2", "before")],
)
def test_a_model_that_is_compiled_whole_sends_during_backward(cluster, stage, when):
    def note_traffic(_):
        sent.append(optimizer.stats()["bytes_sent_per_window"])

    job, sent = Job(ENGINES[stage], wide, steps=3), []
    model, optimizer = compiled_by_the_user(job, when, fullgraph=True, dynamic=True)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), 1e-9)

    loss, weight = job.loss(model, 0, cluster.rank)
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
    for node in nodes:
        if "Compiled" in node.name():
            node.register_prehook(note_traffic)
    optimizer.stats()
    optimizer.minimize(loss, weight)
    assert len(sent) > 2
    assert sent[0] == 0 < sent[1]


@pytest.mark.ranks(2)
def test_graphs_stay_whole_for_blocks_for_inference_and_for_export(cluster):
    x = jobs.batch(0, 0)[0]
    job = Job(toggle("compile", backend="counting"), lambda: nn.ModuleList([wide(), wide()]))
    model, optimizer = compiled_by_the_user(job, when="never")
    model[0](x)
    assert len(graphs) == 1

    model, optimizer = compiled_by_the_user(Job(model=wide), when="never")
    with torch.no_grad():
        torch.compile(model, backend="counting")(x)
    assert len(graphs) == 1
    jobs.assert_close(torch.export.export(model, (x,), strict=True).module()(x), model(x))

    del optimizer
    gc.collect()
    torch.compile(model, backend="counting")(x)
    assert len(graphs) == 2
