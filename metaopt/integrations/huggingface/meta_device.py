"""Lets TRL's trainers be built around a model that has no values yet.

To make a reference, they add an adapter named `ref` and copy the default one into it.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from metaopt.parameters.placement import gathered, store

_IS_UNTRAINED = "is_adapter_zero_initialized"


def is_on_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


@contextlib.contextmanager
def building_without_values(trainer: type, model: Any, has_weights: bool) -> Iterator[None]:
    """Around the constructor of `trainer`, for a PEFT model that awaits its values."""
    with contextlib.ExitStack() as undo:
        if hasattr(model, "get_base_model") and (has_weights or is_on_meta(model)):
            # TRL makes no copy of an adapter that holds zeros, but its values are yet to come.
            for module in {sys.modules.get(cls.__module__) for cls in trainer.__mro__}:
                if own := getattr(module, _IS_UNTRAINED, None):
                    undo.callback(setattr, module, _IS_UNTRAINED, own)
                    setattr(module, _IS_UNTRAINED, lambda *_, **__: False)
            if is_on_meta(model):  # PEFT would put the copy on the CPU, where copying fails.
                model.add_adapter = functools.partial(model.add_adapter, low_cpu_mem_usage=True)
                undo.callback(delattr, model, "add_adapter")
        yield


def copy_to_reference_adapter(model: nn.Module) -> None:
    """Collective. Make TRL's copy again, now that there are values."""
    if "ref" not in getattr(model, "peft_config", ()):
        return
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if (source := re.sub(r"\.ref(?=\.|$)", ".default", name)) != name:
            store(parameter, gathered(parameters[source]))
