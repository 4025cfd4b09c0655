"""Typed options: how a field of a `Config` dataclass is declared, checked and described."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import difflib
import functools
import math
import numbers
import operator
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from metaopt.errors import StrategyError

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_NOUNS = {
    bool: "True or False",
    int: "a whole number",
    float: "a finite number",
    str: "a string",
    types.NoneType: "None",
}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = {"", "~", "null", "none"}
_SYNONYMS = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}

Config = TypeVar("Config")


class Text(str):
    """A value as a file spells it. The option's type decides what it means.

    So `1e-5` and `"1e-5"` are both numbers where a number is due, and `no` stays a string where
    a name is due.
    """

    @property
    def is_null(self) -> bool:
        return self.strip().lower() in _NOTHING


class _Mismatch(Exception):
    """A value is not of the type that was tried. An argument is the part of it that is wrong."""


def option(default: Any, doc: str, **bounds: float) -> Any:
    """Declare a field of a `Config`, with bounds `at_least`, `above`, `at_most` or `below`."""
    metadata = {"doc": doc, "bounds": bounds}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of a `Config`."""

    type: Any
    doc: str = ""
    bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def check(self, value: Any, label: str) -> Any:
        """Return `value` in its canonical form, or raise a `StrategyError` about `label`."""
        try:
            result = _convert(value, self.type)
            items = list(result.values()) if isinstance(result, dict) else result
            items = items if isinstance(items, list | tuple) else [items]
            if not all(
                _BOUNDS[kind](item, bound)
                for item in items
                if isinstance(item, int | float)
                for kind, bound in self.bounds.items()
            ):
                raise _Mismatch
        except _Mismatch as error:
            found = repr(error.args[0] if error.args else value)
            found = found if len(found) <= 80 else found[:77] + "..."
            raise StrategyError(f"{label} must be {self.expected}, but got {found}.") from None
        return result

    @property
    def expected(self) -> str:
        """The values that pass, in words."""
        limits = " and ".join(f"{kind.replace('_', ' ')} {x:g}" for kind, x in self.bounds.items())
        return _describe(self.type, f" ({limits})" if limits else "")


@functools.cache
def options_of(config_class: type) -> dict[str, Option]:
    """The options that a `Config` dataclass declares, by name."""
    hints = typing.get_type_hints(config_class)
    return {
        field.name: Option(
            hints[field.name], field.metadata.get("doc", ""), field.metadata.get("bounds", {})
        )
        for field in dataclasses.fields(config_class)
        if field.init
    }


def checked(options: Mapping[str, Option], values: Any, label: str) -> dict[str, Any]:
    """`values` in canonical form. An error about a mapping from a file has the key's line."""
    if not isinstance(values, Mapping):
        raise StrategyError(f"{label} must be a mapping, but got {values!r:.80}.")
    result = {}
    for key, value in values.items():
        with located(values, key):
            if key not in options:
                raise StrategyError(f"{label} has no key {key!r:.80}. {suggest(key, options)}")
            result[key] = options[key].check(value, f"{label}.{key}")
    return result


def filled(config_class: type[Config], values: Any, label: str) -> Config:
    """An instance of a dataclass of options, which may have some without a default."""
    kind: type = config_class
    given = checked(options_of(kind), values, label)
    with located(values):
        for field in dataclasses.fields(kind):
            if field.default is field.default_factory and field.name not in given:  # Both MISSING.
                raise StrategyError(f"{label} needs {field.name}.")
        try:
            return config_class(**given)
        except ValueError as error:
            raise StrategyError(f"{label}: {error}") from None


def place_of(source: object, key: str | None = None) -> str | None:
    """`file:line` of `key`, or else of the first key, if `source` came from a file."""
    places: dict[str | None, str] = getattr(source, "places", {})
    return places.get(key) or next(iter(places.values()), None)


@contextlib.contextmanager
def located(source: object, key: str | None = None) -> Iterator[None]:
    """Put `place_of(source, key)` before an error that has no place yet."""
    try:
        yield
    except StrategyError as error:
        place = place_of(source, key)
        if place is None or str(error).startswith(place.rpartition(":")[0] + ":"):
            raise
        raise StrategyError(f"{place}: {error}") from None


def pick(name: object, choices: Iterable[str], label: str) -> str:
    """The choice that `name` spells, in any letter case and with or without `_` and `-`."""
    by_spelling = {squeezed(choice): choice for choice in choices}
    if (choice := by_spelling.get(squeezed(name))) is None:
        raise StrategyError(f"{name!r:.80} is no {label}. {suggest(name, by_spelling.values())}")
    return choice


def squeezed(name: object) -> str:
    return str(name).strip().lower().replace("_", "").replace("-", "").replace(" ", "")


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the nearest valid one."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(str(name).lower()[:200], names, n=1, cutoff=0.5):
        return f"Did you mean {nearest[0]!r}?"
    return f"The choices are {', '.join(names)}." if names else "There are none."


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        # Any text is a string, so `None` has to be tried before `str`.
        for choice in sorted(arguments, key=lambda choice: choice is not types.NoneType):
            try:
                return _convert(value, choice)
            except _Mismatch:
                continue
        raise _Mismatch
    if origin is Literal:
        return _choose(value, arguments)
    if origin in (list, tuple):
        return origin(_convert_items(value, origin, arguments))
    if origin is object:  # Whoever asked will read it, and may need its lines.
        return value
    if origin in (dict, Mapping):
        return _convert_entries(value, *(arguments or (Any, Any)))
    if origin is Any:
        return _infer(value)
    return _convert_scalar(_parse(value, origin) if isinstance(value, Text) else value, origin)


def _convert_items(value: Any, origin: type, arguments: tuple[Any, ...]) -> list[Any]:
    if isinstance(value, Text):
        value = [] if value.is_null else [value]
    if not isinstance(value, list | tuple):
        raise _Mismatch
    if origin is list or not arguments or arguments[-1] is Ellipsis:
        arguments = (arguments[:1] or (Any,)) * len(value)
    if len(arguments) != len(value):
        raise _Mismatch
    return [_convert(item, kind) for item, kind in zip(value, arguments, strict=True)]


def _convert_entries(value: Any, key_kind: Any, item_kind: Any) -> dict[Any, Any]:
    if isinstance(value, Text) and value.is_null:
        return {}
    if not isinstance(value, Mapping):
        raise _Mismatch
    entries = {}
    for key, item in value.items():
        kind = str if key_kind is Any and isinstance(key, Text) else key_kind
        try:
            entries[_convert(key, kind)] = _convert(item, item_kind)
        except _Mismatch:
            raise _Mismatch({key: item}) from None
    return entries


def _convert_scalar(value: Any, kind: type) -> Any:
    if isinstance(value, bool) and kind is not bool:
        raise _Mismatch
    if kind is int and isinstance(value, numbers.Integral):
        if abs(int(value)) > sys.float_info.max:
            raise _Mismatch
        return int(value)
    if kind is float and isinstance(value, numbers.Real):
        if abs(value) > sys.float_info.max or math.isnan(value):  # type: ignore[operator]
            raise _Mismatch
        return float(value)
    if kind is type and isinstance(value, type):
        return value.__name__  # Files can hold a name, but not a class.
    if not isinstance(value, kind):
        raise _Mismatch
    return str(value) if kind is str else value


def _choose(value: Any, choices: tuple[Any, ...]) -> Any:
    spelling = str(value).strip().lower().removeprefix("torch.")
    for choice in choices:
        if isinstance(choice, str):
            if choice.lower() in (spelling, _SYNONYMS.get(spelling)):
                return choice
        else:
            try:
                if _convert(value, type(choice)) == choice:
                    return choice
            except _Mismatch:
                continue
    raise _Mismatch


def _parse(text: Text, kind: type) -> Any:
    """Read `text` as a `kind`, or return it as it is."""
    word = text.strip().lower()
    if kind is types.NoneType and text.is_null:
        return None
    if kind is bool:
        return _TRUTH.get(word, text)
    if kind in (int, float):
        try:
            number = float(word)
        except ValueError:
            return text
        if kind is int and math.isfinite(number) and number.is_integer():
            return int(word) if word.isdigit() else int(number)
        return number
    return text


def _infer(value: Any) -> Any:
    """The value of an option that has no declared type."""
    if isinstance(value, Text):
        return _convert(value, None | bool | int | float | str)
    if isinstance(value, list | dict):
        return _convert(value, list if isinstance(value, list) else dict)
    return copy.deepcopy(value)


def _describe(kind: Any, limits: str) -> str:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(choice, limits) for choice in arguments)
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is list and arguments:
        return f"a list, each item {_describe(arguments[0], limits)}"
    if origin in (dict, Mapping) and arguments and arguments[1] not in (Any, object):
        return f"a mapping, each value {_describe(arguments[1], limits)}"
    if origin is tuple and len(arguments) > 1 and len(set(arguments)) == 1:
        return f"a list of {len(arguments)}, each {_describe(arguments[0], limits)}"
    noun = _NOUNS.get(origin, "a class" if origin is type else f"a {origin.__name__}")
    return noun + limits if origin in (int, float) else noun
