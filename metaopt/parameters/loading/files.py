"""`compose`'s `weights=`: for each of a model's tensors, where its values are."""

from __future__ import annotations

import collections
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.errors import CheckpointError
from metaopt.model.blocks import is_ordinary
from metaopt.model.families.peft_adapters import Adapters
from metaopt.parameters.loading import formats, saved_adapter
from metaopt.parameters.loading.hub import ADAPTER_NAMES, locate
from metaopt.parameters.loading.initialisers import bytes_of
from metaopt.parameters.loading.pretrained import Pretrained, state_of
from metaopt.parameters.loading.stored import StoredTensor

SAMPLED_TENSORS = 32
"""How many tensors give a few values each to the fingerprint."""


class WeightFiles:
    """Files of weights, checked against a model. Values are read on demand.

    A Hugging Face model also gets the ties, the float32 modules and the generation config that
    `from_pretrained` would give it, and the optimizers follow a change of ties.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str],
        model: nn.Module,
        optimizers: Sequence[Optimizer] = (),
    ) -> None:
        if not isinstance(weights, str | os.PathLike) or not os.fspath(weights):
            raise CheckpointError(f"weights= takes a path or a name, but got {weights!r:.80}.")
        self.new: list[str] = []
        """The model's tensors that the files need not have, and don't."""
        self.unused: list[str] = []
        """The stored tensors for which a Hugging Face model has no place."""
        self.fingerprint = 0
        """Tells most other files from these."""
        self._sources: dict[str, list[StoredTensor]] = {}
        """More than one for tied weights that are stored under several names."""
        self._label = os.fspath(weights)

        adapters = Adapters(model)
        if pretrained := Pretrained.inside(model, adapters):
            self._open_pretrained(locate(weights), model, pretrained, adapters, optimizers)
        else:
            self._open_plain(self._list_plain(Path(weights).expanduser(), model), model)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def stored(self, name: str) -> list[StoredTensor]:
        """The places that have a tensor's values."""
        return self._sources[name]

    def read(self, name: str, parts: Sequence[StoredTensor], out: torch.Tensor) -> None:
        """`parts` are the same part of each that `stored` gives."""
        parts[0].read_into(out)
        for part in parts[1:]:
            if not torch.equal(out, part.read_into(torch.empty_like(out))):
                raise CheckpointError(
                    f"{self._label} has {name} under several names, with values that differ. "
                    "Build the model with tie_word_embeddings=False."
                )

    def _list(self, files: list[Path]) -> dict[str, StoredTensor]:
        stored = formats.tensors_in(files)
        digest = hashlib.blake2b(str(self.fingerprint).encode(), digest_size=7)
        for key in sorted(stored)[:: len(stored) // SAMPLED_TENSORS + 1]:
            digest.update(bytes_of(stored[key].sample()).numpy().data)
        self.fingerprint = int.from_bytes(digest.digest())
        return stored

    def _list_plain(self, path: Path, model: nn.Module) -> dict[str, StoredTensor]:
        """A file beside the export counts if it has only tensors that the export lacks."""
        stored = self._list(formats.files_of(path))
        self._assign(stored, model)
        if (missing := set(self._missing(model))) and formats.standard_files_of(path):
            others = formats.other_files_of(path)
            stored |= self._list([f for f in others if formats.tensors_in([f]).keys() <= missing])
        if unused := sorted(stored.keys() - state_of(model).keys()):
            self._assign(stored, model)
            self._require(self._missing(model))
            raise CheckpointError(
                f"{self._label} has {len(unused)} tensors for which the model has no place: "
                f"{unused[:3]}. Build the model that they were saved from."
            )
        return stored

    def _open_plain(self, stored: Mapping[str, StoredTensor], model: nn.Module) -> None:
        self._assign(stored, model)
        self._require(self._missing(model))
        self.unused = sorted(stored.keys() - state_of(model).keys())
        self._sources = {name: each[-1:] for name, each in self._sources.items()}

    def _open_pretrained(
        self,
        path: Path,
        model: nn.Module,
        pretrained: Pretrained,
        adapters: Adapters,
        optimizers: Sequence[Optimizer],
    ) -> None:
        trained: dict[str, StoredTensor] = {}
        to_merge: dict[str, StoredTensor] = {}
        if (path / ADAPTER_NAMES[0]).is_file():
            saved, has_base = self._list([path / ADAPTER_NAMES[1]]), formats.standard_files_of(path)
            if has_base and not saved_adapter.has_adapter(model):
                to_merge = saved
            else:
                trained = saved_adapter.adapter_sources(path, saved, model)
                path = path if has_base else saved_adapter.locate_base(path)
        stored = self._list(formats.files_of(path))
        state = state_of(model)
        is_state_dict = {state[key] for key in state.keys() & stored.keys()} == set(state.values())
        if (
            is_state_dict
            and not to_merge
            and (adapters.names or not (path / "config.json").is_file())
        ):
            self._open_plain(stored | trained, model)
            return

        adapters.require_supported(state)
        sources, self.unused = pretrained.sources(stored, path)
        if to_merge:
            trained = saved_adapter.merged_sources(path, to_merge, pretrained.model, sources)
            sources, trained = sources | trained, {}
        self._assign(sources | trained, model)
        missing = [name for name in self._missing(model) if name not in adapters.copies]
        new = pretrained.may_be_new(missing, path) | adapters.names
        self._require([name for name in missing if name not in new])

        pretrained.load_generation_config(path)
        pretrained.match_ties(sources, optimizers)
        pretrained.match_dtypes()
        self._assign(sources | trained, model)
        for copy, original in adapters.copies.items():
            if original in self:
                self._sources.setdefault(copy, self._sources[original])
        self.new = self._missing(model)

    def _assign(self, sources: Mapping[str, StoredTensor], model: nn.Module) -> None:
        """Tied weights need to be stored under only one of their names."""
        state = state_of(model)
        found: dict[torch.Tensor, dict[StoredTensor, None]] = collections.defaultdict(dict)
        for name, tensor in state.items():
            if name in sources:
                if _is_quantised(tensor) and sources[name].dtype.is_floating_point:
                    raise CheckpointError(
                        f"The model's {name} is quantised, but {self._label} has it as "
                        f"{sources[name].dtype}. Load the model before you quantise it, and call "
                        "compose without weights=."
                    )
                if (shape := sources[name].shape) != tensor.shape:
                    raise CheckpointError(
                        f"{self._label} has {name} in shape {tuple(shape)}, not "
                        f"{tuple(tensor.shape)}."
                    )
                found[tensor][sources[name]] = None
        self._sources = {name: list(found[t]) for name, t in state.items() if t in found}

    def _missing(self, model: nn.Module) -> list[str]:
        return [name for name in state_of(model) if name not in self]

    def _require(self, missing: Sequence[str]) -> None:
        if missing:
            raise CheckpointError(
                f"{self._label} lacks {len(missing)} of the model's tensors: {missing[:3]}."
            )


def _is_quantised(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not (is_ordinary(tensor) or tensor.is_complex())
