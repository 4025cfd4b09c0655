"""Rehearses a published run as `metaopt plan` would, and prices it with given constants."""

import hashlib
import json
import pickle
import tempfile
from pathlib import Path

import torch

from metaopt.planning.devices import FITTED, Constants, hardware_of
from metaopt.planning.prices import KernelTime
from metaopt.planning.prices.gpu import GpuPrices
from metaopt.planning.trace import Kernel
from metaopt.runtime.planner import Planner
from metaopt.runtime.rehearsal.whole import Rehearsal
from metaopt.strategy import fields_in_use

from .runs import LORA_RANK, Run


def planner_for(run: Run, folder: Path) -> Planner:
    """It reads the model from a file that is written to `folder`."""
    (source := folder / "config.json").write_text(json.dumps(run.config))
    return Planner(
        str(source),
        "AdamW",
        hosts=run.hosts,
        device_type="cuda",
        memory=0,
        hardware=hardware_of(run.row["gpu"], run.sheet, FITTED),
        lora=LORA_RANK if run.has_lora else None,
    )


def rehearse(run: Run) -> Rehearsal:
    with tempfile.TemporaryDirectory() as folder:
        planner = planner_for(run, Path(folder))
        optimizer, forecast = planner.choose_optimizer(run.strategy)
        rehearsal = planner.rehearser(optimizer).rehearse(forecast.plan, run.batch)
    assert rehearsal.rows == run.count("global_batch"), run
    return rehearsal


def kept_rehearsal(run: Run, folder: Path) -> Rehearsal:
    job = (run.config, run.has_lora, fields_in_use(run.strategy), run.batch, len(run.hosts))
    path = folder / hashlib.sha256(repr(job).encode()).hexdigest()
    if not path.exists():
        path.write_bytes(pickle.dumps(rehearse(run)))
    return pickle.loads(path.read_bytes())


def tokens_per_second(run: Run, rehearsal: Rehearsal, constants: Constants) -> float:
    kind = _AsIfInFloat8 if run.has_refused_float8 else GpuPrices
    prices = kind(hardware_of(run.row["gpu"], run.sheet, constants), rehearsal.setting, constants)
    return rehearsal.rows * run.count("seq_len") / float(rehearsal.spent(prices).sum())


class _AsIfInFloat8(GpuPrices):
    """For a run in float8 that metaopt can rehearse only in half precision.

    Operands take half the bytes, and results as many as before.
    """

    def kernel(self, kernel: Kernel, in_update: bool) -> KernelTime:
        if kernel.kind == "product":
            kernel = kernel._replace(dtype=torch.float8_e4m3fn, bytes=0.75 * kernel.bytes)
        return super().kernel(kernel, in_update)
