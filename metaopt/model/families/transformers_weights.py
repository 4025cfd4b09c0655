"""What transformers knows of how a model's weights are started, loaded and saved.

Importing this does not import transformers.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from metaopt.errors import CheckpointError

Tensors = dict[str, torch.Tensor]

# Starting and loading


def is_pretrained(model: nn.Module) -> bool:
    bases = {(base.__module__, base.__name__) for base in type(model).__mro__}
    return ("transformers.modeling_utils", "PreTrainedModel") in bases


def class_and_config(source: str, values: dict[str, Any] | None) -> tuple[Any, Any]:
    """For the values of a `config.json`, or else for a name on the hub."""
    import transformers

    if values is not None:
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    else:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    names = [name for name in config.architectures or () if hasattr(transformers, name)]
    kind: Any = (
        getattr(transformers, names[0])
        if names
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        or transformers.MODEL_MAPPING[type(config)]
    )
    return kind, config


def with_depth(config: Any, depth: int | None) -> Any:
    """A copy of the config, for a model of only so many layers if the config can say that."""
    config = copy.deepcopy(config)
    if depth is not None:
        with contextlib.suppress(AttributeError, NotImplementedError):
            config.num_hidden_layers = depth
    return config


INITIALISER = "_init_weights"
"""The method with which a model sets the weights of any one of its modules."""


def keys_that_may_be_unused(model: Any) -> Collection[str]:
    """Patterns for a checkpoint's keys."""
    return model._keys_to_ignore_on_load_unexpected or ()


def keys_that_may_be_missing(model: Any) -> Collection[str]:
    """Patterns for the model's names."""
    return model._keys_to_ignore_on_load_missing or ()


def dtype_plan(model: Any) -> Mapping[str, torch.dtype]:
    """Patterns for the names that `from_pretrained` gives another dtype than the model's."""
    return model._get_dtype_plan(model.dtype)  # type: ignore[no-any-return]


# Saving


def keys_not_saved(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_save or ()


def as_stored(model: Any, tensors: Tensors) -> Tensors:
    """Undo the conversions through which the model's weights were read."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)  # type: ignore[no-any-return]


def without_tied(model: Any, tensors: Tensors) -> Tensors:
    """Keep of each group of tied tensors the one that `save_pretrained` would."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    return remove_tied_weights_from_state_dict(dict(tensors), model)


def flattener(model: Any) -> Callable[[Tensors], tuple[Tensors, dict[str, str]]]:
    """How the model's quantizer makes plain tensors, and the files' metadata, of its weights."""
    from transformers.quantizers.base import HfQuantizer

    if (quantizer := getattr(model, "hf_quantizer", None)) is None:
        return as_they_are
    if (method := quantizer.quantization_config.quant_method) == "torchao":
        from torchao.prototype.safetensors import (
            safetensors_support,
        )

        return safetensors_support.flatten_tensor_state_dict  # type: ignore[no-any-return]
    repacks = (
        type(quantizer).get_state_dict_and_metadata is not HfQuantizer.get_state_dict_and_metadata
    )
    if repacks or not quantizer.is_serializable():
        raise CheckpointError(
            f"A model that is quantised by {method} can't be written one tensor at a time. "
            "Call its own save_pretrained inside `with metaopt.gathered(model):`."
        )
    return as_they_are


def as_they_are(tensors: Tensors) -> tuple[Tensors, dict[str, str]]:
    return tensors, {}


def save_with(model: Any, folder: Path, tensors: Tensors) -> None:
    """Call the model's own `save_pretrained`, with `tensors` in the place of its weights."""
    with _without_progress_bars():
        # With a quantizer, transformers would read the model's own weights all the same.
        quantizer = vars(model).pop("hf_quantizer", None)
        try:
            model.save_pretrained(str(folder), state_dict=tensors)
        finally:
            if quantizer is not None:
                model.hf_quantizer = quantizer


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers import logging

    was_enabled = logging.is_progress_bar_enabled()
    if was_enabled:
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]
