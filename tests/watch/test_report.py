"""Which ranks a report names, and what it advises."""

import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaopt.runtime.watch.clocks import HostClock
from metaopt.runtime.watch.products import Kind
from metaopt.runtime.watch.stragglers import RankTimes, find_delays, runs_of
from metaopt.runtime.watch.timeline import Spent
from tests.axes import jobs as axes
from tests.support import jobs
from tests.support.jobs import Job, toggle
from tests.support.spread import on_sizes
from tests.tensor_parallel.models import cross_entropy
from tests.watch.instruments import manual_clock, slow_down, tokens

LAYOUTS = [
    *((2 + n % 2, f"stage{n}", toggle("sharding", stage=n) if n else {}) for n in range(4)),
    (2, "tensor", axes.tensor(axes.plain)),
    (3, "context", axes.context(3)),
    (2, "expert", axes.expert(axes.plain)),
    (2, "pipeline", axes.pipeline()),
    (3, "uneven pipeline", axes.pipeline(3)),
    (2, "zero bubble", axes.pipeline(schedule_mode="ZeroBubble")),
    (3, "replicas", toggle("localsgd", k_steps=2)),
    (4, "pipeline and tensor", axes.pipeline(micro_batches=1) | axes.tensor(axes.plain)),
    (4, "pipeline and data", axes.pipeline(micro_batches=1)),
]
EACH_WAY_TO_WAIT = ("stage0", "stage3", "tensor", "expert", "pipeline", "replicas")


class Run:
    """Each block that a rank runs takes `forward` and `backward` seconds."""

    def __init__(self, cluster, fields, sleep):
        self.seconds, self.sleep = {"data": 0.0, "forward": 0.0, "backward": 0.0}, sleep
        build = axes.plain if "pipeline" in fields else lambda: axes.plain(blocks=2)
        model, self.optimizer = jobs.compose(cluster, Job(fields, build, axes.gentle_sgd))
        self.model = model
        for block in model.blocks:
            block.mlp_norm.register_forward_hook(self.in_forward)

    def in_forward(self, module, inputs, output):
        self.sleep(self.seconds["forward"])
        if (output := output.view_as(output)).requires_grad:
            output.register_hook(lambda _: self.sleep(self.seconds["backward"]))
        return output

    def report(self, windows=8, **seconds):
        self.seconds |= seconds
        for _ in range(windows):
            self.sleep(self.seconds["data"])
            self.optimizer.train_batch(ids := tokens(3, 6), ids, cross_entropy)
        return self.optimizer.report()


@on_sizes(["fields"], LAYOUTS)
def test_a_rank_that_is_a_fifth_slower_is_named_and_no_other(cluster, fields):
    with manual_clock() as clock:
        run = Run(cluster, fields, clock.sleep)
    healthy = run.report(data=0.1, forward=1.0, backward=2.0)
    assert healthy.stragglers == []
    totals = [sum(each.values()) for each in healthy.seconds]
    # Under a pipeline, nobody would wait for a stage that has fewer blocks.
    slowest = [rank for rank, total in enumerate(totals) if total > 0.99 * max(totals)]
    for phase, slow in {"data": 1, "forward": slowest[0], "backward": slowest[-1]}.items():
        usual = run.seconds[phase]
        factor = 1 + (cluster.rank == slow) * totals[slow] / 5 / healthy.seconds[slow][phase]
        report = run.report(**{phase: usual * factor})
        run.seconds[phase] = usual
        assert report.stragglers == [slow], report
        assert f"rank {slow} " in report.advice[0]
        assert f"mostly in {phase}" in report.advice[0]
        assert str(report).splitlines()[2 + slow].endswith("straggler")


@pytest.mark.ranks(2)
def test_a_stage_is_not_named_for_its_head_but_still_for_its_blocks(cluster):
    with manual_clock() as clock:
        run = Run(cluster, axes.pipeline(), clock.sleep)
    slow_down(run.model.norm, clock.sleep, forward=1.0, backward=2.0)
    assert run.report(forward=1.0, backward=2.0).stragglers == []
    assert run.report(backward=2.0 + 0.9 * cluster.rank).stragglers == [1]


@on_sizes(["fields"], [case for case in LAYOUTS if case[1] in EACH_WAY_TO_WAIT])
def test_the_others_wait_for_a_sleeping_rank_outside_their_own_phases(cluster, fields):
    report = Run(cluster, fields, time.sleep).report(7, backward=0.04 * (cluster.rank == 0))
    assert 0 in report.stragglers
    assert all(each["waiting"] > each["backward"] for each in report.seconds[1:]), report


@pytest.mark.ranks(2)
def test_advice_is_only_what_would_help(cluster):
    with manual_clock() as clock:
        run = Run(cluster, {}, clock.sleep)
    assert "It takes 5 windows" in str(run.report(0))
    assert run.report(3).stragglers == []
    run.report(forward=1.0)
    assert run.report().advice == []
    (advice,) = run.report(data=2.0).advice
    assert advice.startswith("50% of the time")
    assert "more workers" in advice
    assert run.optimizer.report().advice == [advice]


def test_the_hosts_clock_tells_the_wait_for_a_core_from_the_rest():
    clock = HostClock()
    assert clock.between((1.0, b"7 1000000000 3"), (4.0, b"9 3000000000 5")) == (3, 2)
    first = clock.read()
    time.sleep(0.01)
    seconds, no_core = clock.between(first, clock.read())
    assert 0 <= no_core <= seconds >= 0.01


def noisy(draw, phases, windows, noise):
    """Each phase varies, and one window in fifty has a stall."""
    return runs_of(
        [
            Spent(*(p * draw.uniform(1 - noise, 1 + noise) * stall for p in phases))
            for stall in draw.choices([1, 3], [49, 1], k=windows)
        ]
    )


@given(st.integers(0, 2**32), st.integers(2, 16), st.integers(0, 3), st.booleans())
def test_among_noisy_ranks_only_the_slow_one_is_named(seed, size, phase, is_healthy):
    draw = random.Random(seed)
    phases, slow = [draw.uniform(0.01, 1) for _ in range(4)], draw.randrange(size)
    slower = [p + (n == phase and not is_healthy) * sum(phases) / 5 for n, p in enumerate(phases)]
    ranks = [RankTimes(noisy(draw, slower if r == slow else phases, 16, 0.05)) for r in range(size)]
    named = {rank: delay.phase for rank, delay in find_delays(ranks).items()}
    assert named == ({} if is_healthy else {slow: Spent._fields[phase]})


@given(st.integers(0, 2**32), st.lists(st.integers(1, 8), min_size=2, max_size=6))
def test_no_stage_is_named_for_its_blocks_its_head_or_its_update(seed, blocks):
    draw, ranks = random.Random(seed), []
    for stage, count in enumerate(blocks):
        head = draw.uniform(0.1, 4) * (stage == len(blocks) - 1)
        backward = 2 * count + head * draw.uniform(1, 2.25)
        runs = noisy(
            draw, Spent(0.1, count + head, backward, draw.uniform(0, 3), head=head), 16, 0.05
        )
        ranks.append(RankTimes(runs, stage, kinds={Kind("blocks", "mm", (8, 8)): count}))
    assert not find_delays(ranks)


def test_a_stall_in_every_fourth_window_counts_and_a_larger_batch_does_not():
    usual = RankTimes(runs_of([Spent(0, 1)] * 64), operations=1)
    stalling = RankTimes(runs_of([Spent(n % 4 == 0, 1) for n in range(64)]), operations=1)
    larger = RankTimes(runs_of([Spent(0, 1.5)] * 64), operations=1.5)
    assert list(find_delays([usual, usual, usual, stalling, larger])) == [3]
