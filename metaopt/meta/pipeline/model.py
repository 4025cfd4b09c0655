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
from metaopt.meta.pipeline.channel import Channel, Received, bytes_of
from metaopt.meta.pipeline.forward import (
    BlockForward,
    Handover,
    Key,
    Outside,
    OutsideForward,
    StageRun,
    plain_values,
)
from metaopt.meta.pipeline.loans import Loan, Loans
from metaopt.meta.pipeline.packing import NO_CACHE, is_cache, pack, unpack
from metaopt.meta.pipeline.stages import Stages
from metaopt.meta.pipeline.timetable import Exchange, Message
from metaopt.plugin import (
    ForkedGenerators,
    Group,
    Placeholder,
    RemoteParameter,
    Topology,
    WrappedForward,
    ending_job_on_error,
    entry_points,
    modules_in,
    persistent_buffers,
    tensors_in,
    wrappers_of,
)


@dataclass
class Needs:
    """What the stages need from each other for one kind of call, as a trial run has shown."""

    loans: set[Loan] = field(default_factory=set)
    computed: dict[int, set[Key]] = field(default_factory=dict)
    """For each stage, the arguments of its first block that need not be sent."""


@dataclass
class _Report:
    """What a rank tells the others after a forward pass."""

    lacking: set[Loan] = field(default_factory=set)
    computed: dict[int, set[Key]] = field(default_factory=dict)
    stored: list[tuple[str, str, bytes]] = field(default_factory=list)
    """The tensors that modules have put in their attributes."""
    output: bytes | None = None
    has_drawn: bool = False


class StagedModel:
    """Collective. `extras` are the parameters that only an optimizer holds."""

    def __init__(
        self, model: nn.Module, stages: Stages, topology: Topology, extras: Sequence[torch.Tensor]
    ) -> None:
        self.group = group = topology.collectives("pipeline")
        self.count, self.own = stages.count, range(group.rank, stages.count, group.size)
        self.channel = Channel(group)
        self._modules, self._stages = modules_in(model), stages
        self._run: StageRun | None = None
        self._loans: Loans | None = None
        self._lacking: set[Loan] | None = None
        self._needs: dict[nn.Module, Needs] = collections.defaultdict(Needs)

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

        self._buffer_names = list(persistent_buffers(model))
        self._model = model
        inside = {module for block in stages.blocks for module in block.modules()}
        outside = {name: m for name, m in self._modules.items() if m not in inside}
        names = [name for name in self._buffer_names if name.rpartition(".")[0] in outside]
        self._outside = Outside(
            {m: masks for name, m in outside.items() if (masks := self._masks_of(name, m))},
            lambda: [model.get_buffer(name) for name in names],
        )
        for name, module in self._modules.items():
            if module in stages.blocks:
                BlockForward(module, name, stages.blocks[module], group.device, self._current)
            elif module in inside or entry_points(module) != [module]:
                continue
            elif not stages.blocks.keys().isdisjoint(module.modules()):
                _Entry(module, self)
                if hasattr(module, "generate"):
                    _Generate(module, "generate")
            elif wrappers_of(module):
                OutsideForward(module, self._current)

    def __reduce__(self) -> NoReturn:
        raise MetaoptError("A model in stages can't be pickled or copied. Use full_state_dict.")

    @property
    def is_running(self) -> bool:
        return self._run is not None

    def buffers(self) -> dict[str, torch.Tensor]:
        return {name: self._model.get_buffer(name) for name in self._buffer_names}

    @contextlib.contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        earlier = {name: buffer.clone() for name, buffer in self.buffers().items()}
        yield
        for name, buffer in self.buffers().items():
            buffer.data = earlier[name] if buffer.shape != earlier[name].shape else buffer.data
            buffer.data.copy_(earlier[name])

    @contextlib.contextmanager
    def sharing_buffers(self) -> Iterator[None]:
        """Collective. Afterwards all ranks have what a stage has changed, such as running means."""
        earlier = {name: buffer.clone() for name, buffer in self.buffers().items()}
        yield
        if earlier:
            buffers = self.buffers()
            changed = {name: b.cpu() for name, b in buffers.items() if not b.equal(earlier[name])}
            for each in reversed(self.group.gather_objects(changed)):
                for name, values in each.items():
                    buffers[name].data = values.to(buffers[name].device)

    @contextlib.contextmanager
    def lending(self, needs: Needs) -> Iterator[Loans]:
        """Collective."""
        self._loans = Loans(needs.loans, self._weights, self._holders, self.group)
        try:
            yield self._loans
            self._loans.wait()
        finally:
            self._loans = None

    def run_stage(
        self,
        stage: int,
        call: Callable[[], Any],
        incoming: Handover | None,
        needs: Needs,
        generators: ForkedGenerators,
        part: int = 0,
    ) -> tuple[StageRun, Handover | tuple[Any]]:
        """Inside `lending`."""
        assert self._loans is not None
        borrowed: dict[nn.Module, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        for weight, values in self._loans.borrowed.items():
            for module, name in self._places[weight]:
                borrowed[module][name] = values
        known = needs.computed.get(stage + 1, ())
        run = self._run = StageRun(
            stage, incoming, self._outside, borrowed, known, generators, part
        )
        try:
            return run, run.run(call)
        finally:
            self._run = None

    # Forward alone

    def survey(self, call: Callable[[], Any], replica: Group) -> Needs:
        """Collective over `replica`. Try `call` for what the stages need, with no other effect."""
        with torch.no_grad(), self.keeping_buffers():
            report, _ = self._forward(lambda: call() and None, Needs(), notes_attributes=True)
        torch.clear_autocast_cache()  # What it holds now would carry no gradient.
        reports: list[_Report] = replica.gather_objects(report)
        for name, attribute, data in (entry for each in reports for entry in each.stored):
            if self._stages.modules[module := self._modules[name]] not in self.own:
                stale = unpack(data, lambda form: form.empty("meta"))[0]
                placeholder = Placeholder(stale, self.group.device, f"{name}.{attribute}")
                vars(module)[attribute] = placeholder
        computed = {s: keys for each in reports for s, keys in each.computed.items()}
        for stage, keys in (entry for each in reports for entry in each.computed.items()):
            computed[stage] = computed[stage] & keys
        return Needs({loan for each in reports for loan in each.lacking}, computed)

    def evaluate(self, entry: nn.Module, call: Callable[[], Any]) -> Any:
        """Collective. What `call` returns, on every rank. It runs again if it lacked a weight."""
        needs, generators = self._needs[entry], ForkedGenerators(self.group.device)
        with torch.no_grad(), self.sharing_buffers():
            earlier = {name: buffer.clone() for name, buffer in self.buffers().items()}
            while True:
                report, tensors = self._forward(call, needs)
                reports: list[_Report] = self.group.gather_objects(report)
                if not (lacking := {loan for each in reports for loan in each.lacking}):
                    break
                needs.loans |= lacking
                for name, buffer in self.buffers().items():
                    buffer.data = earlier[name].clone()
        if any(each.has_drawn for each in reports):
            generators.advance()
        source, data = next((i, r.output) for i, r in enumerate(reports) if r.output is not None)
        own = iter(tensors)

        def share(form: Any) -> torch.Tensor:
            tensor = next(own) if tensors else form.empty(self.group.device)
            if tensor.numel():
                self.group.broadcast(bytes_of(tensor), source)
            return tensor

        return unpack(data, share)[0]

    def _forward(
        self, call: Callable[[], Any], needs: Needs, notes_attributes: bool = False
    ) -> tuple[_Report, list[torch.Tensor]]:
        """Collective. A weight that a stage lacks counts as zeros."""
        report, tensors = _Report(), list[torch.Tensor]()
        generators, self._lacking = ForkedGenerators(self.group.device), report.lacking
        before = self._tensor_attributes() if notes_attributes else {}

        def call_and_pack() -> tuple[bytes, list[torch.Tensor]]:
            data, found = pack(call())
            values = (plain_values(tensor, "The model's output") for tensor in found)
            return data, [each.to(self.group.device).contiguous() for each in values]

        try:
            with self.lending(needs):
                for stage in self.own:
                    received = self._receive(Message(stage - 1, stage)) if stage else None
                    result: Any = None  # Which tells later stages that the call has ended.
                    if received is None or received.value is not None:
                        incoming = received and received.value
                        run, result = self.run_stage(
                            stage, call_and_pack, incoming, needs, generators
                        )
                        report.computed[stage] = run.computed
                    if isinstance(result, tuple):
                        (report.output, tensors), result = result[0], None
                    if stage + 1 < self.count:
                        self._send(Message(stage, stage + 1), result)
        finally:
            self._lacking = None
        for key, tensor in self._tensor_attributes().items() if notes_attributes else ():
            if before.get(key) is not tensor:
                report.stored.append((*key, pack(tensor)[0]))
        report.has_drawn = generators.has_drawn
        return report, tensors

    def _send(self, message: Message, value: Any) -> None:
        """Forward alone has one message under way at a time, so it needs no timetable."""
        self.channel.put(message, value)
        self.channel.exchange(Exchange(sends=[message]))

    def _receive(self, message: Message) -> Received | None:
        self.channel.exchange(Exchange(receives=[message]))
        return self.channel.take(message)

    def _tensor_attributes(self) -> dict[tuple[str, str], torch.Tensor]:
        """Where a module may keep a value for the loss, as a router does its auxiliary loss."""
        return {
            (name, key): value
            for name, module in self._modules.items()
            for key, value in vars(module).items()
            if type(value) is torch.Tensor and self._stages.modules[module] in self.own
        }

    # Weights

    def _current(self) -> StageRun | None:
        return self._run

    def _masks_of(self, prefix: str, module: nn.Module) -> dict[str, Placeholder]:
        def fetch(parameter: torch.Tensor) -> torch.Tensor | None:
            return parameter if self._run is None or self._run.is_active else None

        masks = {}
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.is_floating_point() and not isinstance(parameter, RemoteParameter):
                masks[name] = Placeholder(
                    parameter, self.group.device, f"{prefix}.{name}".lstrip(".")
                )
                masks[name].fetch = functools.partial(fetch, parameter)
        return masks

    def _fetch_remote(self, index: int) -> torch.Tensor | None:
        if self._run is None or self._loans is None or not self._run.is_active:
            return None
        weight: Any = self._weights[index]
        if weight in self._loans.borrowed:
            return self._loans.borrowed[weight]
        if self._lacking is None:
            raise MetaoptError(
                f"Stage {self._run.stage} uses {weight.source}, which another stage holds. It did "
                "not in the first batch, from which the pipeline learns which weights to send. Use "
                "the weight in that batch too, or choose other split_points."
            )
        self._lacking.add(Loan(index, self.group.rank))
        return torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)


class _Entry(WrappedForward):
    """A module with blocks in it. A call from outside the pipeline goes through all stages."""

    def __init__(self, module: nn.Module, staged: StagedModel) -> None:
        super().__init__(module)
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
        if any(map(is_cache, (*args, *kwargs.values()))):
            raise MetaoptError(NO_CACHE)
        with ending_job_on_error():
            return self.staged.evaluate(self.module, call)


class _Generate(WrappedForward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_hugging_faces = hasattr(self.module, "generation_config")
        return self.__wrapped__(
            *args, **kwargs | ({"use_cache": False} if is_hugging_faces else {})
        )
