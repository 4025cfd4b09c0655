"""What metaopt asks of a launcher."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from datetime import timedelta
from typing import ClassVar

import torch.distributed as dist

from metaopt.cluster.network import LOOPBACK, loopback_store
from metaopt.errors import ClusterError
from metaopt.options.environment import whole_number

Environment = Mapping[str, str]


class Launcher(abc.ABC):
    """Tells a process who it is, from its environment alone, and how to reach the others."""

    name: ClassVar[str]

    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    """`None` where the launcher does not say. The host names then decide."""
    local_world_size: int | None = None
    address: str = LOOPBACK
    """Where this rank finds the store. It may be known only after `connect`."""
    port: int | None = None
    """The store's. `None` where `connect` picks one."""
    supervises_all_hosts: ClassVar[bool] = True
    """Whether the job has one exit status, and not one for each host."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment

    @classmethod
    @abc.abstractmethod
    def started(cls, environment: Environment) -> bool:
        """Whether the environment has this launcher's marks."""

    @property
    def on_one_host(self) -> bool:
        """Whether the variables say that the job needs no network."""
        return self.world_size in (1, self.local_world_size)

    @property
    def shares_hosts(self) -> bool:
        """Whether the variables say that a host has several ranks."""
        return (self.local_world_size or 1) > 1

    @abc.abstractmethod
    def connect(self, timeout: timedelta) -> dist.Store:
        """Collective. A store that all ranks share and that holds no keys of earlier jobs."""

    def _open_store(self, port: int, serves: bool, timeout: timedelta) -> dist.TCPStore:
        """Port 0 has the server pick a free one."""
        if serves and self.on_one_host:
            return loopback_store(port, timeout)
        return dist.TCPStore(
            self.address,
            port,
            is_master=serves,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
        )

    def _text(self, variable: str) -> str:
        if not (value := self.environment.get(variable, "").strip()):
            raise ClusterError(
                f"{variable} is not set, but other variables of {self.name} are. "
                "Set it, or unset them to run as one process."
            )
        return value

    def _number(self, variable: str, low: int, high: int = 2**31 - 1) -> int:
        return whole_number(variable, self._text(variable), low, high)

    def _read_ranks(self, rank: str, world_size: str, local_rank: str, local_size: str) -> None:
        """Take the four numbers from the variables with these names. The last two may be absent."""
        self.world_size = self._number(world_size, 1)
        self.rank = self._number(rank, 0, self.world_size - 1)
        if self.environment.get(local_size):
            self.local_world_size = self._number(local_size, 1, self.world_size)
        if self.environment.get(local_rank):
            limit = self.local_world_size or self.world_size
            self.local_rank = self._number(local_rank, 0, limit - 1)
