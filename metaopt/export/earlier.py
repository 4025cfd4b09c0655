"""Tells an earlier export of a model, which a new one may replace, from another model's files."""

from __future__ import annotations

import contextlib
from collections.abc import Set
from pathlib import Path

from metaopt.errors import CheckpointError
from metaopt.parameters.loading import formats


def require_same_model(folder: Path, names: Set[str], model_type: str | None) -> None:
    """Before weights with these `names` go to `folder`. A plain module has no `model_type`."""
    if model_type is not None and (folder / "adapter_config.json").exists():
        raise CheckpointError(
            f"{folder} holds an adapter, which from_pretrained would put on top of the exported "
            "model. Export to another folder, or move the adapter away."
        )
    if not any((folder / name).exists() for name in formats.STANDARD_NAMES):
        return
    their_names, their_type = None, None
    with contextlib.suppress(CheckpointError):
        their_names = formats.tensors_in(formats.standard_files_of(folder)).keys()
    with contextlib.suppress(CheckpointError):
        their_type = formats.read_json(folder / "config.json").get("model_type") or None
    is_related = their_names is None or not names.isdisjoint(their_names)
    if their_names != names and not (their_type == model_type and (is_related or model_type)):
        found = f"a model of type {their_type!r:.80}" if their_type else "another module"
        raise CheckpointError(
            f"{folder} holds the weights of {found}, which this export would destroy. Export to "
            "another folder, or remove them."
        )
