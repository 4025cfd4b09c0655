"""Runs the model's own forward as one stage of it.

Up to the stage's first block, modules with weights are skipped and give placeholders, so that only
what needs no weights is computed, such as masks and positions. That block's arguments come from the
stage before, and so do the results of skipped calls that a trial run has shown to be needed later.
At the first block of a later stage, an exception ends the run with that block's arguments.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Mapping, MutableSet
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.meta.pipeline.caches import Caches, Change
from metaopt.meta.pipeline.calls import Effects, Key, Value, Watch, containers_in, contents, refill
from metaopt.meta.pipeline.channel import with_leaf
from metaopt.meta.pipeline.needs import Findings, Needs
from metaopt.meta.pipeline.packing import Form, pack, unpack
from metaopt.meta.pipeline.repeats import Repeated
from metaopt.plugin import (
    ForkedGenerators,
    Placeholder,
    WrappedForward,
    local_of,
    map_tensors,
    running_function,
    substituted,
    tensors_in,
    wrappers_of,
)


@dataclass
class Handover:
    """What a stage sends to the next."""

    calls: list[tuple[str, bytes]] = field(default_factory=list)
    """The name of each module that has been called so far, and the form of the call's effects."""
    counts: dict[Key, int] = field(default_factory=dict)
    """The number of tensors in each argument of the next block."""
    arguments: dict[Key, list[torch.Tensor]] = field(default_factory=dict)
    values: dict[Value, torch.Tensor] = field(default_factory=dict)
    """Those that a later stage needs."""
    cached: dict[int, list[Change]] = field(default_factory=dict)
    """What each stage so far has changed in the call's caches."""


class StageEnded(BaseException):
    """Takes the handover out through the model's code, which must not catch it."""


@dataclass(eq=False)
class StageRun:
    """One micro-batch in one stage."""

    stage: int
    incoming: Handover | None
    """From the stage before. The first stage gets none, nor does one in a rehearsal."""
    needs: Needs
    findings: Findings | None
    """In a trial run, where to note what it shows."""
    borrowed: Mapping[nn.Module, Mapping[str, torch.Tensor]]
    """For each module, the tensors that take the place of its remote parameters."""
    buffers: list[torch.Tensor]
    """Those that the code between the skipped modules may change."""
    computes: MutableSet[nn.Module]
    """The modules that this rank has ever run."""
    generators: ForkedGenerators
    part: int
    caches: Caches | None = None
    is_inside: bool = False
    """Whether a staged module is running, so that what it calls is a part of it."""
    repeated: Repeated = field(default_factory=Repeated)

    def run(self, call: Callable[[], Any]) -> Handover | tuple[Any]:
        """The handover or, if the call has come to its end, its result."""
        self.is_active, self._trains = not self.stage, torch.is_grad_enabled()
        self.leaves: list[torch.Tensor | None] = []
        """In a rehearsal, those of the arguments that it has made up."""
        self._calls: list[tuple[str, bytes]] = []
        self._counts = collections.Counter[str]()
        self._values = dict(self.incoming.values) if self.incoming else {}
        self._earlier = [(buffer, buffer.clone()) for buffer in self.buffers if self.stage]
        with contextlib.ExitStack() as self._undo, self.generators.stream(self.part):
            for module, tensors in self.borrowed.items():
                self._undo.enter_context(substituted(module, tensors))
            self._until_active = self._undo.enter_context(contextlib.ExitStack())
            if self.findings and self.stage and self._trains:
                self._until_active.enter_context(self.repeated.watching())
            try:
                result = call()
            except StageEnded as ended:
                return ended.args[0]  # type: ignore[no-any-return]
            finally:
                self.incoming, self._values = None, {}
            if not self.is_active:
                raise MetaoptError(
                    f"The forward pass of stage {self.stage} ended before its first block, though "
                    "the stage before got there. All stages must take the same path."
                )
            return (result,)

    @property
    def _given_caches(self) -> list[Any]:
        return self.caches.given if self.caches else []

    def call(self, staged: StagedForward, args: Any, kwargs: Any) -> Any:
        """A module of an earlier stage that runs this late does so here, on borrowed weights."""
        if self._trains and staged.stage > 0 and (function := running_function()):
            raise MetaoptError(
                f"{staged.name} runs inside the autograd function {function.__name__}, which a "
                "pipeline can't cut. If that is a checkpoint, set use_reentrant=False."
            )
        if not self.is_active and staged.stage >= self.stage:
            self._take_over(staged, args, kwargs)
        if self.is_active and staged.stage > self.stage:
            raise StageEnded(self._hand_over(staged, args, kwargs))
        output = (self._compute if self.is_active else self._skip)(staged, args, kwargs)
        self._counts[staged.name] += 1
        # So that what the model draws between its blocks is the same in all stages.
        self.generators.seed(self.part, len(self._calls))
        return output

    def _compute(self, staged: StagedForward, args: Any, kwargs: Any) -> Any:
        name, findings, start = staged.name, self.findings, torch_private.graph_position()
        args, kwargs = staged.with_values(args, kwargs)
        known = None if findings else self.needs.attributes.get(name, ())
        watch = Watch(staged.module, args, kwargs, known)
        effects = watch.effects(staged.compute(args, kwargs))
        data, tensors = pack(effects, self._given_caches)
        self._calls.append((name, data))
        self.computes.add(staged.module)
        for index, tensor in enumerate(tensors):
            if (
                self.needs.values.get(value := Value(name, self._counts[name], index), 0)
                > self.stage
            ):
                self._values[value] = tensor.clone()  # The code that follows may edit it in place.
        if findings:
            findings.note_call(name, staged.module, effects, start, [*map(local_of, tensors)])
        return effects.output

    def _skip(self, staged: StagedForward, args: Any, kwargs: Any) -> Any:
        name, indices = staged.name, itertools.count()
        if self.incoming is None:
            call = name, pack(Effects(staged.guess_output(args, kwargs), {}, {}, {}))[0]
        elif (call := next(iter(self.incoming.calls[len(self._calls) :]), ("", b"")))[0] != name:
            raise _other_path(staged)
        self._calls.append(call)

        def make(form: Form) -> torch.Tensor:
            if (value := Value(name, self._counts[name], next(indices))) in self._values:
                return self._values[value].clone()
            placeholder = Placeholder(form.empty("meta"), staged.device, name)
            placeholder.origins = frozenset([value])
            return placeholder

        effects: Effects = unpack(call[1], make, self._given_caches)[0]
        for inner, attribute in effects.attributes if staged.module in self.computes else ():
            own = vars(staged.module.get_submodule(inner))  # An earlier stage of this rank set it.
            self._undo.callback(own.__setitem__, attribute, own.get(attribute))
        return effects.repeat(staged.module, args, kwargs)

    def _take_over(self, staged: StagedForward, args: Any, kwargs: Any) -> None:
        arguments = _tensors_by_key(args, kwargs)
        incoming = self.incoming or self._made_up(arguments)
        counts = {key: len(tensors) for key, tensors in arguments.items()}
        if (counts, len(self._calls)) != (incoming.counts, len(incoming.calls)):
            raise _other_path(staged)
        computed = set[Key]()
        for key, tensors in arguments.items():
            lacking = {i: t for i, t in enumerate(tensors) if type(t) is Placeholder}
            if not lacking:
                computed.add(key)
            elif key not in incoming.arguments:
                raise _other_path(staged)
            for index, placeholder in lacking.items():
                placeholder.fetch = _always(incoming.arguments[key][index])
        if self.findings:
            self.findings.needs.computed[self.stage, staged.name] = computed
        self.is_active = True
        self._until_active.close()
        if self.caches:
            self.caches.catch_up(incoming.cached)
        for buffer, earlier in self._earlier:  # The stages before have made those changes.
            buffer.data.copy_(earlier)

    def _made_up(self, arguments: dict[Key, list[torch.Tensor]]) -> Handover:
        def make_up(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, Placeholder):
                return tensor
            values = torch.zeros_like(tensor)
            if values.is_floating_point():
                values, leaf = with_leaf(values)
                self.leaves.append(leaf)
            return values

        counts = {key: len(each) for key, each in arguments.items()}
        return Handover(self._calls, counts, map_tensors(make_up, arguments))

    def _hand_over(self, staged: StagedForward, args: Any, kwargs: Any) -> Handover:
        arguments = _tensors_by_key(args, kwargs)
        known = () if self.findings else self.needs.computed.get((self.stage + 1, staged.name), ())
        sent = {key: tensors for key, tensors in arguments.items() if key not in known}
        later = {key: t for key, t in self._values.items() if self.needs.values[key] > self.stage}
        counts = {key: len(tensors) for key, tensors in arguments.items()}
        return Handover(
            self._calls, counts, *plain_values((sent, later), f"The call of {staged.name}")
        )


def plain_values(tree: Any, use: str) -> Any:
    """With tensors that can be sent. `use` says what needs them."""
    require_values(tensors_in(tree), use)
    tree = map_tensors(Placeholder.resolve, tree)
    return map_tensors(lambda t: t.full_tensor() if hasattr(t, "full_tensor") else t, tree)


def require_values(tensors: list[torch.Tensor], use: str) -> None:
    """One error for all, so that one more trial run does."""
    if lacking := [t for t in map(Placeholder.resolve, tensors) if isinstance(t, Placeholder)]:
        lacking[0].refuse(use, frozenset().union(*(each.origins for each in lacking)))


class StagedForward(WrappedForward):
    """On a block, or on a module outside the blocks that has weights and no blocks inside it.

    `stage` is a block's own. The others have -1, and run in whichever stage comes to them.
    """

    slot, toggle = "stage", "pipeline"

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
        if (run := self.current()) is None or run.is_inside:  # As when backward runs it again.
            return self.compute(*self.with_values(args, kwargs))
        run.is_inside = True
        try:
            return run.call(self, args, kwargs)
        finally:
            run.is_inside = False

    def compute(self, args: Any, kwargs: Any) -> Any:
        return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)

    def with_values(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Containers stay the objects that they are, since the module may add to them."""
        arguments = _tensors_by_key(args, kwargs)
        keys = {k for k, each in arguments.items() if any(type(t) is Placeholder for t in each)}
        if not keys:
            return args, kwargs
        require_values([t for key in keys for t in arguments[key]], f"The call of {self.name}")
        for key, container in containers_in(args, kwargs):
            if key in keys:
                refill(container, map_tensors(Placeholder.resolve, contents(container)))
                keys.remove(key)

        def own(key: Key, value: Any) -> Any:
            return map_tensors(Placeholder.resolve, value) if key in keys else value

        return tuple(itertools.starmap(own, enumerate(args))), {
            k: own(k, v) for k, v in kwargs.items()
        }

    def guess_output(self, args: Any, kwargs: Any) -> Any:
        """For a rehearsal, where no other stage says. Blocks tend to return their input's form."""
        first = next(iter(tensors_in((args, kwargs))), None)
        if self.stage >= 0 and any(map(wrappers_of, list(self.module.modules())[1:])):
            return first
        weights = {
            name: Placeholder(torch.empty(p.shape, dtype=p.dtype, device="meta"), self.device, name)
            for name, p in self.module.named_parameters(recurse=False)
        }
        with contextlib.suppress(MetaoptError), torch.no_grad(), substituted(self.module, weights):
            args, kwargs = map_tensors(
                lambda t: Placeholder(t, self.device, self.name) if t is first else t,
                (args, kwargs),
            )
            return type(self.module).forward(self.module, *args, **kwargs)
        return first


def _tensors_by_key(args: Any, kwargs: Any) -> dict[Key, list[torch.Tensor]]:
    given = dict(enumerate(args)) | kwargs
    given |= {key: contents(container) for key, container in containers_in(args, kwargs)}
    return {key: tensors for key, value in given.items() if (tensors := _tensors_of(value))}


def _tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [] if value is None or isinstance(value, int | float | str) else tensors_in(value)


def _always(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: values


def _other_path(staged: StagedForward) -> MetaoptError:
    return MetaoptError(
        f"Two stages of the pipeline came to {staged.name} with other arguments, or after other "
        "modules. All stages must take the same path."
    )
