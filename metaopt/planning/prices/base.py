"""What the timeline asks of a kind of device."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from metaopt.comm.rehearsal import Collective
from metaopt.planning.hardware import Hardware
from metaopt.planning.trace import Kernel


class Setting(NamedTuple):
    """What a trace does not show of the job that it was made for."""

    hosts: Sequence[str]
    """Of each rank."""
    toggles: frozenset[str]
    """Those that apply. A rehearsal runs without `compile`."""
    offload: bool = False
    """Whether the optimizer keeps its state, and makes its update, on the host."""


class KernelTime(NamedTuple):
    """Seconds. The host launches the next kernel without waiting for the device."""

    host: float
    device: float


class Transit(NamedTuple):
    """Seconds for a collective. Those on one link take turns, while the device computes."""

    seconds: float
    between_nodes: bool
    device: float = 0.0
    """Time that it also takes from the device, such as a CPU's for copying."""


@dataclass(frozen=True)
class Prices(abc.ABC):
    hardware: Hardware
    setting: Setting

    @abc.abstractmethod
    def kernel(self, kernel: Kernel, in_update: bool) -> KernelTime:
        """`in_update` says that the optimizer's step ran it, and not forward or backward."""

    @abc.abstractmethod
    def collective(self, collective: Collective) -> Transit:
        """All ranks of a node run theirs at the same time, and share that node's link."""

    def nodes_of(self, collective: Collective) -> int:
        return len({self.setting.hosts[rank] for rank in collective.ranks})

    def ranks_per_node(self) -> int:
        return self.setting.hosts.count(self.setting.hosts[0])
