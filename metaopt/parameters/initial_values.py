"""First values for a model on the meta device, or from safetensors files, a unit at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from metaopt import torch_private
from metaopt.comm.agreement import together
from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.comm.tensors import broadcast_tensors
from metaopt.errors import CheckpointError, MetaoptError
from metaopt.parameters.table import plain_name


class WeightFiles:
    """A safetensors file, or a folder of them, checked against a model. It reads on demand."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module) -> None:
        self._files: dict[str, Any] = {}
        for file in sorted(Path(path).glob("*.safetensors")) or [Path(path)]:
            try:
                handle: Any = safetensors.safe_open(file, "pt")
            except (OSError, safetensors.SafetensorError) as error:
                raise CheckpointError(f"{file} can't be read as safetensors: {error}") from None
            self._files |= dict.fromkeys(handle.keys(), handle)

        self._keys: dict[int, str] = {}
        state = {plain_name(k): v for k, v in model.state_dict(keep_vars=True).items()}
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        for name, tensor in tensors.items():
            if name in self._files:
                shape = tuple(self._files[name].get_slice(name).get_shape())
                if shape != tensor.shape:
                    raise CheckpointError(
                        f"{path} has {name} in shape {shape}, not {tuple(tensor.shape)}."
                    )
                self._keys[id(tensor)] = name  # Tied weights are stored under one of their names.
        if missing := [name for name, tensor in tensors.items() if id(tensor) not in self._keys]:
            raise CheckpointError(
                f"{path} lacks {len(missing)} of the model's tensors: {missing[:3]}."
            )

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._keys

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        key = self._keys[id(tensor)]
        return self._files[key].get_tensor(key)  # type: ignore[no-any-return]


class FirstValues:
    """Gives every rank the values that rank 0 has, makes or reads."""

    def __init__(self, model: nn.Module, files: WeightFiles | None, group: Group) -> None:
        self._model = model
        self._files = files
        self._group = group

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        """Collective. Make these tensors real, in place. The rest of the model may stay on meta."""
        with together(self._group), torch.no_grad():
            self._make(tensors)
        broadcast_tensors(self._group, tensors)

    def _make(self, tensors: Sequence[torch.Tensor]) -> None:
        blank = [tensor for tensor in tensors if tensor.is_meta]
        for tensor in blank:
            replace_values(tensor, torch.empty_like(tensor, device=self._group.device))
        if self._group.rank != 0:
            return
        files = self._files
        self._initialise([tensor for tensor in blank if not (files and tensor in files)])
        for tensor in tensors:
            if files and tensor in files:
                tensor.copy_(files.read(tensor))

    def _initialise(self, blank: Sequence[torch.Tensor]) -> None:
        """Run the initialisers of the modules that hold these, children before their parents.

        All other tensors are hidden meanwhile, since a parent's initialiser may cover its children.
        """
        if not blank:
            return
        wanted = {id(tensor) for tensor in blank}
        for tensor in blank:
            _bytes(tensor).fill_(0xFF)  # NaN, for a float
        places = list(_places(self._model))
        concerned = {module for module, _, _, tensor in places if id(tensor) in wanted}
        try:
            for _, table, key, tensor in places:
                if id(tensor) not in wanted:
                    table[key] = _hidden(tensor)
            _run_initialisers(self._model, concerned, None)
        finally:
            for _, table, key, tensor in places:
                if id(tensor) in wanted and table[key] is not tensor:  # An initialiser assigned.
                    tensor.copy_(table[key])
                table[key] = tensor

        for name, tensor in [*self._model.named_parameters(), *self._model.named_buffers()]:
            if id(tensor) in wanted and tensor.numel() and (_bytes(tensor) == 0xFF).all():
                raise MetaoptError(
                    f"{name} is on the meta device, and no initialiser sets it. Give its module a "
                    "reset_parameters() that does, or pass compose a file with weights=."
                )


def replace_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Move a tensor to or from the meta device. Ties, and the optimizer's hold on it, survive."""
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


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
