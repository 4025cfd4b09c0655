"""From a strategy and a context to the stack that applies. Nothing here has an effect."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from metaopt.errors import StrategyError
from metaopt.plugin import registry
from metaopt.plugin.base import MetaOptimizer, Refusal
from metaopt.plugin.context import Context
from metaopt.reduce.create import Parallelism
from metaopt.strategy import DistributedStrategy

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
"""Breaks ties between stacks of one size: what shapes the result outlasts what only saves cost.

Within a tier, the outer member is kept.
"""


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
    _stack: Sequence[Placed] = field(repr=False, compare=False)
    chosen: Mapping[str, str] = field(default_factory=dict)
    """Each toggle that `auto` turned on, with the reason."""
    suggested: Mapping[str, str] = field(default_factory=dict)
    """Each that `auto` left off because it would change the result, with what speaks for it."""

    def _parallelism(self) -> Parallelism:
        wanted = Parallelism()
        for member, context in self._stack:
            wanted = member.configure_engine(wanted, context)
        return wanted

    def _innermost(self) -> Context:
        return self._stack[-1].member.narrow(self._stack[-1].context)

    def __str__(self) -> str:
        context = self._stack[0].context
        rows = [(member.tier, member.name, _details(member, at)) for member, at in self._stack]
        rows.append(("optimizer", ", ".join(c.__name__ for c in context.optimizer_classes), ""))
        rows += [("left out", name, reason) for name, reason in self.disabled.items()]
        rows += [("auto chose", name, reason) for name, reason in self.chosen.items()]
        rows += [("consider", name, reason) for name, reason in self.suggested.items()]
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
            ) or [head.rstrip()]
        return "\n".join(lines)


def make_plan(context: Context) -> Plan:
    """Keep the largest set of the toggles that can share a stack, and say why not the others."""
    plan = _plan_as_given(context)
    return _improve(plan, context) if context.strategy.auto else plan


def _improve(plan: Plan, context: Context) -> Plan:
    """Try each toggle that has advice, and keep the automatic ones that displace nothing."""
    chosen, suggested = {}, {}
    for member in registry.members():
        if member.name in plan.applied or member.name in plan.disabled:
            continue
        if context.strategy._is_turned_off(member.name):
            continue
        trial = copy.deepcopy(plan.strategy)
        inside = dataclasses.replace(plan._innermost(), strategy=trial)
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
            plan = Plan([each.name for each, _ in stack], plan.disabled, trial, stack)
        else:
            suggested[member.name] = reason
    return dataclasses.replace(plan, chosen=chosen, suggested=suggested)


def _plan_as_given(context: Context) -> Plan:
    context = dataclasses.replace(context, strategy=copy.deepcopy(context.strategy))
    wanted = [member for member in registry.members() if getattr(context.strategy, member.name)]
    wanted.sort(key=lambda member: KEEP_FIRST.index(member.tier))
    kept, stack = _largest_stack(wanted, context)

    disabled = {}
    for member in wanted:
        if member not in kept and isinstance(
            why := _assemble([*kept, member], context), _Objection
        ):
            others = why.member not in (None, member)
            disabled[member.name] = f"with it, {why}" if others else why.reason
    if disabled and context.strategy.strict:
        reasons = " ".join(f"{name} can't be applied: {why}" for name, why in disabled.items())
        raise StrategyError(f"{reasons} (This is an error because strategy.strict is on.)")
    for member in wanted:
        if member.name in disabled:
            member.disable(context.strategy)
    return Plan([member.name for member, _ in stack], disabled, context.strategy, stack)


class _Objection(NamedTuple):
    member: Member | None
    """Whose `can_apply` said no. `None` for a clash between two."""
    reason: str

    def __str__(self) -> str:
        return f"{self.member.name if self.member else 'the stack'} can't be applied: {self.reason}"


def _largest_stack(wanted: list[Member], context: Context) -> tuple[Sequence[Member], list[Placed]]:
    for size in range(len(wanted), -1, -1):
        for kept in itertools.combinations(wanted, size):
            if not isinstance(result := _assemble(kept, context), _Objection):
                return kept, result
            objection = result
    raise StrategyError(f"Even with every toggle off, {objection}")


def _assemble(chosen: Collection[Member], context: Context) -> list[Placed] | _Objection:
    for member in chosen:
        context = context.needing(member.needs, member)
    filled = {member.tier for member in chosen} & registry.EXCLUSIVE_TIERS
    stack: list[Placed] = []
    for member in registry.members():
        if member not in chosen and (member.tier in filled or not member.is_required(context)):
            continue
        for outer, _ in stack:
            if reason := clash(outer, member):
                return _Objection(None, f"{reason} Turn one of them off.")
        if not (verdict := member.can_apply(context)):
            vague = "its can_apply says that it does not suit this job."
            return _Objection(member, verdict.reason if isinstance(verdict, Refusal) else vague)
        stack.append(Placed(member, context))
        context = member.narrow(context)
    return stack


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
    return "; ".join(filter(None, [", ".join(changed), *member.notes(context)]))
