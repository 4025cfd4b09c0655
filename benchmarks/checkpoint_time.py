"""Time to save and load, beside plain torch.distributed.checkpoint on the same state.

    launch/torchrun.sh 2 benchmarks/checkpoint_time.py

The state is the 13.8M-parameter transformer with AdamW's moments, sharded by rows: 166 MB.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import contenders
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from step_time import WARM_UP, Stopwatch

import metaopt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    cluster = metaopt.init()
    names = [tempfile.mkdtemp() if cluster.is_main else None]
    dist.broadcast_object_list(names)
    scratch = Path(names[0])

    models = [contenders.transformer(cluster.device) for _ in range(2)]
    ours, peer = contenders.ours(models[0], stage=3), contenders.fsdp2(models[1], stage=3)
    for contender in (ours, peer):
        contender.step(torch.randint(64, (2, 129), device=cluster.device))
    state = {"model": models[1].state_dict(), "optimizer": peer.optimizer.state_dict()["state"]}

    watch, run = Stopwatch(cluster), (models[0], ours.optimizer)
    for _ in range(WARM_UP + args.rounds):
        watch.measure("save", lambda: metaopt.save(scratch / "a", *run))
        watch.measure(
            "DCP save",
            lambda: dcp.save(
                state, storage_writer=dcp.FileSystemWriter(scratch / "b", sync_files=True)
            ),
        )
        watch.measure("load", lambda: metaopt.load(scratch / "a", *run))
        watch.measure("DCP load", lambda: dcp.load(state, checkpoint_id=scratch / "b"))
        watch.measure(
            "background save", lambda: metaopt.save(scratch / "c", *run, blocking=False)
        ).result()
        if cluster.is_main:
            for folder in scratch.iterdir():
                shutil.rmtree(folder)

    cluster.print("| | Median ms | Against | Median ms | Ratio |\n|---|--:|---|--:|--:|")
    for pair in [("save", "DCP save"), ("load", "DCP load"), ("background save", "save")]:
        a, b = (watch.milliseconds(name)[1] for name in pair)
        cluster.print(f"| {pair[0]} | {a:.0f} | {pair[1]} | {b:.0f} | {a / b:.2f} |")
    if cluster.is_main:
        scratch.rmdir()


if __name__ == "__main__":
    main()
