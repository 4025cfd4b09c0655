"""Changes to a strategy, and the `--set` options that make them."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from typing import Any

from metaopt.plugin import registry
from metaopt.strategy import DistributedStrategy, turned_off

Changes = Mapping[str, Mapping[str, Any] | None]
"""Toggles to turn on, each with the options to set. `None` turns one off."""


def changed(
    strategy: DistributedStrategy, changes: Changes
) -> tuple[DistributedStrategy, list[str]]:
    """A copy with the changes, and those of them that make a difference, as `--set` takes them."""
    strategy, settings = copy.deepcopy(strategy), []
    for name, options in changes.items():
        is_on, is_automatic = options is not None, registry.names()[name].automatic
        is_open = strategy.auto and is_automatic and name not in turned_off(strategy)
        if getattr(strategy, name) != is_on or (is_open and not is_on):
            settings.append(f"{name}={_text(is_on)}")
            setattr(strategy, name, is_on)
        configs = getattr(strategy, f"{name}_configs")
        new = {key: value for key, value in (options or {}).items() if configs[key] != value}
        settings += [f"{name}.{key}={_text(value)}" for key, value in new.items()]
        configs.update(new)
    return strategy, settings


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
