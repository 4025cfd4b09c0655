"""Some of the trials that `make zoo` runs."""

import random

import pytest

pytest.importorskip("diffusers")
pytest.importorskip("transformers", "5.27", "The tiny configs are written for later versions.")

from tests.support.commands import ROOT
from tests.zoo import catalogue, table, trials

HARD = {
    "tensor": "gemma3n_text t5 whisper vit falcon flux deepseek_v3 llama4_text cohere glm4_moe",
    "sequence": "mixtral gpt_oss",
    "context": "qwen3_next mamba jamba nemotron_h bloom deberta-v2 gemma4_text qwen2_vl t5 swin",
    "pipeline": "clip gemma4_text resnet unet",
    "stage 3": "jamba lfm2 zamba2",
    "expert": "llama4_text",
    "less work": "gemma2 gpt2 bloom opt jamba rwkv xlnet qwen2_vl paligemma t5 switch_transformers",
}
"""Each does something with its weights, its positions or its blocks that few others do."""

REFUSED = {
    *(("causal/dbrx", "expert"), ("encoder-decoder/switch_transformers", "expert")),
    *(("causal/reformer", "sequence"), ("causal/reformer", "pipeline")),
    *(("encoder/resnet", "tensor"), ("encoder/resnet", "sequence")),
    *(("diffusion/autoencoder_kl", "tensor"), ("diffusion/autoencoder_kl", "sequence")),
}

BY_TYPE = {name.partition("/")[2]: name for name in reversed(catalogue.names())}
BY_TYPE |= {"whisper": "encoder-decoder/whisper"}
PAGE = (ROOT / "docs/models.md").read_text(encoding="utf-8")
LISTED = [name for name in catalogue.names() if f"| {name.partition('/')[2]} |" in PAGE]
"""A model that a later transformers adds may need a config, and joins with the next `make zoo`."""
SAMPLE = random.Random(0).sample(LISTED, 10)


def require_right(name, layout):
    result = trials.run(name, layout)
    expected = "refused" if (name, layout) in REFUSED else "right"
    assert result.verdict in (expected, "absent"), result.detail
    return result


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_a_seeded_sample_under_every_layout(name):
    for layout in trials.LAYOUTS:
        require_right(name, layout)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "kind"), [(k, each) for k in HARD for each in HARD[k].split()])
def test_an_unusual_architecture(layout, kind):
    assert require_right(BY_TYPE[kind], layout).verdict == "right"


def test_every_layout_halves_what_a_rank_has_and_the_page_says_so():
    row = {layout: require_right("causal/qwen3_moe", layout) for layout in trials.LAYOUTS}
    assert all(0.45 < row[key].share <= table.MOST_KEPT for key in row if key != "less work")
    assert 0.8 < row["less work"].share <= table.MOST_WORK
    refused = row | {"expert": require_right("causal/dbrx", "expert")}
    page = table.page({"causal/qwen3_moe": row, "causal/dbrx": refused})
    assert "13 are right and 1 are refused" in " ".join(page.split())
    assert "| qwen3_moe | ✓ | 0.5" in page
    assert "- `causal/dbrx`, expert: " in page


@pytest.mark.slow
def test_blooms_own_activation_function_runs_on_the_parts():
    assert require_right("causal/bloom", "context").share <= table.MOST_KEPT


def test_a_trial_notices_a_small_error():
    ending = trials.oracle.ending("causal/llama", 1)
    found = dict(ending.weights)
    assert not trials.compare(found, ending)
    name = "model.layers.1.self_attn.v_proj.weight"
    found[name] = found[name].lerp(ending.start[name], 0.05)
    assert name in trials.compare(found, ending)
