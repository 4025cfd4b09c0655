"""Makes transformers' `generate` work where other ranks hold a part of the model."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from metaopt.model.forward import WrappedForward


def generate_without_cache(model: nn.Module) -> None:
    """Have `generate` pass the whole sequence for each token."""
    for module in generators(model):
        _Generate(module, use_cache=False)


def generate_in_step(model: nn.Module) -> list[WrappedForward]:
    """Have a rank that has finished in `generate` go on running forward, until all have.

    Returns the wrappers that see to it.
    """
    wrappers: list[WrappedForward] = []
    for module in generators(model):
        wrappers.append(_Generate(module, synced_gpus=True))
        if hasattr(module, "prepare_inputs_for_generation"):
            wrappers.append(_InputsOfFinishedRank(module, "prepare_inputs_for_generation"))
    return wrappers


def generators(model: nn.Module) -> list[nn.Module]:
    """The modules that have transformers' `generate`, or PEFT's around it."""
    return [
        m for m in model.modules() if hasattr(m, "generate") and hasattr(m, "generation_config")
    ]


def makes_own_cache(generator: Any) -> bool:
    """Whether its forward makes the cache, where `generate` gives one to most models."""
    if not getattr(generator, "_supports_default_dynamic_cache", lambda: False)():
        return True
    # A BERT that attends to an image puts the cache that it gets inside one of its own.
    has_two_parts = any(hasattr(module, "crossattention") for module in generator.modules())
    return has_two_parts and not generator.config.is_encoder_decoder


def encoding_methods(module: nn.Module) -> list[str]:
    """Those with which `generate` runs a tower before any forward pass, as for images."""
    return [name for name in dir(type(module)) if re.fullmatch(r"get_\w+_features", name)]


def is_keys_or_values(attribute: object) -> bool:
    """Whether a layer of a cache keeps attention's past under this name, and not a state."""
    return attribute in ("keys", "values")


@contextlib.contextmanager
def with_cache(generator: Any) -> Iterator[None]:
    """Inside, what was set for training keeps `generate` from its cache no longer."""
    config = getattr(generator, "generation_config", None)
    settings: list[tuple[Any, str, bool]] = [(config, "use_cache", True)] * hasattr(
        config, "use_cache"
    )
    settings += [
        (module, "gradient_checkpointing", False)
        for module in generator.modules()
        if vars(module).get("gradient_checkpointing")
    ]
    with contextlib.ExitStack() as undo:
        for holder, name, value in settings:
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield


def generate_for_others(generator: Any, inputs: tuple[Any, dict[str, Any]]) -> None:
    """Under `generate_in_step`: finish at once, and so only run forward while other ranks do."""
    args, kwargs = inputs
    generator.generate(*args, **kwargs, max_new_tokens=1)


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
