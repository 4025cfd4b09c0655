"""`torch.compile`, a block at a time."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from metaopt import compat, torch_private
from metaopt.meta.compile import cuda_graphs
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
    order = 0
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
        self._note_window()

    def step(self) -> None:
        self.inner.step()
        self._note_window()

    def flush(self) -> None:
        self.inner.flush()
        self._note_window()

    def _note_window(self) -> None:
        if self.config.mode in cuda_graphs.MODES:
            cuda_graphs.note_window(self, is_open=self.micro_batches > 0)


def _blocks_of(model: nn.Module) -> list[nn.Module]:
    return find_blocks(model) or entry_points(model)


class _Compiled(WrappedForward):
    slot, toggle = "compile", "compile"

    def __init__(self, block: nn.Module, config: Compile.Config, most_graphs: int) -> None:
        super().__init__(block)
        self.config, self.most_graphs = config, most_graphs
        self.by_mode: dict[str | None, Callable[..., Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles its own block's forward."""
        return vars(self) | {"by_mode": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        if (mode := self.config.mode) not in cuda_graphs.MODES:
            return self._compiled(mode)(*args, **kwargs)
        if not torch.is_grad_enabled():  # No step ends an evaluation, or frees a key-value cache.
            return self._compiled(cuda_graphs.MODES[mode])(*args, **kwargs)
        return cuda_graphs.copied_out(self._compiled(mode)(*args, **kwargs))

    def _compiled(self, mode: str | None) -> Callable[..., Any]:
        if mode not in self.by_mode:
            options = {"backend": self.config.backend, "mode": mode}
            self.by_mode[mode] = compat.compile(self.__wrapped__, self.most_graphs, **options)
        return self.by_mode[mode]
