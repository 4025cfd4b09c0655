"""Lets TRL's trainers be built around a model that has no values yet.

To make a reference, they add an adapter named `ref` and copy the default one into it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from metaopt.parameters.placement import gathered, store


def is_on_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


@contextlib.contextmanager
def adding_adapters_on_meta(model: Any) -> Iterator[None]:
    """PEFT would put a second adapter on the CPU, where a copy from the meta device fails."""
    if not (hasattr(model, "get_base_model") and is_on_meta(model)):
        yield
        return
    model.add_adapter = functools.partial(model.add_adapter, low_cpu_mem_usage=True)
    try:
        yield
    finally:
        del model.add_adapter


def copy_to_reference_adapter(model: nn.Module) -> None:
    """Collective. Make TRL's copy again, now that there are values."""
    if "ref" not in getattr(model, "peft_config", ()):
        return
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if ".ref." in name:
            store(parameter, gathered(parameters[name.replace(".ref.", ".default.")]))
