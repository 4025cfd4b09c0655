"""Writes a checkpoint beside the folder's old one, and switches to it in one step."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from metaopt.checkpoint import files
from metaopt.checkpoint.snapshot import Snapshot
from metaopt.checkpoint.storage import write_tensors
from metaopt.cluster import Cluster, init
from metaopt.comm.agreement import together
from metaopt.comm.group import Group
from metaopt.errors import CheckpointError, StrategyWarning
from metaopt.runtime.optimizer import ComposedOptimizer


def save(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: ComposedOptimizer,
    extra: Any = None,
    *,
    blocking: bool = True,
) -> Future[None] | None:
    """Collective. Save everything that the run needs to go on, between any two micro-batches.

    All ranks must see the same `folder`. A checkpoint that is there stays until the new one is
    whole and on the disk. `extra` holds JSON values and tensors.

    With `blocking=False` it takes a copy and returns a `Future`. A failure is raised by its
    `result()`, and by the next `save` or `load`.
    """
    return save_then(Path(folder), model, optimizer, extra, blocking, lambda: None)


def save_then(
    folder: Path,
    model: nn.Module,
    optimizer: ComposedOptimizer,
    extra: Any,
    blocking: bool,
    tidy: Callable[[], None],
) -> Future[None] | None:
    """`save`, after which rank 0 calls `tidy`."""
    cluster = init()
    writer = writer_of(cluster)
    writer.finish()
    facts = {"the checkpoint's folder": str(folder), "blocking": str(blocking)}
    with together(cluster._everyone, facts), torch.no_grad(), cluster._replay.paused():
        require_composed(model, optimizer, "save")
        optimizer._catch_up()
        snapshot = Snapshot(model, optimizer, extra, copy=not blocking)
        facts |= {key: str(snapshot.summary[key]) for key in ("windows", "micro_batches")}
    if blocking:
        _write(folder, snapshot, writer.group, tidy)
        return None
    return writer.start(lambda: _write(folder.absolute(), snapshot, writer.group, tidy))


def require_composed(model: nn.Module, optimizer: object, call: str) -> None:
    if not (isinstance(optimizer, ComposedOptimizer) and optimizer._run.model in model.modules()):
        raise CheckpointError(f"{call} needs a model and an optimizer that came from one compose.")
    optimizer._engine.require_between_micro_batches(call)


class Writer:
    """Runs one save at a time in the background. The interpreter waits for it before it exits."""

    def __init__(self, cluster: Cluster) -> None:
        # Its own group, since training's collectives go on meanwhile.
        self.group = cluster._groups.private([range(cluster.world_size)], torch.device("cpu"))
        self._executor = ThreadPoolExecutor(1, "metaopt-save")
        self._pending: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> Future[None]:
        self._pending = self._executor.submit(work)
        self._pending.add_done_callback(_warn_of_failure)
        return self._pending

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()


_writers: weakref.WeakKeyDictionary[Cluster, Writer] = weakref.WeakKeyDictionary()


def writer_of(cluster: Cluster) -> Writer:
    """Collective."""
    if cluster not in _writers:
        _writers[cluster] = Writer(cluster)
    return _writers[cluster]


def _warn_of_failure(future: Future[None]) -> None:
    if error := future.exception():  # The job may end before anyone asks.
        warnings.warn(f"A background save failed: {error}", StrategyWarning, stacklevel=1)


def _write(folder: Path, snapshot: Snapshot, group: Group, tidy: Callable[[], None]) -> None:
    data = folder / group.gather_objects(f"data-{secrets.token_hex(8)}")[0]
    own = data / f"rank-{group.rank}"
    try:
        with together(group), _writing(own):
            if group.rank == 0:
                _refuse_foreign(folder)
            own.mkdir(parents=True)
            records = write_tensors(own, snapshot.tensors)
            checksum = files.write_json(own / "index.json", {**snapshot.index, "records": records})
            files.sync(own)
    except CheckpointError:
        shutil.rmtree(own, ignore_errors=True)  # On a full disk, the room is needed.
        with contextlib.suppress(OSError):
            data.rmdir()
        raise

    checksums = group.gather_objects(checksum)
    with together(group), _writing(folder / files.MANIFEST):
        if group.rank == 0:
            for rank in range(group.size):
                if not (data / f"rank-{rank}" / "index.json").exists():
                    raise CheckpointError(
                        f"Rank 0 can't see what rank {rank} wrote in {data}. All ranks must share "
                        "the folder."
                    )
            files.commit_manifest(
                folder, {"data": data.name, "indices": checksums, **snapshot.summary}
            )
            for old in folder.iterdir():
                if files.DATA_FOLDER.fullmatch(old.name) and old != data:
                    shutil.rmtree(old, ignore_errors=True)
            tidy()


def _refuse_foreign(folder: Path) -> None:
    """A damaged checkpoint may be replaced, but not another tool's or a newer metaopt's."""
    if (folder / files.MANIFEST).exists():
        with contextlib.suppress(files.Damaged):
            files.read_manifest(folder)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save turns the first into the second.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        reason = getattr(cause, "strerror", None) or cause
        raise CheckpointError(f"{path} can't be written: {reason}.") from error
