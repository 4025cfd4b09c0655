"""`generating`: a model keeps its weights gathered and uses its cache, for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from metaopt.errors import ClusterError
from metaopt.model.chain import wrappers_of
from metaopt.model.checks import require_module
from metaopt.model.families import transformers_generation as family
from metaopt.model.forward import WrappedForward
from metaopt.parameters.link import links_of
from metaopt.runtime.deepspeed_copies import DeepSpeedCopies, sharded_by_deepspeed
from metaopt.runtime.lockstep import Lockstep
from metaopt.stage3.forward import gatherers_in

_FOR_WEIGHTS = 0.75
"""Their share of the spare memory. The rest is for the cache and the activations."""


@contextlib.contextmanager
def generating(model: nn.Module) -> Iterator[None]:
    """Collective. Inside, `generate` uses its cache and gathers no weight again.

        with metaopt.generating(model):
            tokens = model.generate(**inputs, max_new_tokens=256)

    Whole weights may take three quarters of what training leaves of `strategy.memory_gb`. Those
    that don't fit are gathered for each token, as they are outside. Data ranks may stop at
    different lengths, or not generate at all. Updates and edits inside are seen.
    """
    require_module(model, "generating")
    with contextlib.ExitStack() as stack:
        for link, modules in links_of(model).items():
            link.require_whole()
            parameters = [p for module in modules for p in module.parameters(recurse=False)]
            for gatherer, shares in gatherers_in(parameters).items():
                stack.enter_context(gatherer.holding(shares, link.spare_bytes() * _FOR_WEIGHTS))
        lockstep = (_calls_of_outer_block(model) or _wrap_generate(model, stack)).lockstep
        if lockstep is None:
            yield
            return
        lockstep.renew_copies()
        try:
            yield
        except ClusterError:
            raise
        except Exception:
            lockstep.leave()  # After an error of its own too, a rank does its part.
            raise
        lockstep.leave()


@dataclass
class _Calls:
    """What the `generate` methods of one model and of the modules inside it share."""

    copies: DeepSpeedCopies | None = None
    lockstep: Lockstep | None = None
    is_running: bool = False


def _calls_of_outer_block(model: nn.Module) -> _Calls | None:
    """If `generating` has been entered already, for all that can generate in this model."""
    found = [
        next((w.calls for w in wrappers_of(m, "generate") if isinstance(w, _Generate)), None)
        for m in _with_generate(model)
    ]
    return found[0] if found and all(found) else None


def _with_generate(model: nn.Module) -> list[nn.Module]:
    """`torch.compile`'s wrapper is left out, since it only leads to the module inside."""
    modules = (module for module in model.modules() if not hasattr(module, "_orig_mod"))
    return [module for module in modules if callable(getattr(module, "generate", None))]


def _wrap_generate(model: nn.Module, stack: contextlib.ExitStack) -> _Calls:
    """Collective."""
    calls, links, wrappers = _Calls(), list(links_of(model)), list[WrappedForward]()
    needs_all_ranks = any(link.topology.size("expert") > 1 for link in links)
    if links and sharded_by_deepspeed(model):
        room = min(link.spare_bytes() for link in links) * _FOR_WEIGHTS
        calls.copies = DeepSpeedCopies(model, links, room)
        if needs_all_ranks := not calls.copies.are_all:
            wrappers += family.generate_in_step(model)
    if needs_all_ranks or calls.copies:
        in_step = family.generators(model) if needs_all_ranks else []
        calls.lockstep = Lockstep(links[0], in_step, calls.copies)
    for wrapper in [*wrappers, *(_Generate(module, calls) for module in _with_generate(model))]:
        stack.callback(wrapper.remove)
    return calls


class _Generate(WrappedForward):
    slot, toggle = "check", "generating"

    def __init__(self, module: nn.Module, calls: _Calls) -> None:
        super().__init__(module, "generate")
        self.calls = calls

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without("calls")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        calls = self.calls
        with contextlib.ExitStack() as stack:
            stack.enter_context(family.with_cache(self.module))
            if not calls.is_running:
                if calls.lockstep and not calls.lockstep.is_serving:
                    calls.lockstep.announce(self.module, args, kwargs)
                if calls.copies:
                    stack.enter_context(calls.copies.in_place())
                stack.callback(setattr, calls, "is_running", False)
                calls.is_running = True
            return self.__wrapped__(*args, **kwargs)
