"""Watching a rank that trains on a GPU."""

from unittest import mock

import pytest
import torch

from tests.gpu.ranks import on_gpu, on_one_gpu, on_own_gpus
from tests.support import jobs
from tests.watch.instruments import PHASES, operations


def watched_without_a_wait(cluster):
    def elapsed_time(first, second):
        assert has_finished, "The host would wait for this event."
        return original(first, second)

    job, original, has_finished = (
        on_gpu(jobs.Job(model=lambda: jobs.mlp().float())),
        torch.cuda.Event.elapsed_time,
        False,
    )
    model, optimizer = jobs.compose(cluster, job)
    x, watch = torch.ones(4, 5, device=cluster.device), optimizer._driver.watch
    with (
        mock.patch.object(torch.cuda.Event, "elapsed_time", elapsed_time),
        mock.patch.object(watch.timeline.clock, "has_reached", side_effect=lambda _: has_finished),
    ):
        for step in range(8):
            try:
                torch.cuda.set_sync_debug_mode(
                    "error" if step and cluster.world_size == 1 else "default"
                )
                optimizer.minimize(model(x).square().mean())
                assert not any(map(optimizer.stats().get, PHASES))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        has_finished = True
        assert all(map(optimizer.stats().get, PHASES))
    optimizer.minimize(model(x).square().mean())
    with mock.patch.object(torch.cuda, "get_device_name", return_value="NVIDIA H100 80GB HBM3"):
        stats = optimizer.stats()
    assert stats["mfu"] == pytest.approx(stats["flops_per_second"] / 67e12)
    optimizer.minimize(model(x).square().mean())
    assert operations(optimizer) == 2 * 4 * (2 * 35 + 3 * 49 + 3 * 21)
    assert all(
        (own["waiting"] > 0) == (cluster.world_size > 1) for own in optimizer.report().seconds
    )


def test_one_rank_reads_only_the_events_that_have_finished():
    on_own_gpus(1, watched_without_a_wait)


def test_two_ranks_time_their_waits_on_the_device():
    on_one_gpu(2, watched_without_a_wait)
