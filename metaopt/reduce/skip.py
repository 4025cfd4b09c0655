"""A decision to skip an update, which the device may know before the host does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from metaopt.comm.readback import Readback
from metaopt.parameters.shard import Shard


class Skip:
    """The conditions on which one update depends, from the outside of the stack in."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.reason: str | None = None
        """That of the first condition that the host has found to be false."""
        self._shards = shards
        self._conditions: list[tuple[torch.Tensor, Readback, str]] = []
        """Those on the device, until the host has found them all to be true."""
        self._states: dict[Shard, dict[str, Any]] = {}

    @property
    def is_possible(self) -> bool:
        """Whether a condition on the device is false, or may turn out to be."""
        return bool(self._conditions)

    def unless(self, condition: torch.Tensor, reason: str, wait: bool) -> None:
        if not wait:
            self._conditions.append((condition.reshape(()), Readback(condition), reason))
        elif not condition.item():
            self.reason = reason

    def flag(self) -> torch.Tensor | None:
        """As fused kernels take it: 1 in float32 if they must change nothing, and else 0.

        The host goes on to count and to make state, so `wait` puts back what the shards have now.
        """
        if not self._conditions:
            return None
        self._states = self._states or {shard: dict(shard.state) for shard in self._shards}
        conditions = [condition for condition, _, _ in self._conditions]
        return functools.reduce(torch.logical_and, conditions).logical_not().float()

    def wait(self) -> str | None:
        """Read the conditions, and return the reason if one of them is false."""
        failed = (why for _, readback, why in self._conditions if not readback.wait().item())
        self.reason = self.reason or next(failed, None)
        states, self._states = self._states, {}
        if self.reason is None:
            self._conditions.clear()
            return None
        for shard, state in states.items():
            shard.state.clear()
            shard.state.update(state)
            if not state:
                del shard.param.optimizer.state[shard.param.tensor]
        return self.reason
