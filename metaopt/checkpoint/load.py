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
from metaopt.progress import progress_bar
from metaopt.runtime.driver import Driver
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.runtime.optimizer_state import load_into
from metaopt.runtime.state import SCHEDULERS, TRACKED, Item, Owner, Scope, tracked_among

Change = Callable[[], object]

_OF_SHARDS = (Scope.ELEMENTS, Scope.WINDOW, Scope.SHARDS, Scope.RANK)
"""Items of these scopes are read once this rank has the shards with which it will go on."""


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
    with together(cluster.everyone):
        location = locate(folder, patience_of(cluster))
    return load_from(location, model, optimizer, weights_only)


def load_from(
    folder: Location, model: nn.Module, optimizer: ComposedOptimizer, weights_only: bool
) -> Any:
    cluster = init()
    writer_of(cluster).finish()
    # How much a rank needs of a checkpoint turns out only as it reads, so the bar has no total.
    shown = cluster.is_main and cluster.everyone.has_real_peers
    bar = progress_bar("Loading rank 0's part", None, "B", shown)
    with bar, torch.no_grad(), cluster.replay.paused():
        with together(cluster.everyone, {"weights_only": str(weights_only)}):
            require_composed(model, optimizer, "load")
            driver_of(optimizer).catch_up(replaces_state=not weights_only)
        manifest = _shared_manifest(folder, cluster)
        driver = driver_of(optimizer)
        standing, link = standing_in(manifest), driver.job.link
        if driver.healing is not None and driver.healing.has_joined_since(standing):
            with together(cluster.everyone):
                return Reader(folder, manifest).value(0, "extra")
        with together(cluster.everyone, {"the checkpoint that they found": manifest["data"]}):
            reader = Reader(folder, manifest, on_read=bar.update)
            restoration = _Restoration(reader, model, driver, weights_only)
        with together(cluster.everyone):
            restoration.weights.check_frozen()
        with contextlib.ExitStack() as undo:
            with together(cluster.everyone):
                restoration.run_user_code(undo)
            undo.pop_all()
        link.is_partly_loaded = True
        try:
            with together(cluster.everyone), driver.job.using_shards():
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
    with together(cluster.everyone):
        try:
            manifest = read_manifest(folder)
        except Missing as error:
            missing = error
    number = cluster.rank + 1
    finds, lacks = cluster.everyone.largest([0, number] if missing else [number, 0])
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
        self, reader: Reader, model: nn.Module, driver: Driver, weights_only: bool
    ) -> None:
        self.remarks: list[str] = []
        self._reader, self._model, self._driver = reader, model, driver
        self._run, self._job, self._weights_only = driver.state, driver.job, weights_only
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
        self._user_changes = self._read(self._run.items(Owner.USER))
        own = self._run.items(Owner.OPTIMIZER, Owner.DATA, Owner.PROCESS)
        self._own_changes = self._read([item for item in own if item.scope not in _OF_SHARDS])
        self._schedulers = reader.value(self._sources.twin, SCHEDULERS)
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
            for item in self._run.items(Owner.USER):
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
            self._driver.note_loaded_weights(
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
        self._fill_pieces()
        self._run.resume_schedulers(self._schedulers)
        if job.membership is not None:
            job.membership.note_load(standing)
        self._run.unclaimed, job.table.was_loaded = self._unclaimed, False
        self._driver.note_resumed()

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
        if (count := len(reader.value(self._sources.twin, SCHEDULERS))) != len(run.schedulers):
            raise misfit(
                reader,
                f"it has {count} wrapped schedulers, but this optimizer has "
                f"{len(run.schedulers)}. Call wrap_scheduler before you load. {OFFER}",
            )
        there = tracked_among(reader.own(self._sources.twin)["values"])
        self._unclaimed: dict[str, Any] = {}
        for name in sorted(there - run.tracked.keys()):
            self.remarks.append(f"it holds {name!r}, which is not loaded until you track it.")
            for rank in self._sources.of(TRACKED + name, Scope.DATA_RANK):
                self._unclaimed[name] = reader.value(rank, TRACKED + name)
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
        self._sharded_changes: list[Change] = []
        for item in self._run.items(Owner.OPTIMIZER, layout=sources.place["layout"]):
            if item.scope is Scope.WINDOW:
                self._sharded_changes.append(functools.partial(item.load, self._window(item)))
            elif item.scope in (Scope.SHARDS, Scope.RANK):
                self._sharded_changes += self._read([item])

    def _window(self, item: Item) -> dict[str, Any] | None:
        reader, sources = self._reader, self._sources
        if sources.same_layout:
            return reader.value(sources.twin, item.key)  # type: ignore[no-any-return]
        if not (count := reader.summary["micro_batches"]):
            return None
        if (window := carried_window(reader, sources, self._job)) is None:
            self.remarks.append(
                f"the {count} micro-batches of its open window are dropped, since metaopt 0.1 "
                "saved them in a form that fits only the same ranks and sharding."
            )
        return window

    def _fill_pieces(self) -> None:
        """One at a time, since the members hold as much already."""
        placements = {param.name: param.placement for param in self._job.table.params}
        for kind, (_, name, part, values, of_replica) in self._run.pieces():
            replica = self._sources.origin if of_replica else None
            saved = self._reader.part(kind, name, placements[name], part, replica)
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
