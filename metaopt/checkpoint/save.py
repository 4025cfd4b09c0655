"""Writes a checkpoint beside the folder's old one, and switches to it in one step."""

from __future__ import annotations

import os
import secrets
import shutil
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from metaopt.checkpoint import files, ownership
from metaopt.checkpoint.background import BackgroundSave
from metaopt.checkpoint.paths import local_path
from metaopt.checkpoint.snapshot import Snapshot
from metaopt.checkpoint.storage import write_tensors
from metaopt.cluster import Cluster, init
from metaopt.comm.agreement import together
from metaopt.errors import CheckpointError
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
    complete and on the disk. `extra` holds JSON values and tensors.

    With `blocking=False` it takes a copy and returns a `Future`. A failure is raised by its
    `result()`, and by the next `save` or `load`. If none of them has raised it, the process exits
    with status 1.
    """
    with together(init()._everyone):
        path = local_path(folder)
    return save_then(path, str(Path(folder)), model, optimizer, extra, blocking, lambda: None)


def save_then(
    folder: Path,
    name: str,
    model: nn.Module,
    optimizer: ComposedOptimizer,
    extra: Any,
    blocking: bool,
    cleanup: Callable[[], None],
) -> Future[None] | None:
    """`save`, after which rank 0 calls `cleanup`.

    The ranks must agree on `name`. They need not on `folder`, since hosts may mount it elsewhere.
    """
    cluster = init()
    writer = writer_of(cluster)
    writer.finish()
    facts = {"the checkpoint's folder": name, "blocking": str(blocking)}
    with together(cluster._everyone):
        require_composed(model, optimizer, "save")
        optimizer._catch_up()
    with together(cluster._everyone, facts), torch.no_grad(), cluster._replay.paused():
        optimizer._require_agreement()
        snapshot = Snapshot(model, optimizer._state, extra, copy=not blocking)
        facts |= {key: str(snapshot.summary[key]) for key in ("windows", "micro_batches")}
    if blocking:
        _write(folder, snapshot, writer, cleanup)
        return None
    return writer.start(lambda: _write(folder, snapshot, writer, cleanup))


def require_composed(model: nn.Module, optimizer: object, call: str) -> None:
    if not (
        isinstance(optimizer, ComposedOptimizer) and optimizer._job.table.model in model.modules()
    ):
        raise CheckpointError(f"{call} needs a model and an optimizer that came from one compose.")
    optimizer._window.require_between_micro_batches(call)


class Writer:
    """Runs one save at a time in the background. The interpreter waits for it before it exits."""

    def __init__(self, cluster: Cluster) -> None:
        # Its own group, since training's collectives go on meanwhile.
        self.group = cluster._groups.private([range(cluster.world_size)], torch.device("cpu"))
        self.job = secrets.token_hex(8)
        """Rank 0's goes into each manifest, to tell this job's checkpoints from another's."""
        self._executor = ThreadPoolExecutor(1, "metaopt-save")
        self._pending: BackgroundSave | None = None

    def start(self, work: Callable[[], None]) -> Future[None]:
        pending = BackgroundSave()
        self._executor.submit(pending.run, work)
        self._pending = pending
        return pending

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


def _write(folder: Path, snapshot: Snapshot, writer: Writer, cleanup: Callable[[], None]) -> None:
    group = writer.group
    data = folder / group.gather_objects(f"data-{secrets.token_hex(8)}")[0]
    own = data / f"rank-{group.rank}"
    try:
        with together(group), files.writing(folder):
            if group.rank == 0:
                ownership.require_replaceable(folder)
                data.mkdir(parents=True)
                (data / files.MANIFEST).touch()  # It marks the data as not yet committed.
        with together(group), files.writing(own):
            own.mkdir(parents=True)
            records = write_tensors(own, snapshot.tensors)
            checksum = files.write_json(own / "index.json", {**snapshot.index, "records": records})
            files.sync(own)
    except CheckpointError:
        shutil.rmtree(data, ignore_errors=True)  # On a full disk, the space is needed.
        raise

    checksums = group.gather_objects(checksum)
    with together(group), files.writing(folder / files.MANIFEST):
        if group.rank == 0:
            for rank in range(group.size):
                if not (data / f"rank-{rank}" / "index.json").exists():
                    raise CheckpointError(
                        f"Rank 0 can't see what rank {rank} wrote in {data}. All ranks must share "
                        "the folder."
                    )
            content = {"data": data.name, "indices": checksums, "job": writer.job}
            files.commit_manifest(folder, content | snapshot.summary)
            ownership.remove_data(folder, but=data)
            cleanup()
