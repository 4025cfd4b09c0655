"""Which replica of an elastic job this job is."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from metaopt.errors import ClusterError
from metaopt.options.environment import whole_number
from metaopt.options.job_key import JobKey, key_in

REPLICA, REPLICAS, LIGHTHOUSE = "METAOPT_REPLICA", "METAOPT_REPLICAS", "METAOPT_LIGHTHOUSE"
JOINED = "METAOPT_JOINED"
"""A file that a replica makes once it has joined, for the launcher that watches it."""
MOST_REPLICAS = 1024

_ADDRESS = re.compile(r"(?:http://)?(\[[0-9a-fA-F:.]+\]|\w[\w.-]*):([0-9]{1,5})/?", re.ASCII)


class Seat(NamedTuple):
    replica: int
    replicas: int
    lighthouse: str
    """As HOST:PORT."""
    key: JobKey


def seat_in(environment: Mapping[str, str]) -> Seat | None:
    values = {name: environment.get(name, "").strip() for name in (REPLICA, REPLICAS, LIGHTHOUSE)}
    if not any(values.values()):
        return None
    if missing := [name for name, value in values.items() if not value]:
        raise ClusterError(f"{missing[0]} is not set. A replica needs all of {', '.join(values)}.")
    replicas = whole_number(REPLICAS, values[REPLICAS], 1, MOST_REPLICAS)
    replica = whole_number(REPLICA, values[REPLICA], 0, replicas - 1)
    lighthouse = checked_address(LIGHTHOUSE, values[LIGHTHOUSE])
    return Seat(replica, replicas, lighthouse, JobKey(key_in(environment)))


def checked_address(name: str, text: str) -> str:
    if not ((parts := _ADDRESS.fullmatch(text)) and int(parts[2]) < 2**16):
        raise ClusterError(f"{name} must be HOST:PORT, but is {text!r:.80}.")
    return f"{parts[1]}:{parts[2]}"
