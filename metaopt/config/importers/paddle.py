"""The fields of Paddle's `fleet.DistributedStrategy`, and the optimizer beside it."""

from __future__ import annotations

import re
from typing import Any

from metaopt.config.keys import Keys, clip, toggle, window
from metaopt.options.config_file import Section
from metaopt.options.typed import options_of
from metaopt.plugin.registry import names

_SHARED = {
    "lars": "lars_coeff lars_weight_decay epsilon exclude_from_weight_decay",
    "lamb": "lamb_weight_decay exclude_from_weight_decay",
    "gradient_merge": "k_steps avg",
    "localsgd": "k_steps begin_step",
    "adaptive_localsgd": "init_k_steps begin_step",
    "dgc": "rampup_begin_step rampup_step sparsity",
    "fp16_allreduce": "",
    "recompute": "",
    "sync_batch_norm": "",
    "asp": "",
    "qat": "weight_bits activation_bits",
    "amp": """
        init_loss_scaling incr_every_n_steps decr_every_n_nan_or_inf incr_ratio decr_ratio
        use_dynamic_loss_scaling
    """,
    "sharding": "stage",
}
"""Each toggle, with the configs that have the same name and meaning here."""

_AXES = {
    "mp_degree": "tensor_parallel",
    "pp_degree": "pipeline",
    "sep_degree": "context_parallel",
    "cp_degree": "context_parallel",
    "ep_degree": "expert_parallel",
}
_OTHER_TRAINING = "heter_ccl_mode is_fl_ps_mode auto auto_search"
_TUNING = re.compile(
    r"_?(fuse_|cudnn_|nccl_|sync_nccl|use_hierarch|hierarchical|conv_workspace|last_comm|calc_comm)"
    r"|(build|execution)_strategy|without_graph|find_unused|semi_auto|mode$|elastic|split_data"
    r"|a_sync|adam_d2sum|(pipeline|tensor_parallel|trainer_desc|downpour_table)_(configs|param)"
)


def recognises(document: Section) -> bool:
    switches = [key for key in _SHARED if not isinstance(document.get(key, Section()), Section)]
    return (
        any(key.endswith("_configs") for key in document)
        or bool({*switches} - {"amp"})
        or (switches == ["amp"] and "lr" not in document)
    )


def convert(keys: Keys) -> dict[str, Any]:
    strategy: dict[str, Any] = {}
    for name, shared in _SHARED.items():
        if keys.flag(name):
            own = keys.section(f"{name}_configs")
            options = options_of(names()[name].Config)
            configs = {
                key: own.get(key, options[key].type, None, **options[key].bounds)
                for key in shared.split()
            }
            strategy |= _SPECIAL.get(name, _plain)(name, own, configs)
            own.finish()
        keys.skip(f"{name}_configs")
    keys.unsupported(_OTHER_TRAINING, "has no counterpart, and is left out")
    keys.unsupported(
        "pipeline",
        "is not followed: every rank runs the whole model. To split it, turn on strategy.pipeline, "
        "whose micro_batches are accumulate_steps, and give its ranks the same batch",
    )
    if keys.section("gradient_scale_configs").get("scale_strategy", str, "avg") != "avg":
        keys.note("gradient_scale_configs", "is not followed: the gradient is the mean")
    if keys.section("a_sync_configs").get("k_steps", int, -1) >= 0 or (
        "mode" not in keys and keys.flag("a_sync")  # A saved strategy has it on by default.
    ):
        keys.note("a_sync", "is for parameter servers. Here all ranks step together")
    if keys.flag("tensor_parallel"):
        keys.section("tensor_parallel_configs").split("tensor_parallel_degree")
    for degree, name in _AXES.items():
        keys.section("hybrid_configs").split(degree, name)
    keys.unsupported("hybrid_configs", "is not followed: all ranks are data parallel")

    recipe: dict[str, Any] = {}
    if "optimizer" in keys:
        own = keys.section("optimizer")
        recipe["optimizer"] = _optimizer(own, strategy)
        strategy |= clip(own.number("grad_clip", 0.0))
        groups = own.raw.get("parameters")
        if isinstance(groups, list) and any(isinstance(group, Section) for group in groups):
            own.note("parameters", "has groups, whose settings are left out. Use a recipe's groups")
        own.skip("parameters parameter_list name multi_precision use_multi_tensor lazy_mode")
        own.finish()
    keys.skip(" ".join(["optimizer", *filter(_TUNING.match, keys.raw)]))
    keys.finish()
    return {**recipe, "strategy": strategy}


def _plain(name: str, own: Keys, configs: dict[str, Any]) -> dict[str, Any]:
    return toggle(names()[name].name, **configs)


def _layerwise(name: str, own: Keys, configs: dict[str, Any]) -> dict[str, Any]:
    decay = f"{name}_weight_decay"
    if configs[decay] == 0:
        own.note(decay, "is 0. The trust ratio stays, where Paddle on a CPU would drop it")
    if configs["exclude_from_weight_decay"]:
        own.note(
            "exclude_from_weight_decay",
            "is matched anywhere in torch's names, which are not Paddle's (.b_0 is bias), and "
            "excluded tensors have no trust ratio",
        )
    return toggle(name, **configs)


def _amp(name: str, own: Keys, configs: dict[str, Any]) -> dict[str, Any]:
    bfloat16 = own.flag("use_pure_bf16")
    pure = own.flag("use_pure_fp16") or bfloat16
    own.unsupported(
        "custom_white_list custom_black_list custom_black_varnames",
        "has no counterpart: torch chooses for each operation, and keep_fp32 for each module",
    )
    own.skip("use_fp16_guard use_optimizer_fp16")
    defaults = {"decr_every_n_nan_or_inf": 2, "decr_ratio": 0.8}
    configs |= {key: default for key, default in defaults.items() if configs[key] is None}
    mode, dtype = "master" if pure else "autocast", "bfloat16" if bfloat16 else "float16"
    return toggle(name, mode=mode, dtype=dtype, **configs)


def _recompute(name: str, own: Keys, configs: dict[str, Any]) -> dict[str, Any]:
    own.unsupported("checkpoints", "names Paddle's activations. The repeated blocks are recomputed")
    return toggle(name)


def _qat(name: str, own: Keys, configs: dict[str, Any]) -> dict[str, Any]:
    own.note(None, "covers linear layers alone, with a scale for each output and for each token")
    own.unsupported("not_quant_pattern", "names Paddle's scopes. Put torch's modules in exclude")
    own.skip("channel_wise_abs_max algo")
    return toggle(name, **configs)


def _sharding(name: str, own: Keys, configs: dict[str, Any]) -> dict[str, Any]:
    degree, ranks = own.count("sharding_degree|sharding_group_size", 8, least=1), own.job.ranks
    if ranks is not None and (ranks < degree or ranks % degree):
        own.note("sharding_degree", f"is {degree}, but the job shards over its {ranks} ranks")
        degree = None
    own.split("mp_degree")
    own.split("pp_degree", "pipeline")
    own.skip("segment_broadcast_mb fuse_broadcast_mb segment_anchors sharding_segment_strategy")
    own.skip("hybrid_dp dp_degree pp_allreduce_in_optimize optimize_cast enable_tuning")
    offload = own.flag("optimize_offload") or None
    fields = toggle(name, **configs, sharding_degree=degree, offload=offload) if degree != 1 else {}
    return fields | window(own.count("gradient_merge_acc_step", 1, least=1))


_SPECIAL = {
    "lars": _layerwise,
    "lamb": _layerwise,
    "amp": _amp,
    "recompute": _recompute,
    "qat": _qat,
    "sharding": _sharding,
}


def _optimizer(own: Keys, strategy: dict[str, Any]) -> dict[str, Any]:
    name = own.choice("type", ["Momentum", "SGD", "Adam", "AdamW", "Lamb"], "optimizer of Paddle")
    spec: dict[str, Any] = {"type": name.lower(), "lr": own.number("learning_rate", 0.001)}
    decay = "weight_decay|regularization|lamb_weight_decay"
    spec["weight_decay"] = own.number(decay, 0.01 if name in ("AdamW", "Lamb") else 0.0)
    if name in ("Momentum", "SGD"):
        spec |= {
            "type": "sgd",
            "momentum": own.number("momentum", 0.9 if name == "Momentum" else 0.0),
        }
        spec["nesterov"] = own.flag("use_nesterov|nesterov")
    else:
        spec["betas"] = own.betas("betas", [own.number("beta1", 0.9), own.number("beta2", 0.999)])
        spec["eps"] = own.number("epsilon|eps", 1e-6 if name == "Lamb" else 1e-8)
    if "lars" in strategy and spec["type"] == "sgd" and (spec["weight_decay"] or spec["nesterov"]):
        own.note(
            None, "under lars, the optimizer's own decay and Nesterov are dropped, as in fleet"
        )
        spec |= {"weight_decay": 0.0, "nesterov": False}
    return spec
