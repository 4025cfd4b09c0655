"""What a stack asks of a reducer, and what each kind of reducer can do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from metaopt.parameters.master_weights import HalfWeights

BUCKET_MB = 16.0


def bucket_bytes_for(total: int, limit: int, stage: int) -> int:
    """The size of the buckets for `total` bytes of parameters.

    Under sharding it is an eighth, but at least 2 MiB, so that the few in transit take little
    memory beside the model. Without, all are kept anyway, and fewer messages are faster.
    """
    return min(max(total // 8, 2 * 2**20), limit) if stage else limit


@dataclass(frozen=True, kw_only=True)
class ReducerSettings:
    """How gradients and weights are stored and sent. Each member of a stack may change it."""

    stage: int = 0
    """0 shards nothing, 1 the optimizer's state, 2 the gradients too, and 3 the weights as well."""
    degree: int = 1
    """The number of ranks that divide one copy."""
    bucket_mb: float = BUCKET_MB
    """The most that a bucket of gradients holds."""
    keep_whole: bool = False
    """Whether each tensor has one owner, and is never cut."""
    offload: bool = False
    """Whether optimizer state lives in host memory."""
    overlap_gather: bool = False
    """At stages 1 and 2, whether new weights travel during the next forward pass."""
    wrap: Sequence[str] = ()
    """At stage 3, the modules to gather as one block."""
    reshard_after_forward: bool = True
    """At stage 3, whether a block's weights are freed between forward and backward."""
    keep_gathered: float = 0.0
    """At stage 3, the share of blocks that stay gathered through a window."""
    reduce_dtype: torch.dtype | None = None
    """A half-precision dtype in which all gradients are sent."""
    half_weights: HalfWeights | None = None
    """Set if the weights are to be stored in half precision."""

    def units_kept(self, units: int) -> int:
        """How many of so many units, which stage 3 gathers one at a time, stay gathered."""
        return int(self.keep_gathered * units + 1e-9)

    def to_deepspeed(self) -> dict[str, object]:
        """The same for ZeRO, which counts buckets in elements."""
        elements = max(int(self.bucket_mb * 2**20) // 8 * 2, 2)
        return {"stage": self.stage, "reduce_bucket_size": elements}


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What the reducers of one `strategy.engine` can do. Members ask this, not for its name."""

    name: str
    """For messages."""
    remedy: str = ""
    """What to tell a user who needs something that it lacks."""
    subgroups: bool = True
    """Whether it can reduce or shard over fewer than all ranks."""
    half_weights: bool = True
    """Whether weights may be stored in half precision."""
    compression: bool = True
    """Whether a member may change how gradients are sent."""
    whole_tensors: bool = True
    """Whether it can shard without cutting through tensors."""
    chosen_blocks: bool = True
    """Whether `wrap`, `overlap_gather` and the options for when to gather have an effect."""
    nonfinite_gradients: bool = True
    """Whether a sharded gradient that holds inf or NaN reaches the stack."""


CAPABILITIES = {
    "native": Capabilities(name="the native engine"),
    "deepspeed": Capabilities(
        name="DeepSpeed",
        remedy="Use engine='native'.",
        subgroups=False,
        half_weights=False,
        compression=False,
        whole_tensors=False,
        chosen_blocks=False,
        nonfinite_gradients=False,
    ),
}
