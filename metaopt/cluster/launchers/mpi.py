"""mpirun of Open MPI or MPICH. MPI only tells the ranks where rank 0 listens."""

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
_MOST_ADDRESSES = 20  # The name service takes 1,024 characters.

_joins = itertools.count()


class Mpirun(Launcher):
    name = "mpirun"

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._read_ranks(*(_OPEN_MPI if "OMPI_COMM_WORLD_SIZE" in environment else _MPICH))

    @classmethod
    def started(cls, environment: Environment) -> bool:
        # srun sets the PMI variables too, but not MPICH's own.
        return "OMPI_COMM_WORLD_SIZE" in environment or "MPI_LOCALNRANKS" in environment

    def connect(self, timeout: timedelta) -> dist.Store:
        if self.world_size == 1:
            return dist.HashStore()
        in_use = "mpi4py.MPI" in sys.modules
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ClusterError(
                f"This job was started by mpirun, but mpi4py does not load ({error}). "
                "Run: pip install mpi4py"
            ) from None
        if MPI.COMM_WORLD.size != self.world_size:
            raise ClusterError(
                f"mpirun started {self.world_size} ranks, but mpi4py sees {MPI.COMM_WORLD.size}. "
                "It is bound to another MPI: use that one's mpirun, or install mpi4py again."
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
            store = dist.TCPStore(
                self.address, 0, is_master=True, timeout=timeout, wait_for_workers=False
            )
            addresses = network.outward_addresses()[:_MOST_ADDRESSES]
            place = " ".join([str(store.port), socket.gethostname(), *addresses])
            self._tell(mpi, place, timeout)
            return store
        port, name, *addresses = self._tell(mpi, "", timeout).split(" ")
        if self.local_world_size != self.world_size:
            self.address = network.first_to_answer(name, addresses, int(port))
        return dist.TCPStore(self.address, int(port), timeout=timeout)

    def _tell(self, mpi: Any, text: str, timeout: timedelta) -> str:
        """Collective. Rank 0's `text`."""
        if _OPEN_MPI[1] not in self.environment or self.local_world_size == self.world_size:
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


def _abort_on_exception() -> None:
    """MPI is the user's to keep. An uncaught exception must then abort it at the exit."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def mark_and_report(*exception: Any) -> None:
        set_abort_status(1)
        report(*exception)

    sys.excepthook = mark_and_report
