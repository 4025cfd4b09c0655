"""What `compose` has done to a model, so that a further optimizer can train other parameters."""

from __future__ import annotations

import copy
import dataclasses
import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from metaopt.errors import MetaoptError, StrategyError
from metaopt.model.names import names_in
from metaopt.parameters.link import Link, links_of
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.table import rebind
from metaopt.planning.plan import Member, Plan, make_plan
from metaopt.plugin import registry
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.context import Context
from metaopt.plugin.job import Job
from metaopt.reduce.settings import ReducerSettings
from metaopt.runtime.own_draws import OwnDraws
from metaopt.runtime.preflight import describe_strategy
from metaopt.runtime.same_batch import SameBatch
from metaopt.strategy import DistributedStrategy

_SUCCESSOR = "_metaopt_successor"


@dataclass(eq=False)
class Composition:
    """The model's `Link` holds it. It keeps neither the model nor an optimizer alive."""

    model: Callable[[], nn.Module | None]
    asked: dict[str, str]
    """What the first strategy said of the toggles that change the model."""
    strategy: DistributedStrategy
    """As the first plan has it."""
    inside_model: dict[str, Any]
    """The fields of the context that the `model` tier has narrowed."""
    settings: ReducerSettings
    masters: MasterWeights
    gatherer: Any
    """Stage 3's."""
    same_batch: SameBatch
    own_draws: OwnDraws | None
    held: set[str] = dataclasses.field(default_factory=set)
    """The names of the model's parameters that an optimizer has."""
    jobs: weakref.WeakSet[Job] = dataclasses.field(default_factory=weakref.WeakSet)

    @classmethod
    def record(
        cls,
        asked: DistributedStrategy,
        plan: Plan,
        job: Job,
        same_batch: SameBatch,
        own_draws: OwnDraws | None,
    ) -> None:
        inside = next(context for member, context in plan.stack if member.tier != "model")
        job.link.composition = composition = cls(
            weakref.ref(job.table.model),
            _changes_to_model(asked),
            copy.deepcopy(plan.strategy),
            {key: getattr(inside, key) for key in ("grid", "passes", "skips_nonfinite")},
            plan.reducer_settings(),
            job.shards.masters,
            job.reducer.gatherer,
            same_batch,
            own_draws,
        )
        composition.add(job)

    def add(self, job: Job) -> None:
        """Each job checks for drift only what the others don't update."""
        own = _tensors_of(job.table.optimizers)
        for other in self.jobs:
            job.window.drift.leave_out(_tensors_of(other.table.optimizers))
            other.window.drift.leave_out(own)
        self.jobs.add(job)
        self.held |= {name for p, name in names_in(job.table.model).items() if p in own}

    def plan_for(self, context: Context) -> Plan:
        """That of a further optimizer. The `model` tier has done its work, and is left out."""
        strategy = copy.deepcopy(context.strategy)
        for member in registry.members():
            if _changes_model(member) or (strategy.auto and member.automatic):
                for name in (member.name, f"{member.name}_configs"):
                    setattr(strategy, name, copy.deepcopy(getattr(self.strategy, name)))
            if member.tier == "model":
                member.disable(strategy)
        strategy.auto = False
        context = dataclasses.replace(context, strategy=strategy, model_is_composed=True)
        plan = make_plan(dataclasses.replace(context, **self.inside_model))
        settings = plan.reducer_settings()
        if (settings.stage == 3) != (self.settings.stage == 3):
            why = plan.disabled.get("sharding") or plan.lowered.get("sharding") or ""
            raise StrategyError(
                "A model is sharded at stage 3 for all its optimizers or for none, but only one of "
                f"these two can run there. {why}".strip()
            )
        if settings.stage == 3 and settings.keep_whole and not self.settings.keep_whole:
            raise StrategyError(
                f"{plan.innermost().needed_by.__name__} needs whole tensors, but the first compose "  # type: ignore[union-attr]
                "has sharded this model by rows. Compose this optimizer first."
            )
        return plan

    def settings_for(self, plan: Plan) -> ReducerSettings:
        settings = plan.reducer_settings()
        keep_whole = self.settings.keep_whole if settings.stage == 3 else settings.keep_whole
        return dataclasses.replace(settings, keep_whole=keep_whole)


def earlier_composition(
    model: object, optimizers: Sequence[Optimizer], strategy: DistributedStrategy
) -> tuple[Link, Composition] | None:
    """That to which these optimizers are an addition, if they hold only other parameters.

    They then hold the model's present parameters, also if they were built before it was composed.
    """
    links = links_of(model) if isinstance(model, nn.Module) and optimizers else {}
    link = next(
        (each for each in links if each.composition and each.composition.model() is model), None
    )
    if link is None:
        return None
    assert isinstance(model, nn.Module)
    composition: Composition = link.composition
    names, asked = names_in(model), _changes_to_model(strategy)
    present = {tensor: vars(tensor).get(_SUCCESSOR, tensor) for tensor in _tensors_of(optimizers)}
    if not composition.held.isdisjoint(names.get(tensor) for tensor in present.values()):
        return None
    if (problem := _problem_with(composition, asked)) is not None:
        gc.collect()
        if not composition.jobs:
            return None
        raise problem
    for optimizer in optimizers:
        rebind(optimizer, {old: new for old, new in present.items() if new is not old})
    return link, composition


def _problem_with(composition: Composition, asked: Mapping[str, str]) -> MetaoptError | None:
    first = composition.asked
    if fields := [key for key in {**first, **asked} if first.get(key) != asked.get(key)]:
        return StrategyError(
            f"This model was composed with {fields[0]} as {first.get(fields[0], 'unset')}, and a "
            f"second optimizer for it has {asked.get(fields[0], 'that unset')}. The toggles that "
            "change the model must be the same. To start afresh, delete the first optimizer."
        )
    strategy = composition.strategy
    for name, is_on in {
        "pipeline": "pipeline" in composition.inside_model["grid"].claimed,
        "elastic": strategy.elastic,
        "DeepSpeed": strategy.engine == "deepspeed",
    }.items():
        if is_on:
            return StrategyError(
                f"Under {name} a model has one composed optimizer. Give compose a list of "
                "optimizers, which then step together."
            )
    return None


def note_successors(earlier: Mapping[torch.Tensor, str], model: nn.Module) -> None:
    """Mark the parameters that were replaced, since another optimizer may still hold them."""
    present = {name: tensor for tensor, name in names_in(model).items()}
    for tensor, name in earlier.items():
        if present.get(name, tensor) is not tensor:
            vars(tensor)[_SUCCESSOR] = present[name]
            if type(tensor) is nn.Parameter:
                tensor.__class__ = _Superseded


class _Superseded(nn.Parameter):
    """A list of parameters from before `compose` still leads to the gradients, as for clipping."""

    @property
    def grad(self) -> torch.Tensor | None:
        return vars(self)[_SUCCESSOR].grad  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        vars(self)[_SUCCESSOR].grad = gradient


def _changes_model(member: Member) -> bool:
    transforms = member.transform_model.__func__ is not MetaOptimizer.transform_model.__func__  # type: ignore[attr-defined]
    return transforms or member.tier in ("model", "replica", "precision")


def _changes_to_model(strategy: DistributedStrategy) -> dict[str, str]:
    names = [member.name for member in registry.members() if _changes_model(member)]
    names += ["sharding"] if strategy.sharding_configs["stage"] == 3 else []
    fields = ["auto", "engine"]
    fields += [f"{n}{end}" for n in names if getattr(strategy, n) for end in ("", "_configs")]
    facts = describe_strategy(strategy).items()
    return {k: v for k, v in facts if k.removeprefix("strategy.").partition("[")[0] in fields}


def _tensors_of(optimizers: Sequence[Optimizer]) -> set[torch.Tensor]:
    return {p for each in optimizers for group in each.param_groups for p in group["params"]}
