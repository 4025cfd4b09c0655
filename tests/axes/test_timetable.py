"""No schedule relies on a send that returns before it is received."""

import collections
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st

from metaopt.comm.group import Group
from metaopt.meta.pipeline import channel
from metaopt.meta.pipeline.schedule import INTERLEAVED, Action, actions_of
from metaopt.meta.pipeline.timetable import Exchange, timetables
from tests.axes.jobs import STAGES, batch, check, job, pipeline, plain
from tests.axes.test_pipeline import MODES
from tests.support import jobs
from tests.support.measure import on_accelerator_path
from tests.support.sends import all_sends_through

SECONDS = {"forward": 1, "backward": 2, "inputs": 1, "weights": 1}
IN_FIRST_STAGE = SECONDS | {"inputs": 0, "weights": 2}


def play(tables, stages, sends_block):
    """Returns when the last rank ends. Without `sends_block`, a message waits for its reader."""
    degree, todo = len(tables), [collections.deque(table) for table in tables]
    clocks, made, posted, done = [0] * degree, {}, {}, set()

    def exchange(rank, entry):
        ends = [(m, "sent") for m in entry.sends] + [(m, "received") for m in entry.receives]
        for message, end in ends:
            assert rank == (message.source if end == "sent" else message.target) % degree
            posted.setdefault((message, end), clocks[rank])
        assert all(message in made for message in entry.sends)
        waits = [posted.get((m, end)) for m, _ in ends for end in ("sent", "received")]
        return None if None in waits else max(waits)

    def act(rank, action):
        kind, stage, part = action
        step, start = 1 if kind == "forward" else -1, clocks[rank]
        if kind != "weights" and 0 <= stage - step < stages:
            if (needed := (stage - step, stage, part)) not in made:
                assert not sends_block
                return None
            assert not sends_block or (needed, "received") in posted
            start = max(start, made[needed])
        assert action not in done
        earlier = {"weights": "inputs"}.get(kind, "forward")
        assert kind == "forward" or (earlier, stage, part) in done
        done.add(action)
        end = start + (SECONDS if stage else IN_FIRST_STAGE)[kind]
        if kind != "weights":
            made[stage, stage + step, part] = end
        return end

    while any(todo):
        has_moved = False
        for rank in (rank for rank in range(degree) if todo[rank]):
            entry = todo[rank][0]
            if (end := (exchange if type(entry) is Exchange else act)(rank, entry)) is not None:
                clocks[rank], has_moved = end, todo[rank].popleft()
        assert has_moved, "the ranks wait for each other"
    return max(clocks), len(done)


@given(st.sampled_from(MODES), st.integers(2, 8), st.integers(1, 3), st.integers(1, 20))
@example("1F1B", 2, 1, 4)
@example("Interleaved1F1B", 2, 2, 4)
def test_every_timetable_ends_with_sends_that_block(mode, degree, virtual, parts):
    stages = degree * (virtual if mode in INTERLEAVED else 1)
    tables = timetables(mode, degree, stages, parts)
    _, actions = play(tables, stages, sends_block=True)
    assert actions == stages * parts * (3 if mode == "ZeroBubble" else 2)
    for rank, table in enumerate(tables):
        own = [entry for entry in table if type(entry) is Action]
        assert own == actions_of(mode, rank, degree, stages, parts)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("degree", "parts"), [(2, 4), (3, 7), (4, 16), (8, 32)])
def test_with_even_stages_sends_that_block_cost_no_time(mode, degree, parts):
    stages = degree * (2 if mode in INTERLEAVED else 1)
    free = [actions_of(mode, rank, degree, stages, parts) for rank in range(degree)]
    blocked = timetables(mode, degree, stages, parts)
    assert play(blocked, stages, sends_block=True) == play(free, stages, sends_block=False)


def with_sends_that_block():
    """A send returns once the receiver has said that it has the message, and a batch as a whole."""
    receipt = 1  # Its tag.

    def exchange(group, sends, receives):
        works = batched(group, sends, receives)
        for work in works:
            work.wait()
        receipts = [group._isend(torch.zeros(1), peer, receipt) for _, peer in receives]
        receipts += [group._irecv(torch.zeros(1), peer, receipt) for _, peer in sends]
        for work in receipts:
            work.wait()
        return []

    batched = Group._start_exchange
    return all_sends_through(_start_exchange=exchange)


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("mode", MODES)
def test_every_schedule_trains_and_evaluates_with_sends_that_block(cluster, mode):
    """The head is tied to the embedding, so weights are lent too."""
    strategy = pipeline(cluster.world_size, schedule_mode=mode, micro_batches=5)
    wanted = job(strategy, lambda: plain(blocks=8), steps=2)
    batches = mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv)
    with on_accelerator_path(), with_sends_that_block(), batches as launched:
        model, _ = check(cluster, wanted)
        with torch.no_grad():
            output = model(ids := batch(model, 0, 0)[0])
    (replica,) = jobs.Oracle(wanted, 1).run().replicas
    jobs.assert_close(output, replica.model(ids).detach())
    kinds = [{each.op for each in call.args[0]} for call in launched.call_args_list]
    assert {dist.isend, dist.irecv} in kinds or (mode == "GPipe" and kinds)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mode", ["1F1B", "ZeroBubble"])
def test_sends_that_block_beside_stage_3_and_with_long_headers(cluster, mode):
    short = mock.patch.object(channel, "_FIRST_BYTES", 64)
    with on_accelerator_path(), with_sends_that_block(), short:
        check(cluster, job(pipeline(schedule_mode=mode) | STAGES["stage3"], steps=2))
