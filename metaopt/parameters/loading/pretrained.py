"""What `from_pretrained` does to a Hugging Face model, apart from reading its values."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.errors import CheckpointError, StrategyWarning
from metaopt.model.families import transformers_weights
from metaopt.model.families.peft_adapters import Adapters, base_name
from metaopt.model.names import plain_name
from metaopt.parameters.loading.conversion import convert
from metaopt.parameters.loading.formats import read_json
from metaopt.parameters.loading.stored import StoredTensor
from metaopt.parameters.placement import replace_local

_MAY_BE_NEW_IN_BODY = r"(^|\.)pooler\.|\.num_batches_tracked$"
"""Checkpoints for tasks that need no pooler have none, and old ones lack BatchNorm's counter."""
_NO_LONGER_STORED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.attn\.(masked_)?bias$"
"""Buffers that old checkpoints have, and that models now compute."""


def state_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers themselves, under all their names."""
    state = model.state_dict(keep_vars=True)
    return {plain_name(k): value for k, value in state.items() if isinstance(value, torch.Tensor)}


class Pretrained:
    """A Hugging Face model inside the wrappers of PEFT and `torch.compile`.

    Its methods take and give the names that tensors have in the outermost wrapper.
    """

    def __init__(self, outer: nn.Module, model: Any, adapters: Adapters) -> None:
        self._outer, self.model, self._copies = outer, model, adapters.copies
        path = next(plain_name(name) for name, each in outer.named_modules() if each is model)
        prefix = f"{path}." if path else ""
        self._names = {
            base_name(name): prefix + name
            for name in state_of(model)
            if prefix + name not in adapters.names and prefix + name not in adapters.copies
        }
        """From the names that transformers knows."""

    @classmethod
    def inside(cls, outer: nn.Module, adapters: Adapters) -> Pretrained | None:
        model: Any = getattr(outer, "_orig_mod", outer)
        if hasattr(type(model), "get_base_model"):
            model = getattr(model.get_base_model(), "_orig_mod", model.get_base_model())
        return cls(outer, model, adapters) if transformers_weights.is_pretrained(model) else None

    def sources(
        self, stored: Mapping[str, StoredTensor], path: Path
    ) -> tuple[dict[str, StoredTensor], list[str]]:
        """Where each tensor's values are, if they are there, and the keys that have no place."""
        if _saved_config(path).get("quantization_config"):
            raise CheckpointError(
                f"{path} holds quantised weights, which only from_pretrained can read. Load the "
                "model with that, and call compose without weights=."
            )
        state = state_of(self._outer)
        wanted = {own: state[name] for own, name in self._names.items()}
        found, unused = convert(self.model, wanted, stored, path)
        sources = {name: found[own] for own, name in self._names.items() if own in found}
        for pair in self._declared_ties() * 2:  # A name may be tied to a stored one by a third.
            for name, other in (pair, pair[::-1]):
                if other in sources:
                    sources.setdefault(name, sources[other])
        harmless = [_NO_LONGER_STORED, *transformers_weights.keys_that_may_be_unused(self.model)]
        return sources, [key for key in unused if not any(re.search(p, key) for p in harmless)]

    def may_be_new(self, missing: Collection[str], path: Path) -> set[str]:
        """Those that a checkpoint need not have: a head that it was not saved with."""
        model = self.model
        patterns = [_MAY_BE_NEW_IN_BODY, *transformers_weights.keys_that_may_be_missing(model)]
        lacking = {own for own, name in self._names.items() if name in missing}
        new = {own for own in lacking if any(re.search(pattern, own) for pattern in patterns)}
        body = "" if model.base_model is model else f"{model.base_model_prefix}."
        head = {own for own in lacking if not own.startswith(body)}
        if head and type(model).__name__ in (_saved_config(path).get("architectures") or ()):
            with torch.device("meta"):  # It was saved with all that the class has by itself.
                head -= type(model)(copy.deepcopy(model.config)).state_dict().keys()
        return {self._names[own] for own in new | head}

    def match_ties(
        self, sources: Mapping[str, StoredTensor], optimizers: Sequence[Optimizer]
    ) -> None:
        """Tensors that the config ties are one if their stored values are equal, and else two."""
        for name, other in self._declared_ties():
            tensor, partner = self._tensor(name), self._tensor(other)
            if name not in sources or not isinstance(tensor, nn.Parameter):
                continue
            one, two = sources[name], sources[other]
            are_equal = one is two or torch.equal(one.sample().double(), two.sample().double())
            if are_equal and tensor is not partner and tensor.is_meta and partner.is_meta:
                self._set(name, partner)
                _forget(optimizers, tensor)
            elif tensor is partner and not are_equal:
                warnings.warn(
                    f"The config ties {name} to {other}, but their stored values differ. As "
                    "from_pretrained does, compose makes them two parameters.",
                    StrategyWarning,
                    stacklevel=6,
                )
                self._set(name, nn.Parameter(tensor.detach().clone(), tensor.requires_grad))
                _add_beside(optimizers, tensor, self._tensor(name), name)
                own = next(own for own, each in self._names.items() if each == name)
                del self.model.all_tied_weights_keys[own]

    def match_dtypes(self) -> None:
        """Some classes keep modules in float32, which only `from_pretrained` sees to."""
        for pattern, dtype in transformers_weights.dtype_plan(self.model).items():
            names = {n for own, n in self._names.items() if re.search(_regex(pattern), own)}
            names |= {name for name, original in self._copies.items() if original in names}
            for tensor in map(self._tensor, names):
                if tensor.is_meta and tensor.is_floating_point() and tensor.dtype != dtype:
                    replace_local(tensor, torch.empty(tensor.shape, dtype=dtype, device="meta"))

    def load_generation_config(self, folder: Path) -> None:
        """What the user has set since building the model stays."""
        model, file = self.model, folder / "generation_config.json"
        if not (model.can_generate() and (file.is_file() or _saved_config(folder))):
            return
        kind = type(model.generation_config)
        try:
            if file.is_file():
                loaded = kind.from_dict(read_json(file))
            else:  # Older checkpoints have these settings in their config.
                loaded = kind.from_model_config(_saved_config(folder))
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{folder} has an invalid generation config: {error}") from None
        as_built = vars(kind.from_model_config(model.config))
        for key, value in vars(model.generation_config).items():
            if value is not None and value != as_built.get(key) and not key.startswith("_"):
                setattr(loaded, key, value)
        model.generation_config = loaded

    def _declared_ties(self) -> list[tuple[str, str]]:
        ties, names = getattr(self.model, "all_tied_weights_keys", {}).items(), self._names
        return [(names[one], names[other]) for one, other in ties if {one, other} <= names.keys()]

    def _tensor(self, name: str) -> torch.Tensor:
        path, _, key = name.rpartition(".")
        return getattr(self._outer.get_submodule(path), key)  # type: ignore[no-any-return]

    def _set(self, name: str, parameter: torch.Tensor) -> None:
        path, _, key = name.rpartition(".")
        setattr(self._outer.get_submodule(path), key, parameter)


def _saved_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json") if (folder / "config.json").is_file() else {}


def _regex(pattern: str) -> str:
    return pattern.replace("*", ".*")


def _add_beside(
    optimizers: Sequence[Optimizer], partner: torch.Tensor, parameter: torch.Tensor, name: str
) -> None:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if partner in set(group["params"]):
            group["params"].append(parameter)
            group.get("param_names", []).append(name)


def _forget(optimizers: Sequence[Optimizer], parameter: torch.Tensor) -> None:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        kept = [index for index, each in enumerate(group["params"]) if each is not parameter]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][index] for index in kept]
