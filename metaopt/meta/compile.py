"""`torch.compile`, a block at a time."""

import functools
import importlib.util
import os
import shutil
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import nn

from metaopt import torch_private
from metaopt.plugin import (
    Context,
    ModelTier,
    Refusal,
    Topology,
    WrappedForward,
    entry_points,
    find_blocks,
    option,
    prepare_to_compile,
    register,
    suggest,
)

_GRAPHS_FOR_A_BLOCK = 8
"""torch's own limit, which it would apply to all the blocks of a class together."""


@register
class Compile(ModelTier):
    """Compiles each repeated block, or the whole of a model that has none.

    Blocks of one class share their code, and each hands over its gradients as soon as it has them,
    so they travel during backward. Weights are gathered, and activations dropped, outside the
    compiled code. Layers are split or quantised inside it.
    """

    name = "compile"
    order = 0  # It takes a block's own forward, before the context axis wraps that.
    automatic = True

    @dataclass
    class Config:
        backend: str = option("inductor", "One of `torch.compiler.list_backends()`.")
        mode: (
            Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
            | None
        ) = option(None, "Inductor's mode.")

    config: Config

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        config, backends = cls.config_in(context), torch.compiler.list_backends(exclude_tags=())
        if config.backend not in backends:
            return Refusal(f"{config.backend!r} is no backend. {suggest(config.backend, backends)}")
        if config.backend != "inductor":
            return config.mode is None or Refusal("mode is for the backend 'inductor'. Unset it.")
        if context.device_type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
            return Refusal("inductor needs a C++ compiler. Install g++, or name one in CXX.")
        if context.device_type == "cuda" and torch.cuda.is_available():
            has_triton = importlib.util.find_spec("triton") is not None
            return has_triton or Refusal("inductor needs Triton. Run pip install triton.")
        return True

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        blocks = find_blocks(context.model)
        return [f"{len(blocks)} blocks" if blocks else "the whole model, which repeats no block"]

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        for block in (blocks := _blocks_of(model)):
            _Compiled(block, cls.config_in(context), _GRAPHS_FOR_A_BLOCK * len(blocks))

    def setup(self) -> None:
        torch_private.prefer_oldest_graph()
        for block in _blocks_of(self.model):
            prepare_to_compile(block)


def _blocks_of(model: nn.Module) -> list[nn.Module]:
    return find_blocks(model) or entry_points(model)


class _Compiled(WrappedForward):
    def __init__(self, block: nn.Module, config: Compile.Config, most_graphs: int) -> None:
        super().__init__(block)
        self.options = {**asdict(config), "recompile_limit": most_graphs}

    @functools.cached_property
    def compiled(self) -> Any:
        return torch.compile(self.__wrapped__, **self.options)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles its own block's forward."""
        return {key: value for key, value in vars(self).items() if key != "compiled"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__ if torch.compiler.is_compiling() else self.compiled
        return forward(*args, **kwargs)
