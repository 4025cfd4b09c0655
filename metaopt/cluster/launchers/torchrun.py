"""torchrun, and anything else that sets `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from metaopt.cluster.launchers.base import Environment, Launcher
from metaopt.errors import ClusterError


class Torchrun(Launcher):
    name = "torchrun"
    supervises_all_hosts = False
    rank_variable, size_variable = "RANK", "WORLD_SIZE"
    address_variable, port_variable = "MASTER_ADDR", "MASTER_PORT"
    port: int

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._read_ranks(self.rank_variable, self.size_variable, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        self._agent_serves = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if self.world_size > 1:
            address = self._text(self.address_variable)
            self.port = self._number(self.port_variable, 1, 65535)
            if self._agent_serves or not self.on_one_host:
                self.address = address

    @classmethod
    def started(cls, environment: Environment) -> bool:
        # A batch script may export `WORLD_SIZE`, and leave the ranks to srun or mpirun.
        return bool(environment.get(cls.rank_variable))

    def connect(self, timeout: timedelta) -> dist.Store:
        if self.world_size == 1:
            return dist.HashStore()
        store = self._open_store(self.port, self.rank == 0 and not self._agent_serves, timeout)
        return dist.PrefixStore(self._name_attempt(store, timeout), store)

    def _name_attempt(self, store: dist.Store, timeout: timedelta) -> str:
        """Collective. A name that the ranks share and that no earlier attempt had.

        The agent's store outlives a restart, and with it the addresses of dead ranks. The restart
        count would not do as a prefix, because each node counts for itself. So each rank draws a
        ticket that was never drawn before, and rank 0 answers tickets with a name that it made up.
        """
        if self.rank != 0:
            ticket = store.add("metaopt/tickets", 1)
            name = store.get(f"metaopt/answer/{ticket}").decode()
            store.set(f"{name}/arrived/{self.rank}", "")
            return name

        name, answered = f"metaopt/{uuid.uuid4().hex}", 0
        arrivals = {rank: f"{name}/arrived/{rank}" for rank in range(1, self.world_size)}
        deadline = time.monotonic() + timeout.total_seconds()
        while not store.check(list(arrivals.values())):
            if time.monotonic() > deadline:
                missing = [rank for rank, key in arrivals.items() if not store.check([key])]
                raise ClusterError(
                    f"Ranks {missing} did not join within {timeout.total_seconds():g} seconds."
                )
            drawn = store.add("metaopt/tickets", 0)
            for ticket in range(answered + 1, drawn + 1):
                store.set(f"metaopt/answer/{ticket}", name)
            answered = drawn
            time.sleep(0.01)
        return name
