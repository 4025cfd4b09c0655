"""A folder of numbered checkpoints."""

from __future__ import annotations

import os
import re
import shutil
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

from metaopt.checkpoint.files import MANIFEST, Damaged, reading
from metaopt.checkpoint.load import load
from metaopt.checkpoint.save import save_then, writer_of
from metaopt.cluster import init
from metaopt.comm.agreement import together
from metaopt.errors import CheckpointError, StrategyWarning
from metaopt.runtime.optimizer import ComposedOptimizer


class Checkpoints:
    """Keeps the newest `keep` checkpoints in `root`.

    checkpoints = metaopt.Checkpoints("run-1")
    extra = checkpoints.resume(model, optimizer)
    ...
    checkpoints.save(model, optimizer, {"best": best})
    """

    def __init__(self, root: str | os.PathLike[str], keep: int = 3) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise CheckpointError(f"keep must be a whole number from 1 up, but got {keep!r}.")
        self.root = Path(root)
        self.keep = keep

    def save(
        self,
        model: nn.Module,
        optimizer: ComposedOptimizer,
        extra: Any = None,
        *,
        blocking: bool = True,
    ) -> Future[None] | None:
        """Collective. Like `metaopt.save`. Old checkpoints go only once the new one is whole."""
        number = max(self._list(), default=0) + 1
        folder = self.root / f"checkpoint-{number:06d}"
        return save_then(folder, model, optimizer, extra, blocking, self._prune)

    def resume(self, model: nn.Module, optimizer: ComposedOptimizer) -> Any:
        """Collective. Load the newest good checkpoint and return its `extra`, or `None` if none is.

        A damaged one is passed over with a warning. One that is sound but does not fit is an error.
        """
        for _, (folder, complete) in sorted(self._list().items(), reverse=True):
            if complete:
                try:
                    return load(folder, model, optimizer)
                except Damaged as error:
                    warnings.warn(f"Passing over {folder}: {error}", StrategyWarning, stacklevel=2)
        return None

    def _list(self) -> dict[int, tuple[Path, bool]]:
        """Collective. Rank 0's view, since a network file system may show others an older one."""
        cluster = init()
        writer_of(cluster).finish()
        with together(cluster._everyone):
            found = numbered(self.root) if cluster.is_main else {}
        return dict(cluster._everyone.gather_objects(found)[0])

    def _prune(self) -> None:
        found = [entry for _, entry in sorted(numbered(self.root).items())]
        kept = [folder for folder, complete in found if complete][-self.keep :]
        for folder, _ in found:
            if folder not in kept:
                (folder / MANIFEST).unlink(missing_ok=True)  # First, so it never looks damaged.
                shutil.rmtree(folder, ignore_errors=True)


def numbered(root: Path) -> dict[int, tuple[Path, bool]]:
    """The checkpoints in `root`, each with whether its save was completed."""
    with reading(root):
        folders = list(root.iterdir()) if root.exists() else []
    return {
        int(match[1]): (folder, (folder / MANIFEST).exists())
        for folder in folders
        if (match := re.fullmatch(r"checkpoint-(\d+)", folder.name))
    }
