import io
import math

import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, check, each_engine, regression, toggle


@pytest.mark.ranks(1, 2, 3)
@each_engine
def test_the_clocks_when_a_window_is_skipped(cluster, engine):
    model, optimizer = jobs.compose(cluster, Job(engine | accumulate(4)))
    scheduler = optimizer.wrap_scheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    reasons = []
    for step in range(10):
        loss = regression(model, step, cluster.rank)[0] * (math.nan if step == 5 else 1)
        reasons.append(optimizer.minimize(loss).reason)
        scheduler.step()
    waiting = ["accumulating"]
    assert reasons == [*waiting * 3, None, *waiting * 3, "nonfinite", *waiting * 2]
    for _ in range(2):
        optimizer.flush()
        assert (optimizer.updates, optimizer.windows, scheduler.last_epoch) == (2, 3, 2)
        scheduler.step()
    assert scheduler.get_last_lr() == [0.025]


@pytest.mark.ranks(1, 2)
def test_a_schedule_that_also_moves_the_momentum(cluster):
    def one_cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=9)

    check(cluster, Job(jobs.LARS | accumulate(2), scheduler=one_cycle, steps=16))


@pytest.mark.ranks(1)
def test_flush_leaves_a_scheduler_alone_that_is_no_longer_stepped(cluster):
    job = Job(accumulate(2))
    model, optimizer = jobs.compose(cluster, job)
    abandoned, current = (optimizer.wrap_scheduler(jobs.halving(optimizer)) for _ in range(2))
    assert optimizer.wrap_scheduler(current.scheduler) is current
    jobs.train(cluster, job, model, optimizer, range(5), scheduler=current)
    optimizer.flush()
    assert (abandoned.last_epoch, current.last_epoch) == (0, 3)


@pytest.mark.ranks(1)
def test_schedulers_that_are_not_wrapped(cluster):
    _, optimizer = jobs.compose(cluster, Job())
    with pytest.raises(metaopt.MetaoptError, match="needs no wrapping"):
        optimizer.wrap_scheduler(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer))
    with pytest.raises(metaopt.MetaoptError, match="another optimizer"):
        optimizer.wrap_scheduler(jobs.halving(jobs.sgd(jobs.mlp())))


@pytest.mark.ranks(1, 2, 3)
@each_engine
@pytest.mark.parametrize("ours", [True, False])
def test_a_closure_is_called_once(cluster, engine, ours):
    def loop(model, optimizer, loss, weight):
        def closure():
            (optimizer.backward if ours else torch.Tensor.backward)(loss)
            return loss

        assert optimizer.step(closure) is loss

    check(cluster, Job(engine | accumulate(3), loss=lambda *a: (regression(*a)[0], 1)), loop)


@pytest.mark.ranks(2, 3)
@each_engine
def test_synchronize_averages_buffers_and_leaves_the_window_open(cluster, engine):
    def model():
        return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)).double()

    def loop(model, optimizer, loss, weight):
        jobs.micro_batch(model, optimizer, loss, weight)
        mean = cluster.mean(model[1].running_mean)
        assert not torch.allclose(model[1].running_mean, mean)
        optimizer.synchronize()
        jobs.assert_close(model[1].running_mean, mean, 1e-15)

    check(cluster, Job(engine | accumulate(2), model, steps=4), loop)


def two_optimizers(model):
    return [jobs.adamw(model[0]), jobs.sgd(model[2:])]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.ranks(1, 2, 3)
@each_engine
@pytest.mark.parametrize(
    ("stop", "replicas", "model_first"),
    [(3, False, True), (4, False, False), (1, True, True), (7, True, True), (7, True, False)],
)
def test_state_dicts_resume_bit_for_bit(cluster, engine, model_first, stop, replicas):
    strategy = engine | accumulate(2) | jobs.CLIP
    strategy |= toggle("amp", dtype="float16", init_loss_scaling=64, incr_every_n_steps=2)
    if replicas and cluster.world_size > 1:
        strategy |= toggle("bmuf", global_sync_iter=3, warmup_iterations=1)
    job = Job(strategy, jobs.casting_mlp, two_optimizers, steps=14)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(stop))
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    jobs.train(cluster, job, model, optimizer, range(stop, job.steps))

    resumed = jobs.compose(cluster, job)
    for target, state in list(zip(resumed, saved, strict=True))[:: 1 if model_first else -1]:
        target.load_state_dict(state)
    jobs.train(cluster, job, *resumed, range(stop, job.steps))
    jobs.assert_close(jobs.weights(resumed[1]), jobs.weights(optimizer), 0)
    assert (resumed[1].last_step, resumed[1].updates) == (optimizer.last_step, optimizer.updates)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("source", ["plain", "data parallel"])
def test_whole_state_loads_into_a_sharded_optimizer(cluster, source):
    job = Job(optimizer=jobs.adamw, loss=lambda model, step, rank: regression(model, step, 0))
    torch.manual_seed(0)
    model = jobs.mlp()
    optimizer = jobs.adamw(model)
    if source != "plain":
        model, optimizer = jobs.compose(cluster, job)
    for step in range(3):
        regression(model, step, 0)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    other, sharded = jobs.compose(cluster, Job(ENGINES["stage1"], optimizer=jobs.adamw))
    other.load_state_dict(model.state_dict())
    sharded.load_state_dict(optimizer.state_dict())
    jobs.train(cluster, job, other, sharded, range(3, job.steps))
    jobs.assert_close(
        jobs.weights(sharded), jobs.weights(jobs.Oracle(job, 1).run().replicas[0].optimizer)
    )


@pytest.mark.ranks(2)
def test_state_that_does_not_fit_is_refused(cluster):
    _, optimizer = jobs.compose(cluster, Job(ENGINES["stage1"]))
    state = optimizer.state_dict()
    with pytest.raises(metaopt.CheckpointError, match="another engine"):
        jobs.compose(cluster, Job())[1].load_state_dict(state)
    with pytest.raises(
        metaopt.CheckpointError, match=r"have \[6\] parameters, but these have \[2, 4\]"
    ):
        jobs.compose(cluster, Job(optimizer=two_optimizers))[1].load_state_dict(state)
    state["metaopt"]["place"]["rank"] = 1 - cluster.rank
    with pytest.raises(metaopt.CheckpointError, match="another rank"):
        optimizer.load_state_dict(state)
    state["metaopt"]["version"] += 1
    with pytest.raises(metaopt.CheckpointError, match="Upgrade metaopt"):
        optimizer.load_state_dict(state)
