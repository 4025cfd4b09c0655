"""What we know of the structure of transformers' models. diffusers follows the same customs."""

from __future__ import annotations

import fnmatch
import functools
import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from metaopt.model.families.peft import base_model


def is_only_for_head(name: str) -> bool:
    """Whether the input of that name is one, beside the labels, that no block reads."""
    return name in ("logits_to_keep", "support_ids", "score_ids")


def input_names(model: nn.Module) -> list[str]:
    """The parameters of the model's forward or, under PEFT, of that of the model inside."""
    return list(inspect.signature(type(base_model(model)).forward).parameters)


def attention_kernel(model: nn.Module) -> str | None:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def attends_causally(module: nn.Module) -> bool:
    """Whether it is a layer of causal attention that takes its kernel from transformers' table."""
    return vars(module).get("is_causal") is True


def attends_to_other_positions(name: str) -> bool:
    """Whether a module of this name belongs to cross-attention, whose keys are not the text's."""
    return re.search(r"(?i)cross|encoder_attn|encdec", name) is not None


def declared_blocks(module: nn.Module) -> list[str]:
    """The classes of the modules that a model asks to be kept in one piece."""
    return list(getattr(module, "_no_split_modules", None) or ())


def is_beside_text(model: nn.Module, ancestors: list[nn.Module]) -> bool:
    """Whether a module with these ancestors belongs to a vision tower, or another such."""
    config: Any = getattr(base_model(model), "config", None)
    if not (hasattr(config, "get_text_config") and config.sub_configs):
        return False
    configs = [type(each.config) for each in ancestors if hasattr(each, "config")]
    texts = [key for key in ("text_config", "decoder", "llm_config") if hasattr(config, key)]
    return bool(texts) and type(getattr(config, texts[0])) not in configs


def embeddings_of(model: nn.Module, side: str) -> nn.Module | None:
    """`side` is `"input"` or `"output"`."""
    for module in model.modules():
        try:
            if isinstance(found := getattr(module, f"get_{side}_embeddings")(), nn.Module):
                return found
        except (AttributeError, NotImplementedError):
            continue
    return None


def output_dim(layer: nn.Module) -> int | None:
    """Of the weight of transformers' own kind of linear layer, which holds it transposed."""
    return 1 if type(layer).__name__ == "Conv1D" else None


def tensor_plan(module: nn.Module) -> dict[str, str]:
    """A model's own styles for the layers inside it, by patterns of their names."""
    return dict(getattr(module, "tp_plan", None) or {})


def takes_routed_tokens(experts: nn.Module) -> bool:
    """Whether it is called with tokens, their experts and their weights, and treats each alone."""
    return all(hasattr(experts, name) for name in ("has_gate", "is_transposed", "num_experts"))


def is_transposed(experts: nn.Module) -> bool:
    """Whether an expert's matrices have a row for each input."""
    return bool(getattr(experts, "is_transposed", False))


def planned_experts(modules: dict[str, nn.Module]) -> list[nn.Module]:
    """The holders of the parameters that a model's `ep_plan` splits."""
    patterns = {
        f"{prefix}.{pattern.rpartition('.')[0]}".lstrip(".")
        for prefix, module in modules.items()
        for pattern, style in (getattr(module, "_ep_plan", None) or {}).items()
        if style == "grouped_gemm"
    }
    return [m for name, m in modules.items() if any(fnmatch.fnmatchcase(name, p) for p in patterns)]


def longest_sequence(model: nn.Module) -> int:
    """The number of positions that a model says it takes, or 0."""
    return getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0


def checkpoints_itself(block: nn.Module) -> bool:
    """Whether `gradient_checkpointing_enable` has it run again for backward."""
    return bool(getattr(block, "gradient_checkpointing", False))


def is_elementwise(function: type) -> bool:
    """Whether a custom autograd function is known to treat each element of one input by itself."""
    return function.__name__ == "GeLUFunction" and function.__module__.startswith("transformers.")


def is_cache(value: object) -> bool:
    """Whether it is a key-value cache, a recurrent state, or one layer's part of either."""
    return _is_cache_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_cache_class(kind: type) -> bool:
    is_layer = any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)
    return (is_layer and not issubclass(kind, Mapping)) or hasattr(kind, "get_seq_length")


def recorded_outputs() -> dict[str, list[Any]]:
    """The lists that the running forward pass is filling, by their names in its output."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collected = capturing._active_collector.get() if capturing else None
    return {key: each for key, each in (collected or {}).items() if isinstance(each, list)}
