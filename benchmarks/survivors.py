"""The rate of updates of three replicas: as ranks of one job, as elastic ones, and under kills.

    python benchmarks/survivors.py

A sleep stands for the device's work. Otherwise a dead replica would give its core to the others.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import instruments
import tables
import torch
from workloads import TRANSFORMER

import metaopt

STEP_SECONDS, BLOCK, VICTIM, KILL_SECONDS = 0.25, 20, 2, 60


def train(log: Path, blocks: int, with_kills: bool) -> None:
    cluster = metaopt.init()
    model = TRANSFORMER.model(cluster.device)
    strategy = metaopt.DistributedStrategy(diloco=True, diloco_configs={"inner_steps": BLOCK})
    strategy.elastic = cluster.world_size == 1
    model, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters(), 0.1), strategy)
    replica, start = optimizer.topology.rank("replica"), log.with_name("start")
    if replica == 0:
        start.touch()
    # The kills fall at other moments of a block in turn.
    kills = [25 + turn * (KILL_SECONDS + 1.7) for turn in range(blocks * with_kills)]
    while not start.exists():
        time.sleep(0.01)
    moments = (start.stat().st_mtime + kill for kill in kills if replica == VICTIM)
    dies_at = next((moment for moment in moments if moment > time.time()), None)
    while optimizer.windows < (blocks + 1) * BLOCK:
        time.sleep(STEP_SECONDS)
        if dies_at and time.time() > dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.minimize(model[-1].bias.square().sum())
        if replica == 0 and optimizer.windows % BLOCK == 0:
            with log.open("a") as file:
                print(time.monotonic(), optimizer.stats().get("replicas", 3), file=file)


def rate(blocks: int, with_kills: bool, *options: str) -> dict[str, float]:
    """Of replica 0, from the end of its first block."""
    with tempfile.TemporaryDirectory() as folder:
        words = [__file__, "--train", log := Path(folder, "log"), str(blocks), "1" * with_kills]
        subprocess.run([sys.executable, "-m", "metaopt", "launch", *options, *words], check=True)
        times, counts = zip(
            *(map(float, x.split()) for x in log.read_text().splitlines()), strict=True
        )
    updates = blocks * BLOCK / (times[-1] - times[0])
    return {"seconds": times[-1] - times[0], "rate": updates, "replicas": sum(counts[1:]) / blocks}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--train", nargs=3, help="be one replica")
    args = parser.parse_args()
    if args.train:
        return train(Path(args.train[0]), int(args.train[1]), bool(args.train[2]))
    figures = {
        "one job": rate(6, False, "--procs-per-node=3"),
        "elastic": rate(6, False, "--replicas=3"),
        "elastic, a kill each minute": rate(22, True, "--replicas=3", "--max-restarts=9"),
    }
    instruments.publish(args, figures, tables.survivors)


if __name__ == "__main__":
    main()
