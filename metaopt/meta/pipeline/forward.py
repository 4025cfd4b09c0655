"""Runs the model's own forward as one stage of it.

Up to the stage's first block, weights are placeholders and blocks are skipped, so that only what
needs neither is computed, such as masks and positions. That block's arguments come from the stage
before. At the first block of a later stage, an exception ends the run with that block's arguments.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.meta.pipeline.channel import with_leaf
from metaopt.meta.pipeline.packing import pack, unpack
from metaopt.plugin import (
    ForkedGenerators,
    Placeholder,
    WrappedForward,
    map_tensors,
    recorded_outputs,
    substituted,
    tensors_in,
    wrappers_of,
)

Key = int | str
"""An argument's position or name."""


@dataclass
class Handover:
    """What a stage sends to the next."""

    outputs: list[bytes] = field(default_factory=list)
    """The form of what each block has returned so far."""
    counts: dict[Key, int] = field(default_factory=dict)
    """The number of tensors in each argument of the next block."""
    arguments: dict[Key, list[torch.Tensor]] = field(default_factory=dict)
    recorded: dict[str, list[Any]] = field(default_factory=dict)


class StageEnded(Exception):
    """Takes the handover out through the model's code."""


@dataclass(eq=False)
class Outside:
    """What the modules outside the blocks hold on this rank."""

    masks: dict[nn.Module, dict[str, Placeholder]]
    """A placeholder for each parameter."""
    buffers: Callable[[], list[torch.Tensor]]


class StageRun:
    """One micro-batch in one stage.

    Args:
        incoming: From the stage before. The first stage gets none, nor does one in a rehearsal.
        borrowed: For each module, the tensors that take the place of its remote parameters.
        known: The arguments that the next stage computes by itself.
    """

    def __init__(
        self,
        stage: int,
        incoming: Handover | None,
        outside: Outside,
        borrowed: Mapping[nn.Module, Mapping[str, torch.Tensor]],
        known: Collection[Key],
        generators: ForkedGenerators,
        part: int,
    ) -> None:
        self.stage, self.is_active = stage, False
        self.computed: set[Key] = set()
        """The arguments of its first block for which it needed nothing from the stage before."""
        self.leaves: list[torch.Tensor | None] = []
        """In a rehearsal, those of the arguments that it has made up."""
        self._incoming, self._outside, self._borrowed = incoming, outside, borrowed
        self._known, self._generators, self._part = known, generators, part
        self._outputs: list[bytes] = []
        self._undo = contextlib.ExitStack()

    def run(self, call: Callable[[], Any]) -> Handover | tuple[Any]:
        """The handover or, if the call has come to its end, its result."""
        with self._undo, self._generators.stream(self._part):
            self._unmasked = {}
            self._buffers = [(b, b.clone()) for b in self._outside.buffers() if self.stage]
            for module, masks in self._outside.masks.items() if self.stage else ():
                self._unmasked[module] = {name: getattr(module, name) for name in masks}
                self._undo.enter_context(substituted(module, masks))
            if not self.stage:
                self._activate()
            try:
                result = call()
            except StageEnded as ended:
                return ended.args[0]  # type: ignore[no-any-return]
            if not self.is_active:
                raise MetaoptError(
                    f"The forward pass of stage {self.stage} ended before its first block, though "
                    "the stage before got there. All stages must take the same path."
                )
            return (result,)

    def call_block(self, block: BlockForward, args: Any, kwargs: Any) -> Any:
        if not self.is_active and block.stage < self.stage:
            output = self._skip(block, args, kwargs)
        else:
            if not self.is_active:
                self._take_over(block, args, kwargs)
            if block.stage > self.stage:
                raise StageEnded(self._hand_over(block, args, kwargs))
            if block.stage < self.stage:
                raise MetaoptError(
                    f"{block.name} is in stage {block.stage}, but runs after a block of stage "
                    f"{self.stage}. A pipeline needs blocks that run in the model's order."
                )
            output = block.compute(args, kwargs)
            self._outputs.append(pack(output)[0])
        # So that what the model draws between its blocks is the same in all stages.
        self._generators.seed(self._part, len(self._outputs))
        return output

    def _skip(self, block: BlockForward, args: Any, kwargs: Any) -> Any:
        if self._incoming is None:
            self._outputs.append(pack(block.guess_output(args, kwargs))[0])
        elif len(self._outputs) < len(self._incoming.outputs):
            self._outputs.append(self._incoming.outputs[len(self._outputs)])
        else:
            raise _other_path(block)
        return unpack(
            self._outputs[-1],
            lambda form: Placeholder(form.empty("meta"), block.device, block.name),
        )[0]

    def _take_over(self, block: BlockForward, args: Any, kwargs: Any) -> None:
        arguments, incoming = (
            _tensors_by_key(args, kwargs),
            self._incoming or self._made_up(args, kwargs),
        )
        counts = {key: len(tensors) for key, tensors in arguments.items()}
        if (counts, len(self._outputs)) != (incoming.counts, len(incoming.outputs)):
            raise _other_path(block)
        for key, tensors in arguments.items():
            lacking = {i: t for i, t in enumerate(tensors) if isinstance(t, Placeholder)}
            if not lacking:
                self.computed.add(key)
            elif key not in incoming.arguments:
                raise _other_path(block)
            for index, placeholder in lacking.items():
                if placeholder.fetch is None:  # A weight has its own way to its values.
                    placeholder.fetch = _always(incoming.arguments[key][index])
        for key, entries in recorded_outputs().items():
            entries[:] = incoming.recorded.get(key, entries)
        self._incoming = None
        self._activate()

    def _made_up(self, args: Any, kwargs: Any) -> Handover:
        def make_up(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, Placeholder):
                return tensor
            values = torch.zeros_like(tensor)
            if values.is_floating_point():
                values, leaf = with_leaf(values)
                self.leaves.append(leaf)
            return values

        arguments = map_tensors(make_up, _tensors_by_key(args, kwargs))
        return Handover(
            self._outputs, {key: len(each) for key, each in arguments.items()}, arguments
        )

    def _activate(self) -> None:
        self.is_active = True
        for buffer, earlier in self._buffers:  # The stages before have made those changes.
            buffer.data.copy_(earlier)
        for module, tensors in (*self._unmasked.items(), *self._borrowed.items()):
            self._undo.enter_context(substituted(module, tensors))

    def _hand_over(self, block: BlockForward, args: Any, kwargs: Any) -> Handover:
        def values_of(tensor: torch.Tensor) -> torch.Tensor:
            return plain_values(tensor, f"The call of {block.name}")

        arguments = _tensors_by_key(args, kwargs)
        return Handover(
            self._outputs,
            {key: len(tensors) for key, tensors in arguments.items()},
            {
                k: list(map(values_of, each))
                for k, each in arguments.items()
                if k not in self._known
            },
            map_tensors(values_of, recorded_outputs()),
        )


def plain_values(tensor: Any, use: str) -> torch.Tensor:
    """A tensor that can be sent. `use` says what needs it."""
    if isinstance(tensor := Placeholder.resolve(tensor), Placeholder):
        tensor.refuse(use)
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class BlockForward(WrappedForward):
    def __init__(
        self,
        module: nn.Module,
        name: str,
        stage: int,
        device: torch.device,
        current: Callable[[], StageRun | None],
    ) -> None:
        super().__init__(module)
        self.name, self.stage, self.device, self.current = name, stage, device, current

    @torch_private.pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (run := self.current()) is None:  # As when backward computes the block again.
            return self.compute(args, kwargs)
        return run.call_block(self, args, kwargs)

    def compute(self, args: Any, kwargs: Any) -> Any:
        if any(
            type(tensor) is Placeholder for tensor in torch_private.tensor_leaves((args, kwargs))
        ):
            args, kwargs = map_tensors(self._values_of, (args, kwargs))
        return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)

    def guess_output(self, args: Any, kwargs: Any) -> Any:
        """For a rehearsal, where no other stage says. Blocks tend to return their input's form."""
        first = tensors_in((args, kwargs))[0]
        if any(map(wrappers_of, list(self.module.modules())[1:])):
            return first
        with contextlib.suppress(MetaoptError), torch.no_grad():
            args, kwargs = map_tensors(
                lambda t: Placeholder(t, self.device, self.name) if t is first else t,
                (args, kwargs),
            )
            return type(self.module).forward(self.module, *args, **kwargs)
        return first

    def _values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not Placeholder:
            return tensor
        if isinstance(values := Placeholder.resolve(tensor), Placeholder):
            values.refuse(f"The call of {self.name}")
        return values


class OutsideForward(WrappedForward):
    """Before the stage starts, it goes around what other members have put on a layer."""

    def __init__(self, module: nn.Module, current: Callable[[], StageRun | None]) -> None:
        super().__init__(module)
        self.current = current

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (run := self.current()) is None or run.is_active:
            return self.__wrapped__(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


def _tensors_by_key(args: Any, kwargs: Any) -> dict[Key, list[torch.Tensor]]:
    pairs = (*enumerate(args), *kwargs.items())
    return {key: tensors for key, value in pairs if (tensors := tensors_in(value))}


def _always(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: values


def _other_path(block: BlockForward) -> MetaoptError:
    return MetaoptError(
        f"Two stages of the pipeline came to {block.name} with other arguments, or after other "
        "blocks. All stages must take the same path, and a block must pass on what it computes by "
        "returning it, not by changing one of its arguments."
    )
