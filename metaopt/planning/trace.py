"""What a rehearsed rank has done, in order: its kernels, its collectives and its waits."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from metaopt.comm.rehearsal import Collective, Wait


class Kernel(NamedTuple):
    """One call of an aten operation."""

    name: str
    """Such as `"addmm"` or `"_foreach_mul_"`."""
    kind: Literal["product", "attention", "other", "view"]
    """Convolutions are products. A view, like an allocation, takes only the host's time."""
    operations: float = 0.0
    """Floating-point operations, of products and attention alone."""
    bytes: float = 0.0
    """Read and written."""
    new_bytes: float = 0.0
    """Of the tensors that it allocates."""
    dtype: torch.dtype = torch.float32
    """Of its largest input."""
    shapes: tuple[torch.Size, ...] = ()
    """Of its tensor arguments, those in lists too."""


class Meeting(NamedTuple):
    """A rank of a pipeline exchanges these messages, and waits until all of them have arrived."""

    sends: Mapping[Hashable, Sequence[Collective]]
    receives: Sequence[Hashable]


Event = Kernel | Collective | Wait | Meeting

Phase = Literal["forward", "backward", "last forward", "last backward", "update"]
"""The last micro-batch of a window differs from the others, since it reduces the gradients."""

Trace = Mapping[Phase, Sequence[Event]]
"""One window, in which a single micro-batch stands for all those before the last.

A pipeline mixes its passes, so all that it does for a batch counts as forward.
"""
