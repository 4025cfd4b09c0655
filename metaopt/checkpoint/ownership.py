"""Tells metaopt's files from other people's, and removes only its own."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator

from metaopt.checkpoint.files import DATA_FOLDER, FORMAT, MANIFEST, SUMMARY, Damaged, read_manifest
from metaopt.checkpoint.location import Entries, Location
from metaopt.errors import CheckpointError

LOCK = ".metaopt.lock"

_DATA_ENTRY = re.compile(rf"rank-\d+|{re.escape(MANIFEST)}|{re.escape(SUMMARY)}")
_MANIFEST_START = json.dumps({"format": FORMAT}).removesuffix("}").encode()


class Folder:
    """A folder that may hold a checkpoint, as one listing shows it."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._entries = location.entries()
        self.has_manifest = MANIFEST in self._entries

    def is_ours(self) -> bool:
        """Whether metaopt has saved here or has begun to, whatever has happened since."""
        return LOCK in self._entries or any(self._data()) or self._has_our_manifest()

    def was_committed(self) -> bool:
        """Whether a save got to its end, even if the manifest has been lost since."""
        # A save starts with an empty manifest in its data folder, and ends by removing that one.
        return self.has_manifest or any(
            names and MANIFEST not in names for _, names in self._data()
        )

    def require_replaceable(self) -> None:
        """A damaged manifest may be replaced, but not someone else's or a newer metaopt's."""
        if not self.has_manifest:
            return
        try:
            read_manifest(self.location)
        except Damaged:
            if not self.is_ours():
                raise CheckpointError(
                    f"{self.location / MANIFEST} is not the manifest of a metaopt checkpoint, and "
                    "a save would overwrite it. Save to another folder."
                ) from None

    def remove_data(self) -> None:
        for data, _ in self._data():
            data.remove_tree()

    def remove_checkpoint(self) -> None:
        """Remove what a save wrote here, and the folder too if nothing else is in it."""
        with contextlib.suppress(OSError):
            if self._has_our_manifest():
                (self.location / MANIFEST).remove()  # First, so that it never looks damaged.
            self.remove_data()
            if LOCK in self._entries:
                (self.location / LOCK).remove()
            if not self.location.entries():
                self.location.remove_folder()

    def _data(self) -> Iterator[tuple[Location, Entries]]:
        """The folders that a save made, judged by their names and their contents."""
        for name, kind in self._entries.items():
            if kind == "folder" and DATA_FOLDER.fullmatch(name):
                entries = (data := self.location / name).entries()
                if all(map(_DATA_ENTRY.fullmatch, entries)):
                    yield data, entries

    def _has_our_manifest(self) -> bool:
        if self._entries.get(MANIFEST) == "file":
            with contextlib.suppress(FileNotFoundError):
                return (self.location / MANIFEST).read(0, len(_MANIFEST_START)) == _MANIFEST_START
        return False
