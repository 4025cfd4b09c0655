"""The rule that puts parameters in buckets, and so decides a rank's shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from metaopt.parameters.table import Param
from metaopt.reduce.settings import bucket_bytes_for


@dataclass(frozen=True)
class Packing:
    """A load may hand a reducer another one: that under which the state was saved."""

    version = 2
    """Names it in saved state. A change to the rule needs a new one."""
    aligned = True
    """Whether large shards start on the boundaries that fused kernels need."""

    def bucket_bytes(self, params: Sequence[Param], limit: int, stage: int) -> int:
        total = sum(param.numel * param.tensor.dtype.itemsize for param in params)
        return bucket_bytes_for(total, limit, stage)
