"""The real distilgpt2, whose embeddings are tied, against a plain loop in one process."""

import contextlib
import io
import re
import runpy
import sys

import pytest
import torch
import transformers

import metaopt
from metaopt.cluster.sampler import ShareSampler
from metaopt.model.blocks import find_units
from tests.support.commands import ROOT

MODEL = "distilbert/distilgpt2"
LINES = [
    "Every rank starts from the same weights.",
    "A window ends.",
    "The gradient of a long line counts for more than that of a short one.",
    "Buckets leave in order.",
    "No.",
    "A replica is a group of ranks that share one model.",
    "The last window is short, and one rank has nothing left for it.",
]


@pytest.fixture(scope="module")
def one_process():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)  # With dropout off.
    except OSError as error:
        pytest.skip(f"can't download {MODEL}: {error}")
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    sampler, losses = ShareSampler(len(LINES), 0, 1, True, 0), []
    for _ in range(2):
        for window in torch.tensor(list(sampler)).split(4):
            rows = [[*tokenizer(LINES[i]).input_ids, tokenizer.eos_token_id] for i in window]
            rows = [torch.tensor([row]) for row in rows]
            total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
            loss = total / sum(row.numel() - 1 for row in rows)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, model


def run_example(cluster, arguments, losses):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.syspath_prepend(ROOT / "examples")
        patch.setattr(sys, "argv", ["finetune_gpt2.py", *map(str, arguments)])
        runpy.run_module("finetune_gpt2", run_name="__main__")
    printed = [float(x) for x in re.findall(r"loss (\S+)", out.getvalue())]
    assert printed == pytest.approx(losses if cluster.is_main else [], abs=1e-4), printed


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_two_ranks_follow_the_loss_curve_and_the_result_loads(
    on_ranks, tmp_path, one_process, stage
):
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(LINES), encoding="utf-8-sig")
    arguments = [tmp_path / "lines.txt", "--stage", stage, "--output", tmp_path / "tuned"]
    arguments += ["--batch", 1, "--k-steps", 2, "--epochs", 2, "--dropout", 0]
    losses, expected = one_process
    on_ranks(2, run_example, arguments=arguments, losses=losses)

    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    row = torch.arange(300, 320)[None]
    assert tuned(row, labels=row).loss.item() == pytest.approx(
        expected(row, labels=row).loss.item(), abs=1e-3
    )
    (tmp_path / "tuned/model.safetensors").unlink()  # 330 MB


@pytest.mark.ranks(2)
def test_a_hugging_face_model_on_the_meta_device(cluster):
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=300)
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config)
    assert [unit.name for unit in find_units(model)] == ["transformer.h.0", "transformer.h.1", ""]
    strategy = metaopt.DistributedStrategy(sharding=True, sharding_configs={"stage": 3})
    _, optimizer = metaopt.compose(model, torch.optim.AdamW(model.parameters()), strategy)

    built = transformers.GPT2LMHeadModel(config).state_dict()
    for name, value in metaopt.full_state_dict(model).items():
        assert value.norm().item() == pytest.approx(built[name].norm().item(), rel=0.15), name
    row = torch.arange(8)[None]
    assert optimizer.minimize(model(row, labels=row).loss).applied
