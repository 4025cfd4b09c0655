"""Runs a module's forward on plain, whole weights, and keeps none of them for backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.model.forward import WrappedForward
from metaopt.parameters.drift import checksum
from metaopt.parameters.placement import local_tensor
from metaopt.stage3.gatherer import Gatherer
from metaopt.stage3.saved import saving_no_weights
from metaopt.stage3.tensor import LazyTensor


class Place(NamedTuple):
    """Where a module holds a parameter."""

    table: dict[str, Any]
    key: str
    parameter: LazyTensor


class _Wrapper(WrappedForward):
    slot, toggle = "gather", "sharding"

    def __init__(self, module: nn.Module, gatherer: Gatherer, method: str = "forward") -> None:
        super().__init__(module, method)
        self.gatherer = gatherer

    def require_gathered(self, action: str) -> None:
        if any(isinstance(parameter, LazyTensor) for parameter in self.module.parameters()):
            raise MetaoptError(
                f"A sharded model can't {action}. Use metaopt.save_pretrained(model, folder) or "
                "metaopt.save, or do it inside `with metaopt.gathered(model):`."
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """In a copy of a gathered model, it passes calls on."""
        self.require_gathered("be pickled or copied")
        return self.without("gatherer", "places")


class GatheredForward(_Wrapper):
    """With no `places`, it only makes one pass of the calls of the modules inside."""

    def __init__(self, module: nn.Module, gatherer: Gatherer, places: Sequence[Place]) -> None:
        super().__init__(module, gatherer)
        self.places = places

    @torch_private.pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A parameter is not in its place if the user has replaced it, or it is whole already.
        places = [place for place in self.places if place.table.get(place.key) is place.parameter]
        gathered = _gathered(places, self.gatherer) if places else contextlib.nullcontext()
        with self.gatherer.forward_pass(), gathered:
            return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)


class ServedMethod(_Wrapper):
    """A rank that returns from it early serves the others' gathers until they do too."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.gatherer.method():
            return self.__wrapped__(*args, **kwargs)


class GuardedExport(_Wrapper):
    """A Hugging Face model's own `save_pretrained` would write one rank's shares."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            self.require_gathered("save itself")
        return self.__wrapped__(*args, **kwargs)


@contextlib.contextmanager
def _gathered(places: Sequence[Place], gatherer: Gatherer) -> Iterator[None]:
    trains, parameters = torch.is_grad_enabled(), [place.parameter for place in places]
    copies = {p: gatherer.whole(p.metaopt_share, True, casts=trains) for p in parameters}
    stand_ins = _stand_ins(copies)
    wholes = {p: whole for p, whole in copies.items() if whole.dtype == p.dtype}
    pinned = [parameter for parameter in wholes if parameter.metaopt_share.pinned is None]
    versions = torch_private.versions(wholes[parameter] for parameter in pinned)
    for parameter in pinned:
        parameter.metaopt_share.pinned = wholes[parameter]
    for table, key, parameter in places:
        table[key] = stand_ins[parameter]
        vars(table[key]).update(parameter.metaopt_share.attributes)
    try:
        with saving_no_weights(wholes, stand_ins) if trains else contextlib.nullcontext():
            yield
    finally:
        for table, key, parameter in places:
            if table.get(key) is stand_ins[parameter]:
                table[key] = parameter
        for parameter, version in zip(pinned, versions, strict=True):
            share, whole = parameter.metaopt_share, wholes[parameter]
            share.pinned, values = None, local_tensor(stand_ins[parameter]).detach()
            if torch_private.storage_identity(values) != torch_private.storage_identity(whole):
                if values.shape != whole.shape:
                    raise parameter._refuse_change("forward can't change its shape")
                whole.data.copy_(values)  # Forward has assigned to `.data`.
            if torch_private.version(whole) != version:
                # Ranks along the tensor axis have different parts of a split weight.
                gatherer.note_edit(share, whole, 0 if share.placement.split else checksum(whole))
        # Nothing shows an edit through `.data`, so every share is written back.
        torch_private.copy_all(
            [parameter.metaopt_share.values for parameter in pinned],
            [parameter.metaopt_share.own_part(wholes[parameter]) for parameter in pinned],
        )


def _stand_ins(wholes: dict[LazyTensor, torch.Tensor]) -> dict[LazyTensor, torch.Tensor]:
    """The values, as tensors whose gradients go to the parameters. For a cast, a lazy one."""
    stand_ins = {
        p: p.metaopt_share.dressed(whole) if whole.dtype == p.dtype else p._alias_in_forward()
        for p, whole in wholes.items()
    }
    trained = [p for p in wholes if p.requires_grad] if torch.is_grad_enabled() else []
    # One node serves them all, but it would hand `None` to the hook of one that is not used.
    hooked = [[p] for p in trained if torch_private.gradient_hooks(p)]
    others = [p for p in trained if not torch_private.gradient_hooks(p)]
    for parameters in filter(None, [others, *hooked]):
        outputs = _StandFor.apply([stand_ins[p] for p in parameters], *parameters)  # type: ignore[no-untyped-call]
        stand_ins.update(zip(parameters, outputs, strict=True))
    return stand_ins


class _StandFor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[torch.Tensor], *_: LazyTensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, *gradients
