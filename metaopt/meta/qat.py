"""Quantisation-aware training, on torchao."""

import importlib.util
from dataclasses import dataclass
from typing import Any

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


@register
class Qat(ModelTier):
    """Linear layers compute on rounded weights and inputs, as they will once they are quantised.

        x ← s·round(x/s)        and the gradient passes straight through

    Weights have a scale for each output, and inputs a scale and a zero point for each token. So
    the result does not depend on how a batch is divided.

        strategy.qat = True
        ...
        quantised = metaopt.quantize(model)

    Jacob et al., "Quantization and Training of Neural Networks for Efficient
    Integer-Arithmetic-Only Inference".
    """

    name = "qat"
    order = 20

    @dataclass
    class Config:
        weight_bits: int = option(8, "Bits of a weight.", at_least=2, at_most=8)
        activation_bits: int | None = option(
            8, "Bits of a layer's input. None leaves it as it is.", at_least=2, at_most=8
        )
        exclude: list[str | type] = option([], "Modules to leave alone, by name or class.")

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if importlib.util.find_spec("torchao") is None:
            return Refusal("it needs torchao. Run pip install 'torch-metaopt[torchao]'.")
        if problem := context.unknown_module("exclude", cls.config_in(context).exclude):
            return Refusal(problem)
        if context.axis_size("tensor") > 1:
            return Refusal("a scale must see a whole row, but the tensor axis splits the rows.")
        return bool(cls._layers(context)) or Refusal("the model has no linear layer to quantise.")

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        return [f"{len(cls._layers(context))} linear layers"]

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        for layer in cls._layers(context):
            FakeQuantized(layer, cls.config_in(context))

    @classmethod
    def _layers(cls, context: Context) -> list[nn.Module]:
        # torch's attention reads the weight of its output layer, and never calls it.
        exclude = [*cls.config_in(context).exclude, "MultiheadAttention"]
        return find_layers(context.model, nn.Linear, exclude)


class FakeQuantized(WrappedForward):
    slot, toggle = "layer", "qat"

    def __init__(self, layer: nn.Module, config: Qat.Config) -> None:
        from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

        super().__init__(layer)
        self.weight_dtype = getattr(torch, f"int{config.weight_bits}")
        self.round_weight = IntxFakeQuantizer(
            IntxFakeQuantizeConfig(self.weight_dtype, "per_channel")
        )
        self.round_input = config.activation_bits and IntxFakeQuantizer(
            IntxFakeQuantizeConfig(
                getattr(torch, f"int{config.activation_bits}"), "per_token", is_symmetric=False
            )
        )

    def __call__(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.round_input and input.numel():
            input = _rounded(self.round_input, input)
        weight = _rounded(self.round_weight, self.module.weight)
        with substituted(self.module, {"weight": weight}):
            return self.__wrapped__(input, *args, **kwargs)

    def quantized_form(self) -> Any:
        """The config with which torchao's `quantize_` makes what this layer was trained to be."""
        from torchao import quantization

        rows = quantization.PerAxis(0)
        if self.round_input:
            return quantization.Int8DynamicActivationIntxWeightConfig(self.weight_dtype, rows)
        return quantization.IntxWeightOnlyConfig(self.weight_dtype, rows)


def _rounded(quantizer: Any, values: Any) -> Any:
    """torchao takes no float64."""
    return quantizer(values.float()).double() if values.itemsize == 8 else quantizer(values)
