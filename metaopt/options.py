"""Typed options: how a field of a `Config` dataclass is declared, checked and described."""

from __future__ import annotations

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
from collections.abc import Iterable, Mapping
from typing import Any, Literal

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


class Text(str):
    """A value as a file spells it. The option's type decides what it means.

    So `1e-5` and `"1e-5"` are both numbers where a number is due, and `no` stays a string where
    a name is due.
    """

    @property
    def is_null(self) -> bool:
        return self.strip().lower() in _NOTHING


class _Mismatch(Exception):
    """A value is not of the type that was tried."""


def option(default: Any, doc: str, **bounds: float) -> Any:
    """Declare a field of a `Config`, with bounds `at_least`, `above`, `at_most` or `below`."""
    metadata = {"doc": doc, "bounds": bounds}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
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
            if isinstance(result, int | float) and not all(
                _BOUNDS[kind](result, bound) for kind, bound in self.bounds.items()
            ):
                raise _Mismatch
        except _Mismatch:
            found = repr(value)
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
    if origin is dict and isinstance(value, Mapping):
        key_kind, item_kind = arguments or (Any, Any)
        return {_convert(k, key_kind): _convert(v, item_kind) for k, v in value.items()}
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


def _convert_scalar(value: Any, kind: type) -> Any:
    if isinstance(value, bool) and kind is not bool:
        raise _Mismatch
    if kind is int and isinstance(value, numbers.Integral):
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
    noun = _NOUNS.get(origin, "a class" if origin is type else f"a {origin.__name__}")
    return noun + limits if origin in (int, float) else noun
