"""Collectives over lists of tensors of any size and dtype, sent in bundles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from metaopt.comm.group import Group
from metaopt.comm.layout import pack

BUNDLE_BYTES = 32 << 20


def broadcast_tensors(group: Group, tensors: Sequence[torch.Tensor]) -> None:
    """Collective. Copy the first rank's tensors to the others."""
    plain = [inner for tensor in tensors for inner in _plain_tensors(tensor)]
    # As bytes, because backends don't take every dtype.
    _in_bundles(group, plain, lambda flat: group.broadcast(flat.view(torch.uint8)))


def sum_tensors(group: Group, tensors: Sequence[torch.Tensor]) -> None:
    """Collective. Replace each tensor with its sum over ranks."""
    _in_bundles(group, tensors, group.all_reduce)


def average_tensors(group: Group, tensors: Sequence[torch.Tensor]) -> None:
    """Collective. Replace each tensor with its mean over ranks."""
    _in_bundles(group, tensors, lambda flat: group.all_reduce(flat).div_(group.size))


def gather_tensors(group: Group, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Collective. For each flat tensor, one with a row from each rank."""
    gathered: dict[int, torch.Tensor] = {}
    for run in pack([t.nbytes for t in tensors], [t.dtype for t in tensors], BUNDLE_BYTES):
        sizes = [len(tensors[index]) for index in run]
        rows = tensors[run[0]].new_empty(group.size, sum(sizes))
        torch.cat([tensors[index] for index in run], out=rows[group.rank])
        group.gather_rows(rows)
        gathered |= dict(zip(run, rows.split(sizes, dim=1), strict=True))
    return [gathered[index] for index in range(len(tensors))]


def average_buffers(group: Group, buffers: Iterable[torch.Tensor]) -> None:
    """Collective. Floating buffers become their mean over ranks, others the first rank's."""

    def average(flat: torch.Tensor) -> None:
        local = flat.clone()
        group.broadcast(flat.view(torch.uint8))
        if flat.is_floating_point():
            # A mean of differences leaves a constant exactly as it is, be it a mask of -inf.
            wide = torch.promote_types(flat.dtype, torch.float32)
            difference = torch.where(local == flat, 0, local.to(wide) - flat.to(wide))
            flat.copy_(flat + group.all_reduce(difference) / group.size)

    _in_bundles(group, list(buffers), average)


def mean_of_rows(rows: torch.Tensor) -> torch.Tensor:
    """What `average_buffers` gives, from a row for each rank."""
    if not rows.is_floating_point():
        return rows[0]
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return wide[0] + torch.where(rows == rows[0], 0, wide - wide[0]).mean(0)


def _plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A subclass, such as a quantised weight, travels as the tensors of which it is made."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for key in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, key), torch.Tensor):
            yield from _plain_tensors(inner)


def _in_bundles(
    group: Group,
    tensors: Sequence[torch.Tensor],
    collective: Callable[[torch.Tensor], object],
) -> None:
    if group.size == 1:
        return
    with torch.inference_mode():
        for bundle in _bundles([tensor for tensor in tensors if tensor.numel()]):
            flat = torch.cat([tensor.reshape(-1).to(group.device) for tensor in bundle])
            collective(flat)
            for tensor, value in zip(bundle, flat.split([t.numel() for t in bundle]), strict=True):
                # Through `.data`, since a graph that saved the tensor may not have run yet.
                _unexpanded(tensor.data).copy_(_unexpanded(value.view(tensor.shape), like=tensor))


def _bundles(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    for run in pack([t.nbytes for t in tensors], [t.dtype for t in tensors], BUNDLE_BYTES):
        yield [tensors[index] for index in run]


def _unexpanded(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """torch refuses to write to an expanded tensor, so take one row of each repeated dimension."""
    strides = (tensor if like is None else like).stride()
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]
