"""Each form that the other tools' files take. The expected values are those tools' formulas."""

import math

import pytest

import metaopt
from metaopt.config.source import convert
from tests.support.jobs import accumulate, toggle

Strategy = metaopt.DistributedStrategy


def has(converted, **settings):
    optimizer = converted.recipe.optimizer
    found = {"type": optimizer.name, **optimizer.settings}
    assert {key: found[key] for key in settings} == settings


def rates(converted, steps=40):
    return pytest.approx([converted.recipe.schedule(t) for t in range(steps)], abs=1e-12)


def noted(converted, *parts):
    assert len(converted.notes) == len(parts), converted.notes
    for part in parts:
        assert any(part in note for note in converted.notes), converted.notes


def test_cerebras_flat(write):
    text = """
    train_input: {batch_size: 8, data_dir: ./data}
    model: {hidden_size: 8, loss_scaling: batch_size, mixed_precision: True}
    optimizer:
        optimizer_type : "Adam"
        betas: [0.9, 0.98]
        epsilon: 1.0e-9
        weight_decay: 0.1
        disable_lr_steps_reset: True
        learning_rate:
            - {scheduler: Linear, initial_learning_rate: 0, end_learning_rate: 0.5, total_iters: 5}
            - {scheduler: Constant, learning_rate: 0.25}
        loss_scaling_factor: "dynamic"
        max_gradient_value: 2
        grad_accum_steps: 4
    runconfig: {max_steps: 9, use_cs_grad_accum: True}
    """
    converted = convert(write("params.yaml", text))
    has(converted, type="adam", betas=(0.9, 0.98), eps=1e-6, weight_decay=0.1)
    assert rates(converted, 7) == [0, 0.1, 0.2, 0.3, 0.4, 0.25, 0.25]
    amp = toggle("amp", dtype="float16", incr_every_n_steps=2000)
    assert converted.recipe.strategy == Strategy(
        **amp, **accumulate(4), **toggle("gradient_clip", max_value=2)
    )
    noted(converted, "params.yaml:6: optimizer.epsilon has no effect")


def test_cerebras_trainer(write):
    text = """
    trainer:
      init:
        model: {name: tiny, freeze: [trunk.*]}
        optimizer:
          AdamW: {correct_bias: false}
        precision: {fp16_type: cbfloat16, loss_scaling_factor: dynamic, max_gradient_norm: 1.0}
        schedulers:
        - SequentialLR:
            milestones: [3]
            schedulers:
            - LinearLR: {initial_learning_rate: 0, end_learning_rate: 1, total_iters: 2}
            - CosineDecayLR: {initial_learning_rate: 0.5, end_learning_rate: 0, total_iters: 2}
      fit: {train_dataloader: {batch_size: 8}}
    """
    converted = convert(write("params.yaml", text))
    has(converted, type="adamw", bias_correction=False)
    assert rates(converted, 6) == [0, 0.5, 1, 0.5, 0.25, 0]
    assert converted.recipe.strategy == Strategy(
        gradient_clip=True, **toggle("amp", dtype="bfloat16")
    )
    noted(converted, "cbfloat16", "model.freeze")


AUTO = """{
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 1},
    "bf16": {"enabled": "auto"},  // The trainer chooses.
    "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": "auto", "torch_adam": true}},
    "zero_optimization": {
        "stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 1e9,
        "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "none"}
    },
    "train_batch_size": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 0,
    "wandb": {"project": "http://example"}
}"""


def test_deepspeed_names_every_auto_that_matters(write):
    path = write("ds.json", AUTO)
    names = "lr, .*betas, gradient_accumulation_steps, fp16.enabled, bf16.enabled. Give"
    with pytest.raises(metaopt.StrategyError, match=f"ds.json:4: .* left open: .*{names}"):
        convert(path)
    values = {
        "lr": 0.1,
        "betas": (0.8, 0.9),
        "gradient_accumulation_steps": 2,
        "fp16.enabled": True,
    }
    converted = convert(path, values=values)
    has(converted, type="adamw", lr=0.1, betas=(0.8, 0.9), weight_decay=0.01)
    amp = toggle("amp", dtype="float16", mode="master", init_loss_scaling=4096)
    sharding = toggle("sharding", stage=3, offload=True)
    assert converted.recipe.strategy == Strategy(**amp, **sharding, **accumulate(2))
    noted(converted)


def test_deepspeed_lamb_and_batch_sizes():
    config = {
        "train_batch_size": 96,
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": "LAMB", "params": {"bias_correction": False, "max_coeff": 0.3}},
        "bfloat16": {"enabled": True},
        "communication_data_type": "bfp16",
        "zero_optimization": True,
        "progressive_layer_drop": {"enabled": True},
        "compression_training": {"enabled": False},
    }
    converted = convert(config, ranks=3)
    has(converted, type="lamb", bias_correction=False, trust_bounds=(0.01, 0.3), eps=1e-8)
    toggles = toggle("amp", mode="master", dtype="bfloat16") | toggle(
        "fp16_allreduce", dtype="bfloat16"
    )
    assert converted.recipe.strategy == Strategy(
        sharding=True, gradient_clip=True, **toggles, **accumulate(4)
    )
    noted(converted, "gradient_clipping is absent", "progressive_layer_drop")
    with pytest.raises(metaopt.StrategyError, match="is 96, but a micro-batch on 5 ranks is 40"):
        convert(config, ranks=5)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({"type": "Adam", "params": {"adam_w_mode": False}}, {"type": "adam"}),
        ({"type": "SGD", "params": {"lr": 1, "momentum": 0.5}}, {"type": "sgd", "momentum": 0.5}),
        (
            {"type": "lion", "params": {"betas": [0.9, 0.99]}},
            {"type": "lion", "betas": (0.9, 0.99)},
        ),
        (
            {"type": "Muon", "params": {"lr": 0.02, "adam_lr": 0.001}},
            {"type": "adamw", "lr": 0.001},
        ),
    ],
    ids=str,
)
def test_deepspeed_optimizers(optimizer, expected):
    has(convert({"optimizer": optimizer}), **expected)


def deepspeed_ramp(i, shape):
    return 1 if i >= 5 else math.log(i + 1, 5) if shape == "log" else i / 5


@pytest.mark.parametrize("shape", ["log", "linear"])
@pytest.mark.parametrize("name", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
def test_deepspeed_warm_ups(name, shape):
    def rate(i):
        if name == "WarmupCosineLR":
            fall = 1e-4 + (1 - 1e-4) * (1 + math.cos(math.pi * min(1, (i - 4) / 25))) / 2
            return 0.5 * (0 if i < 0 else 0.2 + 0.8 * deepspeed_ramp(i, shape) if i < 5 else fall)
        share = max(0, (30 - i) / 25) if name == "WarmupDecayLR" and i >= 5 else None
        return 0.1 + 0.2 * (0 if i < 0 else deepspeed_ramp(i, shape) if share is None else share)

    params = {"warmup_num_steps": 5, "warmup_type": shape}
    params |= {} if name == "WarmupLR" else {"total_num_steps": 30}
    params |= (
        {"warmup_min_ratio": 0.2} if "Cos" in name else {"warmup_min_lr": 0.1, "warmup_max_lr": 0.3}
    )
    config = {"optimizer": {"type": "Adam", "params": {"lr": 0.5}}}
    converted = convert(config | {"scheduler": {"type": name, "params": params}})
    assert rates(converted) == [rate(t - 1) for t in range(40)]


def test_deepspeed_cycle_and_range_test():
    cycle = {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2}
    cycle |= {"decay_lr_rate": 1, "decay_step_size": 1}
    converted = convert(
        {"scheduler": {"type": "OneCycle", "params": cycle}, "gradient_clipping": 0}
    )
    assert rates(converted, 7) == [1, 2, 3, 2, 1, 1 / 2, 1 / 3]
    noted(converted, "cycle_momentum")
    test = {
        f"lr_range_test_{k}": v for k, v in {"min_lr": 1, "step_size": 2, "staircase": True}.items()
    }
    assert rates(convert({"scheduler": {"type": "LRRangeTest", "params": test}}), 5) == [
        1,
        1,
        2,
        2,
        3,
    ]


def test_a_fairseq_script(write):
    text = r"""
    #!/bin/bash
    PEAK=5e-4   # it's the highest rate
    export WARM=4
    fairseq-preprocess --source-lang de --destdir data
    CUDA_VISIBLE_DEVICES=0 fairseq-train --fp16 data-bin/de-en \
        --arch transformer -s de --save-dir $OUT/run --optimizer=adam --adam-betas '(0.9, 0.98)' \
        --lr $PEAK --lr-scheduler "inverse_sqrt" --warmup-updates ${WARM} --warmup-init-lr 1e-7 \
        --update-freq 8 --warmup-init-lr 1e-07 --wd 0.1 --clip-norm 0.0 --stop-min-lr 1e-9 \
        --use-bmuf --block-momentum 0 --block-lr 2 --store-ema --ddp-comm-hook fp16 \
        --ddp-backend legacy_ddp data/more 2>&1 | tee log
    """
    converted = convert(write("train.sh", text), ranks=4)
    has(
        converted,
        type="adamw",
        lr=5e-4,
        betas=(0.9, 0.98),
        weight_decay=0.1,
        eps_before_correction=True,
    )
    assert rates(converted) == [
        1e-7 + t * (5e-4 - 1e-7) / 4 if t < 4 else 5e-4 * (4 / t) ** 0.5 for t in range(40)
    ]
    scale = {"init_loss_scaling": 128, "incr_every_n_steps": 512, "min_loss_scaling": 1e-4}
    assert converted.recipe.strategy == Strategy(
        **toggle("amp", mode="master", dtype="float16", **scale),
        **toggle("bmuf", block_momentum=0, warmup_iterations=500),
        **toggle("ema", decay=0.9999),
        **accumulate(8),
        fp16_allreduce=True,
    )
    noted(converted, "train.sh:8: --stop-min-lr")


def test_fairseq_yaml(write):
    text = """
    # @package _group_
    common: {memory_efficient_bf16: true, log_interval: 200}
    task: {_name: masked_lm, data: "???"}
    criterion: masked_lm
    distributed_training: {ddp_backend: fully_sharded, distributed_world_size: 8}
    optimizer:
      _name: adam
      adam_betas: (0.9,0.98)
      fp16_adam_stats: true
      lr: ${optimization.lr}
      novelty: 3
    lr_scheduler:
      _name: polynomial_decay
      warmup_updates: 4
      total_num_update: ${optimization.max_update}
    optimization: {lr: [1e-05], max_update: 24, clip_norm: 2}
    """
    converted = convert(write("base.yaml", text), ranks=2)
    has(converted, lr=1e-5, betas=(0.9, 0.98), state_dtype="float16")
    assert rates(converted) == [1e-5 * min(t / 4, max(0, 1 - (t - 4) / 20)) for t in range(40)]
    assert converted.recipe.strategy == Strategy(
        **toggle("amp", mode="memory_efficient", dtype="bfloat16"),
        **toggle("sharding", stage=3),
        **toggle("gradient_clip", max_norm=2),
    )
    noted(converted, "distributed_world_size is 8", "base.yaml:11: novelty")


def restarting(t):
    cycle = int(math.log2(1 + t / 4))
    done = (t - 4 * (2**cycle - 1)) / (4 * 2**cycle)
    return 0.5**cycle * (0.1 + 0.45 * (1 + math.cos(math.pi * done)))


FAIRSEQ_SCHEDULES = {
    "--lr 1 --warmup-updates 4": lambda t: min(1, (t + 1) / 4),
    "--lr 1,2 --force-anneal 4 --lr-shrink 0.5": lambda t: [1, 2, 2, 1, 0.5][t // 8],
    "--lr 1 --lr-scheduler cosine --min-lr 0.1 --warmup-updates 3 --lr-period-updates 4 "
    "--t-mult 2 --lr-shrink 0.5": lambda t: 0.1 + 0.3 * t if t < 3 else restarting(t - 3),
    "--lr 0.1 --max-lr 1 --lr-scheduler cosine --lr-period-updates 4 --t-mult 2 --lr-shrink 0.5": (
        restarting
    ),
    "--lr 1 --lr-scheduler tri_stage --phase-ratio [0.25,0.25,0.5] --max-update 20": lambda t: (
        0.01 + 0.99 * t / 5 if t < 5 else 0.01 ** min(1, max(0, t - 10) / 10)
    ),
    "--lr 1 --lr-scheduler step --lr-deacy-period 5 --min-lr 0.2": lambda t: max(
        0.5 ** (t // 5), 0.2
    ),
    "--lr 1 --lr-scheduler triangular --max-lr 9 --lr-period-updates 8 --lr-shrink .75": lambda t: (
        1 + (9 * 0.75 ** (t // 8) - 1) * (1 - abs(t % 8 / 4 - 1))
    ),
}


@pytest.mark.parametrize("flags", FAIRSEQ_SCHEDULES)
def test_fairseq_schedules(flags):
    converted = convert(["train.py", "--optimizer", "nag", *flags.split()], steps_per_epoch=8)
    has(converted, type="sgdw", momentum=0.99, nesterov=True)
    assert rates(converted) == list(map(FAIRSEQ_SCHEDULES[flags], range(40)))


GRAPHCORE = """
small-net: &small
  model: small
  precision: 16.32
  optimizer: rmsprop_tf
  momentum: 0.9
  lr: 0.5
  lr_schedule: exponential
  lr_decay: 0.5
  lr_scheduler_freq: 0.5
  warmup_epoch: 1
  loss_scaling: 128
  norm_eps: 0.001
  gradient_accumulation: 5
  pipeline_splits: [blocks/3/0]
small-net-pod64:
  <<: *small
  lr_schedule: cosine
  lr_scheduler_freq: 2
  epoch: 5
  recompute_mode: auto
tiny_BERT:
  optimizer: LAMBNoBiasCorrection
  learning_rate: 6e-3
  weight_decay: 0.01
  lr_schedule: linear
  lr_warmup: 0.28
  training_steps: 30
  replicated_tensor_sharding: True
  packing_factor: {128: 1.17}
tiny_vit:
  optimizer: AdamW
  learning_rate: 1
  adam_betas: [0.9, 0.98]
  lr_schedule: cosine
  warmup_steps: 2
  epochs: 1
"""


def test_graphcore_cnns(write):
    path = write("configs.yml", GRAPHCORE)
    with pytest.raises(metaopt.StrategyError, match="several configs: small_net, "):
        convert(path)
    with pytest.raises(metaopt.StrategyError, match=r"configs\.yml:7: .*steps_per_epoch"):
        convert(path, name="small-net")
    converted = convert(path, name="small-net", steps_per_epoch=8)
    has(converted, type="rmsprop_tf", alpha=0.99, eps=1e-8, momentum=0.9, weight_decay=1e-4)
    assert rates(converted) == [0.5 * min(1, t / 8) * 0.5 ** (t // 16) for t in range(40)]
    amp = toggle(
        "amp", mode="master", dtype="float16", init_loss_scaling=128, use_dynamic_loss_scaling=False
    )
    assert converted.recipe.strategy == Strategy(**amp, **accumulate(5))
    assert converted.document["no_decay"] == ["vector"]
    noted(converted)

    converted = convert(path, name="small-net-pod64", steps_per_epoch=8, values={"lr": 2})
    assert rates(converted) == [
        min(1, t / 8) * (1 + math.cos(math.pi * (t // 4) / 10)) for t in range(40)
    ]
    assert converted.recipe.strategy.recompute


def test_graphcore_transformers(write):
    path = write("configs.yml", GRAPHCORE)
    converted = convert(path, name="tiny_BERT")
    has(converted, type="lamb", bias_correction=False, eps=1e-6)
    assert rates(converted) == [6e-3 * min(t / 8, max(0, (30 - t) / 22)) for t in range(40)]
    assert converted.document["groups"] == [{"kind": "bias", "trust_ratio": False}]
    assert converted.recipe.strategy == Strategy(sharding=True)

    converted = convert(path, name="tiny_vit", steps_per_epoch=4)
    has(converted, type="adamw", bias_correction=True, betas=(0.9, 0.98))
    assert rates(converted, 5) == [0, 0.5, 1, 0.5, 0]


def test_graphcore_flags():
    flags = "python train.py --precision 32.32 --lr 1 --lr-epoch-decay 1 3 --optimizer sgd_combined"
    converted = convert(flags, steps_per_epoch=2)
    has(converted, type="sgd", momentum=0)
    assert rates(converted, 7) == [1, 1, 0.5, 0.5, 0.5, 0.5, 0.25]
    assert converted.recipe.strategy == Strategy()


PADDLE = {
    "strategy.yaml": """
    amp: true
    amp_configs: {init_loss_scaling: 1024, use_pure_fp16: true, custom_white_list: [gelu, softmax]}
    gradient_merge: true
    gradient_merge_configs: {k_steps: 4}
    dgc: true
    dgc_configs: {rampup_step: 2504, sparsity: [0.99, 0.999]}
    lars_configs: {lars_coeff: 0.5}
    nccl_comm_num: 3
    """,
    "strategy.prototxt": """
    mode: COLLECTIVE
    amp: true
    lars: false
    gradient_merge: true
    dgc: true
    a_sync: true
    fuse_grad_size_in_MB: 32
    amp_configs {
      init_loss_scaling: 1024.0
      use_pure_fp16: true
      custom_white_list: "gelu"
      custom_white_list: "softmax"
    }
    gradient_merge_configs { k_steps: 4 }
    dgc_configs {
      rampup_step: 2504
      sparsity: 0.99
      sparsity: 0.999
    }
    """,
    "train.py": """
    raise SystemExit("This script must not be run.")
    WINDOW = 4
    def main(args):
        plan = fleet.DistributedStrategy()
        plan.amp = True
        plan.amp_configs = {"init_loss_scaling": 2**10, "custom_white_list": ["gelu"]}
        plan.amp_configs = {"use_pure_fp16": True}
        plan.gradient_merge = True
        plan.gradient_merge_configs = {"k_steps": WINDOW}
        plan.dgc = True
        plan.dgc_configs = {"rampup_step": 1252*2, "sparsity": [0.99, 0.999]}
        plan.execution_strategy = make_one(args)
    """,
}


@pytest.mark.parametrize("name", PADDLE)
def test_paddle_in_each_form(write, name):
    converted = convert(write(name, PADDLE[name]))
    scale = {"init_loss_scaling": 1024, "decr_every_n_nan_or_inf": 2, "decr_ratio": 0.8}
    assert converted.recipe.strategy == Strategy(
        **toggle("amp", mode="master", dtype="float16", **scale),
        **toggle("dgc", rampup_step=2504, sparsity=[0.99, 0.999]),
        **accumulate(4),
    )
    noted(converted, "custom_white_list")


def test_what_a_paddle_script_leaves_open(write):
    text = """
    decay = 1e-4
    strategy = fleet.DistributedStrategy()
    if args.large:
        strategy.lars = True
        strategy.lars_configs = {"lars_weight_decay": 0, "exclude_from_weight_decay": [".b_0"]}
    strategy.sharding = True
    strategy.sharding_configs = {"fuse_broadcast_MB": 32, "mp_degree": 2}
    optimizer = paddle.optimizer.Momentum(args.lr, weight_decay=paddle.regularizer.L2Decay(decay))
    """
    path = write("train.py", text)
    with pytest.raises(
        metaopt.StrategyError, match=r"py:4: .* open: lars, optimizer\.learning_rate"
    ):
        convert(path)
    has(convert(path, values={"lars": False, "learning_rate": 2}), lr=2, weight_decay=1e-4)
    converted = convert(path, values={"lars": True, "learning_rate": 2}, ranks=3)
    has(converted, type="sgd", momentum=0.9, weight_decay=0)
    assert converted.recipe.strategy.sharding_configs["sharding_degree"] is None
    noted(converted, "is 0", ".b_0 is bias", "dropped, as in fleet", "mp_degree", "degree is 8")


def test_paddles_further_toggles_and_its_axes(write):
    text = """
    sync_batch_norm: true
    asp: true
    qat: true
    qat_configs: {weight_bits: 4, channel_wise_abs_max: true, not_quant_pattern: [skip_quant]}
    pipeline: true
    hybrid_configs: {sep_degree: 2, ep_degree: 4}
    """
    converted = convert(write("strategy.yaml", text))
    expected = Strategy(sync_batch_norm=True, asp=True, **toggle("qat", weight_bits=4))
    assert converted.recipe.strategy == expected
    axes = "strategy.pipeline", "context_parallel with degree 2", "expert_parallel with degree 4"
    noted(converted, "not_quant_pattern", "linear layers alone", "all ranks are data", *axes)
