"""Where autograd would save a weight for backward, it saves a way to gather it again.

So backward gathers a weight just when it needs it, by whichever way it enters the block.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from metaopt import torch_private
from metaopt.comm.rehearsal import is_rehearsal
from metaopt.model.saved import keep_saved, modified
from metaopt.parameters.drift import checksum
from metaopt.parameters.placement import is_dtensor
from metaopt.stage3.tensor import LazyTensor

Wholes = Mapping[LazyTensor, torch.Tensor]


def saving_no_weights(wholes: Wholes, stand_ins: Wholes) -> Any:
    """Covers views of these weights, and of casts of the trained ones, such as autocast makes."""
    by_storage = {torch_private.storage_identity(whole): p for p, whole in wholes.items()}
    by_edge: dict[object, LazyTensor] = {
        (t.grad_fn, t.output_nr): p for p, t in stand_ins.items() if t.grad_fn
    }
    outer_pack, outer_unpack = torch_private.saved_tensors_hooks() or keep_saved()

    def weight_behind(tensor: torch.Tensor) -> LazyTensor | None:
        if is_dtensor(tensor):
            return None
        if (parameter := by_storage.get(torch_private.storage_identity(tensor))) is not None:
            return parameter if tensor.dtype == parameter.dtype else None
        base = torch_private.base_of(tensor)
        if base.grad_fn is None or base.grad_fn.name() != "ToCopyBackward0":
            return None
        parameter = by_edge.get(base.grad_fn.next_functions[0])
        is_cast = parameter is not None and base.dtype == tensor.dtype and _is_cast(base, parameter)
        return parameter if is_cast else None

    @torch_private.never_compiled
    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if (parameter := weight_behind(tensor)) is not None:
            parameter._gatherer.casts.note_use(parameter.metaopt_share, tensor.dtype)
            return _SavedWeight(parameter, tensor)
        packed = outer_pack(tensor)
        return lambda: outer_unpack(packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, _restore)


@torch_private.never_compiled
def _restore(saved: Callable[[], torch.Tensor]) -> torch.Tensor:
    return saved()


def _is_cast(copy: torch.Tensor, parameter: LazyTensor) -> bool:
    """Whether this copy of the parameter differs from it in nothing but its dtype.

    Only values show an edit through `.data`. Reading them stops the host, so it is done once.
    """
    share = parameter.metaopt_share
    is_alike = copy.is_contiguous() and copy.device == parameter.device
    if not is_alike or torch_private.version(copy):
        return False
    if is_rehearsal():  # Its values mean nothing, and a checksum would be most of its work.
        return True
    if share.are_casts_plain is None:
        share.are_casts_plain = checksum(copy) == checksum(_values(parameter, copy.dtype))
    return share.are_casts_plain


class _SavedWeight:
    def __init__(self, parameter: LazyTensor, view: torch.Tensor) -> None:
        self._parameter, self._versions = parameter, _versions(parameter)
        self._geometry = view.shape, view.stride(), view.storage_offset()
        self._dtype, self._is_conjugate = view.dtype, view.is_conj()

    def __call__(self) -> torch.Tensor:
        parameter, share = self._parameter, self._parameter.metaopt_share
        if _versions(parameter) != self._versions:
            raise modified(share.name)
        view = _values(parameter, self._dtype).as_strided(*self._geometry)
        return view.conj() if self._is_conjugate else view


def _values(parameter: LazyTensor, dtype: torch.dtype) -> torch.Tensor:
    share = parameter.metaopt_share
    casts = share.cast in (None, dtype)
    return parameter._gatherer.whole(share, with_unit=True, casts=casts).to(dtype)


def _versions(parameter: LazyTensor) -> tuple[int, int]:
    return torch_private.version(parameter), torch_private.version(parameter.metaopt_share.local)
