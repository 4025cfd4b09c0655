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
from metaopt.config.keys import Job, Keys
from metaopt.config.recipe import Recipe
from metaopt.errors import StrategyError
from metaopt.options.config_file import (
    Section,
    as_document,
    key_of,
    parse_document,
    read_text,
    split_keys,
)
from metaopt.options.typed import Option, pick, suggest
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

_COUNT = Option(int | None, bounds={"at_least": 1})
_VALUES = Option(dict[str, object] | None)


@dataclass
class Converted:
    origin: str
    """What errors call the config."""
    document: Mapping[str, Any]
    """In our own format."""
    recipe: Recipe
    notes: list[str]
    """Where training will differ from what the config asks."""

    @property
    def warning(self) -> str:
        return "\n- ".join([f"{self.origin} is not followed in every point:", *self.notes])


def convert(
    source: Source,
    *,
    kind: str | None = None,
    name: str | None = None,
    values: Mapping[str, Any] | None = None,
    steps_per_epoch: int | None = None,
    ranks: int | None = None,
) -> Converted:
    job = Job(_COUNT.check(ranks, "ranks"), _COUNT.check(steps_per_epoch, "steps_per_epoch"))
    origin, document, form = _read(source, job)
    with blaming(origin):
        kind = pick(kind, ["metaopt", *IMPORTERS], "kind of config") if kind else form
        kind = kind or _recognise(document, job)
        if kind == "graphcore":
            document = graphcore.select(document, name)
        elif name is not None:
            raise StrategyError(
                f"a name chooses in a Graphcore file, but this is read as {kind}'s."
            )
        for key, value in (_VALUES.check(values, "values") or {}).items():
            path = _path_to(key, document)
            document = _replaced(document, path, as_document(value, path))
        if kind == "metaopt":
            return Converted(origin, document, Recipe.read(document), [])
        with job.naming_what_is_missing():
            content = IMPORTERS[kind].convert(Keys(document, "", job))
        content = {"version": recipe.FORMAT_VERSION, **{k: v for k, v in content.items() if v}}
        return Converted(origin, content, Recipe.read(as_document(content)), job.notes)


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Put `origin` before an error that has no place yet."""
    try:
        yield
    except StrategyError as error:
        if str(error).startswith(f"{origin}:"):
            raise
        raise StrategyError(f"{origin}: {error}") from None


def _read(source: Source, job: Job) -> tuple[str, Section, str | None]:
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

    text, suffix, origin = read_text(path), path.suffix.lower(), str(path)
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


def _recognise(document: Section, job: Job) -> str:
    if job.flags:
        return "graphcore" if graphcore.recognises(document) else "fairseq"
    optimizer = document.get("optimizer")
    # Where `type` and `lr` stand side by side, a key of another format is a slip in ours.
    if document.keys() & (recipe.KEYS.keys() - {"optimizer"}) or (
        isinstance(optimizer, Section) and {"type", "lr"} <= optimizer.keys()
    ):
        return "metaopt"
    return next(
        (k for k, importer in IMPORTERS.items() if importer.recognises(document)), "metaopt"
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


def _replaced(section: Any, path: list[str], value: Any) -> Section:
    """A copy, since an anchor's other users share the original."""
    copy = section.without() if isinstance(section, Section) else Section()
    key, *rest = path
    inner = _replaced(copy.get(key), rest, value) if rest else value
    copy.put(key, inner, copy.places.get(key))
    return copy
