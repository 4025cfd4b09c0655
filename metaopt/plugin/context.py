"""What a meta-optimizer may know of a job before the job runs."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import torch
from torch import nn

from metaopt.model.blocks import find_blocks
from metaopt.model.names import labels_of, modules_in
from metaopt.optim.needs import NEEDS, Needs, needs_of
from metaopt.options.typed import suggest
from metaopt.parameters.table import held
from metaopt.plugin.hardware import fast_half_dtypes
from metaopt.reduce.settings import CAPABILITIES, Capabilities
from metaopt.topology import AXES, DATA_AXES, Grid

_MARGIN = 0.1
"""The share of a device's memory that is left to its allocator, unless `memory_gb` is set."""
_MOST_COPIES = 10
"""Of its weights, that training a model is taken to hold if it is not rehearsed."""
_NEGLIGIBLE = 0.05
"""A share of the memory."""

Strategy: TypeAlias = Any
"""A `DistributedStrategy`. It is made from the registered members, so they can't import it."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """What is known of a job before it runs. Each member may narrow it for those inside."""

    strategy: Strategy
    """The user's toggles and configs."""
    model: nn.Module = field(repr=False)
    """To look at, not to change. It may be on the meta device."""
    optimizer_classes: tuple[type, ...]
    """One for each optimizer that was given to `compose`."""
    groups: tuple[Mapping[str, Any], ...]
    """The settings of every parameter group."""
    parameter_shapes: Mapping[str, torch.Size] = field(repr=False)
    """Of the trainable parameters, by name."""
    device_type: str
    """`"cpu"` or `"cuda"`."""
    has_bfloat16: bool
    """Whether the device can compute in bfloat16."""
    hosts: tuple[str, ...]
    """The host of each rank."""
    grid: Grid
    members: tuple[Any, ...] = ()
    """The classes of the toggles that are on."""
    needs: Needs = "elementwise"
    """The most that the optimizer or any member of the stack must see at once."""
    needed_by: type | None = None
    """The class that needs it."""
    skips_nonfinite: bool = False
    """Whether a member outside relies on updates with inf or NaN being skipped."""
    scatters_gradients: bool = False
    """Whether each micro-batch's gradient leaves a rank as it is made."""
    micro_batches: int = 1
    """In a full window."""
    passes: int = 1
    """The backward passes in which a rank's weights take part, for one micro-batch."""
    has_blocks: bool = False
    """Whether the model repeats a layer."""
    model_bytes: int = 0
    """Of all the parameters, before any is split."""
    trainable_bytes: int = 0
    """Of those that are trained."""
    fast_half_dtypes: frozenset[torch.dtype] = frozenset()
    """Those in which the device multiplies matrices faster than in float32."""
    memory: int = 0
    """Bytes that a rank has: `strategy.memory_gb`, or else the device's. 0 if unknown."""
    model_is_composed: bool = False
    """Whether the `model` tier has done its work already, for another optimizer of this model."""
    elastic_replicas: int = 0
    """How many there can be, if this job was started as one replica of several."""
    is_elastic: bool = False
    """Whether a member outside has made this job one replica, whose peers come and go."""
    rehearse: Callable[[Strategy], float] | None = field(default=None, repr=False, compare=False)
    """Gives the bytes for `share_of_memory`. `compose` and `metaopt plan` set it."""

    @classmethod
    def of(
        cls,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        strategy: Strategy,
        *,
        hosts: Sequence[str],
        device: torch.device,
        memory: int = 0,
    ) -> Self:
        """Describe a job. It needs no running cluster, and the model may be on the meta device."""
        trainable = {
            name: parameter
            for name, (parameter, *_) in held(model, optimizers).items()
            if parameter.requires_grad
        }
        context = cls(
            strategy=strategy,
            optimizer_classes=tuple(type(optimizer) for optimizer in optimizers),
            groups=tuple(
                {key: value for key, value in group.items() if key not in ("params", "param_names")}
                for optimizer in optimizers
                for group in optimizer.param_groups
            ),
            parameter_shapes={name: parameter.shape for name, parameter in trainable.items()},
            model=model,
            device_type=device.type,
            has_bfloat16=device.type != "cuda"
            or not torch.cuda.is_available()
            or torch.cuda.is_bf16_supported(including_emulation=False),
            hosts=tuple(hosts),
            grid=Grid.flat(len(hosts)),
            has_blocks=bool(find_blocks(model)),
            model_bytes=sum(p.nbytes for p in {*model.parameters(), *trainable.values()}),
            trainable_bytes=sum(p.nbytes for p in trainable.values()),
            fast_half_dtypes=fast_half_dtypes(device),
            memory=int(strategy.memory_gb * 1e9) if strategy.memory_gb else memory,
        )
        for optimizer in optimizers:
            context = context.needing(needs_of(optimizer), type(optimizer))
        return context

    @property
    def optimizer_class(self) -> type:
        """The optimizer's class. For a list, the nearest base class that all of them have."""
        bases = next(iter(self.optimizer_classes), torch.optim.Optimizer).__mro__
        return next(b for b in bases if all(issubclass(c, b) for c in self.optimizer_classes))

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return len(self.hosts)

    @property
    def replica_size(self) -> int:
        """The number of ranks in a replica."""
        return self.grid.size(*AXES[1:])

    def axis_size(self, *axes: str) -> int:
        """The number of ranks along these axes, as the members outside have left them."""
        return self.grid.size(*axes)

    @property
    def data_hosts(self) -> list[str]:
        """The host of each rank with which rank 0 reduces gradients."""
        return [self.hosts[rank] for rank in self.grid.partition(*DATA_AXES)[0]]

    @property
    def data_ranks(self) -> int:
        """The number of ranks over which gradients are reduced: `data` × `context`."""
        return self.grid.size(*DATA_AXES)

    @property
    def reducer(self) -> Capabilities:
        """What the strategy's engine can do."""
        return CAPABILITIES[self.strategy.engine]

    @property
    def why_one_rank(self) -> str:
        """Why the data axis has one rank, in words."""
        is_split = self.replica_size > 1
        return "the model is split over a whole replica" if is_split else "a replica is one rank"

    @property
    def more_ranks(self) -> str:
        """How to make a replica larger, in words."""
        return "Raise replica_size" if self.axis_size("replica") > 1 else "Start more ranks"

    @property
    def usable_memory(self) -> float:
        """Bytes that a rank's tensors may take. There is no limit if `memory` is unknown."""
        return self.memory * (1 if self.strategy.memory_gb else 1 - _MARGIN) or math.inf

    def share_of_memory(self, **sharding: Any) -> float:
        """How much of `memory` a rank fills in a pass before any activations, or 0 if unknown.

        Keywords are configs of `sharding` to try, and `stage=0` turns it off. The answer comes
        from a rehearsal of the stack, and is the same on all ranks. For a model that is tiny beside
        the memory it is an upper bound.
        """
        if not self.memory:
            return 0.0
        if self.negligible_bytes is not None or self.rehearse is None:
            return _MOST_COPIES * self.model_bytes / self.memory
        strategy = copy.deepcopy(self.strategy)
        strategy.auto = strategy.strict = False
        if sharding:
            strategy.sharding = sharding.get("stage") != 0
            strategy.sharding_configs = sharding if strategy.sharding else {}
        return self.rehearse(strategy) / self.memory

    @property
    def negligible_bytes(self) -> float | None:
        """A bound on what training holds, if that is so little that it is not worth a rehearsal."""
        bound = _MOST_COPIES * self.model_bytes
        return bound if bound <= _NEGLIGIBLE * self.usable_memory else None

    def unknown_module(self, option: str, labels: Sequence[str]) -> str | None:
        """What to say if one of `labels` is neither a module's name nor its class's."""
        modules = modules_in(self.model).items()
        known = {label for name, module in modules for label in labels_of(name, type(module))}
        for label in labels:
            if label not in known:
                return f"{option} has {label!r}, but no module does. {suggest(label, known)}"
        return None

    def needing(self, needs: Needs, source: type) -> Self:
        more = NEEDS.index(needs) > NEEDS.index(self.needs)
        return replace(self, needs=needs, needed_by=source) if more else self
