"""Time to save and load, beside plain torch.distributed.checkpoint on the same state.

    launch/torchrun.sh 2 benchmarks/checkpoint_time.py

The state is the 13.8M-parameter transformer with AdamW's moments, sharded by rows: 166 MB.
"""

import shutil
from functools import partial

import contenders
import instruments
import tables
import torch
import torch.distributed.checkpoint as dcp
from workloads import TRANSFORMER

import metaopt


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    cluster = metaopt.init()

    models = [TRANSFORMER.model(cluster.device) for _ in range(2)]
    ours, peer = contenders.ours(models[0], stage=3), contenders.fsdp2(models[1], stage=3)
    for contender in (ours, peer):
        contender.step([TRANSFORMER.batch(torch.Generator(), cluster.device)])
    state = {"model": models[1].state_dict(), "optimizer": peer.optimizer.state_dict()["state"]}

    run, pending = (models[0], ours.optimizer), []
    with instruments.shared_folder() as scratch:
        calls = {
            "save": partial(metaopt.save, scratch / "a", *run),
            "DCP save": lambda: dcp.save(
                state, storage_writer=dcp.FileSystemWriter(scratch / "b", sync_files=True)
            ),
            "load": partial(metaopt.load, scratch / "a", *run),
            "DCP load": partial(dcp.load, state, checkpoint_id=scratch / "b"),
            "background save": lambda: pending.append(
                metaopt.save(scratch / "c", *run, blocking=False)
            ),
        }
        rounds = []
        for _ in range(instruments.WARM_UP + args.rounds):
            rounds.append({name: instruments.timed(call) for name, call in calls.items()})
            pending.pop().result()
            for folder in scratch.iterdir() if cluster.is_main else ():
                shutil.rmtree(folder)

    figures = {name: [each[name] for each in rounds[instruments.WARM_UP :]] for name in calls}
    instruments.publish(args, figures, tables.checkpoints)


if __name__ == "__main__":
    main()
