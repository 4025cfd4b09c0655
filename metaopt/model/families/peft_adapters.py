"""What PEFT's adapters start from, if their base had no values yet when they were added."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from metaopt.errors import MetaoptError
from metaopt.model.names import plain_name

_WRAPPER_LEVEL = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def base_name(name: str) -> str:
    """A tensor's name without the levels that PEFT's layers add."""
    return _WRAPPER_LEVEL.sub("", name)


class Derived(NamedTuple):
    """A tensor whose first value is a function of other tensors'."""

    inputs: Sequence[str]
    compute: Callable[..., torch.Tensor]


class Adapters:
    """A model's adapters, by the names of their tensors. It is empty for a model without PEFT."""

    def __init__(self, model: nn.Module) -> None:
        self.names: set[str] = set()
        """All tensors that the base model did not have, except for copies."""
        self.copies: dict[str, str] = {}
        """For each tensor of `modules_to_save`, the original."""
        self.magnitudes: dict[str, Derived] = {}
        """DoRA's."""
        self.resets: dict[str, Callable[[], None]] = {}
        """For each of LoRA's matrices, what sets it and its partner."""
        self._unsupported: dict[str, str] = {}
        self._visit(model, "", {})

    def require_supported(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._unsupported:
                raise MetaoptError(
                    f"{name} belongs to an adapter with {self._unsupported[name]}, which must be "
                    "added to a model that has its weights. Load the model with from_pretrained, "
                    "add the adapter, and call compose without weights=."
                )

    def _visit(self, module: Any, path: str, configs: dict[str, Any]) -> None:
        configs = vars(module).get("peft_config") or configs
        children = dict(module.named_children())
        if "original_module" in children and "modules_to_save" in children:
            for adapter, copied in children["modules_to_save"].items():
                for name in _tensor_names(copied):
                    original = plain_name(f"{path}original_module.{name}")
                    self.copies[plain_name(f"{path}modules_to_save.{adapter}.{name}")] = original
        elif "base_layer" in children and hasattr(type(module), "adapter_layer_names"):
            self._add_layer(module, path, configs)
        elif "prompt_encoder" in children and configs:
            self._add_prompts(children["prompt_encoder"], f"{path}prompt_encoder.", configs)
        for name, child in children.items():
            self._visit(child, f"{path}{name}.", configs)

    def _add_layer(self, layer: Any, path: str, configs: dict[str, Any]) -> None:
        resets: dict[str, Callable[[], None]] = {}
        for name in _tensor_names(layer):
            holder, _, rest = name.partition(".")
            if holder == "base_layer":
                continue
            full, adapter = plain_name(path + name), rest.partition(".")[0]
            self.names.add(full)
            config: Any = configs.get(adapter)
            if reason := _why_unsupported(layer, holder, adapter, config):
                self._unsupported[full] = reason
            elif holder == "lora_magnitude_vector":
                self.magnitudes[full] = _magnitude(layer, path, adapter)
            else:
                reset = functools.partial(_reset_lora, layer, adapter, config)
                self.resets[full] = resets.setdefault(adapter, reset)

    def _add_prompts(self, encoders: Any, path: str, configs: dict[str, Any]) -> None:
        for adapter, encoder in encoders.items():
            names = [plain_name(f"{path}{adapter}.{name}") for name in _tensor_names(encoder)]
            self.names.update(names)
            if getattr(configs[adapter], "prompt_tuning_init", "RANDOM") != "RANDOM":
                self._unsupported |= dict.fromkeys(names, "a prompt that starts from embeddings")


def _tensor_names(module: nn.Module) -> list[str]:
    parameters = module.named_parameters(remove_duplicate=False)
    return [name for name, _ in [*parameters, *module.named_buffers(remove_duplicate=False)]]


def _why_unsupported(layer: Any, holder: str, adapter: str, config: Any) -> str | None:
    """Many methods start from the base's weights, in ways that only PEFT knows."""
    if not (holder.startswith("lora_") and hasattr(config, "init_lora_weights")):
        return f"a method other than LoRA or DoRA ({holder})"
    if config.init_lora_weights not in (True, False, "gaussian"):
        return f"init_lora_weights={config.init_lora_weights!r}"
    if adapter in layer.lora_variant and not config.use_dora:
        return type(layer.lora_variant[adapter]).__name__
    if getattr(config, "target_modules_to_tie", None):
        return "tied matrices (ensure_weight_tying)"
    return None


def _reset_lora(layer: Any, adapter: str, config: Any) -> None:
    # What the constructor leaves is what stays under init_lora_weights=False.
    if adapter in layer.lora_embedding_A:
        nn.init.normal_(layer.lora_embedding_A[adapter])
        nn.init.normal_(layer.lora_embedding_B[adapter])
    else:
        layer.lora_A[adapter].reset_parameters()
        layer.lora_B[adapter].reset_parameters()
    layer.reset_lora_parameters(adapter, config.init_lora_weights)


def _magnitude(layer: Any, path: str, adapter: str) -> Derived:
    dora = layer.lora_magnitude_vector[adapter]

    def compute(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        base, fresh = nn.Module(), type(dora)(fan_in_fan_out=dora.fan_in_fan_out)
        base.register_buffer("weight", weight)
        a, b, scaling = a.to(weight.dtype), b.to(weight.dtype), layer.scaling[adapter]
        fresh.update_layer(base_layer=base, lora_A=a, lora_B=b, scaling=scaling)
        return fresh.weight  # type: ignore[no-any-return]

    matrix = "lora_embedding_{}.{}" if adapter in layer.lora_embedding_A else "lora_{}.{}.weight"
    names = ["base_layer.weight", *(matrix.format(letter, adapter) for letter in "AB")]
    return Derived([plain_name(path + name) for name in names], compute)
