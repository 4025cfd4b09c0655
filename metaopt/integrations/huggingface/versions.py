"""What differs between the versions of transformers' `Trainer` that metaopt supports."""

from __future__ import annotations

import functools
from typing import Any

import torch
import transformers

from metaopt.compat import release

_AFTER_TORCHS_OWN = 1709
"""A priority among the functions that restore storages. No two may have the same."""


def trainer_follows_tp_size() -> bool:
    """Whether `Trainer` divides its count of items and its loss's factor by `get_tp_size`."""
    return release(transformers.__version__) >= (5, 19)


@functools.cache
def let_trainer_load_on_cpus() -> None:
    """On several CPU ranks, an older `Trainer` asks `torch.load` for "cpu:0", which it refuses."""

    def restore(storage: Any, location: str) -> Any:
        return storage if location.startswith("cpu:") else None

    torch.serialization.register_package(_AFTER_TORCHS_OWN, lambda storage: None, restore)
