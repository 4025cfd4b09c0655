"""Reads and writes the manifest and other JSON files, with checksums and durably."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from metaopt.checkpoint.location import Location
from metaopt.errors import CheckpointError

FORMAT = "metaopt checkpoint"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
SUMMARY = "summary.json.gz"
INDEX = "index.json.gz"
MAX_JSON_BYTES = 256 << 20
DATA_FOLDER = re.compile("data-[0-9a-f]{16}")


class Damaged(CheckpointError):
    """A file is missing or is not what was written. An older checkpoint may still be good."""


class Missing(Damaged):
    pass


@contextlib.contextmanager
def reading(path: Location) -> Iterator[None]:
    """Whatever goes wrong with what `path` holds becomes an error that names it."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise Missing(f"{path} is missing.") from None
    except OSError as error:  # The file may be fine, so this is not reported as damage.
        raise CheckpointError(f"{path} can't be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise Damaged(f"{path} is damaged: {error!r:.200}") from error


@contextlib.contextmanager
def writing(path: Location) -> Iterator[None]:
    """A failure to write becomes an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path} can't be written: {error.strerror or error}.") from error


def pack(content: Any) -> bytes:
    """Compressed, since the names of an adapter's tensors can take more room than their values."""
    return gzip.compress(json.dumps(content, allow_nan=False).encode(), compresslevel=6, mtime=0)


def unpack(data: bytes) -> Any:
    text = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        try:
            while chunk := file.read(1 << 16):
                if text.tell() + text.write(chunk) > MAX_JSON_BYTES:
                    raise ValueError(f"It unpacks to more than {MAX_JSON_BYTES:,} bytes.")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(error) from None
    return json.loads(text.getvalue())


def write_json(path: Location, content: Any) -> int:
    """Returns the file's checksum."""
    path.write([data := pack(content)])
    return zlib.crc32(data)


def read_json(path: Location, checksum: int | None = None) -> Any:
    with reading(path):
        if len(data := path.read(0, MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
            raise Damaged(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes.")
        if checksum is not None and zlib.crc32(data) != checksum:
            raise Damaged(f"{path} is damaged: its checksum is wrong.")
        return unpack(data) if path.name.endswith(".gz") else json.loads(data)


def commit_manifest(folder: Location, content: dict[str, Any]) -> None:
    """The one step that turns written data into the folder's checkpoint."""
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, **content}
    text = json.dumps({**manifest, "crc32": _checksum(manifest)})
    (folder / MANIFEST).replace(text.encode(), draft=folder / content["data"] / MANIFEST)


def read_manifest(folder: Location) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = read_json(path)
    except Missing:
        with reading(folder):
            if ".metadata" not in folder.entries():
                raise
        raise CheckpointError(
            f"{folder / '.metadata'} is another tool's checkpoint, not metaopt's."
        ) from None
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
