"""Slurm's srun."""

import re
from datetime import timedelta

import torch.distributed as dist

from metaopt.cluster.launchers.base import Environment, Launcher
from metaopt.errors import ClusterError

# Below Linux's ephemeral ports, so that no outgoing connection holds one by chance.
_PORTS = range(15000, 30000)
# The batch script and salloc's shell are steps too, with numbers from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Srun(Launcher):
    name = "srun"

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._read_ranks("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", local_size="")
        if environment.get("SLURM_STEP_NUM_NODES") == "1":
            self.local_world_size = self.world_size
        self._serves = self.rank == 0
        if address := environment.get("MASTER_ADDR"):
            self.address = address
        else:
            if environment.get("SLURM_NODEID") and self.local_rank is not None:
                # Rank 0 need not be on the first node, which is the one that all can name.
                self._serves = self._number("SLURM_NODEID", 0) == self.local_rank == 0
            if not self._serves and self.local_world_size != self.world_size:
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
        # The shell of `srun --pty bash` is a task, but what is typed into it is not a job's rank.
        return in_step and "SLURM_PTY_PORT" not in environment

    def connect(self, timeout: timedelta) -> dist.Store:
        if self.world_size == 1:
            return dist.HashStore()
        return dist.TCPStore(
            self.address, self.port, self.world_size, is_master=self._serves, timeout=timeout
        )


def first_host(node_list: str) -> str:
    """The first name in a Slurm node list: `n01` for `n[01-03,07],gpu4`."""
    host = re.sub(r"\[(\d+)[-,\d]*\]", r"\1", node_list).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise ClusterError(f"SLURM_STEP_NODELIST is not a list of nodes: {node_list!r}.")
    return host
