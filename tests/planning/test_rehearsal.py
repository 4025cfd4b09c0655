"""What a rehearsal counts, and that a deep model's abridged one agrees with its whole one."""

import resource

import pytest
import torch
from torch import nn

import metaopt
from metaopt.planning.devices import hardware_named
from metaopt.planning.peak import BatchShape
from metaopt.runtime.planner import Planner
from metaopt.runtime.rehearsal.depth import telling_depths
from tests.support.fresh import elsewhere
from tests.support.jobs import accumulate, toggle
from tests.support.planning import llama_config, plan_command

pytest.importorskip("transformers")
H100, MASTER = hardware_named("h100"), toggle("amp", mode="master")


def stage(number):
    return toggle("sharding", stage=number)


def pipeline(parts, mode="1F1B"):
    return toggle("pipeline", micro_batches=parts, schedule_mode=mode)


def both_ways(source, fields, rows):
    hosts = [str(rank // 8) for rank in range(16)]
    planner = Planner(str(source), "AdamW", hosts=hosts, device_type="cuda", memory=0)
    plan = planner.choose_optimizer(metaopt.DistributedStrategy(**MASTER, **fields))[1].plan
    rehearser, figures = planner.rehearser("AdamW"), {}
    for abridge in (False, True):
        rehearsal = rehearser.rehearse(plan, BatchShape(rows, 4096), abridge)
        seconds = rehearser.timing(rehearsal, H100).seconds_per_update
        peaks = [each.peak for each in rehearsal.stages()]
        figures[type(rehearsal).__name__] = [seconds, *peaks, rehearsal.stages()[0].sent]
    return figures


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        pytest.param(stage(3) | toggle("recompute", share=0.5), 1, id="stage 3"),
        slow(stage(2) | toggle("context_parallel") | accumulate(3), 2, id="context"),
        slow(stage(3) | toggle("tensor_parallel") | pipeline(3), 3, id="tensor and pipeline"),
        slow(stage(1) | pipeline(11) | toggle("recompute", share=0.25), 11, id="long pipeline"),
        slow(stage(3) | pipeline(4, "Interleaved1F1B"), 4, id="interleaved"),
    ],
)
def test_an_abridged_rehearsal_is_within_a_tenth_of_the_whole_one(tmp_path, fields, rows):
    source, _ = llama_config(tmp_path, layers=8, width=4096)
    whole, abridged = elsewhere(both_ways, source, fields, rows).values()
    assert abridged == pytest.approx(whole, rel=0.1)


def test_the_depths_hold_whole_repeats_of_the_models_pattern():
    def stack(*widths):
        return nn.ModuleList(nn.Linear(width, 1, device="meta") for width in widths)

    assert telling_depths(stack(*[1] * 9)) == (2, 4)
    assert telling_depths(stack(*[1, 1, 2] * 4)) == (3, 6)
    assert telling_depths(stack(2, 2, 2, *[1] * 9)) == (5, 7)
    assert telling_depths(stack(*range(1, 13))) is None
    assert telling_depths(nn.ModuleDict({"text": stack(*[1] * 9), "image": stack(2, 2)})) is None


@pytest.mark.parametrize(
    "settings",
    [
        ["recompute=true", "gradient_accumulation=true", "gradient_accumulation.k_steps=3"],
        slow(["tensor_parallel=true", "pipeline=true", "pipeline.micro_batches=2"], id="split"),
    ],
)
def test_the_mfu_counts_the_models_own_operations_by_the_textbook(tmp_path, settings):
    source, elements = llama_config(tmp_path, layers=(layers := 12))
    options = ["--model", source, "--procs-per-node", 8, "--hardware", "H100", "--json"]
    options += ["--batch-size", 2, "--sequence-length", length := 2048]
    options += [word for setting in ["amp=true", *settings] for word in ("--set", setting)]
    facts = plan_command("sharded", *options)
    tokens = 2 * length * (8 * 3 if "recompute=true" in settings else 2)
    assert facts["tokens_per_second"] * facts["seconds_per_update"] == pytest.approx(tokens)
    for_a_token = 6 * elements + 6 * layers * 1024 * (length + 1)  # The mask halves attention.
    expected = facts["tokens_per_second"] * for_a_token / (8 * 989e12)
    assert facts["mfu"] == pytest.approx(expected, rel=1e-3)
    assert sum(facts["seconds_in"].values()) == pytest.approx(facts["seconds_per_update"])
    assert (facts["seconds_in"]["pipeline"] > 0) == ("pipeline=true" in settings)


def test_a_slow_link_takes_as_long_as_its_bytes_need(tmp_path):
    source, _ = llama_config(tmp_path)
    options = ["--model", source, "--nodes", 2, "--hardware", "h100", "--sequence-length", 128]
    facts = plan_command("sharded", *options, "--node-gbps", 1, "--json")
    sent = sum(each["between_nodes"] for each in facts["sent_per_rank_and_update"].values())
    assert 8e-9 * sent < facts["seconds_per_update"] < 1.25 * 8e-9 * sent


def test_offload_takes_the_moments_and_the_masters_off_a_busy_device(tmp_path):
    source, elements = llama_config(tmp_path)
    options = ["--model", source, "--procs-per-node", 2, "--device", "cuda", "--json"]
    options += ["--set", "amp=true", "--set", "amp.mode=master", "--batch-size", 64]
    peaks = [
        plan_command("sharded", *options, "--sequence-length", 512, "--set", setting)
        for setting in ("sharding.offload=false", "sharding.offload=true")
    ]
    saved = peaks[0]["peak_memory_per_rank"] - peaks[1]["peak_memory_per_rank"]
    assert saved == pytest.approx(12 * (elements + 4096 * 1024) / 2, rel=0.02)


def growth_in_a_rehearsal(source):
    planner = Planner(str(source), "AdamW", hosts=["a"], device_type="cuda", memory=0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    operations = planner.rehearser("AdamW").operations_per_row(256)
    return operations, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


@pytest.mark.slow
def test_experts_in_float32_count_only_their_own_tokens_and_never_really_run(tmp_path):
    mixture = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    source, dense = llama_config(tmp_path, num_local_experts=64, num_key_value_heads=8, **mixture)
    operations, growth = elsewhere(growth_in_a_rehearsal, source)
    active = dense + 2 * (9 * 1024**2 + 64 * 1024)  # A second expert, and the router.
    assert operations == pytest.approx(256 * (6 * active + 6 * 2 * 1024 * 257), rel=1e-3)
    assert growth < torch.float32.itemsize * 64 * 9 * 1024**2 / 2
