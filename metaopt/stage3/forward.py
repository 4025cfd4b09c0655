"""Runs a module's forward on plain, whole weights, and keeps none of them for backward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.model.forward import WrappedForward
from metaopt.parameters.drift import checksum
from metaopt.parameters.placement import inner_tensors, local_tensor
from metaopt.stage3.gatherer import Gatherer
from metaopt.stage3.ready import Ready, Wholes
from metaopt.stage3.saved import saving_no_weights
from metaopt.stage3.share import Share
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
        if (ready := self.gatherer.ready) is not None and ready.in_place is not None:
            if torch.is_grad_enabled():
                ready.take_out()
            elif self in ready.in_place or (not self.places and self.gatherer.does_all_stay):
                return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)
        if self.gatherer.order.kind is not None:
            return self._run(args, kwargs)
        with self.gatherer.forward_pass():
            return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        # A parameter is not in its place if the user has replaced it, or it is whole already.
        places = [place for place in self.places if place.table.get(place.key) is place.parameter]
        if not places:
            return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)
        ready = self.gatherer.ready
        if ready is None or (wholes := self._kept_in(ready, places)) is None:
            with _Wholes(places, self.gatherer).for_one_call():
                return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)
        wholes.put()
        try:
            return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)
        finally:
            if ready.in_place is not None and wholes.is_current():
                ready.in_place[self] = wholes
            else:
                wholes.take_out()

    def _kept_in(self, ready: Ready, places: Sequence[Place]) -> Wholes | None:
        """Those that serve all calls without gradients, if the weights stay gathered."""
        may_keep = not torch.is_grad_enabled() and len(places) == len(self.places)
        if (wholes := ready.wholes.pop(self, None)) is not None and wholes.is_current():
            if may_keep:
                return ready.wholes.setdefault(self, wholes)
            wholes.settle()
        shares = [place.parameter.metaopt_share for place in places]
        if not (may_keep and all(self.gatherer.stays(s) and s.pinned is None for s in shares)):
            return None
        with torch.inference_mode(False), torch.no_grad():
            return ready.wholes.setdefault(self, _KeptWholes(places, self.gatherer))


class ServedMethod(_Wrapper):
    """A rank that returns from it early serves the others' gathers until they do too."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ready = self.gatherer.ready if self.method == "generate" else None
        with (
            self.gatherer.method(),
            ready.staying_in_place() if ready else contextlib.nullcontext(),
        ):
            return self.__wrapped__(*args, **kwargs)


class GuardedExport(_Wrapper):
    """A Hugging Face model's own `save_pretrained` would write one rank's shares."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            self.require_gathered("save itself")
        return self.__wrapped__(*args, **kwargs)


def gatherers_in(parameters: Iterable[torch.Tensor]) -> dict[Gatherer, list[Share]]:
    """Those that gather these parameters, each with the shares, in the same order."""
    found: dict[Gatherer, list[Share]] = {}
    for parameter in parameters:
        for tensor in (parameter, *inner_tensors(parameter).values()):
            if isinstance(tensor, LazyTensor):
                found.setdefault(tensor._gatherer, []).append(tensor.metaopt_share)
    return found


class _Wholes:
    """Collective to make, unless they are at hand. The whole weights of one module."""

    def __init__(self, places: Sequence[Place], gatherer: Gatherer) -> None:
        self._gatherer, trains = gatherer, torch.is_grad_enabled()
        parameters = [place.parameter for place in places]
        copies = {p: gatherer.whole(p.metaopt_share, True, casts=trains) for p in parameters}
        self._stand_ins = _stand_ins(copies)
        for parameter, stand_in in self._stand_ins.items():
            vars(stand_in).update(parameter.metaopt_share.attributes)
        self._swaps = [(*place, self._stand_ins[place.parameter]) for place in places]
        self._wholes = {p: whole for p, whole in copies.items() if whole.dtype == p.dtype}
        self._own = {p: w for p, w in self._wholes.items() if p.metaopt_share.pinned is None}
        """Those that no module further out has taken."""
        self._versions = torch_private.versions(self._own.values())

    @contextlib.contextmanager
    def for_one_call(self) -> Iterator[None]:
        for parameter, whole in self._own.items():
            parameter.metaopt_share.pinned = whole
        self.put()
        trains = torch.is_grad_enabled()
        try:
            with (
                saving_no_weights(self._wholes, self._stand_ins)
                if trains
                else contextlib.nullcontext()
            ):
                yield
        finally:
            self.take_out()
            for parameter in self._own:
                parameter.metaopt_share.pinned = None
            self.settle()

    def put(self) -> None:
        for table, key, _, stand_in in self._swaps:
            table[key] = stand_in

    def take_out(self) -> None:
        for table, key, parameter, stand_in in self._swaps:
            if table.get(key) is stand_in:
                table[key] = parameter

    def settle(self) -> None:
        for (parameter, whole), version in zip(self._own.items(), self._versions, strict=True):
            share, values = (
                parameter.metaopt_share,
                local_tensor(self._stand_ins[parameter]).detach(),
            )
            if torch_private.storage_identity(values) != torch_private.storage_identity(whole):
                if values.shape != whole.shape:
                    raise parameter._refuse_change("forward can't change its shape")
                whole.data.copy_(values)  # Forward has assigned to `.data`.
            if torch_private.version(whole) != version:
                # Ranks along the tensor axis have different parts of a split weight.
                fact = 0 if share.placement.split else checksum(whole)
                self._gatherer.note_edit(share, whole, fact)
        # Nothing shows an edit through `.data`, so every share is written back.
        torch_private.copy_all(
            [parameter.metaopt_share.values for parameter in self._own],
            [parameter.metaopt_share.own_part(whole) for parameter, whole in self._own.items()],
        )


class _KeptWholes(_Wholes):
    """They serve many calls without gradients."""

    def __init__(self, places: Sequence[Place], gatherer: Gatherer) -> None:
        super().__init__(places, gatherer)
        self._shares = [parameter.metaopt_share for parameter in self._own]
        self._stamps = [share.stamp for share in self._shares]
        for parameter, stand_in in self._stand_ins.items():
            if parameter.requires_grad:  # Autocast keeps its casts only of such leaves.
                refuse = functools.partial(_refuse_gradient, parameter.metaopt_share.name)
                stand_in.requires_grad_().register_hook(refuse)

    def is_current(self) -> bool:
        return self._stamps == [share.stamp for share in self._shares if share.pinned is None]


def _refuse_gradient(name: str, _: torch.Tensor) -> NoReturn:
    raise MetaoptError(
        f"The loss depends on the copy of {name} on which metaopt.generating runs calls without "
        "gradients, so its gradient would be lost. Compute that loss outside generating."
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
