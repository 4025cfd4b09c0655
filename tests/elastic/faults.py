"""A seeded run of kills, freezes and cut links among three replicas, and its replay in one process.

    python -m tests.elastic.faults --faults 200 --ranks 2

Each replica has a network namespace of its own, so it needs root and iproute2.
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
import time
import uuid
from pathlib import Path

import torch

from tests.support.commands import ROOT, wait_until
from tests.support.hosts import _call, _remove
from tests.support.warm import warm

REPLICAS, BLOCK, LIGHTHOUSE = 3, 2, "10.78.0.1:29510"
RATE, MOMENTUM, OUTER_RATE, OUTER_MOMENTUM = 0.02, 0.5, 0.7, 0.6


def batch(window, data_rank):
    generator = torch.Generator().manual_seed(100 * window + data_rank)
    return torch.randn(3, 8, dtype=torch.float64, generator=generator).split([5, 3], dim=1)


def first_model():
    torch.manual_seed(0)
    return torch.nn.Linear(5, 3, bias=False).double()


def be_a_replica(log):
    """Records each meeting as it ends, and the weights that the step then leaves."""
    import metaopt
    from metaopt.elastic.membership import Membership

    cluster, meet = metaopt.init(), Membership._meet
    file = os.open(log, os.O_WRONLY | os.O_APPEND)

    def record(**fields):
        fields |= {"replica": cluster._seat.replica, "time": time.monotonic(), "pid": os.getpid()}
        if cluster.is_main or "rank" in fields:
            os.write(file, json.dumps(fields).encode() + b"\n")

    def recording(self, *arguments, **keywords):
        before, received = self.report, meet(self, *arguments, **keywords)
        if received is None:
            record(lineage=self.report.lineage, donor=self.donor.number)
        else:
            where = {"parent": before.lineage, "windows": before.windows}
            record(lineage=self.report.lineage, counted=self.counted, **where)
        return received

    record(rank=cluster.rank)
    Membership._meet, model = recording, first_model()
    outer = {"inner_steps": BLOCK, "outer_lr": OUTER_RATE, "outer_momentum": OUTER_MOMENTUM}
    strategy = metaopt.DistributedStrategy(elastic=True, diloco=True, diloco_configs=outer)
    strategy.elastic_configs, strategy.sharding = {"timeout": 10}, cluster.world_size > 1
    inner = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    model, optimizer = metaopt.compose(model, inner, strategy)
    while True:
        x, y = batch(optimizer.windows, cluster.data_rank)
        optimizer.minimize((model(x) - y).square().mean())
        if optimizer.windows % BLOCK == 0:
            record(lineage=optimizer._job.membership.report.lineage, weights=model.weight.tolist())
            time.sleep(0.005)


def replay(records, ranks):
    """Requires every recorded weight from the recorded membership. Returns the largest gap."""
    weight = first_model().weight.detach()
    anchors, momenta, seen, gap = {}, {}, {}, 0.0
    for each in (each for each in records if "counted" in each):
        if (lineage := each["lineage"]) in anchors:
            continue
        donors = [r for r in records if "donor" in r and r["lineage"] == each["parent"]]
        for healed in donors:
            momenta[each["parent"], healed["replica"]] = momenta[each["parent"], healed["donor"]]
        if not each["windows"]:
            anchors[lineage] = weight, 0
            momenta |= {(lineage, number): 0 for number in each["counted"]}
            continue
        anchor, velocity = anchors[each["parent"]]
        drift = 0
        for number in each["counted"]:
            w, momentum = anchor, momenta[each["parent"], number]
            for window in range(each["windows"] - BLOCK, each["windows"]):
                batches = [batch(window, number * ranks + rank) for rank in range(ranks)]
                x, y = map(torch.cat, zip(*batches, strict=True))
                momentum = MOMENTUM * momentum + 2 * (x @ w.T - y).T @ x / y.numel()
                w = w - RATE * momentum
            momenta[lineage, number], drift = momentum, drift + (anchor - w) / len(each["counted"])
        velocity = OUTER_MOMENTUM * velocity + drift
        anchors[lineage] = anchor - OUTER_RATE * (drift + OUTER_MOMENTUM * velocity), velocity
    for each in (each for each in records if "weights" in each):
        assert seen.setdefault(each["lineage"], each["weights"]) == each["weights"], each
        found = torch.tensor(each["weights"], dtype=torch.float64)
        gap = max(gap, (found - anchors[each["lineage"]][0]).abs().max().item())
    assert gap < 1e-9, gap
    return gap


class Rig:
    """Replicas on a bridge, with the lighthouse in its middle."""

    def __init__(self, folder, ranks, undo):
        self._log, self._ranks, self._lives = folder / "log", ranks, {}
        self._log.touch()
        self._lines, self.records = undo.enter_context(self._log.open()), []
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
        variables = os.environ | {"OMP_NUM_THREADS": "1"} | variables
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
        processes = [
            self._run(host, "--log", self._log, RANK=str(rank), LOCAL_RANK=str(rank), **seat)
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
        """Returns the replicas in one that began from now on. No process may end meanwhile."""
        since, known = time.monotonic(), len(self.read())

        def meetings():
            assert all(p.poll() is None for life in self._lives.values() for p in life[0])
            new = [r for r in self.read()[known:] if r.get("windows") and r["time"] > since]
            lineages = {each["lineage"] for each in new}
            return [r for r in new if r["parent"] in lineages and len(r["counted"]) >= count]

        wait_until(meetings, 60)
        return meetings()[-1]["counted"]

    def kill(self, number, chance):
        processes, pids = self._lives.pop(number)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for process in processes:
            process.wait()
        self.start(number)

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


def fault_run(faults, ranks, seed=0):
    chance, counts = random.Random(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        rig = Rig(Path(folder), ranks, undo)
        current = rig.wait_for_a_meeting_of(REPLICAS)
        for _ in range(faults):
            time.sleep(chance.uniform(0, 0.2))
            kind = chance.choice(["kill", "freeze", "cut"])
            # One that has the state must be left, or the job would rightly start afresh.
            victim = chance.choice([n for n in range(REPLICAS) if [n] != current])
            getattr(rig, kind)(victim, chance)
            counts[kind] += 1
            counts["while joining"] += victim not in current
            current = [n for n in current if n != victim]
            if chance.random() < 0.6:  # Or the next fault comes before this one is over.
                current = rig.wait_for_a_meeting_of(1)
        rig.wait_for_a_meeting_of(REPLICAS)
        records = list(rig.read())
    counts["meetings"] = len({each["lineage"] for each in records if "counted" in each})
    counts["states taken"] = sum("donor" in each for each in records)
    return dict(counts) | {"gap": replay(records, ranks)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=2, help="in each replica")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", help=argparse.SUPPRESS)
    parser.add_argument("--lighthouse", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.lighthouse:
        from metaopt.elastic import lighthouse

        server = lighthouse.serve(LIGHTHOUSE, dead_after=0.7)
        signal.pause()
    elif args.log:
        be_a_replica(args.log)
    else:
        print(fault_run(args.faults, args.ranks, args.seed))
