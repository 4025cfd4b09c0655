"""Turns each row of `runs.csv` into a job for the planner. All the rules for that are here."""

import csv
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import metaopt
from metaopt.planning.devices import SHEETS, DataSheet
from metaopt.planning.peak import BatchShape

from .models import Config, config_of

PER_NODE, LORA_RANK = 8, 16
_FITTED_SHARE = 0.4
_VIRTUAL_STAGES = 4
"""For an interleaved pipeline whose row does not say."""

_LEFT_OUT = {
    "Nemotron": "Without a GPU, transformers has no fused scan for its Mamba layers.",
    "GPT-OSS": "Without a GPU, transformers has no fused attention with sinks.",
}
_SHEETS = {
    "a100_40gb": SHEETS["a100-40gb"],
    "A100 80GB": SHEETS["a100-80gb"],
    **dict.fromkeys(("H100", "H100 80GB", "h100_80gb"), SHEETS["h100"]),
    # It has no public data sheet. It gets the peaks of the H100 NVL, whose power is limited too.
    "H100 96GB HBM2e 500W": SHEETS["h100"]._replace(
        memory_gb=102.0,
        tflops={"float32": 60.0, "half": 835.0, "float8": 1671.0},
        memory_gb_per_second=2400,
    ),
}


@dataclass(frozen=True)
class Run:
    row: dict[str, str]

    def count(self, column: str) -> int:
        """A degree or a size that is not given is 1."""
        return int(self.row[column] or 1)

    @property
    def why_left_out(self) -> str | None:
        return next((why for name, why in _LEFT_OUT.items() if name in self.row["model"]), None)

    @property
    def family(self) -> str:
        """The runs of one model by one system on one GPU are much alike."""
        model = self.row["model"].replace(" 2-node", "")
        return f"{self.row['system']}|{model}|{self.row['gpu']}"

    @property
    def is_fitted(self) -> bool:
        """A hash decides, for a whole family."""
        return hashlib.sha256(self.family.encode()).digest()[0] < 256 * _FITTED_SHARE

    @property
    def config(self) -> Config:
        return config_of(self.row)

    @property
    def has_lora(self) -> bool:
        return "LoRA" in self.row["model"]

    @property
    def sheet(self) -> DataSheet:
        return _SHEETS[self.row["gpu"]]

    @property
    def hosts(self) -> list[str]:
        return [str(rank // PER_NODE) for rank in range(self.count("gpus"))]

    @property
    def tokens_per_second(self) -> float:
        """Of the whole job. A rate of operations is taken to count them as PaLM's paper does."""
        row, length, config = self.row, self.count("seq_len"), self.config
        if row["tokens_per_s_per_gpu"]:
            return float(row["tokens_per_s_per_gpu"]) * self.count("gpus")
        if row["step_s"]:
            return self.count("global_batch") * length / float(row["step_s"])
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        attention, mlp = 4 * width, 8 * width
        if config["model_type"] == "llama":
            attention = 2 * width + 2 * 128 * config["num_key_value_heads"]
            mlp = 3 * config["intermediate_size"]
        per_token = 6 * width * (layers * (attention + mlp + 2 * length) + config["vocab_size"])
        return 1e12 * float(row["tflops_per_gpu"]) * self.count("gpus") / per_token

    @property
    def _windows(self) -> tuple[int, int]:
        """The batches in an update, and the micro-batches into which a pipeline cuts each."""
        passes = self.count("global_batch") // self.count("dp") // self.count("micro_batch")
        if self.count("pp") == 1:
            return passes, 1
        # Megatron's `grad_acc` counts the pipeline's micro-batches, and Automodel's whole batches.
        batches = self.count("grad_acc") if self.row["system"] == "NeMo Automodel" else 1
        return batches, passes // batches

    @property
    def batch(self) -> BatchShape:
        return BatchShape(self.count("micro_batch") * self._windows[1], self.count("seq_len"))

    @property
    def has_refused_float8(self) -> bool:
        """metaopt has no float8 for split weights or sequences, nor for GPT-2's kind of layer."""
        is_split = self.count("tp") * self.count("cp") > 1
        return self.row["precision"].endswith("fp8") and (is_split or "MPT" in self.row["model"])

    @property
    def strategy(self) -> metaopt.DistributedStrategy:
        """metaopt's nearest layout. It does not overlap the tensor axis, as some of them did."""
        row, (batches, micro_batches) = self.row, self._windows
        on: dict[str, dict[str, Any]] = {"amp": {"mode": "master"}}
        # Megatron's and Transformer Engine's fused kernels count as `compile`.
        is_eager = row["system"] == "llm-foundry" and not row["precision"].endswith("fp8")
        if row["compile"] != "0" and not is_eager:
            on["compile"] = {}
        if row["precision"].endswith("fp8") and not self.has_refused_float8:
            on["float8"] = {"exclude": ["lm_head"]}
        stage = int(row["sharding"] or (3 if "FSDP=8" in row["notes"] else 1))
        if stage and self.count("dp") * self.count("cp") > 1:
            on["sharding"] = {"stage": stage}
        if batches > 1:
            on["gradient_accumulation"] = {"k_steps": batches}
        if policy := self._recompute_policy:
            on["recompute"] = {"policy": policy}
        for column, axis in (("tp", "tensor"), ("cp", "context"), ("ep", "expert")):
            if self.count(column) > 1:
                on[f"{axis}_parallel"] = {"degree": self.count(column)}
        if "tensor_parallel" in on:
            on["tensor_parallel"] |= {"sequence_parallel": True, "loss_parallel": True}
        if self.count("pp") > 1:
            on["pipeline"] = {"degree": self.count("pp"), "micro_batches": micro_batches}
            on["pipeline"] |= self._schedule
        configs = {f"{name}_configs": options for name, options in on.items()}
        return metaopt.DistributedStrategy(strict=True, **dict.fromkeys(on, True), **configs)

    @property
    def _recompute_policy(self) -> str | None:
        """Recomputing only the core of attention is cheap, and counts as none."""
        if self.row["system"] == "NeMo Automodel":  # Its table does not say, but its recipes do.
            return "full" if self.count("gpus") > 1 else None
        return self.row["recompute"] if self.row["recompute"] in ("full", "selective") else None

    @property
    def _schedule(self) -> dict[str, Any]:
        most = self.config["num_hidden_layers"] // self.count("pp")
        stages = min(int(self.row["vp"] or _VIRTUAL_STAGES), most)
        if self.row["schedule"] == "1F1B" or stages == 1:
            return {"schedule_mode": "1F1B"}
        return {"schedule_mode": "Interleaved1F1B", "virtual_stages": stages}


def all_runs() -> list[Run]:
    with Path(__file__).with_name("runs.csv").open() as file:
        return list(map(Run, csv.DictReader(file)))
