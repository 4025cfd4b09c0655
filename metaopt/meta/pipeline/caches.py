"""Lets each rank keep only its own layers of a key-value cache.

Every rank has the cache object, since the code around the blocks asks it for lengths. A stage
tells the others what it has changed in there, and they get placeholders for its tensors.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from metaopt.meta.pipeline.packing import Form, pack, unpack
from metaopt.plugin import Placeholder, families


class CachePath(NamedTuple):
    """The indices and names that lead from the list of a call's caches to one thing in them."""

    keys: tuple[Any, ...]


class Change(NamedTuple):
    """What is now at a path, as it travels."""

    path: CachePath
    data: bytes
    tensors: Sequence[torch.Tensor] = ()
    """Only if a later stage reads them."""


class _Container(NamedTuple):
    kind: Any


class _Counter(NamedTuple):
    """A tensor of one integer. All ranks need its value, and a static cache adds to it in place."""

    value: Any
    dtype: torch.dtype


class _Absent(NamedTuple):
    pass


State = dict[CachePath, Any]
"""A container comes before what it holds."""


class Caches:
    """Those that one call was given. Each stage starts from what they held before the call."""

    def __init__(self, caches: Sequence[Any], device: torch.device) -> None:
        self.given, self._device = list(caches), device
        self._first = self._start = self._state()
        self._own: dict[int, State] = {}
        # A recurrent state changes in place. Keys and values are only appended.
        self._backups = [
            (value, value.clone())
            for path, value in self._first.items()
            if torch.is_tensor(value) and not isinstance(value, Placeholder)
            if not families.is_keys_or_values(path.keys[-1])
        ]

    def undo(self) -> None:
        """Before the call runs again."""
        self._own.clear()
        for tensor, earlier in self._backups:
            tensor.copy_(earlier)

    def catch_up(self, changes: Mapping[int, Sequence[Change]]) -> None:
        """Do what these stages have done. What changes from here on is the running stage's."""
        for stage in sorted(changes):
            own = self._own.get(stage)
            self._apply(own or {change.path: self._received(change) for change in changes[stage]})
        self._start = self._state()

    def end_stage(self, stage: int, needed: Collection[CachePath]) -> list[Change]:
        """Take back what the stage has changed, and return that with the `needed` values."""
        state = self._state()
        self._own[stage] = own = _difference(self._start, state)
        self._apply(_difference(state, self._first))
        self._start = self._first
        packed = {path: pack(value) for path, value in own.items()}
        return [
            Change(path, data, tensors if path in needed else ())
            for path, (data, tensors) in packed.items()
        ]

    def _state(self) -> State:
        return dict(_entries(self.given, ()))

    def _received(self, change: Change) -> Any:
        tensors = iter(change.tensors)

        def make(form: Form) -> torch.Tensor:
            if change.tensors:
                return next(tensors)
            placeholder = Placeholder(form.empty("meta"), self._device, "the key-value cache")
            placeholder.origins = frozenset([change.path])
            return placeholder

        value = unpack(change.data, make)[0]
        return self._device if isinstance(value, torch.device) else value

    def _apply(self, changes: State) -> None:
        for (keys,), value in changes.items():
            table: Any = self.given
            for key in keys[:-1]:
                table = _table_of(table[key])
            if isinstance(value, _Absent):
                del table[keys[-1]]
                continue
            if isinstance(value, _Container):
                value = value.kind.__new__(value.kind)
            elif isinstance(value, _Counter):
                value = torch.tensor(value.value, dtype=value.dtype, device=self._device)
            if isinstance(table, list) and keys[-1] == len(table):
                table.append(value)
            else:
                table[keys[-1]] = value


def _table_of(value: Any) -> Any:
    """What holds the contents of a container, or `None` for anything else."""
    if isinstance(value, list | dict):
        return value
    return vars(value) if families.is_cache(value) else None


def _entries(table: Any, keys: tuple[Any, ...]) -> Iterator[tuple[CachePath, Any]]:
    for key, value in enumerate(table) if isinstance(table, list) else table.items():
        path = CachePath((*keys, key))
        if (inner := _table_of(value)) is not None:
            yield path, _Container(type(value))
            yield from _entries(inner, path.keys)
        elif type(value) is torch.Tensor and value.ndim == 0 and not value.is_floating_point():
            yield path, _Counter(value.item(), value.dtype)
        else:
            yield path, value


def _difference(old: State, new: State) -> State:
    """Removals come first, and from the back, so that the other indices of a list hold."""

    def is_same(one: Any, other: Any) -> bool:
        return one is other or (isinstance(one, _Container | _Counter) and one == other)

    removed = {path: _Absent() for path in reversed(old) if path not in new}
    return removed | {p: v for p, v in new.items() if p not in old or not is_same(v, old[p])}
