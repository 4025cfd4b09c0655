"""Reads an adapter that PEFT has saved, for a model that has such an adapter or has none."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from metaopt.errors import CheckpointError
from metaopt.model.families import peft_weights
from metaopt.model.families.peft_adapters import Adapters, base_name
from metaopt.parameters.loading import formats
from metaopt.parameters.loading.hub import ADAPTER_NAMES, locate
from metaopt.parameters.loading.pretrained import state_of
from metaopt.parameters.loading.stored import ComputedOrigin, StoredTensor

_SCALING = (
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "use_qalora"),
    *("alora_invocation_tokens", "layer_replication", "trainable_token_indices"),
)
"""Settings that change what an adapter computes from the same tensors."""
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to start LoRA take a part out of the base's weights."""


def locate_base(folder: Path) -> Path:
    settings = formats.read_json(folder / ADAPTER_NAMES[0])
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not base or not isinstance(base, str):
        raise CheckpointError(f"{folder / ADAPTER_NAMES[0]} has no base_model_name_or_path.")
    return locate(base, revision and str(revision))


def has_adapter(model: Any) -> bool:
    return hasattr(type(getattr(model, "_orig_mod", model)), "get_base_model")


def adapter_sources(
    folder: Path, stored: Mapping[str, StoredTensor], model: Any
) -> dict[str, StoredTensor]:
    """The tensors of a saved adapter, by their names in the model's active one."""
    if not has_adapter(model):
        raise CheckpointError(
            f"{folder} holds a PEFT adapter. Wrap the model with get_peft_model and that "
            "adapter's config, or pass the base model as weights=."
        )

    model = getattr(model, "_orig_mod", model)
    state = state_of(model)
    names = {tensor: name for name, tensor in state.items()}
    saved = peft_weights.saved_tensors(
        model, model.active_adapter, dict(state), save_embedding_layers=False
    )
    name_of = {name: name for name in state} | {key: names[t] for key, t in saved.items()}
    if differing := sorted(saved.keys() - stored.keys() | stored.keys() - name_of.keys()):
        raise CheckpointError(
            f"{folder} and the model's adapter differ in {len(differing)} tensors: "
            f"{differing[:3]}. Wrap the model with the config in that folder."
        )
    _require_same_settings(folder, model.active_peft_config)
    return {name_of[key]: tensor for key, tensor in stored.items()}


def merged_sources(
    folder: Path, stored: Mapping[str, StoredTensor], model: Any, base: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """For a model with no adapter: those of its tensors that the saved one changes, as changed."""
    config = _saved_config(folder)

    if config.peft_type != "LORA" or not hasattr(model, "config"):
        raise CheckpointError(
            f"{folder} holds an adapter beside its base, and only LoRA can be merged into that. "
            "Wrap the model with get_peft_model and the adapter's config."
        )
    wrapped = peft_weights.twin_with_adapter(model, config)
    twin, prefix = wrapped.get_base_model(), "base_model.model."
    trained = adapter_sources(folder, stored, wrapped)
    trained = {name.removeprefix(prefix): tensor for name, tensor in trained.items()}
    adapters = Adapters(twin)
    merged = {base_name(n): tensor for n, tensor in trained.items() if n not in adapters.names}
    for path, layer in twin.named_modules():
        if hasattr(layer, "base_layer"):
            names = {key: f"{path}.{key}" for key in layer.state_dict()}
            parts = {k: trained.get(n) or base.get(base_name(n)) for k, n in names.items()}
            for key in filter(lambda key: key.startswith("base_layer."), names):
                if all(parts.values()):  # What the base lacks is reported later.
                    origin = ComputedOrigin(functools.partial(_merge, layer, parts, key))
                    like = torch.empty(layer.state_dict()[key].shape, device="meta")
                    merged[base_name(names[key])] = StoredTensor.of(origin, like)
    return merged


def _merge(layer: Any, parts: Mapping[str, Any], key: str) -> Any:
    layer = copy.deepcopy(layer)
    layer.load_state_dict({name: part.read().float() for name, part in parts.items()}, assign=True)
    layer.merge()
    return layer.state_dict()[key]


def _saved_config(folder: Path) -> Any:
    formats.read_json(path := folder / ADAPTER_NAMES[0])
    try:
        config = peft_weights.read_config(folder)
    except (ImportError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{path} can't be read by PEFT: {error!r:.300}") from None
    if (start := getattr(config, "init_lora_weights", True)) not in _LEAVE_THE_BASE:
        raise CheckpointError(
            f"{path} has init_lora_weights={start!r:.80}, so the adapter belongs to changed base "
            "weights. Load the model with from_pretrained, and call compose without weights=."
        )
    return config


def _require_same_settings(folder: Path, own: Any) -> None:
    saved = _saved_config(folder)
    for key in _SCALING:
        there, here = (getattr(config, key, None) or None for config in (saved, own))
        if there != here:
            raise CheckpointError(
                f"The adapter in {folder} was saved with {key}={there!r:.80}, but the model's has "
                f"{here!r:.80}, so it would compute something else. Wrap the model with the "
                "config in that folder."
            )
