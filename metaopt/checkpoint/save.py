"""Writes a checkpoint beside the folder's old one, and switches to it in one step."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import nn

from metaopt.checkpoint import files
from metaopt.checkpoint.background import BackgroundSave
from metaopt.checkpoint.directory import compile_directory
from metaopt.checkpoint.location import Location
from metaopt.checkpoint.ownership import Folder
from metaopt.checkpoint.paths import label_of, locate
from metaopt.checkpoint.remote import Unreachable
from metaopt.checkpoint.replicas import Manifest, ReplicasSave
from metaopt.checkpoint.snapshot import Snapshot
from metaopt.cluster import Cluster, init
from metaopt.comm.agreement import together
from metaopt.comm.faults import LostContact
from metaopt.elastic.standing import Superseded
from metaopt.errors import CheckpointError
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of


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
    `result()`, or else by the next `load`, or by the next `save` once that has been made. If none
    of them has raised it, the process exits with status 1.

    With `frozen=False` it leaves out frozen parameters that have never changed, such as the base
    model under an adapter. `load` then checks that the model has the same values in them.
    """
    cluster = init()
    with together(cluster.everyone):
        location = locate(folder, patience_of(cluster))
    with writer_of(cluster).after_last_save():
        if not is_writer(optimizer, cluster):
            return nothing_to_save(blocking)
        target = Target(location, label_of(folder), lambda: _readable_manifest(location))
        return save_to(target, model, optimizer, extra, blocking, frozen)


class Target(NamedTuple):
    folder: Location
    name: str
    """The ranks must agree on it. They need not on `folder`, since hosts may mount it elsewhere."""
    newest: Callable[[], Manifest | None]
    """Finds the checkpoint that this one will supersede."""
    cleanup: Callable[[], None] = lambda: None
    """Rank 0 calls it after the save."""


def save_to(
    target: Target,
    model: nn.Module,
    optimizer: ComposedOptimizer,
    extra: Any,
    blocking: bool,
    frozen: bool,
) -> Future[None] | None:
    """Collective. No earlier save may be under way."""
    cluster = init()
    everyone, writer = cluster.everyone, writer_of(cluster)
    facts = {"the checkpoint's folder": target.name}
    with together(everyone, facts | {"blocking": str(blocking), "frozen": str(frozen)}):
        require_composed(model, optimizer, "save")
        driver = driver_of(optimizer)
        driver.catch_up()
        target.folder.connect()
    with together(everyone, facts), driver.job.using_shards(), cluster.replay.paused():
        driver.require_agreement()
        unchanged = None if frozen else driver.frozen_values.unchanged(everyone)
        snapshot = Snapshot(model, driver.state, extra, copy=not blocking, unchanged=unchanged)
        facts |= {key: str(snapshot.summary[key]) for key in ("windows", "micro_batches")}
        facts["the number of parameters to leave out"] = str(
            sum("checked_as" in each for each in snapshot.summary["parameters"].values())
        )
    with torch.no_grad():
        snapshot.add_checksums()
        snapshot.add_open_window()
    job = driver.job
    replicas = ReplicasSave(job, target.folder, target.newest) if job.membership else None
    # A background save shows none, since the script's own output goes on meanwhile.
    shows_progress = blocking and cluster.is_main and everyone.has_real_peers
    write = functools.partial(_write, target, snapshot, writer, replicas, shows_progress)
    pending = write() if blocking else writer.start(write)
    with together(everyone):
        cluster.samplers.require_exact_positions()
    return pending


def is_writer(optimizer: object, cluster: Cluster) -> bool:
    """Collective. Under `elastic` the lowest live replica writes, in the name of all."""
    job = driver_of(optimizer).job if isinstance(optimizer, ComposedOptimizer) else None
    if job is None or (membership := job.membership) is None:
        return True
    writer_of(cluster).job = membership.standing.job
    return membership.is_lowest()


def nothing_to_save(blocking: bool) -> Future[None] | None:
    done: Future[None] = Future()
    done.set_result(None)
    return None if blocking else done


def patience_of(cluster: Cluster) -> float:
    return cluster.timeout.total_seconds()


def require_composed(model: nn.Module, optimizer: object, call: str) -> None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if not (
        isinstance(optimizer, ComposedOptimizer) and driver_of(optimizer).job.table.model in modules
    ):
        raise CheckpointError(f"{call} needs a model and an optimizer that came from one compose.")
    driver_of(optimizer).job.window.require_between_micro_batches(call)


class Writer:
    """Runs one save at a time in the background. The interpreter waits for it before it exits."""

    def __init__(self, cluster: Cluster) -> None:
        # Its own group, since training's collectives go on meanwhile.
        self.group = cluster.process_groups.private(
            [range(cluster.world_size)], torch.device("cpu")
        )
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
        """Collective. Wait for the last save, and raise its failure unless the script has it."""
        with self.after_last_save():
            pass

    @contextlib.contextmanager
    def after_last_save(self) -> Iterator[None]:
        """Like `finish`, but it raises at the end, so that a failure does not cost another save."""
        pending, self._pending, failure = self._pending, None, None
        if pending is not None:
            was_handled, failure = pending.is_handled, pending.exception()
            if isinstance(failure, LostContact):
                raise failure
            if failure is not None and self.group.largest([was_handled])[0]:
                failure = None
        yield
        if failure is not None:
            failure.add_note("This is the failure of an earlier save, with blocking=False.")
            raise failure


_writers: weakref.WeakKeyDictionary[Cluster, Writer] = weakref.WeakKeyDictionary()


def writer_of(cluster: Cluster) -> Writer:
    """Collective."""
    if cluster not in _writers:
        _writers[cluster] = Writer(cluster)
    return _writers[cluster]


def _readable_manifest(folder: Location) -> Manifest | None:
    with contextlib.suppress(files.Damaged):
        return files.read_manifest(folder)
    return None


def _write(
    target: Target,
    snapshot: Snapshot,
    writer: Writer,
    replicas: ReplicasSave | None,
    shows_progress: bool,
) -> None:
    group, folder = writer.group, target.folder
    data = folder / group.gather_objects(f"data-{secrets.token_hex(8)}")[0]
    own = data / f"rank-{group.rank}"

    def require_wanted() -> None:
        if replicas is not None:
            with together(group):
                if group.rank == 0:
                    replicas.check()

    with contextlib.suppress(Superseded):
        require_wanted()
        try:
            with together(group), files.writing(folder):
                if group.rank == 0:
                    (earlier := Folder(folder)).require_replaceable()
                    data.make_folder()
                    (data / files.MANIFEST).write([])  # It marks the data as not yet committed.
            with together(group), files.writing(own):
                report = snapshot.write(own, shows_progress)
            reports = group.gather_objects_on_first(report)
            with together(group), files.writing(data):
                if group.rank == 0:
                    summary = _write_summary(data, snapshot.summary, reports)
            require_wanted()
        except Unreachable:
            raise
        except CheckpointError:
            with contextlib.suppress(Unreachable):
                data.remove_tree()  # On a full disk, the space is needed.
            require_wanted()  # A replica that has overtaken this one may have removed its data.
            raise

        try:
            with together(group), files.writing(folder / files.MANIFEST):
                if group.rank == 0:
                    content = {"data": data.name, "summary": summary, "job": writer.job}
                    content |= {"standing": replicas.standing} if replicas else {}
                    files.commit_manifest(folder, content)
                    with contextlib.suppress(Unreachable):  # The next save removes what is left.
                        earlier.remove_data()
                        target.cleanup()
        except CheckpointError:
            require_wanted()
            raise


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
