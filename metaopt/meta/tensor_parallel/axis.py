"""What the split layers of one model share: their ranks, and the way activations move among them.

A *region* runs from a colwise layer to its rowwise partner. In it each rank has other features.
"""

from __future__ import annotations

import collections
import zlib
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor, Shard

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.plugin import Topology, autograd

SEQUENCE = 1
"""The dimension of an activation that `sequence_parallel` splits."""

_REMEMBERED = 4096
"""Generator states are kept for this many regions, in case `recompute` runs a part of one again."""


class TensorAxis:
    def __init__(self, topology: Topology, dims: Mapping[Any, int]) -> None:
        self.dims = dict(dims)
        """The dimension along which each parameter is to be split, while layers are set up."""
        self.group, self.mesh = topology.collectives("tensor"), topology.mesh["tensor"]
        self.opened_by: str | None = None
        """The colwise layer whose region is open."""
        self.sequence_length = 0
        device = self.group.device
        self._generator = (
            torch.cuda.default_generators[device.index or 0]
            if device.type == "cuda"
            else torch.default_generator
        )
        self._shared_states: collections.OrderedDict[int, torch.Tensor] = collections.OrderedDict()
        self._last_input: tuple[torch.Tensor, object, torch.Tensor] | None = None

    def __reduce__(self) -> NoReturn:
        raise MetaoptError(
            "A model under tensor_parallel can't be pickled or copied. Use metaopt.full_state_dict."
        )

    # Activations

    def shared_input(self, x: torch.Tensor) -> torch.Tensor:
        """The whole of `x`, for each rank to use in its own way.

        Layers that take the same tensor in turn, as query, key and value do, share one exchange.
        """
        key = (torch.is_grad_enabled(), torch.is_inference(x) or torch_private.version(x))
        if self._last_input and self._last_input[0] is x and self._last_input[1] == key:
            return self._last_input[2]
        if isinstance(x, DTensor):
            sizes = self._sizes(x.shape[SEQUENCE])
            whole = autograd.all_gather(
                self.local(x), self.group, SEQUENCE, sizes, replicated=False
            )
        else:
            whole = autograd.sum_gradient(x, self.group)
        self._last_input = (x, key, whole)
        return whole

    def local(self, x: DTensor) -> torch.Tensor:
        """This rank's part of the sequence."""
        if x.placements != (Shard(SEQUENCE),):
            x = x.redistribute(placements=[Shard(SEQUENCE)])
        return x.to_local()

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        """A plain tensor that is the same on all ranks."""
        if not isinstance(x, DTensor) or isinstance(x, torch.nn.Parameter):
            return x
        if x.placements != (Shard(SEQUENCE),):
            return x.full_tensor()
        sizes = self._sizes(x.shape[SEQUENCE])
        return autograd.all_gather(x.to_local(), self.group, SEQUENCE, sizes, replicated=True)

    def scatter(self, x: torch.Tensor, replicated: bool) -> DTensor:
        """Split the sequence of a `replicated` tensor, or else of the sum of the ranks' tensors."""
        sizes = self._sizes(x.shape[SEQUENCE])
        local = autograd.scatter(x, self.group, SEQUENCE, sizes, replicated=replicated)
        return self.from_local(local, x.shape[SEQUENCE])

    def from_local(self, local: torch.Tensor, length: int) -> DTensor:
        whole = torch.empty(local.shape[0], length, *local.shape[2:], device="meta")
        return DTensor.from_local(
            local.contiguous(),
            self.mesh,
            [Shard(SEQUENCE)],
            shape=whole.shape,
            stride=whole.stride(),
        )

    def _sizes(self, length: int) -> list[int]:
        step = -(-length // self.group.size)
        return [len(range(length)[r * step : (r + 1) * step]) for r in range(self.group.size)]

    # Random numbers

    def enter(self, name: str, training: bool) -> None:
        """Open a region. Dropout draws other numbers on each rank until it is left."""
        self.opened_by = name
        generator = self._generator
        if training and generator.initial_seed() not in self._shared_states:
            state = generator.get_state()
            seed = 1 << 62 | zlib.crc32(state.numpy().data, self.group.rank)
            self._shared_states[seed] = state
            self._shared_states.move_to_end(seed)
            if len(self._shared_states) > _REMEMBERED:
                self._shared_states.popitem(last=False)
            generator.manual_seed(seed)

    def leave(self) -> None:
        """Go back to the numbers that all ranks draw alike."""
        self.opened_by = self._last_input = None
        generator = self._generator
        if (shared := self._shared_states.get(seed := generator.initial_seed())) is not None:
            has_drawn = not torch.equal(
                generator.get_state(), generator.manual_seed(seed).get_state()
            )
            generator.set_state(shared)
            if has_drawn:  # Or the next region would draw the same numbers.
                torch.rand((), device=self.group.device)
