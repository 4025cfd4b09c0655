"""A checkpoint of one job, loaded by a job of another size or stage."""

import functools

import pytest
import torch
from torch.utils.data import DataLoader

import metaopt
from metaopt.parameters.placement import share_of
from tests.reduce.test_awkward_parameters import Convolution, Tied
from tests.support import jobs
from tests.support.commands import ROOT
from tests.support.jobs import CLIP, ENGINES, Job, accumulate, regression, toggle
from tests.support.oracle import Oracle
from tests.support.spread import spread


def on_all_data(model, step, rank):
    """The same on every rank, so that the number of ranks does not change the result."""
    return regression(model, step, 0)


def job_of(strategy, model=jobs.mlp, optimizer=jobs.adamw, steps=8):
    return Job(strategy | CLIP, model, optimizer, on_all_data, steps=steps)


def train_and_save(cluster, job, folder, steps):
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(steps))
    metaopt.save(folder, model, optimizer, {"step": steps})


def resume_and_check(cluster, job, folder, tolerance=1e-9):
    model, optimizer = jobs.compose(cluster, job)
    first = metaopt.load(folder, model, optimizer)["step"]
    jobs.train(cluster, job, model, optimizer, range(first, job.steps))
    jobs.assert_equals_oracle(cluster, optimizer, Oracle(job, cluster.world_size).run(), tolerance)


@pytest.mark.parametrize(
    ("saved", "model"),
    [("stage1", Tied), ("stage1", Convolution), ("stage3", Tied), ("data_parallel", Convolution)],
)
def test_from_three_ranks_to_two_and_to_one(on_ranks, tmp_path, model, saved):
    on_ranks(3, train_and_save, job=job_of(ENGINES[saved], model), folder=tmp_path, steps=4)
    for size, engine in [(2, "stage3"), (2, "stage2"), (1, "data_parallel")]:
        on_ranks(size, resume_and_check, job=job_of(ENGINES[engine], model), folder=tmp_path)


def test_into_another_memory_format(on_ranks, tmp_path):
    def row_order():
        return Convolution().to(memory_format=torch.contiguous_format)

    on_ranks(
        3, train_and_save, job=job_of(ENGINES["stage1"], Convolution), folder=tmp_path, steps=4
    )
    on_ranks(2, resume_and_check, job=job_of(ENGINES["stage3"], row_order), folder=tmp_path)


def test_whole_tensor_state_finds_its_new_owners(on_ranks, tmp_path):
    job = job_of(
        ENGINES["stage1"], optimizer=lambda model: torch.optim.Adafactor(model.parameters())
    )
    on_ranks(2, train_and_save, job=job, folder=tmp_path, steps=4)
    on_ranks(3, resume_and_check, job=job, folder=tmp_path)


def test_muon_goes_on_from_stage_3_and_into_it(on_ranks, tmp_path):
    """There, one rank has a whole matrix and its state, and the others none of it."""

    def job(engine):
        return job_of(
            ENGINES[engine],
            lambda: jobs.mlp(functools.partial(torch.nn.Linear, bias=False)),
            lambda model: torch.optim.Muon(model.parameters(), 0.02),
        )

    def go_on(cluster, engine, first):
        model, optimizer = jobs.compose(cluster, job(engine))
        assert (share_of(model[0].weight) is not None) == (engine == "stage3")
        if first:
            metaopt.load(tmp_path, model, optimizer)
        jobs.train(cluster, job(engine), model, optimizer, range(first, first + 2))
        metaopt.save(tmp_path, model, optimizer, {"step": first + 2})

    for turn, (size, engine) in enumerate([(3, "stage3"), (2, "stage3"), (2, "stage1")]):
        on_ranks(size, go_on, engine=engine, first=2 * turn)
    on_ranks(4, resume_and_check, job=job("stage3"), folder=tmp_path)


def test_from_deepspeed_to_our_engine(on_ranks, tmp_path):
    def job(engine):
        return job_of(toggle("sharding", stage=3) | {"engine": engine}, lambda: jobs.mlp().float())

    on_ranks(2, train_and_save, job=job("deepspeed"), folder=tmp_path, steps=4)
    on_ranks(3, resume_and_check, job=job("native"), folder=tmp_path, tolerance=2e-6)


def test_replicas_in_mid_block_go_on_from_their_mean(on_ranks, tmp_path):
    job = Job(jobs.BMUF, steps=4)

    def resume(cluster):
        model, optimizer = jobs.compose(cluster, job)
        with pytest.warns(metaopt.StrategyWarning, match="from their mean"):
            metaopt.load(tmp_path, model, optimizer)
        apart = [jobs.weights(replica.optimizer) for replica in Oracle(job, 3).run().replicas]
        jobs.assert_close(
            jobs.weights(optimizer), [sum(each) / 3 for each in zip(*apart, strict=True)]
        )

    on_ranks(3, train_and_save, job=job, folder=tmp_path, steps=4)
    on_ranks(2, resume)


def test_a_block_velocity_survives_a_new_number_of_replicas(on_ranks, tmp_path):
    job = job_of(toggle("bmuf", global_sync_iter=2, block_momentum=0.5))
    on_ranks(3, train_and_save, job=job, folder=tmp_path, steps=4)
    on_ranks(2, resume_and_check, job=job, folder=tmp_path)


@pytest.mark.parametrize("iterate", [True, False])
def test_an_epoch_neither_repeats_nor_skips_an_item(on_ranks, tmp_path, iterate):
    def epoch(cluster, resume):
        model, optimizer = jobs.compose(cluster, Job())
        seen = metaopt.load(tmp_path, model, optimizer) if resume else torch.zeros(0)
        loader, own = DataLoader(range(40), 3, sampler=cluster.sampler(range(40), seed=5)), []
        for batch in cluster.iterate(loader) if iterate else loader:
            own += [] if cluster.replaying else batch.tolist()
            if len(own) == 6 and not resume:
                return metaopt.save(tmp_path, model, optimizer, cluster.gather(torch.tensor(own)))
        assert sorted([*seen.tolist(), *cluster.gather(torch.tensor(own)).tolist()]) == list(
            range(40)
        )
        assert len(cluster.gather(torch.cat(list(loader)))) == 40

    on_ranks(3, epoch, resume=False)
    on_ranks(2, epoch, resume=True)


FIXTURE_JOB = job_of(
    ENGINES["stage1"] | toggle("bmuf", global_sync_iter=2, replica_size=2) | accumulate(2), steps=12
)


@pytest.mark.ranks(4)
def test_a_checkpoint_of_version_1_goes_on(cluster):
    """Written by `train_and_save(cluster, FIXTURE_JOB, folder, 7)`, inside a window and a block."""
    resume_and_check(cluster, FIXTURE_JOB, ROOT / "tests/fixtures/checkpoint-v1")


@pytest.mark.ranks(2)
def test_a_state_dict_of_version_1_goes_on(cluster):
    """Each rank's file has the model's and the optimizer's, after 5 micro-batches of this job."""
    fields = ENGINES["stage2"] | jobs.LARS | jobs.FLOAT16 | accumulate(2) | CLIP
    job = Job(fields, jobs.casting_mlp, steps=12, released_steps=5)
    model, optimizer = jobs.compose(cluster, job)
    saved = torch.load(ROOT / f"tests/fixtures/state-dict-v1/rank-{cluster.rank}.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    jobs.train(cluster, job, model, optimizer, range(5, job.steps))
    jobs.assert_equals_oracle(cluster, optimizer, Oracle(job, 2).run())


@spread(model={"mlp": jobs.mlp, "convolution": Convolution}, sends_early=[False, True])
def test_an_open_window_of_data_parallel_fits_other_buckets(cluster, tmp_path, model, sends_early):
    """Version 1 may have any: a small first bucket is not part of the format."""
    saved = Job(ENGINES["data_parallel"] | accumulate(3), model, steps=6)
    loaded = Job(accumulate(3), model, steps=6)
    first = jobs.compose(cluster, saved)
    if sends_early:  # As it does inside a plugin that holds steps back.
        first[1]._driver.stack.closes_window = lambda: first[1]._window.micro_batches == 0
    jobs.train(cluster, saved, *first, range(2))
    metaopt.save(tmp_path, *first)

    second, third = jobs.compose(cluster, loaded), jobs.compose(cluster, loaded)
    assert second[1]._job.reducer.layout() != first[1]._job.reducer.layout()
    metaopt.load(tmp_path, *second)
    third[1].load_state_dict(first[1].state_dict())
    ending = jobs.oracle_ending(cluster, loaded)
    for run in (second, third):
        jobs.train(cluster, loaded, *run, range(2, 6))
        jobs.assert_ends_as(run[1], ending, 1e-9)
