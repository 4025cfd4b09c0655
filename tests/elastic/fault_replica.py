"""What each rank of the fault run does: the usual loop, with a record of all that happens."""

import json
import os
import sys
import time

import torch

import metaopt
from metaopt.elastic.membership import Membership
from tests.elastic import fault_replay as job

IS_BEHIND = 3
"""The exit status of a replica that was behind what is stored."""


def be_a_replica(folder, form):
    cluster, meet = metaopt.init(), Membership._meet
    file = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)

    def record(**fields):
        fields |= {"replica": cluster.seat.replica, "time": time.monotonic(), "pid": os.getpid()}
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
    Membership._meet = recording
    try:
        train(cluster, folder, form, record)
    except metaopt.CheckpointError as error:
        if "is behind what the job has stored" not in str(error):
            raise
        record(behind=True)
        cluster.barrier()
        sys.exit(IS_BEHIND)


def train(cluster, folder, form, record):
    outer = job.FORMS[form] | {"outer_lr": job.OUTER_RATE, "outer_momentum": job.OUTER_MOMENTUM}
    strategy = metaopt.DistributedStrategy(elastic=True, diloco=True, diloco_configs=outer)
    strategy.elastic_configs, strategy.sharding = {"timeout": 10}, cluster.world_size > 1
    model = job.Model()
    inner = torch.optim.SGD(model.parameters(), job.RATE, job.MOMENTUM)
    model, optimizer = metaopt.compose(model, inner, strategy)
    membership, checkpoints = optimizer._job.membership, metaopt.Checkpoints(folder / "run")
    origin = checkpoints.resume(model, optimizer)
    if membership.report.has_loaded:
        record(lineage=membership.report.lineage, loaded=origin)

    while True:
        x, y = job.batch(optimizer.windows, cluster.data_rank)
        optimizer.minimize((model(x) - y).square().mean())
        if optimizer.windows % 8:
            continue
        membership._wait()  # On other windows, the exchange overlaps the next one.
        lineage, windows = membership.report.lineage, optimizer.windows
        is_current = membership.standing.lineage == lineage
        weights = model.weights().tolist()
        record(lineage=lineage, weights=weights, windows_so_far=windows, is_current=is_current)
        end = int((folder / "end").read_text()) if (folder / "end").exists() else sys.maxsize
        is_end = cluster.everyone.largest([windows >= end])[0]
        checkpoints.save(model, optimizer, [membership.standing.lineage, cluster.seat.replica])
        if is_end or windows % 16 == 0:
            model.windows.fill_(windows)
            metaopt.save_pretrained(model, folder / "export")
        if is_end:
            return
        time.sleep(0.005)
