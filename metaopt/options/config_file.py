"""Reads a YAML or JSON file as people save it, within fixed limits, and remembers its lines.

Both formats go through YAML's event parser: it does not recurse and builds no objects, so the
limits apply before any work is done and a file can run no code. Scalars stay `Text`.

Keys are names, and are read in lower case with `_` for `-`. Inside the value of a meta-optimizer's
option they are the user's data, such as patterns of module names, and stay as they are written.
"""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from metaopt.errors import StrategyError
from metaopt.options.typed import Option, Text, located

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000

_UNTYPED = Option(Any)
_IN_AN_OPTION = ("name_configs", "option")
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ESCAPES = re.compile(r"(\\u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2}))|\\.")
"""JSON escapes a character beyond 16 bits as two surrogates, which YAML refuses."""
_PLAIN_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}


class Section(dict[str, Any]):
    """A mapping from a file. `places[key]` is `file:line`."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}

    def put(self, key: str, value: Any, place: str | None) -> None:
        self[key] = value
        if place is None:
            self.places.pop(key, None)
        else:
            self.places[key] = place

    def add(self, key: str, value: Any, place: str) -> None:
        """Like `put`, but a key may come again only with the same value."""
        if key not in self:
            self.put(key, value, place)
        elif _UNTYPED.check(self[key], key) != _UNTYPED.check(value, key):
            raise StrategyError(f"{place}: {key!r} is given twice, first at {self.places[key]}.")

    def without(self, *keys: str) -> Section:
        """A shallow copy."""
        rest = Section()
        for key, value in self.items():
            if key not in keys:
                rest.put(key, value, self.places.get(key))
        return rest


def read_document(path: Path) -> Section:
    """The file's top mapping."""
    return parse_document(read_config_text(path), path, is_json=path.suffix.lower() == ".json")


def write_document(content: Mapping[str, Any], path: Path) -> None:
    """Write a `.json` file as JSON and any other as YAML."""
    try:
        if path.suffix.lower() == ".json":
            text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        else:
            text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    except (TypeError, yaml.YAMLError) as error:
        raise StrategyError(f"{path}: a file can hold only plain values: {error}") from None
    # Every rank of a job may save to the same path, and a full disk must not cost the old file.
    with _beside(path) as partial:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)


def check_writable(path: Path) -> None:
    """Raise now what `write_document` would, before the work that makes the content."""
    _refuse_toml(path)
    if os.path.isdir(path):
        raise StrategyError(f"{path}: can't be written: it is a folder.")
    with _beside(path) as partial:
        partial.touch()


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[Path]:
    """A name for a temporary file in the same folder."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        yield partial
    except OSError as error:
        raise StrategyError(f"{path}: can't be written: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _refuse_toml(path: Path) -> None:
    if path.suffix.lower() == ".toml":
        raise StrategyError(f"{path}: TOML is not read. Write the same keys as YAML or JSON.")


def check_version(document: Mapping[str, Any], newest: int) -> None:
    """Raise if the document gives a `version` that is later than `newest`."""
    with located(document, "version"):
        version = Option(int, bounds={"at_least": 1}).check(document.get("version", 1), "version")
        if version > newest:
            raise StrategyError(
                f"the format's version is {version}, but this metaopt reads up to {newest}. "
                "Upgrade metaopt."
            )


def parse_document(
    text: str, path: Path | str, *, is_json: bool, parents: Sequence[str] = ()
) -> Section:
    """`path` is what errors call the text. `parents` are the keys under which it belongs."""
    if is_json:
        text = text.replace("\t", " ")  # In JSON a raw tab can only be white space.
        text = re.sub(r'("(?:\\.|[^"\\\n])*+"?)|//.*', r"\1", text)  # DeepSpeed allows comments.
        text = _ESCAPES.sub(lambda m: json.loads(f'"{m[1]}"') if m[1] else m[0], text)
    # Text that was copied from a web page is indented and set off with no-break spaces.
    text = re.sub(r"(?m)(^[ \xa0]*\w*:?)([ \xa0]*)", lambda m: m[0].replace("\xa0", " "), text)
    try:
        return _Reader(path, yaml.parse(text, Loader=_LOADER)).document(parents)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tabs = "".join(text.splitlines()[line : line + 1]).lstrip(" ").startswith("\t")
        problem = "YAML is indented with spaces, but this line has a tab" if tabs else error.problem
        if "nesting depth" in str(problem):  # The scanner looks ahead, and has a limit of its own.
            problem = _TOO_DEEP
        if "an alias" in str(error.context):
            problem = "YAML takes a * at the start of a word for an alias. Put the word in quotes"
        raise StrategyError(f"{path}:{line + 1}: {problem}.") from None
    except yaml.YAMLError as error:
        raise StrategyError(f"{path}: not a text file: {error}") from None


def parse_setting(text: str) -> Any:
    """The value in `--set NAME=VALUE`, with its keys as written. Pass it on to `as_document`."""
    if text.lstrip().startswith(("[", "{")):
        return parse_document(f"v: {text}", "--set", is_json=False, parents=_IN_AN_OPTION)["v"]
    return Text(text)


def as_document(values: Any, parents: Sequence[str] = ()) -> Any:
    """A copy in the form, and within the limits, of what a file holds under the keys `parents`."""
    count = 0

    def convert(value: Any, parents: Sequence[str]) -> Any:
        nonlocal count
        count += 1
        if len(parents) > MAX_DEPTH or count > MAX_VALUES:
            raise StrategyError(f"The config is {_TOO_DEEP}, or has over {MAX_VALUES:,} values.")
        if isinstance(value, list | tuple):
            return [convert(item, [*parents, ""]) for item in value]
        if not isinstance(value, Mapping):
            return Text(value) if isinstance(value, str) else value
        section = Section()
        for spelling, item in value.items():
            if (key := _key_under(parents, spelling)) in section:
                raise StrategyError(f"The config gives {key!r} twice, in two spellings.")
            section[key] = convert(item, [*parents, str(key)])
        return section

    return convert(values, parents)


def key_of(spelling: object) -> str:
    return str(spelling).strip().lower().replace("-", "_")


def split_keys(dotted: str) -> list[str]:
    """The keys of a dotted path. The key of an entry in an option may have dots of its own."""
    keys: list[str] = []
    while "." in dotted and not _holds_data(keys):
        key, _, dotted = dotted.partition(".")
        keys.append(key_of(key))
    return [*keys, _key_under(keys, dotted)]


def _holds_data(parents: Sequence[str]) -> bool:
    named = [key for key in parents if key not in ("", "<<")]  # Not a list's item or a merge.
    return any(key.endswith("_configs") for key in named[:-1])


def _key_under(parents: Sequence[str], spelling: Any) -> Any:
    if not _holds_data(parents):
        return key_of(spelling)
    return Text(spelling) if isinstance(spelling, str) else spelling


def read_config_text(path: Path) -> str:
    _refuse_toml(path)
    if not (text := read_text(path)).strip():
        raise StrategyError(f"{path}: the file is empty. For the defaults, write {{}} in it.")
    return text


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StrategyError(f"{path}: can't be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise StrategyError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StrategyError(f"{path}:{line}: not valid Unicode. Save the file as UTF-8.") from None


class _Reader:
    def __init__(self, path: Path | str, events: Iterator[Any]) -> None:
        self._path = path
        self._events = events
        self._values = 0
        self._deepest = 0
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, size, height

    def document(self, parents: Sequence[str]) -> Section:
        top = Section()
        for event in self._events:
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            first = next(self._events)
            value = self._value(first, parents)
            if isinstance(value, Text) and not value:
                continue
            if top:
                self._fail(event, "a second document starts here, but only one is read")
            if not isinstance(value, Section):
                self._fail(first, "expected 'name: value' pairs at the top of the file")
            top = value
        return top

    def _value(self, event: Any, parents: Sequence[str]) -> Any:
        depth = len(parents)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._fail(event, f"*{event.anchor} does not refer to a finished anchor")
            value, size, height = self._anchors[event.anchor]
            self._count(event, size, depth + height)
            return value

        if event.tag not in _PLAIN_TAGS:
            self._fail(event, f"the tag {event.tag} is not allowed, only plain values are")
        values_before, deepest_before, self._deepest = self._values, self._deepest, depth
        self._count(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = Text(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, [*parents, ""]) for item in self._children()]
        else:
            value = self._section(parents)
        if event.anchor:
            size, height = self._values - values_before, self._deepest - depth
            self._anchors[event.anchor] = (value, size, height)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _section(self, parents: Sequence[str]) -> Section:
        section = Section()
        merged: list[Section] = []
        for event in self._children():
            spelling = self._value(event, [*parents, ""])
            if not isinstance(spelling, Text):
                self._fail(event, "a key must be a name")
            key = _key_under(parents, spelling)
            value = self._value(next(self._events), [*parents, key])
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(source, Section) for source in merged):
                    self._fail(event, "only mappings can be merged with <<")
            else:
                section.add(key, value, self._place(event))
        for source in merged:
            for key in [key for key in source if key not in section]:
                section[key], section.places[key] = source[key], source.places[key]
        return section

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            self._fail(event, _TOO_DEEP)
        if self._values > MAX_VALUES:
            self._fail(event, f"more values than the limit of {MAX_VALUES:,}, aliases expanded")

    def _place(self, event: Any) -> str:
        return f"{self._path}:{event.start_mark.line + 1}"

    def _fail(self, event: Any, problem: str) -> NoReturn:
        raise StrategyError(f"{self._place(event)}: {problem}.")
