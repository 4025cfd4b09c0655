"""What one rank contributes to a checkpoint. Taking it involves no other rank and no file."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import torch
from torch import nn

from metaopt.checkpoint.codec import encode
from metaopt.comm.layout import flat_view
from metaopt.model.names import plain_name
from metaopt.parameters.placement import Placement, owned_by, placement_of, stored_values
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import held
from metaopt.runtime.optimizer_state import take_apart
from metaopt.runtime.state import RunState, Scope

_COMPARED = (Scope.SHARDS, Scope.RANK, Scope.DATA_RANK)


class Contents:
    """A model's and its optimizer's tensors, by name."""

    def __init__(self, model: nn.Module, run: RunState) -> None:
        state = {plain_name(k): v for k, v in model.state_dict(keep_vars=True).items()}
        self.held = held(model, run.job.table.optimizers)
        names = {parameter: name for name, (parameter, *_) in self.held.items()}
        self.keys = {
            key: names.setdefault(value, key)
            for key, value in state.items()
            if isinstance(value, nn.Parameter)
        }
        """The parameter behind each key of the model's state dict. Tied keys share one."""
        self.parameters = {name: parameter for parameter, name in names.items()}
        self.buffers = {key: value for key, value in state.items() if key not in self.keys}
        self.groups = [sorted(names[p] for p in group["params"]) for group in run.job.table.groups]


def rule_of(run: RunState) -> str:
    """What gives the optimizer's state its meaning."""
    rules = [member.name for member in run.members if member.tier == "rule"]
    return " + ".join([*rules, *(type(each).__name__ for each in run.job.table.optimizers)])


def extent_of(placement: Placement, elements: range) -> list[Any]:
    """Some elements of a parameter, as an index holds them."""
    return [elements.start, elements.stop, placement.split and list(placement.split)]


class Snapshot:
    """`summary` is the same on all ranks. `index` and `tensors` are this rank's own.

    With `copy`, training may go on while it is written.
    """

    def __init__(self, model: nn.Module, run: RunState, extra: Any, copy: bool) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.index: dict[str, Any] = {"place": run.place(), "pieces": []}
        self.index |= {"values": {}, "digests": {}, "shards": {}}
        self._copy, self._run, job = copy, run, run.job
        contents = Contents(model, run)
        self._add_weights(contents)
        self._add_optimizers()
        self._add_pieces_of_members()
        for item in run.items():
            self._add_value(item.key, item.save(), compared=item.scope in _COMPARED)
        self._add_value("window", job.window.state_dict())
        self._add_value("buffers", contents.buffers)
        self._add_value("extra", extra)

        grid, masters = job.topology._grid, job.shards.masters
        generations = {param.name: param.generation for param in job.table.params}
        self.summary = {
            "world_size": run.cluster.world_size,
            "replicas": grid.replicas,
            "readers": grid.readers,
            "plan": [member.name for member in run.members],
            "optimizer": rule_of(run),
            "windows": job.window.closed,
            "micro_batches": job.window.micro_batches,
            "groups": contents.groups,
            "keys": contents.keys,
            "parameters": {
                name: {
                    "shape": list(placement_of(p).shape),
                    "dtype": str(masters.original_dtype(name, p)),
                    "order": list(placement_of(p).order),
                    "intake": generations.get(name),
                }
                for name, p in contents.parameters.items()
            },
        }

    def _add_weights(self, contents: Contents) -> None:
        """Masters are written in their parameters' place, so any precision can load them."""
        job = self._run.job
        with_masters = {p.name for p in job.table.params if job.shards.masters.keeps(p.name)}
        for shard in self._owned_shards():
            if shard.name in with_masters:
                self._add_piece(
                    "weight", shard.name, shard.param.placement, shard.elements, shard.weight
                )
        others = {
            n: placement_of(p) for n, p in contents.parameters.items() if n not in with_masters
        }
        parts = {name: (placement, placement.stored) for name, placement in others.items()}
        for name in owned_by(job.topology, parts):
            if others[name].shard is None or others[name].shard:
                self._add_piece(
                    "weight", name, *parts[name], stored_values(contents.parameters[name])
                )

    def _add_optimizers(self) -> None:
        """State with a value for each element becomes pieces. The rest is saved as it is."""
        job = self._run.job
        rests, states = zip(*map(take_apart, job.table.optimizers), strict=True)
        state_of = {tensor: state for each in states for tensor, state in each.items()}
        self._add_value("optimizers", list(rests), compared=True)
        settings = [{k: v for k, v in g.items() if k != "params"} for g in job.table.groups]
        self._add_value("settings", settings)
        for shard in self._owned_shards():
            (placement, elements), others = job.shards.state_placement(shard), {}
            if placement.split != shard.param.placement.split and job.topology.rank("tensor"):
                continue  # Every rank along the tensor axis has all of this state.
            shape = placement.local_shape if shard.part is None else (len(elements),)
            for key, value in state_of.get(shard.param.tensor, {}).items():
                is_step = str(key).rpartition("/")[2] == "step"
                if not is_step and isinstance(value, torch.Tensor) and value.shape == shape:
                    flat = value.permute(placement.order) if shard.part is None else value
                    self._add_piece(
                        f"state/{key}", shard.name, placement, elements, flat.reshape(-1)
                    )
                else:
                    others[key] = value
            if others:
                self._add_value(f"state/{shard.name}", others, compared=True)
                self.index["shards"][shard.name] = extent_of(placement, elements)

    def _add_pieces_of_members(self) -> None:
        owned = {shard.name for shard in self._owned_shards()}
        placements = {param.name: param.placement for param in self._run.job.table.params}
        for member in self._run.members:
            for key, name, part, values, of_replica in member.pieces():
                if not of_replica or name in owned:
                    self._add_piece(f"{member.name}/{key}", name, placements[name], part, values)

    def _owned_shards(self) -> list[Shard]:
        shards = self._run.job.shards
        return [shard for shard in shards.all if shard in shards.owned]

    def _add_piece(
        self, kind: str, name: str, placement: Placement, part: range, values: torch.Tensor
    ) -> None:
        key = self._put(flat_view(values))
        self.index["pieces"].append([kind, name, key, *extent_of(placement, part)])

    def _add_value(self, key: str, value: Any, compared: bool = False) -> None:
        self.index["values"][key] = encode(value, self._put, key)
        if compared:
            self.index["digests"][key] = _digest(value)

    def _put(self, tensor: torch.Tensor) -> str:
        # A view would be written with all of its storage.
        copy = self._copy or tensor.untyped_storage().nbytes() != tensor.nbytes
        key = str(len(self.tensors))
        self.tensors[key] = tensor.detach().to("cpu", copy=copy)
        return key


def _digest(value: Any) -> str:
    """Tells whether ranks hold the same value."""

    def bits(tensor: torch.Tensor) -> str:
        flat = tensor.detach().cpu().reshape(-1).contiguous()
        return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest() if len(flat) else ""

    return hashlib.sha256(json.dumps(encode(value, bits, "")).encode()).hexdigest()[:16]
