"""Makes transformers' `generate` work where other ranks hold a part of the model."""

from __future__ import annotations

from typing import Any

from torch import nn

from metaopt.model.forward import WrappedForward


def generate_without_cache(model: nn.Module) -> None:
    """Have `generate` pass the whole sequence for each token."""
    for module in _generators(model):
        _Generate(module, use_cache=False)


def generate_in_step(model: nn.Module) -> None:
    """Have a rank that has finished in `generate` go on running forward, until all have."""
    for module in _generators(model):
        _Generate(module, synced_gpus=True)
        if hasattr(module, "prepare_inputs_for_generation"):
            _InputsOfFinishedRank(module, "prepare_inputs_for_generation")


def _generators(model: nn.Module) -> list[nn.Module]:
    return [
        m for m in model.modules() if hasattr(m, "generate") and hasattr(m, "generation_config")
    ]


class _Generate(WrappedForward):
    def __init__(self, module: nn.Module, **settings: Any) -> None:
        super().__init__(module, "generate")
        self.settings = settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs | self.settings)


class _InputsOfFinishedRank(WrappedForward):
    """Such a rank's mask goes on growing while its tokens don't. Only a cache makes up for that."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.__wrapped__(*args, **kwargs)
        side = "decoder_" if self.module.config.is_encoder_decoder else ""  # type: ignore[union-attr]
        ids, mask = inputs.get(f"{side}input_ids"), inputs.get(f"{side}attention_mask")
        if kwargs.get("use_cache") is False and ids is not None and getattr(mask, "ndim", 0) == 2:
            inputs[f"{side}attention_mask"] = mask[:, : ids.shape[1]]
        return inputs
