"""The time and the memory that `metaopt plan --search` takes for large jobs, imports included.

python benchmarks/search_time.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import instruments
import planning_tables
from published.models import config_of

import metaopt

JOBS = {"Llama 3 70B": (512, 1024, 8192), "Qwen3 MoE 30B": (512, 1024, 4096)}
"""For each model: the GPUs, the rows of an update, and the tokens of a row."""


def search(model: str, gpus: int, rows: int, length: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        config = config_of({"model": model, "seq_len": str(length), "notes": ""})
        Path(folder, "config.json").write_text(json.dumps(config))
        strategy = metaopt.DistributedStrategy(amp=True, amp_configs={"mode": "master"})
        strategy.save(path := Path(folder, "strategy.yaml"))
        command = [sys.executable, "-m", "metaopt", "plan", path, "--model", folder, "--json"]
        command += ["--nodes", gpus // 8, "--procs-per-node", 8, "--hardware", "h100", "--search"]
        command += ["--global-batch-size", rows, "--sequence-length", length]
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE)
        found = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    figures = {"gpus": gpus, "seconds": time.perf_counter() - start, "gb": usage.ru_maxrss / 2**20}
    figures |= {key: found[key] for key in ("considered", "rehearsed")}
    return figures | {"first": found["layouts"][0]}


def main() -> None:
    args = instruments.parser_for(__doc__).parse_args()
    figures = {model: search(model, *job) for model, job in JOBS.items()}
    instruments.publish(args, figures, planning_tables.search_time)


if __name__ == "__main__":
    main()
