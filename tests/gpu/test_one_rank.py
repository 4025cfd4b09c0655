"""What one process shows on a GPU: alone over NCCL, or as one rank of a rehearsal."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.comm.group import Group
from tests import test_peak
from tests.axes import jobs as axes
from tests.gpu.ranks import FIRST_GPU, on_own_gpus
from tests.support import jobs
from tests.support.fresh import elsewhere, fake_group
from tests.support.jobs import accumulate, toggle

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def collectives_of_one_rank(cluster):
    group = Group([0], 0, cluster.device, dist.group.WORLD)
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64):
        values = torch.arange(2**20, device=cluster.device).remainder(100).to(dtype)
        summed, gathered = torch.empty_like(values), torch.empty_like(values)
        group.start_reduce_scatter(values, [0, len(values)], summed).wait()
        bits = [each.view(torch.uint8) for each in (summed, gathered)]
        group.start_gather_columns(bits[0], [bits[1].view(1, -1)]).wait()
        assert torch.equal(gathered, values)


def test_nccl_takes_every_dtype():
    on_own_gpus(1, collectives_of_one_rank)


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)) for _ in range(2))
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(input=x)
        return x


def dropout_under_recompute(cluster):
    def weights(**fields):
        torch.manual_seed(0)
        model = ByKeyword().to(cluster.device)
        _, optimizer = metaopt.compose(
            model, jobs.sgd(model), metaopt.DistributedStrategy(**fields)
        )
        optimizer.minimize(model(torch.ones(8, 64, device=cluster.device)).sum())
        return jobs.weights(optimizer)

    jobs.assert_close(weights(recompute=True), weights(), 0)


def test_recompute_draws_the_same_dropout_in_a_block_that_is_called_by_keyword():
    on_own_gpus(1, dropout_under_recompute)


def under_cuda_graphs(cluster, more):
    def train(fields):
        model = copy.deepcopy(start)
        strategy = metaopt.DistributedStrategy(strict=True, **accumulate(2) | more | fields)
        _, optimizer = metaopt.compose(model, jobs.sgd(model), strategy)
        outputs = []
        for x in inputs:  # torch warms a graph up, records it, and only then replays it.
            outputs.append(output := model(x))
            optimizer.minimize(output.square().mean())
            with torch.no_grad():
                outputs += [model(x), model(-x)]
        return outputs, jobs.weights(optimizer)

    jobs.reset_compiler()
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4))
    start, inputs = nn.Sequential(*blocks).cuda(), torch.randn(10, 8, 16, device=cluster.device)
    start[0].requires_grad_(False)
    with warnings.catch_warnings(action="ignore"):  # Inductor's advice, on TF32 for one.
        found = train(toggle("compile", mode="reduce-overhead"))
    jobs.assert_close(found, train({}), 1e-5)


@pytest.mark.parametrize("more", [{}, {"recompute": True}], ids=["plain", "recompute"])
def test_cuda_graphs_overwrite_no_output_and_no_gradient(more):
    pytest.importorskip("triton")
    on_own_gpus(1, under_cuda_graphs, more=more)


def reads_of_an_expert_layer():
    """Any wait for the GPU but `tolist` is an error."""

    def tolist(tensor):
        torch.cuda.set_sync_debug_mode("default")
        reads.append(original(tensor))
        torch.cuda.set_sync_debug_mode("error")
        return reads[-1]

    reads, original = [], torch.Tensor.tolist
    with fake_group(2):
        model = axes.plain(blocks=2).cuda()
        strategy = metaopt.DistributedStrategy(**axes.expert(axes.plain))
        metaopt.compose(model, jobs.sgd(model), strategy)
        tokens = torch.ones(4, axes.WIDTH, dtype=torch.float64, device=FIRST_GPU)
        weights, indices = tokens[:, :6].topk(2)
        model.blocks[0].experts(tokens, indices, weights)  # The first call checks the module.
        try:
            torch.cuda.set_sync_debug_mode("error")
            with mock.patch.object(torch.Tensor, "tolist", tolist):
                model.blocks[0].experts(tokens, indices, weights)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return len(reads)


def test_an_expert_layer_waits_for_the_gpu_only_for_the_sizes_of_its_exchange():
    assert elsewhere(reads_of_an_expert_layer) == 1


def rehearsed_peak(fields, rows, length):
    """Of one of 8 ranks. A step after the first may not wait until the GPU has nothing to do."""
    with fake_group(8):
        model = test_peak.transformer().cuda()
        inner = torch.optim.AdamW(model.parameters(), fused=True)
        model, optimizer = metaopt.compose(model, inner, metaopt.DistributedStrategy(**fields))
        ids = torch.zeros(rows, length, dtype=torch.long, device=FIRST_GPU)
        torch.cuda.reset_peak_memory_stats()
        try:
            for _ in range(4):
                optimizer.minimize(F.cross_entropy(model(ids).flatten(0, 1).float(), ids.flatten()))
                torch.cuda.set_sync_debug_mode("error")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_step_never_drains_the_gpu_and_peaks_where_the_plan_says(tmp_path, stage):
    fields, rows, length = test_peak.stage(stage) | toggle("amp", mode="master"), 128, 512
    options = ["--procs-per-node", 8, "--batch-size", rows, "--sequence-length", length]
    plan = test_peak.plan(tmp_path, fields, *options, "--device", "cuda", "--json")
    measured = elsewhere(rehearsed_peak, fields, rows, length)
    planned = plan["peak_memory_per_rank"]
    print(f"Peak bytes at stage {stage}: {planned:,} planned, {measured:,} allocated")
    assert planned == pytest.approx(measured, rel=0.1)
