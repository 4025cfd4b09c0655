"""The `params.yaml` of the Cerebras model zoo, flat or under `trainer`."""

from __future__ import annotations

import math
import re
from typing import Any

from metaopt.config.keys import Keys, clip, fixed_scale, toggle, window
from metaopt.optim.curves import curve_name
from metaopt.options.config_file import Section
from metaopt.options.typed import located, pick

_OPTIMIZERS = """
    adadelta adafactor adagrad adam adamax adamw asgd lamb lion nadam radam rmsprop rprop sgd
"""
_OPTIMIZER_KEYS = """
    beta1 beta2 betas eps momentum use_nesterov amsgrad correct_bias maximize rho lr_decay lambd
    initial_accumulator_value alpha t0 centered eta1 eta2 etas step_size_min step_size_max
    step_sizes momentum_decay eps1 eps2 decay_rate scale_parameter clip_threshold relative_step
    warmup_init adam weight_decay weight_decay_rate epsilon
"""
_LR = "learning_rate|initial_learning_rate|base_lr"
_STEPS = "steps|decay_steps|total_iters"
_GAMMA = "gamma|decay_rate"
_KERNELS = {
    # Cerebras's models call every matrix of a block linear or dense. In others, a block is an
    # item of a list, and so has a number in its name.
    "decoder_kernel": {"match": "*linear*weight*|*dense*weight*|[0-9]*.*.*", "kind": "kernel"},
    "embedding": {"match": "*embedding*weight*"},
}
_IN_MODEL = re.compile(r"mup_|lr_adjust|freeze|ema$|lora_params|selective_grad|compression")
_CALLBACKS = "lora selectivegrad weightcompression"
"""Those that change what is trained."""


def recognises(document: Section) -> bool:
    optimizer = document.get("optimizer", document)
    trainer = document.get("trainer")
    return (
        bool(document.keys() & {"runconfig", "train_input"})
        or (isinstance(optimizer, Section) and "optimizer_type" in optimizer)
        or (isinstance(trainer, Section) and "init" in trainer)
    )


def convert(keys: Keys) -> dict[str, Any]:
    if "trainer" in keys:
        return _from_trainer(keys.section("trainer").section("init"))
    own = keys if "optimizer_type" in keys else keys.section("optimizer")
    model = keys.section("model")
    if own is not keys:
        keys.unsupported("sparsity", "has no counterpart, so training is dense")
        keys.finish_mixed()
    name = own.choice("optimizer_type", _OPTIMIZERS.split(), "optimizer of Cerebras")
    if isinstance(own.raw.get("learning_rate"), list | Section):
        schedule = _joined(own, own.entries("learning_rate"))
    else:
        schedule = {"type": "constant", "lr": own.number("learning_rate")}
    if name == "adamw" and "correct_bias" not in own:
        own.note("correct_bias", "is absent: True as from release 1.9 on, but False before it")
    recipe = _recipe(name, own, schedule, model)
    recipe["strategy"] = {
        **window(own.count("grad_accum_steps", 1, least=1)),
        **_precision(own, model, model.flag("mixed_precision"), "float16"),
    }
    own.skip("disable_lr_steps_reset log_summaries")
    own.finish(known=_OPTIMIZER_KEYS)
    return recipe


def _from_trainer(init: Keys) -> dict[str, Any]:
    name, own = _named(init.section("optimizer"))
    with located(init.raw, "optimizer"):
        name = pick(name, _OPTIMIZERS.split(), "optimizer of Cerebras")
    if len(schedules := [_trainer_schedule(entry) for entry in init.entries("schedulers")]) > 1:
        raise init.error("schedulers", "has several entries, but a recipe has one schedule")
    lr = own.number("lr|learning_rate", None if schedules else 0.1)
    schedule = schedules[0] if schedules else {"type": "constant", "lr": lr}
    recipe = _recipe(name, own, schedule, init.section("model"))
    precision = init.section("precision")
    recipe["strategy"] = {
        **window(init.section("loop").count("grad_accum_steps", 1, least=1)),
        **_precision(
            precision, precision, precision.flag("enabled", bool(precision.raw)), "bfloat16"
        ),
    }
    precision.skip("log_loss_scale precision_opt_level")
    precision.finish()
    own.finish(known=_OPTIMIZER_KEYS)
    init.unsupported("sparsity", "has no counterpart, so training is dense")
    callbacks = init.raw.get("callbacks")
    for entry in callbacks if isinstance(callbacks, list) else [callbacks]:
        if isinstance(entry, Section):
            Keys(entry, "callbacks.", init.job).unsupported(_CALLBACKS, "is left out")
    init.finish_mixed()
    return recipe


def _named(keys: Keys) -> tuple[str, Keys]:
    """Under `trainer`, a class's name is the key of its settings."""
    if len(keys.raw) != 1:
        raise keys.error(None, f"expected the name of one class, but got {list(keys.raw)}")
    (name,) = keys.raw
    return name, keys.section(name)


def _recipe(name: str, own: Keys, schedule: dict[str, Any], model: Keys) -> dict[str, Any]:
    lr, constant = _first_rate(schedule), schedule.keys() == {"type", "lr"}
    if name == "rprop" and lr != 0.001:
        own.note("learning_rate", "is not used: Cerebras's Rprop always begins with steps of 0.001")
        lr = 0.001
    factors = own.section("adjust_learning_rate")
    groups = [
        {**selection, "lr_factor": factor}
        for kind, selection in _KERNELS.items()
        if (factor := factors.number(kind, 1.0)) != 1
    ]
    factors.finish()
    in_model = filter(_IN_MODEL.match, model.raw)
    model.unsupported(" ".join(in_model), "is left out, since Cerebras's models apply it")
    return {
        "optimizer": {"type": name, "lr": lr if constant else lr or 1.0, **_settings(name, own)},
        "schedule": None if constant or name == "rprop" else schedule,
        "no_decay": ["bias", "norm"],
        "groups": groups,
    }


def _first_rate(schedule: dict[str, Any]) -> float:
    """Any rate above 0 can stand for the optimizer's, since Cerebras's schedules give their own."""
    rates = [schedule.get(key, 0.0) for key in ("lr", "end_lr", "max_lr")]
    return next(filter(None, [*rates, *map(_first_rate, schedule.get("schedules", []))]), 0.0)


def _settings(name: str, own: Keys) -> dict[str, Any]:
    def numbers(**defaults: float) -> dict[str, float]:
        return {key: own.number(key, default) for key, default in defaults.items()}

    def pair(key: str, **defaults: float) -> list[float]:
        return list(own.get(key, tuple[float, float], numbers(**defaults).values(), at_least=0))

    if name == "rprop":
        return {
            "etas": pair("etas", eta1=0.5, eta2=1.2),
            "step_sizes": pair("step_sizes", step_size_min=1e-6, step_size_max=50),
        }
    settings: dict[str, Any] = {"weight_decay": own.number("weight_decay_rate|weight_decay", 0.0)}
    if "adam" in name or name in ("lamb", "lion"):
        betas = numbers(beta1=0.9, beta2=0.99 if name == "lion" else 0.999)
        settings["betas"] = own.betas("betas", betas.values())
    if name not in ("sgd", "asgd", "lion", "adafactor"):
        settings["eps"] = own.number("eps", 1e-8 if name == "rmsprop" else 1e-6)
    if name in ("adamax", "adadelta", "adagrad", "asgd", "sgd") and own.flag("maximize"):
        settings["maximize"] = True

    match name:
        case "sgd":
            settings |= numbers(momentum=0.0, dampening=0.0)
            settings["nesterov"] = own.flag("use_nesterov|nesterov")
        case "adam" | "adamw":
            settings |= {"amsgrad": own.flag("amsgrad"), "eps_before_correction": True}
            if name == "adamw":
                settings["bias_correction"] = own.flag("correct_bias", True)
        case "adadelta":
            settings |= numbers(rho=0.9)
        case "adagrad":
            settings |= numbers(lr_decay=0.0, initial_accumulator_value=0.0)
        case "asgd":
            settings |= numbers(lambd=1e-4, alpha=0.75, t0=1e-6)
        case "rmsprop":
            settings |= {**numbers(alpha=0.99, momentum=0.0), "centered": own.flag("centered")}
        case "nadam":
            settings |= numbers(momentum_decay=0.004)
            own.note(None, "NAdam is torch's. Cerebras's counts one momentum factor twice")
        case "lamb":
            settings |= {"bias_correction": False, "max_weight_norm": 10.0}
            settings["trust_ratio"] = not own.flag("adam")
        case "adafactor":
            settings |= {
                "type": "adafactor_fairseq",
                "eps": pair("eps", eps1=1e-30, eps2=1e-3),
                "decay_rate": own.get("decay_rate", float, -0.8, at_most=0),
                "beta1": own.number("beta1", None),
                "scale_parameter": own.flag("scale_parameter", True),
                **numbers(clip_threshold=1.0),
                **{key: own.flag(key) for key in ("relative_step", "warmup_init")},
            }
    return settings


def _precision(own: Keys, types: Keys, mixed: bool, usual: str) -> dict[str, Any]:
    """Clipping too, which Cerebras keeps beside the loss scale."""
    norm, value = own.number("max_gradient_norm", 0.0), own.number("max_gradient_value", 0.0)
    if norm and value:
        raise own.error("max_gradient_value", "and max_gradient_norm are both set. Choose one")
    fields = toggle("gradient_clip", max_value=value) if value else clip(norm)

    usual = "bfloat16" if types.flag("use_bfloat16") else usual
    dtype = types.choice("fp16_type", ["float16", "bfloat16", "cbfloat16"], "half type", usual)
    if dtype == "cbfloat16" and mixed:
        types.note("fp16_type", "cbfloat16 is Cerebras's own, and bfloat16 takes its place")
    if str(own.raw.get("loss_scaling_factor")).strip().lower() in ("dynamic", "tf_dynamic"):
        own.skip("loss_scaling_factor")
        scaling = {}
    else:
        scaling = fixed_scale(own.get("loss_scaling_factor", float, 1.0, above=0))
    dynamic = {
        "init_loss_scaling": own.get("initial_loss_scale", float, 32768.0, above=0),
        "incr_every_n_steps": own.count("steps_per_increase", 2000, least=1),
        "min_loss_scaling": own.get("min_loss_scale", float, None, above=0),
        "max_loss_scaling": own.get("max_loss_scale", float, None, above=0),
    }
    if mixed and dtype == "float16":
        return fields | toggle("amp", dtype="float16", **(scaling or dynamic))
    return fields | toggle("amp", dtype="bfloat16") if mixed else fields


def _joined(own: Keys, entries: list[Keys]) -> dict[str, Any]:
    if not entries:
        raise own.error("learning_rate", "is empty")
    joint = "sequence"
    for entry in reversed(entries):  # The first one decides.
        with located(entry.raw, "main_scheduler"):
            joint = curve_name(entry.get("main_scheduler", str, "sequence"))
        if joint not in ("sequence", "chain"):
            raise entry.error("main_scheduler", "must be sequential or chained")
    schedules = []
    for entry in entries:
        with located(entry.raw, "scheduler"):
            schedules.append(_schedule(curve_name(entry.get("scheduler", str)), entry))
        if joint == "sequence" and entry is not entries[-1] and "steps" not in schedules[-1]:
            raise entry.error("scheduler", "needs steps, since another schedule follows it")
    return schedules[0] if len(schedules) == 1 else {"type": joint, "schedules": schedules}


def _trainer_schedule(entry: Keys) -> dict[str, Any]:
    spelling, own = _named(entry)
    with located(entry.raw, spelling):
        name = curve_name(spelling)
    own.unsupported("param_group_tags", "is not followed: the schedule drives every group")
    if name not in ("sequence", "chain"):
        return _schedule(name, own)
    schedules = [_trainer_schedule(part) for part in own.entries("schedulers")]
    ends = own.get("milestones", list[int], [], at_least=0)
    for schedule, start, end in zip(schedules, [0, *ends], ends, strict=False):
        if schedule.setdefault("steps", end - start) != end - start:
            inner = dict(schedule)
            schedule.clear()
            schedule.update(type="sequence", schedules=[inner], steps=end - start)
    own.finish()
    return {"type": name, "schedules": schedules}


def _schedule(name: str, own: Keys) -> dict[str, Any]:
    spec: dict[str, Any] = {"type": name}
    if name == "piecewise_constant":
        spec["values"] = own.get("values|learning_rates", list[float], at_least=0)
        spec["boundaries"] = own.get("boundaries|milestones", list[int], at_least=0)
    spec["lr"] = (
        spec["values"][0]
        if "values" in spec
        else own.number(_LR, 1.0)
        if name == "inverse_sqrt"
        else own.number(_LR)
    )
    if steps := own.count(_STEPS, None, least=1):
        spec["steps"] = steps

    match name:
        case "linear" | "polynomial" | "cosine_decay":
            spec |= {"steps": own.count(_STEPS, least=1), "end_lr": own.number("end_learning_rate")}
            own.skip("cycle")
            if name == "polynomial":
                spec["power"] = own.get("power", float, 1.0, above=0)
        case "exponential" | "inverse_exponential_time_decay":
            spec |= {"gamma": own.number(_GAMMA), "decay_steps": steps or 1}
            spec["staircase"] = own.flag("staircase")
            if name != "exponential":
                spec["step_exponent"] = own.number("step_exponent")
        case "inverse_sqrt":
            flat = max(1, own.count("warmup_steps", 1))
            spec |= {"flat_steps": flat, "scale": own.number("scale", 1.0) / math.sqrt(flat)}
        case "cosine_annealing":
            spec |= {"period": own.count("t_max", least=1), "end_lr": own.number("eta_min", 0.0)}
        case "warm_restarts":
            spec |= {"period": own.count("t_0", least=1), "end_lr": own.number("eta_min", 0.0)}
            spec["period_factor"] = own.count("t_mult", 1, least=1)
            own.note(None, "warm restarts are torch's. Cerebras's stall after the first period")
        case "step":
            spec |= {"step_size": own.count("step_size", least=1), "gamma": own.number(_GAMMA)}
        case "multi_step":
            spec |= {"milestones": own.get("milestones", list[int]), "gamma": own.number(_GAMMA)}
        case "multiplicative":
            spec["gamma"] = own.number("coefficient")
        case "lambda":
            spec["function"] = "cerebras"
        case "cyclic":
            modes = ["triangular", "triangular2", "exp_range"]
            spec |= {
                "max_lr": own.number("max_lr"),
                "step_size_up": own.count("step_size_up", 2000, least=1),
                "step_size_down": own.count("step_size_down", None, least=1),
                "mode": own.choice("mode", modes, "cyclic mode", "triangular"),
                "gamma": own.number(_GAMMA, 1.0),
            }
            own.skip("scale_mode")
        case "one_cycle":
            cycle = {
                **spec,
                "steps": own.count("total_steps", 1000, least=1),
                "max_lr": own.number("max_lr"),
                "pct_start": own.get("pct_start", float, 0.3, at_least=0, at_most=1),
                "final_div_factor": own.get("final_div_factor", float, 1e4, above=0),
                "three_phase": own.flag("three_phase"),
                "anneal_strategy": own.choice("anneal_strategy", ["cos", "linear"], "shape", "cos"),
            }
            spec = {"type": "sequence", "schedules": [cycle], "steps": steps} if steps else cycle
    own.finish(known="power")
    return spec
