"""Plain `python train.py`: a job of one rank."""

from datetime import timedelta

import torch.distributed as dist

from metaopt.cluster.launchers.base import Environment, Launcher


class Python(Launcher):
    name = "python"
    local_rank = 0
    local_world_size = 1

    @classmethod
    def started(cls, environment: Environment) -> bool:
        return True

    def connect(self, timeout: timedelta) -> dist.Store:
        return dist.HashStore()
