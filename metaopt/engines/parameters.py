"""Keeps up with the parameters that the user's optimizers hold, as they come, go and freeze."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.errors import MetaoptError


@dataclass(eq=False)
class Slot:
    """One parameter that is, or once was, being trained."""

    index: int
    intake: int
    """0 for those that were trainable at `compose`, and one more for each later batch of them."""
    name: str
    parameter: torch.Tensor
    optimizer: Optimizer
    group_index: int
    trainable: bool = True
    """Whether it is unfrozen and in a group right now."""
    form: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.form = _form(self.parameter)


class Parameters:
    """`slots` only ever grows, so an index keeps its meaning and no state has to move."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = model
        self.optimizers = tuple(optimizers)
        self.slots: list[Slot] = []
        self.loaded: set[Slot] = set()
        """Those that `load_state_dict` has written. Whoever acts on that clears the set."""
        self._by_id: dict[int, Slot] = {}
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def refresh(self) -> list[Slot]:
        """Look at the groups again, and return slots for what is trainable for the first time."""
        newcomers = set()
        for slot in self.slots:
            slot.trainable = False
        for optimizer in self.optimizers:
            for group_index, group in enumerate(optimizer.param_groups):
                for parameter in group["params"]:
                    if known := self._by_id.get(id(parameter)):
                        known.group_index, known.trainable = group_index, parameter.requires_grad
                        if known.form != _form(parameter):
                            raise MetaoptError(
                                f"{known.name} changed its dtype, device, shape or memory format "
                                "after compose. Call model.to(...) before compose."
                            )
                    elif parameter.requires_grad:
                        newcomers.add(id(parameter))
        return self._admit(newcomers) if newcomers else []

    def describe(self) -> dict[str, str]:
        """What ranks must agree on before they exchange these parameters."""
        return {
            f"the trainable parameter {slot.name}": (
                f"{slot.parameter.dtype} {tuple(slot.parameter.shape)} from intake {slot.intake}"
            )
            for slot in self.slots
        }

    def note_load(self, module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if prefix + name in state and (slot := self._by_id.get(id(parameter))):
                self.loaded.add(slot)

    def _admit(self, newcomers: set[int]) -> list[Slot]:
        start, intake = len(self.slots), self.slots[-1].intake + 1 if self.slots else 0
        for name, (parameter, optimizer, group_index) in held(self.model, self.optimizers).items():
            if id(parameter) in newcomers:
                slot = Slot(len(self.slots), intake, name, parameter, optimizer, group_index)
                self._by_id[id(parameter)] = slot
                self.slots.append(slot)
        for module in self.model.modules():
            own = module.parameters(recurse=False)
            if module not in self._watched and any(id(p) in newcomers for p in own):
                self._watched.add(module)
                module.register_load_state_dict_pre_hook(_LoadWatcher(self))
        return self.slots[start:]


def held(
    model: nn.Module, optimizers: Sequence[Optimizer]
) -> dict[str, tuple[torch.Tensor, Optimizer, int]]:
    """The optimizers' parameters by name, each with its optimizer and the index of its group.

    The model's come first, in its order. Others are named after their place in the groups.
    """
    names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    found = {}
    groups = [(opt, *pair) for opt in optimizers for pair in enumerate(opt.param_groups)]
    for number, (optimizer, group_index, group) in enumerate(groups):
        for position, parameter in enumerate(group["params"]):
            given = group["param_names"][position] if "param_names" in group else position
            name = names.setdefault(id(parameter), f"param_groups.{number}.{given}")
            if name in found:
                raise MetaoptError(
                    f"The optimizer holds {name} twice, so it would be updated twice. "
                    "List each parameter once, tied ones too."
                )
            found[name] = (parameter, optimizer, group_index)
    return {name: found[name] for name in names.values() if name in found}


def plain_name(name: str) -> str:
    """A name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _form(parameter: torch.Tensor) -> tuple[Any, ...]:
    return parameter.dtype, parameter.device, parameter.shape, parameter.stride()


class _LoadWatcher:
    """A module's hook. It keeps no optimizer alive, and does nothing in a copy of the model."""

    def __init__(self, parameters: Parameters | None = None) -> None:
        self._parameters = weakref.ref(parameters) if parameters else lambda: None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LoadWatcher, ()

    def __call__(
        self, module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Any, *_: Any
    ) -> None:
        if (parameters := self._parameters()) is None:
            return
        if metadata.get("assign_to_params_buffers"):
            raise MetaoptError(
                "load_state_dict(assign=True) replaces the parameters that the optimizer trains. "
                "Load without assign, or before you build the optimizer."
            )
        parameters.note_load(module, state, prefix)
