"""On GPUs a silent rank ends the job, since NCCL tells of no death."""

import threading
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

from metaopt.comm import heartbeat


def verdicts(gaps):
    """Of rank 0, which looks after each of these gaps in seconds. Rank 1 never beats again."""
    store, clock = dist.HashStore(), mock.Mock(**{"monotonic.return_value": 0.0})
    store.set("metaopt/heartbeat/1", "1")
    with mock.patch.object(heartbeat, "time", clock), mock.patch("threading.Thread"):
        own = heartbeat.Heartbeat(
            store, 0, 2, timedelta(seconds=100), watch=None, end=None, on_gpu=True
        )
        for gap in gaps:
            clock.monotonic.return_value += gap
            yield own._watch_next_rank()


def test_a_silent_rank_is_named_before_the_timeout():
    assert list(verdicts([1] * 82)) == [None] * 81 + ["Dead or frozen: rank 1."]


def test_a_job_that_was_suspended_for_longer_than_the_timeout_goes_on():
    assert not any(verdicts([1, 1, 3600, 1, 1]))


def test_a_shorter_timeout_ends_the_beat_that_is_under_way():
    has_beaten = threading.Event()
    with mock.patch.object(heartbeat, "beat_seconds", timedelta.total_seconds):
        own = heartbeat.Heartbeat(
            dist.HashStore(),
            0,
            1,
            timedelta(hours=1),
            watch=lambda _: has_beaten.set(),
            end=None,
            on_gpu=False,
        )
        assert not has_beaten.wait(0.05)
        own.set_timeout(timedelta(seconds=1))
        assert has_beaten.wait(30)
        own.stop()
