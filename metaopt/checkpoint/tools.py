"""Describes a checkpoint and exports its model, with no cluster."""

import math
import reprlib
from pathlib import Path

import safetensors.torch
import torch

from metaopt.checkpoint.files import MANIFEST
from metaopt.checkpoint.reader import Reader
from metaopt.checkpoint.rotation import numbered
from metaopt.errors import CheckpointError


def inspect(folder: Path) -> None:
    reader = _open(folder)
    reader.verify(range(len(reader.indices)))
    manifest, shapes = reader.manifest, [p["shape"] for p in reader.manifest["parameters"].values()]
    size = sum(record[1] for index in reader.indices for record in index["records"].values())
    rows = {
        "checkpoint": f"{reader.path.parent}, version {manifest['version']}",
        "data": f"{size / 1e6:.1f} MB, all checksums right",
        "ranks": manifest["world_size"],
        "replicas": len(reader.replicas),
        "plan": ", ".join(manifest["plan"]),
        "optimizer": manifest["optimizer"],
        "parameters": f"{sum(map(math.prod, shapes)):,} in {len(shapes)} tensors",
        "updates": reader.value(0, "updates"),
        "windows": f"{manifest['windows']}, and {manifest['micro_batches']} micro-batches",
        "extra": reprlib.repr(reader.value(0, "extra")),
    }
    for label, value in rows.items():
        print(f"{label:<11} {value}")


def export(folder: Path, output: Path) -> None:
    state = _open(folder).state_dict()
    tensors = {k: v.contiguous() for k, v in state.items() if isinstance(v, torch.Tensor)}
    try:
        safetensors.torch.save_file(tensors, output, metadata={"format": "pt"})
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{output} can't be written: {error}") from None
    print(f"wrote {len(tensors)} tensors to {output}")
    for key in state.keys() - tensors.keys():
        print(f"left out {key}, which is not a tensor")


def _open(folder: Path) -> Reader:
    if not (folder / MANIFEST).exists():
        complete = {number: path for number, (path, whole) in numbered(folder).items() if whole}
        folder = complete[max(complete)] if complete else folder
    return Reader(folder)
