"""Where a model's tensors become split, and where they become whole again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from metaopt import torch_private
from metaopt.model.chain import wrappers_of
from metaopt.model.custom_functions import running_function, watch_custom_functions
from metaopt.model.families.transformers_attention import follow_attention_kernels
from metaopt.model.forward import WrappedForward, entry_points, map_tensors, tensors_in
from metaopt.model.placeholder import Placeholder
from metaopt.model.split.axis import SplitAxis
from metaopt.model.split.tensor import (
    Followed,
    SplitTensor,
    is_split,
    keep_out_of_graphs,
    part_of,
    whole_of,
)


def split_parameters(model: nn.Module, dims: Mapping[Any, int], axis: SplitAxis) -> None:
    """Give each rank an equal slice of these parameters, each along its dimension.

    It sends nothing: every rank has the whole weights, or they are on the meta device.
    """
    from metaopt.model.split.parameter import split  # DTensor is slow to import.

    _prepare_process()
    new = {parameter: split(parameter, dim, axis, axis.mesh) for parameter, dim in dims.items()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in new:  # In every module that holds it, so that ties survive.
                setattr(module, name, new[parameter])


def follow_splits(
    model: nn.Module, blocks: Collection[nn.Module], axis: SplitAxis, cuts: bool
) -> None:
    """Have the outermost call of the model, or of a part with blocks in it, give whole outputs.

    If it `cuts`, each of the blocks splits its first input along the sequence.
    """
    _prepare_process()
    for module in model.modules():
        has_blocks = any(inner in blocks for inner in module.modules())
        if entry_points(module) == [module] and (has_blocks or module in entry_points(model)):
            _SplitForward(module, axis, cuts=cuts and module in blocks)


def _prepare_process() -> None:
    keep_out_of_graphs()
    watch_custom_functions()
    keep_in_checkpoints()
    follow_attention_kernels()


@functools.cache
def keep_in_checkpoints() -> None:
    """A hook that moves saved tensors, as `save_on_cpu` does, would part one from its gradient."""
    torch_private.keep_in_checkpoints(Followed)


@contextlib.contextmanager
def keeping_outputs_split(model: nn.Module, axis: SplitAxis) -> Iterator[None]:
    """Inside, the model's outputs are gathered only as far as their use needs."""
    axis.running.append(model)
    try:
        yield
    finally:
        axis.running.pop()


class _SplitForward(WrappedForward):
    def __init__(self, module: nn.Module, axis: SplitAxis, cuts: bool) -> None:
        self.slot, self.toggle = "context" if axis.name == "context" else "split", axis.toggle
        super().__init__(module)
        self.axis, self.cuts = axis, cuts
        axes = {w.axis.name: w.axis for w in wrappers_of(module) if isinstance(w, _SplitForward)}
        if "context" in axes and "tensor" in axes:
            axes["context"].inner = axes["tensor"]

    @torch_private.pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        axis, function = self.axis, running_function()
        # Any other function's backward may run the block's layers again, on the whole sequence.
        cuts = self.cuts and function in (None, CheckpointFunction)
        axis.running.append(self.module)
        try:
            run = self._run_cut if cuts else torch_private.resuming_compiler
            output = run(self.__wrapped__, args, kwargs)
        finally:
            axis.running.pop()
            axis.forget()
        return output if axis.running and not function else map_tensors(self._finished, output)

    def _run_cut(self, forward: Any, args: Any, kwargs: Any) -> Any:
        key, given = next(
            ((k, v) for k, v in (*enumerate(args), *kwargs.items()) if _is_activation(v)), (0, None)
        )
        whole: Any = given if isinstance(given, Followed) else whole_of(given)
        if whole is None or (cut := self._cut(whole)) is whole:
            return torch_private.resuming_compiler(forward, args, kwargs)
        if isinstance(key, int):
            args = (*args[:key], cut, *args[key + 1 :])
        else:
            kwargs = kwargs | {key: cut}
        output = torch_private.resuming_compiler(forward, args, kwargs)
        if cut.memory.edits:  # The block has changed its input in place.
            whole.copy_(cut)
        return output

    def _cut(self, x: Any) -> Any:
        """Any dimension gives the right result, and the sequence's gives it with no gathering."""
        axis, own = self.axis, x.resolved() if isinstance(x, Followed) else x
        if isinstance(own, SplitTensor):
            if is_split(own, axis) or axis.name == "context" or is_split(own.local, axis):
                return x
            inner = self._cut(own.local)  # The context axis has cut it, and this one cuts again.
            return x if inner is own.local else SplitTensor(inner, own.parts, own.axis)
        dim = sequence_dim(self.module, own)
        return x if dim is None or own.shape[dim] < axis.size else SplitTensor.cut(own, dim, axis)

    def _finished(self, tensor: Any) -> Any:
        is_kept = isinstance(tensor, nn.Parameter) or type(tensor) is Placeholder
        is_kept |= isinstance(tensor, Followed) and tensor.is_lazy
        if self.axis.keeps_logits and is_split(tensor, self.axis) and tensor.requires_grad:
            is_kept = tensor.parts.dim == tensor.ndim - 1
        if self.axis.name != "context" and isinstance(tensor, SplitTensor):
            is_kept |= tensor.axis.name == "context"
        return tensor if is_kept else whole_of(tensor)


def _is_activation(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1


def sequence_dim(block: nn.Module, x: torch.Tensor) -> int | None:
    """Of a block's input. With four dimensions it is an image, or has several residual streams."""
    if x.ndim != 4:
        return {2: 0, 3: 1}.get(x.ndim)
    if any(isinstance(module, nn.Conv2d) for module in block.modules()):
        return None
    return 1 if x.shape[1] >= x.shape[2] else 2


def on_own_rows(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Collective. Call a function that treats each row of its tensors by itself, on plain ones.

    Where the context axis has split the first one's rows, it gets only this rank's.
    """
    first = next(iter(tensors_in((args, kwargs))), None)
    first = first.resolved() if isinstance(first, Followed) else first
    if not (
        isinstance(first, SplitTensor) and first.axis.name == "context" and not first.parts.dim
    ):
        args, kwargs = map_tensors(whole_of, (args, kwargs))
        return function(*args, **kwargs)
    axis, parts = first.axis, first.parts

    def own(tensor: Any) -> Any:
        tensor = tensor.resolved() if isinstance(tensor, Followed) else tensor
        has_rows = tensor.shape[:1] == first.shape[:1]
        return whole_of(part_of(tensor, parts, axis) if has_rows else tensor)

    args, kwargs = map_tensors(own, (args, kwargs))
    return SplitTensor(function(*args, **kwargs), parts, axis)
