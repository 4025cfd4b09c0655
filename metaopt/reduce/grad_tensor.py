"""The tensor that stands in `.grad` from a backward pass to `step`, and acts as the mean gradient.

The values lie in the reducer's buffers, and a rank may have only a part of them. Elementwise
operations and reductions to one number run on that part. Any other operation gets whole values.
"""

from __future__ import annotations

import abc
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.group import Group
from metaopt.errors import MetaoptError
from metaopt.model.hollow import View, lazy_views, on_meta, one_at_a_time
from metaopt.optim.on_device import to_device
from metaopt.parameters.drift import checksum
from metaopt.parameters.placement import is_partial, share_of
from metaopt.parameters.shard_set import ShardSet
from metaopt.parameters.table import Param
from metaopt.reduce.final_gradient import FinalGradient

aten = torch.ops.aten

_NORMS = {aten.linalg_vector_norm.default, aten.norm.Scalar, aten._foreach_norm.Scalar}
_NEUTRAL = {
    aten.sum.default: 0.0,
    aten.max.default: -math.inf,
    aten.min.default: math.inf,
    aten.any.default: 0.0,
    aten.all.default: 1.0,
}
"""Reductions that may run on parts and then on the results, and what an empty part gives."""
_ELEMENTWISE_TOO = {aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_}
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_SCALINGS = (aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar)


class GradientOwner(abc.ABC):
    """What a `GradTensor` needs of its window."""

    group: Group
    shards: ShardSet
    closed: int
    changes: list[str]
    """What the script has done to the gradient. It must be the same on all ranks."""

    @abc.abstractmethod
    def read(self) -> FinalGradient:
        """Collective, unless the gradient has been reduced already."""

    @abc.abstractmethod
    def confirm_read(self, description: str) -> None:
        """Collective. Raise on all ranks unless all are about to make this read."""


class Source:
    """The values behind a `GradTensor` and its views."""

    def __init__(self, param: Param, owner: GradientOwner, own: torch.Tensor | None = None) -> None:
        self.param, self._owner, self.window = param, weakref.ref(owner), owner.closed
        self.own = own
        """This rank's part, if these are not the values of the window's present gradient."""
        self.is_gone = self.is_zeroed = False
        self.incoming: torch.Tensor | None = None
        """What a further backward pass wants to add."""

    @property
    def owner(self) -> GradientOwner:
        owner = self._owner()
        is_over = owner is None or (self.window != owner.closed and not owner.shards.are_everything)
        if owner is None or self.is_gone or is_over:
            raise MetaoptError(
                f"This gradient of {self.param.name} was taken from .grad before a step() or "
                "zero_grad() that has freed its values. To keep a gradient, take .grad.clone()."
            )
        return owner

    def part(self, to_edit: bool = False) -> torch.Tensor:
        owner, is_zeroed, self.is_zeroed = self.owner, self.is_zeroed, False
        if self.own is not None:
            return self.own.zero_() if is_zeroed else self.own
        final = owner.read()
        if is_zeroed:
            final.zero(self.param)
            owner.changes.append(f"zeroed the gradient of {self.param.name}")
        return final.editable(self.param) if to_edit else final.values(self.param)

    def whole(self, to_edit: bool) -> torch.Tensor:
        """Collective where a rank has only a part. The result is then a copy."""
        part, shards = self.part(to_edit), self.owner.shards
        if shards.are_everything:
            return part
        self.owner.confirm_read(f"read all of the gradient of {self.param.name}")
        shard = shards.of(self.param)
        return shards.join({} if shard is None else {shard: part}, [self.param])[0].to(part.dtype)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """Of a tensor that broadcasts to the parameter's shape, what matches `part`."""
        if _is_all_of(whole) and whole.source.param is self.param:
            return whole.source.part()
        shard, weight = self.owner.shards.of(self.param), self.param.tensor
        has_same_form = (whole.shape, whole.stride()) == (weight.shape, weight.stride())
        if has_same_form and share_of(weight) is not None and share_of(whole) is share_of(weight):
            return whole.new_empty(0) if shard is None else shard.stored
        plain = _plain(whole).expand(self.param.shape)
        return plain.new_empty(0) if shard is None else shard.cut(plain)


class GradTensor(torch_private.HollowTensor):
    """A gradient, a view of one, or the result of an elementwise operation on a partial one."""

    source: Source
    view_of_source: View | None = None

    @classmethod
    def of(cls, source: Source, like: torch.Tensor, view: View | None = None) -> GradTensor:
        tensor = cls(like, source.param.tensor.device)
        tensor.source, tensor.view_of_source = source, view
        return tensor

    @property
    @torch_private.never_compiled
    def data(self) -> torch.Tensor:
        return GradTensor.of(self.source, self, self.view_of_source)

    @data.setter
    @torch_private.never_compiled
    def data(self, values: torch.Tensor) -> None:
        if values is not self:
            self.copy_(values)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so an edit would be lost.
        return array

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else format(repr(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """It shows no values, since reading them may be collective."""
        return f"<the gradient of {self.source.param.name}, {self.dtype} {tuple(self.shape)}>"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := _without_values(op, args, kwargs)) is not NotImplemented:
            return result
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # Inference mode leaves this to us.
        tensors = torch_private.tensor_leaves((args, kwargs))
        owners = {tensor.source.owner for tensor in tensors if isinstance(tensor, GradTensor)}
        listed = args[0] if args and isinstance(args[0], list) else args[:1]
        are_of_one_window = len(owners) == 1 and all(map(_is_all_of, listed))
        if (
            are_of_one_window
            and (result := _on_all(op, listed, args, kwargs)) is not NotImplemented
        ):
            return result
        is_on_lists = op.overloadpacket.__name__.startswith("_foreach_") or op is _UNSCALE
        if is_on_lists and len(listed) > 1:
            return one_at_a_time(op, args, kwargs)
        # The schemas of collectives don't say that they write.
        written = tensors if op.namespace == "c10d" else torch_private.written_by(op, args, kwargs)
        _note_change(op, written, args, kwargs)
        if _is_elementwise(op, kwargs) and (source := _leader(tensors, written)) is not None:
            return _on_part(op, source, written, args, kwargs)
        return _on_wholes(op, tensors, written, args, kwargs)


torch_private.allow_in_foreach(GradTensor)


def _is_all_of(tensor: object) -> TypeGuard[GradTensor]:
    """Whether it is a gradient, and no view of one."""
    return isinstance(tensor, GradTensor) and tensor.view_of_source is None


def _without_values(op: Any, args: Any, kwargs: Any) -> Any:
    """Operations that need no reduced gradient."""
    first = args[0] if args else None
    if op is aten._foreach_zero_.default:
        for gradient in first or ():
            gradient.zero_()
        return None
    if not isinstance(first, GradTensor):
        return NotImplemented
    source = first.source
    if op is aten.zero_.default and first.view_of_source is None:
        source.is_zeroed, source.incoming = True, None
        return first
    if op in (aten.add_.Tensor, aten.add.Tensor) and torch_private.is_accumulating_gradient():
        with torch.no_grad():
            earlier = source.incoming
            source.incoming = args[1].clone() if earlier is None else earlier + args[1]
        return first if op is aten.add_.Tensor else first.data
    if op.overloadpacket in torch_private.READ_NO_VALUES:
        kwargs = kwargs | {"device": kwargs.get("device") or first.device}
        return op(on_meta(first), *args[1:], **kwargs)
    if op.overloadpacket in (aten.detach, aten.alias):
        return first.data
    if op.is_view and op.overloadpacket not in (aten._conj, aten._neg_view):
        make = functools.partial(GradTensor.of, source)
        return lazy_views(op, first.view_of_source, args, kwargs, make)
    return NotImplemented


def _on_all(op: Any, gradients: Sequence[GradTensor], args: Any, kwargs: Any) -> Any:
    """Operations on several gradients of one window that take at most one collective."""
    sources = [gradient.source for gradient in gradients]
    owner, order = sources[0].owner, args[1] if len(args) > 1 else 2
    if (
        op in _NORMS
        and len(args) < 3
        and (order is None or order > 0)
        and not kwargs.get("keepdim")
    ):
        norms = _norms(sources, 2 if order is None else order, kwargs.get("dtype"))
        return norms if isinstance(args[0], list) else norms[0]
    if op in _SCALINGS and all(s.own is None and not s.is_zeroed for s in sources):
        final, params = owner.read(), [source.param for source in sources]
        if final.used.issubset(params) and len(set(params)) == len(params):
            owner.changes.append(f"multiplied the gradient by {_describe(args[1])}")
            final.scale(args[1])
            return None
    if op in _NEUTRAL and not (owner.shards.are_everything or gradients[0].is_complex()):
        part = sources[0].part()
        own = op(part if part.numel() else part.new_zeros(1), **kwargs)
        number = own.double() if part.numel() else own.double().fill_(_NEUTRAL[op])
        return op(_from_all_ranks(str(op), sources, number[None], _NEUTRAL[op])).to(own.dtype)
    if op is _UNSCALE:
        owner.changes.append(f"unscaled {len(sources)} gradients by {_describe(args[2])}")
        op([source.part(to_edit=True) for source in sources], *args[1:])
        if not owner.shards.are_everything:
            owner.confirm_read("checked the gradient for inf and NaN")
            owner.group.all_reduce(args[1]).clamp_(max=1)
        return None
    return NotImplemented


def _norms(sources: Sequence[Source], order: float, dtype: torch.dtype | None) -> list[Any]:
    owner, params = sources[0].owner, [source.param for source in sources]
    device = owner.group.device
    if order == 2 and all(source.own is None and not source.is_zeroed for source in sources):
        final = owner.read()  # A pending factor goes on the norms, which spares a pass.
        norms = final.squares(params, device).sqrt() * abs(final.factor)
        dtypes = [owner.shards.masters.sum_dtype(param) for param in params]
    else:
        parts = [source.part() for source in sources]
        dtypes = [part.dtype for part in parts]
        filled = [part if part.numel() else part.new_zeros(1) for part in parts]
        norms = torch.stack(torch_private.norms(filled, order=order))
    rows = _from_all_ranks(f"the {order}-norm", sources, norms, 0.0)
    totals = torch.linalg.vector_norm(rows, order, dim=0)
    dtypes = [dtype or each.to_real() for each in dtypes]
    if len(set(dtypes)) == 1:
        return list(totals.to(dtypes[0]).unbind())
    return [total.to(each) for total, each in zip(totals, dtypes, strict=True)]


def _from_all_ranks(
    what: str, sources: Sequence[Source], numbers: torch.Tensor, neutral: float
) -> torch.Tensor:
    """A row of `numbers` from each rank that has other parts. A part counts on one rank only."""
    owner = sources[0].owner
    shards, group = owner.shards, owner.group
    if shards.are_everything:
        return numbers[None]
    owner.confirm_read(f"took {what} of the gradient of {_names(sources)}")
    counts = [shards.of(source.param) in shards.owned for source in sources]
    own = numbers.double().where(to_device(counts, torch.bool, numbers.device), neutral)
    rows = own.repeat(group.size, 1)
    group.gather_rows(rows)
    return rows


def _is_elementwise(op: Any, kwargs: Any) -> bool:
    """A clone is not, so that a script can keep one and use it on one rank."""
    if op is aten._to_copy.default:
        return kwargs.get("device") is None
    name = op.overloadpacket.__name__
    is_of_lists = name.startswith("_foreach_") and not name.endswith(("norm", "max", "powsum"))
    is_tagged = torch.Tag.pointwise in op.tags and op is not aten.clone.default
    return is_tagged or is_of_lists or op.overloadpacket in _ELEMENTWISE_TOO


def _leader(tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> Source | None:
    """The partial gradient on whose part an elementwise operation can run, if there is one."""
    first = written[0] if written else next(t for t in tensors if isinstance(t, GradTensor))
    if not _is_all_of(first) or len(written) > 1:
        return None
    fits = torch.broadcast_shapes(*(tensor.shape for tensor in tensors)) == first.shape
    is_spread = first.ndim and not first.source.owner.shards.are_everything
    return first.source if fits and is_spread else None


def _on_part(op: Any, source: Source, written: Sequence[Any], args: Any, kwargs: Any) -> Any:
    def part_of(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if written and leaf is written[0]:
            return source.part(to_edit=True)
        return source.cut(leaf) if leaf.ndim else _plain(leaf)

    def wrap(part: torch.Tensor) -> GradTensor:
        # Parts are kept in at least float32, while `.grad` must have its parameter's dtype.
        is_widened = part.dtype == source.owner.shards.masters.sum_dtype(source.param)
        dtype = source.param.tensor.dtype if is_widened and "dtype" not in kwargs else part.dtype
        like = on_meta(source.param.tensor, dtype)
        return GradTensor.of(Source(source.param, source.owner, part), like)

    parts, named_parts = torch_private.map_leaves(part_of, (args, kwargs))
    result = op(*parts, **named_parts)
    if written:
        return None if result is None else written[0]
    return torch_private.map_leaves(wrap, result)


def _on_wholes(
    op: Any, tensors: Sequence[Any], written: Sequence[Any], args: Any, kwargs: Any
) -> Any:
    ours = [tensor for tensor in tensors if isinstance(tensor, GradTensor)]
    edited = dict.fromkeys(t.source for t in written if isinstance(t, GradTensor))
    if op.namespace == "c10d" and not all(t.source.owner.shards.are_everything for t in ours):
        raise MetaoptError(
            f"The gradient of {ours[0].source.param.name} is the mean over the ranks already, and "
            "a rank holds only a part of it. Leave out this collective."
        )
    wholes = {s: s.whole(to_edit=s in edited) for s in dict.fromkeys(t.source for t in ours)}
    values = {}
    for tensor in ours:
        whole, view = wholes[tensor.source], tensor.view_of_source
        if tensor.source not in edited and whole.dtype.itemsize > tensor.dtype.itemsize:
            whole = whole.to(tensor.dtype)
        values[id(tensor)] = whole if view is None else view(whole)
    args, kwargs = torch_private.map_leaves(lambda leaf: values.get(id(leaf), leaf), (args, kwargs))
    result = op(*args, **kwargs)
    for source in edited:
        if not source.owner.shards.are_everything:
            source.part(to_edit=True).copy_(source.cut(wholes[source]))
    originals = {id(values[id(t)]): t for t in written if isinstance(t, GradTensor)}
    return torch_private.map_leaves(lambda leaf: originals.get(id(leaf), leaf), result)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Collective for a gradient or a parameter of which a rank has only a part."""
    if isinstance(tensor, GradTensor):
        return tensor.clone()
    return tensor.full_tensor() if is_partial(tensor) else tensor  # type: ignore[attr-defined]


def _note_change(op: Any, written: Sequence[Any], args: Any, kwargs: Any) -> None:
    sources = [t.source for t in written if isinstance(t, GradTensor) and t.source.own is None]
    if sources:
        targets = set(map(id, written))
        others = [leaf for leaf in torch_private.leaves((args, kwargs)) if id(leaf) not in targets]
        with_what = ", ".join(dict.fromkeys(map(_describe, others))) or "nothing else"
        sources[0].owner.changes.append(
            f"called {op.overloadpacket.__name__} on the gradient of {_names(sources)}, with "
            f"{with_what}"
        )


def _describe(operand: Any) -> str:
    """The same on all ranks if they have the same operand."""
    if not isinstance(operand, torch.Tensor):
        return repr(operand) if isinstance(operand, int | float | complex) else "a setting"
    if isinstance(operand, GradTensor) or is_partial(operand):
        return "a gradient or a weight"
    if operand.numel() > 1:
        return f"a tensor of checksum {checksum(operand)}"
    # The host would have to wait for the device. The check for drift finds a difference later.
    return "a number" if is_accelerator(operand.device) else repr(operand.tolist())


def assign(source: Source, gradient: torch.Tensor | None) -> None:
    """Collective. The script has put this in the place of the gradient that `source` has."""
    owner, param = source.owner, source.param
    if gradient is None:
        owner.read().drop(param)
        owner.changes.append(f"cleared the gradient of {param.name}")
    else:
        dense = gradient.to_dense() if gradient.is_sparse else gradient.detach()
        owner.read().replace(param, source.cut(dense))
        owner.changes.append(f"replaced the gradient of {param.name} by {_describe(dense)}")


def _names(sources: Sequence[Source]) -> str:
    return sources[0].param.name + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
