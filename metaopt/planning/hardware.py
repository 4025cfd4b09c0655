"""A small description of the devices and links of a cluster, by which a rehearsal is priced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import Literal

from metaopt.errors import StrategyError
from metaopt.options.typed import option

UNKNOWN = 0.0
"""The value of a rate that was not measured. A file says so by leaving the key out."""


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Rates are those that large kernels and messages really reach, and are for one rank."""

    name: str = option(MISSING, "What reports call it. By default, the file's name.")
    device: Literal["cpu", "cuda"] = option(MISSING, "The kind of device that a rank computes on.")
    memory_gb: float = option(MISSING, "The memory of one rank's device.", above=0)
    tflops: dict[str, float] = option(
        MISSING, "Of a large matrix product, in float32, half and, if it has it, float8.", above=0
    )
    peak_tflops: dict[str, float] = option(
        {}, "The same by the data sheet, for `mfu`. By default, `tflops`.", above=0
    )
    attention_tflops: dict[str, float] = option(
        MISSING, "Of a long causal attention, forward and backward.", above=0
    )
    memory_gb_per_second: float = option(
        MISSING, "Read and written by an elementwise kernel.", above=0
    )
    launch_microseconds: float = option(MISSING, "The host's time for one operation.", above=0)
    link_gbps: float = option(UNKNOWN, "Gbit/s from a rank to the others in its node.", above=0)
    link_microseconds: float = option(UNKNOWN, "The latency inside a node.", above=0)
    node_gbps: float = option(UNKNOWN, "Gbit/s from a whole node to other nodes.", above=0)
    node_microseconds: float = option(UNKNOWN, "The latency between nodes.", above=0)
    host_gbps: float = option(UNKNOWN, "Gbit/s between a GPU and the host's memory.", above=0)
    fresh_memory_gb_per_second: float = option(
        UNKNOWN, "On CPUs: written to new memory, with its page faults.", above=0
    )
    socket_gbps: float = option(
        UNKNOWN, "On CPUs: Gbit/s through sockets that keep a rank's core busy.", above=0
    )

    def check_links(self, hosts: Sequence[str]) -> None:
        """Raise unless the links are known that a job needs whose ranks are on `hosts`."""
        nodes = len(set(hosts))
        if nodes > 1 and self.node_gbps == UNKNOWN:
            raise StrategyError(
                f"The job has {nodes} nodes, but the hardware {self.name!r} has no node_gbps. Give "
                "--node-gbps, or measure it: launch `metaopt doctor --save` on two or more nodes."
            )
        if len(hosts) > nodes and self.link_gbps == UNKNOWN:
            raise StrategyError(
                f"The job has several ranks on a node, but the hardware {self.name!r} has no "
                "link_gbps. Add it to the file, or measure it: launch `metaopt doctor --save` with "
                "as many ranks on a node as you will train with."
            )
