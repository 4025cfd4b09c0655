"""Reads and checks all that a rank needs, and changes nothing until every rank has done so."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.checkpoint.contents import Contents
from metaopt.checkpoint.files import MANIFEST, Missing, read_manifest
from metaopt.checkpoint.load_model import OFFER, SavedWeights, load_buffers, misfit
from metaopt.checkpoint.load_optimizers import SavedOptimizers
from metaopt.checkpoint.load_window import carried_window
from metaopt.checkpoint.location import Location
from metaopt.checkpoint.paths import locate
from metaopt.checkpoint.reader import Reader
from metaopt.checkpoint.replicas import standing_in
from metaopt.checkpoint.save import patience_of, require_composed, writer_of
from metaopt.checkpoint.snapshot import rule_of
from metaopt.checkpoint.sources import Sources
from metaopt.cluster import Cluster, init
from metaopt.comm.agreement import together
from metaopt.comm.layout import flat_view
from metaopt.elastic.standing import Standing
from metaopt.errors import CheckpointError, MetaoptError, StrategyWarning
from metaopt.plugin.base import MetaOptimizer
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.runtime.optimizer_state import load_into
from metaopt.runtime.state import Item, Scope

Change = Callable[[], object]


def load(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: ComposedOptimizer,
    *,
    weights_only: bool = False,
) -> Any:
    """Collective. Go on from a checkpoint, on any number of ranks, and return its `extra`.

    `folder` is a path or an fsspec URL. A checkpoint that is damaged or does not fit is a
    `CheckpointError` on every rank, and changes nothing. With `weights_only`, only the model's
    weights and buffers are taken.
    """
    cluster = init()
    with together(cluster._everyone):
        location = locate(folder, patience_of(cluster))
    return load_from(location, model, optimizer, weights_only)


def load_from(
    folder: Location, model: nn.Module, optimizer: ComposedOptimizer, weights_only: bool
) -> Any:
    cluster = init()
    writer_of(cluster).finish()
    with torch.no_grad(), cluster._replay.paused():
        with together(cluster._everyone, {"weights_only": str(weights_only)}):
            require_composed(model, optimizer, "load")
            optimizer._catch_up(replaces_state=not weights_only)
        manifest = _shared_manifest(folder, cluster)
        standing, link = standing_in(manifest), optimizer._job.link
        if optimizer._healing is not None and optimizer._healing.has_joined_since(standing):
            with together(cluster._everyone):
                return Reader(folder, manifest).value(0, "extra")
        with together(cluster._everyone, {"the checkpoint that they found": manifest["data"]}):
            restoration = _Restoration(Reader(folder, manifest), model, optimizer, weights_only)
        with together(cluster._everyone):
            restoration.weights.check_frozen()
        with contextlib.ExitStack() as undo:
            with together(cluster._everyone):
                restoration.run_user_code(undo)
            undo.pop_all()
        link.is_partly_loaded = True
        try:
            with together(cluster._everyone):
                restoration.commit(standing)
        except CheckpointError as error:  # Not `Damaged`, after which `resume` would go on.
            raise CheckpointError(
                f"{error} The run is partly loaded, so it must not go on."
            ) from error
        link.is_partly_loaded = False
    for remark in restoration.remarks:
        warnings.warn(f"{folder}: {remark}", StrategyWarning, stacklevel=3)
    return restoration.extra


def _shared_manifest(folder: Location, cluster: Cluster) -> dict[str, Any]:
    """Collective. One that only some ranks find is not damaged, and must not be passed over."""
    missing = None
    with together(cluster._everyone):
        try:
            manifest = read_manifest(folder)
        except Missing as error:
            missing = error
    number = cluster.rank + 1
    finds, lacks = cluster._everyone.largest([0, number] if missing else [number, 0])
    if finds and lacks:
        raise CheckpointError(
            f"Rank {finds - 1} finds {folder / MANIFEST}, but rank {lacks - 1} does not. All ranks "
            "must share the folder or the store."
        )
    if missing:
        raise missing
    return manifest


class _Restoration:
    """Reads and checks. Then comes what may fail and can be undone, and last what can't be."""

    def __init__(
        self, reader: Reader, model: nn.Module, optimizer: ComposedOptimizer, weights_only: bool
    ) -> None:
        self.remarks: list[str] = []
        self._reader, self._model, self._optimizer = reader, model, optimizer
        self._run, self._job, self._weights_only = optimizer._state, optimizer._job, weights_only
        self._contents, self._sources = Contents(model, self._run), Sources(reader, self._run)
        replica = None if weights_only else self._sources.replica
        self.weights = SavedWeights(reader, self._contents, self._job, replica, weights_only)
        if self.weights.replicas_differ:
            self.remarks.append("its replicas were in mid-block. All go on from their mean.")
        self.extra = reader.value(self._sources.twin, "extra")
        self._buffers = reader.value(self._sources.twin, "buffers")
        if weights_only:
            return

        self._check_optimizer()
        self._user_changes = self._read(self._run.of_user())
        self._own_changes = self._read([*self._run.counters(), *self._run.of_process()])
        self._schedulers = reader.value(self._sources.twin, "schedulers")
        self._kept, self._generations = self._plan_generations()
        if not self._generations:
            self._read_sharded_state()
            self._optimizers.read(borrow=True)
        # What no rank needs must be sound too, or a damaged checkpoint would pass for a good one.
        cluster = self._run.cluster
        reader.verify(range(cluster.rank, reader.world_size, cluster.world_size))

    def run_user_code(self, undo: contextlib.ExitStack) -> None:
        for module in self._model.modules():
            table = torch_private.tensor_tables(module)[1]
            undo.callback(
                _put_back, table, {k: (b, b if b is None else b.clone()) for k, b in table.items()}
            )
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
        undo.callback(self._job.window.drift.note_versions)
        try:
            load_buffers(self._model, self._buffers, self._reader)
            if self._weights_only:
                return
            for item in self._run.of_user():
                undo.callback(_try_to_load, item, copy.deepcopy(item.save()))
            for change in self._user_changes:
                change()
            if not self._generations:
                for each in self._job.table.optimizers:
                    undo.callback(load_into, each, each.state_dict(), self._job)
                self._optimizers.apply()
        except MetaoptError:
            raise
        except Exception as error:
            raise misfit(self._reader, f"a load_state_dict raised {error!r:.300}") from error

    def commit(self, standing: Standing | None) -> None:
        job = self._job
        if self._weights_only:
            self.weights.apply()
            self._optimizer._loaded_weights(
                [p for p in job.table.params if p.name in self.weights.names]
            )
            return
        if self._generations:
            if not self._kept:
                job.clear(self._run.packing_for(self._sources.place))
            for tensors in self._generations:
                job.admit(tensors)
            self._read_sharded_state()
        if self._generations or self._optimizers.has_borrowed:
            self._optimizers.read(borrow=False)
            self._optimizers.apply()
        self.weights.apply()
        job.window.accept_parameters()
        for member in self._run.members:  # For whatever the checkpoint does not cover.
            member.weights_loaded({param.name for param in job.table.params})
        for change in (*self._own_changes, *self._sharded_changes):
            change()
        for member in self._run.members:
            self._fill_pieces(member)
        for scheduler, (_, behind) in zip(self._run.schedulers, self._schedulers, strict=True):
            scheduler._resume(behind)
        if job.membership is not None:
            job.membership.note_load(standing)
        self._run.unclaimed, job.table.was_loaded = self._unclaimed, False
        self._optimizer._resumed()

    def _check_optimizer(self) -> None:
        reader, saved, run = self._reader, self._reader.summary, self._run
        if (own := rule_of(run)) != saved["optimizer"]:
            raise misfit(reader, f"it was saved with {saved['optimizer']}, not {own}. {OFFER}")
        if self._contents.groups != saved["groups"]:
            raise misfit(
                reader,
                f"its {len(saved['groups'])} parameter groups are not this optimizer's. "
                f"Add the groups that the run added before you load. {OFFER}",
            )
        if (count := len(reader.value(self._sources.twin, "schedulers"))) != len(run.schedulers):
            raise misfit(
                reader,
                f"it has {count} wrapped schedulers, but this optimizer has "
                f"{len(run.schedulers)}. Call wrap_scheduler before you load. {OFFER}",
            )
        keys = reader.own(self._sources.twin)["values"]
        there = {key.removeprefix("tracked/") for key in keys if key.startswith("tracked/")}
        self._unclaimed: dict[str, Any] = {}
        for name in sorted(there - run.tracked.keys()):
            self.remarks.append(f"it holds {name!r}, which is not loaded until you track it.")
            for rank in self._sources.of(f"tracked/{name}", Scope.DATA_RANK):
                self._unclaimed[name] = reader.value(rank, f"tracked/{name}")
        for name in sorted(run.tracked.keys() - there):
            self.remarks.append(f"it holds nothing for {name!r}, which starts afresh.")

    def _plan_generations(self) -> tuple[bool, list[list[torch.Tensor]]]:
        """Whether the parameters that are being trained stay as they are, and those to admit.

        Buckets and shards follow the order in which parameters were unfrozen, so a run goes on bit
        for bit only if that order and the packing are the saved ones.
        """
        saved: dict[int, list[torch.Tensor]] = {}
        for name, (tensor, *_) in self._contents.held.items():
            generation = self._reader.summary["parameters"].get(name, {}).get("intake")
            if generation is not None:
                saved.setdefault(generation, []).append(tensor)
        generations, table = [saved[number] for number in sorted(saved)], self._job.table
        numbers = {t: number for number, tensors in enumerate(generations) for t in tensors}
        differs = any(numbers.get(param.tensor) != param.generation for param in table.params)
        differs |= self._run.packing_for(self._sources.place) != self._job.reducer.packing
        regroups = differs and all(param.tensor in numbers for param in table.params)
        if regroups and self._sources.same_ranks and self._job.reducer.can_admit_later:
            return False, generations
        new = [rest for ts in generations if (rest := [t for t in ts if not table.find(t)])]
        if new and not self._job.reducer.can_admit_later:
            raise misfit(self._reader, "it trained parameters that were frozen at this compose.")
        return True, new

    def _read(self, items: Sequence[Item]) -> list[Change]:
        changes: list[Change] = []
        for item in items:
            if not self._reader.has(self._sources.twin, item.key):
                continue
            values = [
                self._reader.value(r, item.key) for r in self._sources.of(item.key, item.scope)
            ]
            if values:
                value = values if item.scope is Scope.ALL_DATA_RANKS else values[0]
                changes.append(functools.partial(item.load, value))
            elif item.scope is not Scope.PROCESS:
                name = item.key.partition("/")[2]
                self.remarks.append(f"the state of {name} was each rank's own, and starts afresh.")
        return changes

    def _read_sharded_state(self) -> None:
        """All that depends on which shards this rank has."""
        reader, sources, job = self._reader, self._sources, self._job
        self._optimizers = SavedOptimizers(reader, sources, job)
        count, layout = reader.summary["micro_batches"], sources.place["layout"]
        window = reader.value(sources.twin, "window") if sources.same_layout else None
        if count and not sources.same_layout:
            window = carried_window(reader, sources, job)
            if window is None:
                self.remarks.append(
                    f"the {count} micro-batches of its open window are dropped, since metaopt 0.1 "
                    "saved them in a form that fits only the same ranks and sharding."
                )
        self._sharded_changes: list[Change] = [
            functools.partial(job.window.load_state_dict, window, layout),
            *self._read(self._run.of_members()),
        ]

    def _fill_pieces(self, member: MetaOptimizer) -> None:
        """One at a time, since the member holds as much already."""
        placements = {param.name: param.placement for param in self._job.table.params}
        for key, name, part, values, of_replica in member.pieces():
            replica = self._sources.origin if of_replica else None
            saved = self._reader.part(f"{member.name}/{key}", name, placements[name], part, replica)
            if saved is not None:
                flat_view(values).copy_(saved)


def _try_to_load(item: Item, state: Any) -> None:
    with contextlib.suppress(Exception):  # The load has failed already, and that is the error.
        item.load(state)


def _put_back(table: dict[str, Any], buffers: dict[str, tuple[Any, Any]]) -> None:
    table.clear()
    for key, (buffer, values) in buffers.items():
        table[key] = buffer
        if buffer is not None:
            buffer.data = values
