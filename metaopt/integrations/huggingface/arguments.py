"""Checks `TrainingArguments`, and turns those that the stack takes over into toggles."""

from __future__ import annotations

import copy
from typing import Any

import transformers

from metaopt.errors import ClusterError, StrategyError
from metaopt.integrations import settings
from metaopt.strategy import DistributedStrategy, turned_off

EVEN = "Every rank needs as many batches as the others. Pad or cut the data."
_LOSSES_BY_ROWS = ("Trainer.compute_loss", "SFTTrainer.compute_loss")
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
_REFUSED = {
    "deepspeed": "Use strategy.sharding. For its engine, set strategy.engine = 'deepspeed'.",
    "fsdp": "Use strategy.sharding.",
    "parallelism_config": "Use the strategy's toggles, such as tensor_parallel.",
    "auto_find_batch_size": "One rank would start again without the others.",
    "enable_jit_checkpoint": "Use metaopt.init(handle_signals=True).",
    "fp16_full_eval": "It casts the weights that are being trained. Use strategy.amp.",
    "bf16_full_eval": "It casts the weights that are being trained. Use strategy.amp.",
}


def refuse_unsupported(args: Any, world_size: int) -> None:
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            raise StrategyError(f"metaopt's Trainer does not take {name}. {remedy}")
    if any(kind in args.optim for kind in ("layerwise", "lomo", "schedule_free")):
        raise StrategyError(
            f"{args.optim} changes weights outside its step(), which a stack can't follow."
        )
    if not args.accelerator_config.even_batches:
        raise StrategyError(f"metaopt's Trainer does not take even_batches=False. {EVEN}")
    if args.n_gpu > 1:
        raise ClusterError(
            f"This one process sees {args.n_gpu} GPUs. Start a rank for each with torchrun."
        )
    if args.world_size != world_size:
        raise ClusterError(
            f"The job has {world_size} ranks, but TrainingArguments found "
            f"{args.world_size}. Start it with torchrun, and on CPUs set use_cpu=True."
        )


def has_loss_by_rows(trainer: Any) -> bool:
    return trainer.compute_loss.__qualname__ in _LOSSES_BY_ROWS


def require_loss_by_rows(trainer: Any) -> None:
    """A pipeline cuts a batch by rows, which would part the pairs of a preference loss."""
    if not has_loss_by_rows(trainer):
        raise StrategyError(
            "pipeline cuts each batch by rows and runs the model once for each part, which "
            f"{trainer.compute_loss.__qualname__} may not bear. Use compute_loss_func, or "
            "optimizer.train_batch."
        )


def require_offline(trainer: type, args: Any) -> None:
    """For a job in which several ranks read each batch, which a class that generates can't know."""
    generates = ("_generate", "generate_on_policy")
    if hasattr(args, "num_generations") or any(name.startswith(generates) for name in dir(trainer)):
        raise StrategyError(
            f"{trainer.__name__} gives every rank prompts of its own to generate from, but under "
            "tensor_parallel, context_parallel and pipeline several ranks must read each batch. "
            "Turn those off, and use sharding."
        )


def without_fixed_checkpointing(args: Any, strategy: DistributedStrategy) -> Any:
    """TRL recomputes every block by default. `auto` does so only where memory needs it."""
    is_open = strategy.auto and "recompute" not in turned_off(strategy)
    names = [name for name in _CHECKPOINTING if getattr(args, name, False)]
    if names and is_open and strategy.engine == "native" and not strategy.pipeline:
        args = copy.copy(args)
        for name in names:
            setattr(args, name, False)
    return args


def merged_strategy(args: Any, strategy: DistributedStrategy) -> DistributedStrategy:
    strategy = copy.deepcopy(strategy)
    if (k := args.gradient_accumulation_steps) > 1:
        setting = f"gradient_accumulation_steps={k}"
        settings.adopt(strategy, setting, "gradient_accumulation", k_steps=k)
    norm, default = args.max_grad_norm, transformers.TrainingArguments.max_grad_norm
    if norm and norm > 0 and not (strategy.gradient_clip and norm == default):
        setting = f"max_grad_norm={norm}"
        settings.adopt(strategy, setting, "gradient_clip", max_norm=norm, max_value=None)
    if (precision := args.mixed_precision) != "no":
        if (dtype := {"bf16": "bfloat16", "fp16": "float16"}.get(precision)) is None:
            raise StrategyError(f"metaopt's Trainer has no {precision}. Use bf16 or fp16.")
        settings.adopt(strategy, f"{precision}=True", "amp", dtype=dtype)
    return strategy
