"""Reads and writes the manifest and other JSON files, with checksums and durably."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metaopt.errors import CheckpointError

FORMAT = "metaopt checkpoint"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MAX_JSON_BYTES = 256 << 20
DATA_FOLDER = re.compile("data-[0-9a-f]{16}")


class Damaged(CheckpointError):
    """A file is missing or is not what was written. An older checkpoint may still be good."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong with what `path` holds becomes an error that names it."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise Damaged(f"{path} is missing.") from None
    except OSError as error:  # The file may be fine, so this is not reported as damage.
        raise CheckpointError(f"{path} can't be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise Damaged(f"{path} is damaged: {error!r:.200}") from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failure to write becomes an error that names `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save turns the first into the second.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        reason = getattr(cause, "strerror", None) or cause
        raise CheckpointError(f"{path} can't be written: {reason}.") from error


def write_json(path: Path, content: Any) -> int:
    """Returns the file's checksum."""
    data = json.dumps(content, allow_nan=False).encode()
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return zlib.crc32(data)


def read_json(path: Path, checksum: int | None = None) -> Any:
    with reading(path):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise Damaged(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes.")
        data = path.read_bytes()
        if checksum is not None and zlib.crc32(data) != checksum:
            raise Damaged(f"{path} is damaged: its checksum is wrong.")
        return json.loads(data)


def sync(path: Path) -> None:
    """A new name is durable only once the folder that holds it is synced too."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_manifest(folder: Path, content: dict[str, Any]) -> None:
    """The one step that turns written data into the folder's checkpoint."""
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, **content}
    draft = folder / content["data"] / MANIFEST
    write_json(draft, {**manifest, "crc32": _checksum(manifest)})
    for path in (draft.parent, folder, folder.resolve().parent):
        with contextlib.suppress(PermissionError):  # We may not be allowed to open the parent.
            sync(path)
    draft.replace(folder / MANIFEST)
    sync(folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if (folder / ".metadata").exists() and not path.exists():
        raise CheckpointError(
            f"{folder / '.metadata'} is another tool's checkpoint, not metaopt's."
        )
    manifest = read_json(path)
    if not (
        isinstance(manifest, dict) and {"format", "crc32"} & manifest.keys() and "data" in manifest
    ):
        raise CheckpointError(f"{path} is not the manifest of a metaopt checkpoint.")
    with reading(path):
        if manifest.pop("crc32") != _checksum(manifest):
            raise Damaged(f"{path} is damaged: its checksum is wrong.")
        if manifest["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has version {manifest['version']}, but this metaopt reads up to "
                f"{FORMAT_VERSION}. Upgrade metaopt."
            )
        if not DATA_FOLDER.fullmatch(manifest["data"]):
            raise Damaged(f"{path} points outside its folder.")
    return dict(manifest)


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
