"""Activation checkpointing."""

import collections
import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.plugin import (
    Context,
    ModelTier,
    Refusal,
    WrappedForward,
    families,
    find_blocks,
    local_of,
    option,
    register,
    tensors_in,
)


@register
class Recompute(ModelTier):
    """Drops a block's activations after forward, and runs it again for backward.

    The gradient is the same, dropout included, and running statistics move only once.

        strategy.recompute = True
        strategy.recompute_configs = {"checkpoints": ["TransformerEncoderLayer"]}

    Chen et al., "Training Deep Nets with Sublinear Memory Cost".
    """

    name = "recompute"
    order = -1
    automatic = True

    @dataclass
    class Config:
        checkpoints: list[str | type] = option(
            [], "The modules to run again, by name or class. Empty finds the repeated blocks."
        )

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if problem := context.unknown_module("checkpoints", cls.config_in(context).checkpoints):
            return Refusal(problem)
        if not (context.has_blocks or cls.config_in(context).checkpoints):
            return Refusal("the model has no repeated blocks. Name modules in checkpoints.")
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        if context.is_tight(stage=1, degree=context.data_ranks):
            return "weights, gradients and state leave less than half the memory for activations"
        return None

    def setup(self) -> None:
        torch_private.prefer_oldest_graph()
        for block in find_blocks(self.model, self.config_in(self.context).checkpoints):
            _Recomputed(block)


class _Recomputed(WrappedForward):
    """Forward gets the caller's own arguments, so that what it adds to a cache is kept.

    The second run gets copies of them as they were, so that nothing is added twice.
    """

    slot, toggle = "recompute", "recompute"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return self._checkpoint(args, kwargs)

    @torch_private.starts_no_graph
    def _checkpoint(self, args: Any, kwargs: Any) -> Any:
        """Dynamo traces a checkpoint only if it has no side effect. Else this runs uncompiled."""
        if torch.compiler.is_compiling() and not list(self.module.buffers()):
            forward = functools.partial(self.__wrapped__, **kwargs)
            return checkpoint(forward, *args, use_reentrant=False)
        return self._checkpoint_with_effects(args, kwargs)

    @torch_private.never_compiled
    def _checkpoint_with_effects(self, args: Any, kwargs: Any) -> Any:
        cached: list[torch.Tensor] = []
        given, earlier = [(args, kwargs)], _copy_containers((args, kwargs), cached)
        versions = torch_private.versions(cached)

        attributes = _EarlierAttributes(self.module)

        def run(*_: torch.Tensor) -> Any:
            if given:
                args, kwargs = given.pop()
                return self.__wrapped__(*args, **kwargs)
            args, kwargs = _copy_containers(earlier, [])
            with attributes.restored():
                return self.__wrapped__(*args, **kwargs)

        contexts = contextlib.nullcontext(), _EarlierBuffers(self.module)
        options: Any = (
            {"context_fn": lambda: contexts} if any(True for _ in self.module.buffers()) else {}
        )
        # torch finds the generators to restore from the devices of positional tensors.
        tensors = map(local_of, tensors_in((args, kwargs)))
        output = checkpoint(run, *tensors, use_reentrant=False, **options)
        attributes.keep_changed()
        if versions != torch_private.versions(cached):
            raise MetaoptError(
                f"{type(self.module).__name__} wrote into its cache in place, so recompute can't "
                "run it again. Train with use_cache=False, or with a DynamicCache."
            )
        return output


def _copy_containers(value: Any, cached: list[torch.Tensor], in_cache: bool = False) -> Any:
    """Copy lists, dicts and Hugging Face's caches. List the caches' tensors in `cached`."""
    if type(value) in (list, tuple):
        return type(value)(_copy_containers(item, cached, in_cache) for item in value)
    if type(value) is dict:
        return {key: _copy_containers(item, cached, in_cache) for key, item in value.items()}
    if isinstance(value, collections.UserDict):  # As the keys are that later layers share.
        return type(value)(_copy_containers(value.data, cached, in_cache))
    if isinstance(value, torch.Tensor):
        if in_cache and not value.ndim:  # A recurrent layer counts its positions in place.
            return value.clone()
        cached += [local_of(value)] if in_cache else []
    elif families.is_cache(value):
        value = copy.copy(value)
        vars(value).update(_copy_containers(vars(value), cached, in_cache=True))
    return value


class _EarlierAttributes:
    """The tensors that a module keeps in attributes, as a recurrent layer may keep its state."""

    def __init__(self, module: nn.Module) -> None:
        self._before = [(vars(each), vars(each).copy()) for each in module.modules()]
        self._changed: list[tuple[dict[str, Any], str, Any]] = []

    def keep_changed(self) -> None:
        """Call it after the first run."""
        for now, before in self._before:
            keys = [k for k, v in now.items() if v is not before.get(k, v) and torch.is_tensor(v)]
            self._changed += [(now, key, before[key]) for key in keys]
        self._before = []

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for attributes, key, value in self._changed:
                undo.callback(attributes.__setitem__, key, attributes.get(key))
                attributes[key] = value
            yield


class _EarlierBuffers:
    """Inside, a module has copies of the buffers that it had when this was made."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = [torch_private.tensor_tables(each)[1] for each in module.modules()]
        self._earlier = list(_copies(self._tables))

    def __enter__(self) -> None:
        self._current = [dict(table) for table in self._tables]
        for table, buffers in zip(self._tables, _copies(self._earlier), strict=True):
            table.update(buffers)

    def __exit__(self, *_: object) -> None:
        for table, buffers in zip(self._tables, self._current, strict=True):
            table.update(buffers)


def _copies(tables: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for table in tables:
        yield {key: None if value is None else value.clone() for key, value in table.items()}
