"""A location behind an fsspec URL.

An object store has no folders and no rename, but it replaces an object in one step. Each object is
written by one request of bounded size, so every request can have a time limit, and a killed job
leaves no unfinished upload behind.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec

from metaopt.checkpoint.location import Bytes, Entries, Location
from metaopt.errors import CheckpointError

_CREDENTIALS = re.compile(r"(?<=:/)/?(?:[^/\s]*:\S*|[^/\s]*)@|\?\S*")
"""A user with a password, which may contain anything, or a query, which may hold a signature."""


class Unreachable(CheckpointError):
    """The store gave no answer that can be used, so nothing is known about what it holds."""


class _Refused(Unreachable):
    """It answered with an error."""


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(lambda found: "" if found[0][0] == "?" else "/***@", text)


@dataclass(frozen=True)
class Store:
    """The driver for a URL. It is loaded on first use, when the ranks can share an error."""

    url: str = field(repr=False)
    timeout: float = field(compare=False)
    """Seconds for one request, with the driver's own retries."""

    def __str__(self) -> str:
        return without_credentials(self.url).rstrip("/")

    @functools.cached_property
    def opened(self) -> tuple[Any, str]:
        """The file system, and the URL's path in it."""
        protocol = self.url.partition("://")[0]
        try:
            driver = fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            is_s3 = protocol in ("s3", "s3a")
            remedy = "Install the extra s3: pip install 'torch-metaopt[s3]'" if is_s3 else error
            raise CheckpointError(f"{self} needs an fsspec driver. {remedy}") from None
        # These drivers would remember listings, and so miss what other ranks and jobs write.
        options = {"use_listings_cache": False} if driver.async_impl else {}
        try:
            system, path = fsspec.url_to_fs(self.url, **options)
        except Exception as error:
            raise Unreachable(f"{self} can't be reached: {self._reason(error)}.") from None
        if glob.has_magic(path):
            raise CheckpointError(f"{self} contains *, ? or [, which fsspec takes for a pattern.")
        return system, path.rstrip("/")

    @property
    def bucket(self) -> str:
        """Empty in a store that has real folders, such as SFTP, where paths start with a slash."""
        return self.opened[1].partition("/")[0]

    def call(self, method: str, *args: Any, requests: int = 1, **options: Any) -> Any:
        """Raises only errors of our own making, since a driver's may quote the credentials."""
        system, timeout = self.opened[0], self.timeout * requests
        if system.async_impl:
            options["timeout"] = timeout
        else:  # Not all of these take the option that turns their cache of listings off.
            system.dircache.clear()
        try:
            return getattr(system, method)(*args, **options)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder") from None
        except PermissionError as error:
            raise PermissionError(errno.EACCES, self._reason(error)) from None
        except fsspec.FSTimeoutError:
            raise Unreachable(f"{self} can't be reached: no answer in {timeout:g} s.") from None
        except Exception as error:
            if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs's 403.
                raise PermissionError(errno.EACCES, self._reason(error)) from None
            kind = _Refused if isinstance(error, OSError) else Unreachable
            raise kind(f"{self} can't be reached: {self._reason(error)}.") from None

    def require_bucket(self) -> None:
        """Drivers report a missing bucket as they report a missing file."""
        try:
            if self.bucket:
                self.call("info", self.bucket)
        except PermissionError:
            pass  # The keys may be good for one prefix only.
        except FileNotFoundError:
            raise Unreachable(
                f"The bucket of {self} does not exist. Check its name and the store's address, "
                "or create it."
            ) from None

    def _reason(self, error: Exception) -> str:
        if _CREDENTIALS.search(self.url):  # The driver may quote any part of them.
            return type(error).__name__
        return f"{type(error).__name__}: {without_credentials(str(error)).rstrip('.')}"


@dataclass(frozen=True)
class Remote(Location):
    store: Store
    parts: tuple[str, ...] = ()
    """The names that lead here from the store's URL."""
    file_bytes = 16 << 20

    def __str__(self) -> str:
        return "/".join([str(self.store), *self.parts])

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    def __truediv__(self, name: str) -> Remote:
        return Remote(self.store, (*self.parts, name))

    @property
    def _path(self) -> str:
        return "/".join([self.store.opened[1], *self.parts])

    def connect(self) -> None:
        _ = self.store.opened

    def entries(self) -> Entries:
        try:
            found = self.store.call("ls", self._path, detail=True)
        except FileNotFoundError:
            self.store.require_bucket()
            return {}
        return {
            path.rpartition("/")[2]: "folder" if entry["type"] == "directory" else "file"
            for entry in found
            # Some tools mark a folder by an object with its name.
            if (path := entry["name"].rstrip("/")) != self._path
        }

    def read(self, start: int, length: int) -> bytes:
        try:
            return bytes(self.store.call("cat_file", self._path, start=start, end=start + length))
        except FileNotFoundError:
            self.store.require_bucket()
            raise
        except _Refused:
            # S3 refuses a range that starts after the end, as in a file that was cut short.
            if self.store.call("info", self._path)["size"] <= start:
                return b""
            raise

    def write(self, chunks: Iterable[Bytes]) -> None:
        self._put("pipe_file", self._path, b"".join(chunks))

    def upload(self, file: Path) -> None:
        """Copy a file of any size to here."""
        requests = 1 + file.stat().st_size // self.file_bytes
        self._put("put_file", str(file), self._path, requests=requests)

    def replace(self, content: bytes, draft: Remote) -> None:
        if self.store.bucket:
            self.write([content])
            with contextlib.suppress(OSError, Unreachable):  # The change has been made.
                draft.remove()
        else:
            draft.write([content])
            self.store.call("mv", draft._path, self._path)

    def make_folder(self) -> None:
        if not self.store.bucket:  # There it would create the bucket.
            self.store.call("makedirs", self._path, exist_ok=True)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.store.call("rm_file", self._path)

    def remove_folder(self) -> None:
        if not self.store.bucket:
            self.store.call("rmdir", self._path)

    def remove_tree(self) -> None:
        with contextlib.suppress(OSError):
            self.store.call("rm", self._path, recursive=True)

    def _put(self, method: str, *args: Any, requests: int = 1) -> None:
        try:
            self.store.call(method, *args, requests=requests)
        except FileNotFoundError:
            self.store.require_bucket()
            raise
