"""A folder of numbered checkpoints."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
import weakref
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

from metaopt.checkpoint import ownership
from metaopt.checkpoint.claim import Claim, claim_on
from metaopt.checkpoint.files import MANIFEST, Damaged, read_manifest, reading, writing
from metaopt.checkpoint.load import load
from metaopt.checkpoint.paths import local_path
from metaopt.checkpoint.save import require_composed, save_then, writer_of
from metaopt.cluster import init
from metaopt.comm.agreement import together
from metaopt.errors import CheckpointError, StrategyWarning
from metaopt.runtime.optimizer import ComposedOptimizer

_claims_of: weakref.WeakKeyDictionary[ComposedOptimizer, set[Claim]] = weakref.WeakKeyDictionary()
"""Keeps a run's claims alive when its script makes a new `Checkpoints` for every call."""


class Checkpoints:
    """Keeps the newest `keep` checkpoints in `root`. One job at a time may save there.

    In a training script:

        checkpoints = metaopt.Checkpoints("run-1")
        extra = checkpoints.resume(model, optimizer)
        ...
        checkpoints.save(model, optimizer, {"best": best})
    """

    def __init__(self, root: str | os.PathLike[str], keep: int = 3) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise CheckpointError(f"keep must be a whole number from 1 up, but got {keep!r}.")
        self.root = local_path(root)
        self.keep = keep
        self._given = Path(root)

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
        writer.finish()
        with together(cluster._everyone, {"the checkpoint's folder": str(self._given)}):
            require_composed(model, optimizer, "save")
            claim = self._claim_for(optimizer)
            name = self._reserve(claim, writer.job) if cluster.is_main else ""
        name = cluster._everyone.gather_objects(name)[0]
        return save_then(
            self.root / name, name, model, optimizer, extra, blocking, lambda: self._prune(claim)
        )

    def resume(self, model: nn.Module, optimizer: ComposedOptimizer) -> Any:
        """Collective. Load the newest good checkpoint and return its `extra`, or `None` if none is.

        A damaged one is passed over with a warning. One that is sound but does not fit is an error.
        """
        cluster = init()
        writer_of(cluster).finish()
        # Rank 0's view counts, since a network file system may show the others an older one.
        found: dict[str, bool] = {}
        in_use = False
        with together(cluster._everyone):
            require_composed(model, optimizer, "resume")
            claim = self._claim_for(optimizer)
            if cluster.is_main:
                with reading(self.root):
                    in_use = claim.is_held_by_another()
                    saved = filter(ownership.was_committed, checkpoints_in(self.root))
                    found = {folder.name: (folder / MANIFEST).exists() for folder in saved}
                    claim.newest_seen = max((_number(n) for n in found if found[n]), default=0)
        found, in_use = cluster._everyone.gather_objects((found, in_use))[0]
        if in_use:
            _warn_or_raise(
                optimizer,
                f"Another running job saves to {self.root}. This one resumes from that job's "
                "state, and can't save there. Give each job a root of its own.",
            )
        for name, has_manifest in reversed(found.items()):
            if has_manifest:
                try:
                    return load(self.root / name, model, optimizer)
                except Damaged as error:
                    claim.damaged.add(claim.root / name)
                    warnings.warn(
                        f"Passing over {self.root / name}: {error}", StrategyWarning, stacklevel=2
                    )
        if found:
            if cluster.is_main:
                with contextlib.suppress(OSError):  # A read-only root is not pruned either.
                    for name in found:
                        _pin_of(self.root / name).touch()
            _warn_or_raise(
                optimizer,
                f"No checkpoint in {self.root} can be read ({', '.join(found)}), so TRAINING WOULD "
                "START FROM THE BEGINNING. If they are still being copied, stop this job and start "
                "it again afterwards. They will not be removed.",
            )
        return None

    def _claim_for(self, optimizer: ComposedOptimizer) -> Claim:
        claim = claim_on(self.root)
        _claims_of.setdefault(optimizer, set()).add(claim)
        return claim

    def _reserve(self, claim: Claim, job: str) -> str:
        """Make the next folder and lock it, unless another job saves here. Returns its name."""
        with writing(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            number = max([0, *map(_number, os.listdir(self.root))]) + 1
            # The manifests also reveal a job that has ended since, or whose lock we can't see.
            overtaken = claim.newest_seen is not None and any(
                _number(folder.name) > claim.newest_seen and manifest.get("job") != job
                for folder, manifest in _rotating(self.root).items()
                if manifest
            )
            if not overtaken and not claim.is_held_by_another():
                with contextlib.suppress(FileExistsError):  # Another job was a moment quicker.
                    (folder := claim.root / _name(number)).mkdir()
                    claim.move_to(folder)
                    claim.newest_seen = number
                    return folder.name
        raise CheckpointError(
            f"Another job saves to {self.root}, and the two would remove each other's checkpoints. "
            "Give each job a root of its own, or stop the other and start this one again."
        )

    def _prune(self, claim: Claim) -> None:
        folders = _rotating(claim.root)
        good = [folder for folder in folders if folders[folder] and folder not in claim.damaged]
        oldest_kept = _number(good[-self.keep :][0].name) if good else 0
        for folder, manifest in folders.items():
            if manifest is None or _number(folder.name) < oldest_kept:
                ownership.remove_checkpoint(folder)


def checkpoints_in(root: Path) -> list[Path]:
    """The numbered folders in `root` that metaopt has saved to, oldest first."""
    with reading(root):
        names = sorted(os.listdir(root), key=_number) if root.exists() else []
        folders = [root / name for name in names if _number(name) >= 0]
        return [folder for folder in folders if folder.is_dir() and ownership.is_ours(folder)]


def _rotating(root: Path) -> dict[Path, dict[str, Any] | None]:
    """The folders that may be pruned, each with its manifest, or `None` if it has none."""
    folders: dict[Path, dict[str, Any] | None] = {}
    for folder in checkpoints_in(root):
        made_by_user = folder.is_symlink() or folder.name != _name(_number(folder.name))
        if not made_by_user and not _pin_of(folder).exists():
            with contextlib.suppress(CheckpointError):  # What we can't read, we leave.
                folders[folder] = read_manifest(folder) if (folder / MANIFEST).exists() else None
    return folders


def _name(number: int) -> str:
    return f"checkpoint-{number:06d}"


def _number(name: str) -> int:
    """-1 for the name of anything but a numbered checkpoint."""
    match = re.fullmatch(r"checkpoint-(\d+)", name)
    return int(match[1]) if match else -1


def _pin_of(folder: Path) -> Path:
    """The file that keeps later jobs, too, from pruning `folder`."""
    return folder.with_name(f".keep-{folder.name}")


def _warn_or_raise(optimizer: ComposedOptimizer, problem: str) -> None:
    if optimizer.plan.strategy.strict:
        raise CheckpointError(f"{problem} (This is an error because strategy.strict is on.)")
    warnings.warn(problem, StrategyWarning, stacklevel=3)
