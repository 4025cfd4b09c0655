"""The packings that stored state may name. Under its own, a run goes on bit for bit."""

from __future__ import annotations

from collections.abc import Sequence

from metaopt.parameters.table import Param
from metaopt.reduce.packing import Packing

UNNAMED = 1
"""The version of state that names none, and that of a reducer with no buckets."""


class FirstPacking(Packing):
    """It has neither smaller buckets for small models nor alignment."""

    version = 1
    aligned = False

    def bucket_bytes(self, params: Sequence[Param], limit: int, stage: int) -> int:
        return limit


PACKINGS = {each.version: each for each in (FirstPacking(), Packing())}


def version_of(packing: Packing | None) -> int:
    return UNNAMED if packing is None else packing.version
