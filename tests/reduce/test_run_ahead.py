"""Updates that are queued before the host knows the norm, and kernels that scale the gradient."""

import contextlib
import copy
import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import metaopt
from metaopt.comm.group import Group
from metaopt.comm.readback import Readback
from metaopt.reduce.bucket import Bucket
from metaopt.reduce.gradient import Gradient
from metaopt.runtime import layers
from tests.support import jobs
from tests.support.jobs import CLIP, ENGINES, LARS, Job, accumulate, toggle
from tests.support.measure import on_accelerator_path
from tests.support.plugins import registered
from tests.support.spread import spread

TOLERANCE = 2e-6  # float32's


def model():
    return jobs.mlp().float()


def fused_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, fused=True)


def fused_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)


UPDATES = {
    "adamw": (ENGINES["stage1"] | CLIP, fused_adamw),
    "sgd": (ENGINES["data_parallel"], fused_sgd),
    "stage 3": (ENGINES["stage3"] | CLIP, fused_adamw),
    "lars": (ENGINES["stage2"] | LARS | CLIP, jobs.sgd),
    "lamb": (ENGINES["stage1"] | toggle("lamb"), jobs.adamw),
    "whole lamb": (ENGINES["data_parallel"] | toggle("lamb") | CLIP, jobs.adamw),
}


def times(factors):
    """The loss of rank 1, multiplied at some steps."""

    def loss(model, step, rank):
        value, weight = jobs.regression(model, step, rank)
        return value * (factors.get(step, 1) if rank == 1 else 1), weight

    return loss


def state_of(optimizer):
    state = optimizer.state_dict()["state"]
    return copy.deepcopy((jobs.weights(optimizer), state, optimizer.updates))


@contextlib.contextmanager
def watching_updates():
    """On the accelerator's path. Yields, for each update, whether it came before any wait."""

    def noting(event, function):
        def noted(*args):
            result = function(*args)
            events.append(event)
            return result

        return noted

    def measure(gradient):
        events.clear()
        return original_measure(gradient)

    def count(layer):
        with mock.patch.object(layer.inner, "step", noting("queued", layer.inner.step)):
            original_count(layer)
        ahead.append(events[0] == "queued")

    events, ahead = [], []
    original_measure, original_count = Gradient.measure, layers.CountUpdates.step
    with on_accelerator_path(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gradient, "measure", measure)
        patch.setattr(layers.CountUpdates, "step", count)
        patch.setattr(Readback, "wait", noting("waited", Readback.wait))
        yield ahead


@spread(update=UPDATES)
def test_a_nonfinite_update_changes_nothing_and_the_others_equal_the_oracle(cluster, update):
    def loop(model, optimizer, loss, weight):
        before, is_spoiled = state_of(optimizer), optimizer.windows in spoiled
        jobs.micro_batch(model, optimizer, loss, weight)
        outcome = optimizer.last_step
        assert (outcome.applied, outcome.reason) == (
            (False, "nonfinite") if is_spoiled else (True, None)
        )
        assert math.isfinite(outcome.grad_norm) != is_spoiled
        if is_spoiled:
            jobs.assert_close(state_of(optimizer), before, 0)

    spoiled = (0, 3)
    job = Job(update[0], model, update[1], times(dict.fromkeys(spoiled, math.inf)), steps=6)
    with watching_updates() as ahead:
        jobs.check(cluster, job, loop, TOLERANCE)
    assert ahead == [True] * job.steps


class Watching(metaopt.MetaOptimizer):
    """It has a `step` of its own, which changes no result."""

    name = "watching"
    tier = "gradient"
    needs = "elementwise"
    edits_gradient = False

    def setup(self):
        self.norms = []

    def step(self):
        self.norms.append(self.gradient_norm_tensor())
        self.inner.step()

    def stats(self):
        return {"watched": len(self.norms)}


class WatchingOutside(Watching):
    tier = "precision"


class WatchingAhead(Watching):
    runs_ahead = True


class ReadingOutside(WatchingOutside):
    def step(self):
        assert self.outcome.grad_norm is not None
        super().step()


class ReadingAhead(WatchingAhead):
    def step(self):
        assert (self.outcome.reason is None) == math.isfinite(self.outcome.grad_norm)
        super().step()


@spread(
    case={
        # The plugin, whether updates are queued before the host waits, and the steps that it sees.
        "outside the check": (WatchingOutside, True, 4),
        "inside, and says that it can": (WatchingAhead, True, 4),
        "inside, and does not say so": (Watching, False, 3),
        "reads a number outside": (ReadingOutside, False, 4),
        "reads a number inside": (ReadingAhead, False, 4),
    }
)
def test_a_plugin_makes_the_host_wait_only_if_it_must(cluster, case):
    member, is_ahead, seen = case
    job = Job(ENGINES["stage1"] | CLIP, model, fused_adamw, times({1: math.inf}), steps=4)
    with registered(member), watching_updates() as ahead:
        watched = dataclasses.replace(job, strategy=job.strategy | {"watching": True})
        net, optimizer = jobs.compose(cluster, watched)
        jobs.train(cluster, job, net, optimizer, range(job.steps))
    assert (set(ahead), optimizer.stats()["watched"]) == ({is_ahead}, seen)
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), TOLERANCE)


class SkipSpikes(metaopt.MetaOptimizer):
    name = "skip_spikes"
    tier = "gradient"
    order = 5
    needs = "elementwise"
    runs_ahead = True

    def step(self):
        self.step_if(self.gradient_norm_tensor() < 1e3, otherwise="spike")


@spread(update=UPDATES, path={"cpu": contextlib.nullcontext, "accelerator": watching_updates})
def test_a_plugin_skips_on_the_device_and_the_outermost_reason_counts(cluster, update, path):
    loss, reasons = times({0: 1e8, 2: math.nan, 3: 1e8}), []
    job = Job(update[0] | {"skip_spikes": True}, model, update[1], loss)
    with registered(SkipSpikes), path() as ahead:
        net, optimizer = jobs.compose(cluster, job)
        for step in range(5):
            before = state_of(optimizer)
            jobs.train(cluster, job, net, optimizer, [step])
            reasons.append(optimizer.last_step.reason)
            if reasons[-1]:
                jobs.assert_close(state_of(optimizer), before, 0)
    assert reasons == ["spike", None, "nonfinite", "spike", None]
    assert ahead in (None, [True] * 5)


@pytest.mark.ranks(2)
def test_a_gradient_whose_squares_overflow_float32_is_clipped_and_applied(cluster):
    job = Job(ENGINES["stage1"] | CLIP, model, fused_sgd, times({0: 1e25}), steps=1)
    with on_accelerator_path():
        net, optimizer = jobs.compose(cluster, job)
        before = jobs.weights(optimizer)
        jobs.train(cluster, job, net, optimizer, [0])
    steps = [(a - b).flatten() for a, b in zip(jobs.weights(optimizer), before, strict=True)]
    assert optimizer.last_step.grad_norm > 1e22
    assert torch.cat(steps).norm().item() == pytest.approx(0.1 * 0.2, rel=1e-4)


@pytest.mark.ranks(2)
def test_the_loss_scale_follows_overflows_and_masters_stay(cluster):
    amp = toggle("amp", dtype="float16", mode="master", init_loss_scaling=2.0**18)
    job = Job(ENGINES["stage1"] | amp, model, fused_adamw)
    with on_accelerator_path():
        _, optimizer = jobs.check(cluster, job, tolerance=TOLERANCE)
    assert 0 < optimizer.updates < optimizer.windows


@pytest.mark.ranks(2)
def test_without_the_check_a_nonfinite_gradient_is_applied(cluster):
    job = Job({"skip_nonfinite": False}, model, fused_sgd, times({0: math.nan}))
    with on_accelerator_path():
        net, optimizer = jobs.compose(cluster, job)
        jobs.train(cluster, job, net, optimizer, [0])
    assert optimizer.last_step.applied
    assert net[0].weight.isnan().all()


class LazySGD(torch.optim.Optimizer):
    """It knows its first step by a parameter's having no entry in the state."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            if p not in self.state:
                self.state[p] = {"sum": torch.zeros_like(p)}
            p.data.sub_(self.state[p]["sum"].add_(p.grad), alpha=0.1)


@spread(
    update={
        "lazy": (ENGINES["data_parallel"], LazySGD),
        "stage 1": (ENGINES["stage1"] | CLIP, jobs.adamw),
        "stage 3": (ENGINES["stage3"] | CLIP | accumulate(2), jobs.sgd),
    }
)
def test_without_the_check_any_optimizer_is_queued_and_equals_the_oracle(cluster, update):
    job = Job(update[0] | {"skip_nonfinite": False}, model, update[1])
    with watching_updates() as ahead:
        _, optimizer = jobs.check(cluster, job, tolerance=TOLERANCE)
    assert ahead == [True] * optimizer.updates != []


@spread(engine=ENGINES)
def test_on_a_cpu_a_fused_kernel_takes_the_mean_and_clips(cluster, engine):
    jobs.check(cluster, Job(engine | CLIP | accumulate(2), model, fused_adamw), tolerance=TOLERANCE)


@pytest.mark.ranks(3)
def test_a_step_hook_on_one_rank_sees_the_true_gradient_and_no_skipped_step(cluster):
    def hook(optimizer, *_):
        gradients = [p.grad for p in optimizer.param_groups[0]["params"]]
        norms.append(nn.utils.get_total_norm(gradients).item())

    job, norms = Job(CLIP, model, fused_adamw, times({1: math.nan})), []
    with on_accelerator_path():
        net = job.model()
        inner = job.optimizer(net)
        if cluster.is_main:
            inner.register_step_pre_hook(hook)
        _, optimizer = metaopt.compose(net, inner, metaopt.DistributedStrategy(**CLIP))
        jobs.train(cluster, job, net, optimizer, range(3))
    assert norms == pytest.approx([0.2, 0.2] * cluster.is_main, rel=1e-4)
    jobs.assert_same_on_all_ranks(cluster, net.parameters())


@pytest.mark.ranks(2)
def test_drift_is_found_within_100_windows_though_its_checksum_is_read_late(cluster):
    with on_accelerator_path():
        net, optimizer = jobs.compose(cluster, job := Job(model=lambda: nn.Linear(5, 3)))
        jobs.train(cluster, job, net, optimizer, range(1))
        net.weight.data[0, 1] += cluster.rank
        with pytest.raises(metaopt.ClusterError, match="the values of weight"):
            jobs.train(cluster, job, net, optimizer, range(100))


class Exchanging(nn.Module):
    """Its backward calls a collective between its layers, and only rank 0 uses the last ones."""

    def __init__(self, launches):
        super().__init__()
        self.layers, self.launches = jobs.mlp(), launches

    def exchange(self, _):
        self.launches.append("model")
        dist.all_reduce(torch.ones(1))

    def forward(self, x):
        (hidden := self.layers[:2](x)).register_hook(self.exchange)
        return self.layers[2 : 3 if dist.get_rank() else 5](hidden)


@spread(engine=jobs.WHOLE_WEIGHTS)
def test_all_ranks_launch_buckets_and_the_models_collectives_in_one_order(cluster, engine):
    def loss(net, step, rank):
        return net(jobs.batch(step, rank)[0]).square().mean(), 1

    def start(group, collective, *arguments):
        launches.append(collective.__name__)
        return original(group, collective, *arguments)

    launches, original = [], Group._start
    job = Job(engine, lambda: Exchanging(launches), loss=loss)
    with on_accelerator_path(), pytest.MonkeyPatch.context() as patch:
        net, optimizer = jobs.compose(cluster, job)
        patch.setattr(Group, "_start", start)
        jobs.train(cluster, job, net, optimizer, range(3))
    assert all(theirs == launches for theirs in cluster.everyone.gather_objects(launches))


@pytest.mark.ranks(2)
def test_at_stage_2_the_first_gradient_waits_in_host_memory_and_later_ones_leave(cluster):
    def note(_):
        seen.append((bool(moves.call_count), bool(sends.call_count)))

    with (
        on_accelerator_path(),
        mock.patch.object(Bucket, "move_to_host", autospec=True) as moves,
        mock.patch.object(Bucket, "send", autospec=True, side_effect=Bucket.send) as sends,
    ):
        net, optimizer = jobs.compose(cluster, job := Job(ENGINES["stage2"]))
        seen = []
        net[0].weight.register_hook(note)
        for step in range(2):
            moves.reset_mock()
            sends.reset_mock()
            dist.all_reduce(torch.ones(1))  # The script's own is none of the model's.
            jobs.train(cluster, job, net, optimizer, [step])
    assert seen == [(True, False), (False, True)]
