"""A model that has one rank's parameters of a real model, and none of its code.

Its forward touches each parameter once, so it needs no input and has next to no activations.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from metaopt.model.blocks import find_units, is_ordinary
from metaopt.parameters.placement import inner_tensors
from metaopt.parameters.table import held
from metaopt.reduce.settings import ReducerSettings


class Bone(NamedTuple):
    """One module's use of a parameter."""

    layer: type[nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype
    group: tuple[int, int] | None
    """If it is trained, the number of its optimizer and that of its group there."""
    keeps_dtype: bool
    """Whether `amp` spares it."""
    shared: int | None
    """The same number for all uses of a parameter that has several."""


class Segment(NamedTuple):
    """A block, or what lies between two blocks."""

    is_block: bool
    bones: tuple[Bone, ...]


def segments_of(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    settings: ReducerSettings,
    local_sizes: Mapping[torch.Tensor, int],
) -> tuple[Segment, ...]:
    """`local_sizes` has the elements of the parameters of which a rank has a part, or none."""
    groups = {
        parameter: (optimizers.index(optimizer), index)
        for parameter, optimizer, index in held(model, optimizers).values()
        if parameter.requires_grad
    }
    units = [unit.module for unit in find_units(model, settings.wrap) if unit.module is not model]
    block_of: dict[nn.Module | None, nn.Module] = {
        inner: unit for unit in reversed(units) for inner in unit.modules()
    }
    uses: list[tuple[nn.Module | None, Any]] = [
        (module, p) for module in model.modules() for p in module.parameters(recurse=False)
    ]
    counts = collections.Counter(parameter for _, parameter in uses)
    uses += [(None, parameter) for parameter in groups if parameter not in counts]
    shared = {p: number for number, p in enumerate(p for p, n in counts.items() if n > 1)}
    halved = set(settings.half_weights.parameters(model) if settings.half_weights else ())

    runs: list[tuple[nn.Module | None, list[Bone]]] = []
    for module, parameter in uses:
        if size := local_sizes.get(parameter, parameter.numel()):
            form = _form_of(module, parameter, size)
            bone = Bone(
                *form, groups.get(parameter), parameter not in halved, shared.get(parameter)
            )
            if not runs or runs[-1][0] is not block_of.get(module):
                runs.append((block_of.get(module), []))
            runs[-1][1].append(bone)
    return tuple(Segment(block is not None, tuple(bones)) for block, bones in runs)


def _form_of(
    module: nn.Module | None, parameter: torch.Tensor, size: int
) -> tuple[type[nn.Module], tuple[int, ...], torch.dtype]:
    shape, parts = list(parameter.shape), parameter.numel() // size
    if not (is_ordinary(parameter) or parameter.is_complex()):  # Quantised weights are bytes.
        tensors = inner_tensors(parameter).values() or [parameter]
        return _Other, (sum(tensor.nbytes for tensor in tensors) // parts,), torch.uint8
    if parts > 1:
        shape[next((dim for dim, n in enumerate(shape) if n % parts == 0), 0)] //= parts
    is_matrix = len(shape) > 1 and parameter.is_floating_point()
    layer = _Table if isinstance(module, nn.Embedding) else _Matrix if is_matrix else _Other
    return layer, tuple(shape), parameter.dtype


class Skeleton(nn.Module):
    """Make it among hollow tensors."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        super().__init__()
        self.groups: dict[tuple[int, int], list[nn.Parameter]] = collections.defaultdict(list)
        self.spared: list[str] = []
        """The names of the layers that keep their dtype."""
        self._shared: dict[int | None, nn.Parameter] = {}
        for index, (is_block, bones) in enumerate(segments):
            self.add_module(str(index), (Block if is_block else _Chain)(self._layers(bones)))
            self.spared += [f"{index}.{n}" for n, bone in enumerate(bones) if bone.keeps_dtype]
        del self._shared

    def _layers(self, bones: Sequence[Bone]) -> Iterator[nn.Module]:
        for bone in bones:
            if (weight := self._shared.get(bone.shared)) is None:
                values = torch.zeros(bone.shape, dtype=bone.dtype)
                weight = nn.Parameter(values, requires_grad=bone.group is not None)
                if bone.group is not None:
                    self.groups[bone.group].append(weight)
                if bone.shared is not None:
                    self._shared[bone.shared] = weight
            yield bone.layer(weight)

    def forward(self, number: torch.Tensor) -> torch.Tensor:
        for segment in self.children():
            number = segment(number)
        return number


class _Chain(nn.Module):
    def __init__(self, layers: Iterator[nn.Module]) -> None:
        super().__init__()
        for index, layer in enumerate(layers):
            self.add_module(str(index), layer)

    forward = Skeleton.forward


class Block(_Chain):
    """What stage 3 gathers at once."""


class _Other(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        nn.Module.__init__(self)
        self.weight: torch.Tensor = weight

    def forward(self, number: torch.Tensor) -> torch.Tensor:
        return _Touch.apply(number, self.weight)  # type: ignore[no-any-return, no-untyped-call]


class _Matrix(_Other, nn.Linear):
    """Autocast casts its weight, and members that look for linear layers find it."""

    def forward(self, number: torch.Tensor) -> torch.Tensor:
        weight = self.weight if self.weight.ndim == 2 else self.weight.flatten(1)
        row = number.to(weight.dtype).expand(1, weight.shape[1])
        return F.linear(row, weight)[0, 0]


class _Table(_Other):
    """Backward does not read an embedding's values."""

    def forward(self, number: torch.Tensor) -> torch.Tensor:
        return number + F.embedding(torch.zeros(1, dtype=torch.long), self.weight)[0, 0]


class _Touch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, number: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(weight)
        return number.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        (weight,) = context.saved_tensors
        is_trained = context.needs_input_grad[1]
        return gradient, torch.zeros(weight.shape, dtype=weight.dtype) if is_trained else None
