"""The meta-optimizers that strategies know of, and their place in a stack."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import re
import warnings
from typing import Any, TypeVar

from metaopt.errors import StrategyError, StrategyWarning
from metaopt.optim.needs import NEEDS
from metaopt.options.typed import options_of, suggest

TIERS = (
    "model",
    "window",
    "average",
    "replica",
    "parallel",
    "compression",
    "precision",
    "gradient",
    "rule",
)
"""From the outside of a stack to the inside."""

EXCLUSIVE_TIERS = frozenset({"replica", "parallel", "compression", "rule"})
"""The tiers that hold one member at most."""

ENTRY_POINT_GROUP = "metaopt.meta_optimizers"

_RESERVED = {
    "strict",
    "auto",
    "engine",
    "memory_gb",
    "turned_off",
    "version",
    "save",
    "load",
    "to_dict",
    "from_dict",
    "from_env",
    "to_deepspeed",
}

_members: dict[str, type[Any]] = {}

Member = TypeVar("Member", bound=type[Any])


def register(cls: Member) -> Member:
    """Class decorator that gives every strategy the fields `NAME` and `NAME_configs`."""
    if problem := _problem(cls):
        raise StrategyError(f"Can't register {cls.__qualname__}: {problem}")
    _members[cls.name] = cls
    return cls


def members() -> list[type[Any]]:
    """Every registered class, outermost first."""
    _discover()
    return sorted(_members.values(), key=lambda cls: (TIERS.index(cls.tier), cls.order, cls.name))


def names() -> dict[str, type[Any]]:
    """Every registered class, under its name and under each of its aliases."""
    _discover()
    return _by_name()


def _by_name() -> dict[str, type[Any]]:
    return {name: cls for cls in _members.values() for name in (cls.name, *cls.aliases)}


def _discover() -> None:
    """Import the members that installed packages advertise."""
    for entry in (pending := _undiscovered())[:]:
        if entry in pending:  # A plugin may make a strategy as it is imported.
            pending.remove(entry)
            try:
                if isinstance(found := entry.load(), type):  # A module registers its own.
                    register(found)
            except Exception as error:  # It must not stop the jobs that don't use it.
                message = f"The plugin {entry.name} ({entry.value}) does not load: {error!r}"
                warnings.warn(message, StrategyWarning, stacklevel=2)


@functools.cache
def _undiscovered() -> list[importlib.metadata.EntryPoint]:
    return list(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))


def _problem(cls: type[Any]) -> str | None:
    if not hasattr(cls, "can_apply"):
        return "it must derive from metaopt.MetaOptimizer."
    for name in (getattr(cls, "name", None), *cls.aliases):
        if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]*", name):
            return f"its name must be a lower-case identifier, but is {name!r}."
        if name in _RESERVED or name in TIERS or name.endswith("_configs"):
            return f"the name {name!r} is reserved."
        # A notebook cell that runs again defines the same class anew.
        holder = _by_name().get(name, cls)
        same = (holder.__module__, holder.__qualname__) == (cls.__module__, cls.__qualname__)
        if not same:
            return (
                f"the name {name!r} belongs to {holder.__module__}.{holder.__qualname__}. Give "
                "the plugin another name."
            )
    for attribute, valid in (("tier", TIERS), ("needs", NEEDS)):
        if (value := getattr(cls, attribute, None)) not in valid:
            return f"{value!r} is no valid {attribute}. {suggest(value, valid)}"
    if isinstance(cls.white_list, str) or isinstance(cls.black_list, str):
        return "its white_list and black_list must be sets of names, not strings."
    if cls.tier == "parallel" and not hasattr(cls, "closes_windows"):
        return "a member of the parallel tier must derive from metaopt.plugin.ParallelTier."
    config: Any = cls.Config
    if not dataclasses.is_dataclass(cls.Config):
        return "its Config must be a dataclass."
    try:
        options_of(config)
        config()
    except (NameError, TypeError) as error:
        return f"every field of its Config needs a known type and a default ({error})."
    return None
