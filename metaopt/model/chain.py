"""The one order in which wrappers of a module's forward run."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

SLOTS = {
    "check": "Compares the inputs of ranks that must have the same.",
    "draws": "Gives each data rank its own random numbers.",
    "stage": "Runs the module in one stage of a pipeline, and skips it in the others.",
    "context": "Cuts the sequence, so that what is saved for backward is only a part.",
    "split": "Does the same along the tensor axis, and gathers the model's outputs.",
    "recompute": "Runs all that is inside it again for backward.",
    "gather": "Gathers sharded weights.",
    "precision": "Sets autocast, and casts inputs and outputs.",
    "plugin": "The default. It sees whole weights, and is not compiled.",
    "compile": "Compiles all that is inside it.",
    "tokens": "Takes tokens to the ranks that have their experts.",
    "layer": "Changes how a layer computes.",
}
"""From the outside in. Within a slot, a later wrapper goes around an earlier one."""

_PLACES = {slot: place for place, slot in enumerate(SLOTS)}


class Wrapper:
    """What the chain needs of a wrapper. `WrappedForward` is the class to derive from."""

    __wrapped__: Any
    slot: str
    was_attribute: bool
    """Whether the innermost one has replaced an attribute of the module, and not its class's."""


def wrappers_of(module: nn.Module, method: str = "forward") -> list[Any]:
    """Those that have taken the place of a module's method, from the outside in."""
    wrappers, inner = [], vars(module).get(method)
    while isinstance(inner := inner.__self__ if inspect.ismethod(inner) else inner, Wrapper):
        wrappers.append(inner)
        inner = inner.__wrapped__
    return wrappers


def has_own_forward(module: nn.Module) -> bool:
    """Whether its class's forward is what runs inside any wrappers, and no one has replaced it."""
    chain = wrappers_of(module)
    return not (chain[-1].was_attribute if chain else "forward" in vars(module))


def install(wrapper: Wrapper, module: nn.Module, method: str) -> None:
    """Put a wrapper into the chain of a module's method, at the place of its slot."""
    if wrapper.slot not in SLOTS:
        raise ValueError(f"{wrapper.slot!r} is no slot. The slots are {', '.join(SLOTS)}.")
    chain = wrappers_of(module, method)
    outside = [each for each in chain if _PLACES[each.slot] < _PLACES[wrapper.slot]]
    wrapper.was_attribute = chain[-1].was_attribute if chain else method in vars(module)
    if outside:
        wrapper.__wrapped__, outside[-1].__wrapped__ = outside[-1].__wrapped__, wrapper
    else:
        wrapper.__wrapped__ = getattr(module, method)
        setattr(module, method, wrapper)


def uninstall(wrapper: Wrapper, module: nn.Module, method: str) -> None:
    """Take one wrapper out of the chain of a module's method."""
    if wrapper not in (chain := wrappers_of(module, method)):
        return
    if place := chain.index(wrapper):
        chain[place - 1].__wrapped__ = wrapper.__wrapped__
    elif len(chain) > 1 or wrapper.was_attribute:
        vars(module)[method] = wrapper.__wrapped__
    else:
        del vars(module)[method]


def unwrap_forwards(model: nn.Module) -> None:
    """Take off what an earlier `compose` put on."""
    for module in model.modules():
        for method in list(attributes := vars(module)):
            for innermost in wrappers_of(module, method)[-1:]:
                attributes[method] = innermost.__wrapped__
                if not innermost.was_attribute:
                    del attributes[method]


def chains_in(model: nn.Module) -> dict[tuple[str, ...], list[nn.Module]]:
    """For each chain, as its wrappers' toggles from the outside in, the modules that have it."""
    chains: dict[tuple[str, ...], list[nn.Module]] = {}
    for module in model.modules():
        if toggles := tuple(each.toggle or type(each).__name__ for each in wrappers_of(module)):
            chains.setdefault(toggles, []).append(module)
    return chains
