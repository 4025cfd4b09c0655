"""Every rank of a pipeline has all buffers, and only the stage that uses one changes it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from metaopt import torch_private
from metaopt.plugin import Group, persistent_buffers, shared_buffers

_LARGEST_COUNTER = 2**14
"""A buffer that is not persistent and has more elements is a cache, such as a mask."""


class Buffers:
    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group, self._persistent = group, set(persistent_buffers(model))
        self._places = {
            name: (torch_private.tensor_tables(model.get_submodule(module))[1], key)
            for name, buffer in shared_buffers(model).items()
            if name in self._persistent or buffer.numel() <= _LARGEST_COUNTER
            for module, _, key in [name.rpartition(".")]
        }

    def now(self) -> dict[str, torch.Tensor]:
        found = {name: table.get(key) for name, (table, key) in self._places.items()}
        return {name: buffer for name, buffer in found.items() if buffer is not None}

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Afterwards they are as they were."""
        earlier = self._copies()
        try:
            yield
        finally:
            self._put(earlier)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Collective. Afterwards all ranks have what a stage has changed, such as running means."""
        earlier = self._copies()
        yield
        buffers = self.now().items()
        changed = {n: b.detach().cpu() for n, b in buffers if not b.equal(earlier.get(n, b))}
        if self._places and self._group.largest([len(changed)])[0]:
            for each in reversed(self._group.gather_objects(changed)):
                self._put(each)

    def _put(self, values: dict[str, torch.Tensor]) -> None:
        """A cache that has changed its size stays, since the module may have noted that size."""
        for name, (table, key) in self._places.items():
            if (buffer := table.get(key)) is None or name not in values:
                continue
            table[key] = buffer = buffer.detach() if buffer.grad_fn else buffer
            if buffer.shape == values[name].shape:
                buffer.data.copy_(values[name])
            elif name in self._persistent:
                buffer.data = values[name].to(buffer.device)

    def _copies(self) -> dict[str, torch.Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self.now().items()}
