"""Runs the benchmarks, keeps their figures in one JSON file, and writes the report from it.

    python benchmarks/run.py                 all parts
    python benchmarks/run.py peers memory    these, keeping the other parts' figures

It uses GPUs and NCCL where there are any. Parts on two hosts need root and iproute2.
On CPUs, `fine_tuning` needs tcmalloc.
"""

import argparse
import ctypes.util
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import goals
import report
import revision
import torch

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
from tests.support import hosts as rig  # noqa: E402

PEERS = ["torch", "deepspeed", "accelerate", "timm"]
LAST_RELEASE = "48a0b28"
TCMALLOC = ctypes.util.find_library("tcmalloc_minimal")


@dataclass
class Part:
    command: str
    ranks: int = 2
    apart: bool = False
    """Whether the ranks are divided between two hosts."""
    rate: str | None = None
    keeps_memory: bool = False
    """Whether freed memory is kept, as on a GPU. Otherwise page faults on large tensors of ever
    new sizes take a share of the time that differs widely between runs."""


PARTS = {
    "fine_tuning": Part("fine_tuning.py --updates 6", keeps_memory=not torch.cuda.is_available()),
    "within_memory": Part("within_memory.py", apart=True, rate="1gbit"),
    "survey": Part("survey.py"),
    "peers": Part("step_time.py --rounds 80 --seconds 660"),
    "plain": Part("step_time.py --race plain --rounds 80 --seconds 300"),
    "generation": Part("generation.py"),
    "rollouts": Part("rollouts.py", keeps_memory=not torch.cuda.is_available()),
    "tensor": Part("step_time.py --race tensor --rounds 40 --seconds 30"),
    "tensor_sharded": Part("step_time.py --race tensor --rounds 30 --seconds 50", ranks=4),
    **{race: Part(f"step_time.py --race {race} --rounds 60 --seconds 60") for race in goals.AXES},
    "compiled": Part("step_time.py --race compiled --rounds 30 --seconds 80"),
    "phases": Part("phases.py"),
    "phases_apart": Part("phases.py --link 1gbit", apart=True),
    "release": Part(f"step_time.py --against {LAST_RELEASE} --rounds 40 --seconds 110"),
    "drift": Part("drift.py"),
    "alone": Part("step_time.py --rounds 120", ranks=1),
    "recipe": Part("step_time.py --race recipe --rounds 12"),
    **{
        f"{model}-{place}": Part(f"step_time.py --race ddp --model {model} {more}", apart=apart)
        for model in goals.MODELS
        for place, apart, more in [
            ("loopback", False, "--rounds 100 --seconds 45"),
            ("apart", True, "--rounds 30 --seconds 120 --links 1gbit 100mbit"),
        ]
    },
    "hosts": Part("step_time.py --race hosts --rounds 10 --seconds 150 --links 1gbit", apart=True),
    **{
        race: Part(f"step_time.py --race {race} --rounds 20 --links 1gbit", apart=True)
        for race in ("compiled_whole", "autocast")
    },
    "crossing": Part("crossing.py", ranks=8, apart=True),
    "counts": Part("counts.py", ranks=1),
    "updates": Part("updates.py", ranks=1),
    "memory": Part("memory.py"),
    "convergence": Part("convergence.py", apart=True, rate="100mbit"),
    "tuned_replicas": Part("tuned_replicas.py", apart=True, rate="100mbit"),
    "streaming": Part("streaming.py", apart=True),
    "survivors": Part("survivors.py", ranks=1),
    "eight_bit": Part("eight_bit.py"),
    "savings": Part("savings.py", apart=True),
    "accuracy": Part("accuracy.py"),
    "scaling": Part("scaling.py"),
    "checkpoints": Part("checkpoint_time.py --rounds 8"),
    **{name: Part("large_model.py", ranks=ranks) for name, ranks in goals.LARGE_PARTS.items()},
    "loading": Part("large_model.py --rounds 9"),
    "published_runs": Part("published_runs.py", ranks=1),
    "forecasts": Part("forecasts.py", ranks=1),
    "searches": Part("searches.py", ranks=1),
    "search_time": Part("search_time.py", ranks=1),
    "watching": Part("watching.py --seconds 8"),
}


def measure(part: Part) -> object:
    script, *words = part.command.split()
    with tempfile.NamedTemporaryFile("r") as figures:
        arguments = [str(HERE / script), *words, "--json", figures.name]
        if part.apart:
            on_two_hosts(arguments, part.ranks, part.rate)
        elif part.ranks == 1:
            subprocess.run([sys.executable, *arguments], check=True)
        else:
            launcher = [HERE.parent / "launch/torchrun.sh", str(part.ranks)]
            allocator = {"LD_PRELOAD": TCMALLOC, "TCMALLOC_RELEASE_RATE": "0"}
            environment = os.environ | (allocator if part.keeps_memory else {})
            subprocess.run([*launcher, *arguments], env=environment, check=True)
        return json.load(figures)


def on_two_hosts(arguments: list[str], ranks: int, rate: str | None) -> None:
    """Rank 0 may ask for another rate, so that it can warm up on a fast link."""

    def own_place(rank: int) -> dict[str, str]:
        numbers = {"RANK": str(rank), "LOCAL_RANK": str(rank % per_host)}
        return numbers | {"CUDA_VISIBLE_DEVICES": gpu(rank)}

    with rig.TwoHosts() as hosts:
        hosts.limit_rate(rate)
        place = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(per_host := ranks // 2)}
        place |= {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
        place |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
        first, *others = (
            subprocess.Popen(
                hosts.command(hosts.names[rank // per_host], sys.executable, *arguments),
                env=os.environ | place | own_place(rank),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if rank == 0 else None,
                text=True,
            )
            for rank in range(ranks)
        )
        for line in first.stdout:
            if wish := re.fullmatch(r"Set the link to (\w+)\n", line):
                hosts.limit_rate(wish[1])
                print(file=first.stdin, flush=True)
            print(line, end="", flush=True)
        for process in (first, *others):
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, arguments)


def gpu(rank: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
    return visible[rank] if rank < len(visible) else ""


def why_left_out(part: Part) -> str | None:
    if 0 < torch.cuda.device_count() < part.ranks:
        return f"it needs {part.ranks} GPUs"
    if part.keeps_memory and TCMALLOC is None:
        return "it needs tcmalloc, which Debian has in libtcmalloc-minimal4"
    if LAST_RELEASE in part.command and not revision.is_in_history(LAST_RELEASE):
        return f"it needs commit {LAST_RELEASE} in git's history"
    return rig.why_unavailable() if part.apart else None


def machine() -> str:
    if torch.cuda.is_available():
        hardware = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, NCCL"
    else:
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = re.sub(r"\((R|TM)\)", "", found[1]) if found else platform.machine()
        hardware = f"{os.cpu_count()} cores of an {name}, gloo"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in PEERS)
    return ", ".join([hardware, *versions])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from: {', '.join(PARTS)}")
    os.environ.update(PYTHON=sys.executable, OMP_NUM_THREADS="1")

    results = report.load() if names and report.RESULTS.exists() else {"machines": {}}
    here = machine()
    for name in names or PARTS:
        print(f"\n{name}", flush=True)
        if reason := why_left_out(PARTS[name]):
            print(f"Left out: {reason}.")
            continue
        results[name] = measure(PARTS[name])
        results["machines"][name] = here
        report.save(results)
    report.write(results)


if __name__ == "__main__":
    main()
