"""Gives each data rank its own random numbers in forward, where the script has seeded all alike."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.cluster.generators import ForkedGenerators, is_in_stream
from metaopt.comm.group import Group
from metaopt.model.blocks import find_blocks
from metaopt.model.chain import wrappers_of
from metaopt.model.forward import WrappedForward, entry_points


def draw_alike(everyone: Group, readers: Sequence[int]) -> bool:
    """Collective. Whether any two data ranks have torch's generator in the same state."""
    digests = everyone.gather_objects(zlib.crc32(torch.get_rng_state().numpy().data))
    return len({digests[rank] for rank in readers}) < len(readers)


class OwnDraws:
    """Each outermost forward pass in training draws from streams of the data rank's own.

    Their seed follows from torch's generator, which moves on by one draw. So the script's own
    draws stay equal across ranks, and restoring the generator gives the same masks again.
    """

    def __init__(self, model: nn.Module, data_rank: int, device: torch.device) -> None:
        self._data_rank, self._device, self.is_inside = data_rank, device, False
        for module in dict.fromkeys([*entry_points(model), *_parts_that_may_draw(model)]):
            _ForkedForward(module, self)

    @contextlib.contextmanager
    def forked(self) -> Iterator[None]:
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        was_inside, self.is_inside = self.is_inside, True
        try:
            with contextlib.nullcontext() if is_tracing or is_in_stream() else self._stream():
                yield
        finally:
            self.is_inside = was_inside

    @contextlib.contextmanager
    def _stream(self) -> Iterator[None]:
        generators = ForkedGenerators(self._device, notes_draws=False)
        try:
            with generators.stream(self._data_rank):
                yield
        finally:
            with torch_private.outside_transforms():
                generators.advance()


def _parts_that_may_draw(model: nn.Module) -> Iterator[nn.Module]:
    """A script may call these directly, as an encoder and a head. Blocks are left as they are."""
    in_blocks = {module for block in find_blocks(model) for module in block.modules()}
    for module in model.modules():
        may_draw = any(True for _ in module.children()) or "Drop" in type(module).__name__
        is_python = not isinstance(module, torch.jit.ScriptModule)
        if may_draw and is_python and module not in in_blocks and entry_points(module) == [module]:
            yield module


class _ForkedForward(WrappedForward):
    slot, toggle = "draws", "own draws"

    def __init__(self, module: nn.Module, draws: OwnDraws) -> None:
        super().__init__(module)
        self.draws = draws
        if not (
            self.was_attribute
            or len(wrappers_of(module)) > 1
            or hasattr(module, "__prepare_scriptable__")
        ):
            vars(module)["__prepare_scriptable__"] = functools.partial(_with_own_forwards, module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without("draws")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_whole_graph = torch.compiler.is_compiling() and torch_private.forbids_graph_breaks()
        if is_whole_graph or self.draws.is_inside or not self.module.training:
            return self.__wrapped__(*args, **kwargs)
        return self._forked(args, kwargs)

    torch_private.starts_no_graph(__call__, recursive=False)

    @torch_private.pausing_compiler
    def _forked(self, args: Any, kwargs: Any) -> Any:
        with self.draws.forked():
            return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)


def _with_own_forwards(module: nn.Module) -> nn.Module:
    """TorchScript compiles only the forward of a module's class. `module` stays as it is."""
    if not any("__prepare_scriptable__" in vars(each) for each in module.modules()):
        return module
    plain = torch_private.copy_with_children(module, _with_own_forwards)
    if vars(plain).pop("__prepare_scriptable__", None) and len(wrappers_of(module)) == 1:
        del vars(plain)["forward"]
    return plain
