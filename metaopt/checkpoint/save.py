"""Writes a checkpoint beside the folder's old one, and switches to it in one step."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from metaopt.checkpoint import files
from metaopt.checkpoint.background import BackgroundSave
from metaopt.checkpoint.directory import compile_directory
from metaopt.checkpoint.location import Location
from metaopt.checkpoint.ownership import Folder
from metaopt.checkpoint.paths import label_of, locate
from metaopt.checkpoint.remote import Unreachable
from metaopt.checkpoint.snapshot import Snapshot
from metaopt.cluster import Cluster, init
from metaopt.comm.agreement import together
from metaopt.errors import CheckpointError, StrategyWarning
from metaopt.runtime.optimizer import ComposedOptimizer

_left_out_by: weakref.WeakKeyDictionary[ComposedOptimizer, dict[str, str]]
_left_out_by = weakref.WeakKeyDictionary()
"""The checksums in a run's latest save."""


def save(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: ComposedOptimizer,
    extra: Any = None,
    *,
    blocking: bool = True,
    frozen: bool = True,
) -> Future[None] | None:
    """Collective. Save everything that the run needs to go on, between any two micro-batches.

    `folder` is a path or an fsspec URL, such as `s3://bucket/run`, that all ranks share. A
    checkpoint that is there stays until the new one is complete and durable. `extra` holds JSON
    values and tensors.

    With `blocking=False` it takes a copy and returns a `Future`. A failure is raised by its
    `result()`, and by the next `save` or `load`. If none of them has raised it, the process exits
    with status 1.

    With `frozen=False` it leaves out frozen parameters that were never trained, such as the base
    model under an adapter. `load` then checks that the model has the same values in them.
    """
    cluster = init()
    with together(cluster._everyone):
        location = locate(folder, patience_of(cluster))
    if not is_writer(optimizer, cluster):
        return nothing_to_save(blocking)
    return save_then(
        location, label_of(folder), model, optimizer, extra, blocking, frozen, lambda: None
    )


def save_then(
    folder: Location,
    name: str,
    model: nn.Module,
    optimizer: ComposedOptimizer,
    extra: Any,
    blocking: bool,
    frozen: bool,
    cleanup: Callable[[], None],
) -> Future[None] | None:
    """`save`, after which rank 0 calls `cleanup`.

    The ranks must agree on `name`. They need not on `folder`, since hosts may mount it elsewhere.
    """
    cluster = init()
    writer = writer_of(cluster)
    writer.finish()
    facts = {"the checkpoint's folder": name, "blocking": str(blocking), "frozen": str(frozen)}
    with together(cluster._everyone):
        require_composed(model, optimizer, "save")
        optimizer._catch_up()
        folder.connect()
    with together(cluster._everyone, facts), torch.no_grad(), cluster._replay.paused():
        optimizer._require_agreement()
        snapshot = Snapshot(model, optimizer._state, extra, copy=not blocking, frozen=frozen)
        facts |= {key: str(snapshot.summary[key]) for key in ("windows", "micro_batches")}
        facts["the number of parameters to leave out"] = str(
            sum("checked_as" in each for each in snapshot.summary["parameters"].values())
        )
    if checksums := snapshot.add_checksums():
        _warn_of_changes(optimizer, checksums)
    if blocking:
        _write(folder, snapshot, writer, cleanup)
        return None
    return writer.start(lambda: _write(folder, snapshot, writer, cleanup))


def is_writer(optimizer: object, cluster: Cluster) -> bool:
    """Collective. Under `elastic` the lowest live replica writes, in the name of all."""
    if not isinstance(optimizer, ComposedOptimizer) or optimizer._job.membership is None:
        return True
    writer_of(cluster).job = optimizer._job.membership.job
    return optimizer._job.membership.is_lowest()


def nothing_to_save(blocking: bool) -> Future[None] | None:
    done: Future[None] = Future()
    done.set_result(None)
    return None if blocking else done


def patience_of(cluster: Cluster) -> float:
    return cluster._timeout.total_seconds()


def require_composed(model: nn.Module, optimizer: object, call: str) -> None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if not (isinstance(optimizer, ComposedOptimizer) and optimizer._job.table.model in modules):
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
        # At exit, Python closes all thread pools before it waits for ours, but the drivers of
        # stores need them. Only this private hook runs earlier.
        with contextlib.suppress(RuntimeError):  # This is a save from an exit handler.
            threading._register_atexit(self._executor.shutdown)  # type: ignore[attr-defined]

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


def _warn_of_changes(optimizer: ComposedOptimizer, checksums: dict[str, str]) -> None:
    before, _left_out_by[optimizer] = _left_out_by.get(optimizer, {}), checksums
    if changed := [name for name, now in checksums.items() if before.get(name, now) != now]:
        warnings.warn(
            f"{changed[0]} is frozen, but has changed since the last save. frozen=False leaves it "
            "out, so this checkpoint loads only into a model with its new values. Save with "
            "frozen=True.",
            StrategyWarning,
            stacklevel=4,
        )


def _write(
    folder: Location, snapshot: Snapshot, writer: Writer, cleanup: Callable[[], None]
) -> None:
    group = writer.group
    data = folder / group.gather_objects(f"data-{secrets.token_hex(8)}")[0]
    own = data / f"rank-{group.rank}"
    try:
        with together(group), files.writing(folder):
            if group.rank == 0:
                (earlier := Folder(folder)).require_replaceable()
                data.make_folder()
                (data / files.MANIFEST).write([])  # It marks the data as not yet committed.
        with together(group), files.writing(own):
            report = snapshot.write(own)
        reports = group.gather_objects_on_first(report)
        with together(group), files.writing(data):
            if group.rank == 0:
                summary = _write_summary(data, snapshot.summary, reports)
    except Unreachable:
        raise
    except CheckpointError:
        with contextlib.suppress(Unreachable):
            data.remove_tree()  # On a full disk, the space is needed.
        raise

    with together(group), files.writing(folder / files.MANIFEST):
        if group.rank == 0:
            files.commit_manifest(
                folder, {"data": data.name, "summary": summary, "job": writer.job}
            )
            with contextlib.suppress(Unreachable):  # The next save removes what this one can't.
                earlier.remove_data()
                cleanup()


def _write_summary(data: Location, common: dict[str, Any], reports: list[dict[str, Any]]) -> int:
    """Returns its checksum."""
    entries, readers = data.entries(), common["readers"]
    for rank in range(len(reports)):
        # A network file system may show an older listing, but it asks for a name that is new to it.
        if (name := f"rank-{rank}") not in entries and files.INDEX not in (data / name).entries():
            raise CheckpointError(
                f"Rank 0 can't see what rank {rank} wrote in {data}. All ranks must share the "
                "folder or the store."
            )
    summary = common | {
        "indices": [report["index"] for report in reports],
        "directory": compile_directory(reports, common["replicas"], readers),
        "of_readers": {
            key: {rank: reports[rank]["for_all"][key] for rank in readers}
            for key in reports[0]["for_all"]
        },
    }
    return files.write_json(data / files.SUMMARY, summary)
