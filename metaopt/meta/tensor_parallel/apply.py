"""Carries out a plan: parameters become DTensors, and each layer gets the forward of its style."""

from __future__ import annotations

from typing import Any

from torch import nn

from metaopt.errors import MetaoptError
from metaopt.meta.splitting import split_parameter
from metaopt.meta.tensor_parallel import layers, sequence
from metaopt.meta.tensor_parallel.axis import TensorAxis
from metaopt.meta.tensor_parallel.plan import SplitPlan, packed_parts
from metaopt.plugin import Topology, WrappedForward, entry_points, map_tensors, modules_in
from metaopt.torch_private import pausing_compiler, resuming_compiler


def split_model(model: nn.Module, plan: SplitPlan, topology: Topology) -> None:
    """It sends nothing: every rank has the whole weights, or they are on the meta device."""
    if not plan.styles:
        return
    axis, modules = TensorAxis(topology, plan.dims), modules_in(model)
    in_blocks = {module for block in plan.sequence_blocks for module in block.modules()}
    packed = set()
    for name, style in plan.styles.items():
        layer, parent = modules[name], modules[name.rpartition(".")[0]]
        if style.sums_gradient:
            layers.SumsGradient(layer, axis)
        elif style.splits and isinstance(layer, nn.Embedding):
            kind = (
                layers.VocabularyEmbedding if style.splits == "input" else layers.FeatureEmbedding
            )
            kind(layer, axis)
        elif style.splits == "input":
            layers.Rowwise(layer, axis, name, style, scatters=layer in in_blocks)
        elif style.splits == "output":
            parts = packed_parts(layer, parent) if style.is_packed else 1
            layers.Colwise(layer, axis, name, style, parts, is_head=name == plan.head)
            packed |= {parent} if style.is_packed else set()
    for parent in packed:
        if hasattr(parent, "split_size"):  # GPT-2's attention cuts the packed output by it.
            parent.split_size //= axis.group.size  # type: ignore[operator, assignment]

    split = {p: split_parameter(p, axis.mesh, dim) for p, dim in plan.dims.items()}
    for module in modules.values():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in split:  # In every module that holds it, so that ties survive.
                setattr(module, name, split[parameter])

    axis.dims.clear()  # It holds the whole parameters.
    styled = {modules[name] for name, style in plan.styles.items() if any(style)}
    sequence.split_sequence(model, plan.sequence_blocks, styled, axis)
    for entry in entry_points(model):
        _Root(entry, axis)


class _Root(WrappedForward):
    """Lets no part of an activation leave the model, and explains DTensor's errors."""

    def __init__(self, module: nn.Module, axis: TensorAxis) -> None:
        super().__init__(module)
        self.axis = axis

    @pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        axis = self.axis
        try:
            output = resuming_compiler(self.__wrapped__, args, kwargs)
            if axis.opened_by is not None:
                raise MetaoptError(
                    f"{axis.opened_by} is 'colwise', but no 'rowwise' layer took its output, of "
                    "which each rank has a part. Make it 'colwise_gather_output'."
                )
            return map_tensors(axis.whole, output)
        except (RuntimeError, NotImplementedError) as error:
            if "DTensor" not in str(error) and "sharding strategy" not in str(error):
                raise
            raise MetaoptError(
                "The model's own code used a split tensor in a way that has no split form "
                f"({str(error).partition(chr(10))[0]:.200}). Leave a layer whose weight is read "
                "outside its forward out of the plan, or turn sequence_parallel off."
            ) from error
        finally:
            axis.leave()
