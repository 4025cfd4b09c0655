"""The real distilgpt2, whose embeddings are tied, against a plain loop in one process."""

import contextlib
import io
import re
import runpy
import sys
import warnings

import peft
import pytest
import torch
import transformers

from metaopt.cluster.sampler import ShareSampler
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
PROMPT = "A replica is"


@pytest.fixture
def pretrained():
    """With dropout off."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL), tokenizer
    except OSError as error:
        pytest.skip(f"can't download {MODEL}: {error}")


def loss_on(lines, model, tokenizer):
    rows = [torch.tensor([[*tokenizer(line).input_ids, tokenizer.eos_token_id]]) for line in lines]
    total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


def update(model, optimizer, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def continued(model, tokenizer):
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=20)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def run_example(cluster, folder, arguments):
    arguments = [folder / "lines.txt", "--output", folder / "tuned", "--no-dropout", *arguments]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT's, about GPT-2's layers.
        patch.syspath_prepend(ROOT / "examples")
        patch.setattr(sys, "argv", ["finetune.py", *map(str, arguments)])
        runpy.run_module("finetune", run_name="__main__")
    if cluster.is_main:
        (folder / "out").write_text(out.getvalue())
    assert cluster.is_main or not out.getvalue()


def finetune(on_ranks, ranks, folder, *arguments):
    """Returns the losses that it prints, and all its output."""
    (folder / "lines.txt").write_text("\r\n\r\n".join(LINES), encoding="utf-8-sig")
    on_ranks(ranks, run_example, folder=folder, arguments=arguments)
    out = (folder / "out").read_text()
    return [float(loss) for loss in re.findall(r"loss (\S+)", out)], out


@pytest.mark.slow
def test_in_full_it_follows_one_process_and_the_export_loads(on_ranks, tmp_path, pretrained):
    losses, _ = finetune(on_ranks, 2, tmp_path, "--batch", 1, "--k-steps", 2)
    model, tokenizer = pretrained
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    windows = torch.tensor(list(ShareSampler(len(LINES), 0, 1, True, 0))).split(4)
    for window, printed in zip(windows, losses, strict=True):
        loss = loss_on([LINES[index] for index in window], model, tokenizer)
        assert printed == pytest.approx(loss.item(), abs=1e-4)
        update(model, optimizer, loss)

    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    found, expected = (loss_on(LINES[:1], each, tokenizer).item() for each in (tuned, model))
    assert found == pytest.approx(expected, abs=1e-3)
    (tmp_path / "tuned/model.safetensors").unlink()  # 330 MB


def test_with_lora_it_follows_one_process_and_generates(on_ranks, tmp_path, pretrained):
    (base, tokenizer), lr = pretrained, 0.005
    arguments = ["--lora", 4, "--lr", lr, "--recompute", "--prompt", PROMPT]
    (printed,), out = finetune(on_ranks, 3, tmp_path, *arguments)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "tuned", is_trainable=True)
    assert out.endswith(continued(model.eval(), tokenizer) + "\n")
    assert not out.endswith(continued(base, tokenizer) + "\n")
    exported = loss_on(LINES, model, tokenizer).item()

    # B starts at 0, so the one update has only decayed A. Undo it, and make it again.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.data /= 1 - lr * optimizer.defaults["weight_decay"]
        elif "lora_B" in name:
            parameter.data.zero_()
    update(model, optimizer, loss := loss_on(LINES, model, tokenizer))
    assert printed == pytest.approx(loss.item(), abs=1e-4)
    assert exported == pytest.approx(loss_on(LINES, model, tokenizer).item(), abs=1e-3)
