"""Clocks and counters that see a job from outside metaopt."""

import argparse
import collections
import contextlib
import ctypes
import gc
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

import metaopt
from metaopt.plugin.hardware import fast_half_dtypes

WARM_UP = 3
_M_MMAP_THRESHOLD = -3


def parser_for(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    return parser


def publish(args: argparse.Namespace, figures: Any, table: Callable[[Any], str]) -> None:
    if metaopt.init().is_main:
        if args.json:
            args.json.write_text(json.dumps(figures))
        print(table(figures))


@contextlib.contextmanager
def shared_folder() -> Iterator[Path]:
    """Collective. A temporary one, for ranks on one machine."""
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        torch.distributed.broadcast_object_list(names)
        yield Path(names[0])
        settle()


def has_bfloat16() -> bool:
    """Where bfloat16 is only emulated, a job in it would take hours."""
    return torch.bfloat16 in fast_half_dtypes(metaopt.init().device)


def settle() -> None:
    cluster = metaopt.init()
    if cluster.device.type == "cuda":
        torch.cuda.synchronize()
    cluster.barrier()


def timed(call: Callable[[], object]) -> float:
    """Collective. Milliseconds from when all ranks start until the last has finished."""
    settle()
    start = time.perf_counter()
    call()
    settle()
    return round(1000 * (time.perf_counter() - start), 2)


def bytes_sent(call: Callable[[], object]) -> int:
    """Collective. By all hosts, on the interface that the ranks use, headers included."""
    cluster, name = metaopt.init(), os.environ.get("GLOO_SOCKET_IFNAME", "lo")

    def count() -> int:
        settle()
        line = re.search(rf"\b{re.escape(name)}:(.*)", Path("/proc/net/dev").read_text())
        settle()
        return int(line[1].split()[8]) if cluster.local_rank == 0 else 0

    before = count()
    call()
    return int(cluster.gather(torch.tensor(count() - before)).sum())


def collectives(call: Callable[[], object]) -> tuple[int, int]:
    """This rank's collectives, and its sends to a single rank, as torch's profiler counts them."""
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], acc_events=True) as profile:
        call()
    names = (event.name for event in profile.events())
    calls = collections.Counter(name for name in names if name.startswith("c10d::"))
    calls.pop("c10d::recv_", None)
    sends = calls.pop("c10d::send", 0)
    return calls.total(), sends


_KINDS = {
    "products": r"aten::(add)?mm_?$",
    "attention": "attention",
    "optimizer": "_fused_|_foreach_",
    "other operations": "aten::",
}


def shares_of(events: Any, ms: float) -> dict[str, float]:
    """Where this rank's time went. What is left is Python, and waiting for the other ranks."""
    shares = dict.fromkeys(_KINDS, 0.0)
    for event in events:
        if kind := next((k for k, names in _KINDS.items() if re.search(names, event.key)), None):
            shares[kind] += event.self_cpu_time_total / 1000 / ms
    shares["waiting"] = 1 - sum(shares.values())
    return {kind: round(share, 3) for kind, share in shares.items()}


def return_freed_memory_at_once() -> None:
    if metaopt.init().device.type == "cpu":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)


def release_memory() -> None:
    """Have what is no longer used go back to the system."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def held_and_peak() -> tuple[float, float]:
    """Megabytes in use now, and the most since the last call.

    On a GPU they are the allocator's. On a CPU they are the process's resident memory, with memory
    that a host's ranks share divided among them.
    """
    cluster = metaopt.init()
    if cluster.device.type == "cuda":
        figures = torch.cuda.memory_allocated() / 1e6, torch.cuda.max_memory_allocated() / 1e6
        torch.cuda.reset_peak_memory_stats()
        return figures
    release_memory()
    text = Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", text))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    others = int(status["RssShmem"]) - int(status["Pss_Shmem"])
    held, peak = ((int(status[key]) - others) * 1024 / 1e6 for key in ("VmRSS", "VmHWM"))
    return held, peak


def most_of_any_rank(*values: float) -> list[float]:
    return metaopt.init().gather(torch.tensor([values])).amax(0).double().round(decimals=1).tolist()
