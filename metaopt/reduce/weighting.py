"""Applies a micro-batch's weight, and the loss scale, to all of its gradient.

Backward runs on the loss as it was given, and its result joins the window's sum times the weight.
So whatever happens inside backward is what happens in one process. Only float16 is different: it
needs the loss scale in the loss, and could not bear gradients that are divided by a small weight
as they arrive from other ranks. So there the weight enters the loss too.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator

import torch

from metaopt.comm.crossing import Crossing
from metaopt.comm.group import Group
from metaopt.optim.norms import widened
from metaopt.reduce.custom_functions import weighting_custom_functions

ALMOST_NOTHING = 2.0**-50
"""Stands in for a weight of 0, by which the gradients that other ranks send can't be divided.

The loss itself is then multiplied by 0. What the model injects is left at this share of itself.
"""


class Weighting:
    """For one backward pass.

    Args:
        shared_unit: Under float16, what all data ranks divide their weights by. Otherwise `None`.
        same_batch: The ranks that read this rank's batch.
        peers: The number of data ranks with which it may exchange gradients, itself included.
    """

    def __init__(
        self,
        weight: float,
        loss_scale: float | None,
        shared_unit: float | None,
        same_batch: frozenset[int],
        peers: int,
    ) -> None:
        self.weight, self.is_in_loss = weight, shared_unit is not None
        self.unit = (weight or ALMOST_NOTHING) if shared_unit is None else shared_unit
        """The gradients join the sum times this. With 0 they are dropped."""
        self.share = weight / self.unit if self.unit else 1.0
        self.factor = self.share * (loss_scale or 1.0)
        """Multiplies the loss."""
        self.crossing = Crossing(1.0 if self.is_in_loss else self.unit, same_batch)
        self.is_part = False
        """Whether it goes on from another rank's pass, in which gradients may have crossed."""
        self._has_peers = peers > 1

    def of_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """What backward starts from."""
        if self.factor == 1:
            return loss
        return loss.to(widened(loss.dtype)) * self.factor

    @property
    def counts(self) -> bool:
        """Whether the gradients that arrive now may hold any rank's loss."""
        may_have_crossed = self.is_in_loss or self.is_part or self.crossing.has_happened
        return bool(self.unit and (self.weight or (self._has_peers and may_have_crossed)))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Around autograd."""
        in_loss = self.factor if self.is_in_loss else 1.0
        with self.crossing.applied(), contextlib.ExitStack() as stack:
            if self._has_peers or in_loss != 1:
                stack.enter_context(weighting_custom_functions(self.crossing, in_loss))
            yield


def largest_weight(weight: float, group: Group) -> float:
    """Collective. The unit under float16, with which no weight can cause an overflow."""
    if group.size == 1:
        return weight
    # The bits of floats that are not negative sort as the floats do.
    bits = group.largest(struct.unpack("q", struct.pack("d", abs(weight))))
    return float(struct.unpack("d", struct.pack("q", *bits))[0])
