"""A folder of numbered checkpoints."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
import weakref
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

from metaopt.checkpoint.claim import Claim, claim_on
from metaopt.checkpoint.files import Damaged, read_manifest, reading, writing
from metaopt.checkpoint.load import load_from
from metaopt.checkpoint.location import Entries, Local, Location
from metaopt.checkpoint.ownership import Folder
from metaopt.checkpoint.paths import label_of, locate
from metaopt.checkpoint.remote import Unreachable
from metaopt.checkpoint.save import (
    Target,
    is_writer,
    nothing_to_save,
    patience_of,
    require_composed,
    save_to,
    writer_of,
)
from metaopt.cluster import Cluster, init
from metaopt.comm.agreement import together
from metaopt.errors import CheckpointError, StrategyWarning
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of

_claims_of: weakref.WeakKeyDictionary[ComposedOptimizer, set[Claim]] = weakref.WeakKeyDictionary()
"""Keeps a run's claims alive when its script makes a new `Checkpoints` for every call."""


class Checkpoints:
    """Keeps the newest `keep` checkpoints in `root`. One job at a time may save there.

    `root` is a path or an fsspec URL, and `frozen` is as for `metaopt.save`. In a training script:

        checkpoints = metaopt.Checkpoints("run-1")
        extra = checkpoints.resume(model, optimizer)
        ...
        checkpoints.save(model, optimizer, {"best": best})
    """

    def __init__(self, root: str | os.PathLike[str], keep: int = 3, *, frozen: bool = True) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise CheckpointError(f"keep must be a whole number from 1 up, but got {keep!r}.")
        location = locate(root)
        self.root: Path | str = location.path if isinstance(location, Local) else os.fspath(root)
        self.keep = keep
        self._frozen, self._label = frozen, label_of(root)

    def save(
        self,
        model: nn.Module,
        optimizer: ComposedOptimizer,
        extra: Any = None,
        *,
        blocking: bool = True,
    ) -> Future[None] | None:
        """Collective. Like `metaopt.save`. Old checkpoints go only once the new one is complete."""
        cluster = init()
        writer = writer_of(cluster)
        with writer.after_last_save():
            if not is_writer(optimizer, cluster):
                return nothing_to_save(blocking)
            root = locate(self.root, patience_of(cluster))
            with together(cluster.everyone, {"the checkpoint's folder": self._label}):
                require_composed(model, optimizer, "save")
                claim = _keep_alive(claim_on(root), optimizer)
                is_replica = driver_of(optimizer).job.membership is not None
                name = _reserve(root, claim, writer.job, is_replica) if cluster.is_main else ""
            name = cluster.everyone.gather_objects(name)[0]
            prune = functools.partial(self._prune, claim, is_replica)
            target = Target(root / name, name, functools.partial(_newest_manifest, claim), prune)
            return save_to(target, model, optimizer, extra, blocking, self._frozen)

    def resume(self, model: nn.Module, optimizer: ComposedOptimizer) -> Any:
        """Collective. Load the newest good checkpoint, and return its `extra`.

        It returns `None` if the root has no checkpoint. A damaged one is passed over with a
        warning. It is an error if all are damaged, or if the newest good one does not fit.
        """
        cluster = init()
        writer_of(cluster).finish()
        root = locate(self.root, patience_of(cluster))
        # Rank 0's view counts, since a network file system may show the others an older one.
        found: dict[str, bool] = {}
        in_use = False
        with together(cluster.everyone):
            require_composed(model, optimizer, "resume")
            claim = _keep_alive(claim_on(root), optimizer)
            if cluster.is_main:
                with reading(root):
                    is_replica = driver_of(optimizer).job.membership is not None
                    in_use = not is_replica and claim.is_held_by_another()
                    saved = filter(Folder.was_committed, checkpoints_in(root, root.entries()))
                    found = {folder.location.name: folder.has_manifest for folder in saved}
                    claim.newest_seen = max((_number(n) for n in found if found[n]), default=0)
        found, in_use = cluster.everyone.gather_objects((found, in_use))[0]
        if in_use:
            _warn_or_raise(
                optimizer,
                f"Another running job saves to {root}. This one resumes from that job's "
                "state, and can't save there. Give each job a root of its own.",
            )
        elif not found:
            _require_empty_for_all(root, cluster)
        for name, has_manifest in reversed(found.items()):
            if has_manifest:
                try:
                    return load_from(root / name, model, optimizer, weights_only=False)
                except Damaged as error:
                    claim.damaged.add(name)
                    warnings.warn(
                        f"Passing over {root / name}: {error}", StrategyWarning, stacklevel=2
                    )
        if found:
            # A read-only root is not pruned either.
            with together(cluster.everyone), contextlib.suppress(OSError):
                for name in found.keys() if cluster.is_main else ():
                    if _pin_of(name) not in root.entries():
                        (root / _pin_of(name)).write([])
            raise CheckpointError(
                f"No checkpoint in {root} can be read ({', '.join(found)}). If they are still "
                "being copied, start this job again afterwards. To train from the beginning, give "
                "it another root or remove them."
            )
        return None

    def _prune(self, claim: Claim, is_replica: bool) -> None:
        folders = _rotating(claim.root, claim.root.entries())
        names = [folder.location.name for folder, manifest in folders.items() if manifest]
        good = [name for name in names if name not in claim.damaged]
        oldest_kept = _number(good[-self.keep :][0]) if good else 0
        for folder, manifest in folders.items():
            is_abandoned = manifest is None and not is_replica  # Another replica may be writing.
            if is_abandoned or _number(folder.location.name) < oldest_kept:
                folder.remove_checkpoint()


def checkpoints_in(root: Location, entries: Entries) -> list[Folder]:
    """The numbered folders among the root's entries that metaopt has saved to, oldest first."""
    with reading(root):
        names = [name for name, kind in entries.items() if kind != "file" and _number(name) >= 0]
        folders = [Folder(root / name) for name in sorted(names, key=_number)]
        return [folder for folder in folders if folder.is_ours()]


def _keep_alive(claim: Claim, optimizer: ComposedOptimizer) -> Claim:
    _claims_of.setdefault(optimizer, set()).add(claim)
    return claim


def _reserve(root: Location, claim: Claim, job: str, is_replica: bool) -> str:
    """Claim the next folder, unless another job saves here. Returns its name.

    Elastic replicas take no claim, since one that froze with it would keep the others from saving.
    """
    with writing(root):
        root.make_folder()
        entries = root.entries()
        number = max([0, *map(_number, entries)]) + 1
        # The manifests also reveal a job that has ended since, or whose claim we can't see.
        seen = number if claim.newest_seen is None else claim.newest_seen
        newer = {name: kind for name, kind in entries.items() if not 0 <= _number(name) <= seen}
        overtaken = any(each and each.get("job") != job for each in _rotating(root, newer).values())
        if not overtaken and (
            not claim.is_held_by_another() if is_replica else claim.take(_name(number))
        ):
            claim.newest_seen = number
            return _name(number)
    claim.release()
    raise CheckpointError(
        f"Another job saves to {root}, and the two would remove each other's checkpoints. "
        "Give each job a root of its own, or stop the other and start this one again."
    )


def _newest_manifest(claim: Claim) -> dict[str, Any] | None:
    with reading(claim.root):
        folders = _rotating(claim.root, claim.root.entries())
    good = [each for f, each in folders.items() if each and f.location.name not in claim.damaged]
    return good[-1] if good else None


def _require_empty_for_all(root: Location, cluster: Cluster) -> None:
    """Collective. Rank 0 finds nothing, which must not be because it looks in another store."""
    with together(cluster.everyone), reading(root):
        if not cluster.is_main and any(
            f.has_manifest for f in checkpoints_in(root, root.entries())
        ):
            raise CheckpointError(
                f"Rank {cluster.rank} finds checkpoints in {root}, but rank 0 does not. All ranks "
                "must share the folder or the store."
            )


def _rotating(root: Location, entries: Entries) -> dict[Folder, dict[str, Any] | None]:
    """The folders that may be pruned, each with its manifest, or `None` if it has none."""
    folders: dict[Folder, dict[str, Any] | None] = {}
    for folder in checkpoints_in(root, entries):
        name = folder.location.name
        made_by_user = entries[name] == "link" or name != _name(_number(name))
        if not made_by_user and _pin_of(name) not in entries:
            try:
                folders[folder] = read_manifest(folder.location) if folder.has_manifest else None
            except Unreachable:
                raise
            except CheckpointError:
                continue  # What we can't read, we leave.
    return folders


def _name(number: int) -> str:
    return f"checkpoint-{number:06d}"


def _number(name: str) -> int:
    """-1 for the name of anything but a numbered checkpoint."""
    match = re.fullmatch(r"checkpoint-(\d+)", name)
    return int(match[1]) if match else -1


def _pin_of(name: str) -> str:
    """The file that keeps later jobs, too, from pruning a checkpoint."""
    return f".keep-{name}"


def _warn_or_raise(optimizer: ComposedOptimizer, problem: str) -> None:
    if optimizer.plan.strategy.strict:
        raise CheckpointError(f"{problem} (This is an error because strategy.strict is on.)")
    warnings.warn(problem, StrategyWarning, stacklevel=3)
