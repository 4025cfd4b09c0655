"""One rank's stages of a model, and the forward passes that involve no backward."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.meta.pipeline.buffers import Buffers
from metaopt.meta.pipeline.caches import CachePath, Caches, Change
from metaopt.meta.pipeline.calls import Value
from metaopt.meta.pipeline.channel import Channel, Received, bytes_of
from metaopt.meta.pipeline.forward import Handover, StagedForward, StageRun, plain_values
from metaopt.meta.pipeline.loans import Loan, Loans
from metaopt.meta.pipeline.needs import Findings, Needs
from metaopt.meta.pipeline.packing import pack, require_cache, unpack
from metaopt.meta.pipeline.stages import Stages
from metaopt.meta.pipeline.timetable import Exchange, Message
from metaopt.plugin import (
    ForkedGenerators,
    Group,
    MissingValues,
    RemoteParameter,
    Topology,
    WrappedForward,
    ending_job_on_error,
    entry_points,
    families,
    modules_in,
    tensors_in,
    watch_custom_functions,
)


@dataclass
class _Report:
    """What a rank tells the others after a forward pass."""

    needs: Needs
    output: bytes | None = None
    error: str | None = None
    has_drawn: bool = False
    cached: dict[int, list[Change]] = field(default_factory=dict)
    """What each of its stages has changed in the call's caches, without the values."""


class StagedModel:
    """Collective. `extras` are the parameters that only an optimizer holds."""

    def __init__(
        self, model: nn.Module, stages: Stages, topology: Topology, extras: Sequence[torch.Tensor]
    ) -> None:
        self.group = group = topology.collectives("pipeline")
        self.count, self.own = stages.count, range(group.rank, stages.count, group.size)
        self.channel, self.buffers = Channel(group), Buffers(model, group)
        self._run: StageRun | None = None
        self._loans: Loans | None = None
        self._kept_loans: dict[frozenset[Loan], Loans] | None = None
        """Inside `generate`, the latest loans, which serve the following tokens too."""
        self._needs: dict[WrappedForward, Needs] = collections.defaultdict(Needs)
        self._computes = set[nn.Module]()

        homes = stages.parameters()
        self._weights = [*homes, *(extra for extra in extras if extra not in homes)]
        self._holders = {i: homes.get(w, -1) % group.size for i, w in enumerate(self._weights)}
        self._places = collections.defaultdict[torch.Tensor, list[tuple[nn.Module, str]]](list)
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self._places[parameter].append((module, name))
        for index, weight in enumerate(self._weights):
            if isinstance(weight, RemoteParameter):
                weight.fetch = functools.partial(self._fetch_remote, index)
                weight.origins = frozenset([index])

        inside = {module for block in stages.blocks for module in block.modules()}
        for name, module in modules_in(model).items():
            if module in stages.blocks:
                StagedForward(module, name, stages.blocks[module], group.device, self._current)
            elif module in inside or entry_points(module) != [module]:
                continue
            elif not stages.blocks.keys().isdisjoint(module.modules()):
                for method in ("forward", *families.encoding_methods(module)):
                    _Entry(module, self, method)
            elif next(module.parameters(), None) is not None:
                StagedForward(module, name, -1, group.device, self._current)
                inside.update(module.modules())
        holders = {
            name: model.get_submodule(name.rpartition(".")[0]) for name in self.buffers.now()
        }
        self._outer_buffers = [name for name, module in holders.items() if module not in inside]
        if any(map(families.makes_own_cache, generators := families.generators(model))):
            families.generate_without_cache(model)
        for module in generators:
            _Generate(module, self)
        watch_custom_functions()

    def __reduce__(self) -> NoReturn:
        raise MetaoptError("A model in stages can't be pickled or copied. Use full_state_dict.")

    @property
    def is_running(self) -> bool:
        return self._run is not None

    @contextlib.contextmanager
    def lending(self, needs: Needs) -> Iterator[Loans]:
        """Collective."""
        kept, loans = {} if self._kept_loans is None else self._kept_loans, frozenset(needs.loans)
        if loans not in kept:
            kept.clear()
            kept[loans] = Loans(loans, self._weights, self._holders, self.group)
        self._loans = kept[loans]
        try:
            yield self._loans
            self._loans.wait()
        finally:
            self._loans = None

    @contextlib.contextmanager
    def keeping_loans(self) -> Iterator[None]:
        """Around passes that change no weight."""
        outer, self._kept_loans = self._kept_loans, {}
        try:
            yield
        finally:
            self._kept_loans = outer

    def run_stage(
        self,
        stage: int,
        call: Callable[[], Any],
        incoming: Handover | None,
        needs: Needs,
        generators: ForkedGenerators,
        part: int = 0,
        findings: Findings | None = None,
        caches: Caches | None = None,
    ) -> tuple[StageRun, Handover | tuple[Any]]:
        """Inside `lending`."""
        assert self._loans is not None
        borrowed: dict[nn.Module, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for weight, values in self._loans.borrowed.items():
            for module, name in self._places[weight]:
                borrowed[module][name] = values
        buffers = self.buffers.now() if self._outer_buffers and stage else {}
        outer = [buffers[name] for name in self._outer_buffers if name in buffers]
        run = self._run = StageRun(
            stage,
            incoming,
            needs,
            findings,
            borrowed,
            outer,
            self._computes,
            generators,
            part,
            caches,
        )
        try:
            return run, run.run(call)
        finally:
            self._run = None

    # Forward alone

    def survey(
        self, call: Callable[[], Any], needs: Needs, replica: Group, is_thorough: bool
    ) -> Any:
        """Collective over `replica`. Try `call`, with no other effect, until `needs` suffice.

        Returns what it gives in each data rank. If it `is_thorough`, it also looks for what leaves
        a module in a way that no stage can follow.
        """
        while True:
            findings = Findings()
            with self.buffers.kept():
                report, _ = self._forward(call, needs, findings)
            torch.clear_autocast_cache()  # What it holds belongs to the trial's graph.
            findings.drop_graphs()
            if is_thorough and (name := findings.find_escape(allows_results=len(self.own) == 1)):
                report.error = (
                    f"Something, such as a hook or a list, keeps a tensor from inside {name}. The "
                    "loss is computed in another stage, which would never see it. Return it from "
                    "the block, keep it in an attribute, or detach it if it is only for a log."
                )
            reports: list[_Report] = replica.gather_objects(report)
            if not _learn(reports, needs):
                return [unpack(each.output, _nothing)[0] for each in reports if each.output]

    def evaluate(self, entry: WrappedForward, call: Callable[[], Any], given: Sequence[Any]) -> Any:
        """Collective. What `call` returns, on every rank. It runs again if it lacked anything.

        `given` are the caches among its arguments.
        """
        needs, generators = self._needs[entry], ForkedGenerators(self.group.device)
        with torch.no_grad(), self.buffers.shared():
            caches = Caches(given, self.group.device) if given else None
            while True:
                with contextlib.ExitStack() as undo:
                    undo.enter_context(self.buffers.kept())
                    if caches:
                        undo.callback(caches.undo)
                    report, tensors = self._forward(call, needs, Findings(), caches)
                    if not _learn(reports := self.group.gather_objects(report), needs):
                        undo.pop_all()
                        break
        if caches:
            caches.catch_up({stage: c for each in reports for stage, c in each.cached.items()})
        if any(each.has_drawn for each in reports):
            generators.advance()
        source, data = next((i, r.output) for i, r in enumerate(reports) if r.output is not None)
        own = iter(tensors)

        def share(form: Any) -> torch.Tensor:
            tensor = next(own) if tensors else form.empty(self.group.device)
            if tensor.numel():
                self.group.broadcast(bytes_of(tensor), source)
            return tensor

        return unpack(data, share, given)[0]

    def _forward(
        self,
        call: Callable[[], Any],
        needs: Needs,
        findings: Findings,
        caches: Caches | None = None,
    ) -> tuple[_Report, list[torch.Tensor]]:
        """Collective. A weight that a stage lacks counts as zeros. Any other lack ends the pass."""
        report, tensors = _Report(findings.needs), list[torch.Tensor]()
        generators = ForkedGenerators(self.group.device)

        def call_and_pack() -> tuple[bytes, list[torch.Tensor]]:
            data, found = pack(call(), caches.given if caches else ())
            values = plain_values(found, "The model's output")
            return data, [each.to(self.group.device).contiguous() for each in values]

        with self.lending(needs):
            for stage in self.own:
                received = self._receive(Message(stage - 1, stage)) if stage else None
                result: Any = None  # Which tells later stages that the call has ended.
                if received is None or received.value is not None:
                    incoming, calls = received and received.value, findings.calls
                    try:
                        run, result = self.run_stage(
                            stage, call_and_pack, incoming, needs, generators, 0, findings, caches
                        )
                        report.error = _unusual_repeat(run, result) or report.error
                    except MissingValues as error:
                        report.error = self._note_lack(error, stage, findings.needs)
                    if caches:
                        changes = caches.end_stage(stage, needs.cached)
                        report.cached[stage] = [change._replace(tensors=()) for change in changes]
                        if isinstance(result, Handover):
                            own = {stage: plain_values(changes, "The key-value cache")}
                            result.cached = (incoming.cached if incoming else {}) | own
                    if not isinstance(result, Handover):
                        findings.forget_calls(calls)
                if isinstance(result, tuple):
                    (report.output, tensors), result = result[0], None
                if stage + 1 < self.count:
                    self._send(Message(stage, stage + 1), result)
        report.has_drawn = generators.has_drawn
        return report, tensors

    def _note_lack(self, error: MissingValues, stage: int, found: Needs) -> str:
        for origin in error.origins:
            if isinstance(origin, Value):
                found.values[origin] = stage
            elif isinstance(origin, CachePath):
                found.cached.add(origin)
            else:
                found.loans.add(Loan(origin, self.group.rank))
        return str(error)

    def _send(self, message: Message, value: Any) -> None:
        """Forward alone has one message under way at a time, so it needs no timetable."""
        self.channel.put(message, value)
        self.channel.exchange(Exchange(sends=[message]))

    def _receive(self, message: Message) -> Received | None:
        self.channel.exchange(Exchange(receives=[message]))
        return self.channel.take(message)

    def _current(self) -> StageRun | None:
        return self._run

    def _fetch_remote(self, index: int) -> torch.Tensor | None:
        weight: Any = self._weights[index]
        if self._loans is not None and weight in self._loans.borrowed:
            return self._loans.borrowed[weight]
        if (run := self._run) is None or not run.is_active:
            return None
        if run.findings is None:
            raise MetaoptError(
                f"Stage {run.stage} uses {weight.source}, which another stage holds. It did not in "
                "the first batch of this form, from which the pipeline learns which weights to "
                "send. Use the weight in that batch too, or choose other split_points."
            )
        run.findings.needs.loans.add(Loan(index, self.group.rank))
        zeros = torch.zeros(weight.local_shape, dtype=weight.dtype, device=weight.device)
        return weight.from_local(zeros)  # type: ignore[no-any-return]


def _unusual_repeat(run: StageRun, result: Any) -> str | None:
    if (culprit := run.repeated.find_unusual(tensors_in(result))) is None:
        return None
    return (
        f"Stage {run.stage} needs a value from in front of its first block, and computing that "
        f"again would apply {culprit} twice. Move it into a block, or choose other split_points."
    )


def _learn(reports: Sequence[_Report], needs: Needs) -> bool:
    """Add what the ranks have found to `needs`. Returns whether the pass must run again."""
    lacked = [needs.add(each.needs) for each in reports]
    if not any(lacked) and (error := next((each.error for each in reports if each.error), None)):
        raise MetaoptError(error)
    return any(lacked)


def _nothing(_: object) -> Any:
    return None


class _Entry(WrappedForward):
    """A module with blocks in it. A call from outside the pipeline goes through all stages."""

    slot, toggle = "stage", "pipeline"

    def __init__(self, module: nn.Module, staged: StagedModel, method: str) -> None:
        super().__init__(module, method)
        self.staged = staged

    @torch_private.pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(torch_private.resuming_compiler, self.__wrapped__, args, kwargs)
        if self.staged.is_running:
            return call()
        tensors = (*tensors_in((args, kwargs)), *self.module.parameters())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise MetaoptError(
                "Under pipeline, the model's output can't carry gradients. Train with "
                "optimizer.train_batch, and call the model itself under torch.no_grad()."
            )
        for cache in (caches := list(filter(families.is_cache, (*args, *kwargs.values())))):
            require_cache(cache)
        with ending_job_on_error():
            return self.staged.evaluate(self, call, caches)


class _Generate(WrappedForward):
    """A weight that two stages use, such as a tied head, travels once and not for each token."""

    slot, toggle = "stage", "pipeline"

    def __init__(self, module: nn.Module, staged: StagedModel) -> None:
        super().__init__(module, "generate")
        self.staged = staged

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.staged.keeping_loans():
            return self.__wrapped__(*args, **kwargs)
