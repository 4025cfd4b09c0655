"""Slurm's srun."""

import os
import re
from datetime import timedelta

import psutil
import torch.distributed as dist

from metaopt.cluster.launchers.base import Environment, Launcher
from metaopt.cluster.network import LOOPBACK
from metaopt.errors import ClusterError

# Below Linux's ephemeral ports, so that no outgoing connection holds one by chance.
_PORTS = range(15000, 30000)
# The batch script and salloc's shell are steps too, with numbers from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Srun(Launcher):
    name = "srun"
    port: int

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._read_ranks("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", local_size="")
        if environment.get("SLURM_STEP_NUM_NODES") == "1":
            self.local_world_size = self.world_size
        self._serves = self.rank == 0
        if self.on_one_host:
            self.address = LOOPBACK
        elif address := environment.get("MASTER_ADDR"):
            self.address = address
        else:
            if environment.get("SLURM_NODEID") and self.local_rank is not None:
                # Rank 0 need not be on the first node, which is the one that all can name.
                self._serves = self._number("SLURM_NODEID", 0) == self.local_rank == 0
            self.address = first_host(self._text("SLURM_STEP_NODELIST"))
        if environment.get("MASTER_PORT"):
            self.port = self._number("MASTER_PORT", 1, 65535)
        else:
            job, step = self._number("SLURM_JOB_ID", 0, 2**32), self._number("SLURM_STEP_ID", 0)
            self.port = _PORTS[(job * 101 + step) % len(_PORTS)]

    @classmethod
    def started(cls, environment: Environment) -> bool:
        step = environment.get("SLURM_STEP_ID", "")
        in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
        return in_step and not _typed_into_a_shell(environment)

    @property
    def shares_hosts(self) -> bool:
        return self.environment.get("SLURM_STEP_NUM_NODES") != str(self.world_size)

    def connect(self, timeout: timedelta) -> dist.Store:
        if self.world_size == 1:
            return dist.HashStore()
        if self._serves:
            self.address = LOOPBACK  # Slurm's name for a node need not resolve on the node itself.
        return self._open_store(self.port, self._serves, timeout)


def _typed_into_a_shell(environment: Environment) -> bool:
    """The shell of `srun --pty bash` is a task, but a command that is typed into it is no rank.

    The variables don't tell, since a step that is started from that shell inherits them. But only
    the shell's task has a terminal, and it gives each command a process group of its own.
    """
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0":
        return False
    try:
        task = psutil.Process(int(environment.get("SLURM_TASK_PID", "")))
        return task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
    except (ValueError, OSError, psutil.Error):  # A container may hide the task.
        return os.isatty(0)


def first_host(node_list: str) -> str:
    """The first name in a Slurm node list: `n01` for `n[01-03,07],gpu4`."""
    host = re.sub(r"\[(\d+)[-,\d]*\]", r"\1", node_list).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise ClusterError(f"SLURM_STEP_NODELIST is not a list of nodes: {node_list!r}.")
    return host
