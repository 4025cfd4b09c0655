"""DeepSpeed's JSON config."""

from __future__ import annotations

import re
from typing import Any, Literal

from metaopt.config.keys import BLANK, Keys, clip, fixed_scale, toggle, window
from metaopt.config.optimizers import defaults_of, options_for
from metaopt.options.config_file import Section
from metaopt.options.typed import squeezed

_MARKS = "train_micro_batch_size_per_gpu zero_optimization torch_autocast steps_per_print"
_SHARED_MARKS = "train_batch_size gradient_accumulation_steps gradient_clipping scheduler"
"""Trainers' configs have these too, beside `_OF_TRAINERS`."""
_OF_TRAINERS = "learning_rate lr model model_name_or_path output_dir dataset datasets epochs"
_TORCH = "adadelta adafactor adagrad adamax asgd nadam radam rmsprop rprop sgd"
_SCHEDULERS = "WarmupLR WarmupDecayLR WarmupCosineLR OneCycle LRRangeTest"
_HALVES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "bfp16": "bfloat16"}
_HARMLESS = """
    steps_per_print wall_clock_breakdown memory_breakdown dump_state tensorboard wandb comet
    csv_monitor comms_logger flops_profiler autotuning checkpoint aio timers compile
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients sparse_gradients
    gradient_predivide_factor dataloader_drop_last use_node_local_storage load_universal_checkpoint
    hybrid_engine disable_allgather
"""
_ZERO_TUNING = re.compile(
    r"stage3_|allgather_|reduce_|overlap_comm|contiguous_|sub_group_size|round_robin|memory_eff"
    r"|gather_(16bit|fp16)|cpu_offload_use|ignore_unused|load_from|elastic_|legacy_|use_multi"
)


def recognises(document: Section) -> bool:
    optimizer = document.get("optimizer")
    return (
        bool(document.keys() & _MARKS.split())
        or bool(
            document.keys() & _SHARED_MARKS.split() and not document.keys() & _OF_TRAINERS.split()
        )
        or any(isinstance(document.get(key), Section) for key in ("fp16", "bf16", "bfloat16"))
        or (isinstance(optimizer, Section) and "params" in optimizer)
    )


def convert(keys: Keys) -> dict[str, Any]:
    keys.job.blanks = (BLANK, "auto")
    recipe = _optimizer(keys.section("optimizer")) if "optimizer" in keys else {}
    if "scheduler" in keys:
        recipe["schedule"] = _schedule(keys.section("scheduler"), recipe.get("optimizer"))
    if "gradient_clipping" not in keys:
        keys.note("gradient_clipping", "is absent: 1.0 as in DeepSpeed 0.20, but off in older ones")
    recipe["strategy"] = {
        **window(_accumulation(keys)),
        **clip(keys.number("gradient_clipping", 1.0)),
        **_precision(keys),
        **_zero(keys),
    }
    wire = squeezed(keys.get("communication_data_type", str, "fp32")).removeprefix("torch.")
    if (dtype := _HALVES.get(wire, wire)) in _HALVES.values():
        recipe["strategy"] |= toggle("fp16_allreduce", dtype=dtype)
    elif wire not in ("fp32", "float32", "float"):
        raise keys.error("communication_data_type", "must be fp16, bf16 or fp32")

    types = keys.section("data_types")
    if squeezed(types.get("grad_accum_dtype", str, "fp32")) != "fp32":
        types.note("grad_accum_dtype", "is not followed: gradients are summed in float32")
    types.finish()
    keys.unsupported(
        "activation_checkpointing",
        "only tunes the model's own calls in DeepSpeed. To recompute, turn on strategy.recompute",
    )
    keys.unsupported(
        "data_efficiency curriculum_learning elasticity",
        "is left out: the order, length and size of batches are up to your loader",
    )
    if isinstance(keys.raw.get("tensor_parallel"), Section):
        parallel = keys.section("tensor_parallel")
        parallel.split("autotp_size")
        parallel.section("tp").split("tp_size")
    keys.skip(f"optimizer scheduler {_HARMLESS}")
    keys.finish(about=re.compile(r"^[^_]"))  # People write comments as keys that begin with _.
    return recipe


def _accumulation(keys: Keys) -> int:
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    keys.skip(" ".join(sizes))
    total, micro, steps = (None if keys.is_blank(k) else keys.count(k, None, 1) for k in sizes)
    ranks = keys.job.ranks
    if steps is None and total and micro:
        if ranks is None:
            raise keys.error(sizes[0], "depends on the number of ranks. Give it with --ranks")
        if total % (micro * ranks):
            raise keys.error(
                sizes[0], f"is {total}, but a micro-batch on {ranks} ranks is {micro * ranks}"
            )
        return total // (micro * ranks)  # type: ignore[no-any-return]
    if steps and total and micro and ranks and total != micro * steps * ranks:
        keys.note(
            sizes[0], f"is {total}, but on {ranks} ranks an update has {micro * steps * ranks}"
        )
    return steps or keys.count(sizes[2], 1)  # type: ignore[no-any-return]


def _optimizer(section: Keys) -> dict[str, Any]:
    own = section.section("params")
    spelling = squeezed(section.get("type", str))
    if re.match(r"onebit|zeroone|mu(adam|sgd)", spelling):
        raise section.error(
            "type",
            "has no counterpart. Use the plain optimizer, with strategy.powersgd for compression "
            "or lr_factor for muP",
        )
    if spelling in ("fusedadam", "cpuadam", "deepspeedcpuadam", "fusedlamb"):
        name = spelling[-4:]
        section.skip("type")
    else:
        name = section.choice(
            "type", ["adam", "adamw", "lamb", "lion", "muon", *_TORCH.split()], "optimizer"
        )
    section.skip("legacy_fusion")
    section.finish()

    spec: dict[str, Any] = {"type": name}
    recipe: dict[str, Any] = {"optimizer": spec}
    if name in _TORCH.split():
        for key, option in options_for(name).items():
            if (value := own.get(key, option.type, None, **option.bounds)) is not None:
                spec[key] = list(value) if isinstance(value, tuple) else value
        spec.setdefault("lr", defaults_of(name)["lr"])
    else:
        lr, beta2, eps = (3e-4, 0.95, 1e-10) if name == "muon" else (1e-3, 0.999, 1e-8)
        spec["lr"] = own.number("lr", lr)
        spec["weight_decay"] = own.number("weight_decay", 0.0)
        spec["betas"] = own.betas("betas", (0.9, beta2))
        if name != "lion":
            spec["eps"] = own.number("eps", eps)
            spec["bias_correction"] = own.flag("bias_correction", True)
    if name in ("adam", "adamw", "muon"):
        spec["type"] = "adamw" if own.flag("adam_w_mode", True) or name == "adamw" else "adam"
        if own.flag("torch_adam") and spec["type"] == "adamw" and name != "muon":
            spec["weight_decay"] = own.number("weight_decay", 0.01)  # torch's own default.
        if own.flag("amsgrad"):
            spec["amsgrad"] = True
    if name == "lamb":
        spec["trust_bounds"] = [own.number("min_coeff", 0.01), own.number("max_coeff", 10.0)]
        if spec["bias_correction"]:
            own.note(None, "Lamb is the paper's. DeepSpeed corrects the bias outside the ratio")
    if name == "muon":
        muon = {"type": "muon", "lr": own.number("muon_lr", own.number("lr", 0.02))}
        muon |= {"momentum": own.number("momentum", 0.95), "weight_decay": spec["weight_decay"]}
        spec["lr"] = own.number("adam_lr", spec["lr"])
        # DeepSpeed goes by the names alone, so GPT-2's wte gets Muon.
        matrices = {"kind": "matrix", "exclude": "*embed*|*lm_head*", "optional": True}
        recipe["groups"] = [{**matrices, "optimizer": muon}]
        own.note(None, "Muon is torch's, which takes only matrices. Adam has the rest")
    own.skip("torch_adam fused foreach set_grad_none fp32_optimizer_states")
    own.finish()
    return recipe


def _schedule(section: Keys, optimizer: dict[str, Any] | None) -> list[dict[str, Any]]:
    own, name = section.section("params"), section.choice("type", _SCHEDULERS.split(), "scheduler")
    section.finish()
    if own.get("last_batch_iteration", int, -1) != -1:
        own.note("last_batch_iteration", "is not followed: metaopt.load brings the step back")
    if name == "OneCycle":
        curves = _one_cycle(own)
    elif name == "LRRangeTest":
        lr = own.number("lr_range_test_min_lr", 1e-3)
        size, far = own.count("lr_range_test_step_size", 2000, least=1), 10**6
        end = lr * (1 + own.number("lr_range_test_step_rate", 1.0) * far)
        interval = size if own.flag("lr_range_test_staircase") else 1
        curves = [
            {"type": "linear", "lr": lr, "end_lr": end, "steps": size * far, "interval": interval}
        ]
    elif optimizer is None and (name == "WarmupCosineLR" or "warmup_max_lr" not in own):
        raise section.error("type", "takes its rate from the optimizer, but the config names none")
    else:
        curves = _warm_up(name, own, optimizer["lr"] if optimizer else 0.0)
    own.finish()
    return curves


def _warm_up(name: str, own: Keys, lr: float) -> list[dict[str, Any]]:
    """DeepSpeed's schedules lag by a step: the first update comes before their step 0."""
    steps = max(2, own.count("warmup_num_steps", 1000))
    shape = own.choice("warmup_type", ["log", "linear"], "warmup_type", "log")
    if name == "WarmupCosineLR":
        first, low, peak = 0.0, lr * own.number("warmup_min_ratio", 0.0), lr
    else:
        first = low = own.number("warmup_min_lr", 0.0)
        peak = own.number("warmup_max_lr", lr if name == "WarmupLR" else 0.001)
    ramp = {"lr": peak, "warmup_steps": steps, "warmup_lr": low, "warmup_type": shape}
    curves = [{"type": "constant", "lr": first, "steps": 1}, {"type": "constant", **ramp}]
    if name != "WarmupLR":
        curves[1]["steps"] = steps
        rest = own.count("total_num_steps", least=1) - steps
        fall = {"lr": peak, "steps": max(1, rest)}
        if name == "WarmupDecayLR":
            curves.append({"type": "linear", **fall, "end_lr": low, "offset": int(rest < 1)})
        else:
            end = lr * own.number("cos_min_ratio", 1e-4)
            curves.append({"type": "cosine_decay", **fall, "end_lr": end, "offset": 1})
    return curves


def _one_cycle(own: Keys) -> list[dict[str, Any]]:
    lr, up = own.number("cycle_min_lr"), own.count("cycle_first_step_size", 2000, least=1)
    down = own.count("cycle_second_step_size", up, least=1)
    cycle = {"max_lr": own.number("cycle_max_lr"), "step_size_up": up, "step_size_down": down}
    rate, size = own.number("decay_lr_rate", 0.0), own.count("decay_step_size", 0)
    decay = {"gamma": rate if size else 0.0, "decay_steps": size or 1}
    if own.flag("cycle_momentum", True):
        own.note("cycle_momentum", "is not followed: the betas stay as the optimizer has them")
    own.skip("cycle_min_mom cycle_max_mom decay_mom_rate")
    own.unsupported(
        "cycle_first_stair_count cycle_second_stair_count", "is not followed: no stairs"
    )
    return [
        {"type": "cyclic", "lr": lr, "steps": up + down, **cycle},
        {"type": "inverse_exponential_time_decay", "lr": lr, **decay},
    ]


def _precision(keys: Keys) -> dict[str, Any]:
    fp16, bf16 = keys.section("fp16"), keys.section("bf16|bfloat16")
    autocast, apex = keys.section("torch_autocast"), keys.section("amp")
    # Once one of them is on, an "auto" in another can only mean off.
    sections = (fp16, bf16, autocast, apex)
    settled = [s for s in sections if not s.is_blank("enabled") and s.flag("enabled")]
    on = settled or [s for s in sections if s.flag("enabled")]
    for section in sections:
        section.skip("enabled")
    if fp16 in on and bf16 in on:
        raise bf16.error("enabled", "and fp16.enabled are both true. Choose one")

    if scale := fp16.number("loss_scale", 0.0) if bf16 not in on else 0.0:
        scaling = fixed_scale(scale)
    elif fp16 in on:
        scaling = {
            "init_loss_scaling": 2.0
            ** fp16.get("initial_scale_power", int, 16, at_least=0, below=128),
            "incr_every_n_steps": fp16.count("loss_scale_window", 1000, least=1),
            "decr_every_n_nan_or_inf": max(1, fp16.count("hysteresis", 2)),
            "min_loss_scaling": fp16.number("min_loss_scale", 1.0) or 2.0**-24,
        }
        scaling["max_loss_scaling"] = max(2.0**24, scaling["init_loss_scaling"])
        if scaling["decr_every_n_nan_or_inf"] > 1 and not fp16.flag("consecutive_hysteresis"):
            fp16.note("hysteresis", "counts overflows in a row, as with consecutive_hysteresis")
    else:
        scaling = {}
    fp16.skip("loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale")
    fp16.skip("consecutive_hysteresis auto_cast")
    bf16.skip("immediate_grad_update check_grad_overflow")
    for section in (fp16, bf16):
        section.finish(quiet=section not in on)

    if autocast in on:
        dtype = autocast.get("dtype", Literal["float16", "bfloat16"], "float16")
        autocast.finish()
        return toggle("amp", dtype=dtype)
    if apex in on:
        apex.note("enabled", "asks for Apex, and torch's autocast to float16 takes its place")
        return toggle("amp", dtype="float16")
    if fp16 in on:
        return toggle("amp", mode="master", dtype="float16", **scaling)
    return toggle("amp", mode="master", dtype="bfloat16") if on else {}


def _zero(keys: Keys) -> dict[str, Any]:
    if not isinstance(keys.raw.get("zero_optimization"), Section):  # Its first form was a boolean.
        return toggle("sharding", stage=1) if keys.flag("zero_optimization") else {}
    zero = keys.section("zero_optimization")
    stage = zero.get("stage", Literal[0, 1, 2, 3], 0)
    places = {
        key: zero.section(key).choice("device", ["cpu", "nvme"], "device", None)
        for key in ("offload_optimizer", "offload_param")
    }
    offload = zero.flag("cpu_offload") or places["offload_optimizer"] is not None
    if places["offload_optimizer"] == "nvme":
        zero.note("offload_optimizer", "goes to host memory, not to NVMe")
    if places["offload_param"]:
        zero.note("offload_param", "is not followed: the weights stay on the device")
    zero.skip(" ".join(filter(_ZERO_TUNING.match, zero.raw)))
    zero.finish()
    return toggle("sharding", stage=stage, offload=offload or None) if stage else {}
