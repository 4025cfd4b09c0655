"""Scripts that call `torch.compile` themselves, on the model or on a whole step."""

import gc
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import metaopt
from metaopt.reduce import graph_splitting
from tests.axes import jobs as axes
from tests.meta.test_compile import graphs
from tests.support import jobs
from tests.support.jobs import CLIP, ENGINES, Job, accumulate, toggle
from tests.support.measure import over_sockets
from tests.support.spread import on_sizes

PACKAGE = Path(metaopt.__file__).parent
MAY_START_A_GRAPH = {
    "torch_private.py:_own_frame",
    "meta/recompute.py:__call__",
    "meta/context_parallel/attention.py:__call__",
    "meta/tensor_parallel/layers.py:_do_nothing",
}


def assert_no_bookkeeping_was_traced():
    """Dynamo would run it on fake tensors, and may lose what it changes."""
    codes = filter(None, (each() for each in torch._dynamo.convert_frame.input_codes.seen))
    traced = {
        f"{path.relative_to(PACKAGE)}:{code.co_name}"
        for code in codes
        if (path := Path(code.co_filename)).is_relative_to(PACKAGE)
        and not code.co_name.startswith("torch_dynamo_resume")
    }
    assert traced <= MAY_START_A_GRAPH, traced - MAY_START_A_GRAPH


def start(cluster, job):
    jobs.reset_compiler()
    graphs.clear()
    return jobs.compose(cluster, job)


def same_shape(model, step, rank):
    x, y = jobs.batch(step, rank, size=4)
    return (model(x) - y).square().mean(), 1


class Reading(nn.Module):
    """It uses a block's weights outside of that block."""

    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2))
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(5, 3)
        self.double()

    def forward(self, x):
        first = self.blocks[0][0]
        return self.head(self.blocks(x) @ first.weight.T + first.bias.data[0])


def plain_loop(model, optimizer, x, y):
    (loss := (model(x) - y).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def our_loop(model, optimizer, x, y):
    jobs.micro_batch(model, optimizer, loss := (model(x) - y).square().mean(), 1)
    return loss


def minimize(model, optimizer, x, y):
    optimizer.minimize(loss := (model(x) - y).square().mean())
    return loss


def train_batch(model, optimizer, x, y):
    return optimizer.train_batch(x, y, axes.squared_error)


@on_sizes(
    ["loop", "stage"],
    [
        (2, "plain-stage3", plain_loop, "stage3"),
        (3, "plain-data_parallel", plain_loop, "data_parallel"),
        (2, "ours-stage2", our_loop, "stage2"),
        (2, "minimize-stage1", minimize, "stage1"),
        (3, "train_batch-stage3", train_batch, "stage3"),
    ],
)
def test_a_step_that_is_compiled_whole_equals_one_process(cluster, loop, stage):
    @torch.compile(backend="counting")
    def step(x, y):
        loss = loop(model, optimizer, x, y)
        scheduler.step()
        return cluster.mean(loss.detach())

    fields = ENGINES[stage] | accumulate(2) | CLIP
    job = Job(fields, Reading, jobs.adamw, same_shape, scheduler=jobs.halving, steps=4)
    model, optimizer = start(cluster, job)
    scheduler = optimizer.wrap_scheduler(job.scheduler(optimizer))
    losses = [step(*jobs.batch(index, cluster.rank, size=4)) for index in range(job.steps)]
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), 1e-9)
    jobs.assert_same_on_all_ranks(cluster, losses)
    assert any("tanh" in graph.code for graph in graphs)
    assert_no_bookkeeping_was_traced()


ISOLATED = pytest.param(
    {"isolate_recompiles": True},
    marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 added the option"),
)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, ISOLATED], ids=str)
def test_the_optimizers_step_may_be_compiled_by_itself(cluster, options):
    def loop(model, optimizer, loss, weight):
        optimizer.backward(loss, weight)
        torch.compile(optimizer.step, backend="counting", **options)()

    jobs.reset_compiler()
    jobs.check(cluster, Job(ENGINES["stage1"], optimizer=jobs.adamw, steps=2), loop)
    assert_no_bookkeeping_was_traced()


def normalised():
    blocks = (nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*blocks, nn.Linear(5, 3)).double()


@on_sizes(
    ["more"],
    [(2, "stage3", ENGINES["stage3"]), (3, "sync_batch_norm", {"sync_batch_norm": True})],
)
def test_under_recompute_statistics_move_once(cluster, more):
    job, endings = Job({"recompute": True} | more, normalised, loss=same_shape), []
    for compiles in (False, True):
        model, optimizer = start(cluster, job)
        step = torch.compile(plain_loop, backend="aot_eager", disable=not compiles)
        for index in range(2):
            step(model, optimizer, *jobs.batch(index, cluster.rank, size=4))
        endings.append(metaopt.full_state_dict(model))
    jobs.assert_close(*endings)
    assert endings[1]["0.1.num_batches_tracked"] == 2
    assert_no_bookkeeping_was_traced()


@pytest.mark.ranks(1)
def test_recompute_is_traced_into_a_full_graph(cluster):
    model, optimizer = start(cluster, job := Job({"recompute": True}, loss=same_shape, steps=2))
    compiled = torch.compile(model, backend="counting", fullgraph=True)
    jobs.train(cluster, job, compiled, optimizer, range(job.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), 1e-9)
    assert graphs[0].code.count("tag_activation_checkpoint(") == 3


def small_llama():
    return axes.llama(num_hidden_layers=2)


def small_plain():
    return axes.plain(blocks=2)


def checkpointing_llama():
    warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated")
    (model := small_llama()).gradient_checkpointing_enable()
    return model


@pytest.mark.slow
@on_sizes(
    ["fields", "build"],
    [
        (2, "pipeline", axes.pipeline(micro_batches=2), small_plain),
        (2, "pipeline-checkpoints", axes.pipeline(micro_batches=1), checkpointing_llama),
        (2, "context", axes.context(), small_llama),
        (2, "context-recompute", axes.context() | {"recompute": True}, small_llama),
        (2, "loss_parallel", axes.tensor(axes.llama, loss_parallel=True), small_llama),
    ],
)
def test_a_compiled_model_equals_one_process_on_another_axis(cluster, fields, build):
    model, optimizer = start(cluster, job := axes.job(fields, build, steps=1))
    model.compile(backend="counting")
    axes.train(job, model, optimizer, range(job.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), axes.tolerance_of(model))
    assert graphs
    assert_no_bookkeeping_was_traced()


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


@pytest.mark.ranks(2)
def test_an_earlier_optimizer_may_be_collected_inside_a_compiled_call(cluster):
    earlier = [start(cluster, Job())]

    @torch.compile(backend="counting")
    def discard():
        earlier.clear()
        gc.collect()

    warnings.filterwarnings("ignore", "Dynamo does not know how to trace the builtin")
    discard()
    assert_no_bookkeeping_was_traced()
