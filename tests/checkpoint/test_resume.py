"""A resumed run is the uninterrupted run."""

import dataclasses
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import metaopt
from tests.support import jobs
from tests.support.jobs import CLIP, ENGINES, Job, accumulate, regression, toggle
from tests.support.plugins import plugin, registered
from tests.support.spread import on_sizes, spread
from tests.test_mixes import FLAVOURS, MIXES, job_for, label, sizes_for


def noisy():
    model = jobs.casting_mlp()
    return model.insert(1, nn.Dropout(0.3)).insert(0, nn.BatchNorm1d(5).double())


def start(cluster, job):
    model, optimizer = jobs.compose(cluster, job)
    return model, optimizer, job.scheduler and optimizer.wrap_scheduler(job.scheduler(optimizer))


def go_on(cluster, job, run, steps):
    jobs.train(cluster, job, *run[:2], steps, scheduler=run[2])


def ending(run):
    model, optimizer, _ = run
    optimizer.flush()
    rates = [group["lr"] for group in optimizer.param_groups]
    numbers = [optimizer.updates, optimizer.windows, optimizer.last_step.loss_scale, *rates]
    return [metaopt.full_state_dict(model), torch.tensor(numbers, dtype=torch.float64)]


def check_stops(cluster, job, folder, stops):
    whole = start(cluster, job)
    for step in range(job.steps):
        if step in stops:
            metaopt.save(folder / str(step), *whole[:2], {"step": step})
        go_on(cluster, job, whole, [step])
    expected = ending(whole)
    for stop in stops:
        resumed = start(cluster, job)
        torch.manual_seed(999)
        first = metaopt.load(folder / str(stop), *resumed[:2])["step"]
        go_on(cluster, job, resumed, range(first, job.steps))
        jobs.assert_close(ending(resumed), expected, 0)


@on_sizes(
    ["mix"],
    [(size, label(mix), mix) for turn, mix in enumerate(MIXES) for size in sizes_for(mix, turn)],
)
def test_every_mix_resumes_bit_for_bit(cluster, tmp_path, mix):
    """Two ranks stop at every micro-batch of a block. The others, at other stages, at one."""
    size = cluster.world_size
    flavour = FLAVOURS["clipped"] | {"engine": {2: "stage2", 3: "stage3", 4: "stage1"}[size]}
    job = job_for(mix, flavour, 2 if size == 4 else 1)
    job.strategy["gradient_accumulation_configs"] = {"k_steps": 2}
    job.strategy["bmuf_configs"] = {"global_sync_iter": 2, "replica_size": 2 if size == 4 else 1}
    job = dataclasses.replace(job, model=noisy, steps=9)
    check_stops(cluster, job, tmp_path, [4, 5, 6, 7] if size == 2 else [7])


@on_sizes(["engine"], [(1, "alone", {}), *((2, name, each) for name, each in ENGINES.items())])
def test_layers_that_were_unfrozen_on_the_way(cluster, tmp_path, engine):
    def model():
        net = jobs.mlp()
        net[:3].requires_grad_(False)
        return net

    def unfreeze(net, optimizer, step):
        net[2].requires_grad_(step >= 2)
        net[0].requires_grad_(step >= 3)

    check_stops(
        cluster,
        Job(engine | CLIP | accumulate(2), model, jobs.adamw, before=unfreeze),
        tmp_path,
        [0, 5],
    )


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "strategy",
    [
        toggle("sharding", stage=3, sharding_degree=2),
        toggle("sharding", stage=1, sharding_degree=2) | accumulate(2),
        toggle("sharding")
        | toggle("bmuf", replica_size=2, warmup_iterations=4, global_sync_iter=2),
    ],
    ids=["hybrid 3", "hybrid 1", "warm-up"],
)
def test_four_ranks_with_an_optimizer_that_starts_with_state(cluster, tmp_path, strategy):
    job = Job(strategy, optimizer=lambda m: torch.optim.Adagrad(m.parameters(), 0.1, 0.1, 0, 0.5))
    check_stops(cluster, job, tmp_path, [3])


@pytest.mark.ranks(3)
def test_muon_at_stage_3_inside_a_window(cluster, tmp_path):
    def muon(model):
        return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2])

    def model():
        net = jobs.mlp()
        net[2].requires_grad_(False)
        for layer in net[::2]:
            layer.bias.requires_grad_(False)
        return net

    check_stops(cluster, Job(ENGINES["stage3"] | accumulate(2), model, muon), tmp_path, [3])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_under_deepspeed(cluster, tmp_path, stage):
    strategy = toggle("sharding", stage=stage) | {"engine": "deepspeed"}
    check_stops(cluster, Job(strategy, lambda: jobs.mlp().float(), jobs.adamw), tmp_path, [3])


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
        lambda o: lr_scheduler.OneCycleLR(o, 0.5, 9),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), jobs.halving(o)], [5]),
    ],
)
def test_a_save_between_the_optimizers_step_and_the_schedulers(cluster, tmp_path, schedule):
    job = Job(scheduler=schedule)
    whole, resumed = start(cluster, job), start(cluster, job)
    go_on(cluster, job, whole, range(2))
    whole[1].minimize(*regression(whole[0], 2, 0))
    metaopt.save(tmp_path, *whole[:2])
    whole[2].step()
    metaopt.load(tmp_path, *resumed[:2])
    for run in (whole, resumed):
        go_on(cluster, job, run, range(3, job.steps))
    jobs.assert_close(ending(resumed), ending(whole), 0)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_over_a_loader_resumes_inside_an_epoch(cluster, tmp_path, workers):
    # Shares of 8, 7 and 7: after three batches, only the first of three ranks has a full one left.
    data = TensorDataset(*jobs.batch(0, 0, size=22))

    def train(folder, saves):
        run = start(cluster, Job(ENGINES["stage1"] | accumulate(2), noisy))
        sampler = cluster.sampler(data)
        loader = DataLoader(
            data,
            2,
            sampler=sampler,
            num_workers=workers,
            drop_last=True,
            multiprocessing_context="fork" if workers else None,
        )
        seen = metaopt.load(folder, *run[:2]) if folder else 0
        for _ in range(sampler.epoch, 3):
            for x, y in cluster.iterate(loader):
                run[1].minimize((run[0](x) - y).square().mean(), len(y))
                if (seen := seen + 1) in saves:
                    metaopt.save(tmp_path / str(seen), *run[:2], seen)
        return ending(run)

    stops = [3, 4, 11] if cluster.world_size == 1 else [3, 4]
    expected = train(None, stops)
    for stop in stops:
        jobs.assert_close(train(tmp_path / str(stop), []), expected, 0)


@pytest.mark.ranks(2)
def test_generators_extra_and_a_plugins_state_are_each_ranks_own(cluster, tmp_path):
    counter = plugin(
        "counter",
        state_dict=lambda self: {"count": torch.tensor(cluster.rank)},
        load_state_dict=lambda self, state: loaded.append(state["count"].item()),
    )
    loaded, draw = [], lambda: (random.gauss(), np.random.normal(), torch.rand(()).item())
    with registered(counter):
        model, optimizer = jobs.compose(cluster, Job({"counter": True}))
    random.seed(cluster.rank), np.random.seed(cluster.rank), draw()
    extra = {"best": float("inf"), 3: (None, "é", [cluster.rank, True]), "set": {1}}
    metaopt.save(tmp_path, model, optimizer, extra | {"tensor": torch.arange(9)[3:5].bfloat16()})
    expected = draw()
    back = metaopt.load(tmp_path, model, optimizer)
    assert draw() == expected
    assert loaded == [cluster.rank]
    jobs.assert_close(back.pop("tensor"), torch.tensor([3, 4]).bfloat16(), 0)
    assert back == extra


@spread(engine=ENGINES)
def test_a_background_save_holds_the_state_of_its_moment(cluster, tmp_path, engine):
    job = Job(engine | accumulate(2), optimizer=jobs.adamw)
    whole, resumed = start(cluster, job), start(cluster, job)
    go_on(cluster, job, whole, range(3))
    pending = metaopt.save(tmp_path, *whole[:2], blocking=False)
    go_on(cluster, job, whole, range(3, job.steps))
    metaopt.load(tmp_path, *resumed[:2])
    assert pending.done()
    go_on(cluster, job, resumed, range(3, job.steps))
    jobs.assert_close(ending(resumed), ending(whole), 0)


@pytest.mark.ranks(4)
def test_bmuf_goes_on_exactly_at_another_stage(cluster, tmp_path):
    bmuf = toggle("bmuf", replica_size=2, global_sync_iter=3)
    before, after = (
        Job(ENGINES[name] | bmuf, optimizer=jobs.adamw) for name in ("stage3", "data_parallel")
    )
    run = start(cluster, before)
    go_on(cluster, before, run, range(4))
    metaopt.save(tmp_path, *run[:2])
    run = start(cluster, after)
    with warnings.catch_warnings(action="error"):
        metaopt.load(tmp_path, *run[:2])
    go_on(cluster, after, run, range(4, after.steps))
    jobs.assert_equals_oracle(cluster, run[1], jobs.Oracle(after, 4).run())
