"""Tells metaopt's files from other people's, and removes only its own."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

from metaopt.checkpoint.files import DATA_FOLDER, FORMAT, MANIFEST, Damaged, read_manifest
from metaopt.errors import CheckpointError

LOCK = ".metaopt.lock"

_DATA_ENTRY = re.compile(rf"rank-\d+|{re.escape(MANIFEST)}")
_MANIFEST_START = json.dumps({"format": FORMAT}).removesuffix("}").encode()


def data_folders(folder: Path) -> list[Path]:
    """The folders in `folder` that a save made, judged by their names and their contents."""
    return [
        data
        for data in folder.glob("data-*")
        if DATA_FOLDER.fullmatch(data.name)
        and data.is_dir()
        and not data.is_symlink()
        and all(map(_DATA_ENTRY.fullmatch, os.listdir(data)))
    ]


def is_ours(folder: Path) -> bool:
    """Whether metaopt has saved to `folder` or has begun to, whatever has happened to it since."""
    return bool(data_folders(folder)) or (folder / LOCK).exists() or _has_our_manifest(folder)


def was_committed(folder: Path) -> bool:
    """Whether a save to `folder` got to its end, even if the manifest has been lost since."""
    # A save starts with an empty manifest in its data folder, and ends by moving that one out.
    return (folder / MANIFEST).exists() or any(
        os.listdir(data) and not (data / MANIFEST).exists() for data in data_folders(folder)
    )


def require_replaceable(folder: Path) -> None:
    """A damaged manifest may be replaced, but not someone else's or a newer metaopt's."""
    if not os.path.lexists(folder / MANIFEST):
        return
    try:
        read_manifest(folder)
    except Damaged:
        if not is_ours(folder):
            raise CheckpointError(
                f"{folder / MANIFEST} is not the manifest of a metaopt checkpoint, and a save "
                "would overwrite it. Save to another folder."
            ) from None


def remove_data(folder: Path, but: Path | None = None) -> None:
    for data in data_folders(folder):
        if data != but:
            shutil.rmtree(data, ignore_errors=True)


def remove_checkpoint(folder: Path) -> None:
    """Remove what a save wrote in `folder`, and the folder too if nothing else is in it."""
    with contextlib.suppress(OSError):
        if _has_our_manifest(folder):
            (folder / MANIFEST).unlink()  # First, so that the checkpoint never looks damaged.
        remove_data(folder)
        (folder / LOCK).unlink(missing_ok=True)
        folder.rmdir()


def _has_our_manifest(folder: Path) -> bool:
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        return file.read(len(_MANIFEST_START)) == _MANIFEST_START
