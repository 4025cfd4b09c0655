"""A clock that only a test moves, and the operations that a log would show."""

import contextlib
from unittest import mock

import torch

from metaopt.runtime.watch import figures, watch

PHASES = [f"seconds_in_{phase}" for phase in ("data", "forward", "backward", "update")]
FIGURES = ["flops_per_second", "peak_memory", *PHASES]


class ManualClock:
    cost, now = 0.0, 0.0

    def read(self):
        return self.now

    def has_reached(self, reading):
        return True

    def between(self, first, second):
        return second - first, 0.0

    def sleep(self, seconds):
        self.now += seconds


@contextlib.contextmanager
def manual_clock():
    """For the optimizers that are composed inside."""
    with mock.patch.object(watch, "clock_for", return_value=(clock := ManualClock())):
        yield clock


def slow_down(module, sleep, forward=0.0, backward=0.0):
    """Its forward, and the backward through its input, take so many more seconds."""
    original = module.forward

    def slow(x):
        sleep(forward)
        if (x := x.view_as(x)).requires_grad:
            x.register_hook(lambda _: sleep(backward))
        return original(x)

    module.forward = slow


def operations(optimizer):
    """Since the last call. Each reading of the time is a second later, so a rate is a total."""
    reader = optimizer._driver.monitor._figures
    with mock.patch.object(figures, "time", mock.Mock(perf_counter=lambda: reader._time + 1)):
        return optimizer.stats()["flops_per_second"]


def counted_by_torch(run):
    """With attention that is not causal, on the kernel that consists of matrix products."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def tokens(rows, length, seed=0):
    return torch.randint(12, (rows, length), generator=torch.Generator().manual_seed(seed))
