"""The seconds in each phase, under each kind of loop."""

import time

import pytest
import torch
from torch import nn

from metaopt.runtime.watch import watch
from metaopt.runtime.watch.timeline import Spent
from tests.axes import jobs as axes
from tests.scripts.test_own_compile import minimize, our_loop, plain_loop, train_batch
from tests.support import jobs
from tests.support.jobs import Job, accumulate
from tests.watch.instruments import PHASES, manual_clock, operations, slow_down


def with_closure(model, optimizer, x, y):
    optimizer.step(lambda: (model(x) - y).square().mean().backward())


def timed_job(cluster, fields):
    """Forward takes 2 seconds, backward 4, and an update 8."""
    with manual_clock() as clock:
        model, optimizer = jobs.compose(cluster, Job(fields))
    slow_down(model[2], clock.sleep, forward=2, backward=4)
    optimizer._optimizers[0].register_step_post_hook(lambda *_: clock.sleep(8))
    return model, optimizer, clock


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("loop", [plain_loop, our_loop, minimize, train_batch, with_closure])
def test_each_phase_gets_its_own_seconds(cluster, loop):
    model, optimizer, clock = timed_job(cluster, accumulate(2))
    for _ in range(2):
        for step in range(4):
            clock.sleep(1)
            loop(model, optimizer, *jobs.batch(step, cluster.rank))
        stats = optimizer.stats()
        assert [stats[key] for key in PHASES] == [4, 8, 16, 16]
    assert stats["peak_memory"] > 10**7
    assert "mfu" not in stats


@pytest.mark.ranks(1)
def test_accumulating_by_hand_and_evaluating_leave_the_phases_apart(cluster):
    model, optimizer, clock = timed_job(cluster, {})
    for step in range(3):
        clock.sleep(1)
        jobs.regression(model, step, 0)[0].backward()
    optimizer.step()
    with torch.no_grad():
        jobs.regression(model, 0, 0)
    minimize(model, optimizer, *jobs.batch(0, 0))
    assert optimizer.stats()["seconds_in_data"] == 3
    assert optimizer._driver.watch.totals().spent == Spent(3, 8, 16, 16, other=2)


@pytest.mark.ranks(1)
def test_where_no_call_of_the_model_is_seen_iterate_knows_the_loaders_time(cluster):
    def loader():
        for step in range(3):
            time.sleep(0.02)
            yield jobs.batch(step, 0)

    model, optimizer = jobs.compose(cluster, Job())
    for x, y in cluster.iterate(loader()):
        plain_loop(model.forward, optimizer, x, y)
    assert optimizer._driver.watch.totals().spent.data > 0.01
    assert operations(optimizer) > 0


@pytest.mark.ranks(1)
def test_short_windows_are_sampled_and_still_add_up(cluster):
    start = time.perf_counter()
    _, optimizer = jobs.compose(cluster, Job(model=lambda: nn.Linear(5, 3).double()))
    optimizer._driver.watch.timeline.clock.cost = 1.0
    for _ in range(steps := watch._FIRST_WINDOWS + 50):
        optimizer.train_batch(*jobs.batch(0, 0, size=4), axes.squared_error)
    spent, unwatched, found = optimizer._driver.watch.totals()
    assert len(optimizer._driver.watch.timeline.windows) < steps
    assert found == steps * 2 * (2 * 4 * 5 * 3)
    seconds = sum(map(optimizer.stats().get, PHASES))
    assert 0 < unwatched < seconds < time.perf_counter() - start
    assert seconds == pytest.approx(sum(spent) + unwatched)


@pytest.mark.ranks(1)
def test_the_windows_after_a_report_are_timed_however_short(cluster):
    _, optimizer = jobs.compose(cluster, Job(model=lambda: nn.Linear(5, 3).double()))
    (timeline := optimizer._driver.watch.timeline).clock.cost = 1.0
    counts = []
    for steps in (watch._FIRST_WINDOWS + 5, 12):
        for _ in range(steps):
            optimizer.train_batch(*jobs.batch(0, 0, size=4), axes.squared_error)
        optimizer.report()
        counts.append(timeline.folded_windows)
    assert counts[1] - counts[0] == 11  # The first was under way, and had been left out.
