"""Each axis against the oracle, with its ranks on one GPU and with a GPU for each."""

import functools

import pytest
import torch

from tests.axes import jobs as axes
from tests.axes.jobs import STAGES, llama, mixtral, plain
from tests.axes.test_pipeline import MODES
from tests.gpu.ranks import equals_the_oracle, on_gpu, on_one_gpu, on_own_gpus
from tests.split import test_random_operations as random_operations
from tests.split.operations import OPERATIONS
from tests.support import jobs
from tests.support.jobs import CLIP, LARS
from tests.tensor_parallel import models

each_placing = pytest.mark.parametrize("run", [on_one_gpu, on_own_gpus], ids=["shared", "nccl"])


def check(cluster, job):
    model, _ = axes.check(cluster, on_gpu(job))
    assert all(parameter.device == cluster.device for parameter in model.parameters())


@each_placing
@pytest.mark.parametrize("axis", ["tensor", "pipeline", "context", "expert"])
@pytest.mark.parametrize(("size", "stage"), [(2, "stage0"), (4, "stage3")])
def test_each_axis(run, axis, size, stage):
    run(size, check, job=axes.job(axes.axes(plain, axis) | STAGES[stage] | LARS | CLIP))


@each_placing
@pytest.mark.parametrize("axis", ["tensor", "pipeline", "context", "expert"])
def test_each_axis_on_a_model_of_transformers(run, axis):
    pytest.importorskip("transformers")
    model = functools.partial(mixtral, output_router_logits=False) if axis == "expert" else llama
    run(2, check, job=axes.job(axes.axes(model, axis) | CLIP, model))


@each_placing
def test_sequence_and_loss_parallel(run):
    split = models.split(sequence_parallel=True, loss_parallel=True)
    run(2, equals_the_oracle, job=models.job(split | LARS | CLIP))


@each_placing
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_each_schedule(run, mode, size):
    strategy = axes.pipeline(size, schedule_mode=mode, micro_batches=5)
    run(size, check, job=axes.job(strategy, lambda: plain(blocks=8), steps=2))


def each_operation(cluster, layout):
    for index, name in enumerate(OPERATIONS):
        operations = [([(name, 1 + index % 2)], []), ([], [(name, 2 - index % 2)])]
        random_operations.check(operations, layout(2), torch.float64, "cuda")


@each_placing
@pytest.mark.parametrize("name", ["sequence", "context"])
def test_operations_on_split_tensors(run, name):
    run(2, each_operation, layout=random_operations.LAYOUTS[name])


def pairs_of_rows(cluster):
    def batches(model, step, data_rank):
        tensors = torch.randint(12, (2, 4, 3), generator=torch.Generator().manual_seed(step))
        return *tensors.to(cluster.device), axes.chosen_and_then_rejected

    job = axes.job({}, plain, 2, batches)
    job.strategy = axes.pipeline(micro_batches=2)
    check(cluster, job)


@each_placing
def test_a_pipeline_whose_loss_pairs_rows(run):
    run(2, pairs_of_rows)


def train_in_tf32(cluster):
    def wide_llama():
        return llama(hidden_size=768, intermediate_size=1024, initializer_range=0.02).float()

    job = on_gpu(axes.job(axes.context(), wide_llama))
    _, optimizer = jobs.compose(cluster, job)
    ids = torch.arange(1024, device=cluster.device).remainder(axes.VOCABULARY).view(2, -1)
    torch.set_float32_matmul_precision("high")
    try:
        optimizer.train_batch({"input_ids": ids, "labels": ids})
    finally:
        torch.set_float32_matmul_precision("highest")
    assert optimizer.last_step.applied


@each_placing
def test_context_parallel_accepts_a_right_model_under_tf32(run):
    pytest.importorskip("transformers")
    run(2, train_in_tf32)
