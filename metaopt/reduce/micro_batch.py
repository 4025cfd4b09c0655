"""One micro-batch's gradients, on their way from `.grad` into the window's sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import torch

from metaopt.parameters.placement import is_dtensor, local_tensor, share_of
from metaopt.parameters.table import Param
from metaopt.reduce.weighting import Weighting

WAITS = (
    "needs the other ranks for the mean gradient, in a backward pass or a read of .grad. They must "
    "run that too, or call step(), before any other collective. Put a backward pass that only some "
    "ranks run inside model.no_sync()."
)
"""Completes "Rank 0 ..." if the ranks wait for each other in different places."""


class Codec(Protocol):
    """Makes a flat run of gradients smaller for its way to another rank."""

    def encode(self, values: torch.Tensor) -> torch.Tensor: ...

    def decode(self, message: torch.Tensor, numel: int) -> torch.Tensor: ...


@dataclass(frozen=True)
class Compression:
    """What the member of the `compression` tier wants for this window."""

    codec: Codec | None = None
    reduce: Callable[[Mapping[Param, torch.Tensor]], None] | None = None
    """Takes the place of the reduction: it turns a rank's gradients into their mean, in place."""


@dataclass(frozen=True)
class Schedule:
    """What the stack says of the coming micro-batch."""

    loss_scale: float | None
    is_last: bool
    """Whether `step` is expected to close the window."""
    compression: Compression
    factor: float = 1.0
    """What the stack will multiply the window's gradient by, if this micro-batch closes it."""


@dataclass(eq=False)
class MicroBatch:
    schedule: Schedule
    weighting: Weighting
    earlier_weight: float
    """That of this rank's earlier micro-batches in the window."""
    used: set[Param]
    """The parameters that have a gradient in the window's sum."""
    received: set[Param] = field(default_factory=set)
    """Those whose `.grad` this micro-batch has emptied."""
    in_backward: bool = False
    """Whether autograd is running."""
    is_plain: bool = False
    """Whether that is for a plain `loss.backward()`."""
    may_send: bool = True
    """If false, its gradients wait in their buckets for the next round."""
    has_begun: bool = False
    """Whether autograd has delivered a gradient."""

    @property
    def weight(self) -> float:
        return self.weighting.weight

    @property
    def unit(self) -> float:
        """The gradients join the sum times this."""
        return self.weighting.unit

    def take(self, params: Iterable[Param]) -> dict[Param, torch.Tensor]:
        """Empty the `.grad` of these. Returns the local gradients that count."""
        gradients = {}
        for param in params:
            if param.trainable and (gradient := param.tensor.grad) is not None:
                param.tensor.grad = None
                if (counted := self.count(param, _local(param, gradient))) is not None:
                    gradients[param] = counted
        return gradients

    def count(self, param: Param, gradient: torch.Tensor) -> torch.Tensor | None:
        """Note a gradient's arrival, and return what of it is to be added, if anything."""
        self.received.add(param)
        if not self.weighting.counts:
            return None
        if not self.weight:
            # This rank's own loss gave 0, or NaN. Anything else came from other ranks' losses.
            gradient = gradient.nan_to_num(0.0, math.inf, -math.inf)
            if not gradient.any():
                return None
        self.used.add(param)
        return gradient


def _local(param: Param, gradient: Any) -> torch.Tensor:
    if not is_dtensor(gradient):
        return gradient.to_dense() if gradient.is_sparse else gradient  # type: ignore[no-any-return]
    # torch's own parallel styles leave the gradient of a replicated parameter as partial sums.
    share, tensor = share_of(param.tensor), cast(Any, param.tensor)
    if gradient.placements != (wanted := share.tensor_axis[1] if share else tensor.placements):
        gradient = gradient.redistribute(placements=wanted)
    return local_tensor(gradient)
