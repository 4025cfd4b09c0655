"""Finds the network interface through which a rank meets the others.

Left alone, gloo listens where the host's name resolves to, which on many machines is loopback.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from metaopt import torch_private
from metaopt.errors import ClusterError
from metaopt.options.environment import overridden

LOOPBACK = "127.0.0.1"

_CONNECT_SECONDS = 3.0
_SITE_NCCL_FILE = "/etc/nccl.conf"
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"

_loopback_interface: str | None = None
"""Set while this process is in a job on one host."""


def interfaces() -> dict[str, str]:
    """This host's addresses, each with the name of its interface."""
    return {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def outward_addresses() -> list[str]:
    """Those at which another host might reach this one."""
    parsed = map(ipaddress.ip_address, interfaces())
    return [str(each) for each in parsed if not (each.is_loopback or each.is_link_local)]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve(host: str) -> list[str]:
    """IPv4 first, as gloo takes an interface's addresses. Empty for an unknown name."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def source_towards(host: str) -> str:
    """The address of this host that packets to `host` come from. Nothing is sent."""
    for address in resolve(host):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((address, 1))
                return str(probe.getsockname()[0]).partition("%")[0]
        except OSError:
            continue
    raise ClusterError(
        f"{socket.gethostname()} has no route to {host}. Put the hosts on one network, or name "
        "the interface that joins them in GLOO_SOCKET_IFNAME."
    )


def first_to_answer(name: str, addresses: Sequence[str], port: int) -> str:
    """The address at which rank 0's host, which has this name and these addresses, can be met."""
    own, named = interfaces(), resolve(name)
    if name == socket.gethostname() and set(addresses) <= own.keys():
        return LOOPBACK
    # An address that both hosts have, such as that of Docker's bridge, would lead back here.
    theirs = sorted((a for a in addresses if a not in own), key=lambda a: a not in named)
    for address in theirs:
        try:
            socket.create_connection((address, port), _CONNECT_SECONDS).close()
        except OSError:
            continue
        return address
    raise ClusterError(
        f"{socket.gethostname()} can't reach rank 0 on {name}: port {port} does not answer at "
        f"{', '.join(theirs) or 'any address'}. Allow TCP between the hosts, on all ports."
    )


def loopback_store(port: int, timeout: timedelta) -> dist.TCPStore:
    """A store's server for this host alone. By itself, torch listens on every interface.

    Other stores that this process opens on the port share the server.
    """
    descriptor = None
    # If the port is taken, torch either shares its own server there, or reports it.
    with contextlib.suppress(OSError):
        listener = socket.create_server((LOOPBACK, port))
        port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
    )


def own_address(store: dist.Store, store_host: str, world_size: int) -> str:
    """Collective. This rank's address on the network that joins it to the store's host.

    Ranks on that host may reach the store over loopback. They face a rank that does not.
    """
    remote_rank = "metaopt/network/remote_rank"
    address = source_towards(store_host)
    if not is_loopback(address):
        store.compare_set(remote_rank, "", address)
    if store.add("metaopt/network/ranks", 1) == world_size:
        store.compare_set(remote_rank, "", LOOPBACK)
    return source_towards(store.get(remote_rank).decode()) if is_loopback(address) else address


def use_interface_of(address: str) -> None:
    """Have the backends listen there, unless the user has chosen for them."""
    global _loopback_interface
    _loopback_interface = interfaces().get(LOOPBACK) if is_loopback(address) else None
    if _loopback_interface:
        _use_loopback_for_new_groups()
    elif name := interfaces().get(address):
        os.environ.setdefault(_GLOO_INTERFACE, name)
        if not _nccl_files_name_interface():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def gloo_interface() -> str | None:
    return os.environ.get(_GLOO_INTERFACE, _loopback_interface)


@functools.cache
def _use_loopback_for_new_groups() -> None:
    """Left in the environment, it would keep a job that this one starts from spanning hosts."""
    torch_private.surround_new_process_groups(
        lambda: overridden({_GLOO_INTERFACE: name} if (name := gloo_interface()) else {})
    )


def _nccl_files_name_interface() -> bool:
    """NCCL reads these two files, and a variable in the environment would override them."""
    for name in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", _SITE_NCCL_FILE):
        with contextlib.suppress(OSError):
            if re.search(rb"(?m)^NCCL_SOCKET_IFNAME=", Path(os.path.expanduser(name)).read_bytes()):
                return True
    return False
