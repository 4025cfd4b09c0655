"""Pods that each run one rank, with no torchrun."""

from metaopt.cluster.launchers.base import Environment
from metaopt.cluster.launchers.torchrun import Torchrun


class Kubernetes(Torchrun):
    """An indexed Job."""

    name = "kubernetes"
    rank_variable = "JOB_COMPLETION_INDEX"

    @classmethod
    def started(cls, environment: Environment) -> bool:
        # The pods of a sweep have an index too. Only `WORLD_SIZE` says that they belong together.
        return bool(environment.get(cls.rank_variable) and environment.get(cls.size_variable))


class Kubeflow(Torchrun):
    """Kubeflow gives each pod torchrun's options, as variables that start with `PET_`."""

    name = "kubernetes"
    rank_variable, size_variable = "PET_NODE_RANK", "PET_NNODES"
    address_variable, port_variable = "PET_MASTER_ADDR", "PET_MASTER_PORT"

    @classmethod
    def started(cls, environment: Environment) -> bool:
        return environment.get(cls.size_variable, "") not in ("", "1", "1:1")
