"""Sequence parallel: outside the regions of a block, each rank has a part of the sequence.

Such an activation is a DTensor, so whatever the block's own code does with it is right or an error.
Modules that are known to treat each position by itself run on the local part.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from metaopt.errors import MetaoptError
from metaopt.meta.tensor_parallel.axis import SEQUENCE, TensorAxis
from metaopt.meta.tensor_parallel.layers import SplitForward, SumsGradient
from metaopt.plugin import map_tensors, tensors_in


def split_sequence(
    model: nn.Module, blocks: Sequence[nn.Module], styled: Collection[nn.Module], axis: TensorAxis
) -> None:
    following = {a: b for m in model.modules() for a, b in itertools.pairwise(m.children())}
    for block in blocks:
        for module in block.modules():
            if module is block or module in styled:
                continue
            if _is_positionwise(module):
                _Positionwise(module, axis)
            elif next(module.parameters(recurse=False), None) is not None:
                _OnWholeSequence(module, axis)
        _Block(block, axis, is_last=following.get(block) not in blocks)


def _is_positionwise(module: nn.Module) -> bool:
    is_norm = type(module).__name__.endswith(("LayerNorm", "RMSNorm"))
    is_norm = is_norm and all(p.ndim == 1 for p in module.parameters())
    is_norm = is_norm and len(getattr(module, "normalized_shape", [1])) == 1
    return (is_norm or type(module) is nn.Dropout) and next(module.children(), None) is None


class _Block(SplitForward):
    """Splits its first activation, unless the block before has left it split."""

    def __init__(self, module: nn.Module, axis: TensorAxis, is_last: bool) -> None:
        super().__init__(module, axis)
        self.is_last = is_last

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = next((t for t in tensors_in((args, kwargs)) if t.is_floating_point()), None)
        if hidden is None or hidden.ndim != 3:
            raise MetaoptError(
                f"Under sequence_parallel, the first input of {type(self.module).__name__} must "
                "have the shape (batch, sequence, features)."
            )
        self.axis.sequence_length = hidden.shape[SEQUENCE]
        if not isinstance(hidden, DTensor):
            split = self.axis.scatter(hidden, replicated=True)
            args, kwargs = map_tensors(lambda t: split if t is hidden else t, (args, kwargs))
        output = self.__wrapped__(*args, **kwargs)
        return map_tensors(self.axis.whole, output) if self.is_last else output


class _Positionwise(SumsGradient):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(x := args[0], DTensor):
            return _run_on_whole(self, args, kwargs)
        self.axis.enter("", self.module.training)  # Each rank's positions get their own dropout.
        try:
            y = super().forward(self.axis.local(x))
        finally:
            self.axis.leave()
        return self.axis.from_local(y, x.shape[SEQUENCE])


class _OnWholeSequence(SplitForward):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _run_on_whole(self, args, kwargs)


def _run_on_whole(wrapper: SplitForward, args: Any, kwargs: Any) -> Any:
    """Gather split inputs, and split again the outputs that have their batch and sequence."""
    axis = wrapper.axis
    split: dict[torch.Tensor, None] = {
        t: None for t in tensors_in((args, kwargs)) if isinstance(t, DTensor)
    }
    wholes = {tensor: axis.whole(tensor) for tensor in split}
    args, kwargs = map_tensors(lambda t: wholes.get(t, t), (args, kwargs))
    output = wrapper.__wrapped__(*args, **kwargs)
    leading = {tensor.shape[:2] for tensor in split}

    def split_again(y: torch.Tensor) -> torch.Tensor:
        fits = y.ndim == 3 and y.shape[:2] in leading and not isinstance(y, DTensor)
        return axis.scatter(y, replicated=True) if fits else y

    return map_tensors(split_again, output)
