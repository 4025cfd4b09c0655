"""Every toggle through `compose` and both trainers, and every optimizer, beside its nearest peer.

    launch/torchrun.sh 2 benchmarks/survey.py

No other benchmark uses these two models. A toggle's peer is a tuned DDP loop with torch's own
means to the same end or, where torch has none, without. So a toggle that does more than its peer,
such as `qat`, has a ratio above 1 by right.
"""

import contextlib
import gc
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import contenders
import instruments
import tables
import torch
import transformers
import workloads
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import metaopt
from metaopt import optim
from metaopt.config.keys import toggle

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "METAOPT_SHARED_MEMORY": "0"}
# Or on some CPUs, bitsandbytes asks the hub for a kernel as it is imported.
os.environ["LOCAL_KERNELS"] = "kernels-community/quantization-bitsandbytes=/nonexistent"

WARM_UP, STEPS = 2, 3
_WORDS = {"vocab_size": workloads.VOCABULARY, "use_cache": False}
MODELS = {
    "GPT-NeoX, 1.8M": transformers.GPTNeoXConfig(
        hidden_size=128, intermediate_size=512, num_hidden_layers=4, num_attention_heads=4, **_WORDS
    ),
    "Qwen3, 27M": transformers.Qwen3Config(
        **{"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 7, "head_dim": 64},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, **_WORDS},
    ),
}
IDS = workloads.tokens(torch.Generator().manual_seed(0), 2, 64)[0]


def build(model: str) -> nn.Module:
    gc.collect()
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(MODELS[model])


def optimizer_for(model: nn.Module, fields: dict) -> torch.optim.Optimizer:
    if fields.keys() & {"lars", "dgc"}:
        return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return contenders.adamw(model)


def median_step(times: list[float]) -> float:
    """From the moments at which the steps ended."""
    steps = [b - a for a, b in itertools.pairwise(times[WARM_UP - 1 :])]
    return round(1000 * statistics.median(steps), 1)


def looped(step: Callable[[], object]) -> float:
    times = []
    for _ in range(WARM_UP + STEPS):
        step()
        times.append(time.perf_counter())
    return median_step(times)


def through_compose(model: nn.Module, fields: dict) -> float:
    strategy = metaopt.DistributedStrategy(strict=True, **fields)
    model, optimizer = metaopt.compose(model, optimizer_for(model, fields), strategy)
    return looped(lambda: optimizer.train_batch({"input_ids": IDS}, IDS))


def through_transformers(model: nn.Module, fields: dict) -> float:
    from metaopt.integrations.huggingface import Trainer

    times = []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        options = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "max_grad_norm": 0}
        options |= {"max_steps": WARM_UP + STEPS, "per_device_train_batch_size": len(IDS)}
        trainer = Trainer(
            model,
            transformers.TrainingArguments(folder, report_to="none", **options),
            train_dataset=[{"input_ids": row, "labels": row} for row in IDS] * 64,
            optimizers=(optimizer_for(model, fields), None),
            callbacks=[Timer()],
            strategy=metaopt.DistributedStrategy(strict=True, **fields),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return median_step(times)


def through_lightning(model: nn.Module, fields: dict) -> float:
    import lightning

    from metaopt.integrations.lightning import MetaoptStrategy

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    times = []

    class Module(lightning.LightningModule):
        def training_step(self, ids: torch.Tensor) -> torch.Tensor:
            return self.inner(ids, labels=ids).loss

        def on_train_batch_end(self, *_: object) -> None:
            times.append(time.perf_counter())

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer_for(self, fields)

    module = Module()
    module.inner = model
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    lightning.Trainer(
        strategy=MetaoptStrategy(metaopt.DistributedStrategy(strict=True, **fields)),
        **{"accelerator": "cpu", "devices": metaopt.init().world_size, "max_epochs": 1},
        **quiet | {"enable_model_summary": False},
    ).fit(module, iter([IDS] * (WARM_UP + STEPS)))
    return median_step(times)


def by_hand(model: nn.Module, means: str) -> float:
    if means == "activation checkpoints":
        model.gradient_checkpointing_enable()
    options = {"bucket_cap_mb": 1000} if means == "PowerSGD hook" else contenders.DDP
    wrapped = DistributedDataParallel(model, **options)
    if means == "fp16 hook":
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if means == "PowerSGD hook":  # It can't compress during the first two steps.
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=WARM_UP)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    rules = {"timm LARS": "Lars", "timm LAMB": "Lamb"}
    optimizer = contenders.adamw(model)
    if means in rules:
        optimizer = contenders.timm_optimizer(rules[means])(model.parameters(), weight_decay=0.01)
    average = means == "AveragedModel" and AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn())
    forward = model if means == "no communication" else wrapped

    def step() -> None:
        with torch.autocast("cpu", enabled=means == "autocast"):
            loss = forward(IDS, labels=IDS).loss
        loss.backward()
        if means == "clip_grad_norm_":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if average:
            average.update_parameters(model)

    return looped(step)


TOGGLES = {
    "none": ({}, "DDP"),
    "amp": (toggle("amp"), "autocast"),
    "gradient_clip": (toggle("gradient_clip"), "clip_grad_norm_"),
    "recompute": (toggle("recompute"), "activation checkpoints"),
    "ema": (toggle("ema"), "AveragedModel"),
    "lars": (toggle("lars"), "timm LARS"),
    "lamb": (toggle("lamb"), "timm LAMB"),
    "fp16_allreduce": (toggle("fp16_allreduce"), "fp16 hook"),
    "powersgd": (toggle("powersgd"), "PowerSGD hook"),
    **{f"stage {n}": (toggle("sharding", stage=n), "DDP") for n in (1, 2, 3)},
    **{name: (toggle(name), "DDP") for name in ("dgc", "asp", "qat")},
    **{name: (toggle(name), "no communication") for name in ("bmuf", "diloco")},
    **{name: (toggle(name), "DDP") for name in ("localsgd", "adaptive_localsgd")},
}
INTERFACES = {
    "compose": through_compose,
    "transformers": through_transformers,
    "Lightning": through_lightning,
}


def toggles(model: str) -> Iterator[dict]:
    peers: dict[str, float] = {}
    for name, (fields, means) in TOGGLES.items():
        peers[means] = peers.get(means) or by_hand(build(model), means)
        ours = {interface: run(build(model), fields) for interface, run in INTERFACES.items()}
        yield {"name": name, "model": model, "peer": means, "theirs": peers[means], "ours": ours}


def optimizers(model: str) -> Iterator[dict]:
    import bitsandbytes

    timm, fused = contenders.timm_optimizer, partial(torch.optim.AdamW, fused=True)
    eight_bit = partial(optim.AdamW, state_dtype=torch.int8)
    for name, ours, peer, theirs in [
        ("AdamW", optim.AdamW, "torch, fused", fused),
        (
            "AdamW, bfloat16 state",
            partial(optim.AdamW, state_dtype="bfloat16"),
            "torch, fused",
            fused,
        ),
        ("AdamW, 8-bit state", eight_bit, "bitsandbytes", bitsandbytes.optim.AdamW8bit),
        ("Adafactor", optim.Adafactor, "torch", torch.optim.Adafactor),
        ("Lamb", optim.Lamb, "timm", partial(timm("Lamb"), max_grad_norm=None)),
        ("Lars", optim.Lars, "timm", partial(timm("Lars"), momentum=0.9, weight_decay=5e-4)),
        ("Lion", optim.Lion, "timm", timm("Lion")),
        ("RMSpropTF", optim.RMSpropTF, "timm", timm("RMSpropTF", "rmsprop_tf")),
        ("SGDW", partial(optim.SGDW, momentum=0.9), "timm", partial(timm("SGDW"), momentum=0.9)),
    ]:
        own, other = (update_time(kind, build(model)) for kind in (ours, theirs))
        yield {
            "name": name,
            "model": model,
            "peer": peer,
            "theirs": other,
            "ours": {"compose": own},
        }


def update_time(kind: Callable, model: nn.Module) -> float:
    optimizer = kind(model.parameters(), lr=1e-3)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return looped(optimizer.step)


def command() -> dict:
    """From the start of a job of two ranks that do nothing, until its end."""

    def seconds(*words: str) -> float:
        environment = {key: os.environ[key] for key in ("PATH", "HOME") if key in os.environ}
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", *words], env=environment, check=True, capture_output=True
        )
        return round(1000 * (time.perf_counter() - start))

    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "nothing.py")).touch()
        own = ["metaopt", "launch", "--procs-per-node", "2", "--set", "sharding=true", str(script)]
        peer = ["torch.distributed.run", "--standalone", "--nproc-per-node", "2", str(script)]
        ours, theirs = (min(seconds(*words) for _ in range(2)) for words in (own, peer))
    figures = {"theirs": theirs, "ours": {"compose": ours}}
    return {"name": "`metaopt launch --set`", "model": "", "peer": "torchrun", **figures}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--only", choices=["toggles", "optimizers"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    rows, cluster = [], metaopt.init()
    with contextlib.redirect_stdout(sys.stderr):
        for model in MODELS:
            rows += toggles(model) if args.only != "optimizers" else []
            rows += optimizers(model) if args.only != "toggles" and cluster.is_main else []
            cluster.barrier()
        rows += [command()] if cluster.is_main else []
    cluster.barrier()
    instruments.publish(args, rows, tables.survey)


if __name__ == "__main__":
    main()
