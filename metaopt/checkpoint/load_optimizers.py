"""Reads the state of the user's optimizers for this rank's shards."""

from __future__ import annotations

from typing import Any

from metaopt.checkpoint.load_model import OFFER, misfit
from metaopt.checkpoint.reader import Reader, unflatten
from metaopt.checkpoint.snapshot import extent_of
from metaopt.checkpoint.sources import Sources
from metaopt.model.forward import tensors_in
from metaopt.parameters.shard import Shard
from metaopt.plugin.job import Job
from metaopt.runtime.optimizer_state import load_into, put_together, settings_of, take_apart
from metaopt.runtime.state import Scope

_SAME_LAYOUT = f"Resume with the ranks and the sharding that it was saved with. {OFFER}"


class SavedOptimizers:
    """It changes nothing until `apply`."""

    def __init__(self, reader: Reader, sources: Sources, job: Job) -> None:
        self._reader, self._sources, self._job = reader, sources, job
        self._settings = reader.value(sources.twin, "settings")
        rests, states = zip(*map(take_apart, job.table.optimizers), strict=True)
        # Some optimizers make state as they are built, which a parameter keeps until it is trained.
        untrained = {
            tensor: state
            for each in states
            for tensor, state in each.items()
            if not (job.window.closed and job.table.find(tensor))
        }
        saved = {s.param.tensor: state for s in job.shards.all if (state := self._state_of(s))}
        self._packed = [
            put_together(optimizer, rest, untrained | saved)
            for optimizer, rest in zip(job.table.optimizers, self._rests() or rests, strict=True)
        ]

    def apply(self) -> None:
        for optimizer in self._job.table.optimizers:
            load_into(optimizer, self._packed.pop(0), self._job)
        for group, saved in zip(self._job.table.groups, self._settings, strict=True):
            group.update(settings_of(saved))

    def _rests(self) -> list[dict[str, Any]] | None:
        """What the optimizers' state dicts held besides each parameter's state."""
        reader, sources, job = self._reader, self._sources, self._job
        if not reader.has(sources.twin, "optimizers"):
            return None
        rests: list[dict[str, Any]] = reader.value(sources.twin, "optimizers")
        is_partial = job.shards.count > 1 or job.shards.are_partial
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

    def _state_of(self, shard: Shard) -> dict[str, Any]:
        placement, elements = self._job.shards.state_placement(shard)
        state = self._other_state(shard, extent_of(placement, elements))
        for kind in sorted(self._reader.kinds[shard.name]):
            if kind.startswith("state/"):
                values = self._reader.part(
                    kind, shard.name, placement, elements, self._sources.ranks
                )
                if values is not None:
                    if shard.part is None:
                        values = unflatten(values, placement.local_shape, placement.order)
                    state[kind.removeprefix("state/")] = values
        return state

    def _other_state(self, shard: Shard, extent: list[Any]) -> dict[str, Any]:
        """What is not shaped like the weight, such as a step count."""
        reader, key = self._reader, f"state/{shard.name}"
        if not (ranks := [rank for rank in self._sources.ranks if reader.has(rank, key)]):
            return {}
        for rank in ranks:
            if reader.indices[rank]["shards"].get(shard.name, extent) == extent:
                return dict(reader.value(rank, key))
        if reader.agree(ranks, key) and not _has_arrays(state := reader.value(ranks[0], key)):
            return dict(state)
        raise misfit(
            reader,
            f"the optimizer's state for {shard.name} belongs to other shards, and is not shaped "
            f"like the weight, so it can't be resharded. {_SAME_LAYOUT}",
        )


def _has_arrays(value: Any) -> bool:
    return any(tensor.numel() > 1 for tensor in tensors_in(value))
