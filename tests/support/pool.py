"""Live ranks that many tests share, so that each does not pay for `import torch`."""

import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback
import warnings
from datetime import timedelta

import cloudpickle
import pytest
import torch.distributed as dist
import torch.nn.functional as F

TIME_LIMIT = 180

_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["tests.support.preload"])

_pools = {}


def start_method(uses_gpu):
    """A forked process can't use CUDA if any import of its parent has looked for a GPU."""
    return multiprocessing.get_context("spawn") if uses_gpu else _forking


def run(size, test, arguments, keep=True, backend="gloo", uses_gpu=False):
    """Call `test` on every rank of a pool, which the next test gets too unless this one fails."""
    if failure := attempt(size, test, arguments, keep, backend, uses_gpu):
        pytest.fail(failure, pytrace=False)


def attempt(size, test, arguments, keep=True, backend="gloo", uses_gpu=False):
    """Like `run`, but it returns the report of a failure."""
    key = size, backend, uses_gpu
    pool = _pools.pop(key, None) or Pool(size, backend, uses_gpu=uses_gpu)
    if failure := pool.run(test, arguments):
        return failure
    if keep:
        _pools[key] = pool
    else:
        pool.close()
    return None


def close_all():
    while _pools:
        _pools.popitem()[1].close()


class Pool:
    def __init__(self, size, backend="gloo", timeout=60, uses_gpu=False):
        self._store = dist.TCPStore(
            "127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60), wait_for_workers=False
        )
        self._pipes, self._processes, context = [], [], start_method(uses_gpu)
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, self._store.port, backend, timeout, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, test, arguments):
        """Call `test` on every rank. If it fails on any, close the pool and return the report."""
        try:
            self._signal(signal.SIGCONT)
            failure = self._run(cloudpickle.dumps((test, arguments)))
        except BaseException:
            self.close()
            raise
        if failure:
            self.close()
        else:
            self._signal(signal.SIGSTOP)  # Each process group has a thread that polls.
        return failure

    def _signal(self, number):
        for process in self._processes:
            os.kill(process.pid, number)

    def _run(self, task):
        for pipe in self._pipes:
            pipe.send_bytes(task)
        waiting, deadline = list(self._pipes), time.monotonic() + TIME_LIMIT
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                return f"Ranks {[self._pipes.index(pipe) for pipe in waiting]} hang."
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "The process died."
                if failure:
                    return f"On rank {self._pipes.index(pipe)}:\n{failure}"
        return None

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(rank, size, port, backend, timeout, pipe):
    import metaopt
    from metaopt.topology import Grid, Topology

    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_RANK=str(rank),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    cluster = metaopt.init(backend, timeout)
    modules, linear = len(sys.modules), F.linear
    for index in itertools.count():
        try:
            task = pipe.recv_bytes()
        except EOFError:
            return
        # The helpers follow the latest compose, which belonged to the last test. This may wait for
        # other ranks, so it must not run between tests, where the pool is stopped for any time.
        if index:
            cluster.follow(Topology(Grid.flat(size), cluster.process_groups, cluster.device))
        gc.collect()  # The last test's process groups have threads that poll.
        if len(sys.modules) > modules + 100:  # Or each collection would walk all that they define.
            modules = len(sys.modules)
            gc.freeze()
        test, arguments = cloudpickle.loads(task)
        try:
            with warnings.catch_warnings():
                # A warning that a test does not expect, ours or a scheduler's, fails it.
                warnings.simplefilter("error", UserWarning)
                test(cluster=cluster, **arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
        F.linear = linear  # DeepSpeed's stage 3 puts its own in place, for good.
