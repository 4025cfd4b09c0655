"""Activation checkpointing."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from metaopt import torch_private
from metaopt.model.blocks import find_blocks
from metaopt.model.forward import WrappedForward
from metaopt.options.typed import option
from metaopt.plugin.base import MetaOptimizer, Refusal
from metaopt.plugin.context import Context
from metaopt.plugin.registry import register


@register
class Recompute(MetaOptimizer):
    """Drops a block's activations after forward, and runs it again for backward.

    The gradient is the same, dropout included, and running statistics move only once.

        strategy.recompute = True
        strategy.recompute_configs = {"checkpoints": ["TransformerEncoderLayer"]}

    Chen et al., "Training Deep Nets with Sublinear Memory Cost".
    """

    name = "recompute"
    tier = "model"
    order = 0
    needs = "elementwise"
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
        if context.is_tight(stage=1, degree=context.replica_size):
            return "weights, gradients and state leave less than half the memory for activations"
        return None

    def setup(self) -> None:
        for block in find_blocks(self.model, self.config_in(self.context).checkpoints):
            _Recomputed(block)


class _Recomputed(WrappedForward):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caches = [value for value in (*args, *kwargs.values()) if _is_cache(value)]
        if not torch.is_grad_enabled() or any(cache.get_seq_length() for cache in caches):
            return self.__wrapped__(*args, **kwargs)
        # A cache of keys and values would be filled twice, and hold what should be dropped.
        args = tuple(None if _is_cache(value) else value for value in args)
        kwargs = {key: None if _is_cache(value) else value for key, value in kwargs.items()}
        run = functools.partial(self.__wrapped__, **kwargs)
        if next(self.module.buffers(), None) is None:
            return checkpoint(run, *args, use_reentrant=False)
        contexts = contextlib.nullcontext(), _EarlierBuffers(self.module)
        return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: contexts)


def _is_cache(value: object) -> bool:
    """Whether it is one of Hugging Face's."""
    return hasattr(value, "get_seq_length")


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
