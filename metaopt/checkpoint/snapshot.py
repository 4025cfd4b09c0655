"""What one rank contributes to a checkpoint. Taking it involves no file."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Set
from typing import Any

import torch
from torch import nn

from metaopt.checkpoint import files
from metaopt.checkpoint.contents import QUANTISATION_SETTINGS, Contents
from metaopt.checkpoint.directory import OTHER_STATE, WINDOW
from metaopt.checkpoint.frozen import Checksums
from metaopt.checkpoint.location import Location
from metaopt.checkpoint.storage import TensorWriter, bytes_of, tensor_of
from metaopt.comm.codec import encode
from metaopt.comm.layout import flat_view
from metaopt.parameters.placement import Placement, owned_by, placement_of, stored_values
from metaopt.parameters.shard import Shard, SolePiece
from metaopt.runtime.optimizer_state import take_apart
from metaopt.runtime.state import Owner, RunState, Scope

_COMPARED = (Scope.SHARDS, Scope.RANK, Scope.DATA_RANK)


def rule_of(run: RunState) -> str:
    """What gives the optimizer's state its meaning."""
    rules = [member.name for member in run.members if member.tier == "rule"]
    return " + ".join([*rules, *(type(each).__name__ for each in run.job.table.optimizers)])


def extent_of(placement: Placement, elements: range) -> list[Any]:
    """Some elements of a parameter, as an index holds them."""
    return [elements.start, elements.stop, placement.split and list(placement.split)]


class Snapshot:
    """`summary` is the same on all ranks. The rest is this rank's own.

    With `copy`, training may go on while it is written. If `unchanged` is given, the frozen ones
    among those parameters are left out.
    """

    def __init__(
        self,
        model: nn.Module,
        run: RunState,
        extra: Any,
        *,
        copy: bool,
        unchanged: Set[torch.Tensor] | None,
    ) -> None:
        self._run, self._tensors, job = run, TensorWriter(copy), run.job
        self._pieces: list[list[Any]] = []
        self._values: dict[str, Any] = {}
        self._digests: dict[str, str] = {}
        contents = Contents(model, run)
        names = [] if unchanged is None else contents.frozen_among(unchanged)
        left_out = {name: contents.parameters[name].dtype for name in names}
        self._checksums = Checksums(contents.parameters, left_out, job)
        self._add_weights({n: p for n, p in contents.parameters.items() if n not in left_out})
        self._add_optimizers()
        self._add_pieces_of_members()
        items = [item for item in run.items(*Owner) if item.scope is not Scope.ELEMENTS]
        for item in items:
            self._add_value(item.key, item.save(), compared=item.scope in _COMPARED)
        self._for_all = [item.key for item in items if item.scope is Scope.ALL_DATA_RANKS]
        buffers = {
            key: value
            for key, value in contents.buffers.items()
            if unchanged is None or QUANTISATION_SETTINGS not in key
        }
        self._add_value("buffers", buffers)
        self._add_value("extra", extra)
        # Apart from the index, so that a rank which needs only pieces does not read these.
        own = files.pack({"place": run.place(), "values": self._values})
        self._own = self._tensors.add(tensor_of(own))

        grid, masters = job.topology.grid, job.shards.masters
        generations = {param.name: param.generation for param in job.table.params}
        self.summary: dict[str, Any] = {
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
        for name, dtype in left_out.items():
            self.summary["parameters"][name]["checked_as"] = str(dtype)

    def add_checksums(self) -> None:
        """Collective. Those of the parameters that are left out."""
        for name, checksum in self._checksums.total().items():
            self.summary["parameters"][name]["checksum"] = checksum

    def add_open_window(self) -> None:
        """Collective. Its sum as pieces, for a job in which the ranks' own terms have no place."""
        job = self._run.job
        if not job.window.micro_batches:
            return
        carried = job.window.sum_so_far()
        for shard in self._owned_shards():
            if (values := carried.sums.get(shard.name)) is not None:
                self._add_piece(WINDOW, shard.name, shard.param.placement, shard.elements, values)
        weights = self._run.cluster.everyone.gather_objects(carried.weight)
        self.summary["window_weights"] = [weights[ranks[0]] for ranks in self.summary["replicas"]]

    def write(self, folder: Location, shows_progress: bool) -> dict[str, Any]:
        """Returns what the summary needs to know of this rank."""
        folder.make_folder()
        layout = self._tensors.write(folder, shows_progress)
        index = {"pieces": self._pieces, "own": self._own, "tensors": layout}
        checksum = files.write_json(folder / files.INDEX, index)
        folder.sync()
        return {
            "index": checksum,
            "pieces": [[kind, name, *extent] for kind, name, _, *extent in self._pieces],
            "digests": self._digests,
            "for_all": {key: self._values[key] for key in self._for_all},
        }

    def _add_weights(self, parameters: dict[str, torch.Tensor]) -> None:
        """Masters are written in their parameters' place, so any precision can load them."""
        job = self._run.job
        with_masters = {p.name for p in job.table.params if job.shards.masters.keeps(p.name)}
        for shard in self._owned_shards():
            if shard.name in with_masters:
                self._add_piece(
                    "weight", shard.name, shard.param.placement, shard.elements, shard.weight
                )
        others = {n: placement_of(p) for n, p in parameters.items() if n not in with_masters}
        parts = {name: (placement, placement.stored) for name, placement in others.items()}
        for name in owned_by(job.topology, parts):
            if others[name].shard is None or others[name].shard:
                self._add_piece("weight", name, *parts[name], stored_values(parameters[name]))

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
            if (split := shard.param.placement.split) and split.part and not placement.split:
                continue  # Every rank along the split has all of this state.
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
                key, extent = f"state/{shard.name}", extent_of(placement, elements)
                encoded = encode(others, self._tensors.add, key)
                self._pieces.append([OTHER_STATE, shard.name, encoded, *extent])
                self._digests[key] = _digest(others)

    def _add_pieces_of_members(self) -> None:
        owned = {shard.name for shard in self._owned_shards()}
        placements = {param.name: param.placement for param in self._run.job.table.params}
        for kind, piece in self._run.pieces():
            _, name, part, values, of_replica = piece
            if not of_replica or name in owned or isinstance(piece, SolePiece):
                self._add_piece(kind, name, placements[name], part, values)

    def _owned_shards(self) -> list[Shard]:
        shards = self._run.job.shards
        return [shard for shard in shards.all if shard in shards.owned]

    def _add_piece(
        self, kind: str, name: str, placement: Placement, part: range, values: torch.Tensor
    ) -> None:
        record = self._tensors.add(flat_view(values))
        self._pieces.append([kind, name, record, *extent_of(placement, part)])

    def _add_value(self, key: str, value: Any, compared: bool = False) -> None:
        self._values[key] = encode(value, self._tensors.add, key)
        if compared:
            self._digests[key] = _digest(value)


def _digest(value: Any) -> str:
    """Tells whether ranks hold the same value."""

    def bits(tensor: torch.Tensor) -> str:
        return hashlib.sha256(bytes_of(tensor).cpu().numpy().data).hexdigest()

    return hashlib.sha256(json.dumps(encode(value, bits, "")).encode()).hexdigest()[:16]
