"""Plain `python train.py`: a job of one rank."""

from datetime import timedelta

import torch.distributed as dist

from metaopt.cluster.launchers.base import Environment, Launcher
from metaopt.errors import ClusterError

# Of PMIx's launchers, and of HPE's PALS and ALPS.
_RANKS_WITHOUT_SIZE = ("PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")


class Python(Launcher):
    name = "python"
    local_rank = 0
    local_world_size = 1

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        if environment.get("WORLD_SIZE"):
            raise ClusterError(
                "RANK is not set, but WORLD_SIZE is. Set it, or unset both to run as one process."
            )
        for variable in _RANKS_WITHOUT_SIZE:
            if environment.get(variable, "") not in ("", "0"):
                raise ClusterError(
                    f"{variable} is {environment[variable]}, so a launcher started several ranks, "
                    "but no variable says how many. Set RANK, WORLD_SIZE, MASTER_ADDR and "
                    f"MASTER_PORT for each, or unset {variable} to run as one process."
                )

    @classmethod
    def started(cls, environment: Environment) -> bool:
        return True

    def connect(self, timeout: timedelta) -> dist.Store:
        return dist.HashStore()
