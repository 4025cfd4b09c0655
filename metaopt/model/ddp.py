"""What a script for `DistributedDataParallel` expects of its model."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError


class _NoSync:
    """`with model.no_sync():`. A backward pass inside leaves a rank's own gradient in `.grad`."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = weakref.ref(model) if model is not None else lambda: None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _NoSync, ()  # A copy of the model is not composed.

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        model: Any = self._model() or nn.Module()
        earlier, model.require_backward_grad_sync = syncs_gradients(model), False
        try:
            yield
        finally:
            model.require_backward_grad_sync = earlier


def syncs_gradients(model: nn.Module) -> bool:
    return bool(getattr(model, "require_backward_grad_sync", True))


def _is_composed(model: object) -> bool:
    no_sync = getattr(model, "no_sync", None)
    return isinstance(no_sync, _NoSync) and no_sync._model() is not None


def imitate_ddp(model: Any) -> None:
    """Give a composed model DDP's switches, unless it has its own of those names."""
    if isinstance(getattr(model, "no_sync", _NoSync()), _NoSync):
        model.no_sync, model.require_backward_grad_sync = _NoSync(model), True
        if not (hasattr(type(model), "module") or "module" in dir(model)):
            type(model).module = _NoWrapper()
    _refuse_wrappers()


class _NoWrapper:
    """On a model's class, it explains why a composed instance has no `module`."""

    def __get__(self, model: nn.Module | None, _: type) -> NoReturn:
        if model is not None and _is_composed(model):
            torch_private.explain_missing_attribute(
                model,
                "module",
                f"{type(model).__name__} has no attribute 'module'. compose returns your own "
                "model, with no wrapper around it, so leave out .module.",
            )
        raise AttributeError("module")


@functools.cache
def _refuse_wrappers() -> None:
    @torch_private.starts_no_graph
    def refuse(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
        if isinstance(wrapper, nn.parallel.DistributedDataParallel) and _is_composed(model):
            raise MetaoptError(
                "This model is composed, and compose does the work of DistributedDataParallel. "
                "Leave that off. If it comes from Accelerate's prepare, leave out compose, and use "
                "metaopt.integrations.accelerate.Accelerator(strategy=...)."
            )

    nn.modules.module.register_module_module_registration_hook(refuse)
