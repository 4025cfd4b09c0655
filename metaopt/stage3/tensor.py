"""The tensors that stand for a share: each operation on them sees the whole parameter.

They work below autograd, which so knows the parameter itself as the leaf, runs its hooks, and
saves it for backward at no cost in memory.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from metaopt import compat, torch_private
from metaopt.cluster import lone_saves
from metaopt.errors import MetaoptError
from metaopt.model.hollow import View, lazy_views, on_meta, one_at_a_time
from metaopt.model.split.parameter import BehavesAsWhole
from metaopt.model.split.whole import WholeTensor
from metaopt.parameters.placement import is_dtensor, is_sharded, local_tensor
from metaopt.stage3.gatherer import Gatherer
from metaopt.stage3.share import Share

aten = torch.ops.aten

_POINTWISE_TOO = {aten.copy_, aten.fill_, aten.zero_}


class _Absent:
    """Hides an attribute of a base class."""

    def __get__(self, *_: object) -> Any:
        raise AttributeError


class LazyTensor(torch_private.HollowTensor):
    """A sharded parameter, or a view of one. Using it is collective."""

    metaopt_share: Share
    _gatherer: Gatherer
    _view: View | None = None
    _with_unit = False
    """Whether it stays lazy inside forward, where its whole unit is then gathered with it."""

    # Or `Module.to` would swap the parameter for a copy, and `torch.compile` would trace into it.
    __tensor_flatten__: ClassVar[Any] = _Absent()

    def _like(self, tensor: LazyTensor, view: View | None) -> LazyTensor:
        """Have `tensor` stand for the same share."""
        tensor.metaopt_share, tensor._gatherer = self.metaopt_share, self._gatherer
        tensor._view, tensor._with_unit = view, self._with_unit
        self.metaopt_share.aliases[id(tensor)] = tensor
        return tensor

    def _alias(self) -> LazyTensor:
        return self._like(type(self)(self), self._view)

    def _alias_in_forward(self) -> LazyTensor:
        alias = self._like(LazyTensor(self), None)
        alias._with_unit = True
        return alias

    def _values_in(self, whole: torch.Tensor) -> torch.Tensor:
        values = self.metaopt_share.dressed(whole, behaves_as_whole=False)
        return values if self._view is None else self._view(values)

    def _refuse_change(self, change: str) -> MetaoptError:
        return MetaoptError(
            f"{self.metaopt_share.name} is sharded, so {change}. Resize, cast and move a model "
            "before compose. For a trained one, write it with metaopt.save_pretrained and load it "
            "anew. Values can be edited in place, or inside metaopt.gathered(model)."
        )

    @property
    @torch_private.never_compiled
    def data(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return self._alias()

    @data.setter
    @torch_private.never_compiled
    def data(self, value: torch.Tensor) -> None:
        share = self.metaopt_share
        if getattr(value, "metaopt_share", None) is share and value._view is self._view:  # type: ignore[attr-defined]
            return
        if self._view or (value.shape, value.dtype) != (self.shape, self.dtype):
            found = f"{value.dtype} of shape {tuple(value.shape)}"
            raise self._refuse_change(f"its .data can't become {found}")
        if aliases := [alias for alias in share.aliases.values() if alias is not self]:
            earlier = share.copy()  # In one process, they would go on viewing the old values.
            for alias in aliases:
                alias._move_to(earlier)
        self.data.copy_(value.detach())

    def _move_to(self, share: Share) -> None:
        share.aliases[id(self)] = self.metaopt_share.aliases.pop(id(self))
        self.metaopt_share = share

    def full_tensor(self, **_: Any) -> torch.Tensor:
        return self.clone().full_tensor().as_subclass(torch.Tensor)  # type: ignore[attr-defined, no-any-return]

    def tolist(self) -> Any:
        return self.detach().full_tensor().tolist()  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so an edit would be lost.
        return array

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else format(repr(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        kind = "a view of " if self._view else ""
        return f"<{kind}the sharded {self.metaopt_share.name}, {self.dtype} {tuple(self.shape)}>"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().full_tensor().requires_grad_(self.requires_grad)  # type: ignore[attr-defined, no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise MetaoptError(
            f"{self.metaopt_share.name} is sharded, and can't be pickled. Use metaopt.save, "
            "metaopt.save_pretrained or metaopt.full_state_dict."
        )

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, packet = kwargs or {}, args[0] if args else None, op.overloadpacket
        if op is aten._to_copy.default and args[0]._with_unit and args[0]._view is None:
            share = args[0].metaopt_share
            if share.cast and share.cast == kwargs.get("dtype"):
                return op(args[0]._gatherer.whole(share, with_unit=True, casts=True), **kwargs)
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # Inference mode leaves this to us.
        if packet.__name__.startswith("_foreach_") and len(args[0]) > 1:
            return one_at_a_time(op, args, kwargs)
        if isinstance(first, LazyTensor):
            if torch.Tag.inplace_view in op.tags:
                raise first._refuse_change(f"{packet.__name__} can't change its shape or memory")
            if op.is_view and packet not in (aten._conj, aten._neg_view):
                with torch.inference_mode(False):
                    return _views(op, first, args, kwargs)
            if packet in torch_private.READ_NO_VALUES:
                kwargs = kwargs | {"device": kwargs.get("device") or first.device}
                return op(on_meta(first), *args[1:], **kwargs)
        tensors = torch_private.tensor_leaves((args, kwargs))
        for tensor in tensors:
            if isinstance(tensor, LazyTensor) and tensor._with_unit:
                tensor._gatherer.casts.note_use(tensor.metaopt_share, tensor.metaopt_share.dtype)
        targets = torch_private.written_by(op, args, kwargs)
        written = [tensor for tensor in targets if isinstance(tensor, LazyTensor)]
        if len(written) == 1 and _edit_share(op, written[0], tensors, args, kwargs):
            return None if isinstance(first, list) else written[0]
        return _run_on_wholes(op, written, tensors, args, kwargs)


class ShardedTensor(LazyTensor, compat.dtensor_base()):  # type: ignore[misc]
    """One whose share is rows. As for a DTensor, `to_local` and torch's checkpoints work."""

    __new__ = DTensor.__new__  # type: ignore[assignment]

    def _alias(self) -> LazyTensor:
        make = torch_private.dtensor_maker(type(self), self)
        return self._like(make(self.metaopt_share.local), None)

    def _move_to(self, share: Share) -> None:
        super()._move_to(share)
        torch_private.set_local_tensor(self, share.local)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        """Of the share alone, as a plain DTensor. So rank 0 alone may copy a state dict."""
        local = self.metaopt_share.local.clone()
        return torch_private.dtensor_maker(DTensor, self)(local).requires_grad_(self.requires_grad)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        lone_saves.note_save()
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class _AlsoSplit(BehavesAsWhole):
    """One that the tensor or the expert axis has split, before stage 3 has sharded its part."""

    metaopt_share: Share

    @property
    def split_axis(self) -> Any:  # type: ignore[override]
        return self.metaopt_share.split_axis

    def as_dtensor(self) -> Any:
        return self.clone()  # type: ignore[attr-defined]


class SplitLazyTensor(_AlsoSplit, LazyTensor):
    pass


class SplitShardedTensor(_AlsoSplit, ShardedTensor):
    pass


def _refuse_plain_alias(target: torch.Tensor, source: torch.Tensor) -> None:
    if isinstance(source, LazyTensor) and not isinstance(target, LazyTensor):
        raise MetaoptError(
            f"{source.metaopt_share.name} is sharded, so another tensor's .data can't share its "
            "memory. Assign a clone of it, or use copy_."
        )


_DATA_CHECK = torch_private.check_data_assignments(_refuse_plain_alias)


def _views(op: Any, base: LazyTensor, args: Any, kwargs: Any) -> Any:
    """They are lazy too, so they see later updates, and an edit through one holds."""
    if op.overloadpacket in (aten.detach, aten.alias):
        return base._alias()

    def lazy(like: torch.Tensor, view: View) -> LazyTensor:
        return base._like(LazyTensor(like, base.device), view)

    return lazy_views(op, base._view, args, kwargs, lazy)


def _edit_share(
    op: Any, target: LazyTensor, tensors: list[torch.Tensor], args: Any, kwargs: Any
) -> bool:
    """Make an edit that needs no other rank's elements, if this is one."""
    share, name = target.metaopt_share, op.overloadpacket.__name__
    is_pointwise = torch.Tag.pointwise in op.tags or op.overloadpacket in _POINTWISE_TOO
    if target._view or share.pinned is not None or not (is_pointwise or "_foreach_" in name):
        return False
    parts: dict[int, torch.Tensor] = {}
    for tensor in tensors:
        if isinstance(tensor, LazyTensor):
            other = tensor.metaopt_share
            is_alike = (other.placement, other.owner is None) == (share.placement, True)
            if tensor._view or other.pinned is not None or not (is_alike or other is share):
                return False
            parts[id(tensor)] = other.values
        elif is_dtensor(tensor):
            if not is_sharded(tensor) or local_tensor(tensor).shape != share.values.shape:
                return False
            parts[id(tensor)] = local_tensor(tensor)
        elif tensor.ndim:
            part = share.placement.cut(tensor.expand(target.shape), share.placement.stored)
            parts[id(tensor)] = part.view(share.values.shape)
    args, kwargs = torch_private.map_leaves(lambda leaf: parts.get(id(leaf), leaf), (args, kwargs))
    op(*args, **kwargs)
    target._gatherer.note_edit(share)
    return True


def _run_on_wholes(
    op: Any, written: list[LazyTensor], tensors: list[torch.Tensor], args: Any, kwargs: Any
) -> Any:
    lazy = [tensor for tensor in tensors if isinstance(tensor, LazyTensor)]
    wholes: dict[Share, torch.Tensor] = {}
    for tensor in lazy:
        if (share := tensor.metaopt_share) not in wholes:
            wholes[share] = tensor._gatherer.whole(share, tensor._with_unit)
    values = {id(tensor): tensor._values_in(wholes[tensor.metaopt_share]) for tensor in lazy}
    args, kwargs = torch_private.map_leaves(lambda leaf: values.get(id(leaf), leaf), (args, kwargs))
    result = op(*args, **kwargs)

    for tensor in written:
        share = tensor.metaopt_share
        share.values.copy_(share.own_part(wholes[share]))
        tensor._gatherer.note_edit(share, wholes[share])
    originals = {id(values[id(tensor)]): tensor for tensor in written}
    is_of_weights_alone = len(lazy) == len(tensors) and not (written or lazy[0]._with_unit)

    def finish(leaf: Any) -> Any:
        if is_of_weights_alone and type(leaf) is torch.Tensor:
            return leaf.as_subclass(WholeTensor)
        return originals.get(id(leaf), leaf)

    return torch_private.map_leaves(finish, result)
