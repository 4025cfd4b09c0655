"""What we know of PEFT's models and layers."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from metaopt.errors import MetaoptError


class Adapted(NamedTuple):
    """A layer with low-rank adapters. It gives `base(x) + up(down(x))` for each pair."""

    base: nn.Module
    downs: list[nn.Module]
    ups: list[nn.Module]


def adapted(module: Any) -> Adapted:
    """Any other module is its own base."""
    if not (hasattr(type(module), "get_base_layer") and hasattr(module, "base_layer")):
        return Adapted(module, [], [])
    downs, ups = (list(getattr(module, name, {}).values()) for name in ("lora_A", "lora_B"))
    return Adapted(module.get_base_layer(), downs, ups)


def base_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def parts_of_plain_lora(module: Any) -> list[nn.Module] | None:
    """The layers of which a linear layer with LoRA is made. `None` for any other, such as DoRA."""
    kind = type(module)
    is_lora = kind.__module__.startswith("peft.tuners.lora.") and kind.__name__.startswith("Linear")
    if not is_lora or getattr(module, "lora_variant", None):
        return None
    base, downs, ups = adapted(module)
    return [base, *downs, *ups, *module.lora_dropout.values()]


def add_lora(model: nn.Module, rank: int) -> None:
    """Freeze the model, and put an adapter of that rank on each linear layer but the head."""
    try:
        import peft
    except ImportError as error:
        raise MetaoptError("Planning for LoRA needs PEFT. Run `pip install peft`.") from error
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules="all-linear"), model)
    except ValueError as error:
        raise MetaoptError(f"PEFT can't add LoRA of rank {rank} to this model: {error}") from error
