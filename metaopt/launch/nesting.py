"""`metaopt launch` as one of several copies that srun, mpirun or Kubernetes has started.

The copies make one job. Each is a node of it or, if it is to run one rank, that rank itself.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from metaopt.errors import ClusterError
from metaopt.launch.job import LaunchSpec, shell_line

if TYPE_CHECKING:
    from metaopt.cluster.launchers import Launcher

_LAUNCHERS_VARIABLE = re.compile("RANK|PROCID|COMPLETION_INDEX|APP_PE|^PET_")


def as_part_of_outer_job(job: LaunchSpec, args: argparse.Namespace) -> LaunchSpec:
    """`job`, with what the command line left out taken from the launcher around this one."""
    if job.node_rank is not None or args.via in ("slurm", "kubernetes"):
        return job
    if not any(map(_LAUNCHERS_VARIABLE.search, os.environ)):  # This spares the import of torch.
        return job
    if args.via == "torchrun" and not job.hosts and os.environ.get("PET_RDZV_ENDPOINT"):
        procs = args.procs_per_node or _kubeflows_procs() or job.procs_per_node
        return replace(job, elastic=True, procs_per_node=procs)
    if (outer := _outer_launcher()).world_size == 1:
        return job
    found = f"{outer.name} started {outer.world_size} copies of this command"
    if job.hosts or args.via == "mpirun":
        if outer.rank:
            raise ClusterError(f"{found}, and each would start a whole job. Run it only once.")
        return job
    if args.nodes not in (None, outer.world_size):
        raise ClusterError(
            f"{found}, but --nodes is {args.nodes}. Leave it out, and they make one job. "
            "If you do want separate jobs, give: --nodes 1 --node-rank 0"
        )

    default = 1 if outer.shares_hosts else job.procs_per_node
    procs = args.procs_per_node or _kubeflows_procs() or default
    if procs == 1 and not (job.options or job.max_restarts or job.master_addr or job.master_port):
        return replace(job, procs_per_node=1, is_one_rank=True)
    if outer.name == "mpirun" and not (job.master_addr or outer.on_one_host):
        raise ClusterError(
            f"{found}, and does not say where the first one is. Name its host with --master-addr."
        )
    return replace(
        job,
        nodes=outer.world_size,
        node_rank=outer.rank,
        procs_per_node=procs,
        master_addr=job.master_addr or outer.address,
        master_port=job.master_port or outer.port,
    )


def describe(job: LaunchSpec) -> str:
    return shell_line(job.environment, job.rank_command)


def run(job: LaunchSpec) -> int:
    """Become the rank, which the outer launcher then supervises."""
    os.execve(sys.executable, job.rank_command, os.environ | dict(job.environment))


def _outer_launcher() -> Launcher:
    from metaopt.cluster.launchers import detect

    environment = dict(os.environ)
    # A batch script may export one of these for the ranks. Alone it says nothing about this copy.
    if not (environment.get("RANK") or environment.get("JOB_COMPLETION_INDEX")):
        environment.pop("WORLD_SIZE", None)
    elif not environment.get("WORLD_SIZE"):
        environment.pop("RANK", None)
    if environment.get("PET_NODE_RANK") and "TORCHELASTIC_RUN_ID" not in environment:
        # Kubeflow's `WORLD_SIZE` counts the ranks, while its `RANK` counts the pods.
        environment.pop("RANK", None)
        environment.pop("WORLD_SIZE", None)
    return detect(environment)


def _kubeflows_procs() -> int | None:
    """`None` also for words such as "auto", for which the default applies."""
    text = os.environ.get("PET_NPROC_PER_NODE", "")
    return int(text) if text.isdecimal() else None
