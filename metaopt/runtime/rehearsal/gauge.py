"""Finds what a plan costs without a batch, by rehearsing skeletons of its model."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from metaopt.errors import StrategyWarning
from metaopt.planning.cost import Cost
from metaopt.planning.plan import Placed, Plan, make_plan
from metaopt.plugin.context import Context
from metaopt.runtime.rehearsal.drill import Drill, Recipe, measure
from metaopt.runtime.rehearsal.skeleton import Segment, segments_of
from metaopt.strategy import DistributedStrategy, fields_in_use
from metaopt.topology import DATA_AXES, Grid

_KEPT = 4
"""Of blocks that repeat, a skeleton has so many, and then more to see what each adds."""
_FEW_TENSORS = 64
"""A model with no more than these is rehearsed whole."""


class Gauge:
    """Measures the plans of one model and its optimizers. Nothing is rehearsed twice."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        self._answers: dict[str, float] = {}
        self._costs: dict[Any, Cost] = {}

    def attach(self, context: Context) -> Context:
        """The context of a job, with which `share_of_memory` gets its answers here."""
        return dataclasses.replace(context, rehearse=functools.partial(self._in_pass, context))

    def cost(self, plan: Plan) -> Cost:
        return self.later(plan)()

    def later(self, plan: Plan) -> Callable[[], Cost]:
        """Look at the model now, and rehearse when asked. That keeps no tensor of it alive."""
        buffers = sum(buffer.nbytes for buffer in plan.innermost().model.buffers())
        drills, known = list(_drills(plan, self.optimizers)), self._costs

        @functools.cache
        def cost() -> Cost:
            costs = [Cost({"weights": buffers}, buffers, {})]
            for drill in drills:
                if (key := _key_of(drill)) not in known:
                    known[key] = _cost_of(drill)
                costs.append(known[key])
            return Cost.sum((1, each) for each in costs)

        return cost

    def _in_pass(self, job: Context, strategy: DistributedStrategy) -> float:
        # The model changes when it is composed, so a question that comes again must be known.
        if (key := repr(fields_in_use(strategy))) not in self._answers:
            plan = make_plan(dataclasses.replace(job, strategy=strategy))
            self._answers[key] = self.cost(plan).in_pass
        return self._answers[key]


def _drills(plan: Plan, optimizers: Sequence[Optimizer]) -> Iterator[Drill]:
    """One for the experts, which are reduced over other ranks, and one for all else."""
    inside, settings = plan.innermost(), plan.reducer_settings()
    model, grid, experts = inside.model, inside.grid, set[torch.Tensor]()
    sizes: dict[torch.Tensor, int] = {}
    for member, context in plan.stack:
        own, claim = member.local_sizes(context), member.claim_axis(context)
        sizes |= {p: min(size, sizes.get(p, size)) for p, size in own.items()}
        experts.update(own if claim and claim[0] == "expert" else ())

    nothing: Any = None
    stack = [
        Placed(member, dataclasses.replace(context, model=nothing, rehearse=None))
        for member, context in plan.stack
        if member.tier != "model"
    ]
    recipes = [_recipe_for(optimizer) for optimizer in optimizers]
    kinds: list[tuple[Sequence[str], int, Iterable[torch.Tensor]]]
    kinds = [(DATA_AXES, settings.degree, experts)]
    if experts:
        others = {*model.parameters()} - experts
        kinds.append((("expert_data",), grid.expert_degree(settings.degree), others))
    for axes, degree, left_out in kinds:
        ranks = grid.partition("replica", *axes)[0]
        place = {rank: number for number, rank in enumerate(ranks)}
        replicas = [[place[rank] for rank in part if rank in place] for part in grid.replicas]
        own_settings = dataclasses.replace(
            settings,
            stage=settings.stage if degree > 1 else 0,
            degree=degree,
            offload=settings.offload and inside.device_type != "cpu",
        )
        segments = segments_of(model, optimizers, settings, sizes | dict.fromkeys(left_out, 0))
        own_grid, passes = Grid(()).with_replicas(replicas), inside.micro_batches * inside.passes
        if segments:
            yield Drill(stack, own_settings, recipes, segments, own_grid, ranks, passes)


def _recipe_for(optimizer: Optimizer) -> Recipe:
    """In a live job, another library's counts as AdamW: its kernels would fill hollow tensors."""
    kind: Any = type(optimizer)
    if dist.is_initialized() and not kind.__module__.startswith(("torch.optim", "metaopt.")):
        return _adamw_for(optimizer.param_groups)
    left_out = ("params", "param_names", "capturable")
    groups = [
        {k: v.item() if torch.is_tensor(v) else v for k, v in group.items() if k not in left_out}
        for group in optimizer.param_groups
    ]
    return Recipe(kind, groups)


def _adamw_for(groups: Sequence[Any]) -> Recipe:
    return Recipe(torch.optim.AdamW, [{}] * len(groups))


def _key_of(drill: Drill) -> Any:
    configs = [(member.name, member.config_in(context)) for member, context in drill.stack]
    return repr((configs, drill.settings, drill.grid, drill.ranks, drill.passes)), drill.segments


def _cost_of(drill: Drill) -> Cost:
    try:
        return _abridged(drill)
    except Exception as error:
        cause = error
    with contextlib.suppress(Exception):  # The optimizer takes other arguments, or needs a GPU.
        drill = drill._replace(optimizers=[_adamw_for(each.groups) for each in drill.optimizers])
        return _abridged(drill)
    own = [each for each in drill.stack if each.member.__module__.startswith("metaopt.")]
    names = ", ".join(each.member.name for each in drill.stack if each not in own)
    message = f"The memory and traffic of {names} are not counted. A rehearsal raised {cause!r}."
    cost = _abridged(drill._replace(stack=own))
    warnings.warn(message, StrategyWarning, stacklevel=2)
    return cost


def _abridged(drill: Drill) -> Cost:
    """From skeletons with few of each kind of block, if the model has many."""
    settings, counts = drill.settings, collections.Counter(drill.segments)
    # Whole tensors go evenly to their owners only if there is a block for each owner.
    kept, step = (settings.degree,) * 2 if settings.keep_whole else (0, 1)
    kept = max(kept, _KEPT)
    repeated = {kind: (n - kept) / step for kind, n in counts.items() if n > 2 * kept + step}
    if not repeated or sum(len(segment.bones) for segment in drill.segments) <= _FEW_TENSORS:
        return measure(drill)
    if settings.stage == 3 and 0 < (share := settings.keep_gathered) < 1:
        none, every = (dataclasses.replace(settings, keep_gathered=end) for end in (0.0, 1.0))
        ends = ((1 - share, none), (share, every))
        return Cost.sum((f, _abridged(drill._replace(settings=end))) for f, end in ends)

    def with_more(kind: Segment | None) -> Cost:
        seen, segments = collections.Counter[Segment](), []
        for segment in drill.segments:
            seen[segment] += 1
            if segment not in repeated or seen[segment] <= kept + step * (segment == kind):
                segments.append(segment)
        return measure(drill._replace(segments=segments), pools=False)

    terms = [(count, with_more(kind)) for kind, count in repeated.items()]
    cost = Cost.sum([*terms, (1.0 - sum(repeated.values()), with_more(None))])
    if not settings.reshard_after_forward:
        return cost
    # What a pass adds is a few blocks in transit, however many there are.
    passing = max(each.in_pass - each.total for _, each in terms)
    return dataclasses.replace(cost, in_pass=cost.total + passing)
