"""Keeps up with the parameters that the user's optimizers hold, as they come, go and freeze."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.parameters.placement import is_scattered, store, whole_shape


@dataclass(eq=False, slots=True)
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

    shape: torch.Size = field(init=False)
    """Of the whole tensor."""
    size: int = field(init=False)
    scattered: bool = field(init=False)

    def __post_init__(self) -> None:
        self.note_form()

    def note_form(self) -> None:
        self.scattered, self.shape = is_scattered(self.parameter), whole_shape(self.parameter)
        self.size, self.form = self.shape.numel(), self.current_form()

    def current_form(self) -> tuple[Any, ...]:
        parameter = self.parameter
        if not self.scattered:
            return parameter.dtype, parameter.device, parameter.shape, parameter.stride()
        if hasattr(parameter, "device_mesh"):  # A DTensor ignores an assignment to `.data`.
            return (torch_private.storage_identity(parameter),)
        return (parameter.dtype,)  # DeepSpeed changes the rest as it gathers and frees.


class Parameters:
    """`slots` only ever grows, so an index keeps its meaning and no state has to move."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = model
        self.optimizers = tuple(optimizers)
        self.slots: list[Slot] = []
        self.loaded: set[Slot] = set()
        """Those that `load_state_dict` has written. Whoever acts on that clears the set."""
        self.on_load: Callable[[Slot, torch.Tensor], None] = lambda slot, value: None
        """Hears of the whole tensor that `load_state_dict` is about to write."""
        self._by_id: dict[int, Slot] = {}
        self.remember_names()
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_load_state_dict_pre_hook(_LoadWatcher(self))

    def remember_names(self) -> None:
        """While a block is gathered, its modules hold other objects than the optimizer does."""
        self._names = names_in(self.model)

    def slot_of(self, parameter: torch.Tensor) -> Slot | None:
        return self._by_id.get(id(parameter))

    def all_tensors(self) -> dict[str, torch.Tensor]:
        return all_tensors(self.model, self.optimizers)

    def rebind(self, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Have the optimizers hold new objects in the place of old ones, with the same state."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["params"] = [replacements.get(p, p) for p in group["params"]]
            rekey(optimizer.state, replacements)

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
                        if known.form != known.current_form():
                            raise MetaoptError(
                                f"{known.name} changed its dtype, device, shape or memory format "
                                "after compose, or at stage 3 its .data was assigned. Call "
                                "model.to(...) before compose, and edit weights in place."
                            )
                    elif parameter.requires_grad:
                        newcomers.add(id(parameter))
        return self._admit(newcomers) if newcomers else []

    def describe(self) -> dict[str, str]:
        """What ranks must agree on before they exchange these parameters."""
        return {
            f"the trainable parameter {slot.name}": (
                f"{slot.parameter.dtype} {tuple(slot.shape)} from intake {slot.intake}"
            )
            for slot in self.slots
        }

    def note_load(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if (value := state.get(prefix + name)) is None:
                continue
            whole = isinstance(value, torch.Tensor) and not is_scattered(value)
            fits = whole and value.shape == whole_shape(parameter)
            if slot := self.slot_of(parameter):
                self.loaded.add(slot)
                if fits:
                    self.on_load(slot, value)
            if fits and is_scattered(parameter):
                store(parameter, value)
                state[prefix + name] = parameter.detach()  # The module then copies it onto itself.

    def _admit(self, newcomers: set[int]) -> list[Slot]:
        names = self._names | names_in(self.model)
        start, intake = len(self.slots), self.slots[-1].intake + 1 if self.slots else 0
        for name, (parameter, optimizer, group_index) in held(
            self.model, self.optimizers, names
        ).items():
            if id(parameter) in newcomers:
                slot = Slot(len(self.slots), intake, name, parameter, optimizer, group_index)
                self._by_id[id(parameter)] = slot
                self.slots.append(slot)
        return self.slots[start:]


def held(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    names: Mapping[torch.Tensor, str] | None = None,
) -> dict[str, tuple[torch.Tensor, Optimizer, int]]:
    """The optimizers' parameters by name, each with its optimizer and the index of its group.

    The model's come first, in its order. Others are named after their place in the groups.
    """
    names = dict(names or names_in(model))
    found = {}
    groups = [(opt, *pair) for opt in optimizers for pair in enumerate(opt.param_groups)]
    for number, (optimizer, group_index, group) in enumerate(groups):
        for position, parameter in enumerate(group["params"]):
            given = group["param_names"][position] if "param_names" in group else position
            name = names.setdefault(parameter, f"param_groups.{number}.{given}")
            if name in found:
                raise MetaoptError(
                    f"The optimizer holds {name} twice, so it would be updated twice. "
                    "List each parameter once, tied ones too."
                )
            found[name] = (parameter, optimizer, group_index)
    return {name: found[name] for name in names.values() if name in found}


def names_in(model: nn.Module) -> dict[torch.Tensor, str]:
    return {parameter: plain_name(name) for name, parameter in model.named_parameters()}


def all_tensors(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, torch.Tensor]:
    """Everything that must start equal on all ranks, by name."""
    named = [*model.named_parameters(), *model.named_buffers()]
    tensors = {plain_name(name): tensor for name, tensor in named}
    return tensors | {name: entry[0] for name, entry in held(model, optimizers).items()}


def rekey(state: dict[torch.Tensor, Any], keys: Mapping[torch.Tensor, torch.Tensor]) -> None:
    for old, new in keys.items():
        if old in state:
            state[new] = state.pop(old)


def plain_name(name: str) -> str:
    """A name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


class _LoadWatcher:
    """A module's hook. It keeps no optimizer alive, and does nothing in a copy of the model."""

    def __init__(self, parameters: Parameters | None = None) -> None:
        self._parameters = weakref.ref(parameters) if parameters else lambda: None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LoadWatcher, ()

    def __call__(
        self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
    ) -> None:
        if (parameters := self._parameters()) is None:
            return
        if metadata.get("assign_to_params_buffers"):
            raise MetaoptError(
                "load_state_dict(assign=True) replaces the parameters that the optimizer trains. "
                "Load without assign, or before you build the optimizer."
            )
        parameters.note_load(module, state, prefix)
