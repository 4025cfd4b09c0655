"""A test marked `ranks(2, 3)` runs on every rank of a live job, with `cluster` as an argument."""

import collections
import gc
import inspect
import os
import signal
import zlib
from unittest import mock

import pytest
from hypothesis import settings

from tests.support import pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Or TRL reports each trainer that is built.
# Or on some CPUs, bitsandbytes asks the hub for a kernel as it is imported.
os.environ["LOCAL_KERNELS"] = "kernels-community/quantization-bitsandbytes=/nonexistent"

# A shell has a background job ignore Ctrl-C, and the processes of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# gloo's thread spins while the thread that it has pre-empted holds a lock. With more ranks than
# cores that takes a tenth of all time. Under this policy, a thread that wakes pre-empts none.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


QUICK_SHARE = 5
"""`make test` runs one in so many cases of a test on live ranks. Odd, so that sizes alternate."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` takes a fixed sample of each test's cases, and `make test-slow` the others."""
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("ranks") or "on_ranks" in item.fixturenames:
            tests[item.nodeid.partition("[")[0]].append(item)
    for name, cases in tests.items():
        first = zlib.crc32(name.encode()) % min(len(cases), QUICK_SHARE)
        for index, case in enumerate(cases):
            if index % QUICK_SHARE != first:
                case.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that the tests have imported.


def pytest_generate_tests(metafunc):
    if (marker := metafunc.definition.get_closest_marker("ranks")) and marker.args:
        metafunc.parametrize("cluster", marker.args, ids=lambda size: f"{size}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    _run(arguments.pop("cluster"), test, **arguments)
    return True


@pytest.fixture(autouse=True)
def _own_environment():
    """`init` names an interface there, which a later test's jobs on two hosts must not inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def on_ranks():
    """`on_ranks(size, function, **arguments)`, for a test that needs jobs of several sizes."""
    return _run


def _run(size, function, /, keep=True, **arguments):
    pool.run(size, function, arguments, keep)


def pytest_sessionfinish():
    pool.close_all()
