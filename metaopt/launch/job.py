"""What the user asked to have started."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from metaopt.launch.hostfile import Host
from metaopt.options import job_key

_SHARED_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "OMP_NUM_THREADS")
_SHARED_PREFIXES = ("NCCL_", "GLOO_", "TORCH_")


@dataclass(frozen=True)
class LaunchSpec:
    script: str
    arguments: Sequence[str] = ()
    is_module: bool = False
    name: str = "metaopt"
    nodes: int = 1
    procs_per_node: int = 1
    hosts: Sequence[Host] = ()
    """From a hostfile. Their slots, all of them known, take the place of `procs_per_node`."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """What the ranks must have besides what they inherit. The strategy is in it."""
    options: Sequence[str] = ()
    """For torchrun, mpirun, sbatch or kubectl, as they are."""
    max_restarts: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    elastic: bool = False
    """Whether torchrun's own `PET_` variables say how the nodes meet."""
    is_one_rank: bool = False
    """Whether this process is to become a rank of the job that another launcher has started."""
    ssh: str | None = None
    cpus_per_proc: int | None = None
    gpus: bool = False
    detach: bool = False
    image: str | None = None
    volumes: Sequence[str] = ()
    replicas: int | None = None
    """Of an elastic job. The numbers of nodes and ranks are then those of each."""
    replica: int | None = None
    """The only one to start."""
    lighthouse: str | None = None
    """The address of one that is running."""
    lighthouse_port: ClassVar[int] = 29510

    def replica_environment(self, replica: int, lighthouse: str) -> dict[str, str]:
        return {
            **self.environment,
            "METAOPT_REPLICA": str(replica),
            "METAOPT_REPLICAS": str(self.replicas),
            "METAOPT_LIGHTHOUSE": lighthouse,
        }

    @property
    def cpus(self) -> int:
        """For each rank. One that drives a GPU gets room for two DataLoader workers."""
        return self.cpus_per_proc or (3 if self.gpus else 1)

    @property
    def script_words(self) -> list[str]:
        """What follows the options of torchrun, or of `metaopt launch`."""
        return [*["--module"] * self.is_module, "--", self.script, *self.arguments]

    @property
    def rank_command(self) -> list[str]:
        return [sys.executable, "-u", *["-m"] * self.is_module, self.script, *self.arguments]

    @property
    def remote_environment(self) -> dict[str, str]:
        """For hosts that inherit nothing: also what decides which code runs, and how it talks."""
        shared = {
            name: value
            for name, value in os.environ.items()
            if name in _SHARED_VARIABLES or name.startswith(_SHARED_PREFIXES)
        }
        return {**shared, **self.environment}


def new_key_line() -> str:
    """Has a POSIX shell make an elastic job's key, which so stands in no script."""
    command = shlex.join([sys.executable, "-c", job_key.PYTHON_FOR_A_KEY])
    return f'export {job_key.VARIABLE}="$({command})"'


def shell_line(environment: Mapping[str, str], command: Sequence[str]) -> str:
    """`command` with these variables, for a POSIX shell."""
    settings = [f"{name}={value}" for name, value in environment.items()]
    return shlex.join([*["env"] * bool(settings), *settings, *command])
