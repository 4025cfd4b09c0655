"""A Kubernetes indexed Job whose pods each run one rank, with no torchrun."""

from metaopt.cluster.launchers.base import Environment
from metaopt.cluster.launchers.torchrun import Torchrun


class Kubernetes(Torchrun):
    name = "kubernetes"
    rank_variable = "JOB_COMPLETION_INDEX"

    @classmethod
    def started(cls, environment: Environment) -> bool:
        # The pods of a sweep have an index too. Only `WORLD_SIZE` says that they belong together.
        indexed = environment.get(cls.rank_variable) and environment.get("WORLD_SIZE")
        return bool(indexed) and not environment.get("RANK")
