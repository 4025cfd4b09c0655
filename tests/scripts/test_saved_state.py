"""A checkpoint holds all that a resume needs, and a load that fails changes nothing."""

import contextlib
import copy
import errno
import sys
import tracemalloc

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import metaopt
from metaopt import CheckpointError, StrategyWarning
from tests.scripts import plain
from tests.scripts.optimizers import DecayingSGD, Lookahead, ShardedLookahead, WarmingSGD
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, each_engine, toggle
from tests.support.measure import tensor_peak

each_way = pytest.mark.parametrize("way", ["checkpoint", "state dicts"])


def carry(way, folder, source, target):
    """Save one `(model, optimizer)` and load the other."""
    if way == "checkpoint":
        metaopt.save(folder, *source)
        metaopt.load(folder, *target)
    else:
        target[0].load_state_dict(metaopt.full_state_dict(source[0]))
        target[1].load_state_dict(copy.deepcopy(source[1].state_dict()))


def assert_go_on_alike(cluster, job, runs, steps):
    for run in runs:
        jobs.train(cluster, job, *run, steps)
    assert runs[0][1].updates == runs[1][1].updates
    jobs.assert_close(*(metaopt.full_state_dict(model) for model, _ in runs), 0)


def check_resume(cluster, job, way, folder):
    """A resumed run equals the unbroken one bit for bit, and one process within rounding."""
    unbroken, resumed = jobs.compose(cluster, job), jobs.compose(cluster, job)
    jobs.train(cluster, job, *unbroken, range(4))
    carry(way, folder, unbroken, resumed)
    assert_go_on_alike(cluster, job, [unbroken, resumed], range(4, 8))
    plain_model, plain_optimizer = plain.build(job)
    plain.train(cluster, job, plain_model, plain_optimizer, range(8))
    plain.assert_same_weights(resumed[0], plain_model)


@pytest.mark.ranks(2, 3)
@each_way
def test_an_optimizer_that_wraps_another(cluster, way, tmp_path):
    job = Job(optimizer=lambda model: Lookahead(jobs.adamw(model)))
    check_resume(cluster, job, way, tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", ["stage1", "stage2", "stage3"])
def test_a_sharded_optimizer_that_wraps_another(cluster, stage, tmp_path):
    job = Job(ENGINES[stage], optimizer=lambda model: ShardedLookahead(jobs.adamw(model)))
    check_resume(cluster, job, "checkpoint", tmp_path)


@pytest.mark.ranks(3)
@plain.at_stages(1, 3)
@each_way
@pytest.mark.parametrize("optimizer", [WarmingSGD, DecayingSGD])
def test_optimizer_state_that_belongs_to_no_parameter(cluster, engine, way, optimizer, tmp_path):
    job = Job(engine, optimizer=lambda model: optimizer(model.parameters(), lr=0.1))
    check_resume(cluster, job, way, tmp_path)


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
@each_way
@pytest.mark.parametrize("registered_on", ["composed", "inner"])
def test_an_optimizers_state_dict_hooks_run(cluster, engine, way, registered_on, tmp_path):
    job, runs, seen = Job(engine), [], []
    for _ in range(2):
        model, inner = plain.build(job)
        runs.append(metaopt.compose(model, inner, metaopt.DistributedStrategy(**engine)))
        hooked = runs[-1][1] if registered_on == "composed" else inner
        hooked.register_state_dict_post_hook(lambda _, state: state | {"note": "kept"})
        hooked.register_load_state_dict_pre_hook(lambda _, state: seen.append(state.get("note")))
        hooked.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    jobs.train(cluster, job, *runs[0], range(2))
    carry(way, tmp_path, *runs)
    assert seen == ["kept", "loaded"]


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
def test_a_tracked_plateau_scheduler(cluster, engine, tmp_path):
    job, metrics = Job(engine), [1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0]

    def start():
        model, optimizer = jobs.compose(cluster, job)
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
        assert optimizer.track("plateau", scheduler) is scheduler
        return model, optimizer, scheduler

    def train(model, optimizer, scheduler, steps):
        for step in steps:
            jobs.train(cluster, job, model, optimizer, [step])
            scheduler.step(metrics[step])
        return metaopt.full_state_dict(model)

    unbroken, resumed = start(), start()
    train(*unbroken, range(3))
    carry("checkpoint", tmp_path, unbroken[:2], resumed[:2])
    jobs.assert_close(train(*resumed, range(3, 8)), train(*unbroken, range(3, 8)), 0)
    assert resumed[1].param_groups[0]["lr"] == 0.025


class Meter:
    def __init__(self, total=None, broken=False):
        self.total, self.broken = total, broken

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        if self.broken:
            raise ValueError("This state does not fit.")
        self.total = state["total"]


@pytest.mark.ranks(3)
def test_what_is_tracked_is_each_ranks_own_and_is_found_by_name(cluster, tmp_path):
    saved, loaded = jobs.compose(cluster, Job()), jobs.compose(cluster, Job())
    saved[1].track("tokens", Meter(torch.full((1 + cluster.rank,), 7)))
    saved[1].track("best", Meter(float("inf")))
    best, tokens = loaded[1].track("best", Meter()), loaded[1].track("tokens", Meter())
    carry("checkpoint", tmp_path, saved, loaded)
    assert (best.total, tokens.total.tolist()) == (float("inf"), [7] * (1 + cluster.rank))


@pytest.mark.ranks(2)
def test_what_is_tracked_and_was_not_saved_is_named(cluster, tmp_path):
    saved, loaded = jobs.compose(cluster, Job()), jobs.compose(cluster, Job())
    loaded[1].track("tokens", Meter(0))
    with pytest.raises((CheckpointError, StrategyWarning), match="tokens"):
        carry("checkpoint", tmp_path, saved, loaded)


@pytest.mark.ranks(2)
def test_what_is_tracked_after_the_load_gets_its_state_then(cluster, tmp_path):
    saved, loaded = jobs.compose(cluster, Job()), jobs.compose(cluster, Job())
    saved[1].track("tokens", Meter(7 + cluster.rank))
    with pytest.warns(StrategyWarning, match="'tokens', which is not loaded until you track it"):
        carry("checkpoint", tmp_path, saved, loaded)
    assert loaded[1].track("tokens", Meter(0)).total == 7 + cluster.rank


class Centring(nn.Module):
    """Its buffer takes its size from the first batch, or from a state dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.empty(0, dtype=torch.float64))

    def forward(self, x):
        if not len(self.centre):
            self.centre = x.detach().mean(0)
        return x - self.centre

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.centre = torch.empty_like(state[prefix + "centre"])
        super()._load_from_state_dict(state, prefix, *arguments)


class Tempered(nn.Module):
    """Works out a plain attribute from its buffer, in forward and in a hook after a load."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_load_state_dict_post_hook(Tempered.refresh)
        self.refresh()

    def refresh(self, *_):
        self.temperature = 1 + 0.1 * self.calls.item()

    def forward(self, x):
        x = x / self.temperature
        self.calls += 1
        self.refresh()
        return x


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
@pytest.mark.parametrize("layer", [Centring, Tempered])
def test_buffers_load_as_load_state_dict_loads_them(cluster, engine, layer, tmp_path):
    job = Job(engine, lambda: jobs.mlp().insert(1, layer()))
    runs = jobs.compose(cluster, job), jobs.compose(cluster, job)
    jobs.train(cluster, job, *runs[0], range(2))
    carry("checkpoint", tmp_path, *runs)
    assert_go_on_alike(cluster, job, runs, range(2, 4))


def with_two_frozen_layers():
    model = jobs.mlp()
    model[:3].requires_grad_(False)
    return model


def unfreezing(fields):
    def unfreeze(model, optimizer, step):
        model[2].requires_grad_(step >= 2)
        model[0].requires_grad_(step >= 4)

    return Job(fields | accumulate(2), with_two_frozen_layers, jobs.adamw, before=unfreeze)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("when", ["before compose", "after compose"])
def test_an_open_window_survives_another_order_of_unfreezing(cluster, stage, when, tmp_path):
    job = unfreezing(toggle("sharding", stage=stage) if stage else {})  # Layers can share a bucket.
    unbroken = jobs.compose(cluster, job)
    jobs.train(cluster, job, *unbroken, range(5))
    model = jobs.mlp if when == "before compose" else job.model
    resumed = jobs.compose(cluster, Job(job.strategy, model, job.optimizer))
    resumed[0].requires_grad_(True)
    carry("checkpoint", tmp_path, unbroken, resumed)
    assert_go_on_alike(cluster, job, [unbroken, resumed], range(5, 8))


@contextlib.contextmanager
def unreadable(folder):
    """Inside, this process does not find the tensor files under `folder`, as on a stale mount."""
    prefixes = [str(folder)]

    def refuse(event, arguments):
        path = str(arguments[0]) if prefixes and event == "open" else ""
        if path.endswith(".bin") and path.startswith(prefixes[0]):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)

    sys.addaudithook(refuse)  # Python can't remove it, so it is only turned off.
    try:
        yield
    finally:
        prefixes.clear()


@pytest.mark.ranks(3)
@each_engine
def test_resume_falls_back_when_one_rank_cannot_read(cluster, engine, tmp_path):
    job, checkpoints = unfreezing(engine), metaopt.Checkpoints(tmp_path)
    unbroken, resumed = jobs.compose(cluster, job), jobs.compose(cluster, job)
    for steps in (range(1), range(1, 5)):
        jobs.train(cluster, job, *unbroken, steps)
        checkpoints.save(*unbroken, extra=steps.stop)
    cluster.barrier()
    newest = max(path.parent for path in tmp_path.glob("*/manifest.json"))
    with (
        unreadable(newest) if cluster.rank == 1 else contextlib.nullcontext(),
        pytest.warns(StrategyWarning, match=newest.name),
    ):
        assert checkpoints.resume(*resumed) == 1
    jobs.train(cluster, job, *resumed, range(1, 5))
    assert_go_on_alike(cluster, job, [unbroken, resumed], range(5, 8))


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
@pytest.mark.parametrize("fault", ["an unreadable file", "a tracked object's error"])
def test_a_load_that_fails_on_one_rank_changes_nothing(cluster, engine, fault, tmp_path):
    job, is_file = unfreezing(engine), fault == "an unreadable file"
    saved, tried, untouched = (jobs.compose(cluster, job) for _ in range(3))
    meter = Meter("new", broken=cluster.rank == 1)
    if not is_file:
        saved[1].track("meter", Meter("saved"))
        tried[1].track("meter", meter)
    jobs.train(cluster, job, *saved, range(5))
    metaopt.save(tmp_path, *saved)
    for run in (tried, untouched):
        jobs.train(cluster, job, *run, [0])
    generator = torch.get_rng_state()
    with (
        unreadable(tmp_path) if is_file and cluster.rank == 1 else contextlib.nullcontext(),
        pytest.raises(CheckpointError),
    ):
        metaopt.load(tmp_path, *tried)
    assert meter.total == "new"
    assert torch.get_rng_state().equal(generator)
    assert [p.requires_grad for p in tried[0].parameters()] == [False] * 4 + [True] * 2
    assert_go_on_alike(cluster, job, [tried, untouched], range(1, 8))


def peak_bytes(call):
    """The most that `call` holds at once from torch's allocator, and from Python's."""
    in_python = []

    def traced():
        tracemalloc.start()
        try:
            call()
            in_python.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    return tensor_peak(traced), *in_python


@pytest.mark.ranks(2)
def test_resuming_a_mostly_frozen_model_needs_one_tensor_more_than_training(cluster, tmp_path):
    def mostly_frozen():
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16)))
        model[:-1].requires_grad_(False)
        return model

    def loss(model, step, rank):
        return model(torch.ones(1, 512)).sum(), 1

    job, tensor = Job({}, mostly_frozen, jobs.adamw, loss), 4 * 512 * 512
    first, second = jobs.compose(cluster, job), jobs.compose(cluster, job)
    training, _ = peak_bytes(lambda: jobs.train(cluster, job, *first, range(2)))
    metaopt.save(tmp_path, *first)
    loading, in_python = peak_bytes(lambda: metaopt.load(tmp_path, *second))
    jobs.assert_close(second[0].state_dict(), first[0].state_dict(), 0)
    assert 2 * tensor <= loading <= training + tensor, (loading / tensor, training / tensor)
    assert in_python <= training, "The files' bytes must not pile up either."
