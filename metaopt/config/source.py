"""Reads a config in any form that we know, recognises whose it is, and makes it a recipe."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from metaopt.config import flags, recipe
from metaopt.config.importers import cerebras, deepspeed, fairseq, graphcore, paddle, paddle_files
from metaopt.config.keys import Keys, Reading, is_null
from metaopt.config.recipe import Recipe
from metaopt.errors import StrategyError
from metaopt.options.config_file import (
    Section,
    as_document,
    key_of,
    parse_document,
    read_config_text,
    split_keys,
)
from metaopt.options.typed import Option, located, pick, suggest
from metaopt.strategy import preset_files

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Sequence[str]

IMPORTERS: dict[str, Any] = {
    "cerebras": cerebras,
    "paddle": paddle,
    "deepspeed": deepspeed,
    "fairseq": fairseq,
    "graphcore": graphcore,
}
"""Each has `recognises(document)` and `convert(keys)`. The first to recognise a config reads it."""

_OTHER_FILES = ("defaults", "extends", "_base_")
_HOW_TO_NAME_A_KIND = "to from_config as kind=, or to metaopt convert as --from"
_COUNT = Option(int | None, bounds={"at_least": 1})
_VALUES = Option(dict[str, object] | None)


@dataclass
class Converted:
    origin: str
    """What errors call the config."""
    kind: str
    """Whose format it was read as."""
    document: Mapping[str, Any]
    """In our own format."""
    recipe: Recipe
    notes: list[str]
    """Where training will differ from what the config asks."""

    @property
    def warning(self) -> str:
        head = f"{self.origin}, read as a {self.kind} config, is not followed in every point:"
        return "\n- ".join([head, *self.notes])


def convert(
    source: Source,
    *,
    kind: str | None = None,
    name: str | None = None,
    values: Mapping[str, Any] | None = None,
    steps_per_epoch: int | None = None,
    ranks: int | None = None,
) -> Converted:
    job = Reading(_COUNT.check(ranks, "ranks"), _COUNT.check(steps_per_epoch, "steps_per_epoch"))
    origin, document, form = _read(source, job)
    with blaming(origin):
        if kind:
            kind, doubt = pick(kind, ["metaopt", *IMPORTERS], "kind of config"), ""
        else:
            kind = form or _recognise(document, job, name)
            doubt = f" (It was read as a {kind} config. Give another kind {_HOW_TO_NAME_A_KIND}.)"
    with blaming(origin, "" if kind == "metaopt" else doubt):
        if kind == "graphcore":
            document = graphcore.select(document, name)
        elif name is not None:
            raise StrategyError(
                f"a name chooses in a Graphcore file, but this is read as {kind}'s."
            )
        for key, value in (_VALUES.check(values, "values") or {}).items():
            path = _path_to(key, document)
            document = _replaced(document, path, as_document(value, path), job)
        if kind == "metaopt":
            return Converted(origin, kind, document, Recipe.read(document), job.notes)
        _note_what_is_elsewhere(Keys(document, "", job))
        with job.naming_what_is_missing():
            content = IMPORTERS[kind].convert(Keys(document.without(*_OTHER_FILES), "", job))
        content = {"version": recipe.FORMAT_VERSION, **{k: v for k, v in content.items() if v}}
        return Converted(origin, kind, content, Recipe.read(as_document(content)), job.notes)


@contextlib.contextmanager
def blaming(origin: str, ending: str = "") -> Iterator[None]:
    """Put `origin` before an error that has no place yet, and `ending` after any."""
    try:
        yield
    except StrategyError as error:
        start = "" if str(error).startswith(f"{origin}:") else f"{origin}: "
        raise StrategyError(f"{start}{error}{ending}") from None


def _read(source: Source, job: Reading) -> tuple[str, Section, str | None]:
    """What to call it, its content, and its kind if the form alone tells."""
    if isinstance(source, Mapping):
        return "The config", as_document(source), None
    if isinstance(source, list | tuple):
        job.flags = True
        return "flags", flags.from_words(source), None
    if not isinstance(source, str | os.PathLike):
        raise StrategyError(f"A config is a file, a mapping or flags, but got {source!r:.80}.")
    path = Path(source)
    if not os.path.exists(path) or os.path.isdir(path):
        if isinstance(source, str) and flags.looks_like_flags(source):
            job.flags = True
            return "flags", flags.parse(source, "flags"), None
        if (name := key_of(source)) not in (known := preset_files("recipes")):
            raise StrategyError(
                f"{str(path)!r:.300} is neither a file nor a preset. {suggest(name, known)}"
            )
        path = known[name]

    text, suffix, origin = read_config_text(path), path.suffix.lower(), str(path)
    if suffix == ".py":
        return origin, paddle_files.parse_script(text, origin), "paddle"
    if suffix not in (".yaml", ".yml", ".json"):
        if suffix in (".prototxt", ".pbtxt") or re.search(r"(?m)^\w+ \{\r?$", text):
            return origin, paddle_files.parse_prototxt(text, origin), "paddle"
        if suffix == ".sh" or flags.looks_like_flags(text):
            job.flags = True
            return origin, flags.parse(text, origin), None
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip()[:1] == "{")
    return origin, parse_document(text, origin, is_json=is_json), None


def _recognise(document: Section, job: Reading, name: str | None) -> str:
    """Only by keys that are particular to one tool, since each brings defaults of its own."""
    unsure = f"Give its kind {_HOW_TO_NAME_A_KIND}: one of {', '.join(IMPORTERS)}."
    if job.flags:
        if graphcore.recognises(document):
            return "graphcore"
        if graphcore.may_own(document) and not fairseq.recognises(document):
            raise StrategyError(f"these flags could be any tool's. {unsure}")
        return "fairseq"
    optimizer = document.get("optimizer")
    # Where `type` and `lr` stand side by side, a key of another format is a slip in ours.
    if document.keys() & (recipe.KEYS.keys() - {"optimizer"}) or (
        isinstance(optimizer, Section) and {"type", "lr"} <= optimizer.keys()
    ):
        return "metaopt"
    if "base_model" in document:
        raise StrategyError(
            "this looks like Axolotl's config, which is not read. If its deepspeed key names a "
            "file, give that one."
        )
    for kind, importer in IMPORTERS.items():
        if importer.recognises(document):
            return kind
    if name is not None:
        return "graphcore"
    for key in document.without("optimizer"):
        with located(document, key):
            raise StrategyError(
                f"its keys don't tell whose format it is. {unsure} If it is meant as a recipe, "
                f"that has no key {key!r:.80}. {suggest(key, recipe.KEYS)}"
            )
    return "metaopt"


def _note_what_is_elsewhere(keys: Keys) -> None:
    for key in _OTHER_FILES:
        if key in keys and keys.raw[key] != ["_self_"]:
            keys.note(key, "names other files, which are not read. Give their settings as values")
    if unknown := flags.unknown_words(keys.raw):
        keys.note(
            None,
            f"the value of {', '.join(unknown):.300} is not known, so any flags in it are left "
            "out. Write them into the command, or give them as values",
        )


def _path_to(spelling: str, document: Section) -> list[str]:
    """A key that occurs in one place alone may be given without its path."""
    path = split_keys(spelling)
    if len(path) > 1 or (spelling := path[0]) in document:
        return path

    def paths(section: Section) -> Iterator[list[str]]:
        for key, value in section.items():
            if key == spelling:
                yield [key]
            elif isinstance(value, Section):
                yield from ([key, *rest] for rest in paths(value))

    if len(found := list(paths(document))) > 1:
        options = " or ".join(".".join(each) for each in found[:5])
        raise StrategyError(f"{spelling!r} is in several places. Write {options}.")
    return found[0] if found else path


def _replaced(section: Any, path: list[str], value: Any, job: Reading) -> Section:
    """A copy, since an anchor's other users share the original."""
    copy = section.without() if isinstance(section, Section) else Section()
    key, *rest = path
    if rest and not (isinstance(old := copy.get(key), Section) or is_null(old)):
        Keys(copy, "", job).note(key, f"was {old!r:.80}, and the values under it replace that")
    inner = _replaced(copy.get(key), rest, value, job) if rest else value
    copy.put(key, inner, copy.places.get(key))
    return copy
