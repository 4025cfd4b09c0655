"""Stores a model's parameters in half precision, and gives their shards masters."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from metaopt.comm.layout import flat_view, is_odd, pack
from metaopt.model.blocks import is_ordinary
from metaopt.model.names import labels_of, modules_in, names_in
from metaopt.optim.batch import batch_elements
from metaopt.optim.norms import widened
from metaopt.parameters.master import Master, MasterBlock
from metaopt.parameters.placement import is_remote, local_tensor, replace_local
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param


@dataclass(frozen=True)
class HalfWeights:
    """Asks for the model's weights to be stored, and sent, in half precision."""

    dtype: torch.dtype
    """float16 or bfloat16."""
    keep_fp32: Sequence[str]
    """Modules to leave as they are, by name or by the name of their class."""
    masters: bool
    """Whether each shard keeps a full-precision copy between updates."""
    only_halves: bool = False
    """Whether it concerns only the weights that come in half precision."""

    def spared_modules(self, model: nn.Module) -> list[nn.Module]:
        """Those in `keep_fp32`, and those whose running statistics would stall in 16 bits."""
        return [
            module
            for name, module in modules_in(model).items()
            if getattr(module, "track_running_stats", False)
            or not labels_of(name, type(module)).isdisjoint(self.keep_fp32)
        ]

    def parameters(self, model: nn.Module) -> list[nn.Parameter]:
        """Those that will be in half precision."""
        if self.only_halves:
            halves = (p for p in model.parameters() if is_ordinary(p) and p.dtype.itemsize == 2)
            return [p for p in halves if p.dtype == self.dtype or p.requires_grad]
        spared = {p for module in self.spared_modules(model) for p in module.parameters()}
        return [p for p in model.parameters() if is_ordinary(p) and p not in spared]


class MasterWeights:
    """One model's change to half precision. Without `half`, it changes nothing."""

    def __init__(self, model: nn.Module, half: HalfWeights | None) -> None:
        self.half = half
        self.shards: list[Shard] = []
        """Those that have a master."""
        self.blocks: list[MasterBlock] = []
        names = names_in(model)
        self._to_cast = {p: names[p] for p in half.parameters(model)} if half else {}
        self.original_dtypes = {name: p.dtype for p, name in self._to_cast.items()}
        self._initial: dict[str, tuple[torch.Tensor, int]] = {}

    def dtype_of(self, parameter: torch.Tensor) -> torch.dtype:
        """The one in which it is to be stored."""
        return self.half.dtype if self.half and parameter in self._to_cast else parameter.dtype

    def cast(self, tensors: Iterable[Any]) -> None:
        """Change real tensors in place."""
        for tensor in tensors:
            if self.half is None or is_remote(tensor):
                continue
            if (name := self._to_cast.pop(tensor, None)) is None:
                continue
            local = local_tensor(tensor).detach()
            if self.half.masters and tensor.requires_grad:
                self._initial[name] = (flat_view(local), 0)
            recast(tensor, local.to(self.half.dtype))

    def note_rows(self, tensor: Any, values: torch.Tensor, start: int) -> None:
        """In place of `cast`: the caller has rounded these elements of `tensor` into a share."""
        name = self._to_cast.pop(tensor, None)
        if name is not None and self.keeps(name) and tensor.requires_grad:
            self._initial[name] = (values.clone(), start)

    def forget(self, tensor: Any) -> None:
        """In place of `cast`: the tensor is leaving this rank."""
        self._to_cast.pop(tensor, None)

    def original_dtype(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        return self.original_dtypes.get(name, tensor.dtype)

    def sum_dtype(self, param: Param) -> torch.dtype:
        """The one for its gradient's sum and its master."""
        return widened(self.original_dtype(param.name, param.tensor))

    def keeps(self, name: str) -> bool:
        """Whether a master is kept between updates, if this parameter is trained."""
        return self.half is not None and self.half.masters and name in self.original_dtypes

    def attach(self, shards: Sequence[Shard], offload: bool) -> None:
        """Give masters to those of `shards` that need them. With `offload`, in host memory."""
        shards = [shard for shard in shards if shard.name in self.original_dtypes]
        dtypes = [self.sum_dtype(shard.param) for shard in shards]
        limit = batch_elements(shards[0].stored.device) if shards else 0
        for run in pack([len(shard.elements) for shard in shards], dtypes, limit):
            members = sorted((shards[i] for i in run), key=lambda s: is_odd(len(s.elements)))
            twins = [Shard(shard.param, shard.part) for shard in members]  # They make no cycle.
            block = MasterBlock(twins, dtypes[run[0]], self.keeps(members[0].name), offload)
            self.blocks.append(block)
            for position, shard in enumerate(members):
                shard.master = Master(block, position)
                if shard.name in self._initial:
                    values, start = self._initial.pop(shard.name)
                    part = shard.elements
                    shard.load_master(values[part.start - start : part.stop - start])
        self.shards += shards

    def forget_initial_values(self, names: Iterable[str] | None = None) -> None:
        """Of these parameters, or of all. Until training starts, a further optimizer may come."""
        for name in list(self._initial if names is None else names):
            self._initial.pop(name, None)

    def for_other_shards(self) -> MasterWeights:
        """For a further optimizer of the same model."""
        other = copy.copy(self)
        other.shards, other.blocks = [], []
        return other

    def note_load(self, param: Param, whole: torch.Tensor) -> None:
        """`load_state_dict` is about to round `whole` into the model."""
        if self.keeps(param.name) and whole.dtype.itemsize > 2:
            for shard in self.shards:
                if shard.param is param:
                    shard.load_master(param.placement.cut(whole.detach(), shard.elements))

    def write_back(self, seed: str) -> None:
        for block in self.blocks:
            block.write_back(seed)

    def release(self) -> None:
        """The user's code runs next, and may edit the model."""
        for block in self.blocks:
            block.release()


def recast(parameter: torch.Tensor, local: torch.Tensor) -> None:
    """Give a parameter values of another dtype, and its `.grad` that dtype too."""
    gradient, parameter.grad = parameter.grad, None
    replace_local(parameter, local)
    if gradient is not None:
        parameter.grad = gradient.to(local.dtype)
