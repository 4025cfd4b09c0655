"""Ranks that split one model must give it the same inputs, and draw the same random numbers."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from metaopt.cluster.generators import restore_torch_generators, torch_generator_states
from metaopt.comm.group import Group
from metaopt.errors import ClusterError, MetaoptError
from metaopt.model.forward import WrappedForward, entry_points, tensors_in
from metaopt.parameters.drift import checksum
from metaopt.torch_private import pausing_compiler, resuming_compiler


class SameBatch:
    """Has every call of the model compare its inputs over `group`."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.group, self._is_checked = group, False
        for entry in entry_points(model) if group.size > 1 else ():
            _CheckedForward(entry, self)

    @contextlib.contextmanager
    def checked(self, module: nn.Module, args: Any, kwargs: Any) -> Iterator[None]:
        """Collective. Calls of the model inside are not compared again."""
        was_checked = self._is_checked
        if self.group.size > 1 and not was_checked:
            self._compare(module, args, kwargs)
        self._is_checked = True
        try:
            yield
        finally:
            self._is_checked = was_checked

    def _compare(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Collective. Generators that differ all take the state of the first rank's."""
        group, tensors = self.group, tensors_in((args, dict(sorted(kwargs.items()))))
        inputs = [(t.shape, t.dtype, checksum(t)) for t in tensors if _is_ordinary(t)]
        states = torch_generator_states(group.device)
        digests = [
            zlib.crc32(repr([inputs, module.training]).encode()),
            sum(zlib.crc32(state.numpy().data) for state in states.values() if state is not None),
        ]
        batch, draws, *negated = group.largest([*digests, *(-digest for digest in digests)])
        if batch != -negated[0]:
            raise ClusterError(
                f"Ranks {list(group.ranks)} split one model, so they must give it the same batch, "
                "but their inputs differ. Split the data by optimizer.topology.data_rank and "
                "data_size, as cluster.sampler does, and augment it with the same seed."
            )
        if draws != -negated[1]:
            restore_torch_generators(group.gather_objects(states)[0], group.device)


class _CheckedForward(WrappedForward):
    slot, toggle = "check", "same batch"

    def __init__(self, module: nn.Module, same_batch: SameBatch) -> None:
        super().__init__(module)
        self.same_batch = same_batch

    def __reduce__(self) -> NoReturn:
        raise MetaoptError("A split model can't be pickled or copied. Use metaopt.full_state_dict.")

    @pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.same_batch.checked(self.module, args, kwargs):
            return resuming_compiler(self.__wrapped__, args, kwargs)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
