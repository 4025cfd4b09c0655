"""The toggles and typed configs from which a stack is made."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import metaopt.meta  # noqa: F401  It registers the built-in members.
from metaopt.errors import StrategyError
from metaopt.options.config_file import check_version, parse_document, read_document, write_document
from metaopt.options.typed import Option, Text, located, options_of, suggest
from metaopt.plugin import registry

FORMAT_VERSION = 1

ENVIRONMENT_VARIABLE = "METAOPT_STRATEGY"

_TOGGLE = Option(bool)
_SETTINGS: dict[str, tuple[Option, Any]] = {
    "strict": (_TOGGLE, False),
    "auto": (_TOGGLE, False),
    "engine": (Option(Literal["native", "deepspeed"]), "native"),
    "memory_gb": (Option(float | None, bounds={"above": 0}), None),
}
_TURNED_OFF = "turned_off"
"""`to_dict` gives False for every toggle that is off. This key lists those that the user chose."""
_ALWAYS_LISTED = {
    *("strict", "auto", "engine"),
    *("amp_configs", "bmuf_configs", "data_parallel_configs", "lars_configs", "sharding_configs"),
}
"""Every release's `to_dict` has all of these fields, and so they tell its result from a choice."""


class Configs(Mapping[str, Any]):
    """The options of one meta-optimizer. Every write is checked, and is whole or not at all."""

    __slots__ = ("_label", "typed")

    def __init__(self, label: str, config: Any) -> None:
        self._label = label
        self.typed = config
        """The member's `Config`, which has the values."""

    def __getitem__(self, key: str) -> Any:
        self._option(key)
        return getattr(self.typed, key)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __contains__(self, key: object) -> bool:
        return key in self._options

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        return repr(dict(self))

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self.typed, key) if key in self else default

    def update(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Change the given options and keep the rest."""
        checked = {}
        for key, value in {**(values or {}), **more}.items():
            with located(values, key):
                checked[key] = self._option(key).check(value, f"{self._label}[{key!r}]")
        try:
            self.typed = dataclasses.replace(self.typed, **checked)
        except ValueError as error:  # from the Config's own __post_init__
            raise StrategyError(f"{self._label}: {error}") from None

    @property
    def _options(self) -> dict[str, Option]:
        return options_of(self.typed.__class__)

    def _option(self, key: str) -> Option:
        if key not in self:
            raise StrategyError(f"{self._label} has no key {key!r}. {suggest(key, self)}")
        return self._options[key]


class _UnknownField(StrategyError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` and `getattr` with a default work."""


class DistributedStrategy:
    """Which meta-optimizers to apply, and with what settings.

    It has a boolean `NAME` and a mapping `NAME_configs` for each registered meta-optimizer. A
    wrong name or value raises `StrategyError` at the assignment.

        strategy = DistributedStrategy(lars=True, gradient_accumulation=True)
        strategy.gradient_accumulation_configs = {"k_steps": 4}

    With `strict`, a toggle that can't be applied is an error rather than a warning. With `auto`,
    `compose` turns on what suits the job and keeps its mathematics, except a toggle that you have
    set to False. `del strategy.NAME` leaves it to `auto` again. `memory_gb` is what a rank's
    tensors may take, by default the device's memory less a margin.
    """

    _values: dict[str, Any]
    _turned_off: frozenset[str] = frozenset()

    def __init__(self, /, **fields: Any) -> None:
        object.__setattr__(self, "_values", {})
        self._assign(fields)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            field = _canonical(name)
        except StrategyError as error:
            raise _UnknownField(*error.args) from None
        if field not in self._values:
            self._values[field] = _default(field)
        return self._values[field]

    def __setattr__(self, name: str, value: Any) -> None:
        field = _canonical(name)
        if field in _SETTINGS:
            self._values[field] = _SETTINGS[field][0].check(value, f"strategy.{name}")
        elif not field.endswith("_configs"):
            self._values[field] = _TOGGLE.check(value, f"strategy.{name}")
            self._mark(field, turned_off=not self._values[field])
        elif isinstance(value, Mapping):
            getattr(self, field).update(value)
        elif not (value is None or (isinstance(value, Text) and value.is_null)):
            raise StrategyError(f"strategy.{name} must be a mapping, but got {value!r:.80}.")

    def __delattr__(self, name: str) -> None:
        """Go back to the field's default."""
        self._values.pop(field := _canonical(name), None)
        self._mark(field, turned_off=False)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_fields()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistributedStrategy) and self.to_dict() == other.to_dict()

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._in_use().items())
        return f"DistributedStrategy({fields})"

    def to_dict(self) -> dict[str, Any]:
        """Every field, as plain values that share nothing with the strategy.

        Under `auto`, a further key `turned_off` lists the toggles that it must leave off, if any.
        """
        values = {field: getattr(self, field) for field in _fields()}
        if self.auto and (names := self._kept_from_auto()):
            values[_TURNED_OFF] = names
        return copy.deepcopy(
            {field: dict(v) if isinstance(v, Configs) else v for field, v in values.items()}
        )

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Fields that are left out keep their defaults."""
        if not isinstance(d, Mapping):
            raise StrategyError(f"A strategy is made from a mapping, but got {d!r:.80}.")
        fields = copy.copy(d) if isinstance(d, dict) else dict(d)
        check_version(fields, FORMAT_VERSION)
        fields.pop("version", None)
        strategy = cls()
        strategy._assign(fields)
        return strategy

    def to_deepspeed(self) -> dict[str, Any]:
        """The config under which DeepSpeed by itself does what this strategy asks.

        Add `train_micro_batch_size_per_gpu`, which a strategy does not know. A toggle that
        DeepSpeed can't express is a `StrategyError`.
        """
        config = {"gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
        for member in registry.members():
            if getattr(self, member.name):
                settings = member.to_deepspeed(config_of(self, member.name))
                if not isinstance(settings, dict):
                    raise StrategyError(
                        f"DeepSpeed's config can't hold {member.name}: {settings.reason}"
                    )
                config |= settings
        return config

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json` file as JSON and any other as YAML."""
        write_document({"version": FORMAT_VERSION, **self._in_use()}, Path(path))

    @classmethod
    def load(cls, path_or_preset: str | os.PathLike[str]) -> Self:
        """Read a YAML or JSON file or, where there is no such file, the preset of that name."""
        path = Path(path_or_preset)
        if not os.path.exists(path) or os.path.isdir(path):
            presets = preset_files()
            if (name := str(path_or_preset).lower().replace("-", "_")) not in presets:
                raise StrategyError(
                    f"{str(path)!r} is neither a file nor a preset. {suggest(name, presets)}"
                )
            path = presets[name]
        return cls.from_dict(read_document(path))

    @classmethod
    def from_env(cls, default: str | os.PathLike[str] | None = None) -> Self:
        """The strategy that `metaopt launch` handed over, else the file or preset `default`.

        It is in `METAOPT_STRATEGY`, as JSON, a file's path or a preset's name.
        """
        text = os.environ.get(ENVIRONMENT_VARIABLE, "").strip()
        if text.startswith("{"):
            return cls.from_dict(parse_document(text, ENVIRONMENT_VARIABLE, is_json=True))
        source = text or default
        return cls() if source is None else cls.load(source)

    def _assign(self, fields: Mapping[str, Any]) -> None:
        spellings: dict[str, str] = {}
        chosen_before = self._turned_off
        for name, value in fields.items():
            if name == _TURNED_OFF:
                continue
            with located(fields, name):
                if (first := spellings.setdefault(_canonical(name), name)) != name:
                    raise StrategyError(f"{name!r} and {first!r} are one field. Give it once.")
                setattr(self, name, value)
        if fields.keys() >= _ALWAYS_LISTED:
            object.__setattr__(self, "_turned_off", self._turned_off & chosen_before)
        with located(fields, _TURNED_OFF):
            for name in Option(list[str]).check(fields.get(_TURNED_OFF, []), _TURNED_OFF):
                self._mark(_canonical(name), turned_off=not getattr(self, name))

    def _mark(self, toggle: str, *, turned_off: bool) -> None:
        others = self._turned_off - {toggle}
        object.__setattr__(self, "_turned_off", others | {toggle} if turned_off else others)

    def _kept_from_auto(self) -> list[str]:
        """The toggles that are turned off, and that `auto` could otherwise turn on."""
        return [m.name for m in registry.members() if m.automatic and m.name in self._turned_off]

    def _in_use(self) -> dict[str, Any]:
        """What differs from the defaults or binds `auto`, and all options of toggles that are on.

        A file made of these keeps its meaning if a default changes, and opens without the
        plugins that it does not use.
        """
        values, defaults = self.to_dict(), DistributedStrategy().to_dict()
        turned_off = self._kept_from_auto()
        return {
            field: values[field]
            for field, default in defaults.items()
            if values[field] != default
            or field in turned_off
            or (values[field] and values[field.removesuffix("_configs")] is True)
        }


def config_of(strategy: DistributedStrategy, name: str) -> Any:
    """The `Config` instance behind `strategy.NAME_configs`."""
    return getattr(strategy, f"{name}_configs").typed


def assign(strategy: DistributedStrategy, fields: Mapping[str, Any]) -> None:
    """Set the fields of a mapping such as `to_dict` gives. Errors say where in a file they are."""
    strategy._assign(fields)


def turned_off(strategy: DistributedStrategy) -> frozenset[str]:
    """The toggles that were set to False, as opposed to being off by default."""
    return strategy._turned_off


def fields_in_use(strategy: DistributedStrategy) -> dict[str, Any]:
    """What `save` would write."""
    return strategy._in_use()


def _fields() -> list[str]:
    toggles = [cls.name for cls in registry.members()]
    return [*_SETTINGS, *(name + suffix for name in toggles for suffix in ("", "_configs"))]


def _canonical(name: object) -> str:
    if isinstance(name, str):
        if name in _SETTINGS:
            return name
        stem = name.removesuffix("_configs")
        if member := registry.names().get(stem):
            return f"{member.name}{name.removeprefix(stem)}"
    raise StrategyError(f"A strategy has no field {name!r}. {suggest(name, _fields())}")


def _default(field: str) -> Any:
    if field in _SETTINGS:
        return _SETTINGS[field][1]
    member = registry.names()[field.removesuffix("_configs")]
    return member.on_by_default if field == member.name else Configs(field, member.Config())


def preset_files(subfolder: str = "") -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel has them inside the package, a checkout beside it.
    folder = next(filter(Path.is_dir, [package / "strategies", package.parent / "strategies"]))
    return {path.stem: path for path in (folder / subfolder).glob("*.yaml")}
