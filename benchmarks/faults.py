"""Harms a training job at seeded random moments, and requires that it ends as if nothing happened.

    python benchmarks/faults.py --kills 200

Half of the kills come inside a save. A full disk and an unwritable folder need root, to mount a
small file system and to give one rank another user; without it they are reported as left out.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import metaopt

RANKS, EPOCHS, TIMEOUT = 2, 2, 8.0
HANG = 60.0
NOBODY = 65534
WINDOWS = {"gradient_accumulation": True, "gradient_accumulation_configs": {"k_steps": 2}}
STRATEGIES = [
    {"sharding": True, "lars": True, "amp": True, "amp_configs": {"dtype": "float16"}},
    {"bmuf": True, "bmuf_configs": {"global_sync_iter": 3}, "gradient_clip": True},
    {"sharding": True, "sharding_configs": {"stage": 3}},
]

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "metaopt"]
)


def train(
    rank: int, port: int, fields: dict, root: Path, saving, steps, outbox, stranger: bool
) -> None:
    """One rank. `saving` and `steps` show the supervisor where it is."""
    place = {"RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="True")
    warnings.filterwarnings("ignore", "Passing over")
    try:
        cluster = metaopt.init("gloo", TIMEOUT)
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 1))
        sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        model, optimizer = metaopt.compose(
            model, sgd, metaopt.DistributedStrategy(**WINDOWS, **fields)
        )
        scheduler = optimizer.wrap_scheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        data = TensorDataset(torch.arange(800.0).sin().view(100, 8))
        sampler, checkpoints = cluster.sampler(data), metaopt.Checkpoints(root)
        checkpoints.resume(model, optimizer)
        for _ in range(sampler.epoch, EPOCHS):
            for (x,) in cluster.iterate(DataLoader(data, 4, sampler=sampler)):
                optimizer.minimize((model(x) - x[:, :1]).square().mean(), len(x))
                scheduler.step()
                steps[rank] += 1
                if steps[rank] % 3 == 0:
                    if stranger:
                        os.seteuid(NOBODY)
                    saving[rank] = True
                    checkpoints.save(model, optimizer)
                    saving[rank] = False
        optimizer.flush()
        state = metaopt.full_state_dict(model)
        outbox.send({name: value.tolist() for name, value in state.items()})
        cluster.barrier()
    except metaopt.MetaoptError as error:
        outbox.send(error)
    os._exit(0)


class Attempt:
    """One start of all ranks, as a launcher would make it."""

    def __init__(self, fields: dict, root: Path, stranger: int | None = None) -> None:
        self.store = dist.TCPStore("127.0.0.1", 0, None, True, timedelta(seconds=HANG), False)
        self.saving, self.steps = context.RawArray("b", RANKS), context.RawArray("i", RANKS)
        self.ranks, self.inboxes = [], []
        for rank in range(RANKS):
            inbox, outbox = context.Pipe(duplex=False)
            shared = (self.saving, self.steps, outbox, rank == stranger)
            self.ranks.append(
                context.Process(
                    target=train, args=(rank, self.store.port, fields, root, *shared), daemon=True
                )
            )
            self.ranks[-1].start()
            self.inboxes.append(inbox)

    def freeze(self, rank: int, inside_save: bool, chance: random.Random) -> bool:
        """Stop a rank at a random moment of the wanted kind. False if the run ends first."""
        process, after, deadline = self.ranks[rank], chance.randint(1, 6), time.monotonic() + HANG
        while not self.inboxes[rank].poll(chance.uniform(0, 0.03)):
            assert time.monotonic() < deadline, "the job hangs"
            if self.steps[rank] >= after and self.saving[rank] == inside_save:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGSTOP)
                    time.sleep(0.002)
                    if self.saving[rank] == inside_save and not self.inboxes[rank].poll():
                        return True
                    os.kill(process.pid, signal.SIGCONT)
        return False

    def answers(self, without: int | None = None) -> list:
        """What each rank ended with, by itself: its weights or its error."""
        ranks = [rank for rank in range(RANKS) if rank != without]
        try:
            assert all(self.inboxes[rank].poll(HANG) for rank in ranks), "the job hangs"
            return [self.inboxes[rank].recv() for rank in ranks]
        finally:
            for process in self.ranks:
                process.kill()
                process.join()


def require(answers: list, kind: type, text: str) -> None:
    assert all(isinstance(each, kind) and text in str(each) for each in answers), answers


def kill_often(kills: int, scratch: Path, expected: list, chance: random.Random, tally) -> None:
    while tally["killed inside a save"] + tally["killed elsewhere"] < kills:
        number = tally["runs that were killed and ended right"]
        fields, root = STRATEGIES[number % len(STRATEGIES)], scratch / f"run-{number}"
        while True:
            attempt, victim = Attempt(fields, root), chance.randrange(RANKS)
            done = tally["killed inside a save"] + tally["killed elsewhere"]
            if done == kills or not attempt.freeze(victim, done % 2 == 0, chance):
                break
            attempt.ranks[victim].kill()
            tally["killed inside a save" if done % 2 == 0 else "killed elsewhere"] += 1
            for answer in attempt.answers(without=victim):
                if not isinstance(answer, dict):  # It may have been as good as done.
                    require([answer], metaopt.ClusterError, f"Dead or frozen: rank {victim}.")
        assert attempt.answers() == expected[number % len(STRATEGIES)]
        tally["runs that were killed and ended right"] += 1


def freeze_a_rank(root: Path, chance: random.Random) -> None:
    attempt = Attempt(STRATEGIES[0], root)
    assert attempt.freeze(1, False, chance)
    start = time.monotonic()
    answers = attempt.answers(without=1)
    assert time.monotonic() - start < TIMEOUT
    require(answers, metaopt.ClusterError, "Dead or frozen: rank 1.")


def flip_a_byte(root: Path, chance: random.Random) -> None:
    Attempt(STRATEGIES[0], root).answers()
    path = chance.choice(sorted(max(root.iterdir()).rglob("*.distcp")))
    data = bytearray(path.read_bytes())
    data[chance.randrange(len(data))] ^= 0x10
    path.write_bytes(data)


def lose_a_file(root: Path, chance: random.Random) -> None:
    Attempt(STRATEGIES[0], root).answers()
    chance.choice(sorted(max(root.iterdir()).glob("*/*/*"))).unlink()


def deny_one_rank(root: Path, chance: random.Random) -> None:
    if os.geteuid() != 0:
        raise PermissionError
    require(
        Attempt(STRATEGIES[0], root, stranger=1).answers(),
        metaopt.CheckpointError,
        "Permission denied",
    )


def fill_the_disk(root: Path, chance: random.Random) -> None:
    """There is room for the first checkpoints, but not for as many as are kept."""
    disk = root.with_name("disk")
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", disk]
    if os.geteuid() != 0 or subprocess.run(mount, capture_output=True).returncode:
        raise PermissionError
    try:
        require(Attempt(STRATEGIES[0], disk).answers(), metaopt.CheckpointError, "No space left")
        assert list(disk.glob("*/manifest.json"))
        shutil.copytree(disk, root)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    chance, tally = random.Random(args.seed), collections.Counter()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        expected = [Attempt(s, scratch / f"calm-{i}").answers() for i, s in enumerate(STRATEGIES)]
        assert all(isinstance(answer, dict) for answers in expected for answer in answers), expected
        kill_often(args.kills, scratch, expected, chance, tally)
        for label, count in tally.items():
            print(f"{label}: {count}")
        for fault in (freeze_a_rank, flip_a_byte, lose_a_file, deny_one_rank, fill_the_disk):
            root = scratch / fault.__name__
            try:
                fault(root, chance)
            except PermissionError:
                print(f"{fault.__name__}: left out, since it needs root")
                continue
            assert Attempt(STRATEGIES[0], root).answers() == expected[0]
            print(f"{fault.__name__}: resumed and ended right")


if __name__ == "__main__":
    main()
