"""The flags and YAML files of Graphcore's PyTorch examples: the CNNs, BERT and its relatives."""

from __future__ import annotations

import math
from typing import Any

from metaopt.config.keys import Keys, fixed_scale, toggle, window
from metaopt.errors import StrategyError
from metaopt.options.config_file import Section, key_of
from metaopt.options.typed import suggest

_MARKS = """
    device_iterations replication_factor lr_epoch_decay lr_scheduler_freq pipeline_splits
    enable_stochastic_rounding half_partial enable_half_partials replicated_tensor_sharding
    layers_per_ipu ipus_per_replica available_memory_proportion auto_loss_scaling
"""
_OWN_VALUES = {"16.16", "16.32", "32.32", "sgd_combined", "lambnobiascorrection"}
_HINTS = """
    lr_schedule loss_scaling gradient_accumulation replicas warmup_epoch lr_warmup training_steps
    rmsprop_decay
"""
"""Other scripts have keys of these names too, so it takes three to tell."""
_NOT_BERT = "warmup_steps|warmup_epochs|adam_betas|beta1|bias_correction|momentum|precision"
_KNOWN = """
    momentum rmsprop_decay optimizer_eps lr_decay lr_epoch_decay adam_betas adam_eps bias_correction
    lr_warmup warmup_steps warmup_epochs
"""
_HARMLESS = """
    half_partial enable_half_partials offload_optimizer optimizer_state_offchip state_onchip epoch
    loss_velocity_scaling_ratio layer_norm_eps norm_eps batchnorm_momentum use_combined_accum
    training_steps epochs num_epochs accum_type
"""


def recognises(document: Section) -> bool:
    configs = [document, *(value for value in document.values() if isinstance(value, Section))]
    return any(
        config.keys() & _MARKS.split()
        or {str(config.get(key)).lower() for key in ("precision", "optimizer")} & _OWN_VALUES
        or len(config.keys() & _HINTS.split()) >= 3
        for config in configs
        if "type" not in config
    )


def may_own(flags: Section) -> bool:
    """Whether there is a flag that Graphcore's examples have, and fairseq has not."""
    return bool(flags.keys() & f"{_HINTS} precision learning_rate epoch config blr".split())


def select(document: Section, name: str | None) -> Section:
    """One of the named configs that a YAML file holds."""
    if not document or not all(isinstance(value, Section) for value in document.values()):
        if name is not None:
            raise StrategyError(f"it holds one config, and none with the name {name!r}.")
        return document
    if name is None and len(document) > 1:
        raise StrategyError(
            f"it holds several configs: {', '.join(document):.400}. Choose one with name= in "
            "from_config, or --name in metaopt convert."
        )
    if (key := next(iter(document)) if name is None else key_of(name)) not in document:
        raise StrategyError(f"it has no config {name!r}. {suggest(key, document)}")
    return document[key]  # type: ignore[no-any-return]


def convert(keys: Keys) -> dict[str, Any]:
    if keys.job.flags and "config" in keys:
        raise keys.error(
            "config", "names a config of a YAML file. Import that, with values for the rest"
        )
    if "blr" in keys:
        raise keys.error("blr", "belongs to an example that works out its rate in code. Give lr")
    is_cnn = "learning_rate|training_steps|lr_warmup|replication_factor|random_seed" not in keys
    recipe = _cnn(keys) if is_cnn else _transformer(keys)
    recipe["strategy"] = {
        **window(keys.count("gradient_accumulation", 1, least=1)),
        **_precision(keys, "16.16" if is_cnn else None),
    }
    keys.ranks("replicas|replication_factor")
    recomputes = keys.choice("recompute_mode", ["auto", "manual"], "recompute_mode", None)
    if keys.flag("enable_recompute") | keys.flag("recompute_checkpoint_every_layer") or recomputes:
        recipe["strategy"] |= toggle("recompute")
    if keys.flag("replicated_tensor_sharding|enable_rts|enable_optimizer_rts"):
        recipe["strategy"] |= toggle("sharding", stage=1)
    keys.unsupported(
        "weight_avg_strategy", "averages checkpoints afterwards. strategy.ema is the nearest"
    )
    keys.skip(f"weight_avg_exp_decay {_HARMLESS}")
    keys.finish_mixed(_KNOWN)
    return {"no_decay": ["vector"], **recipe}


def _cnn(keys: Keys) -> dict[str, Any]:
    names = ["sgd", "sgd_combined", "adamw", "rmsprop", "rmsprop_tf"]
    name = keys.choice("optimizer", names, "optimizer of Graphcore's CNNs", "sgd")
    spec = {"type": name.removesuffix("_combined"), "lr": keys.number("lr", 0.01)}
    spec["weight_decay"] = keys.number("weight_decay", 1e-4)
    if name != "adamw":
        spec["momentum"] = keys.number("momentum", 0.0)
    if not name.startswith("sgd"):
        spec["eps"] = keys.number("optimizer_eps", 1e-8)
    if name.startswith("rmsprop"):
        spec["alpha"] = keys.number("rmsprop_decay", 0.99)
    return {"optimizer": spec, "schedule": _cnn_schedule(keys)}


def _cnn_schedule(keys: Keys) -> Any:
    name = keys.choice("lr_schedule", ["step", "cosine", "exponential"], "lr_schedule", "step")
    warm, drops = keys.number("warmup_epoch", 0), keys.get("lr_epoch_decay", list[float], [])
    frequency = keys.get("lr_scheduler_freq", float, 0, at_least=0, at_most=1e9)
    gamma = keys.get("lr_decay", float, 0.5, at_least=0, at_most=1)
    if name == "step" and not (warm or drops):
        return None
    epoch = keys.per_epoch("lr_schedule")
    interval = epoch / frequency if frequency else 1.0
    curve: dict[str, Any]
    if name == "step":
        curve = {"type": "multi_step", "milestones": [epoch * at for at in drops], "gamma": gamma}
    elif name == "cosine":
        curve = {"type": "cosine_decay", "steps": epoch * keys.count("epoch", 10, least=1)}
    else:  # One decay for each change of the rate.
        curve = {"type": "exponential", "gamma": gamma, "decay_steps": interval, "staircase": True}
    if interval > 1 and name != "exponential":
        curve["interval"] = interval
    ramp = {"type": "constant", "warmup_steps": round(warm * epoch)}
    return {"type": "chain", "schedules": [curve, ramp]} if warm else curve


def _transformer(keys: Keys) -> dict[str, Any]:
    names = ["AdamW", "LAMB", "LAMBNoBiasCorrection", "Adam", "SGD"]
    name = keys.choice("optimizer", names, "optimizer of Graphcore's transformers", "AdamW").lower()
    is_bert = _NOT_BERT not in keys
    spec: dict[str, Any] = {"type": name[:4] if "lamb" in name else name}
    spec |= {"lr": keys.number("learning_rate"), "weight_decay": keys.number("weight_decay", 0.0)}
    if name == "sgd":
        spec["momentum"] = keys.number("momentum", 0.0)
    else:
        betas = [keys.number("beta1", 0.9), keys.number("beta2", 0.999)]
        spec["betas"] = keys.betas("adam_betas", betas)
        spec["eps"] = keys.number("adam_eps|eps", 1e-6 if is_bert else 1e-8)
        corrected = name == "lamb" or not (is_bert or name == "lambnobiascorrection")
        spec["bias_correction"] = keys.flag("bias_correction", corrected)
    if keys.flag("enable_half_first_order_momentum"):
        keys.note(
            "enable_half_first_order_momentum", "is not followed. state_dtype narrows both moments"
        )
    for key in ("first_order_type", "second_order_type"):
        if keys.choice(key, ["fp16", "fp32"], "type", "fp32") == "fp16":
            keys.note(key, "is not followed: the moment is kept in float32")
    if keys.choice("reduction_type", ["mean", "sum"], "reduction_type", "mean") == "sum":
        keys.note("reduction_type", "is not followed: the gradient is the mean")

    recipe = {"optimizer": spec, "schedule": _transformer_schedule(keys)}
    if is_bert:
        recipe["no_decay"] = ["vector", "bias"]
        if "lamb" in name:
            recipe["groups"] = [{"kind": "bias", "trust_ratio": False}]
    return recipe


def _transformer_schedule(keys: Keys) -> Any:
    name = keys.choice("lr_schedule", ["constant", "linear", "cosine"], "lr_schedule", "constant")
    if name == "constant":
        keys.skip("lr_warmup warmup_steps")
        return None
    if "training_steps" in keys or "num_epochs|epochs" not in keys:
        total = keys.count("training_steps", least=1)
    else:
        key = "num_epochs" if "num_epochs" in keys else "epochs"
        total = math.floor(keys.get(key, float, above=0) * keys.per_epoch(key))
    if "warmup_epochs" in keys:
        warm = round(keys.number("warmup_epochs") * keys.per_epoch("warmup_epochs"))
    else:
        share = keys.get("lr_warmup", float, 0.0, at_least=0, at_most=1)
        warm = keys.count("warmup_steps", math.floor(share * total))
    kind = "linear" if name == "linear" else "cosine_decay"
    return {"type": kind, "steps": max(total, warm), "warmup_steps": warm}


def _precision(keys: Keys, default: str | None) -> dict[str, Any]:
    key = "precision"
    precision = default
    if key in keys:  # Unquoted, it is a number.
        precision = f"{keys.number(key):.2f}"
        if precision not in ("16.16", "16.32", "32.32"):
            raise keys.error(key, "must be 16.16, 16.32 or 32.32")
    elif default:
        keys.note(key, f"is absent, so it is {default}: float16 weights with no float32 copy")
    keys.skip(key)
    scale, automatic = keys.get("loss_scaling", float, 1.0, above=0), keys.flag("auto_loss_scaling")
    rounds = keys.flag("enable_stochastic_rounding|stochastic_rounding")
    first = keys.get("initial_loss_scaling", float, scale, above=0)
    if precision is None and (scale != 1 or automatic):
        keys.note(
            "loss_scaling", "has no effect, since no precision is named. Turn on strategy.amp"
        )
    if precision in (None, "32.32"):
        return {}
    if rounds and precision == "16.16":
        keys.note(key, "16.16 counts on the IPU's stochastic rounding. 16.32 is safer here")
    if first != scale and not automatic:
        keys.note("initial_loss_scaling", f"is not followed: the scale is {scale:g} from the start")
    scaling = {"init_loss_scaling": first} if automatic else fixed_scale(scale)
    mode = "memory_efficient" if precision == "16.16" else "master"
    return toggle("amp", mode=mode, dtype="float16", **scaling)
