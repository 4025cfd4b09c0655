"""Reads and checks all that a rank needs, and changes nothing until every rank has done so."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from metaopt.checkpoint.paths import local_path
from metaopt.checkpoint.reader import Reader, unflatten
from metaopt.checkpoint.save import require_composed, writer_of
from metaopt.checkpoint.snapshot import Contents, order_of, rule_of
from metaopt.cluster import Cluster, init
from metaopt.cluster.generators import restore_generators
from metaopt.comm.agreement import together
from metaopt.comm.layout import flat_view
from metaopt.errors import CheckpointError, StrategyWarning
from metaopt.parameters.placement import (
    is_scattered,
    store,
    stored_part,
    stored_values,
    whole_shape,
)
from metaopt.parameters.table import plain_name
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.runtime.state_dict import misfit_of

_OFFER = "To start afresh from its weights, load it with weights_only=True."


def load(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: ComposedOptimizer,
    *,
    weights_only: bool = False,
) -> Any:
    """Collective. Go on from a checkpoint, on any number of ranks, and return its `extra`.

    A checkpoint that is damaged or does not fit is a `CheckpointError` on every rank, and leaves
    the model as it was. With `weights_only`, only the model's weights and buffers are taken.
    """
    cluster = init()
    writer_of(cluster).finish()
    facts = {"weights_only": str(weights_only)}
    with torch.no_grad(), cluster._replay.paused():
        with together(cluster._everyone, facts):
            require_composed(model, optimizer, "load")
            optimizer._catch_up()
            reader = Reader(local_path(folder))
            facts["the checkpoint that they found"] = reader.manifest["data"]
            restoration = _Restoration(reader, cluster, model, optimizer)
            restoration.prepare(weights_only)
        for change in restoration.changes:
            change()
    for remark in restoration.remarks:
        warnings.warn(f"{folder}: {remark}", StrategyWarning, stacklevel=2)
    return restoration.extra


class _Restoration:
    def __init__(
        self, reader: Reader, cluster: Cluster, model: nn.Module, optimizer: ComposedOptimizer
    ) -> None:
        self.changes: list[Callable[[], object]] = []
        self.remarks: dict[str, None] = {}
        self._reader, self._saved = reader, reader.manifest
        self._cluster, self._model, self._optimizer = cluster, model, optimizer
        self._engine = optimizer._engine
        self._contents = Contents(model, optimizer)

        replicas = optimizer._replicas
        own = next(index for index, ranks in enumerate(replicas) if cluster.rank in ranks)
        self._replica = own if len(replicas) == len(reader.replicas) else None
        """The saved replica that this one continues, if there is one."""
        self._sources = reader.replicas[self._replica or 0]
        self._same_ranks = [list(ranks) for ranks in replicas] == reader.replicas
        self._twin = cluster.rank if self._same_ranks else self._sources[0]
        """The saved rank whose own values this one takes."""

    def prepare(self, weights_only: bool) -> None:
        sources = self._prepare_model(weights_only)
        self.extra = self._reader.value(self._twin, "extra")
        if weights_only:
            slots = [
                s for s in self._engine.parameters.slots if s.name in self._contents.keys.values()
            ]
            self._prepare_masters(sources, None)
            self._do(self._engine.parameters.loaded.update, slots)
            self._do(setattr, self._optimizer, "_state_is_fresh", False)
            return
        self._check_optimizer()
        self._admit_saved_parameters()
        self._prepare_masters(sources, self._replica)
        place = self._reader.indices[self._twin]["place"]
        same_layout = self._same_ranks and not misfit_of(place, self._optimizer._run)
        self._prepare_state()
        self._prepare_progress(same_layout, place["layout"])
        self._prepare_members(same_layout)
        self._do(self._optimizer._resumed)
        # What no rank needs must be sound too, or a damaged checkpoint would pass for a good one.
        self._reader.verify(
            range(self._cluster.rank, len(self._reader.indices), self._cluster.world_size)
        )

    def _do(self, change: Callable[..., object], *arguments: Any) -> None:
        self.changes.append(functools.partial(change, *arguments))

    def _misfit(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._reader.path} does not fit: {problem}")

    def _prepare_model(self, weights_only: bool) -> dict[str, str]:
        """Returns the saved name of each parameter that is loaded."""
        contents, saved = self._contents, self._saved
        buffers = self._reader.value(self._twin, "buffers")
        for key in sorted({*contents.keys, *contents.buffers} ^ {*saved["keys"], *buffers}):
            where = "it" if key in saved["keys"] or key in buffers else "the model"
            raise self._misfit(f"only {where} has {key}.")

        sources = {name: saved["keys"][key] for key, name in contents.keys.items()}
        if not weights_only:
            sources = {
                name: name for name in contents.parameters if name in saved["parameters"]
            } | sources
        for name, source in sources.items():
            parameter: Any = contents.parameters[name]
            shape = whole_shape(parameter)
            self._check_shape(name, saved["parameters"][source]["shape"], shape)
            there = saved["parameters"][source]["dtype"]
            here = self._engine.halving.former_dtypes.get(name, parameter.dtype)
            if there != str(here) and not weights_only:
                raise self._misfit(f"{name} is {there} there, and {here} here. {_OFFER}")
            # DeepSpeed may hold a gathered copy beside the part, and `store` sees to both.
            stores_whole = hasattr(parameter, "ds_tensor")
            part = range(shape.numel()) if stores_whole else stored_part(parameter)
            replica = None if weights_only else self._replica
            values, mixed = self._reader.weight(source, part, order_of(parameter), replica)
            if mixed:
                self.remarks["its replicas were in mid-block. All go on from their mean."] = None
            if stores_whole:
                self._do(store, parameter, values.view(shape))
            else:
                target = (
                    stored_values(parameter) if is_scattered(parameter) else flat_view(parameter)
                )
                self._do(target.copy_, values)

        for key, value in buffers.items():
            if isinstance(own := contents.buffers[key], torch.Tensor) and "_extra_state" not in key:
                self._check_shape(key, value.shape, own.shape)
                self._do(own.copy_, value)
        for name, module in self._model.named_modules():
            if (key := plain_name(f"{name}._extra_state").lstrip(".")) in buffers:
                self._do(module.set_extra_state, buffers[key])
        return sources

    def _prepare_masters(self, sources: dict[str, str], replica: int | None) -> None:
        for shard in self._engine.shards:
            if self._engine.halving.has_master(shard.name) and shard.name in sources:
                order = order_of(shard.slot.parameter)
                values, _ = self._reader.weight(sources[shard.name], shard.elements, order, replica)
                self._do(shard.load_master, values)

    def _check_shape(self, name: str, saved: Any, own: torch.Size) -> None:
        if tuple(saved) != own:
            raise self._misfit(f"{name} has shape {tuple(saved)} there, and {tuple(own)} here.")

    def _check_optimizer(self) -> None:
        if (own := rule_of(self._optimizer)) != self._saved["optimizer"]:
            raise self._misfit(f"it was saved with {self._saved['optimizer']}, not {own}. {_OFFER}")
        if self._contents.groups(self._optimizer) != self._saved["groups"]:
            raise self._misfit(
                f"its {len(self._saved['groups'])} parameter groups are not this optimizer's. "
                f"Add the groups that the run added before you load. {_OFFER}"
            )

    def _admit_saved_parameters(self) -> None:
        """Make room for those that were being trained and are frozen here, in the saved order."""
        intakes: dict[int, list[torch.Tensor]] = {}
        for name, (parameter, *_) in self._contents.held.items():
            intake = self._saved["parameters"][name]["intake"]
            if intake is not None and not self._engine.parameters.slot_of(parameter):
                intakes.setdefault(intake, []).append(parameter)
        for _, parameters in sorted(intakes.items()):
            for trainable in (True, False):
                for parameter in parameters:
                    parameter.requires_grad_(trainable)
                self._engine.refresh()
        self._do(self._engine.accept_layout)

    def _prepare_state(self) -> None:
        reader = self._reader
        rest = {k: v for rank in self._sources for k, v in reader.value(rank, "state").items()}
        for shard in self._engine.shards:
            weight, order = shard.stored, order_of(shard.slot.parameter)
            state = rest.get(shard.name, {})
            # torch counts steps on the host, unless a kernel has to read them.
            if shard.group.get("fused") or shard.group.get("capturable"):
                state = {k: _to(v, weight.device) for k, v in state.items()}
            else:
                state = {k: v if k == "step" else _to(v, weight.device) for k, v in state.items()}
            for kind in sorted(k for k in reader.kinds[shard.name] if k.startswith("state/")):
                part = shard.elements
                if (
                    values := reader.part(kind, shard.name, part, order, self._sources)
                ) is not None:
                    values = values if shard.part else unflatten(values, shard.shape, order)
                    state[kind.removeprefix("state/")] = values.to(weight.device)
            self._do(shard.slot.optimizer.state.__setitem__, shard.slot.parameter, state)
        self._do(self._engine.fit_state)

        settings = reader.value(self._twin, "settings")
        for group, saved in zip(self._optimizer.param_groups, settings, strict=True):
            self._do(group.update, {k: v for k, v in saved.items() if k not in _IMPLEMENTATION})

    def _prepare_progress(self, same_layout: bool, layout: list[list[str]]) -> None:
        reader, optimizer, saved = self._reader, self._optimizer, self._saved
        self._do(setattr, optimizer._run, "updates", reader.value(self._twin, "updates"))
        self._do(setattr, self._engine, "windows", saved["windows"])
        window = reader.value(self._twin, "window") if same_layout else None
        self._do(self._engine.load_window_state, window, layout)
        if saved["micro_batches"] and not same_layout:
            self.remarks[
                f"the {saved['micro_batches']} micro-batches of its open window are dropped, since "
                "the ranks or the sharding have changed."
            ] = None

        schedulers = reader.value(self._twin, "schedulers")
        if len(schedulers) != len(optimizer._schedulers):
            raise self._misfit(
                f"it has {len(schedulers)} wrapped schedulers, but this optimizer has "
                f"{len(optimizer._schedulers)}. Call wrap_scheduler before you load. {_OFFER}"
            )
        for scheduler, (state, owed) in zip(optimizer._schedulers, schedulers, strict=True):
            self._do(scheduler._restore, state, owed)

        ranks = range(len(reader.indices))
        if self._cluster.rank in ranks:
            states = reader.value(self._cluster.rank, "generators")
            self._do(restore_generators, states, self._engine.device)
        self._do(
            self._cluster._samplers.restore, [reader.value(rank, "samplers") for rank in ranks]
        )

    def _prepare_members(self, same_layout: bool) -> None:
        reader, names = self._reader, {slot.name for slot in self._engine.parameters.slots}
        all_ranks = range(len(reader.indices))
        for member in self._optimizer._members:
            self._do(member.weights_loaded, names)  # For whatever the checkpoint does not cover.
            if member.name not in reader.indices[self._twin]["members"]:
                continue
            if (
                same_layout
                or (self._same_ranks and member.keeps_own_gradient)
                or len({reader.indices[r]["digests"][member.name] for r in self._sources}) == 1
            ):
                self._do(member.load_state_dict, reader.value(self._twin, member.name, "members"))
            else:
                self.remarks[
                    f"the state of {member.name} was each rank's own, and starts afresh."
                ] = None
            for piece in member.pieces():
                order = order_of(self._contents.parameters[piece.name])
                kind = f"{member.name}/{piece.key}"
                ranks = self._sources if piece.of_replica else all_ranks
                if (values := reader.part(kind, piece.name, piece.part, order, ranks)) is not None:
                    self._do(flat_view(piece.values).copy_, values)


_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}
"""Settings that suit a machine and don't change the result, so the new run's own stay."""


def _to(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
