"""Matrix products in float8, on torchao."""

import importlib.util
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from metaopt.plugin import (
    Context,
    ModelTier,
    Refusal,
    Topology,
    WrappedForward,
    find_layers,
    option,
    register,
    substituted,
)

_EMULATED = (
    "this device has no float8, so torchao emulates it, which is slow. For speed, use a GPU of "
    "compute capability 8.9 or later, such as an H100"
)


@register
class Float8(ModelTier):
    """Linear layers multiply in float8, in forward and in backward. Weights keep their dtype.

    Scales come from the tensors of each product, so from a rank's own micro-batch. Layers whose
    sizes are no multiples of 16, or that have a forward of their own, are left alone. It pays off
    for large layers, when they are compiled.

    Micikevicius et al., "FP8 Formats for Deep Learning".
    """

    name = "float8"
    order = 10  # It takes the place of a layer's forward, so other wrappers must come after it.

    @dataclass
    class Config:
        recipe: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = option(
            "tensorwise", "torchao's name for what shares a scale. By rows is slower, and closer."
        )
        exclude: list[str | type] = option([], "Modules to leave alone, by name or class.")

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if importlib.util.find_spec("torchao") is None:
            return Refusal("it needs torchao. Run pip install 'torch-metaopt[torchao]'.")
        if problem := context.unknown_module("exclude", cls.config_in(context).exclude):
            return Refusal(problem)
        if context.axis_size("context", "tensor") > 1:
            return Refusal("a scale must see whole weights and sequences, but these are split.")
        if not cls._layers(context):
            return Refusal("the model has no linear layer whose sizes are multiples of 16.")
        return True

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        is_cpu = context.device_type == "cpu"
        return [f"{len(cls._layers(context))} linear layers", *[_EMULATED] * is_cpu]

    @classmethod
    def warnings(cls, context: Context) -> list[str]:
        return [_EMULATED] * (context.device_type != "cpu" and not _has_float8(context))

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        from torchao.float8 import Float8LinearConfig

        config = Float8LinearConfig.from_recipe_name(cls.config_in(context).recipe)
        # The number of tokens is the inner size of a product in backward, and may be any.
        config = replace(config, emulate=not _has_float8(context), pad_inner_dim=True)
        for layer in cls._layers(context):
            _InFloat8(layer, config)

    @classmethod
    def _layers(cls, context: Context) -> list[Any]:
        layers: list[Any] = find_layers(context.model, nn.Linear, cls.config_in(context).exclude)
        return [
            layer
            for layer in layers
            if type(layer).forward is nn.Linear.forward
            and layer.in_features % 16 == layer.out_features % 16 == 0
        ]


def _has_float8(context: Context) -> bool:
    """A planned GPU has it."""
    return context.device_type == "cuda" and (
        not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9)
    )


class _InFloat8(WrappedForward):
    """torchao's layer runs on the weights of the user's, which stays in the model."""

    slot, toggle = "layer", "float8"

    def __init__(self, layer: nn.Linear, config: Any) -> None:
        from torchao.float8 import convert_to_float8_training

        super().__init__(layer)
        twin = nn.Linear(layer.in_features, layer.out_features, device="meta")
        self.twin = convert_to_float8_training(twin, config=config)

    def __call__(self, input: torch.Tensor) -> Any:
        layer: Any = self.module
        if not input.numel():  # It has no largest value to scale by.
            return self.__wrapped__(input)
        with substituted(self.twin, {"weight": layer.weight, "bias": layer.bias}):
            return self.twin(input)
