"""A seeded run of faults among three replicas that save and export, and its replay in one process.

    python -m tests.elastic.faults --faults 200 --ranks 2 --form streaming

A replica is killed, frozen, cut off, or stalled until the others have finished the job, which then
resumes. Each has a network namespace of its own, so this needs root and iproute2.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

import safetensors.torch

import metaopt
from metaopt.checkpoint.tools import _open
from tests.elastic.fault_replay import FORMS, REPLICAS, check_exports, replay
from tests.elastic.fault_replica import IS_BEHIND, be_a_replica
from tests.support.commands import ROOT, wait_until
from tests.support.hosts import _call, _remove
from tests.support.warm import warm

LIGHTHOUSE, KEY = "10.78.0.1:29510", "the key of the fault run"


class Stored:
    """Keeps reading the newest checkpoint and the export, as a user would."""

    def __init__(self, folder, undo):
        self._folder, self._stop = folder, threading.Event()
        self.checkpoints, self.exports = [], []
        watcher = threading.Thread(target=self._watch)
        watcher.start()
        undo.callback(watcher.join)
        undo.callback(self._stop.set)

    def read(self):
        """The windows of the checkpoint, and the export."""
        export = safetensors.torch.load((self._folder / "export/model.safetensors").read_bytes())
        export = {name: tensor.tolist() for name, tensor in export.items()}
        return _open(str(self._folder / "run")).summary["windows"], export

    def _watch(self):
        while not self._stop.wait(0.03):
            with contextlib.suppress(FileNotFoundError, metaopt.CheckpointError):  # It is changing.
                for seen, now in zip((self.checkpoints, self.exports), self.read(), strict=True):
                    seen += [now] if seen[-1:] != [now] else []

    def require_never_back(self):
        for windows in (self.checkpoints, [export["windows"] for export in self.exports]):
            assert windows == sorted(windows), windows


class Rig:
    """Replicas on a bridge, with the lighthouse in its middle."""

    def __init__(self, folder, ranks, form, undo):
        self._folder, self._ranks, self._form, self._lives = folder, ranks, form, {}
        self._log = folder / "log"
        self._log.touch()
        self._lines, self.records = undo.enter_context(self._log.open()), []
        undo.callback(self.read)  # After the watcher has stopped, so each export has its record.
        self.stored = Stored(folder, undo)
        self._hub, *self._hosts = (f"metaopt-{uuid.uuid4().hex[:8]}" for _ in range(REPLICAS + 1))
        for namespace in (self._hub, *self._hosts):
            _call("ip", "netns", "add", namespace)
            undo.callback(_remove, namespace)
            _ip(namespace, "link set lo up")
        _ip(
            self._hub,
            "link add hub address 02:00:00:00:00:01 type bridge",
            "address add 10.78.0.1/24 dev hub",
            "link set hub up",
        )
        # With no address of its own, the bridge would change it as a link is cut.
        for number, host in enumerate(self._hosts):
            _ip(self._hub, f"link add to{number} type veth peer name own netns {host}")
            _ip(self._hub, f"link set to{number} master hub up")
            _ip(host, f"address add 10.78.0.{number + 2}/24 dev own", "link set own up")
        self._lighthouse = self._run(self._hub, "--lighthouse")
        for number in range(REPLICAS):
            self.start(number)

    def _run(self, namespace, *words, **variables):
        command = [sys.executable, *warm("-m", "tests.elastic.faults", *words)]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "METAOPT_JOB_KEY": KEY} | variables
        return subprocess.Popen(
            ["ip", "netns", "exec", namespace, *command], env=variables, cwd=ROOT
        )

    def start(self, number):
        seat = {"METAOPT_REPLICA": str(number), "METAOPT_REPLICAS": str(REPLICAS)}
        seat |= {
            "METAOPT_LIGHTHOUSE": LIGHTHOUSE,
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": "29500",
        }
        seat |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(self._ranks))
        known, host = len(self.read()), self._hosts[number]
        words = ["--folder", self._folder, "--form", self._form]
        processes = [
            self._run(host, *words, RANK=str(rank), LOCAL_RANK=str(rank), **seat)
            for rank in range(self._ranks)
        ]

        def pids():
            return [r["pid"] for r in self.read()[known:] if "rank" in r and r["replica"] == number]

        wait_until(lambda: len(pids()) == self._ranks)
        self._lives[number] = processes, pids()

    def read(self):
        self.records += map(json.loads, self._lines.readlines())
        return self.records

    def wait_for_a_meeting_of(self, count):
        """Returns the replicas in one that began from now on."""
        since, known = time.monotonic(), len(self.read())

        def meetings():
            for number, (processes, _) in list(self._lives.items()):
                if any(process.poll() is not None for process in processes):
                    assert self._statuses(number) == {IS_BEHIND}
                    self.start(number)
            new = [r for r in self.read()[known:] if r.get("windows") and r["time"] > since]
            lineages = {each["lineage"] for each in new}
            return [r for r in new if r["parent"] in lineages and len(r["counted"]) >= count]

        wait_until(meetings, 60)
        return meetings()[-1]["counted"]

    def _statuses(self, number):
        return {process.wait(60) for process in self._lives.pop(number)[0]}

    def _signal(self, number, action):
        for pid in self._lives[number][1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, action)

    def kill(self, number, chance):
        self._signal(number, signal.SIGKILL)
        self._statuses(number)
        self.start(number)

    def stall(self, number, chance):
        """The others finish the job. Then it wakes, and must leave what they stored as it is."""
        self.wait_for_a_meeting_of(REPLICAS)
        self._signal(number, signal.SIGSTOP)
        end = max(each.get("windows", 0) for each in self.read()) + 40
        (self._folder / "next end").write_text(str(end))
        (self._folder / "next end").replace(self._folder / "end")
        others = [other for other in range(REPLICAS) if other != number]
        deadline = time.monotonic() + 20  # It may have stalled in its turn to commit an export.
        wait_until(lambda: self._have_ended(others) or time.monotonic() > deadline)
        stored = self._have_ended(others) and self.stored.read()
        self._signal(number, signal.SIGCONT)
        assert [self._statuses(other) for other in others] == [{0}, {0}]
        status = self._statuses(number)
        if stored:
            assert (status, self.stored.read()) == ({IS_BEHIND}, stored)
            assert min(stored[0], stored[1]["windows"]) >= end
        (self._folder / "end").unlink()
        for each in range(REPLICAS):
            self.start(each)

    def _have_ended(self, numbers):
        return all(p.poll() is not None for number in numbers for p in self._lives[number][0])

    def freeze(self, number, chance):
        pids = self._lives[number][1]
        pids = chance.sample(pids, chance.randint(1, len(pids)))
        for action, seconds in ((signal.SIGSTOP, chance.uniform(0, 1.5)), (signal.SIGCONT, 0)):
            for pid in pids:
                os.kill(pid, action)
            time.sleep(seconds)

    def cut(self, number, chance):
        _ip(self._hub, f"link set to{number} nomaster")
        time.sleep(chance.uniform(0, 1.5))
        _ip(self._hub, f"link set to{number} master hub")


def _ip(namespace, *commands):
    for command in commands:
        _call("ip", "-n", namespace, *command.split())


def fault_run(faults, ranks, form, seed=0):
    chance, counts = random.Random(seed), collections.Counter()
    kinds = ["stall", *["kill", "freeze", "cut"] * 3]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        rig = Rig(Path(folder), ranks, form, undo)
        current = rig.wait_for_a_meeting_of(REPLICAS)
        for index in range(faults):
            time.sleep(chance.uniform(0, 0.2))
            if index % len(kinds) == 0:
                chance.shuffle(kinds)
            # One that has the state must be left, or the job would rightly go back to a checkpoint.
            victim = chance.choice([n for n in range(REPLICAS) if [n] != current])
            getattr(rig, kind := kinds[index % len(kinds)])(victim, chance)
            counts[kind] += 1
            counts["while joining"] += victim not in current
            current = [n for n in current if n != victim]
            # Or the next fault comes before this one is over.
            if chance.random() < 0.6 or kind == "stall":
                current = rig.wait_for_a_meeting_of(1)
        rig.wait_for_a_meeting_of(REPLICAS)
    records = rig.records
    rig.stored.require_never_back()
    check_exports(rig.stored.exports, records)
    counts["meetings"] = len({each["lineage"] for each in records if "counted" in each})
    counts["states taken"] = sum("donor" in each for each in records)
    counts["ended as behind"] = sum("behind" in each for each in records)
    counts["checkpoints seen"] = len(rig.stored.checkpoints)
    counts["exports seen"] = len(rig.stored.exports)
    return dict(counts) | {"gap": replay(records, ranks, form)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=2, help="in each replica")
    parser.add_argument("--form", choices=FORMS, default="streaming", help="of DiLoCo")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--lighthouse", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.lighthouse:
        from metaopt.elastic.lighthouse import Lighthouse
        from metaopt.options.job_key import JobKey

        Lighthouse(LIGHTHOUSE, JobKey(KEY), dead_after=0.7)
        signal.pause()
    elif args.folder:
        be_a_replica(args.folder, args.form)
    else:
        print(fault_run(args.faults, args.ranks, args.form, args.seed))
