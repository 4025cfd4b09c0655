"""Where the tensors of a model with adapters belong in the base model, and how they are merged.

Importing this does not import PEFT.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.model.chain import unwrap_forwards

Gather = Callable[[torch.Tensor], torch.Tensor]
"""Gives a whole copy of one of the model's tensors."""

_CHUNKS = 16
"""LoRA's product is taken in so many runs of rows, so that it never exists whole."""


class BaseEntry(NamedTuple):
    """An entry of the base model's state dict."""

    name: str
    holder: nn.Module
    key: str
    """What the holder calls it."""
    layers: list[Any]
    """The adapters' layers around the holder that may change it, from the inside out."""


def base_entry(model: nn.Module, name: str) -> BaseEntry | None:
    """For a name in the model's state dict. `None` if the base model has no use for that entry."""
    module: Any = model
    path, rest, layers = list[str](), name.split("."), list[Any]()
    while True:
        module = getattr(module, "_orig_mod", module)
        if levels := _levels_to_base(module):
            if rest[: len(levels)] != levels:
                return None
            if _is_layer(module) and _adapters_to_merge(module):
                layers.insert(0, module)
        elif len(rest) > 1 and rest[0] in dict(module.named_children()):
            levels, layers = rest[:1], []
            path += levels
        else:
            key = ".".join(rest)
            layers = [layer for layer in layers if vars(layer).get("parameter_name", key) == key]
            return BaseEntry(".".join([*path, key]), module, key, layers)
        module, rest = module.get_submodule(".".join(levels)), rest[len(levels) :]


def _levels_to_base(module: Any) -> list[str]:
    """From a module of PEFT's to the one that computes in the base model. Empty for any other."""
    if not any(kind.__module__.startswith("peft.") for kind in type(module).__mro__):
        return []
    children = dict(module.named_children())
    if _is_layer(module):
        return ["base_layer"]
    if "modules_to_save" in children or "token_adapter" in children:
        if "token_adapter" in children:
            return ["token_adapter"]
        copies = [name for name in module.active_adapters if name in module.modules_to_save]
        is_used = copies and not module.disable_adapters
        return ["modules_to_save", copies[0]] if is_used else ["original_module"]
    if hasattr(type(module), "merge_and_unload") and "model" in children:
        return ["model"]
    if "base_model" in children and hasattr(type(module.base_model), "merge_and_unload"):
        return ["base_model"]
    methods = {config.peft_type.value for config in getattr(module, "peft_config", {}).values()}
    raise _refuse(", ".join(sorted(methods)) or type(module).__name__, "it changes no weight")


def _is_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_layer") and hasattr(module, "base_layer")


def _adapters_to_merge(layer: Any) -> list[str]:
    active = () if layer.disable_adapters else layer.active_adapters
    tables = [getattr(layer, name) for name in layer.adapter_layer_names]
    own = [name for name in active if any(name in table for table in tables)]
    return [name for name in own if name not in layer.merged_adapters]


def merged(entry: BaseEntry, whole: torch.Tensor, gather: Gather) -> torch.Tensor:
    """`whole`, a copy of the entry that this may change, with what its adapters add to it."""
    for layer in entry.layers:
        adapters = _adapters_to_merge(layer)
        if not _is_low_rank_product(layer, adapters):
            whole = _merged_by_peft(layer, adapters, entry, whole, gather)
        elif entry.key == "weight":
            for adapter in adapters:
                _add_product(layer, adapter, whole, gather)
    return whole


def _is_low_rank_product(layer: Any, adapters: list[str]) -> bool:
    """Whether it is LoRA, or one DoRA adapter, on a linear layer or an embedding."""
    kind = type(layer)
    is_matrix = kind.__name__.startswith(("Linear", "TorchaoLoraLinear", "Embedding"))
    if not (kind.__module__.startswith("peft.tuners.lora.") and is_matrix):
        return False
    variants = [layer.lora_variant[name] for name in adapters if name in layer.lora_variant]
    is_one_dora = len(adapters) == 1 and all(type(v).__name__.startswith("Dora") for v in variants)
    return (is_one_dora or not variants) and not any(map(layer.lora_bias.get, adapters))


def _add_product(layer: Any, adapter: str, weight: torch.Tensor, gather: Gather) -> None:
    """In place, where PEFT's own merge would hold up to four whole tensors."""
    if is_embedding := adapter in layer.lora_embedding_A:
        pair = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    else:
        pair = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    dtype = torch.promote_types(weight.dtype, torch.float32)
    down, up = (gather(matrix).to(dtype) for matrix in pair)
    is_dora = adapter in layer.lora_variant
    magnitudes = gather(layer.lora_magnitude_vector[adapter].weight) if is_dora else None
    by_output = weight.T if is_embedding or layer.fan_in_fan_out else weight
    step = -(-len(up) // _CHUNKS)
    for rows in (slice(start, start + step) for start in range(0, len(up), step)):
        sums = torch.addmm(by_output[rows].to(dtype), up[rows], down, alpha=layer.scaling[adapter])
        if magnitudes is not None:
            sums *= (magnitudes[rows] / sums.norm(dim=1))[:, None]
        by_output[rows] = sums


def _merged_by_peft(
    layer: Any, adapters: list[str], entry: BaseEntry, whole: torch.Tensor, gather: Gather
) -> torch.Tensor:
    """PEFT merges a twin of the layer, which has whole copies of the tensors that it reads."""
    original = getattr(entry.holder, entry.key)
    unread = set(layer.base_layer.parameters() if "parameter_name" in vars(layer) else ())

    def copy_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None or (tensor in unread and tensor is not original):
            return tensor
        values = whole if tensor is original else gather(tensor)
        return nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values

    def twin_of(module: nn.Module) -> nn.Module:
        twin = torch_private.copy_with_children(module, twin_of)
        attributes = vars(twin)
        attributes |= {k: copy.copy(v) for k, v in attributes.items() if isinstance(v, list | dict)}
        for table in torch_private.tensor_tables(twin):
            table.update({key: copy_of(tensor) for key, tensor in table.items()})
        return twin

    twin: Any = twin_of(layer)
    unwrap_forwards(twin)
    try:
        twin.merge(adapter_names=adapters)
    except NotImplementedError as error:
        reason = str(error).rstrip(".") or "PEFT has no way to"
        raise _refuse(f"the adapter of {entry.name}", reason) from error
    return getattr(twin.get_base_layer(), entry.key).detach()  # type: ignore[no-any-return]


def _refuse(adapter: str, reason: str) -> MetaoptError:
    return MetaoptError(
        f"named_weights can't merge {adapter} into the base model: {reason}. Write the adapter "
        "with metaopt.save_pretrained, or take all tensors from metaopt.full_state_dict."
    )
