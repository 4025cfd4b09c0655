"""Loads a checkpoint's weights and buffers."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.checkpoint.contents import QUANTISATION_SETTINGS, Contents
from metaopt.checkpoint.frozen import Checksums
from metaopt.checkpoint.reader import Reader
from metaopt.errors import CheckpointError
from metaopt.model.names import modules_in, plain_name
from metaopt.parameters.placement import is_remote, placement_of, store, stored_values
from metaopt.plugin.job import Job

OFFER = "To start afresh from its weights, load it with weights_only=True."


def misfit(reader: Reader, problem: str) -> CheckpointError:
    return CheckpointError(f"{reader.path} does not fit: {problem}")


def _unmatched(reader: Reader, key: str, is_saved: bool) -> CheckpointError:
    return misfit(reader, f"only {'it' if is_saved else 'the model'} has {key}.")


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
        saved = reader.summary
        for key in sorted(contents.keys.keys() ^ saved["keys"].keys()):
            raise _unmatched(reader, key, is_saved=key in saved["keys"])
        self.names = {name: saved["keys"][key] for key, name in contents.keys.items()}
        """The saved name of each parameter that is loaded."""
        if not weights_only:
            self.names = {
                n: n for n in contents.parameters if n in saved["parameters"]
            } | self.names
        for name in self.names:
            self._check(name, weights_only)
        self._left_out = {
            name: saved["parameters"][self.names.pop(name)]
            for name, there in list(self.names.items())
            if "checksum" in saved["parameters"][there]
        }
        dtypes = {name: self._checked_as(name) for name in self._left_out}
        self._checksums = Checksums(contents.parameters, dtypes, job)

        self._held = [name for name in self.names if not is_remote(contents.parameters[name])]
        self.replicas_differ = False
        self._kept: dict[str, torch.Tensor] = {}
        shards = job.shards
        room = sum(len(s.elements) * shards.masters.sum_dtype(s.param).itemsize for s in shards.all)
        for name in self._held:
            if (values := self._read(name)).nbytes <= room:
                self._kept[name], room = values, room - values.nbytes
            del values

    def check_frozen(self) -> None:
        """Collective. What the checkpoint left out must be in the model already."""
        checksums = self._checksums.total()
        if other := [n for n, saved in self._left_out.items() if saved["checksum"] != checksums[n]]:
            raise misfit(
                self._reader,
                f"it was saved with frozen=False, and {other[0]} has other values here than it had "
                f"then ({len(other)} of {len(checksums)} frozen tensors do). Build the model from "
                "the same base weights.",
            )

    def apply(self) -> None:
        shards = self._job.shards
        with_masters = {
            shard.name: shard for shard in shards.all if shards.masters.keeps(shard.name)
        }
        for name in self._held:
            parameter = self._contents.parameters[name]
            values = self._kept.pop(name) if name in self._kept else self._read(name)
            if hasattr(parameter, "ds_tensor"):
                store(parameter, values.view(placement_of(parameter).shape))
            else:
                stored_values(parameter).copy_(values)
            if (shard := with_masters.get(name)) is not None:
                first = shard.elements.start - _elements_to_read(parameter).start
                shard.load_master(values[first:][: len(shard.elements)])
            del values

    def _checked_as(self, name: str) -> torch.dtype:
        """A parameter can be rounded as it was in the saved run, but a rounding can't be undone."""
        parameter, saved = self._contents.parameters[name], self._left_out[name]["checked_as"]
        for dtype in (parameter.dtype, torch.bfloat16, torch.float16):
            if str(dtype) == saved and (dtype == parameter.dtype or parameter.dtype.itemsize > 2):
                return dtype
        raise misfit(
            self._reader,
            f"it was saved with frozen=False, and has a checksum of {name} as {saved}, which can't "
            f"be checked against {parameter.dtype}. Store the weights as the saved run did.",
        )

    def _check(self, name: str, weights_only: bool) -> None:
        parameter = self._contents.parameters[name]
        saved, shape = (
            self._reader.summary["parameters"][self.names[name]],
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
        placement, part = placement_of(parameter), _elements_to_read(parameter)
        values, differ = self._reader.weight(self.names[name], placement, part, self._replica)
        self.replicas_differ |= differ
        return values


def _elements_to_read(parameter: torch.Tensor) -> range:
    placement = placement_of(parameter)
    # DeepSpeed may hold a gathered copy beside the shard, and `store` sees to both.
    return range(placement.shape.numel()) if hasattr(parameter, "ds_tensor") else placement.stored


def load_buffers(model: nn.Module, buffers: dict[str, Any], reader: Reader) -> None:
    """Through `load_state_dict`, since a module may size its buffers as it loads."""
    own = model.state_dict(keep_vars=True)
    parameters = {key: value for key, value in own.items() if isinstance(value, nn.Parameter)}
    state: dict[str, Any] = dict(parameters)
    keys, modules = {plain_name(key): key for key in own}, modules_in(model)
    for key, value in buffers.items():
        holder, _, name = key.rpartition(".")
        table = torch_private.tensor_tables(modules[holder])[1] if holder in modules else {}
        if name in table and ((current := table[name]) is None or not current.numel()):
            # The first batch gives it its size.
            like = next(model.parameters()) if current is None else current
            setattr(modules[holder], name, torch.empty_like(value, device=like.device))
        if QUANTISATION_SETTINGS not in key:
            state[keys.get(key, key)] = value
    try:
        with contextlib.ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_load_state_dict_pre_hook(_skip_parameters))
            missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise misfit(reader, " ".join(str(error).split())) from None
    for key in (*(key for key in missing if key not in parameters), *unexpected):
        raise _unmatched(reader, plain_name(key), is_saved=key in unexpected)


def _skip_parameters(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The module's own loading code has seen them. To copy one onto itself could gather it."""
    for name in torch_private.tensor_tables(module)[0]:
        state.pop(prefix + name, None)
