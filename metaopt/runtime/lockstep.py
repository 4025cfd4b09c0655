"""Has ranks that do not generate take part in what the `generate` of the others needs of them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from metaopt.model.families.transformers_generation import generate_for_others
from metaopt.model.forward import map_tensors
from metaopt.parameters.link import Link
from metaopt.runtime.deepspeed_copies import DeepSpeedCopies
from metaopt.runtime.voters import Voters
from metaopt.topology import AXES

_WAITS = (
    "waits for the other ranks inside metaopt.generating. Where experts are split or DeepSpeed "
    "gathers weights, a rank may skip only transformers' generate, and must then leave the block."
)


class _Request(enum.IntEnum):
    """From the least urgent on. A call of the n-th generator is `GENERATE` + n."""

    LEAVE = 0
    GENERATE = 1
    RENEW = 2**30


class Lockstep:
    """Collective to make. Ranks vote before `generate`, and as they leave `generating`.

    Args:
        generators: Those whose forward passes need all ranks.
    """

    def __init__(
        self, link: Link, generators: Sequence[nn.Module], copies: DeepSpeedCopies | None
    ) -> None:
        self._voters, self._device = Voters(link, _WAITS), link.topology.collectives(*AXES).device
        self._generators, self._copies = generators, copies
        self.is_serving = False
        """Whether this rank is inside a `generate` that it has called for the others' sake."""

    def renew_copies(self) -> None:
        """Collective if the weights have changed since they were copied."""
        if self._copies is not None and not self._copies.are_current:
            self._request(_Request.RENEW)

    def announce(self, generator: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Before a call of `generate`. Collective if that needs all ranks."""
        self.renew_copies()
        if generator in self._generators:
            inputs = args[:1], {key: each for key, each in kwargs.items() if torch.is_tensor(each)}
            self._request(_Request.GENERATE + self._generators.index(generator), inputs)

    def leave(self) -> None:
        """Collective. Serve the other ranks until they leave too."""
        self._request(_Request.LEAVE)

    def _request(self, request: int, inputs: Any = None) -> None:
        """Take part in more urgent requests until it is this one's turn."""
        chosen = None
        while chosen != request:
            chosen, negated_least = self._voters.largest([request, -request])
            if chosen == _Request.RENEW:
                assert self._copies is not None
                self._copies.renew()
            elif chosen != -negated_least:
                own = map_tensors(torch.Tensor.cpu, inputs) if chosen == request else None
                borrowed = next(filter(None, self._voters.group.gather_objects(own)))
                if chosen != request:
                    self._serve(self._generators[chosen - _Request.GENERATE], borrowed)

    def _serve(self, generator: nn.Module, inputs: Any) -> None:
        self.is_serving = True
        try:
            generate_for_others(generator, map_tensors(lambda t: t.to(self._device), inputs))
        finally:
            self.is_serving = False
