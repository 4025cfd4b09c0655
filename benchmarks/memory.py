"""Memory that a rank holds between updates and at its peak, beside the peers'.

    launch/torchrun.sh 2 benchmarks/memory.py

On a GPU it reads torch's allocator. On a CPU it reads the process's resident memory, which needs
Linux and glibc, and so also counts Python's objects and what a backend holds.
"""

import argparse
import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import contenders
import torch
from step_time import SEVERAL_RANKS

import metaopt

M_MMAP_THRESHOLD = -3


def held_and_peak(device: torch.device) -> tuple[int, int]:
    """Bytes in use now, and the most since the last call."""
    if device.type == "cuda":
        figures = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return figures
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    return 1024 * int(status["VmRSS"]), 1024 * int(status["VmHWM"])


def measure(cluster: metaopt.Cluster, build: Callable) -> tuple[int, int]:
    """Bytes held after the third update, and the most held during it."""
    tokens = torch.randint(64, (2, 129), device=cluster.device)
    before, _ = held_and_peak(cluster.device)
    contender = build(contenders.transformer(cluster.device))
    for _ in range(3):
        contender.step(tokens)
        cluster.barrier()
        held, peak = held_and_peak(cluster.device)
    return held - before, peak - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    args = parser.parse_args()
    cluster = metaopt.init()
    if cluster.device.type == "cpu":  # Have a freed tensor go back to the system at once.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    count = sum(p.numel() for p in contenders.transformer(torch.device("meta")).parameters())
    ranks = cluster.world_size
    ideal = {"1": 8 + 8 / ranks, "2": 4 + 12 / ranks, "3": 16 / ranks}

    rows = ["| Contender | MB between updates | Formula | Peak MB |", "|---|--:|--:|--:|"]
    for name, build in SEVERAL_RANKS.items():
        if any(part in name for part in args.only):
            measure(cluster, build)  # This one pays for imports and caches.
            figures = cluster.gather(torch.tensor([measure(cluster, build)]))
            held, peak = (figures.amax(0) / 1e6).tolist()
            formula = f"{ideal[name[-1]] * count / 1e6:.1f}" if name[-1] in ideal else ""
            rows.append(f"| {name} | {held:.1f} | {formula} | {peak:.1f} |")
    cluster.print(f"\n{cluster}, {count:,} parameters\n", *rows, sep="\n")


if __name__ == "__main__":
    main()
