"""Reads the flags of a training command, from a shell script too. Nothing is run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from metaopt.errors import StrategyError
from metaopt.options.config_file import MAX_BYTES, MAX_VALUES, Section, key_of
from metaopt.options.typed import Text

# shlex has no place for each word, and takes quadratic time over a long one.
_TOKEN = re.compile(
    r"""(?P<gap>[^\S\n]++|\\[^\S\n]*+(?:\#.*+)?(?:\n|\Z)|\#.*+)
      | (?P<end>[\n;|&<>])
      | (?P<array>\w++)\+?=\((?:"[^"]*+"|'[^']*+'|(?<!\S)\#.*+|[^)"'])*+\)?
      | (?P<word>(?:"(?:\\[\s\S]|[^"\\])*+"|'[^']*+'|\\\S|[^\s"'\\;|&<>])++)
      | (?P<stray>[\s\S])""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""'([^']*+)'|"((?:\\[\s\S]|[^"\\])*+)"|\\(.)""")
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_FLAG = re.compile(r"--?[^\W\d]")
_ASSIGNMENT = re.compile(r"([^\W\d]\w*+)(\+?)=([\s\S]*)")
_BEFORE_ASSIGNMENT = {"export", "local", "readonly", "then", "else", "do"}
_ANY_WORDS = re.compile(r"\$[@*]|\$\{\w*\[?@.*")
_ANY_WORDS_UNLESS_QUOTED = re.compile(r"(?:\$\w++|\$\{[^}]*+\}?)++|(?:\$\(|`).*")
_LOOSE = "$"
"""The key of the unknown words that are no flag's first value."""
_MARKS = {"lr", "learning_rate", "optimizer", "lr_scheduler", "lr_schedule"}
"""Tell the training command from the others of a script."""


class _Word(NamedTuple):
    text: str
    place: str
    quoted: bool = False


class _Unknown(Text):
    """A word that the shell would replace by any number of others, which may be flags."""


class _Variables:
    """What a script's variables surely hold. Any other is left as `$NAME`."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self._branches: list[list[str]] = [[]]  # The names that each open branch has set.

    def assign(self, name: str, value: str | None) -> None:
        """`None` is a value that is not known. So is that of a variable that is set twice."""
        if value is None or self.values.setdefault(name, value) != value:
            self.values[name] = f"${name}"
        self._branches[-1].append(name)

    def follow(self, keyword: str) -> None:
        """Take a command's first word. What a branch has set is unknown once it ends."""
        if keyword in ("fi", "esac", "done", "else", "elif") and len(self._branches) > 1:
            self.values |= {name: f"${name}" for name in self._branches.pop()}
        if keyword in ("if", "case", "for", "while", "until", "else", "elif"):
            self._branches.append([])


def looks_like_flags(text: str) -> bool:
    uncommented = re.sub(r"#.*", "", text[:MAX_BYTES])
    return re.search(r"(?<!\S)--[^\W\d]", uncommented) is not None


def from_words(words: Sequence[Any]) -> Section:
    """From a list such as `sys.argv`."""
    if len(words) > MAX_VALUES:
        raise StrategyError(f"flags: more words than the limit of {MAX_VALUES:,}.")
    return _flags([_Word(str(word), f"flags:{i + 1}") for i, word in enumerate(words)])


def parse(text: str, origin: str) -> Section:
    """The flags of the one training command. Variables that the script sets are filled in."""
    if len(text) > MAX_BYTES:
        raise StrategyError(f"{origin}: larger than the limit of {MAX_BYTES:,} bytes.")
    commands: list[list[_Word]] = []
    for words in _commands(text, origin):
        if commands and words[0].text.startswith("--"):  # A flag to a line, with no backslashes.
            commands[-1] += words
        elif any(word.text.startswith("--") for word in words):
            commands.append(words)
    if len(commands) > 1:
        commands = [words for words in commands if _MARKS.intersection(map(_key, words))]
    if len(commands) != 1:
        places = " and ".join(words[0].place for words in commands[:3])
        found = f"there are several, at {places}" if commands else "there is none"
        raise StrategyError(f"{origin}: expected one training command with flags, but {found}.")
    return _flags(commands[0])


def unknown_words(section: Section) -> list[str]:
    """The variables and commands whose output is not known, and may hold more flags."""
    items = [x for value in section.values() for x in (value if type(value) is list else [value])]
    return list(dict.fromkeys(item for item in items if isinstance(item, _Unknown)))


def _commands(text: str, origin: str) -> Iterator[list[_Word]]:
    variables, conditional = _Variables(), False
    words: list[_Word] = []
    line, count, budget = 1, 0, MAX_BYTES

    def value_of(match: re.Match[str]) -> str:
        nonlocal budget
        value = variables.values.get(match[1] or match[2], match[0])
        if (budget := budget - len(value)) < 0:
            raise StrategyError(f"{origin}:{line}: variables expand past {MAX_BYTES:,} bytes.")
        return value

    for token in _TOKEN.finditer(text + "\n"):
        place, count = f"{origin}:{line}", count + 1
        if count > 4 * MAX_VALUES:
            raise StrategyError(f"{place}: more words than the limit of {MAX_VALUES:,}.")
        if token["stray"] and token["stray"] != "\\":
            raise StrategyError(f"{place}: the quotation mark {token['stray']} is never closed.")
        if word := token["word"]:
            quoted = word[0] in "\"'"
            word = _QUOTED.sub(lambda m: m[m.lastindex or 0], word)
            filled = _VARIABLE.sub(value_of, word)
            if not words:
                variables.follow(word)
            assignment = _ASSIGNMENT.fullmatch(filled)
            if assignment and all(w.text in _BEFORE_ASSIGNMENT for w in words):
                name, appends, value = assignment.groups()
                variables.assign(name, None if appends or conditional else value)
            else:
                parts = filled.split() if filled != word and not quoted else [filled]
                words += [_Word(part, place, quoted) for part in parts]
        elif token["array"]:
            variables.assign(token["array"], None)
        elif token["end"]:
            conditional = token["end"] in "&|"
            if words:
                yield words
            words = []
        line += token[0].count("\n")


def _key(word: _Word) -> str | None:
    return key_of(word.text.lstrip("-").partition("=")[0]) if _FLAG.match(word.text) else None


def _flags(words: Sequence[_Word]) -> Section:
    found: list[tuple[str, str, list[Text]]] = []
    loose: list[Text] = []
    for word in words:
        if (key := _key(word)) is not None:
            _, has_value, value = word.text.partition("=")
            found.append((key, word.place, [Text(value)] if has_value else []))
        elif _ANY_WORDS.fullmatch(word.text) or (
            not word.quoted and _ANY_WORDS_UNLESS_QUOTED.fullmatch(word.text)
        ):
            (found[-1][2] if found and not found[-1][2] else loose).append(_Unknown(word.text))
        elif found:
            found[-1][2].append(Text(word.text))
    section = Section()
    for key, place, items in found:
        section.add(key, items if len(items) > 1 else (items or [Text("true")])[0], place)
    if loose:
        section[_LOOSE] = loose
    return section
