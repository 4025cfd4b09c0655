"""Has the state dicts of a divided model, and of its optimizer, say when they are pickled."""

from __future__ import annotations

import collections
import copy
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from metaopt.cluster.lone_saves import divide_among, note_save, take_note
from metaopt.parameters.placement import is_partial


def watch(model: nn.Module, replica: Sequence[int]) -> None:
    """`replica` has the ranks among which the model is divided, if it is."""
    take_note()
    for module in model.modules():
        if any(map(is_partial, module.parameters(recurse=False))):
            module.register_state_dict_post_hook(functools.partial(_mark))
            divide_among(replica)


class SavedShare(dict[str, Any]):
    """An entry of one rank's optimizer state. It is pickled as a plain mapping."""

    def __init__(self, values: Mapping[str, Any], replica: Sequence[int]) -> None:
        super().__init__(values)
        self._replica = replica

    def __reduce_ex__(self, protocol: Any) -> Any:
        note_save(self._replica)
        return collections.OrderedDict, (), None, None, iter(self.items())

    def __copy__(self) -> SavedShare:
        return SavedShare(self, self._replica)

    def __deepcopy__(self, memo: dict[int, Any]) -> SavedShare:
        return SavedShare(copy.deepcopy(dict(self), memo), self._replica)


class _Metadata(collections.OrderedDict[str, Any]):
    """That of a module with shares, in `state`. It is pickled with that, as a plain mapping."""

    def __init__(self, values: Mapping[str, Any], state: Any, keys: Sequence[str]) -> None:
        super().__init__(values)
        self._state, self._keys = weakref.ref(state), keys

    def __reduce__(self) -> Any:
        state = self._state() or {}  # The script may have put whole tensors there since.
        if any(
            torch.is_tensor(value := state.get(key)) and is_partial(value) for key in self._keys
        ):
            note_save()
        return collections.OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> Mapping[str, Any]:
        state = memo.get(id(self._state()))
        return dict(self) if state is None else _Metadata(self, state, self._keys)


def _mark(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    if hasattr(state, "_metadata"):
        keys = [prefix + name for name, _ in module.named_parameters(recurse=False)]
        state._metadata[prefix[:-1]] = _Metadata(metadata, state, keys)
