"""transformers' own conversions from a checkpoint's keys to a model's names."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

_REARRANGING = {"Chunk", "Concatenate", "MergeModulelist", "Split", "Transpose"}


class Conversions:
    """Those of one model. `blank` is its state on the meta device, without adapters."""

    def __init__(self, model: Any, blank: dict[str, torch.Tensor]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._loading, self._model, self._blank = loading, model, blank
        self._transforms = transforms = get_model_conversion_mapping(model)
        self._renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        self._converter_of = {p: each for each in self._converters for p in each.source_patterns}

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """Experts join in this order."""
        return sorted(keys, key=self._loading.dot_natural_key)

    def rename(self, key: str) -> tuple[str, str | None]:
        """The model's name for a key, and the pattern of its converter if it needs one."""
        return self._loading.rename_source_key(
            key, self._renamings, self._converters, self._model.base_model_prefix, self._blank
        )

    def only_rearranges(self, pattern: str) -> bool:
        """Whether that converter only joins, cuts and transposes."""
        operations = self._converter_of[pattern].operations
        return {type(operation).__name__ for operation in operations} <= _REARRANGING

    def run(
        self, name: str, inputs: Sequence[tuple[str, str, Any]], prepare: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """The outputs, of which `name` is the first. Each input has its key and its pattern."""
        converter, config = copy.deepcopy(self._converter_of[inputs[0][1]]), self._model.config
        for key, pattern, stored in inputs:
            converter.add_tensor(name, key, pattern, prepare(stored))
        # Operations ask the model for shapes, by names that an adapter may have changed.
        model: Any = SimpleNamespace(get_parameter=self._blank.__getitem__, config=config)
        outputs = converter.convert(name, model=model, config=config)
        return {name: out[0] if isinstance(out, list) else out for name, out in outputs.items()}

    def note_used(self) -> None:
        """As `from_pretrained` does, so that `save_pretrained` writes the keys that were read."""
        self._model._weight_conversions = [each for each in self._transforms if each.was_used()]
