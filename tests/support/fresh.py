"""A process with torch imported and no process group, for tests that make a fake one."""

import contextlib
import functools
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import torch
import torch.distributed as dist

from metaopt.torch_private import start_fake_process_group
from tests.support.pool import TIME_LIMIT, start_method


@functools.cache
def _executor():
    return ProcessPoolExecutor(1, start_method(uses_gpu=torch.cuda.device_count() > 0))


def _call(task):
    return cloudpickle.loads(task)()


def elsewhere(function, /, *arguments, **keywords):
    """The result of the call, made in that process."""
    task = cloudpickle.dumps(functools.partial(function, *arguments, **keywords))
    return _executor().submit(_call, task).result(TIME_LIMIT)


@contextlib.contextmanager
def fake_group(size, rank=0):
    start_fake_process_group(rank, size)
    try:
        yield
    finally:
        dist.destroy_process_group()
