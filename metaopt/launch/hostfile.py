"""Reads the hostfiles of Open MPI and DeepSpeed (`host slots=4`) and of MPICH (`host:4`)."""

from __future__ import annotations

import codecs
import ipaddress
import re
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from metaopt.errors import ClusterError

MAX_BYTES = 1 << 20
MAX_SLOTS = 4096

# Neither part starts with a dash, so that ssh can't take it for an option.
_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*", re.ASCII)
_SLOT_KEYS = ("slots", "cpu", "count", "max_slots")  # The first that is there counts.
_USER_KEYS = ("user", "username")
_UNUSED_KEYS = ("ifhn", "binding")


@dataclass(frozen=True)
class Host:
    login: str
    """`host` or `user@host`."""
    slots: int | None = None

    @property
    def name(self) -> str:
        return self.login.rpartition("@")[2]

    @property
    def is_here(self) -> bool:
        return self.login.lower() in ("localhost", "127.0.0.1", "::1", socket.gethostname().lower())


def read_hostfile(path: Path) -> list[Host]:
    """The hosts, in order. One that is listed again gets those slots too: one, if none is given."""
    hosts: dict[str, Host] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", _read_text(path)), 1):
        if not (entry := line.partition("#")[0].replace("\ufeff", "").strip()):
            continue
        try:
            host = _parse(entry, f"{path}:{number}")
        except ValueError as error:
            raise ClusterError(
                f"{path}:{number}: {error}, in {entry[:80]!r}. "
                "A line is 'HOST', 'HOST slots=N' or 'HOST:N'."
            ) from None
        if earlier := hosts.get(host.name.lower()):
            host = Host(earlier.login, (earlier.slots or 1) + (host.slots or 1))
        hosts[host.name.lower()] = host
    if not hosts:
        raise ClusterError(f"{path}: names no host.")
    return list(hosts.values())


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ClusterError(f"{path}: can't be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ClusterError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Host names are ASCII, so a comment's encoding does not matter.
    return data.decode("utf-16" if wide else "utf-8", errors="replace")


def _parse(entry: str, place: str) -> Host:
    login, *words = re.sub(r" ?= ?", "=", " ".join(entry.split())).split()
    if counted := re.fullmatch(r"([^:]+|\[.+\]):([^:]*)", login):
        login, words = counted[1], [f"slots={counted[2]}", *words]

    settings: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower().replace("-", "_")
        if not equals or key not in (*_SLOT_KEYS, *_USER_KEYS, *_UNUSED_KEYS):
            raise ValueError(f"{word[:40]!r} is not a setting of a host")
        if key in settings:
            raise ValueError(f"{key} is given twice")
        if key in _SLOT_KEYS and not (
            re.fullmatch(r"[0-9]{1,9}", value) and 1 <= int(value) <= MAX_SLOTS
        ):
            raise ValueError(f"{key} must be a whole number from 1 to {MAX_SLOTS}")
        if key in _USER_KEYS:
            login = f"{value}@{login}"
        if key in _UNUSED_KEYS:
            print(f"warning: {place}: {key} is not used.", file=sys.stderr)
        settings[key] = value

    if not _NAME.fullmatch(login):
        try:
            login = str(ipaddress.IPv6Address(login.strip("[]").replace("%", " ")))
        except ValueError:
            raise ValueError(f"{login[:40]!r} is not a host's name or address") from None
    return Host(login, next((int(settings[key]) for key in _SLOT_KEYS if key in settings), None))
