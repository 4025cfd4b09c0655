"""What trials have shown about the layers that may skip positions.

The first window with a new *form* of batch runs whole, as a trial. A layer may skip padding if its
output got no gradient there, and may skip a repeated prefix if its input was the same there. So
what the model and the user's loss really read decides, and no list of models.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

ALL = ""
"""In the place of a layer's name, for what was seen between the blocks."""


class Form(NamedTuple):
    toggle: str
    inputs: str
    """The names of the model's tensor arguments, and the kinds of padding."""
    is_training: bool


class Verdict(enum.IntEnum):
    """The highest that any rank or call has for a layer counts."""

    SKIPS = 0
    LEFT_OUT = 1
    """Its input has no vector for each position, as that of a norm of each head."""
    FAILS = 2


Seen = dict[Form, dict[str, Verdict]]


class Findings:
    """The same on all ranks of a replica, since they change only as a window closes."""

    def __init__(self) -> None:
        self.layers: dict[Form, frozenset[str]] = {}
        """Those that may skip."""
        self._gaps: dict[tuple[Form, str], list[torch.Tensor]] = collections.defaultdict(list)
        self._seen: Seen = {}

    def note(self, form: Form, layer: str, gap: torch.Tensor) -> None:
        """A `gap` above 0 fails the layer. One that is not finite shows nothing."""
        self._gaps[form, layer].append(gap.detach().float())

    def fail(self, form: Form, layer: str) -> None:
        _merge(self._seen, {form: {layer: Verdict.FAILS}})

    def leave_out(self, form: Form, layer: str) -> None:
        _merge(self._seen, {form: {layer: Verdict.LEFT_OUT}})

    def take_seen(self) -> Seen:
        """What this rank has noted since the last call. The host waits for the device."""
        gaps, seen = self._gaps, self._seen
        self._gaps, self._seen = collections.defaultdict(list), {}
        largest = [torch.stack(each).nan_to_num(-1, -1).max() for each in gaps.values()]
        read: list[float] = torch.stack(largest).tolist() if gaps else []
        for (form, layer), gap in zip(gaps, read, strict=True):
            if gap >= 0:
                _merge(seen, {form: {layer: Verdict.FAILS if gap else Verdict.SKIPS}})
        return seen

    def conclude(self, of_ranks: Iterable[Seen]) -> Seen:
        """Take in what all ranks have seen. Returns the trials that have come to an end."""
        merged: Seen = {}
        for seen in of_ranks:
            _merge(merged, seen)
        ended = {form: layers for form, layers in merged.items() if ALL in layers}
        for form, layers in ended.items():
            passed = (name for name, verdict in layers.items() if verdict is Verdict.SKIPS)
            self.layers[form] = frozenset(passed if layers[ALL] is Verdict.SKIPS else ())
        return ended

    def state_dict(self) -> dict[str, Any]:
        return {"forms": [[*form, sorted(names)] for form, names in sorted(self.layers.items())]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.layers = {Form(*form): frozenset(names) for *form, names in state.get("forms", ())}


def _merge(seen: Seen, more: Seen) -> None:
    for form, layers in more.items():
        known = seen.setdefault(form, {})
        known |= {name: max(each, known.get(name, each)) for name, each in layers.items()}
