"""`metaopt doctor`: what this host has, and whether the job's ranks agree and reach each other."""

from __future__ import annotations

import collections
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from metaopt.cluster import Cluster, init
from metaopt.comm.faults import communicating
from metaopt.errors import ClusterError, MetaoptError, StrategyError
from metaopt.launch.host_checks import MUST_AGREE, HostReport, Problem, check_host
from metaopt.launch.measuring import measure_hardware
from metaopt.options.config_file import check_writable
from metaopt.planning.hardware_file import write_hardware

_PINGS = 21
_PAYLOAD_BYTES = 4 << 20
_SLOW_BITS_PER_SECOND = 0.5e9


def examine(timeout: float, shared: Path | None = None, save: Path | None = None) -> int:
    """Collective. Rank 0 prints the report. All return 1 if it has a problem.

    With `save`, rank 0 also writes a hardware file there.
    """
    try:
        cluster = init(timeout=timeout)
        saved = _save_hardware(cluster, save.expanduser()) if save else {}
        own = check_host(cluster)
        reports: list[HostReport] = cluster.everyone.gather_objects(own)
        links, problems = _measure(cluster)
        problems += _check_folder(cluster, shared) if shared else []
    except ClusterError as error:
        own = check_host(None)
        remedy = "Fix that. If it persists, see that TCP is open between the hosts on all ports."
        print(report([("this host", own.facts)], [Problem(str(error), remedy), *own.problems]))
        return 1

    hosts = cluster.hosts
    by_host = {host: reports[hosts.index(host)] for host in hosts}
    sections = [(host, each.facts) for host, each in by_host.items()]
    job = {"launcher": cluster.launcher, "ranks": f"{len(hosts)}, on {len(by_host)} host(s)"}
    for host, each in zip(hosts, reports, strict=True):
        problems += [Problem(f"On {host}: {found}", remedy) for found, remedy in each.problems]
    problems += disagreements(hosts, reports)
    cluster.print(
        report([*sections, ("the job", job | links | saved)], list(dict.fromkeys(problems)))
    )
    cluster.barrier()  # A rank that ended in failure now would have the report cut short.
    return 1 if problems else 0


def disagreements(hosts: Sequence[str], reports: Sequence[HostReport]) -> Iterator[Problem]:
    for fact, remedy in MUST_AGREE.items():
        first_with: dict[str, int] = {}
        for rank, each in enumerate(reports):
            first_with.setdefault(each.facts[fact], rank)
        if len(first_with) > 1:
            sides = [f"rank {rank} on {hosts[rank]} has {v}" for v, rank in first_with.items()]
            yield Problem(f"The ranks differ in {fact}: {', '.join(sides)}.", remedy)


def report(sections: Sequence[tuple[str, Mapping[str, str]]], problems: Sequence[Problem]) -> str:
    lines = []
    for title, facts in sections:
        width = max(map(len, facts))
        lines += [title, *(f"  {name:{width}}  {value}" for name, value in facts.items()), ""]
    for found, remedy in problems:
        lines += [f"Problem: {found}", f"Remedy:  {remedy}", ""]
    return "\n".join([*lines, f"{len(problems)} problem(s)." if problems else "No problems."])


def _save_hardware(cluster: Cluster, path: Path) -> dict[str, str]:
    """Collective. Returns a line for the report."""
    counts = collections.Counter(cluster.hosts)
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{host} has {count}" for host, count in counts.items())
        raise MetaoptError(f"--save needs equally many ranks on every host, but {found}.")
    _on_main(cluster, lambda: check_writable(path))
    hardware = measure_hardware(cluster)
    _on_main(cluster, lambda: write_hardware(hardware, path))
    links = {"inside a node": hardware.link_gbps, "between nodes": hardware.node_gbps}
    lacking = " or ".join(link for link, rate in links.items() if not rate)
    note = f". It has no link {lacking}, since this job has none" if lacking else ""
    return {"hardware": f"saved to {path}{note}"}


def _on_main(cluster: Cluster, write: Callable[[], None]) -> None:
    """Collective. Rank 0 calls it, and every rank raises its error."""
    failure = None
    if cluster.is_main:
        try:
            write()
        except StrategyError as error:
            failure = f"--save {error}"
    if failure := cluster.everyone.gather_objects(failure)[0]:
        raise MetaoptError(failure)


def _measure(cluster: Cluster) -> tuple[dict[str, str], list[Problem]]:
    """Collective. Time the links from rank 0 to one rank of each host, then an all-reduce."""
    facts: dict[str, str] = {}
    problems = []
    hosts = cluster.hosts
    if cluster.world_size == 1:
        return {"network": "not measured. Run this under a launcher for that"}, []
    for peer in sorted({hosts.index(host, 1) for host in hosts[1:]}):
        timings = [
            _round_trip(cluster, peer, 1, _PINGS),
            _round_trip(cluster, peer, _PAYLOAD_BYTES, 3),
        ]
        ping, transfer = cluster.everyone.gather_objects(timings)[0]
        rate = 8 * _PAYLOAD_BYTES / transfer
        link = f"rank 0 to rank {peer} on {hosts[peer]}"
        facts[link] = f"latency {ping / 2 * 1e3:.3f} ms, bandwidth {rate / 1e6:,.0f} Mbit/s"
        if rate < _SLOW_BITS_PER_SECOND and hosts[peer] != hosts[0]:
            remedy = (
                "If the hosts have a faster network, name its interface in GLOO_SOCKET_IFNAME and "
                "NCCL_SOCKET_IFNAME. If not, send less: use bmuf with replica_size 'node'."
            )
            problems.append(Problem(f"The link from {link} is slow.", remedy))

    values = torch.empty(_PAYLOAD_BYTES // 4, device=cluster.device)

    def all_reduce() -> None:
        dist.all_reduce(values.fill_(1))
        values[-1].item()  # Waits for the device.

    seconds = _median_seconds(all_reduce, 3)
    facts["all-reduce"] = (
        f"{_PAYLOAD_BYTES >> 20} MiB on {values.device.type} in {seconds * 1e3:.1f} ms"
    )
    if cluster.mean(float((values != cluster.world_size).any())):
        remedy = "Suspect the hardware. On GPUs, try NCCL_P2P_DISABLE=1 and NCCL_DEBUG=INFO."
        problems.append(Problem("An all-reduce gave a wrong sum.", remedy))
    return facts, problems


def _round_trip(cluster: Cluster, peer: int, size: int, repeats: int) -> float:
    """Seconds for `size` bytes to go from rank 0 to `peer`, and one byte to come back."""
    if cluster.rank not in (0, peer):
        return math.nan
    payload, receipt = torch.zeros(size, dtype=torch.uint8), torch.zeros(1, dtype=torch.uint8)

    def exchange() -> None:
        if cluster.is_main:
            dist.send(payload, peer, cluster.everyone.handle)
            dist.recv(receipt, peer, cluster.everyone.handle)
        else:
            dist.recv(payload, 0, cluster.everyone.handle)
            dist.send(receipt, 0, cluster.everyone.handle)

    return _median_seconds(exchange, repeats)


def _median_seconds(action: Callable[[], None], repeats: int) -> float:
    times = []
    with communicating("measuring the network"):
        for _ in range(repeats):
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def _check_folder(cluster: Cluster, folder: Path) -> list[Problem]:
    """Collective. Each rank writes a file there, and rank 0 must see them all."""
    remedy = "Keep checkpoints on a file system that every host mounts and that you can write to."
    try:
        handle, own = tempfile.mkstemp(prefix=".metaopt-doctor-", dir=folder)
        os.close(handle)
    except OSError:
        own = None
    try:
        files = cluster.everyone.gather_objects(own and os.path.basename(own))
        seen = os.listdir(folder) if cluster.is_main and own else []
        seen = cluster.everyone.gather_objects(seen)[0]
    finally:
        if own:
            os.unlink(own)
    hosts = cluster.hosts
    if unwritable := {host for host, name in zip(hosts, files, strict=True) if name is None}:
        return [Problem(f"{folder} can't be written on {', '.join(sorted(unwritable))}.", remedy)]
    if apart := {host for host, name in zip(hosts, files, strict=True) if name not in seen}:
        return [Problem(f"Rank 0 does not share {folder} with {', '.join(sorted(apart))}.", remedy)]
    return []
