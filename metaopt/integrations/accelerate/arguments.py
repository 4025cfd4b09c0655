"""Reconciles the arguments of Accelerate's class, and its launcher's variables, with a strategy."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

from accelerate import utils  # type: ignore[import-untyped]

from metaopt.cluster import Cluster, init
from metaopt.errors import StrategyError
from metaopt.integrations import settings
from metaopt.strategy import DistributedStrategy

Arguments = Mapping[str, Any]

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}

_REPLACED = {
    "DeepSpeed": ("sharding", "DEEPSPEED", ["deepspeed_plugin", "deepspeed_plugins"]),
    "FSDP": ("sharding", "FSDP", ["fsdp_plugin"]),
    "Megatron-LM": ("tensor_parallel", "MEGATRON_LM", ["megatron_lm_plugin"]),
    "a parallelism_config": (
        "tensor_parallel or context_parallel",
        "PARALLELISM_CONFIG",
        ["parallelism_config", "torch_tp_plugin"],
    ),
}
"""For each, the toggle to use, the end of the launcher's variable, and the arguments."""

_SCALER_OPTIONS = {
    "init_scale": "init_loss_scaling",
    "growth_factor": "incr_ratio",
    "backoff_factor": "decr_ratio",
    "growth_interval": "incr_every_n_steps",
}


def join(arguments: Arguments) -> Cluster:
    """Collective. Join the job, and describe it in the variables that Accelerate reads."""
    on_cpu = arguments.get("cpu") or utils.parse_flag_from_env("ACCELERATE_USE_CPU")
    timeout = _options_of(utils.InitProcessGroupKwargs, arguments).get("timeout")
    cluster = init("gloo" if on_cpu else None, timeout and timeout.total_seconds())
    place = {
        "RANK": cluster.rank,
        "WORLD_SIZE": cluster.world_size,
        "LOCAL_RANK": cluster.local_rank,
        "LOCAL_WORLD_SIZE": cluster.local_world_size,
    }
    for name, value in place.items() if cluster.world_size > 1 else ():
        os.environ.setdefault(name, str(value))
    return cluster


def refuse_unsupported(arguments: Arguments, strategy: DistributedStrategy) -> None:
    for what, (toggle, variable, names) in _REPLACED.items():
        is_given = any(arguments.get(name) is not None for name in names)
        if is_given or utils.parse_flag_from_env(f"ACCELERATE_USE_{variable}"):
            raise StrategyError(
                f"Accelerate's arguments or its config turn on {what}, whose work the strategy "
                f"does. Turn it off, and use strategy.{toggle}."
            )
    if strategy.pipeline:
        raise StrategyError(
            "A pipeline interleaves the forward and backward passes of a batch's parts, but this "
            "script runs forward itself and then hands over a loss. Use strategy.sharding or "
            "tensor_parallel, or a loop of optimizer.train_batch."
        )
    if strategy.gradient_accumulation and not strategy.gradient_accumulation_configs["avg"]:
        raise StrategyError(
            "accelerator.backward divides each loss by gradient_accumulation_steps, but "
            "strategy.gradient_accumulation_configs['avg'] is False. Leave that at True."
        )


def merged_strategy(arguments: Arguments, strategy: DistributedStrategy) -> DistributedStrategy:
    """With the accumulation and the precision that Accelerate has been asked for."""
    strategy = copy.deepcopy(strategy)
    if (k := _accumulation_steps(arguments)) > 1:
        setting = f"gradient_accumulation_steps={k}"
        settings.adopt(strategy, setting, "gradient_accumulation", k_steps=k)
    precision = arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")
    if (precision := str(precision or "no").lower()) in _DTYPES:
        settings.adopt(strategy, f"mixed_precision={precision!r}", "amp", dtype=_DTYPES[precision])
    elif precision != "no":
        raise StrategyError(
            f"mixed_precision must be 'no', 'bf16' or 'fp16', but got {precision!r}. For 8 bits, "
            "use strategy.float8."
        )
    defaults = DistributedStrategy().amp_configs
    for name, value in _options_of(utils.GradScalerKwargs, arguments).items():
        if (option := _SCALER_OPTIONS.get(name)) is None:
            raise StrategyError(
                f"GradScalerKwargs({name}=...) has no counterpart in amp. For a fixed scale, set "
                "strategy.amp_configs['use_dynamic_loss_scaling'] to False."
            )
        if strategy.amp_configs[option] not in (value, defaults[option]):
            raise StrategyError(
                f"GradScalerKwargs has {name}={value}, but strategy.amp_configs[{option!r}] is "
                f"{strategy.amp_configs[option]!r}. Set it in one place."
            )
        strategy.amp_configs[option] = value
    return strategy


def _accumulation_steps(arguments: Arguments) -> int:
    if (plugin := arguments.get("gradient_accumulation_plugin")) is not None:
        return int(plugin.num_steps or 1)
    given = arguments.get("gradient_accumulation_steps", 1)
    return int(os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", str(given)))


def _options_of(kind: type[Any], arguments: Arguments) -> dict[str, Any]:
    """Those of the handler of this class that are not at their defaults."""
    handlers = (each for each in arguments.get("kwargs_handlers") or () if isinstance(each, kind))
    return next((dict(handler.to_kwargs()) for handler in handlers), {})
