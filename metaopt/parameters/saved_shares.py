"""Notices that only some ranks have saved a `state_dict()`, where each has only its share.

No rank can know that as it saves, since every rank may save its own. So the ranks compare notes as
the next window closes, and as the job ends.
"""

from __future__ import annotations

import collections
import copy
import functools
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from metaopt.cluster.exit_status import exit_with
from metaopt.comm import faults
from metaopt.parameters.placement import is_partial

PROBLEM = (
    "Only some ranks have saved the state_dict() of the model or of its optimizer, which on each "
    "holds only that rank's share, so the file lacks the rest. On all ranks, call metaopt.save or "
    "metaopt.save_pretrained. Or call metaopt.full_state_dict(model) and "
    "optimizer.full_state_dict() on all, and save those on one."
)

_SAVED = "saved its share"
_replica: Sequence[int] = ()


def watch(model: nn.Module, replica: Sequence[int]) -> None:
    """`replica` has the ranks among which the model is divided, if it is."""
    global _replica
    take_note()
    for module in model.modules():
        if any(map(is_partial, module.parameters(recurse=False))):
            module.register_state_dict_post_hook(functools.partial(_mark))
            _replica = replica


def note_save(replica: Sequence[int] = ()) -> None:
    """This rank is pickling a share of what those ranks divide, or else of the watched model."""
    if faults.heartbeat is not None:
        faults.heartbeat.leave_with(_SAVED, asking=replica or _replica)
        _check_at_exit()


def take_note() -> bool:
    """Whether this rank has pickled a share since the last call."""
    heartbeat = faults.heartbeat
    if heartbeat is None or not heartbeat.farewell:
        return False
    heartbeat.leave_with("", asking=())
    return True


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


@functools.cache
def _check_at_exit() -> None:
    exit_with(1, when=_report_if_alone)


def _report_if_alone() -> bool:
    heartbeat = faults.heartbeat
    if heartbeat is None or not heartbeat.farewell or hasattr(sys, "last_value"):
        return False
    heartbeat.stop()
    if is_alone := any(farewell != _SAVED for farewell in heartbeat.farewells):
        print(f"error: {PROBLEM}", file=sys.stderr)
    return is_alone
