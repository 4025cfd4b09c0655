"""What an export holds, for a plain module, a transformers model and a PEFT adapter.

A writer lives on the rank that writes, and so must never compute with the model's parameters.
"""

from __future__ import annotations

import collections
import functools
import math
import shutil
import warnings
from typing import Any, Protocol

import torch
from torch import nn

from metaopt.errors import CheckpointError
from metaopt.export.earlier import require_same_model
from metaopt.export.folder import StagedFolder
from metaopt.export.shards import ShardFiles
from metaopt.export.tracing import Tensors, trace
from metaopt.model.families import peft_weights, transformers_weights
from metaopt.model.names import labels_of
from metaopt.parameters.placement import inner_tensors, placement_of
from metaopt.runtime.state_dict import WholeState


class Writer(Protocol):
    groups: list[list[str]]
    """The names in the model's state dict that each call of `write` needs."""

    def write(self, tensors: Tensors) -> None: ...

    def finish(self) -> None: ...


def writer_for(model: nn.Module, state: WholeState, folder: StagedFolder, limit: int) -> Writer:
    kinds = labels_of("", type(model))
    if "PeftModel" in kinds or peft_weights.has_loaded_adapter(model):
        return AdapterWriter(model, state, folder)
    if "PreTrainedModel" in kinds:
        return TransformersWriter(model, state, folder, limit)
    return ModuleWriter(model, state, folder, limit)


class ModuleWriter:
    """Every name of the state dict, tied ones too, so that `load_state_dict` takes the files."""

    def __init__(self, model: nn.Module, state: WholeState, folder: StagedFolder, limit: int):
        stand_ins = _stand_ins(state)
        require_same_model(folder.path, stand_ins.keys(), None)
        self.groups = [[name] for name in stand_ins]
        self._files = ShardFiles(folder.staging, stand_ins, limit, _count_parameters(model))

    def write(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            self._files.write(name, tensor)

    def finish(self) -> None:
        pass


class TransformersWriter:
    """The configs, and the weights as the hub has them: tied ones once, and experts one by one."""

    def __init__(self, model: Any, state: WholeState, folder: StagedFolder, limit: int):
        flatten = transformers_weights.flattener(model)
        takes_subclasses = flatten is not transformers_weights.as_they_are
        stand_ins = _stand_ins(state, takes_subclasses)
        _, metadata = flatten(stand_ins)
        transformers_weights.save_with(model, folder.staging, {})
        # That wrote the dtype of the weights in memory, which `amp` may have halved.
        first = next(p for p in model.parameters() if p.is_floating_point())
        model.config.dtype = state.dtype_of(first)
        model.config.save_pretrained(folder.staging)

        for name in transformers_weights.keys_not_saved(model):
            stand_ins.pop(name, None)
        stand_ins = _without_tied(model, state, stand_ins)

        def convert(tensors: Tensors) -> Tensors:
            return transformers_weights.as_stored(model, flatten(tensors)[0])

        self._convert = convert
        results, sources = trace(self._convert, stand_ins)
        require_same_model(folder.path, results.keys(), model.config.model_type or None)
        self._files = ShardFiles(folder.staging, results, limit, _count_parameters(model), metadata)
        self._results: dict[frozenset[str], list[str]] = {}
        for name, group in _grouped(sources).items():
            self._results.setdefault(group, []).append(name)
        self.groups = [sorted(group) for group in self._results]
        kept = set(results.values())
        self._unchanged = {name for name, tensor in stand_ins.items() if tensor in kept}

    def write(self, tensors: Tensors) -> None:
        names = self._results[frozenset(tensors)]
        is_renamed = len(names) == 1 and tensors.keys() <= self._unchanged
        results = tensors if is_renamed else self._convert(tensors)
        # By position, since how a name is converted may depend on names that are not in the group.
        for name, tensor in zip(names, results.values(), strict=True):
            self._files.write(name, tensor)

    def finish(self) -> None:
        pass


class AdapterWriter:
    """An adapter is one file, so PEFT writes it, from just the tensors that it takes."""

    def __init__(self, model: Any, state: WholeState, folder: StagedFolder):
        self._model, self._folder, self._tensors = model, folder, Tensors()
        # Some adapters select by value, which tensors on the meta device can't. These take no room.
        stand_ins = {
            name: torch.zeros((), dtype=state.dtype_of(value)).expand(placement_of(value).shape)
            for name, value in state.entries.items()
            if isinstance(value, torch.Tensor)
        }
        needed: set[str] = set()
        with warnings.catch_warnings(action="ignore"):  # `finish` gives the same ones.
            for adapter in model.peft_config:
                select = functools.partial(peft_weights.saved_tensors, model, adapter)
                needed.update(*trace(select, stand_ins)[1].values())
        self.groups = [[name] for name in stand_ins if name in needed]
        _require_values(state, needed)

    def write(self, tensors: Tensors) -> None:
        self._tensors |= {name: tensor.cpu() for name, tensor in tensors.items()}

    def finish(self) -> None:
        if (card := self._folder.path / "README.md").exists():  # PEFT adds to it.
            shutil.copy(card, self._folder.staging)
        transformers_weights.save_with(self._model, self._folder.staging, self._tensors)


def _without_tied(model: Any, state: WholeState, stand_ins: Tensors) -> Tensors:
    """transformers looks each name up in the model, which a quantiser's scales are not in."""
    uses = collections.Counter(id(state.entries[name]) for name in stand_ins)
    tied = {name: t for name, t in stand_ins.items() if uses[id(state.entries[name])] > 1}
    dropped = tied.keys() - transformers_weights.without_tied(model, tied).keys()
    return {name: tensor for name, tensor in stand_ins.items() if name not in dropped}


def _stand_ins(state: WholeState, takes_subclasses: bool = False) -> Tensors:
    _require_values(state, set(state.entries), takes_subclasses)
    return {name: state.stand_in(name) for name in state.entries}


def _require_values(state: WholeState, names: set[str], takes_subclasses: bool = False) -> None:
    for name in sorted(names):
        value = state.entries[name]
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
        if not is_dense or (inner_tensors(value) and not takes_subclasses):
            raise CheckpointError(
                f"The model's {name} is no dense tensor, which is all that safetensors can hold. "
                "Use torch.save on metaopt.full_state_dict(model, main_only=True)."
            )
        if value.is_meta:
            raise CheckpointError(
                f"The model's {name} is on the meta device, where it has no values to export. "
                "Give it some with compose(..., weights=...)."
            )


def _count_parameters(model: nn.Module) -> int:
    """bitsandbytes packs two values into a byte, and keeps their shape in `quant_state`."""
    shaped = (getattr(p, "quant_state", None) or placement_of(p) for p in model.parameters())
    return sum(math.prod(each.shape) for each in shaped)


def _grouped(sources: dict[str, set[str]]) -> dict[str, frozenset[str]]:
    """Each result's sources, joined with those of all results that share one with it."""
    group_of: dict[str, frozenset[str]] = {}
    for names in sources.values():
        group = frozenset(names).union(*(group_of.get(name, ()) for name in names))
        group_of |= dict.fromkeys(group, group)
    return {result: group_of[min(names)] for result, names in sources.items()}
