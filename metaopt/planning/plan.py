"""From a strategy and a context to the stack that applies. Nothing here has an effect."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import math
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from metaopt.errors import StrategyError
from metaopt.model.chain import chains_in
from metaopt.model.fallbacks import fallbacks_in
from metaopt.planning.drawing import draw_layout
from metaopt.plugin import registry
from metaopt.plugin.base import MetaOptimizer, Refusal
from metaopt.plugin.context import Context
from metaopt.reduce.settings import ReducerSettings
from metaopt.strategy import DistributedStrategy, turned_off
from metaopt.topology import MODEL_AXES

Member = type[MetaOptimizer]

KEEP_FIRST = (
    "rule",
    "gradient",
    "window",
    "replica",
    "average",
    "precision",
    "compression",
    "model",
    "parallel",
)
"""Breaks ties between stacks of one size.

Within a tier, the outer member is kept.
"""

NAMES_SHOWN = 12
"""Of the tensors that `weights=` lacks, in the plan's table."""


class Placed(NamedTuple):
    member: Member
    context: Context
    """As the members outside it have narrowed it."""


@dataclass(frozen=True)
class Plan:
    """What `compose` made of a strategy. `str(plan)` is a table."""

    applied: list[str]
    """Outermost first."""
    disabled: Mapping[str, str]
    """Each toggle that was left out, with the reason."""
    strategy: DistributedStrategy
    """A copy, after the `disable` hooks ran."""
    stack: Sequence[Placed] = field(repr=False, compare=False)
    chosen: Mapping[str, str] = field(default_factory=dict)
    """Each toggle that `auto` turned on, with the reason."""
    suggested: Mapping[str, str] = field(default_factory=dict)
    """Each that `auto` left off because it would change the result, with what speaks for it."""
    lowered: Mapping[str, str] = field(default_factory=dict)
    """Each toggle that runs with less than was asked of it, with the reason."""
    initialised: Sequence[str] = ()
    """The tensors that `weights=` lacks, such as a new head's, and that their initialisers set."""
    unused: Sequence[str] = ()
    """The tensors of `weights=` for which the model has no place, such as another task's head."""

    @property
    def fallbacks(self) -> dict[tuple[str, str], list[str]]:
        """For a toggle and a reason, the modules that have run without it, if only in part."""
        return fallbacks_in(self.stack[0].context.model)

    def reducer_settings(self) -> ReducerSettings:
        settings = ReducerSettings()
        for member, context in self.stack:
            settings = member.configure_reducer(settings, context)
        return settings

    def warnings(self) -> list[str]:
        return [
            *(f"{name} is left out: {reason}" for name, reason in self.disabled.items()),
            *(f"{name} {reason}" for name, reason in self.lowered.items()),
            *(f"{m.name}: {text}" for m, context in self.stack for text in m.warnings(context)),
        ]

    def innermost(self) -> Context:
        return _inside(*self.stack[-1])

    @functools.cached_property
    def member_rows(self) -> list[tuple[str, str, str]]:
        """Members describe the model as it was given, so `compose` asks before it changes that."""
        return [(member.tier, member.name, _details(member, at)) for member, at in self.stack]

    def __str__(self) -> str:
        context = self.stack[0].context
        rows = list(self.member_rows)
        rows.append(("optimizer", ", ".join(c.__name__ for c in context.optimizer_classes), ""))
        rows += [("left out", name, reason) for name, reason in self.disabled.items()]
        rows += [("lowered", name, reason) for name, reason in self.lowered.items()]
        rows += [("auto chose", name, reason) for name, reason in self.chosen.items()]
        rows += [("consider", name, reason) for name, reason in self.suggested.items()]
        rows += [("initialised", *_summary(self.initialised))] if self.initialised else []
        rows += [("unused", *_summary(self.unused))] if self.unused else []
        for (toggle, reason), modules in self.fallbacks.items():
            rows.append(("falls back", toggle, f"{_summary(modules)[1]} {reason}"))
        width = max(len(name) for _, name, _ in rows)
        ranks = "1 rank" if context.world_size == 1 else f"{context.world_size} ranks"
        engine = "" if self.strategy.engine == "native" else f" with {self.strategy.engine}"
        lines = [f"metaopt plan for {ranks} on {context.device_type}{engine}, from the outside in:"]
        for tier, name, details in rows:
            head = f"  {tier:<11}  {name:<{width}}  "
            lines += textwrap.wrap(
                details,
                max(100, len(head) + 40),
                initial_indent=head,
                subsequent_indent=" " * len(head),
                break_long_words=False,
            ) or [head.rstrip()]
        return "\n".join([*lines, *_chains(context.model), *draw_layout(self.innermost().grid)])


def make_plan(context: Context) -> Plan:
    """Keep as much of the strategy as can share a stack, and say why not the rest."""
    plan = _plan_as_given(context)
    return _improve(plan, context) if context.strategy.auto else plan


def _improve(plan: Plan, context: Context) -> Plan:
    """Try each toggle that has advice, and keep the automatic ones that displace nothing."""
    chosen, suggested = {}, {}
    for member in registry.members():
        if member.name in plan.applied or member.name in plan.disabled:
            continue
        if member.name in turned_off(context.strategy):
            continue
        trial = copy.deepcopy(plan.strategy)
        inside = dataclasses.replace(plan.innermost(), strategy=trial)
        if (reason := member.advice(inside)) is None:
            continue
        if member.config_in(inside) == member.Config():
            member.enable(trial, inside)
        else:  # The user's own settings stand.
            setattr(trial, member.name, True)
        wanted = [each for each in registry.members() if getattr(trial, each.name)]
        stack = _assemble(wanted, dataclasses.replace(context, strategy=trial))
        if isinstance(stack, _Objection):
            continue
        if member.automatic:
            chosen[member.name] = reason
            applied = [each.name for each, _ in stack]
            plan = dataclasses.replace(plan, applied=applied, strategy=trial, stack=stack)
        else:
            suggested[member.name] = reason
    return dataclasses.replace(plan, chosen=chosen, suggested=suggested)


def _plan_as_given(context: Context) -> Plan:
    context = dataclasses.replace(context, strategy=copy.deepcopy(context.strategy))
    wanted = [member for member in registry.members() if getattr(context.strategy, member.name)]
    wanted.sort(key=lambda member: KEEP_FIRST.index(member.tier))
    kept, stack = _largest_stack(wanted, context)

    disabled, lowered = {}, {}
    for member in [member for member in wanted if member not in kept]:
        if not isinstance(why := _assemble([*kept, member], context), _Objection):
            continue
        reason = why.reason if why.member in (None, member) else f"with it, {why}"
        if context.strategy.strict or not (weaker := _fall_back(member, kept, context)):
            disabled[member.name] = reason
        else:
            name, context, stack = weaker
            kept, lowered[member.name] = [*kept, member], f"falls back to {name}: {reason}"
    if disabled and context.strategy.strict:
        reasons = " ".join(f"{name} can't be applied: {why}" for name, why in disabled.items())
        raise StrategyError(f"{reasons} (This is an error because strategy.strict is on.)")
    for member in wanted:
        if member.name in disabled:
            member.disable(context.strategy)
    applied = [member.name for member, _ in stack]
    return Plan(applied, disabled, context.strategy, stack, lowered=lowered)


def _fall_back(
    member: Member, kept: Sequence[Member], context: Context
) -> tuple[str, Context, list[Placed]] | None:
    """The best of the member's lesser configs that can join those that are kept."""
    context = dataclasses.replace(context, strategy=copy.deepcopy(context.strategy))
    while (name := member.fall_back(context.strategy)) is not None:
        if not isinstance(stack := _assemble([*kept, member], context), _Objection):
            return name, context, stack
    return None


class _Objection(NamedTuple):
    member: Member | None
    """Whose `can_apply` said no. `None` for a clash between two."""
    reason: str

    def __str__(self) -> str:
        return f"{self.member.name if self.member else 'the stack'} can't be applied: {self.reason}"


def _largest_stack(wanted: list[Member], context: Context) -> tuple[Sequence[Member], list[Placed]]:
    """A member that only saves time or memory never displaces one that shapes the result."""
    fixed = [member for member in wanted if context.world_size > 1 and member.claim_axis(context)]
    savers = [member for member in wanted if member.automatic or member.tier == "parallel"]
    shapers = [member for member in wanted if member not in fixed and member not in savers]
    for shaping in _subsets(shapers):
        for saving in _subsets(savers):
            if not isinstance(
                result := _assemble([*fixed, *shaping, *saving], context), _Objection
            ):
                return [*fixed, *shaping, *saving], result
    raise StrategyError(str(result) if fixed else f"Even with every toggle off, {result}")


def _subsets(members: Sequence[Member]) -> Iterator[Sequence[Member]]:
    """The largest first."""
    for size in range(len(members), -1, -1):
        yield from itertools.combinations(members, size)


def _assemble(chosen: Collection[Member], context: Context) -> list[Placed] | _Objection:
    context = dataclasses.replace(context, members=tuple(chosen))
    for member in chosen:
        context = context.needing(member.needs, member)
    filled = {member.tier for member in chosen} & registry.EXCLUSIVE_TIERS
    filled |= {"model"} if context.model_is_composed else set()
    stack: list[Placed] = []
    for member in registry.members():
        if member not in chosen and (member.tier in filled or not member.is_required(context)):
            continue
        for outer, _ in stack:
            if reason := clash(outer, member):
                return _Objection(None, f"{reason} Turn one of them off.")
        if reason := _claim_problem(member, context):
            return _Objection(member, reason)
        if not (verdict := member.can_apply(context)):
            vague = "its can_apply says that it does not suit this job."
            return _Objection(member, verdict.reason if isinstance(verdict, Refusal) else vague)
        stack.append(Placed(member, context))
        context = _inside(member, context)
    return stack


def _claim_problem(member: Member, context: Context) -> str | None:
    if (claim := member.claim_axis(context)) is None:
        return None
    (axis, size), grid = claim, context.grid
    if member.tier != "model" or axis not in (*MODEL_AXES, "expert"):
        return (
            "only a member of the model tier can claim an axis, and only 'pipeline', 'context', "
            "'tensor' or 'expert'."
        )
    if axis in grid.claimed:
        return f"another member has claimed the {axis} axis. Turn one of them off."
    free = context.data_ranks if axis == "expert" else grid.size("data")
    if axis in ("pipeline", "tensor"):
        free = math.gcd(free, grid.size("expert_data"))
    if free % size:
        ranks = "1 rank" if free == 1 else f"{free} ranks"
        return f"it splits the model over {size} ranks, which does not divide {ranks}."
    return None


def _inside(member: Member, context: Context) -> Context:
    """The context for the members inside this one."""
    if claim := member.claim_axis(context):
        context = dataclasses.replace(context, grid=context.grid.claim(*claim))
    return member.narrow(context)


def clash(outer: Member, inner: Member) -> str | None:
    """Why these two never share a stack, whatever the job."""
    if outer.tier == inner.tier and outer.tier in registry.EXCLUSIVE_TIERS:
        return f"{outer.name} and {inner.name} are both of the {outer.tier} tier, which holds one."
    for one, other in ((outer, inner), (inner, outer)):
        if other.name in one.black_list or other.tier in one.black_list:
            return f"{other.name} is on the black list of {one.name}. {one.clash_reason}".strip()
    if inner.name not in outer.white_list and inner.tier not in outer.white_list:
        return (
            f"{inner.name} is not on the white list of {outer.name}. {outer.clash_reason}".strip()
        )
    return None


def _details(member: Member, context: Context) -> str:
    config, defaults = dataclasses.asdict(member.config_in(context)), member.Config()
    changed = [
        f"{key}={value!r}" for key, value in config.items() if value != getattr(defaults, key)
    ]
    return "; ".join(
        filter(None, [", ".join(changed), *member.notes(context), *member.warnings(context)])
    )


def _chains(model: nn.Module) -> list[str]:
    """Read from the model, so that it is the order in which they run."""
    lines = []
    for toggles, modules in chains_in(model).items():
        kinds = list(dict.fromkeys(type(module).__name__ for module in modules))
        count, more = f"{len(modules)} × " * (len(modules) > 1), " and others" * (len(kinds) > 1)
        lines.append(f"  {count}{kinds[0]}{more}: {' > '.join(toggles)}")
    return ["Wrappers of forward, from the outside in:", *lines] if lines else []


def _summary(names: Sequence[str]) -> tuple[str, str]:
    """How many tensors these are, and their names, with a star for what runs over the layers."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\.\d+\b", ".*", name), []).append(name)
    shown = [pattern if len(each) > 1 else each[0] for pattern, each in alike.items()]
    rest = sum(map(len, list(alike.values())[NAMES_SHOWN:]))
    count = "1 tensor" if len(names) == 1 else f"{len(names)} tensors"
    return count, ", ".join(shown[:NAMES_SHOWN]) + (f" and {rest} more" if rest else "")
