"""Replaces the export in a folder, so that a kill at any moment leaves the old one or the new one.

An export is several files, and a rename changes only one. So for the moment of the change, each
name is a symbolic link through `current`, and one rename turns that from the old files to the new:

    model.safetensors -> .metaopt-export-…/current/model.safetensors
    .metaopt-export-…/current -> old, and then new

Afterwards the files take the links' places. If a kill comes first, the next export does that.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError

from metaopt.errors import CheckpointError
from metaopt.export.locks import holding, is_held
from metaopt.export.shards import INDEX, SHARD, SINGLE
from metaopt.runtime.durability import sync

STANDING = ".metaopt-export.json"
"""Says how far the elastic job that wrote the export had come."""

_WORK = ".metaopt-export-"
_LOCK = ".metaopt-export.lock"
_ENTRY_POINTS = (SINGLE, INDEX, "adapter_config.json")
"""Loaders start from one of these, and fail without it."""


class StagedFolder:
    """A context in which files are written to `staging`, from where `commit` moves them.

    A commit or a failure removes `staging` at once. Other ranks return as soon as they hear of
    either, and may then list or copy the folder. Several processes may export to one folder: each
    locks its own files, and they take turns to commit, for which each waits up to `patience`.
    """

    def __init__(self, path: Path, patience: float) -> None:
        self.path, self._patience = path, patience
        self._work = path / f"{_WORK}{secrets.token_hex(8)}"
        self.staging = self._work / "new"
        self._in_use = contextlib.ExitStack()

    def __enter__(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with self._turn():
            self.staging.mkdir(parents=True)
            self._in_use.enter_context(holding(self._work / _LOCK, 0))

    def __exit__(self, *_: object) -> None:
        self._clean_up()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A failure to write becomes an error that names the folder."""
        try:
            yield
        except Exception as error:
            self._clean_up()
            if not isinstance(error, OSError | SafetensorError):
                raise
            raise CheckpointError(f"The model can't be exported to {self.path}: {error}") from error

    def commit(self, check: Callable[[], None]) -> None:
        """`check` may raise to keep what the folder holds. No other export comes in between."""
        new = _files_in(self.staging)
        for name in new:
            sync(self.staging / name)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if (self.path / name).is_dir():
                raise IsADirectoryError(f"{name} is a folder.")
        with self._turn():
            check()
            old = [name for name in self._replaced_by(new) if os.path.lexists(self.path / name)]
            if any(name.name in _ENTRY_POINTS for name in old) and self._start_from_old():
                self._switch(old, new)
            else:
                self._move(old, new)
        self._clean_up()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Inside, no other export changes the folder, and those that were killed have ended."""
        with holding(self.path / _LOCK, self._patience):
            for work in self.path.glob(_WORK + "[0-9a-f]" * 16):
                if work != self._work and not is_held(work / _LOCK):
                    _replace_links(work)
                    shutil.rmtree(work, ignore_errors=True)
            yield

    def _replaced_by(self, new: Sequence[Path]) -> set[Path]:
        names = {*new, Path(STANDING)}
        if {Path(SINGLE), Path(INDEX)} & names:  # An adapter leaves a model in place.
            shards = [name for name in os.listdir(self.path) if re.fullmatch(SHARD, name)]
            names |= set(map(Path, [SINGLE, INDEX, *shards]))
        return names

    def _start_from_old(self) -> bool:
        """Returns whether the file system has symbolic links."""
        (self._work / "old").mkdir()
        try:
            (self._work / "current").symlink_to("old")
        except OSError:
            return False
        return True

    def _switch(self, old: Sequence[Path], new: Sequence[Path]) -> None:
        work = self._work
        for name in old:
            _keep(self.path / name, work / "old" / name)
        folders = {(self.path / name).parent for name in (*old, *new)}
        sync(*(Path(folder) for folder, *_ in os.walk(work)), self.path)
        for name in sorted({*old, *new}):
            target = os.path.relpath(work.resolve(), (self.path / name).parent.resolve())
            _link(self.path / name, Path(target, "current", name), draft=work / "link")
        sync(*folders)
        _link(work / "current", Path("new"), draft=work / "link")
        sync(work)
        _replace_links(work)

    def _move(self, old: Sequence[Path], new: Sequence[Path]) -> None:
        """The old entry points go first and the new ones come last. In between, nothing loads."""
        folders = {(self.path / name).parent for name in new}
        for name in sorted(old, key=lambda name: name.name not in _ENTRY_POINTS):
            if name.name in _ENTRY_POINTS or name not in new:
                (self.path / name).unlink()
        last = [name for name in new if name.name in (*_ENTRY_POINTS, STANDING)]
        for names in ([name for name in new if name not in last], sorted(last, reverse=True)):
            sync(*folders)  # So that the order holds through a loss of power too.
            for name in names:
                (self.staging / name).replace(self.path / name)
        sync(*folders)

    def _clean_up(self) -> None:
        with self._in_use, contextlib.suppress(OSError):  # Then the links still need the files.
            _replace_links(self._work)
            # The lock goes last. Without it, another export would take these for a dead one's.
            for folder in (self._work / "old", self.staging, self._work):
                shutil.rmtree(folder, ignore_errors=True)


def _replace_links(work: Path) -> None:
    """Give each name that leads through `work` the file that it leads to, or remove it."""
    names = {*_files_in(work / "old"), *_files_in(work / "new")}
    places = {name: work.parent / name for name in sorted(names)}
    links = {n: p for n, p in places.items() if p.is_symlink() and work.name in os.readlink(p)}
    for name, link in links.items():
        if os.path.lexists(file := work / "current" / name):
            file.replace(link)
        else:
            link.unlink()
    sync(*{link.parent for link in links.values()})


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()]


def _keep(file: Path, place: Path) -> None:
    """Have `place` hold what `file` does, with no copy where the file system allows that."""
    place.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():
        place.symlink_to(file.resolve())
        return
    try:
        place.hardlink_to(file)
    except OSError:
        sync(Path(shutil.copy2(file, place)))


def _link(place: Path, target: Path, draft: Path) -> None:
    draft.symlink_to(target)
    draft.replace(place)
