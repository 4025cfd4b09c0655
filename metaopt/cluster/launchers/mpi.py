"""mpirun, and other launchers of MPI programs. MPI only tells the ranks where rank 0 listens."""

import contextlib
import itertools
import socket
import sys
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from metaopt.cluster import network
from metaopt.cluster.launchers.base import Environment, Launcher
from metaopt.errors import ClusterError

_OPEN_MPI = tuple(
    f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
)
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_OTHERS = (
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", ""),  # MVAPICH
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK", ""),  # LSF's jsrun
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""),
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", ""),
)
_MOST_ADDRESSES = 20  # The name service takes 1,024 characters.

_joins = itertools.count()


class Mpirun(Launcher):
    name = "mpirun"

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._variables = _variables_in(environment) or _MPICH
        self._read_ranks(*self._variables)

    @classmethod
    def started(cls, environment: Environment) -> bool:
        return _variables_in(environment) is not None

    def connect(self, timeout: timedelta) -> dist.Store:
        if self.world_size == 1:
            return dist.HashStore()
        found = f"{self._variables[1]} says that this job has {self.world_size} ranks"
        without_mpi = "Or do without MPI: set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
        in_use = "mpi4py.MPI" in sys.modules
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ClusterError(
                f"{found}, but mpi4py does not load ({error}). Run: pip install mpi4py. "
                + without_mpi
            ) from None
        if MPI.COMM_WORLD.size != self.world_size:
            raise ClusterError(
                f"{found}, but mpi4py sees {MPI.COMM_WORLD.size}. It is bound to another MPI: use "
                f"that one's mpirun, or install mpi4py again. {without_mpi}"
            )
        try:
            return self._share_store(MPI, timeout)
        finally:
            # Left to the exit, finalizing waits for all ranks: one that raised would hang the job.
            if not in_use:
                MPI.Finalize()
            else:
                _abort_on_exception()

    def _share_store(self, mpi: Any, timeout: timedelta) -> dist.Store:
        if self.rank == 0:
            store = self._open_store(0, True, timeout)
            addresses = network.outward_addresses()[:_MOST_ADDRESSES]
            place = " ".join([str(store.port), socket.gethostname(), *addresses])
            self._tell(mpi, place, timeout)
            return store
        port, name, *addresses = self._tell(mpi, "", timeout).split(" ")
        if not self.on_one_host:
            self.address = network.first_to_answer(name, addresses, int(port))
        return self._open_store(int(port), False, timeout)

    def _tell(self, mpi: Any, text: str, timeout: timedelta) -> str:
        """Collective. Rank 0's `text`."""
        if self._variables != _OPEN_MPI or self.on_one_host:
            return str(mpi.COMM_WORLD.bcast(text))
        # Open MPI's messages hang between hosts that have an address in common, as all with Docker
        # do. Its name service goes by way of mpirun, which has reached every host already.
        service = f"metaopt-{self.environment.get('PMIX_NAMESPACE', '')[-100:]}-{next(_joins)}"
        if self.rank == 0:
            mpi.Publish_name(service, text)
            return text
        deadline = time.monotonic() + timeout.total_seconds()
        while time.monotonic() < deadline:
            with contextlib.suppress(mpi.Exception):
                return str(mpi.Lookup_name(service))
            time.sleep(0.1)
        raise ClusterError(f"Rank 0 did not join within {timeout.total_seconds():g} seconds.")


def _variables_in(environment: Environment) -> tuple[str, ...] | None:
    """The names under which the launcher gives rank, size, local rank and local size."""
    if "OMPI_COMM_WORLD_SIZE" in environment:
        return _OPEN_MPI
    if "MPI_LOCALNRANKS" in environment:
        return _MPICH
    # srun sets the PMI variables too, but not MPICH's own.
    candidates = _OTHERS if "SLURM_STEP_ID" in environment else (*_OTHERS, _MPICH)
    return next((names for names in candidates if environment.get(names[1], "1") != "1"), None)


def _abort_on_exception() -> None:
    """MPI is the user's to keep. An uncaught exception must then abort it at the exit."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def mark_and_report(*exception: Any) -> None:
        set_abort_status(1)
        report(*exception)

    sys.excepthook = mark_and_report
