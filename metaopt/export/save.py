"""`save_pretrained`: all ranks gather one tensor at a time, and one of them writes it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

from torch import nn

from metaopt.cluster import init
from metaopt.comm.agreement import together
from metaopt.errors import CheckpointError
from metaopt.export.folder import StagedFolder
from metaopt.export.replicas import export_once
from metaopt.export.writers import Writer, writer_for
from metaopt.model.names import modules_in, names_in
from metaopt.parameters.link import links_of
from metaopt.parameters.placement import placement_of
from metaopt.progress import progress_bar
from metaopt.runtime.state_dict import WholeState


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], max_shard_size: int = 2 * 10**9
) -> None:
    """Collective. Write what the model's own `save_pretrained` would write in one process.

    For a PEFT model that is the adapter alone, and for a plain module its state dict as
    safetensors. Weights have the dtype in which the model was built, also if `amp` has halved
    them. Rank 0 writes, and no rank holds more than one whole tensor at a time, or for PEFT the
    adapter.

    Statistics that differ between ranks, and the weights of replicas, are written as their mean.

    An earlier export in `folder` is replaced in one step, and other files stay. A folder that
    holds another model, and a failure to write, are a `CheckpointError` on every rank.

    Args:
        max_shard_size: The most bytes of tensors in one file. A larger tensor gets its own.
    """
    export(model, folder, max_shard_size, writes=init().is_main)


def export(
    model: nn.Module, folder: str | os.PathLike[str], max_shard_size: int, *, writes: bool
) -> None:
    """Collective. `writes` is true on rank 0, and may be on one rank of each other file system."""
    everyone, facts = init().everyone, dict[str, str]()
    with together(everyone, facts):
        _check_arguments(model, folder, max_shard_size)
        facts |= {name: str(placement_of(p).shape) for p, name in names_in(model).items()}
    path = Path(folder).expanduser()
    write = functools.partial(_write, model, path, max_shard_size, writes)
    with init().replay.paused():
        if job := next((link.elastic_job for link in links_of(model) if link.elastic_job), None):
            export_once(job, path, write)
        else:
            write({}, lambda: None)


def _write(
    model: nn.Module,
    folder: Path,
    max_shard_size: int,
    writes: bool,
    further_files: dict[str, str],
    check: Callable[[], None],
) -> None:
    everyone, patience = init().everyone, init().timeout.total_seconds() / 4
    state, staged = WholeState(model, mean=True), StagedFolder(folder, patience)
    writer: Writer | None = None
    with contextlib.ExitStack() as stack:
        with together(everyone), staged.writing():
            if writes:
                stack.enter_context(staged)
                writer = writer_for(modules_in(model)[""], state, staged, max_shard_size)
        groups = everyone.gather_objects(writer and writer.groups)[0]
        sizes = [sum(state.stand_in(name).nbytes for name in names) for names in groups]
        shown = everyone.rank == 0 and everyone.has_real_peers
        bar = stack.enter_context(progress_bar("Exporting", sum(sizes), "B", shown))
        for names, size in zip(groups, sizes, strict=True):
            tensors = {name: state.gather(name) for name in names}
            with together(everyone), staged.writing():
                if writer:
                    writer.write(tensors)
            del tensors  # Before the next ones are gathered.
            bar.update(size)
        with together(everyone), staged.writing():
            if writer:
                writer.finish()
                for name, text in further_files.items():
                    (staged.staging / name).write_text(text)
                staged.commit(check)


def _check_arguments(model: object, folder: object, max_shard_size: object) -> None:
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"save_pretrained needs a torch.nn.Module, but got {model!r:.80}.")
    if not isinstance(folder, str | os.PathLike) or not str(folder) or "://" in str(folder):
        raise CheckpointError(
            f"save_pretrained needs the path of a local folder, but got {folder!r:.80}."
        )
    if type(max_shard_size) is not int or max_shard_size < 1:
        raise CheckpointError(
            f"max_shard_size must be a positive number of bytes, but got {max_shard_size!r:.80}."
        )
