"""`torch.save(model.state_dict())` on one rank, where each rank has only a share of the model."""

import copy
import io
import sys
from contextlib import nullcontext

import pytest
import torch

import metaopt
from tests.scripts import plain
from tests.support import jobs
from tests.support.commands import run, script
from tests.support.jobs import ENGINES, Job, toggle
from tests.support.warm import warm

SPLIT = toggle("tensor_parallel", degree=2, plan={"0": "colwise", "2": "rowwise"})
FORMS = {
    "as it is": lambda model: model.state_dict(),
    "a copy": lambda model: copy.deepcopy(model.state_dict()),
    "a part": lambda model: {"model": model[0].state_dict(), "step": 3},
    "a new dict": lambda model: dict(model.state_dict()),
}
SPLIT_FORMS = FORMS | {"clones": lambda model: [p.detach().clone() for p in model.parameters()]}


def even():
    layers = [torch.nn.Linear(5, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3)]
    return torch.nn.Sequential(*layers).double()


@pytest.mark.parametrize(
    ("size", "fields", "form"),
    [
        *((3, ENGINES["stage3"], form) for form in FORMS),
        *((2, SPLIT, form) for form in SPLIT_FORMS),
    ],
    ids=str,
)
def test_it_is_an_error_as_the_next_window_closes(on_ranks, size, fields, form):
    def train(cluster):
        model, optimizer = jobs.compose(cluster, job := Job(fields, even))
        for turn in range(cluster.world_size):  # Every rank may save its own, also in turn.
            if turn == cluster.rank:
                torch.save(SPLIT_FORMS[form](model), file := io.BytesIO())
            cluster.barrier()
        assert b"metaopt.param" not in file.getvalue()
        jobs.train(cluster, job, model, optimizer, [0])
        with metaopt.gathered(model):
            if cluster.is_main:
                torch.save(model.state_dict(), io.BytesIO())
        jobs.train(cluster, job, model, optimizer, [1])

        if cluster.is_main:
            torch.save(SPLIT_FORMS[form](model), io.BytesIO())
        with pytest.raises(metaopt.MetaoptError, match="save_pretrained"):
            jobs.train(cluster, job, model, optimizer, [2])

    on_ranks(size, train)


AT_THE_END = """
import sys, time, torch, metaopt

cluster, model = metaopt.init(), torch.nn.Linear(4, 4)
strategy = metaopt.DistributedStrategy(sharding=True, sharding_configs={"stage": 3})
metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy)
time.sleep(0.5 * cluster.rank)
if str(cluster.rank) in sys.argv[1]:
    torch.save(model.state_dict(), f"{cluster.rank}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(("savers", "status"), [("0", 1), ("01", 0)])
def test_or_as_the_job_ends(tmp_path, savers, status):
    words = ["-m", "metaopt", "launch", "--procs-per-node=2"]
    result = run(
        sys.executable, *warm(*words, *warm(script(tmp_path, AT_THE_END), savers)), cwd=tmp_path
    )
    assert result.returncode == status, result.stderr
    assert ("save_pretrained" in result.stderr) == bool(status)


@pytest.mark.ranks(2)
@jobs.each_engine
def test_so_is_a_lone_save_of_a_sharded_optimizer(cluster, engine):
    model, optimizer = jobs.compose(cluster, job := Job(engine))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    jobs.train(cluster, job, model, optimizer, [0])
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    if cluster.is_main:
        torch.save({"optimizer": copy.deepcopy(optimizer.state_dict())}, io.BytesIO())
    is_sharded = "sharding" in engine
    with pytest.raises(metaopt.MetaoptError, match="full_state") if is_sharded else nullcontext():
        jobs.train(cluster, job, model, optimizer, [1])


@pytest.mark.parametrize(
    ("size", "fields"),
    [*((3, engine) for engine in ENGINES.values()), (2, SPLIT), (4, SPLIT | ENGINES["stage3"])],
    ids=[*ENGINES, "tensor", "tensor and stage 3"],
)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_the_full_state_dict_is_that_of_one_process(on_ranks, size, fields, kind):
    def train(cluster):
        job = Job(fields, even, lambda model: kind(model.parameters(), lr=0.01))
        (model, optimizer), (one, expected) = jobs.compose(cluster, job), plain.build(job)
        jobs.train(cluster, job, model, optimizer, range(2))
        for step in range(2):
            ranks = range(optimizer.topology.data_size)
            plain.update(expected, [job.loss(one, step, rank) for rank in ranks])
        state, expected = optimizer.full_state_dict(), expected.state_dict()
        jobs.assert_close(state["state"], expected["state"])
        assert (state.keys(), state["param_groups"]) == (expected.keys(), expected["param_groups"])
        assert bool(optimizer.full_state_dict(main_only=True)) == cluster.is_main

    on_ranks(size, train)
