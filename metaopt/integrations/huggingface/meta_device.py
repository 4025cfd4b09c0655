"""Lets TRL's trainers be built around a model that has no values yet.

To make a reference, they load a second model, or copy the default adapter into one named `ref`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from metaopt.integrations.huggingface.imported import wrapping_imported
from metaopt.parameters.placement import gathered, store


def is_on_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


@contextlib.contextmanager
def building_without_values(trainer: type, model: Any, has_weights: bool) -> Iterator[None]:
    """Around the constructor of `trainer`, for a PEFT model that awaits its values."""
    with contextlib.ExitStack() as undo:
        if hasattr(model, "get_base_model") and (has_weights or is_on_meta(model)):
            # TRL makes no copy of an adapter that holds zeros, but its values are yet to come.
            undo.enter_context(
                wrapping_imported(trainer, is_adapter_zero_initialized=lambda _: _never)
            )
            if is_on_meta(model):  # PEFT would put the copy on the CPU, where copying fails.
                model.add_adapter = functools.partial(model.add_adapter, low_cpu_mem_usage=True)
                undo.callback(delattr, model, "add_adapter")
        yield


def _never(*_: Any, **__: Any) -> bool:
    return False


def building_reference_on_meta(
    trainer: Any, has_weights: bool
) -> contextlib.AbstractContextManager[None]:
    """Around the constructor. TRL would load a whole reference by the name in the model's config.

    It does so once the trainer has its model. What it loads earlier is that model, or a teacher.
    """

    def create(load: Any, name: str, **options: Any) -> Any:
        model: Any = getattr(trainer, "model", None)
        is_reference = model is not None and name == model.config.name_or_path
        if not (has_weights and is_reference) or options.get("quantization_config"):
            return load(name, **options)
        cls, config = type(model), copy.deepcopy(model.config)
        with torch.device("meta"):
            return cls._from_config(config, dtype=model.dtype)

    return wrapping_imported(
        type(trainer), create_model_from_path=lambda load: functools.partial(create, load)
    )


def copy_to_reference_adapter(model: nn.Module) -> None:
    """Collective. Make TRL's copy again, now that there are values."""
    if "ref" not in getattr(model, "peft_config", ()):
        return
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if (source := re.sub(r"\.ref(?=\.|$)", ".default", name)) != name:
            store(parameter, gathered(parameters[source]))
