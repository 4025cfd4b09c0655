"""One file for each way of starting a job."""

from metaopt.cluster.launchers.base import Environment, Launcher
from metaopt.cluster.launchers.kubernetes import Kubernetes
from metaopt.cluster.launchers.mpi import Mpirun
from metaopt.cluster.launchers.python import Python
from metaopt.cluster.launchers.slurm import Srun
from metaopt.cluster.launchers.torchrun import Torchrun

__all__ = ["Launcher", "detect"]

# Launchers nest, and a process inherits the variables of all of them. The innermost one counts.
_INNERMOST_FIRST: tuple[type[Launcher], ...] = (Kubernetes, Torchrun, Mpirun, Srun, Python)


def detect(environment: Environment) -> Launcher:
    """The launcher that started this process."""
    return next(cls for cls in _INNERMOST_FIRST if cls.started(environment))(environment)
