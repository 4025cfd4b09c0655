"""Lightning's checkpoints. The file has whole weights, and names ours in a folder beside it."""

from __future__ import annotations

import contextlib
import secrets
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy

from metaopt.checkpoint import load, save
from metaopt.cluster import Cluster
from metaopt.comm.agreement import together
from metaopt.errors import CheckpointError
from metaopt.integrations.lightning.root import root_of
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.runtime.state_dict import full_state_dict

FORMAT_VERSION = 1
"""Of what a checkpoint's file holds in the place of each optimizer's state."""


class SavingStrategy(DDPStrategy):
    """Each optimizer's state is a checkpoint of ours."""

    _cluster: Cluster
    _is_for_file = False

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _composed(self) -> list[ComposedOptimizer]:
        """Those of the latest `fit`, if it was this module's."""
        ours = (o for o in self.optimizers if isinstance(o, ComposedOptimizer))
        return [o for o in ours if driver_of(o).job.table.model is root_of(self._module)]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        if root := root_of(self._module):
            whole = full_state_dict(root, main_only=self._is_for_file)
            state.update({name: value for name, value in whole.items() if name in state})
        return state

    def _state_dict_for_file(self) -> dict[str, Any]:
        """Only rank 0 writes the file, so the other ranks keep their shards."""
        self._is_for_file = True
        try:
            return self.lightning_module_state_dict()
        finally:
            self._is_for_file = False

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {"metaopt": self.broadcast(secrets.token_hex(8)), "version": FORMAT_VERSION}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        names = []
        states = checkpoint.get("optimizer_states", ())
        for optimizer, state in zip(self._composed, states, strict=False):
            if "://" in str(filepath):
                raise CheckpointError(f"{filepath} is no path in a folder that all ranks share.")
            names.append(state["metaopt"])
            model = driver_of(optimizer).job.table.model
            save(self.broadcast(_beside(filepath) / names[-1]), model, optimizer)
        with together(self._cluster.everyone):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        # Only now, so that a kill at any moment leaves a file together with the state it names.
        if self.is_global_zero:
            _remove_states(filepath, keep=names)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero:
            _remove_states(filepath)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        path, states = Path(str(self._module.trainer.ckpt_path)), checkpoint["optimizer_states"]
        if len(states) != len(self._composed):
            raise CheckpointError(
                f"{path} has {len(states)} optimizers, but this module has {len(self._composed)}."
            )
        for optimizer, state in zip(self._composed, states, strict=True):
            if "metaopt" in state:
                model = driver_of(optimizer).job.table.model
                load(self._folder_of(state, path), model, optimizer)
            else:  # Another Lightning strategy saved it.
                optimizer.load_state_dict(state)

    def _folder_of(self, state: Mapping[str, Any], path: Path) -> Path:
        """Collective."""
        folder: Path = _beside(path.resolve()) / state["metaopt"]  # last.ckpt may be a link.
        with together(self._cluster.everyone):
            if state["version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has version {state['version']}, but this metaopt reads up to "
                    f"{FORMAT_VERSION}. Upgrade metaopt."
                )
            if not folder.is_dir():
                raise CheckpointError(
                    f"The optimizer's state of {path} belongs in {folder}, which is missing. Copy "
                    "or rename a checkpoint together with the folder beside it."
                )
        return folder


def _beside(filepath: Any) -> Path:
    return Path(f"{filepath}.metaopt")


def _remove_states(filepath: Any, keep: Collection[str] = ()) -> None:
    """Delete only the folders that `optimizer_state` named, and their parent if it is empty."""
    for old in _beside(filepath).glob("[0-9a-f]" * 16):
        if old.name not in keep:
            shutil.rmtree(old, ignore_errors=True)
    with contextlib.suppress(OSError):
        _beside(filepath).rmdir()
