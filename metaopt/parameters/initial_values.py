"""Initial values for a model on the meta device, or from safetensors files, a unit at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from metaopt import torch_private
from metaopt.comm.agreement import together
from metaopt.comm.layout import flat_view
from metaopt.comm.tensors import broadcast_tensors
from metaopt.errors import CheckpointError, MetaoptError
from metaopt.model.names import plain_name
from metaopt.parameters.placement import Placement, is_dtensor, local_tensor, replace_local, store
from metaopt.parameters.table import ParameterTable
from metaopt.topology import AXES, Topology


class WeightFiles:
    """A safetensors file, or a folder of them, checked against a model. It reads on demand."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module) -> None:
        self.new: list[str] = []
        """The model's tensors that the files need not have."""
        self._files: dict[str, Any] = {}
        for file in sorted(Path(path).glob("*.safetensors")) or [Path(path)]:
            try:
                handle: Any = safetensors.safe_open(file, "pt")
            except (OSError, safetensors.SafetensorError) as error:
                raise CheckpointError(f"{file} can't be read as safetensors: {error}") from None
            self._files |= dict.fromkeys(handle.keys(), handle)

        keys: dict[int, str] = {}
        state = {plain_name(k): v for k, v in model.state_dict(keep_vars=True).items()}
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        for name, tensor in tensors.items():
            if name in self._files:
                shape = tuple(self._files[name].get_slice(name).get_shape())
                if shape != tensor.shape:
                    raise CheckpointError(
                        f"{path} has {name} in shape {shape}, not {tuple(tensor.shape)}."
                    )
                keys[id(tensor)] = name  # Tied weights are stored under one of their names.
        if missing := [name for name, tensor in tensors.items() if id(tensor) not in keys]:
            raise CheckpointError(
                f"{path} lacks {len(missing)} of the model's tensors: {missing[:3]}."
            )
        self._keys = {name: keys[id(tensor)] for name, tensor in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def read(self, name: str) -> torch.Tensor:
        key = self._keys[name]
        return self._files[key].get_tensor(key)  # type: ignore[no-any-return]


class InitialValues:
    """Gives every rank the values that rank 0 has, makes or reads."""

    def __init__(
        self, table: ParameterTable, files: WeightFiles | None, topology: Topology
    ) -> None:
        self._table, self._files = table, files
        self._everyone = topology.collectives(*AXES)
        self._readers = topology.collectives("replica", "data")

    def fill_meta(self, tensors: Iterable[torch.Tensor]) -> None:
        """Collective. `fill` those that are on the meta device."""
        if blank := [tensor for tensor in tensors if tensor.is_meta]:
            self.fill(blank)

    def parts(self, wanted: Mapping[torch.Tensor, Placement]) -> dict[torch.Tensor, torch.Tensor]:
        """Collective. For tensors on the meta device, the flat values that this rank stores."""
        self.fill(list(wanted))
        return {t: flat_view(local_tensor(t), p.stored).clone() for t, p in wanted.items()}

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        """Collective. Make these tensors real, in place. The rest of the model may stay on meta."""
        group = self._everyone
        # A model that came split has its values already, in parts that no one rank could send.
        parts = {t for t in tensors if is_dtensor(t) and not (t.is_meta or self._files)}
        broadcast_tensors(self._readers, [local_tensor(t) for t in tensors if t in parts])

        wholes, blank = {}, [tensor for tensor in tensors if tensor.is_meta]
        for tensor in blank:
            replace_local(tensor, torch.empty_like(local_tensor(tensor), device=group.device))
        for tensor in (tensor for tensor in tensors if tensor not in parts):
            is_split = is_dtensor(tensor)
            wholes[tensor] = local_tensor(tensor).new_empty(tensor.shape) if is_split else tensor
        with together(group), torch.no_grad():
            if group.rank == 0 and (blank or self._files):
                self._make(wholes, blank)
        broadcast_tensors(group, list(wholes.values()))
        for tensor, whole in wholes.items():
            if whole is not tensor:
                store(tensor, whole)

    def _make(self, wholes: dict[torch.Tensor, torch.Tensor], blank: list[torch.Tensor]) -> None:
        files, model = self._files, self._table.model
        named = [*model.named_parameters(), *model.named_buffers()]
        names = {tensor: plain_name(name) for name, tensor in named}
        in_files = {t for t in wholes if files and names.get(t, "") in files}
        self._initialise({t: wholes[t] for t in blank if t not in in_files}, names)
        for tensor in in_files:
            assert files is not None
            wholes[tensor].copy_(files.read(names[tensor]))

    def _initialise(
        self, wholes: dict[torch.Tensor, torch.Tensor], names: dict[torch.Tensor, str]
    ) -> None:
        """Run the initialisers of the modules that hold these, children before their parents.

        All other tensors are hidden meanwhile, since a parent's initialiser may cover its children.
        """
        if not wholes:
            return
        for whole in wholes.values():
            _bytes(whole).fill_(0xFF)  # NaN, for a float
        places = list(_places(self._table.model))
        concerned = {module for module, _, _, tensor in places if tensor in wholes}
        try:
            for _, table, key, tensor in places:
                table[key] = wholes[tensor] if tensor in wholes else _hidden(tensor)
            _run_initialisers(self._table.model, concerned, None)
        finally:
            for _, table, key, tensor in places:
                if tensor in wholes and table[key] is not wholes[tensor]:  # It was assigned.
                    wholes[tensor].copy_(table[key])
                table[key] = tensor

        for tensor, whole in wholes.items():
            if whole.numel() and (_bytes(whole) == 0xFF).all():
                raise MetaoptError(
                    f"{names.get(tensor, 'A parameter')} is on the meta device, and no initialiser "
                    "sets it. Give its module a reset_parameters() that does, or pass compose a "
                    "file with weights=."
                )


def _run_initialisers(module: nn.Module, concerned: set[nn.Module], owner: Any) -> bool:
    """`owner` is the nearest Hugging Face model. Returns whether `module` holds a blank."""
    owner = module if hasattr(module, "_init_weights") else owner
    below = [_run_initialisers(child, concerned, owner) for child in module.children()]
    if not (module in concerned or any(below)):
        return False
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(initialiser := getattr(module, name, None)):
            initialiser()
    if owner is not None:
        owner._init_weights(module)
    return True


def _places(model: nn.Module) -> Iterator[tuple[nn.Module, Any, str, torch.Tensor]]:
    for module in model.modules():
        for table in torch_private.tensor_tables(module):
            yield from ((module, table, k, t) for k, t in table.items() if t is not None)


def _hidden(tensor: torch.Tensor) -> torch.Tensor:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return flat_view(tensor).view(torch.uint8)
