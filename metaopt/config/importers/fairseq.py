"""fairseq's flags, and its Hydra YAML."""

from __future__ import annotations

import re
from typing import Any

from metaopt.config.keys import Keys, clip, toggle, window
from metaopt.options.config_file import Section
from metaopt.options.typed import Text

_MARKS = """
    optimization distributed_training update_freq warmup_updates max_update total_num_update
    warmup_init_lr force_anneal
"""
_SECTIONS = "common distributed_training bmuf ema lr_scheduler optimizer optimization"
_OTHER_SECTIONS = "task model criterion dataset checkpoint generation hydra common_eval"
_OPTIMIZERS = "adam cpu_adam sgd nag adafactor adadelta adagrad adamax lamb composite"
_SCHEDULERS = """
    fixed inverse_sqrt polynomial_decay cosine tri_stage step triangular manual reduce_lr_on_plateau
    pass_through
"""
_KNOWN = """
    adam_betas adam_eps fp16_adam_stats momentum adafactor_eps clip_threshold decay_rate beta1
    scale_parameter relative_step warmup_init adadelta_rho adadelta_eps adamax_betas adamax_eps
    lamb_betas lamb_eps no_bias_correction warmup_updates warmup_init_lr force_anneal lr_shrink
    power end_learning_rate total_num_update min_lr max_lr lr_period_updates t_mult init_lr_scale
    final_lr_scale warmup_steps hold_steps decay_steps phase_ratio lr_decay lr_deacy_period
    shrink_min
"""
_HARMLESS = """
    max_update max_epoch fp16_no_flatten_grads use_old_adam reset_optimizer reset_lr_scheduler
    no_save_optimizer_state optimizer_overrides skip_remainder_batch stop_time_hours tpu
    on_cpu_convert_precision gradient_as_bucket_view amp_batch_retries fp32_reduce_scatter
    fp16_init_scale fp16_scale_window threshold_loss_scale min_loss_scale amp_init_scale
    amp_scale_window global_sync_iter block_momentum block_lr warmup_iterations use_nbm average_sync
    ema_decay ema_fp32 no_reshard_after_forward cpu_offload
"""


def recognises(document: Section) -> bool:
    return bool(document.keys() & _MARKS.split()) or any(
        isinstance(section := document.get(name), Section) and "_name" in section
        for name in ("optimizer", "lr_scheduler", "task")
    )


def convert(keys: Keys) -> dict[str, Any]:
    if keys.job.flags and "config_dir|config_name" in keys:
        raise keys.error(
            "config_name", "points to a YAML file. Import that one, with values for the rest"
        )
    sections = [
        keys.raw.get(name) for name in ("optimizer", "lr_scheduler", "optimization", "bmuf")
    ]
    own = [key for section in sections if isinstance(section, Section) for key in section]
    keys = _flat(keys)
    optimizer = _optimizer(keys)
    if "lr" not in keys:
        keys.note("lr", "is absent, so the rate is fairseq's default of 0.25")
    rates = keys.get("lr", list[float], [0.25], at_least=0)
    optimizer = {"type": optimizer["type"], "lr": rates[0], **optimizer}
    schedule = _schedule(keys, rates)

    frequencies = keys.get("update_freq", list[int], [1], at_least=1)
    if len(set(frequencies)) > 1:
        keys.note("update_freq", f"changes with the epoch, but stays at {frequencies[0]} here")
    ranks = keys.ranks("distributed_world_size")
    keys.split("model_parallel_size")
    strategy = {
        **window(frequencies[0]),
        **clip(keys.number("clip_norm", 0.0)),
        **_precision(keys, ranks or keys.job.ranks, frequencies[0]),
        **_parallel(keys),
    }
    keys.unsupported("sentence_avg", "is up to the loop: give backward the sentences as weight")
    if keys.get("stop_min_lr", float, -1.0) > 0:
        keys.note("stop_min_lr", "is up to the loop: nothing here ends training")
    keys.skip(_HARMLESS)
    keys.finish_mixed(_KNOWN, surely=own)
    return {"optimizer": optimizer, "schedule": schedule, "strategy": strategy}


def _flat(keys: Keys) -> Keys:
    """The YAML's sections as one, with the flags' names. Keys at the top come last, and so win."""
    flat, top = Section(), keys.raw
    for name in _SECTIONS.split():
        if isinstance(section := top.get(name), Section):
            for key, value in section.items():
                flat.put(
                    name if key == "_name" else key, _resolved(value, top), section.places.get(key)
                )
    for key, value in top.items():
        if not isinstance(value, Section):
            flat.put(key, value, top.places.get(key))
    if not keys.job.flags:
        keys.skip(" ".join([*_SECTIONS.split(), _OTHER_SECTIONS, *flat]))
        keys.finish(quiet=True)
    merged = Keys(flat, "", keys.job)
    merged.skip(
        " ".join(name for name in _SECTIONS.split() if name not in ("optimizer", "lr_scheduler"))
    )
    return merged


def _resolved(value: Any, top: Section) -> Any:
    """Hydra's `${optimization.lr}`. One that leads nowhere stays, and counts as left open."""
    if isinstance(value, Text) and (link := re.fullmatch(r"\$\{([\w.]+)\}", value.strip())):
        target: Any = top
        for key in link[1].lower().split("."):
            target = target.get(key) if isinstance(target, Section) else None
        return value if target is None else target
    return value


def _optimizer(keys: Keys) -> dict[str, Any]:
    name = keys.choice("optimizer", _OPTIMIZERS.split(), "optimizer of fairseq")
    spec: dict[str, Any] = {"type": name, "weight_decay": keys.number("weight_decay|wd", 0.0)}
    match name:
        case "composite":
            raise keys.error(
                "optimizer", "composite has its groups in the model's code. Use groups"
            )
        case "adam" | "cpu_adam":
            spec |= {"type": "adamw", "betas": keys.betas("adam_betas")}
            spec |= {"eps": keys.number("adam_eps", 1e-8), "eps_before_correction": True}
            if keys.flag("fp16_adam_stats"):
                spec["state_dtype"] = "float16"
        case "sgd":
            spec["momentum"] = keys.number("momentum", 0.0)
        case "nag":
            spec |= {"type": "sgdw", "momentum": keys.number("momentum", 0.99), "nesterov": True}
        case "adafactor":
            spec |= {
                "type": "adafactor_fairseq",
                "eps": list(
                    keys.get("adafactor_eps", tuple[float, float], (1e-30, 1e-3), at_least=0)
                ),
                "clip_threshold": keys.get("clip_threshold", float, 1.0, above=0),
                "decay_rate": keys.get("decay_rate", float, -0.8, at_most=0),
                "beta1": keys.get("beta1", float, None, at_least=0, below=1),
                **{k: keys.flag(k) for k in ("scale_parameter", "relative_step", "warmup_init")},
            }
        case "adadelta":
            spec |= {
                "rho": keys.number("adadelta_rho", 0.9),
                "eps": keys.number("adadelta_eps", 1e-6),
            }
        case "adamax":
            spec |= {"betas": keys.betas("adamax_betas"), "eps": keys.number("adamax_eps", 1e-8)}
            if keys.flag("no_bias_correction"):
                raise keys.error("no_bias_correction", "has no counterpart in torch's Adamax")
            if spec["weight_decay"]:
                keys.note("weight_decay", "is added to the gradient. fairseq's Adamax decouples it")
        case "lamb":
            spec |= {"betas": keys.betas("lamb_betas"), "eps": keys.number("lamb_eps", 1e-8)}
            keys.note("optimizer", "lamb is the paper's. fairseq runs Apex's, which also clips")
    return spec


def _schedule(keys: Keys, rates: list[float]) -> Any:
    name, lr = (
        keys.choice("lr_scheduler", _SCHEDULERS.split(), "scheduler of fairseq", "fixed"),
        rates[0],
    )
    if name == "fixed":
        return _fixed(keys, rates)
    if len(rates) > 1:
        raise keys.error("lr", f"has a rate for each epoch, which {name} does not take")
    if name in ("manual", "reduce_lr_on_plateau", "pass_through"):
        keys.note(
            "lr_scheduler", f"{name} is up to the loop: the rate stays at {lr:g} until you set it"
        )
        return None
    if name == "tri_stage":
        return _tri_stage(keys, lr)
    if name == "triangular":
        half = keys.get("lr_period_updates", float, 5000, at_least=2) // 2
        cycle = {"type": "cyclic", "max_lr": keys.number("max_lr"), "step_size_up": int(half)}
        shrink = keys.number("lr_shrink", 0.1)
        if not keys.flag("shrink_min"):
            return {**cycle, "peak_gamma": shrink}
        drops = {"type": "step", "step_size": 2 * int(half), "gamma": shrink}
        return {"type": "chain", "schedules": [cycle, drops]}

    warm = keys.count("warmup_updates", 4000 if name == "inverse_sqrt" else 0)
    if name == "polynomial_decay":
        total = keys.count("total_num_update", None) or keys.count("max_update", least=1)
        end, power = keys.number("end_learning_rate", 0.0), keys.get("power", float, 1.0, above=0)
        fall = {"steps": max(total, warm), "end_lr": end, "power": power}
        return {"type": "polynomial", "warmup_steps": warm, **fall}

    floor = 0.0 if name == "inverse_sqrt" else keys.number("min_lr", 0.0)
    start = keys.get("warmup_init_lr", float, -1.0)
    ramp = {"warmup_steps": warm, "warmup_lr": floor if start < 0 else start}
    if name == "inverse_sqrt":
        return {"type": name, **ramp}
    if name == "step":
        drops = {"decay_steps": keys.count("lr_deacy_period", 25000, least=1), "staircase": True}
        gamma = keys.number("lr_decay", 0.5)
        return {"type": "exponential", **ramp, **drops, "gamma": gamma, "min_lr": floor}
    peak: dict[str, float] = {}
    if "max_lr" in keys:
        peak, floor = {"lr": keys.number("max_lr")}, lr
        keys.note("max_lr", "is from an old release, so lr is the floor and min_lr is not used")
    if (period := int(keys.get("lr_period_updates", float, -1))) <= 0:
        period = keys.count("max_update", least=warm + 1) - warm
    return {
        "type": "warm_restarts",
        **peak,
        **ramp,
        "warmup_lr": floor if start < 0 else start,
        "period": period,
        "end_lr": floor,
        "period_factor": keys.get("t_mult", float, 1.0, at_least=1),
        "gamma": keys.number("lr_shrink", 0.1),
    }


def _fixed(keys: Keys, rates: list[float]) -> Any:
    warm, anneal = keys.count("warmup_updates", 0), keys.count("force_anneal|fa", None, least=1)
    ramp = {"type": "constant", "warmup_steps": warm, "offset": 1}
    if anneal is None and len(rates) == 1:
        return ramp if warm else None
    epoch = keys.per_epoch("lr" if anneal is None else "force_anneal")
    values = rates if anneal is None else rates[: anneal - 1]
    curves: list[dict[str, Any]] = []
    if values:
        boundaries = [epoch * index for index in range(1, len(values))]
        curves.append({"type": "piecewise_constant", "values": values, "boundaries": boundaries})
    if anneal is not None:
        if curves:
            curves[0]["steps"] = epoch * (anneal - 1)
        shrink = keys.number("lr_shrink", 0.1)
        curves.append(
            {"type": "step", "lr": rates[-1] * shrink, "step_size": epoch, "gamma": shrink}
        )
    return {"type": "chain", "schedules": [curves, ramp]} if warm else curves


def _tri_stage(keys: Keys, lr: float) -> list[dict[str, Any]]:
    if "phase_ratio" in keys:
        shares = keys.get("phase_ratio", tuple[float, float, float], at_least=0, at_most=1)
        total = keys.count("max_update", least=1)
        warm, hold, decay = (int(total * share) for share in shares)
    else:
        warm, hold, decay = (keys.count(f"{k}_steps", 0) for k in ("warmup", "hold", "decay"))
    start, scale = lr * keys.number("init_lr_scale", 0.01), keys.number("final_lr_scale", 0.01)
    if not decay:
        raise keys.error(
            "lr_scheduler", "tri_stage needs decay_steps, or a phase_ratio that has some"
        )
    stages = [
        {"type": "constant", "steps": warm + hold, "warmup_steps": warm, "warmup_lr": start},
        {"type": "exponential", "steps": decay, "gamma": scale, "decay_steps": decay},
        {"type": "constant", "lr": lr * scale},
    ]
    return stages if warm + hold else stages[1:]


def _precision(keys: Keys, ranks: int | None, k_steps: int) -> dict[str, Any]:
    lean = {half: keys.flag(f"memory_efficient_{half}") for half in ("bf16", "fp16")}
    on = [half for half in lean if keys.flag(half) or lean[half]]
    autocast = keys.flag("amp")
    mode = "memory_efficient" if any(lean.values()) else "master"
    if "bf16" in on:
        return toggle("amp", mode=mode, dtype="bfloat16")
    if not (on or autocast):
        return {}
    prefix = "fp16" if on else "amp"
    if (patience := keys.count(f"{prefix}_scale_window", None, least=1)) is None:
        patience = max(1, 2**14 // (ranks or 1) // k_steps)
        if ranks is None:
            keys.note(f"{prefix}_scale_window", "depends on the ranks, and is worked out for one")
    floor = keys.number("threshold_loss_scale", 0.0) or keys.number("min_loss_scale", 1e-4)
    keys.unsupported("fp16_scale_tolerance", "is not followed: every overflow halves the scale")
    return toggle(
        "amp",
        mode=mode if on else "autocast",
        dtype="float16",
        init_loss_scaling=keys.get(f"{prefix}_init_scale", float, 128.0, above=0),
        incr_every_n_steps=patience,
        min_loss_scaling=floor or None,
    )


def _parallel(keys: Keys) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    backend = str(keys.get("ddp_backend", str, "pytorch_ddp")).lower()
    if backend == "fully_sharded":
        stage = 2 if keys.flag("no_reshard_after_forward") else 3
        fields |= toggle("sharding", stage=stage, offload=keys.flag("cpu_offload") or None)
    elif backend in ("slowmo", "slow_mo"):
        keys.note("ddp_backend", "slowmo has no counterpart. strategy.bmuf is the nearest")
    if keys.choice("zero_sharding", ["os"], "zero_sharding", None) and not fields:
        fields |= toggle("sharding", stage=1)
    if keys.choice("ddp_comm_hook", ["fp16"], "ddp_comm_hook", None):
        fields |= toggle("fp16_allreduce")
    if keys.flag("checkpoint_activations"):
        fields |= toggle("recompute")
    if keys.flag("store_ema"):
        fields |= toggle("ema", decay=keys.get("ema_decay", float, 0.9999, at_least=0, below=1))
        keys.unsupported("ema_start_update", "is not followed: the average begins at once")
        if keys.count("ema_update_freq", 1) != 1:
            keys.note("ema_update_freq", "is not followed: every update counts")
    if keys.flag("use_bmuf"):
        momentum = keys.get("block_momentum", float, 0.875, at_least=0, below=1)
        fields |= toggle(
            "bmuf",
            global_sync_iter=keys.count("global_sync_iter", 50, least=1),
            block_momentum=momentum,
            # Without momentum, fairseq takes the plain mean.
            block_lr=keys.get("block_lr", float, 1.0, above=0) if momentum else 1.0,
            warmup_iterations=keys.count("warmup_iterations", 500),
            use_nbm=keys.flag("use_nbm"),
            average_sync=keys.flag("average_sync"),
        )
    return fields
