"""This rank's speed, memory and seconds by phase, for a log."""

from __future__ import annotations

import contextlib
import resource
import sys
import time
from pathlib import Path

import torch

from metaopt.planning.devices import peak_flops
from metaopt.runtime.watch.timeline import Spent
from metaopt.runtime.watch.watch import Watch


class Figures:
    """Each reading covers the time since the one before. A watch may have several such readers."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.restart()

    def restart(self) -> None:
        self._time, self._totals = time.perf_counter(), self._watch.totals()

    def read(self) -> dict[str, float]:
        watch, start, before = self._watch, self._time, self._totals
        self.restart()
        flops = (self._totals.operations - before.operations) / (self._time - start)
        figures = {"flops_per_second": flops, "peak_memory": _peak_memory(watch.device)}
        name = torch.cuda.get_device_name(watch.device) if watch.device.type == "cuda" else ""
        if watch.work.dtype and (peak := peak_flops(name, watch.work.dtype)):
            figures["mfu"] = flops / peak
        spent = [now - then for now, then in zip(self._totals.spent, before.spent, strict=True)]
        if unwatched := self._totals.unwatched_seconds - before.unwatched_seconds:
            like = spent if any(spent) else self._totals.spent
            spent = [own + unwatched * n / sum(like) for own, n in zip(spent, like, strict=True)]
        return figures | {f"seconds_in_{Spent._fields[i]}": spent[i] for i in range(4)}


def _peak_memory(device: torch.device) -> float:
    """Bytes of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return float(torch.cuda.max_memory_allocated(device))
    with contextlib.suppress(OSError, IndexError):  # Linux's `getrusage` may give the parent's.
        return 1024.0 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    unit = 1.0 if sys.platform == "darwin" else 1024.0
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
