"""torchrun, and anything else that sets `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from metaopt.cluster.launchers.base import Environment, Launcher
from metaopt.errors import ClusterError


class Torchrun(Launcher):
    name = "torchrun"
    rank_variable = "RANK"

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._read_ranks(self.rank_variable, "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if self.world_size > 1:
            self.address = self._text("MASTER_ADDR")
            self.port = self._number("MASTER_PORT", 1, 65535)

    @classmethod
    def started(cls, environment: Environment) -> bool:
        return bool(environment.get("RANK") or environment.get("WORLD_SIZE"))

    def connect(self, timeout: timedelta) -> dist.Store:
        if self.world_size == 1:
            return dist.HashStore()
        agent_serves = self.environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store = dist.TCPStore(
            self.address,
            self.port,
            is_master=self.rank == 0 and not agent_serves,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
        )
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
