"""Ranks that split one model must give it the same inputs, and draw the same random numbers."""

from __future__ import annotations

import zlib
from typing import Any, NoReturn

import torch
from torch import nn

from metaopt.cluster.generators import restore_torch_generators, torch_generator_states
from metaopt.comm.group import Group
from metaopt.errors import ClusterError, MetaoptError
from metaopt.model.forward import WrappedForward, entry_points, tensors_in
from metaopt.parameters.drift import checksum


def require_same_batch(model: nn.Module, group: Group) -> None:
    for entry in entry_points(model) if group.size > 1 else ():
        _SameBatch(entry, group)


class _SameBatch(WrappedForward):
    def __init__(self, module: nn.Module, group: Group) -> None:
        super().__init__(module)
        self.group = group

    def __reduce__(self) -> NoReturn:
        raise MetaoptError("A split model can't be pickled or copied. Use metaopt.full_state_dict.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._compare(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _compare(self, args: Any, kwargs: Any) -> None:
        """Collective. Generators that differ all take the state of the first rank's."""
        group, tensors = self.group, tensors_in((args, dict(sorted(kwargs.items()))))
        inputs = [(t.shape, t.dtype, checksum(t)) for t in tensors if _is_ordinary(t)]
        states = torch_generator_states(group.device)
        digests = [
            zlib.crc32(repr([inputs, self.module.training]).encode()),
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


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
