"""A process that loads from `named_weights` has the trained model, under every layout."""

import functools
import sys

import pytest
import torch
from torch import nn

import metaopt
from tests.generation.layouts import DEEPSPEED, Pair, along, llama, mixtral, stage, with_lora
from tests.support import jobs, measure
from tests.support.commands import ROOT, output_of
from tests.support.jobs import toggle
from tests.tensor_parallel.models import gpt2

untied = functools.partial(llama, tie_word_embeddings=False)

LAYOUTS = {
    "stage0": {},
    "stage1": stage(1),
    "stage2": stage(2),
    "stage3": stage(3),
    "deepspeed3": stage(3) | DEEPSPEED,
    "tensor": {"axes": ["tensor"]},
    "context": {"axes": ["context"]},
    "expert": {"axes": ["expert"]},
    "pipeline": {"axes": ["pipeline"]},
}

SECOND_PROCESS = """
import pathlib, sys, torch
from tests.generation import layouts
for file in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    base, weights, ids, logits = torch.load(file)
    model = getattr(layouts, base)().to(logits.dtype)
    model.load_state_dict(weights)
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, logits, rtol=0, atol=1e-5)
    print(file.name)
"""


def train_and_hand_over(cluster, folder):
    for name, layout in LAYOUTS.items():
        base = mixtral if name == "expert" else llama
        adapted = lambda: with_lora(base(), target_modules=["q_proj", "o_proj"])  # noqa: B023, E731
        for kind, make in (("whole", base), ("lora", adapted)):
            pair = Pair(cluster, make, layout)
            pair.train()
            weights, ids = dict(metaopt.named_weights(pair.model)), pair.ids(0)
            with torch.no_grad():
                logits = pair.plain(ids).logits
            if cluster.rank == cluster.world_size - 1:
                torch.save((base.__name__, weights, ids, logits), folder / f"{name}-{kind}")


@pytest.mark.parametrize("size", [2, 3])
def test_a_second_process_gives_the_trained_models_logits(on_ranks, size, tmp_path):
    on_ranks(size, train_and_hand_over, folder=tmp_path)
    checked = output_of(sys.executable, "-c", SECOND_PROCESS, tmp_path, cwd=ROOT).split()
    assert len(checked) == 2 * len(LAYOUTS)


def with_ia3():
    import peft

    targets = {"target_modules": ["c_attn", "c_fc"], "feedforward_modules": ["c_fc"]}
    config = peft.IA3Config(**targets, fan_in_fan_out=True, init_ia3_weights=False)
    return peft.get_peft_model(gpt2(), config)


def with_two_adapters():
    import peft

    model = with_lora(llama())
    for name in ("second", "unused"):
        model.add_adapter(name, peft.LoraConfig(init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    return model


def with_transformers_own_adapter():
    import peft

    (model := llama()).add_adapter(peft.LoraConfig(init_lora_weights=False))
    return model


EVERYWHERE = {"target_modules": ["embed_tokens", "q_proj", "down_proj", "lm_head"]}
ADAPTERS = {
    "embeddings": (untied, lambda: with_lora(untied(), **EVERYWHERE, use_rslora=True)),
    "dora": (untied, lambda: with_lora(untied(), **EVERYWHERE, use_dora=True)),
    "copies": (untied, lambda: with_lora(llama(), modules_to_save=["lm_head", "norm"])),
    "tokens": (llama, lambda: with_lora(llama(), trainable_token_indices=[3, 5])),
    "transposed": (gpt2, lambda: with_lora(gpt2(), target_modules=["c_attn"], use_dora=True)),
    "bias": (gpt2, lambda: with_lora(gpt2(), target_modules=["c_fc"], lora_bias=True)),
    "experts": (
        mixtral,
        lambda: with_lora(
            mixtral(),
            target_modules=["q_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        ),
    ),
    "ia3": (gpt2, with_ia3),
    "two": (llama, with_two_adapters),
    "loaded": (llama, with_transformers_own_adapter),
}


def assert_loads_as(base, model, plain, ids, tolerance=1e-5):
    base.load_state_dict(dict(metaopt.named_weights(model)))
    with torch.no_grad():
        jobs.assert_close(base(ids).logits, plain(ids).logits, tolerance)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_merged_and_the_model_stays_as_it_was(cluster, name):
    base, make = ADAPTERS[name]
    pair = Pair(cluster, make, stage(3))
    pair.train()
    before = metaopt.full_state_dict(pair.model)
    assert_loads_as(base(), pair.model, pair.plain, pair.ids(0))
    jobs.assert_close(metaopt.full_state_dict(pair.model), before, 0)
    pair.train()
    assert_loads_as(base(), pair.model, pair.plain, pair.ids(0))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axes", [["tensor"], ["pipeline"], ["pipeline", "tensor"]], ids="-".join)
def test_an_adapter_is_merged_on_two_axes(cluster, axes):
    layout = {"axes": axes} | (stage(3) if len(axes) == 1 else {})
    pair = Pair(cluster, lambda: with_lora(llama(), modules_to_save=["norm"]), layout)
    pair.train()
    assert_loads_as(llama(), pair.model, pair.plain, pair.ids(0))


@pytest.mark.ranks(2)
def test_a_disabled_adapter_is_left_out(cluster):
    pair = Pair(cluster, ADAPTERS["copies"][1], stage(3))
    pair.train()
    with pair.model.disable_adapter():
        found = dict(metaopt.named_weights(pair.model))
    torch.manual_seed(0)
    jobs.assert_close(found, dict(llama().state_dict()), 0)


def quantised(kind, folder):
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig

    settings = {
        "4bit": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True),
        "torchao": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
    }
    model = transformers.LlamaForCausalLM.from_pretrained(
        folder, quantization_config=settings[kind](), dtype=torch.float32, device_map="cpu"
    )
    return with_lora(model).train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["4bit", "torchao"])
def test_a_quantised_base_comes_in_floating_point_with_its_adapter(cluster, kind, tmp_path):
    base = llama(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=2)
    metaopt.save_pretrained(base.float(), tmp_path)
    pair = Pair(cluster, lambda: quantised(kind, tmp_path), stage(3))
    pair.train()
    assert_loads_as(base, pair.model, pair.plain, pair.ids(0), 1e-4)


@pytest.mark.ranks(2)
def test_the_dtype_is_the_one_asked_for_or_else_that_of_the_masters(cluster):
    def make():
        return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))

    job = jobs.Job(stage(1) | toggle("amp", dtype="bfloat16", mode="master"), make)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(2))
    found = dict(metaopt.named_weights(torch.compile(model)))
    assert model[0].weight.dtype == torch.bfloat16
    assert not found["0.weight"].equal(found["0.weight"].bfloat16().float())
    jobs.assert_same_on_all_ranks(cluster, [found["1.running_mean"]])
    halves = {k: t.half() if t.is_floating_point() else t for k, t in found.items()}
    jobs.assert_close(dict(metaopt.named_weights(model, torch.float16)), halves, 0)


class Square(nn.Module):
    """Its matrices are all as large, so that no largest one hides the others."""

    WIDTH = 768

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(*(nn.Linear(self.WIDTH, self.WIDTH, bias=False) for _ in range(2)))
            for _ in range(3)
        )

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def assert_holds_at_most_two_tensors(cluster, layout, adapter):
    def make():
        targets = {"target_modules": r"blocks\.\d\.\d"}
        return Square() if adapter is None else with_lora(Square(), **targets, **adapter)

    if layout.get("axes") == ["tensor"]:
        blocks = "blocks.*" if adapter is None else "base_model.model.blocks.*"
        plan = {f"{blocks}.0": "colwise", f"{blocks}.1": "rowwise"}
        split = along("tensor", cluster)
        split["tensor_parallel_configs"]["plan"] = plan
        layout = layout | split | {"axes": []}
    model = Pair(cluster, make, layout).model

    def take_all():
        for _, tensor in metaopt.named_weights(model):
            del tensor

    # On a busy machine, gloo's thread may be late to let go of a tensor that has arrived.
    peak = min(measure.tensor_peak(take_all) for _ in range(2)) / (4 * Square.WIDTH**2)
    assert 1 <= peak <= 2


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("adapter", [None, {"use_dora": True}], ids=["whole", "dora"])
@pytest.mark.parametrize("name", ["stage1", "stage3", "deepspeed3", "tensor", "pipeline"])
def test_no_rank_holds_more_than_two_whole_tensors(cluster, name, adapter):
    assert_holds_at_most_two_tensors(cluster, LAYOUTS[name], adapter)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("amp", [{}, toggle("amp", mode="master")], ids=["full", "master"])
def test_nor_if_a_weight_is_split_and_sharded(cluster, amp):
    assert_holds_at_most_two_tensors(cluster, LAYOUTS["tensor"] | stage(3) | amp, None)


def with_prompt():
    import peft

    config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


@pytest.mark.ranks(2)
def test_bad_input_is_an_error_on_every_rank(cluster):
    for arguments, cause in [
        ([with_prompt()], "can't merge PROMPT_TUNING"),
        ([nn.Linear(2, 2, device="meta")], "weight is on the meta device"),
        ([nn.Linear(2, 2), "bfloat16" if cluster.rank else None], "floating-point torch.dtype"),
        ([{}], "named_weights needs a torch"),
    ]:
        with pytest.raises(metaopt.MetaoptError, match=cause):
            metaopt.named_weights(*arguments)
