"""How an importer reads a config, so that no key is dropped in silence."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from metaopt.errors import StrategyError
from metaopt.options.config_file import Section
from metaopt.options.typed import Option, Text, located, pick, place_of

REQUIRED: Any = object()
BLANK = Text("???")
"""A value that the file leaves to be filled in. This is Hydra's way to write one."""

_NUMERIC = re.compile(r"[-+.,\deE()\[\]]+")
_ABOUT_TRAINING = re.compile(
    r"(^|_)(b?lr|opt|eps|ema|wd|betas?\d?|fp16|bf16|amp|half|freeze|frozen)(_|$)|optim|decay|warmup"
    r"|momentum|clip|loss_scal|grad|learning_rate|schedul|accum|precision|nesterov"
)


@dataclass
class Reading:
    """What a file can't know, and what its reading has turned up."""

    ranks: int | None
    steps_per_epoch: int | None
    flags: bool = False
    """Whether it was a command line."""
    blanks: tuple[str, ...] = (BLANK,)
    notes: list[str] = field(default_factory=list)
    missing: dict[str, str | None] = field(default_factory=dict)

    @contextlib.contextmanager
    def naming_what_is_missing(self) -> Iterator[None]:
        """Reading goes on past a blank, so that one error can name them all."""
        try:
            yield
        except OverflowError:
            raise StrategyError("its numbers are too large to work out a schedule.") from None
        except StrategyError:
            if not self.missing:
                raise
        if self.missing:
            (first, place), *_ = self.missing.items()
            raise StrategyError(
                f"{f'{place}: ' if place else ''}these values are left open: "
                f"{', '.join(self.missing)}. Give them to from_config as "
                f"values={{{first!r}: ...}}, or to metaopt convert as --set {first}=..."
            )


class Keys:
    """A section whose keys are ticked off as they are read. `a|b` is one key with two names."""

    def __init__(self, section: Section, prefix: str, job: Reading) -> None:
        self.raw, self.job, self._prefix = section, job, prefix
        self._asked: set[str] = set()

    def __contains__(self, names: str) -> bool:
        """Whether it has a value. This does not tick the key off."""
        return any(not is_null(self.raw.get(key)) for key in names.split("|"))

    def is_blank(self, key: str) -> bool:
        value = self.raw.get(key)
        items = value if isinstance(value, list) else [value]
        if self.job.flags and len(items) > 1 and "/" in str(items[-1]):
            items = items[:-1]
        return any(
            isinstance(item, Text) and (item.strip().lower() in self.job.blanks or "$" in item)
            for item in items
        )

    def get(self, names: str, kind: Any, default: Any = REQUIRED, **bounds: float) -> Any:
        if (key := self._find(names)) is None:
            if default is REQUIRED:
                self.finish(about=None, quiet=True)  # A typo is the likelier cause.
                raise self.error(None, f"{self._prefix}{names.partition('|')[0]} is missing")
            return default
        if self.is_blank(key):
            self.job.missing[self._prefix + key] = self.raw.places.get(key)
            if default is not REQUIRED:
                return default
            if kind in (int, float):
                return 1
            raise self.error(key, "is left open")
        value = self.raw[key]
        if self.job.flags and isinstance(value, list):  # The path of the data may follow a value.
            value = [value[0], *itertools.takewhile(_NUMERIC.fullmatch, value[1:])]
            value = value if len(value) > 1 else value[0]
        if getattr(kind, "__origin__", None) in (list, tuple):
            value = _items(value)
        with located(self.raw, key):
            return Option(kind, bounds=bounds).check(value, self._label(key))

    def number(self, names: str, default: Any = REQUIRED) -> Any:
        return self.get(names, float, default, at_least=0)

    def count(self, names: str, default: Any = REQUIRED, least: int = 0) -> Any:
        return self.get(names, int, default, at_least=least)

    def betas(self, names: str, default: Any = (0.9, 0.999)) -> list[float]:
        return list(self.get(names, tuple[float, float], default, at_least=0, below=1))

    def flag(self, names: str, default: bool = False) -> bool:
        key = self._find(names)
        # On a command line, what follows a switch may be the path of the data.
        if key and self.job.flags and not re.fullmatch(r"(?i)\w{1,5}|\$.*", str(self.raw[key])):
            return True
        return self.get(names, bool, default)  # type: ignore[no-any-return]

    def choice(self, names: str, choices: Iterable[str], noun: str, default: Any = REQUIRED) -> Any:
        if (spelling := self.get(names, str, default)) is default:
            return default
        with located(self.raw, self._find(names)):
            return pick(spelling, choices, noun)

    def section(self, names: str) -> Keys:
        """An empty one, if it is absent."""
        key = self._find(names)
        value = Section() if key is None else self.raw[key]
        if not isinstance(value, Section):
            raise self.error(key, f"must be a mapping, but got {value!r:.80}")
        return Keys(value, f"{self._prefix}{key or names.partition('|')[0]}.", self.job)

    def entries(self, names: str) -> list[Keys]:
        """The mappings of a list. One mapping is a list of one."""
        if (key := self._find(names)) is None or not isinstance(items := self.raw[key], list):
            return [] if key is None else [self.section(key)]
        if not all(isinstance(item, Section) for item in items):
            raise self.error(key, "must be a list of mappings")
        return [Keys(item, f"{self._prefix}{key}[{i}].", self.job) for i, item in enumerate(items)]

    def per_epoch(self, key: str) -> int:
        """The updates in an epoch, which `key` makes necessary."""
        if self.job.steps_per_epoch is None:
            raise self.error(
                key,
                "counts epochs. Give the updates in one to from_config as steps_per_epoch, or to "
                "metaopt convert as --steps-per-epoch",
            )
        return self.job.steps_per_epoch

    def skip(self, names: str) -> None:
        """Tick off keys, given with spaces between, that don't change the numbers."""
        self._asked.update(names.split())

    def unsupported(self, names: str, consequence: str) -> None:
        """Make a note for each of these keys that is given and is not switched off."""
        self.skip(names)
        for key in names.split():
            value = self.raw.get(key)
            if isinstance(value, Section):
                value = value.get("enabled", value)
            if not (
                is_null(value) or str(value).strip().lower() in ("false", "no", "off", "0", "0.0")
            ):
                self.note(key, consequence)

    def split(self, names: str, toggle: str = "tensor_parallel") -> None:
        """Suggest the toggle for a degree above 1. It is the user's to turn on."""
        key = self._find(names)
        if key and not self.is_blank(key) and (degree := self.count(key)) > 1:
            batch = "" if toggle == "expert_parallel" else ", and give those ranks the same batch"
            self.note(
                key,
                "is not followed: every rank runs the whole model. To split it, turn on "
                f"strategy.{toggle} with degree {degree}{batch}",
            )

    def ranks(self, names: str) -> int | None:
        """The ranks that the config was written for, with a note if the job has others."""
        key = self._find(names)
        ranks: int | None = self.count(names, None)
        if ranks and self.job.ranks not in (None, ranks):
            self.note(
                key,
                f"is {ranks}, but the job has {self.job.ranks} ranks, so a batch has another size",
            )
        return ranks

    def note(self, key: str | None, text: str) -> None:
        """`text` goes on from the key's name."""
        self.job.notes.append(self._sentence(key, text))

    def error(self, key: str | None, text: str) -> StrategyError:
        return StrategyError(self._sentence(key, text))

    def finish(
        self, *, known: str = "", about: re.Pattern[str] | None = None, quiet: bool = False
    ) -> None:
        """Account for the keys that nobody asked for: a typo is an error, and any other a note.

        `known` are valid ones that the rest of the config gives no meaning. With `about`, the
        section also holds keys of the data and the model, and only those that match get a note.
        """
        valid = self._asked.union(known.split())
        for key in [key for key in self.raw if key not in self._asked and key in self]:
            cutoff = 0.87 if about or quiet else 0.8
            if key in valid:
                self.note(key, "has no effect with the rest of this config")
            elif near := difflib.get_close_matches(key[:80], valid, n=1, cutoff=cutoff):
                raise self.error(
                    key, f"is no key that we know. Did you mean {self._label(near[0])!r}?"
                )
            elif not quiet and (about is None or about.search(key)):
                self.unsupported(key, "has no counterpart, and is left out")

    def finish_mixed(self, known: str = "", surely: Iterable[str] = ()) -> None:
        """`surely` are about training, whatever their names."""
        names = [_ABOUT_TRAINING.pattern, *(f"^{re.escape(key)}$" for key in surely)]
        self.finish(known=known, about=re.compile("|".join(names)))

    def _find(self, names: str) -> str | None:
        self._asked.update(names.split("|"))
        given = [key for key in names.split("|") if key in self]
        if len(given) > 1 and self.raw[given[0]] != self.raw[given[1]]:
            raise self.error(given[1], f"is another name for {given[0]}. Give it once")
        return given[0] if given else None

    def _label(self, key: str) -> str:
        return f"--{key.replace('_', '-')}" if self.job.flags else self._prefix + key

    def _sentence(self, key: str | None, text: str) -> str:
        place = place_of(self.raw, key)
        parts = [f"{place}:" if place else "", f"{self._label(key):.100}" if key else "", text]
        return " ".join(filter(None, parts)) + ("" if text.endswith("?") else ".")


def toggle(name: str, **configs: Any) -> dict[str, Any]:
    """Fields of a strategy. Configs that are `None` are left out."""
    given = {key: value for key, value in configs.items() if value is not None}
    return {name: True, f"{name}_configs": given} if given else {name: True}


def window(k_steps: int) -> dict[str, Any]:
    return toggle("gradient_accumulation", k_steps=k_steps) if k_steps > 1 else {}


def clip(max_norm: float) -> dict[str, Any]:
    return toggle("gradient_clip", max_norm=max_norm) if max_norm else {}


def fixed_scale(scale: float) -> dict[str, Any]:
    """Configs of `amp`."""
    return {"init_loss_scaling": scale, "use_dynamic_loss_scaling": False}


def is_null(value: object) -> bool:
    if isinstance(value, Text):
        return value.is_null or value.strip() in ("[]", "()")
    return value in (None, [], {})


def _items(value: Any) -> Any:
    """A list may be one string, such as `(0.9, 0.98)`, or a lone number."""
    if isinstance(value, list) and not any(isinstance(item, Text) for item in value):
        return value
    words = " ".join(map(str, value)) if isinstance(value, list) else value
    if isinstance(words, str):
        return [Text(word) for word in re.findall(r"[^\s,()\[\]]+", words) or [words]]
    return [value]
