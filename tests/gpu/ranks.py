"""Live ranks that train on GPUs: each on its own over NCCL, or all on one over gloo."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from metaopt.comm.group import Group
from tests.support import jobs, pool
from tests.support.sends import all_sends_through

FIRST_GPU = torch.device("cuda", 0)


def on_gpu(job):
    moved = copy.copy(job)
    moved.model, moved.device = lambda: job.model().cuda(), "cuda"
    return moved


def equals_the_oracle(cluster, job, **options):
    jobs.check(cluster, on_gpu(job), **options)


def on_own_gpus(size, test, **arguments):
    def run(cluster):
        assert cluster.device == torch.device("cuda", cluster.rank)
        test(cluster, **arguments)

    if torch.cuda.device_count() < size:
        pytest.skip("needs a GPU" if size == 1 else f"needs {size} GPUs")
    pool.run(size, run, {}, backend="nccl", uses_gpu=True)


def on_one_gpu(size, test, **arguments):
    """NCCL refuses two ranks on one GPU. gloo takes their tensors through host memory."""

    def run(cluster):
        with (
            mock.patch.object(cluster, "device", FIRST_GPU),
            mock.patch("metaopt.comm.process_groups.backend_for", return_value="gloo"),
            _sends_through_host(),
            _dtensor_gathers_through_host(),
        ):
            test(cluster, **arguments)

    if not torch.cuda.device_count():
        pytest.skip("needs a GPU")
    pool.run(size, run, {}, uses_gpu=True)


def _sends_through_host():
    """gloo sends and receives only CPU tensors."""
    original = Group.exchange

    def exchange(group, sends, receives):
        copies = [(torch.empty_like(tensor, device="cpu"), peer) for tensor, peer in receives]
        original(group, [(tensor.cpu(), peer) for tensor, peer in sends], copies)
        for (tensor, _), (values, _) in zip(receives, copies, strict=True):
            tensor.copy_(values)

    return all_sends_through(exchange=exchange)


@contextlib.contextmanager
def _dtensor_gathers_through_host():
    """The all-gather that DTensor calls would make gloo read the GPU's memory from the CPU."""

    def all_gather(own, size, name):
        group = dist.distributed_c10d._resolve_process_group(name) if type(name) is str else name
        parts = [torch.empty(own.shape, dtype=own.dtype) for _ in range(size)]
        dist.all_gather(parts, own.cpu().contiguous(), group)
        return torch.cat(parts).to(own.device)

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_gather_into_tensor", all_gather, "CUDA")
        yield
