"""Checks the strategy, and puts it into the form that `DistributedStrategy.from_env` reads."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from metaopt.errors import StrategyError
from metaopt.options.config_file import as_document, key_of, parse_setting, split_keys
from metaopt.strategy import DistributedStrategy


def strategy_text(source: str | None, settings: Sequence[str]) -> str:
    """One line of JSON, so that no rank needs the file and a later edit can't reach the job."""
    if source is None:
        strategy = DistributedStrategy.from_env()
    else:
        strategy = DistributedStrategy.load(source)
    apply_settings(strategy, settings)
    with tempfile.TemporaryDirectory() as folder:
        strategy.save(path := Path(folder, "strategy.json"))
        return json.dumps(json.loads(path.read_bytes()), ensure_ascii=False)


def apply_settings(strategy: DistributedStrategy, settings: Sequence[str]) -> set[str]:
    """Returns what they have set, as `toggle` or `toggle.option`."""
    names = set()
    # A toggle's options are assigned together, since one may be valid only beside another.
    configs: dict[str, dict[str, object]] = {}
    for setting in settings:
        target, equals, text = setting.partition("=")
        if not equals:
            raise StrategyError(
                f"--set takes NAME=VALUE or NAME.OPTION=VALUE, but got {setting!r:.80}."
            )
        name, dot, rest = target.partition(".")
        name = key_of(name)
        if not dot:
            setattr(strategy, name, as_document(parse_setting(text), [name]))
            names.add(name)
            continue
        name = name.removesuffix("_configs")
        field, option, *entry = split_keys(f"{name}_configs.{rest}")
        values, value = configs.setdefault(name, {}), parse_setting(text)
        if entry:
            entries = values.get(option, getattr(strategy, field)[option]) or {}
            if not isinstance(entries, Mapping):
                raise StrategyError(f"--set {target}: {name}.{option} is not a mapping.")
            value = {**entries, entry[0]: value}
        values[option] = value
        names.add(f"{name}.{option}")
    for name, values in configs.items():
        setattr(strategy, f"{name}_configs", values)
        if not getattr(strategy, name):
            raise StrategyError(
                f"--set gives options to {name}, which is off. Add: --set {name}=true"
            )
    return names
