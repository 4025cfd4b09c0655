"""A file or a folder of checkpoints, and the few operations that every store offers."""

from __future__ import annotations

import abc
import contextlib
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self

from metaopt.runtime import durability

Bytes = bytes | bytearray | memoryview
Entries = dict[str, Literal["file", "folder", "link"]]
"""What a folder holds, by name. A link is a symbolic link to a folder."""


class Location(abc.ABC):
    """Its methods raise `FileNotFoundError` only if the store has said that there is no file."""

    file_bytes: ClassVar[int]
    """The size at which a rank's tensors go on in another file."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    def connect(self) -> None:
        """Load what the store needs."""

    @abc.abstractmethod
    def entries(self) -> Entries:
        """As of now. A folder that does not exist has none."""

    @abc.abstractmethod
    def read(self, start: int, length: int) -> bytes:
        """There are fewer bytes where the file ends."""

    @abc.abstractmethod
    def write(self, chunks: Iterable[Bytes]) -> None:
        """The bytes are durable when this returns."""

    @abc.abstractmethod
    def replace(self, content: bytes, draft: Self) -> None:
        """Change this file in one durable step. The file `draft` is gone afterwards."""

    @abc.abstractmethod
    def make_folder(self) -> None:
        """With its parents, unless it exists."""

    def sync(self) -> None:
        """Make the names in this folder durable."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove a file, if it exists."""

    @abc.abstractmethod
    def remove_folder(self) -> None:
        """It must be empty."""

    @abc.abstractmethod
    def remove_tree(self) -> None:
        """Remove a folder with all that is in it, as far as that is allowed."""


@dataclass(frozen=True)
class Local(Location):
    """In a file system that this host has mounted."""

    path: Path
    file_bytes = 1 << 30

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    def __truediv__(self, name: str) -> Local:
        return Local(self.path / name)

    def entries(self) -> Entries:
        try:
            with os.scandir(self.path) as found:
                return {
                    e.name: ("link" if e.is_symlink() else "folder") if os.path.isdir(e) else "file"
                    for e in found
                }
        except FileNotFoundError:
            return {}

    def read(self, start: int, length: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(min(length, os.fstat(file.fileno()).st_size))

    def write(self, chunks: Iterable[Bytes]) -> None:
        with self.path.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def replace(self, content: bytes, draft: Local) -> None:
        draft.write([content])
        folder = self.path.parent
        for path in (draft.path.parent, folder, folder.resolve().parent):
            with contextlib.suppress(PermissionError):  # We may not be allowed to open the parent.
                Local(path).sync()
        draft.path.replace(self.path)
        Local(folder).sync()

    def make_folder(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    def sync(self) -> None:
        durability.sync(self.path)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def remove_folder(self) -> None:
        self.path.rmdir()

    def remove_tree(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
