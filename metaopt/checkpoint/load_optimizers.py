"""Reads the state of the user's optimizers for this rank's shards."""

from __future__ import annotations

from typing import Any

import torch

from metaopt.checkpoint.directory import OTHER_STATE
from metaopt.checkpoint.load_model import OFFER, misfit
from metaopt.checkpoint.reader import Reader, unflatten
from metaopt.checkpoint.sources import Sources
from metaopt.model.forward import tensors_in
from metaopt.parameters.placement import Placement
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import nested_optimizers
from metaopt.plugin.job import Job
from metaopt.runtime.optimizer_state import load_into, put_together, settings_of, take_apart
from metaopt.runtime.state import Scope

_SAME_LAYOUT = f"Resume with the ranks and the sharding that it was saved with. {OFFER}"


class SavedOptimizers:
    """Loads the state without holding it twice.

    While a load can be undone, the optimizer's present tensors must stay. So they stand in for the
    saved ones in a trial of its `load_state_dict`, and are replaced once all ranks have succeeded.
    """

    def __init__(self, reader: Reader, sources: Sources, job: Job) -> None:
        self._reader, self._sources, self._job = reader, sources, job
        self._settings = reader.value(sources.twin, "settings")
        self.has_borrowed = False
        """Whether present tensors stand in for saved ones, so that it must all be done again."""

    def read(self, borrow: bool) -> None:
        """With `borrow` it changes nothing. Without, it first frees the state that it replaces."""
        job, self.has_borrowed = self._job, False
        if not borrow:
            self._free_state()
        rests, states = zip(*map(take_apart, job.table.optimizers), strict=True)
        present = {tensor: state for each in states for tensor, state in each.items()}
        # Some optimizers make state as they are built, which a parameter keeps until it is trained.
        untrained = {
            t: s for t, s in present.items() if not (job.window.closed and job.table.find(t))
        }
        saved = {
            shard.param.tensor: state
            for shard in job.shards.all
            if (
                state := self._state_of(
                    shard, present.get(shard.param.tensor, {}) if borrow else {}
                )
            )
        }
        self._packed = [
            put_together(optimizer, rest, untrained | saved)
            for optimizer, rest in zip(job.table.optimizers, self._rests() or rests, strict=True)
        ]

    def apply(self) -> None:
        for optimizer in self._job.table.optimizers:
            load_into(optimizer, self._packed.pop(0), self._job)
        for group, saved in zip(self._job.table.groups, self._settings, strict=True):
            group.update(settings_of(saved))

    def _free_state(self) -> None:
        nested = {each: nested_optimizers(each) for each in self._job.table.optimizers}
        for param in self._job.table.params:
            if self._job.window.closed or self._kinds(param.name):
                for optimizer in nested[param.optimizer]:
                    optimizer.state.pop(param.tensor, None)

    def _kinds(self, name: str) -> list[str]:
        return [kind for kind in self._reader.directory.kinds(name) if kind.startswith("state/")]

    def _rests(self) -> list[dict[str, Any]] | None:
        """What the optimizers' state dicts held besides each parameter's state."""
        reader, sources, job = self._reader, self._sources, self._job
        if not reader.has(sources.twin, "optimizers"):
            return None
        rests: list[dict[str, Any]] = reader.value(sources.twin, "optimizers")
        is_partial = not job.shards.are_everything
        is_partial = is_partial or sources.place["number of shards"] > 1 or sources.place["split"]
        if not sources.of("optimizers", Scope.SHARDS) or (
            is_partial and not sources.same_layout and _has_arrays(rests)
        ):
            raise misfit(
                reader,
                "the optimizer's state_dict() holds one rank's values outside its 'state', where "
                f"they can't be resharded. {_SAME_LAYOUT}",
            )
        return rests

    def _state_of(self, shard: Shard, present: dict[Any, Any]) -> dict[str, Any]:
        placement, elements = self._job.shards.state_placement(shard)
        state = self._other_state(shard, placement, elements)
        shape = placement.local_shape if shard.part is None else (len(elements),)
        for kind in self._kinds(shard.name):
            key = kind.removeprefix("state/")
            if isinstance(values := present.get(key), torch.Tensor) and values.shape == shape:
                state[key], self.has_borrowed = values, True
                continue
            values = self._reader.part(kind, shard.name, placement, elements, self._sources.origin)
            if values is not None:
                is_whole = shard.part is None
                state[key] = unflatten(values, shape, placement.order) if is_whole else values
        return state

    def _other_state(self, shard: Shard, placement: Placement, elements: range) -> dict[str, Any]:
        """What is not shaped like the weight, such as a step count."""
        reader, name, origin = self._reader, shard.name, self._sources.origin
        if not (pieces := list(reader.directory.pieces(OTHER_STATE, name, origin, elements))):
            return {}
        for piece in pieces:  # Version 1 does not say to which elements it belongs.
            if reader.version == 1 or piece[1:] == (elements.start, elements.stop, placement.split):
                return reader.other_state(name, piece)
        if reader.directory.agree(f"state/{name}", origin):
            state = reader.other_state(name, pieces[0])
            if not _has_arrays(state):
                return state
        raise misfit(
            reader,
            f"the optimizer's state for {shard.name} belongs to other shards, and is not shaped "
            f"like the weight, so it can't be resharded. {_SAME_LAYOUT}",
        )


def _has_arrays(value: Any) -> bool:
    return any(tensor.numel() > 1 for tensor in tensors_in(value))
