"""Replaces the export in a folder, so that old and new files never load together."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from metaopt.errors import CheckpointError
from metaopt.export.shards import INDEX, SHARD, SINGLE

_STAGING = ".metaopt-export-"
_ENTRY_POINTS = (SINGLE, INDEX, "adapter_model.safetensors")
"""Loaders start from one of these, and fail without it."""


class StagedFolder:
    """A context in which files are written to `staging`, from where `commit` moves them.

    A commit or a failure removes `staging` at once. Other ranks return as soon as they hear of
    either, and may then list or copy the folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / f"{_STAGING}{secrets.token_hex(8)}"

    def __enter__(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for abandoned in self.path.glob(_STAGING + "[0-9a-f]" * 16):
            shutil.rmtree(abandoned)
        self.staging.mkdir()

    def __exit__(self, *_: object) -> None:
        self._remove_staging()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A failure to write becomes an error that names the folder."""
        try:
            yield
        except Exception as error:
            self._remove_staging()
            if not isinstance(error, OSError | SafetensorError):
                raise
            raise CheckpointError(f"The model can't be exported to {self.path}: {error}") from error

    def commit(self) -> None:
        """The old entry points go first and the new ones come last. In between, nothing loads."""
        new = [path.relative_to(self.staging) for path in self.staging.rglob("*") if path.is_file()]
        for name in new:
            _sync(self.staging / name)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if (self.path / name).is_dir():
                raise IsADirectoryError(f"{name} is a folder.")
        entry_points = [name for name in new if name.name in _ENTRY_POINTS]
        old = [self.path / name for name in entry_points]
        if {Path(SINGLE), Path(INDEX)} & set(entry_points):  # An adapter leaves a model in place.
            shards = [path for path in self.path.iterdir() if re.fullmatch(SHARD, path.name)]
            old += [self.path / SINGLE, self.path / INDEX, *shards]
        folders = {(self.path / name).parent for name in new}

        for path in old:
            path.unlink(missing_ok=True)
        for names in ([name for name in new if name not in entry_points], entry_points):
            for folder in folders:  # So that the order holds through a loss of power too.
                _sync(folder)
            for name in names:
                (self.staging / name).replace(self.path / name)
        for folder in folders:
            _sync(folder)
        self._remove_staging()

    def _remove_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
