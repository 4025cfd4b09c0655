"""Keeps up with the parameters that the user's optimizers hold, as they come, go and freeze."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.model.names import names_in, plain_name, shared_buffers
from metaopt.parameters.placement import (
    Placement,
    is_dtensor,
    is_partial,
    local_tensor,
    placement_of,
    share_of,
    store,
)


@dataclass(eq=False, slots=True)
class Param:
    """A parameter that is, or once was, being trained."""

    name: str
    """As in `named_parameters()`."""
    tensor: torch.Tensor
    """The object that the model and the optimizer hold."""
    optimizer: Optimizer
    """The one of the user's optimizers that holds it."""
    group_index: int
    index: int
    generation: int
    """0 for those that were trainable at `compose`, and one more for each later batch of them."""
    trainable: bool = True
    """Whether it is unfrozen and in a group right now."""
    placement: Placement = field(init=False)
    numel: int = field(init=False)
    """Of the local tensor."""
    form: tuple[Any, ...] = field(init=False)
    _is_whole: bool = field(init=False, repr=False)
    """Whether it is a plain tensor that is all here. Asking at each use slows a large table."""

    def __post_init__(self) -> None:
        self.note_form()

    @property
    def shape(self) -> torch.Size:
        """Of the whole tensor."""
        return self.placement.shape

    @property
    def group(self) -> dict[str, Any]:
        """Its parameter group."""
        return self.optimizer.param_groups[self.group_index]

    @property
    def local(self) -> torch.Tensor:
        # Looked up afresh, since the user may have given it other memory through `.data`.
        return self.tensor if self._is_whole else local_tensor(self.tensor)

    def note_form(self) -> None:
        self.placement, self._is_whole = placement_of(self.tensor), not is_partial(self.tensor)
        self.numel, self.form = self.placement.local_shape.numel(), self.current_form()

    def current_form(self) -> tuple[Any, ...]:
        tensor = self.tensor
        if not self._is_whole:
            if share_of(tensor) is not None or self.placement.is_remote:  # No memory can change.
                return ()
            if is_dtensor(tensor):  # It ignores an assignment to `.data`.
                return (torch_private.storage_identity(tensor),)
            if self.placement.shard is not None:  # DeepSpeed changes the rest as it gathers.
                return (tensor.dtype,)
        return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


class ParameterTable:
    """New parameters join at the end of `params`, so an index keeps its meaning."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = model
        self.optimizers = tuple(optimizers)
        self.params: list[Param] = []
        self.loaded: set[Param] = set()
        """Those that `load_state_dict` has written. Whoever acts on that clears the set."""
        self.was_loaded = False
        """Likewise, for any of the model's parameters, frozen ones too."""
        self.on_load: Callable[[Param, torch.Tensor], None] = lambda param, value: None
        """Is given the whole tensor that `load_state_dict` is about to write."""
        self._by_id: dict[int, Param] = {}
        self._names: dict[torch.Tensor, str] = {}

    def watch_model(self) -> None:
        """Call it once the model has its final modules and parameters."""
        # While a block is gathered, its modules hold other objects than the optimizer does.
        self._names = names_in(self.model)
        for module in self.model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_load_state_dict_pre_hook(_LoadWatcher(self))

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def find(self, tensor: torch.Tensor) -> Param | None:
        return self._by_id.get(id(tensor))

    def named_tensors(self) -> dict[str, torch.Tensor]:
        """The model's parameters, frozen ones too, and those that only an optimizer holds."""
        named = {name: tensor for tensor, name in self._names.items()}
        return named | {param.name: param.tensor for param in self.params}

    def rebind(self, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Have the optimizers hold new objects in the place of old ones, with the same state."""
        for optimizer in self.optimizers:
            rebind(optimizer, replacements)

    def find_new(self) -> list[torch.Tensor]:
        """Look at the groups again, and return what is trainable for the first time."""
        new = []
        for param in self.params:
            param.trainable = False
        for optimizer in self.optimizers:
            for group_index, group in enumerate(optimizer.param_groups):
                for tensor in group["params"]:
                    if known := self._by_id.get(id(tensor)):
                        known.group_index, known.trainable = group_index, tensor.requires_grad
                        if known.form != known.current_form():
                            raise MetaoptError(
                                f"{known.name} changed its dtype, device, shape or memory format "
                                "after compose, or it is a DTensor whose .data was assigned. Call "
                                "model.to(...) before compose, and edit weights in place."
                            )
                    elif tensor.requires_grad:
                        new.append(tensor)
        return new

    def add(self, tensors: Collection[torch.Tensor]) -> list[Param]:
        """Add a generation, in the model's order."""
        wanted, names = set(tensors), self._names | names_in(self.model)
        start, generation = len(self.params), self.params[-1].generation + 1 if self.params else 0
        for name, entry in held(self.model, self.optimizers, names).items():
            if (tensor := entry[0]) in wanted:
                param = Param(name, *entry, len(self.params), generation, tensor.requires_grad)
                self._by_id[id(tensor)] = param
                self.params.append(param)
        return self.params[start:]

    def clear(self) -> None:
        self.params, self._by_id, self.loaded = [], {}, set()

    def describe(self) -> dict[str, str]:
        """What ranks must agree on before they exchange these parameters."""
        return {
            f"the trainable parameter {param.name}": (
                f"{param.tensor.dtype} {tuple(param.shape)} of generation {param.generation}"
            )
            for param in self.params
        }

    def note_load(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        for name, tensor in module.named_parameters(recurse=False):
            if (value := state.get(prefix + name)) is None or value is tensor:
                continue
            self.was_loaded = True
            is_plain = isinstance(value, torch.Tensor) and not is_partial(value)
            is_whole = is_plain and value.shape == placement_of(tensor).shape
            if param := self.find(tensor):
                self.loaded.add(param)
                if is_whole:
                    self.on_load(param, value)
            if is_whole and is_partial(tensor) and share_of(tensor) is None:
                store(tensor, value)
                state[prefix + name] = tensor.detach()  # The module then copies it onto itself.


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


def all_tensors(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, torch.Tensor]:
    """Everything that must start equal on all ranks, by name."""
    named = [*model.named_parameters(), *shared_buffers(model).items()]
    tensors = {plain_name(name): tensor for name, tensor in named}
    return tensors | {name: entry[0] for name, entry in held(model, optimizers).items()}


def nested_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer, and those that it wraps, as Lookahead does."""
    found = [optimizer]
    for each in found:
        for value in vars(each).values():
            items = value if isinstance(value, list | tuple) else [value]
            found += [item for item in items if isinstance(item, Optimizer) and item not in found]
    return found


def rebind(optimizer: Optimizer, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Put new tensors in the place of old ones, in the groups and as keys of the state."""
    for each in nested_optimizers(optimizer):
        for group in each.param_groups:
            group["params"][:] = [replacements.get(p, p) for p in group["params"]]
        for old, new in replacements.items():
            if old in each.state:
                each.state[new] = each.state.pop(old)


class _LoadWatcher:
    """A module's hook. It keeps no optimizer alive, and does nothing in a copy of the model."""

    def __init__(self, table: ParameterTable | None = None) -> None:
        self._table = weakref.ref(table) if table else lambda: None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LoadWatcher, ()

    def __call__(
        self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
    ) -> None:
        if (table := self._table()) is None:
            return
        if metadata.get("assign_to_params_buffers"):
            raise MetaoptError(
                "load_state_dict(assign=True) replaces the parameters that the optimizer trains. "
                "Load without assign, or before you build the optimizer."
            )
        table.note_load(module, state, prefix)
