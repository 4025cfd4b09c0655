"""The wrappers of blocks, and of the layers inside them that treat each position by itself."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from metaopt import torch_private
from metaopt.meta.skipping.choices import Choices
from metaopt.meta.skipping.findings import ALL, Findings
from metaopt.meta.skipping.passes import PADDING, PREFIX, Area, Pass, resolved
from metaopt.meta.skipping.selection import Selection
from metaopt.plugin import (
    SplitTensor,
    WrappedForward,
    families,
    is_accelerator,
    is_positionwise,
    matrices_in,
    prepare_to_compile,
    rows_of_slice,
    tensors_in,
    wrappers_of,
)


class Owner(Protocol):
    toggle: str
    findings: Findings

    def current(self, in_backward: bool = False) -> Pass | None: ...

    def guard(self, toggle: str, gap: torch.Tensor) -> None: ...


class SkippingBlock(WrappedForward):
    """Tells its layers what to skip, and watches what passes between the blocks."""

    def __init__(
        self, block: nn.Module, names: Mapping[nn.Module, str], owner: Owner, index: int
    ) -> None:
        self.toggle, self.owner, self.index = owner.toggle, owner, index
        self.choices: Choices | None = None
        self.running: tuple[Pass, Area] | None = None
        self.layers = {
            module: _SkippingLayer(module, names[module], self)
            for module in block.modules()
            if not families.attends_to_other_positions(names[module]) and _can_skip(module)
        }
        for module in filter(families.attends_causally, block.modules()):
            _Attending(module, self)
        self.is_compiled = any(wrapper.slot == "compile" for wrapper in wrappers_of(block))
        if self.is_compiled:
            prepare_to_compile(block)
        super().__init__(block)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without("owner", "layers", "running", "choices")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and torch_private.forbids_graph_breaks():
            return self.__wrapped__(*args, **kwargs)
        return self._run(args, kwargs)

    torch_private.starts_no_graph(__call__, recursive=False)

    @torch_private.pausing_compiler
    def _run(self, args: Any, kwargs: Any) -> Any:
        if (running := self.owner.current()) is None or rows_of_slice() == range(0):
            return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)
        with self.activated(running) as area:
            given = _stream_in((args, kwargs), area)
            is_watched = self._watch(running, area, given)
            if running.layers is None:
                output = self._try(running, area, args, kwargs)
            else:
                if self.is_compiled:
                    _expect_other_lengths(running.selection(area), tensors_in((args, kwargs)))
                output = torch_private.resuming_compiler(self.__wrapped__, args, kwargs)
        result = _stream_in(output, area)
        if not is_watched:
            self._watch(running, area, result)
        if PREFIX in running.forms:
            self._compare_twins(running, area, result)
        keep_with_graph(running, output)
        return output

    def _try(self, running: Pass, area: Area, args: Any, kwargs: Any) -> Any:
        self.choices = choices = Choices(len(area.rows), len(area.columns))
        with torch.compiler.set_stance("force_eager"), choices:
            output = self.__wrapped__(*args, **kwargs)
        if choices.were_made and PADDING in running.forms:
            self.owner.findings.fail(running.forms[PADDING], ALL)
        return output

    def repeated_pass(self) -> Pass | None:
        """The one that a checkpoint inside this block is running again, if that is so."""
        return self.owner.current(in_backward=True) if self.running is None else None

    @contextlib.contextmanager
    def activated(self, running: Pass) -> Iterator[Area]:
        area = running.area
        area = area._replace(rows=rows_of_slice() or area.rows)
        chosen = list(self._outermost(self.module, running.layers)) if running.layers else []
        self.running = running, area
        for layer in chosen:
            layer.selection = running.selection(area)
        try:
            yield area
        finally:
            self.running = None
            running.forget_tensors()
            for layer in chosen:
                layer.selection = None

    def _outermost(self, module: nn.Module, names: frozenset[str]) -> Iterator[_SkippingLayer]:
        """A hook inside a layer must see the whole batch, and dropout must draw the same mask."""
        layer = self.layers.get(module)
        if layer is not None and layer.name in names:
            inside = layer.inside
            if not any(torch_private.count_hooks(each) or draws(each) for each in inside):
                yield layer
                return
        for child in module.children():
            yield from self._outermost(child, names)

    def _watch(self, running: Pass, area: Area, stream: torch.Tensor | None) -> bool:
        """A gradient for any layer's padding comes down the residual stream to the first block."""
        if PADDING not in running.forms or stream is None or not stream.requires_grad:
            return False
        if running.layers is None:
            note = functools.partial(self.owner.findings.note, running.forms[PADDING], ALL)
            running.watch_gradient(stream, area, note, needs_some=True)
        elif self.index <= running.watched_block:
            running.watched_block = self.index
            running.watch_gradient(stream, area, functools.partial(self.owner.guard, PADDING))
        return True

    def _compare_twins(self, running: Pass, area: Area, stream: torch.Tensor | None) -> None:
        if running.layers is not None and not running.compares_twins:
            return
        if (gap := running.gap_between_twins(stream, area)) is None:
            return
        if running.layers is None:
            self.owner.findings.note(running.forms[PREFIX], ALL, gap)
        else:
            self.owner.guard(PREFIX, gap)


class _Attending(WrappedForward):
    """Attention takes a row at a time, except on an accelerator, where launches cost more."""

    def __init__(self, attention: nn.Module, block: SkippingBlock) -> None:
        self.toggle, self.block = block.toggle, block
        super().__init__(attention)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without("block")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        if (repeated := self.block.repeated_pass()) is not None:
            with self.block.activated(repeated):
                return self(*args, **kwargs)
        if self.block.running is not None:
            running, area = self.block.running
            is_whole = running.layers is None or running.compares_twins
            if not (is_whole or is_accelerator(running.positions.device)):
                with families.attending_with(running.selection(area).attend):
                    return self.__wrapped__(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)


class _SkippingLayer(WrappedForward):
    def __init__(self, layer: nn.Module, name: str, block: SkippingBlock) -> None:
        self.toggle, self.name, self.block = block.toggle, name, block
        self.selection: Selection | None = None
        """Set while its block runs, if it is to skip."""
        self.inside = list(layer.modules())[1:]
        self.has_matrices = next(matrices_in(layer), None) is not None
        self.routes = families.takes_routed_tokens(layer)
        super().__init__(layer)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without("block", "selection", "inside")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        selection, block = self.selection, self.block
        if selection is None:
            if torch.compiler.is_compiling():
                return self.__wrapped__(*args, **kwargs)
            if block.running is not None and block.running[0].layers is None:
                return self._try(args, kwargs, *block.running)
            if (repeated := block.repeated_pass()) is not None:
                with block.activated(repeated):
                    return self(*args, **kwargs)
            return self.__wrapped__(*args, **kwargs)
        if kwargs or len(args) != (3 if self.routes else 1):
            return self.__wrapped__(*args, **kwargs)
        if type(args[0]) is not torch.Tensor:
            return self._on_split_input(args)
        return self._skipping(selection, args)

    def _skipping(self, selection: Selection, args: Any) -> Any:
        shape, count = args[0].shape[:-1], selection.source.shape[0]
        if shape.numel() != count:
            return self.__wrapped__(*args)
        output = self.__wrapped__(*(_on_features(selection.compact, x) for x in args))
        return _on_features(lambda compact: selection.expand(compact, shape), output)

    @torch_private.never_compiled
    def _on_split_input(self, args: Any, area: Area | None = None) -> Any:
        assert self.block.running is not None
        running, area = self.block.running[0], area or self.block.running[1]
        x = resolved(args[0])
        if self.routes or not area.fits(x):
            return self.__wrapped__(*args)
        if not isinstance(x, SplitTensor) or x.parts.dim == x.ndim - 1:
            return self._skipping(running.selection(area), (x,))
        if x.axis.name == "context" and (own := area.own_part(x)):
            return SplitTensor(self._on_split_input((x.local,), own), x.parts, x.axis)
        if x.axis.name == "tensor" and self.has_matrices:  # They would gather the sequence anyway.
            return self._skipping(running.selection(area), (x.whole_along("tensor"),))
        return self.__wrapped__(x)

    def _try(self, args: Any, kwargs: Any, running: Pass, area: Area) -> Any:
        """Run whole, and note whether skipping would have changed anything."""
        findings, x = self.block.owner.findings, next(iter(args), None)
        if len(area.rows) == len(area.columns):  # Nothing would show that rows come first.
            return self._whole(args, kwargs)
        if not area.fits(x):
            for form in running.forms.values():
                findings.leave_out(form, self.name)
            return self._whole(args, kwargs)
        for each in args if PREFIX in running.forms else ():
            if (gap := running.gap_between_twins(each, area)) is not None:
                findings.note(running.forms[PREFIX], self.name, gap)
        output = self._whole(args, kwargs)
        if PADDING in running.forms:
            note = functools.partial(findings.note, running.forms[PADDING], self.name)
            running.watch_gradient(output, area, note)
        return output

    def _whole(self, args: Any, kwargs: Any) -> Any:
        choices = self.block.choices
        with choices.paused() if choices and self.routes else contextlib.nullcontext():
            return self.__wrapped__(*args, **kwargs)


def draws(module: nn.Module) -> bool:
    return module.training and "Dropout" in type(module).__name__ and getattr(module, "p", 1) > 0


def keep_with_graph(running: Pass, output: Any) -> None:
    """A checkpoint's second run must find the pass for as long as backward may come."""
    for tensor in tensors_in(output):
        while isinstance(tensor, SplitTensor):
            tensor = tensor.local
        node: Any = tensor.grad_fn if type(tensor) is torch.Tensor else None
        if node is not None:
            node.metadata["metaopt pass"] = running


def _can_skip(module: nn.Module) -> bool:
    has_weights = next(module.parameters(), None) is not None
    return has_weights and (families.takes_routed_tokens(module) or is_positionwise(module))


def _stream_in(tree: Any, area: Area) -> torch.Tensor | None:
    """The residual stream is a block's first tensor with a vector for each position."""
    return next(filter(area.holds, tensors_in(tree)), None)


def _on_features(function: Any, x: Any) -> Any:
    """Where the tensor axis has split the features, each rank moves its own."""
    if type(x) is torch.Tensor or not isinstance(x := resolved(x), SplitTensor):
        return function(x)
    if x.parts.dim != x.ndim - 1:
        return function(x.full_tensor())
    local = function(x.local)
    return SplitTensor(local, x.parts.at(local.ndim - 1), x.axis)


def _expect_other_lengths(selection: Selection, tensors: list[torch.Tensor]) -> None:
    selection.expect_other_sizes()
    for tensor in tensors:
        for dim in range(tensor.ndim) if type(tensor) is torch.Tensor else ():
            is_features = dim == tensor.ndim - 1 and tensor.ndim == 3
            if tensor.shape[dim] == selection.shape[1] and not is_features:
                torch_private.expect_other_sizes(tensor, dim)
