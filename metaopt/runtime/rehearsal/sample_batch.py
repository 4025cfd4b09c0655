"""A batch of a given size for a model of which nothing else is known, and a loss on it."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from metaopt.errors import MetaoptError
from metaopt.model.batch import Batch
from metaopt.model.forward import map_tensors, tensors_in

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def _inputs(model: nn.Module, size: int, length: int | None) -> Inputs:
    """Positional and keyword arguments for forward, with `size` rows."""
    if (example := getattr(model, "example_input_array", None)) is not None:
        batch = map_tensors(lambda t: t.new_zeros(size, *t.shape[1:]) if t.ndim else t, example)
        if isinstance(batch, dict):
            return (), batch
        return tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}
    if hasattr(model, "main_input_name"):
        return (), _for_transformers(model, size, length)
    first = next(m for m in model.modules() if next(m.parameters(recurse=False), None) is not None)
    if isinstance(first, nn.Embedding):
        return (_tokens(size, length),), {}
    if isinstance(first, nn.Linear | nn.LayerNorm | nn.RMSNorm | nn.MultiheadAttention):
        weight = next(first.parameters())
        return (weight.new_zeros(size, *[length] if length else [], weight.shape[-1]),), {}
    raise _unknown_input(model)


def sample_batch(model: nn.Module, size: int, length: int | None) -> Batch:
    """Its loss is the model's own, or a cross entropy for each token, or the mean output."""
    args, kwargs = _inputs(model, size, length)
    if "labels" in kwargs and hasattr(model, "config"):
        return Batch(args, kwargs, None, None)
    return Batch(args, kwargs, next(iter(tensors_in((args, kwargs)))), _loss)


def _loss(output: Any, ids: torch.Tensor) -> tuple[torch.Tensor, int]:
    floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    first = next((tensor for tensor in floats if tensor.requires_grad), floats[0])
    if not ids.is_floating_point() and first.shape[:-1] == ids.shape:
        return F.cross_entropy(first.flatten(0, -2).float(), ids.flatten()), 1
    return first.mean(), 1


def _for_transformers(model: Any, size: int, length: int | None) -> dict[str, Any]:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        inputs = {name: _tokens(size, length)}
    elif name == "pixel_values" and hasattr(config, "num_channels"):
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        inputs = {name: torch.zeros(size, config.num_channels, *sides)}
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {name: torch.zeros(size, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise _unknown_input(model)
    if model.get_output_embeddings() is not None:
        inputs["labels"] = _tokens(size, length)
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _tokens(size, length)
    return inputs


def _tokens(size: int, length: int | None) -> torch.Tensor:
    if length is None:
        raise MetaoptError("This model reads tokens, so its batch needs --sequence-length.")
    return torch.zeros(size, length, dtype=torch.long)


def _unknown_input(model: nn.Module) -> MetaoptError:
    return MetaoptError(
        f"The input of {type(model).__name__} can't be told from its first layer. Have a factory "
        "set model.example_input_array to a batch: a tensor, a tuple or a dict of keywords."
    )
