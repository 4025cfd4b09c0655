"""Runs transformers' own conversions from a checkpoint's keys to a model's, and reads nothing."""

from __future__ import annotations

import collections
import functools
import re
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from metaopt.errors import CheckpointError
from metaopt.model.families.transformers_conversions import Conversions
from metaopt.parameters.loading.stored import ComputedOrigin, StoredTensor


def convert(
    model: Any, wanted: Mapping[str, torch.Tensor], stored: Mapping[str, StoredTensor], path: Path
) -> tuple[dict[str, StoredTensor], list[str]]:
    """The stored tensors by the names in `wanted`, and the keys that have no place there.

    `wanted` is the model's state without adapters.
    """
    blank = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in wanted.items()}
    rules = Conversions(model, blank)

    found: dict[str, StoredTensor] = {}
    conversions: dict[str, _Conversion] = {}
    unused = []
    for key in rules.in_order(stored):
        name, pattern = rules.rename(key)
        if name not in blank and key in blank:
            name, pattern = key, None
        if name in blank and pattern is None:
            found.setdefault(name, stored[key])
        elif name in blank and pattern is not None:
            new = _Conversion(rules, name, blank)
            conversions.setdefault(name, new).inputs.append((key, pattern, stored[key]))
        else:
            unused.append(key)
    for name, conversion in conversions.items():
        try:
            found |= conversion.outputs()
        except (ValueError, RuntimeError, IndexError, KeyError) as error:
            raise CheckpointError(
                f"{path} does not make up {name}: {error}. {conversion.diagnosis()}"
            ) from None
    rules.note_used()
    return found, unused


@dataclass
class _Conversion:
    """One use of a converter, such as fusing the experts of one layer."""

    rules: Conversions
    name: str
    """Of its first output."""
    blank: Mapping[str, torch.Tensor]
    inputs: list[tuple[str, str, StoredTensor]] = field(default_factory=list)
    """Each with its key, and the converter's pattern that matched it."""

    def outputs(self) -> dict[str, StoredTensor]:
        outputs = self._stored_outputs()
        for name in outputs.keys() & self.blank.keys():
            if (shape := outputs[name].shape) != (expected := self.blank[name].shape):
                raise ValueError(f"it comes out in shape {tuple(shape)}, not {tuple(expected)}")
        return outputs

    def diagnosis(self) -> str:
        """Names the input that is missing from a numbered list, or that is unlike the others."""
        lists = collections.defaultdict(list)
        for key, pattern, stored in self.inputs:
            if "*" in pattern and (match := re.fullmatch(r"(.*\.)\d+(\..*)", key)):
                lists[match.groups()].append((key, tuple(stored.shape)))
        for (before, after), members in lists.items():
            keys = {key for key, _ in members}
            for index in range(len(self.blank[self.name])):
                if f"{before}{index}{after}" not in keys:
                    return f"It lacks {before}{index}{after}."
            usual = statistics.mode(shape for _, shape in members)
            for key, shape in members:
                if shape != usual:
                    return f"It has {key} in shape {shape}, not {usual}."
        key, _, stored = self.inputs[0]
        return f"It is made from {key}, in shape {tuple(stored.shape)}, and the like."

    def _stored_outputs(self) -> dict[str, StoredTensor]:
        if self.rules.only_rearranges(self.inputs[0][1]):  # A `StoredTensor` can follow that.
            return self._run(lambda stored: stored)
        views = self._run(lambda stored: torch.empty(stored.shape, device="meta"))
        return {
            name: StoredTensor.of(
                ComputedOrigin(functools.partial(self._compute, name)),
                torch.empty(view.shape, dtype=self.blank[self.name].dtype, device="meta"),
            )
            for name, view in views.items()
        }

    def _compute(self, name: str) -> Any:
        return self._run(lambda stored: stored.read().to(self.blank[self.name].dtype))[name]

    def _run(self, prepare: Callable[[StoredTensor], Any]) -> dict[str, Any]:
        return self.rules.run(self.name, self.inputs, prepare)
