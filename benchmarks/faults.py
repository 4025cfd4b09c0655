"""Harms a training job at seeded random moments, and requires that it ends as if nothing happened.

    python benchmarks/faults.py --kills 200
    python benchmarks/faults.py --kills 200 --s3 --outages 10

Half of the kills come inside a save. No restart may go back beyond a save that had returned.

With --s3, checkpoints go to a server on loopback, which is frozen, killed and started again too.
Otherwise they go to a folder. A full disk and an unwritable folder need root, to mount a small file
system and to give one rank another user; without it they are reported as left out.
"""

import argparse
import collections
import contextlib
import functools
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

import fsspec
import s3_server
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import metaopt
from metaopt.checkpoint import claim

RANKS, EPOCHS, SAVE_EVERY = 2, 2, 3
TIMEOUT, SHORT_TIMEOUT, HANG = 60.0, 8.0, 120.0
NOBODY = 65534
WINDOWS = {"gradient_accumulation": True, "gradient_accumulation_configs": {"k_steps": 2}}
STRATEGIES = [
    {"sharding": True, "lars": True, "amp": True, "amp_configs": {"dtype": "float16"}},
    {"bmuf": True, "bmuf_configs": {"global_sync_iter": 3}, "gradient_clip": True},
    {"sharding": True, "sharding_configs": {"stage": 3}},
]

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    ["torch._dynamo", "metaopt.checkpoint", "metaopt.runtime.compose", "s3fs"]
)
saved: dict = collections.defaultdict(lambda: context.RawValue("i"))
"""For each root, the step of the latest save that has returned on any rank."""


def train(
    rank: int,
    port: int,
    fields: dict,
    root: str,
    timeout: float,
    stranger: bool,
    saving,
    steps,
    safe,
    outbox,
) -> None:
    """One rank. `saving`, `steps` and `safe` show the supervisor where it is."""
    place = {"RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="True")
    warnings.filterwarnings("ignore", "Passing over")
    claim.RENEWAL_SECONDS = 0.2  # Or each restart would wait 15 s for the dead job's lease.
    try:
        cluster = metaopt.init("gloo", timeout)
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 1))
        sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        model, optimizer = metaopt.compose(
            model, sgd, metaopt.DistributedStrategy(**WINDOWS, **fields)
        )
        scheduler = optimizer.wrap_scheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        data = TensorDataset(torch.arange(800.0).sin().view(100, 8))
        sampler, checkpoints = cluster.sampler(data), metaopt.Checkpoints(root)
        first = checkpoints.resume(model, optimizer) or 0
        assert first >= safe.value, f"the checkpoint of step {safe.value} is lost"
        for _ in range(sampler.epoch, EPOCHS):
            for (x,) in cluster.iterate(DataLoader(data, 4, sampler=sampler)):
                optimizer.minimize((model(x) - x[:, :1]).square().mean(), len(x))
                scheduler.step()
                steps[rank] += 1
                if steps[rank] % SAVE_EVERY == 0:
                    if stranger:
                        os.seteuid(NOBODY)
                    saving[rank] = True
                    checkpoints.save(model, optimizer, first + steps[rank])
                    safe.value, saving[rank] = first + steps[rank], False
        optimizer.flush()
        state = metaopt.full_state_dict(model)
        outbox.send({name: value.tolist() for name, value in state.items()})
        cluster.barrier()
    except (metaopt.MetaoptError, AssertionError) as error:
        outbox.send(error)
    os._exit(0)


class Attempt:
    """One start of all ranks, as a launcher would make it."""

    def __init__(
        self, fields: dict, root: str, timeout: float = TIMEOUT, stranger: int | None = None
    ) -> None:
        self.store = dist.TCPStore("127.0.0.1", 0, None, True, timedelta(seconds=HANG), False)
        self.saving, self.steps = context.RawArray("b", RANKS), context.RawArray("i", RANKS)
        self.ranks, self.inboxes = [], []
        for rank in range(RANKS):
            inbox, outbox = context.Pipe(duplex=False)
            settings = (rank, self.store.port, fields, root, timeout, rank == stranger)
            shared = (self.saving, self.steps, saved[root], outbox)
            self.ranks.append(context.Process(target=train, args=settings + shared, daemon=True))
            self.ranks[-1].start()
            self.inboxes.append(inbox)

    def freeze(self, rank: int, inside_save: bool, chance: random.Random, earliest=1) -> bool:
        """Stop a rank at a random moment of the wanted kind. False if the run ends first."""
        process, deadline = self.ranks[rank], time.monotonic() + HANG
        after = earliest + chance.randrange(6)
        while not self.inboxes[rank].poll(chance.uniform(0, 0.03)):
            assert time.monotonic() < deadline, "the job hangs"
            if self.steps[rank] >= after and self.saving[rank] == inside_save:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGSTOP)
                    time.sleep(0.002)
                    if self.saving[rank] == inside_save and not self.inboxes[rank].poll():
                        return True
                    self.thaw(rank)
        return False

    def thaw(self, rank: int) -> None:
        os.kill(self.ranks[rank].pid, signal.SIGCONT)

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


def require_ending(attempt: Attempt, expected: list) -> None:
    assert (answers := attempt.answers()) == expected, f"{answers!r:.1000}"


def kill_often(kills: int, scratch: str, expected: list, chance: random.Random, tally) -> None:
    timeout = TIMEOUT if "://" in scratch else SHORT_TIMEOUT  # It names a dead rank sooner.
    while tally["killed inside a save"] + tally["killed elsewhere"] < kills:
        number = tally["runs that were killed and ended right"]
        fields, root = STRATEGIES[number % len(STRATEGIES)], f"{scratch}/run-{number}"
        while True:
            attempt, victim = Attempt(fields, root, timeout), chance.randrange(RANKS)
            done = tally["killed inside a save"] + tally["killed elsewhere"]
            if done == kills or not attempt.freeze(victim, done % 2 == 0, chance):
                break
            attempt.ranks[victim].kill()
            tally["killed inside a save" if done % 2 == 0 else "killed elsewhere"] += 1
            for answer in attempt.answers(without=victim):
                if not isinstance(answer, dict):  # It may have been as good as done.
                    require([answer], metaopt.ClusterError, f"Dead or frozen: rank {victim}.")
        require_ending(attempt, expected[number % len(STRATEGIES)])
        tally["runs that were killed and ended right"] += 1


def stop_the_server_often(
    outages: int, server: s3_server.S3Server, scratch: str, expected: list, chance: random.Random
) -> None:
    """Inside a save. A job that starts meanwhile must not take the silence for an empty root."""
    for number in range(outages):
        fields, root = STRATEGIES[number % len(STRATEGIES)], f"{scratch}/outage-{number}"
        attempt, victim = Attempt(fields, root), chance.randrange(RANKS)
        assert attempt.freeze(victim, True, chance, earliest=6)
        server.stop()
        attempt.thaw(victim)
        for answers in (attempt.answers(), Attempt(fields, root).answers()):
            require(answers, metaopt.CheckpointError, f"{root} can't be reached")
        server.start()
        require_ending(Attempt(fields, root), expected[number % len(STRATEGIES)])


def freeze_the_server(server: s3_server.S3Server, root: str, chance: random.Random) -> None:
    attempt = Attempt(STRATEGIES[0], root, SHORT_TIMEOUT)
    assert attempt.freeze(0, True, chance, earliest=6)
    server.process.suspend()
    attempt.thaw(0)
    require(attempt.answers(), metaopt.CheckpointError, f"{root} can't be reached: no answer")
    server.process.resume()


def freeze_a_rank(root: str, chance: random.Random) -> None:
    attempt = Attempt(STRATEGIES[0], root, SHORT_TIMEOUT)
    assert attempt.freeze(1, False, chance)
    start = time.monotonic()
    answers = attempt.answers(without=1)
    seconds = time.monotonic() - start
    assert seconds < SHORT_TIMEOUT, f"it took {seconds:.1f} s to end with {answers}"
    require(answers, metaopt.ClusterError, "Dead or frozen: rank 1.")


def any_file_of_the_last_save(root: str, chance: random.Random) -> tuple:
    """Runs a job to its end. The save before the last must then do."""
    Attempt(STRATEGIES[0], root).answers()
    saved[root].value -= SAVE_EVERY
    system, path = fsspec.url_to_fs(root, use_listings_cache=False)
    newest = max(system.glob(f"{path}/checkpoint-*/manifest.json")).rpartition("/")[0]
    return system, chance.choice(sorted(system.glob(f"{newest}/*/rank-*/*")))


def flip_a_byte(root: str, chance: random.Random) -> None:
    system, path = any_file_of_the_last_save(root, chance)
    data = bytearray(system.cat_file(path))
    data[chance.randrange(len(data))] ^= 0x10
    system.pipe_file(path, bytes(data))


def lose_a_file(root: str, chance: random.Random) -> None:
    system, path = any_file_of_the_last_save(root, chance)
    system.rm_file(path)


def deny_one_rank(root: str, chance: random.Random) -> None:
    if os.geteuid() != 0:
        raise PermissionError
    require(
        Attempt(STRATEGIES[0], root, stranger=1).answers(),
        metaopt.CheckpointError,
        "Permission denied",
    )


def fill_the_disk(root: str, chance: random.Random) -> None:
    """There is room for the first checkpoints, but not for as many as are kept."""
    disk = Path(root).with_name("disk")
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=120k", "tmpfs", disk]
    if os.geteuid() != 0 or subprocess.run(mount, capture_output=True).returncode:
        raise PermissionError
    try:
        answers = Attempt(STRATEGIES[0], str(disk)).answers()
        require(answers, metaopt.CheckpointError, "No space left")
        saved[root] = saved[str(disk)]
        assert saved[root].value
        shutil.copytree(disk, root)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--s3", action="store_true", help="save to an S3 server")
    parser.add_argument("--outages", type=int, default=10, help="how often that server is killed")
    parser.add_argument("--kills-only", action="store_true", help="of ranks and of the server")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.s3 and not s3_server.WEED:
        parser.error(s3_server.MISSING)
    os.environ["OMP_NUM_THREADS"] = "1"
    chance, tally = random.Random(args.seed), collections.Counter()
    faults = {fault.__name__: fault for fault in (freeze_a_rank, flip_a_byte, lose_a_file)}

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if args.s3:
            server = stack.enter_context(s3_server.S3Server(Path(folder, "server")))
            os.environ.update(server.environment)  # Before the first rank, for all to inherit.
            scratch = f"s3://{s3_server.BUCKET}"
            faults["freeze_the_server"] = functools.partial(freeze_the_server, server)
        else:
            scratch = folder
            faults |= {fault.__name__: fault for fault in (deny_one_rank, fill_the_disk)}
        expected = [Attempt(s, f"{folder}/calm-{i}").answers() for i, s in enumerate(STRATEGIES)]
        assert all(isinstance(answer, dict) for answers in expected for answer in answers), expected
        kill_often(args.kills, scratch, expected, chance, tally)
        for label, count in tally.items():
            print(f"{label}: {count}", flush=True)
        for name, fault in () if args.kills_only else faults.items():
            try:
                fault(root := f"{scratch}/{name}", chance)
            except PermissionError:
                print(f"{name}: left out, since it needs root")
                continue
            require_ending(Attempt(STRATEGIES[0], root), expected[0])
            print(f"{name}: resumed and ended right", flush=True)
        if args.s3:
            stop_the_server_often(args.outages, server, scratch, expected, chance)
            print(f"runs whose server was killed inside a save and ended right: {args.outages}")


if __name__ == "__main__":
    main()
