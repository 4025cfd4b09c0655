"""Loads a checkpoint's weights and buffers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from metaopt.checkpoint.reader import Reader
from metaopt.checkpoint.snapshot import Contents
from metaopt.errors import CheckpointError
from metaopt.model.names import modules_in, plain_name
from metaopt.parameters.placement import Placement, placement_of, store, stored_values
from metaopt.plugin.job import Job

OFFER = "To start afresh from its weights, load it with weights_only=True."


def misfit(reader: Reader, problem: str) -> CheckpointError:
    return CheckpointError(f"{reader.path} does not fit: {problem}")


class SavedWeights:
    """Reads and checks this rank's part of every weight, and changes nothing until `apply`.

    It keeps only as much as the run's gradients would take, and reads the rest a second time.

    Args:
        replica: The saved replica to take them from. `None` takes the mean of all.
    """

    def __init__(
        self, reader: Reader, contents: Contents, job: Job, replica: int | None, weights_only: bool
    ) -> None:
        self._reader, self._contents, self._job, self._replica = reader, contents, job, replica
        saved = reader.manifest
        for key in sorted(contents.keys.keys() ^ saved["keys"].keys()):
            raise misfit(reader, f"only {'it' if key in saved['keys'] else 'the model'} has {key}.")
        self.names = {name: saved["keys"][key] for key, name in contents.keys.items()}
        """The saved name of each parameter that is loaded."""
        if not weights_only:
            self.names = {
                n: n for n in contents.parameters if n in saved["parameters"]
            } | self.names
        for name in self.names:
            self._check(name, weights_only)

        self.replicas_differ = False
        self._kept: dict[str, torch.Tensor] = {}
        room = sum(shard.stored.nbytes for shard in job.shards.all)
        for name in self.names:
            if (values := self._read(name)).nbytes <= room:
                self._kept[name], room = values, room - values.nbytes
            del values

    def apply(self) -> None:
        for name in self.names:
            parameter = self._contents.parameters[name]
            values = self._kept.pop(name) if name in self._kept else self._read(name)
            if hasattr(parameter, "ds_tensor"):
                store(parameter, values.view(placement_of(parameter).shape))
            else:
                stored_values(parameter).copy_(values)
            del values
        for shard in self._job.shards.all:
            if self._job.shards.masters.keeps(shard.name) and shard.name in self.names:
                shard.load_master(self._part(shard.name, shard.param.placement, shard.elements))

    def _check(self, name: str, weights_only: bool) -> None:
        parameter = self._contents.parameters[name]
        saved, shape = (
            self._reader.manifest["parameters"][self.names[name]],
            placement_of(parameter).shape,
        )
        if tuple(saved["shape"]) != shape:
            problem = f"{name} has shape {tuple(saved['shape'])} there, and {tuple(shape)} here."
            raise misfit(self._reader, problem)
        dtype = self._job.shards.masters.original_dtype(name, parameter)
        if saved["dtype"] != str(dtype) and not weights_only:
            raise misfit(
                self._reader, f"{name} is {saved['dtype']} there, and {dtype} here. {OFFER}"
            )

    def _read(self, name: str) -> torch.Tensor:
        parameter = self._contents.parameters[name]
        placement = placement_of(parameter)
        # DeepSpeed may hold a gathered copy beside the shard, and `store` sees to both.
        is_whole = hasattr(parameter, "ds_tensor")
        return self._part(
            name, placement, range(placement.shape.numel()) if is_whole else placement.stored
        )

    def _part(self, name: str, placement: Placement, part: range) -> torch.Tensor:
        values, differ = self._reader.weight(self.names[name], placement, part, self._replica)
        self.replicas_differ |= differ
        return values


def load_buffers(model: nn.Module, buffers: dict[str, Any], reader: Reader) -> None:
    """Through `load_state_dict`, since a module may size its buffers as it loads."""
    own = model.state_dict(keep_vars=True)
    state = {key: value for key, value in own.items() if isinstance(value, nn.Parameter)}
    keys, modules = {plain_name(key): key for key in own}, modules_in(model)
    for key, value in buffers.items():
        holder, _, name = key.rpartition(".")
        is_unset = name in getattr(modules.get(holder), "_buffers", ()) and (
            (current := getattr(modules[holder], name)) is None or not current.numel()
        )
        if is_unset:  # The first batch gives it its size.
            like = next(model.parameters()) if current is None else current
            setattr(modules[holder], name, torch.empty_like(value, device=like.device))
        state[keys.get(key, key)] = value
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise misfit(reader, " ".join(str(error).split())) from None
    for key in (*missing, *unexpected):
        raise misfit(
            reader, f"only {'the model' if key in missing else 'it'} has {plain_name(key)}."
        )
