"""Checks the strategy, and puts it into the form that `DistributedStrategy.from_env` reads."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from metaopt.errors import StrategyError
from metaopt.options.config_file import key_of, parse_setting
from metaopt.strategy import DistributedStrategy


def strategy_text(source: str | None, settings: Sequence[str]) -> str:
    """One line of JSON, so that no rank needs the file and a later edit can't reach the job."""
    if source is None:
        strategy = DistributedStrategy.from_env()
    else:
        strategy = DistributedStrategy.load(source)
    _apply(strategy, settings)
    with tempfile.TemporaryDirectory() as folder:
        strategy.save(path := Path(folder, "strategy.json"))
        return json.dumps(json.loads(path.read_bytes()), ensure_ascii=False)


def _apply(strategy: DistributedStrategy, settings: Sequence[str]) -> None:
    # A toggle's options are assigned together, since one may be valid only beside another.
    configs: dict[str, dict[str, object]] = {}
    for setting in settings:
        target, equals, text = setting.partition("=")
        if not equals:
            raise StrategyError(
                f"--set takes NAME=VALUE or NAME.OPTION=VALUE, but got {setting!r:.80}."
            )
        value = parse_setting(text)
        name, dot, key = key_of(target).partition(".")
        if dot:
            configs.setdefault(name.removesuffix("_configs"), {})[key] = value
        else:
            setattr(strategy, name, value)
    for name, values in configs.items():
        setattr(strategy, f"{name}_configs", values)
        if not getattr(strategy, name):
            raise StrategyError(
                f"--set gives options to {name}, which is off. Add: --set {name}=true"
            )
