"""One file for each way of starting a job."""

from metaopt.cluster.launchers.base import Environment, Launcher
from metaopt.cluster.launchers.kubernetes import Kubeflow, Kubernetes
from metaopt.cluster.launchers.mpi import Mpirun
from metaopt.cluster.launchers.python import Python
from metaopt.cluster.launchers.slurm import Srun
from metaopt.cluster.launchers.torchrun import Torchrun

__all__ = ["Launcher", "around_torchrun", "detect"]

# Launchers nest, and a process inherits the variables of all of them. The innermost one counts.
_INNERMOST_FIRST = (Torchrun, Mpirun, Srun, Kubernetes, Kubeflow, Python)


def detect(environment: Environment) -> Launcher:
    """The launcher that started this process."""
    return next(cls for cls in _INNERMOST_FIRST if cls.started(environment))(environment)


def around_torchrun(environment: Environment) -> Launcher | None:
    """The mpirun or srun that started several copies of this process, whatever `RANK` says."""
    outer = next((cls(environment) for cls in (Mpirun, Srun) if cls.started(environment)), None)
    return outer if outer is not None and outer.world_size > 1 else None
