"""Stores a model's parameters in half precision, and gives their shards masters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from metaopt.comm.layout import flat_view
from metaopt.model.forward import labels_of
from metaopt.optim.norms import widened
from metaopt.parameters.master import Master
from metaopt.parameters.placement import is_scattered, row_part
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Slot, names_in, plain_name

_LINK = "_metaopt_halving"


@dataclass(frozen=True)
class HalfPrecision:
    """What the member of the `precision` tier asks of an engine."""

    dtype: torch.dtype
    keep_fp32: Sequence[str]
    masters: bool

    def spared_modules(self, model: nn.Module) -> list[nn.Module]:
        """Those in `keep_fp32`, and those whose running statistics would stall in 16 bits."""
        return [
            module
            for name, module in model.named_modules()
            if getattr(module, "track_running_stats", False)
            or not labels_of(plain_name(name), type(module)).isdisjoint(self.keep_fp32)
        ]

    def parameters(self, model: nn.Module) -> list[nn.Parameter]:
        spared = {p for module in self.spared_modules(model) for p in module.parameters()}
        return [p for p in model.parameters() if p.is_floating_point() and p not in spared]


class Halving:
    """One model's change to half precision. Without `wanted`, it changes nothing."""

    def __init__(self, model: nn.Module, wanted: HalfPrecision | None) -> None:
        self.wanted = wanted
        self.shards: list[Shard] = []
        """Those that have a master."""
        names = names_in(model)
        self._names = {p: names[p] for p in wanted.parameters(model)} if wanted else {}
        self.former_dtypes = {name: p.dtype for p, name in self._names.items()}
        self._first_values: dict[str, tuple[torch.Tensor, int]] = {}

    def dtype_of(self, parameter: nn.Parameter) -> torch.dtype:
        """The one in which it is to be stored."""
        return self.wanted.dtype if self.wanted and parameter in self._names else parameter.dtype

    def cast(self, tensors: Iterable[Any], rows_of: tuple[int, int] | None = None) -> None:
        """Change real tensors in place. With a rank and a size, only its rows will be needed."""
        for tensor in tensors:
            if self.wanted is None or (name := self._names.pop(tensor, None)) is None:
                continue
            if self.wanted.masters and tensor.requires_grad:
                part = row_part(tensor.shape, *rows_of) if rows_of else range(tensor.numel())
                values = flat_view(tensor, part)
                self._first_values[name] = (values.clone() if rows_of else values, part.start)
            _recast(tensor, tensor.data.to(self.wanted.dtype))

    def sum_dtype(self, slot: Slot) -> torch.dtype:
        """The one for its gradient's sum and its master."""
        return widened(self.former_dtypes.get(slot.name, slot.parameter.dtype))

    def has_master(self, name: str) -> bool:
        """Whether one is kept between updates, if this parameter is trained."""
        return self.wanted is not None and self.wanted.masters and name in self.former_dtypes

    def admit(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            if shard.name in self.former_dtypes:
                shard.master = Master(self.sum_dtype(shard.slot), self.has_master(shard.name))
                self.shards.append(shard)
                if shard.name in self._first_values:
                    values, start = self._first_values.pop(shard.name)
                    part = shard.elements
                    shard.load_master(values[part.start - start : part.stop - start])
        self._first_values.clear()

    def note_load(self, slot: Slot, value: torch.Tensor) -> None:
        """`load_state_dict` is about to round `value` into the model."""
        if self.has_master(slot.name) and value.dtype.itemsize > 2:
            like = value.contiguous() if is_scattered(slot.parameter) else slot.parameter
            ordered = torch.empty_like(like, dtype=value.dtype).copy_(value.detach())
            for shard in self.shards:
                if shard.slot is slot:
                    shard.load_master(flat_view(ordered, shard.elements))

    def write_back(self, occasion: str) -> None:
        for shard in self.shards:
            assert shard.master is not None
            shard.master.write_back(shard.stored, f"{shard.name} {occasion}", shard.elements.start)

    def release(self) -> None:
        for shard in self.shards:
            assert shard.master is not None
            shard.master.release()


class _Link:
    """Leads from a module to its precise weights. A copy of the module has none."""

    def __init__(self, read: Callable[[], dict[torch.Tensor, torch.Tensor]]) -> None:
        self.read = read

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def link(model: nn.Module, read: Callable[[], dict[torch.Tensor, torch.Tensor]]) -> None:
    """It is a strong reference: if the collector could end it, ranks would disagree on when."""
    shared = _Link(read)
    for module in model.modules():
        vars(module)[_LINK] = shared


def precise_weights(model: nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    """Collective if the model was halved. Whole, full-precision copies of those parameters."""
    links = dict.fromkeys(filter(None, (vars(module).get(_LINK) for module in model.modules())))
    return {parameter: values for each in links for parameter, values in each.read().items()}


def undo_halving(model: nn.Module) -> None:
    """Collective if the model was halved. Give it its full precision back."""
    precise = precise_weights(model)
    for parameter in model.parameters():
        if parameter in precise:
            _recast(parameter, precise[parameter])
    for module in model.modules():
        vars(module).pop(_LINK, None)


def _recast(parameter: torch.Tensor, values: torch.Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    parameter.data = values
    if gradient is not None:
        parameter.grad = gradient.to(values.dtype)
