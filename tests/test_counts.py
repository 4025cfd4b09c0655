"""What a step launches on an accelerator, and how its Python grows with the number of ranks."""

import cProfile
import pstats
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.support.fresh import elsewhere
from tests.test_benchmarks import benchmark_modules

DEPTH = 8


def extra(name):
    (counts,) = benchmark_modules("counts")
    alone = counts.count(counts.plain, depth=DEPTH)
    own = counts.count(counts.CONTENDERS[name], depth=DEPTH)
    return own.operations - alone.operations, own.early_reads


def test_ddp_launches_one_extra_operation_for_each_tensor():
    assert elsewhere(extra, "DDP") == (9 * DEPTH + 3, 0)


@pytest.mark.parametrize(
    "name",
    [
        "data parallel",
        "data parallel, master weights",
        "stage 1, master weights",
        "stage 2",
        "stage 1, clipping",
    ],
)
def test_at_most_twice_ddps_operations_and_no_read_before_the_update(name):
    operations, reads = elsewhere(extra, f"metaopt {name}")
    assert operations <= 2 * (9 * DEPTH + 3)
    assert reads == 0


def at_stage_3():
    (counts,) = benchmark_modules("counts")
    names = ("FSDP2", "metaopt stage 3", "metaopt stage 3, master weights")
    builds = [counts.plain, *map(counts.CONTENDERS.get, names)]
    return [SimpleNamespace(**vars(counts.count(build, depth=DEPTH))) for build in builds]


def test_stage_3_launches_about_as_much_as_fsdp2():
    alone, fsdp2, ours, with_masters = elsewhere(at_stage_3)
    assert with_masters.operations - alone.operations <= 2 * (fsdp2.operations - alone.operations)
    assert ours.operations <= with_masters.operations
    assert ours.early_reads == with_masters.early_reads == 0
    # Four exchanges between CPUs, the norm, and the embedding, which FSDP2 gathers with the head.
    assert ours.collectives <= fsdp2.collectives + 6


def growth(name):
    """Operations for each further tensor, and the reads before the update."""
    (counts,) = benchmark_modules("counts")
    count = partial(counts.count, counts.CONTENDERS[name])
    few, many = (
        count(depth=depth).operations - counts.count(counts.plain, depth=depth).operations
        for depth in (1, 5)
    )
    return (many - few) / (4 * 9), count(depth=1).early_reads


@pytest.mark.parametrize(
    ("name", "reads"),
    [
        ("stage 2, master weights", 0),
        ("stage 1, LARS", 0),
        ("stage 1, LAMB", 0),
        ("stage 1, offload", 1),  # The host makes that update, so it needs the norm first.
    ],
)
def test_a_further_tensor_costs_less_than_two_operations(name, reads):
    operations, early_reads = elsewhere(growth, f"metaopt {name}")
    assert operations < 2
    assert early_reads == reads


def test_with_no_check_any_optimizer_updates_before_the_norm_is_read():
    assert elsewhere(extra, "metaopt stage 1, foreach AdamW, clipping, no check")[1] == 0


def calls_in_a_step(stage, ranks, keeps_whole):
    (counts,) = benchmark_modules("counts")
    inner = torch.optim.Adafactor if keeps_whole else torch.optim.AdamW
    build = partial(counts.ours, stage=stage, inner=lambda model: inner(model.parameters()))
    with counts.rehearsal(ranks):
        step = counts.warmed_up(build, counts.llama_tensors(2))
        with cProfile.Profile() as profile:
            step()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("stage", "keeps_whole"), [(0, False), (1, False), (2, False), (3, False), (1, True)]
)
def test_a_step_on_1024_ranks_makes_few_more_python_calls_than_on_8(stage, keeps_whole):
    few, many = (elsewhere(calls_in_a_step, stage, ranks, keeps_whole) for ranks in (8, 1024))
    assert many <= 1.2 * few
