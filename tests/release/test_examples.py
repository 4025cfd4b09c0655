"""The release's examples, unchanged."""

import contextlib
import io
import re
import runpy
import sys

import pytest
import torch

from tests.release import FIXTURES, record
from tests.support.commands import output_of
from tests.support.warm import warm

EXAMPLES = FIXTURES / "examples"


def test_digits_trains_and_saves_under_the_launcher(tmp_path):
    launch = ["-m", "metaopt", "launch", "--procs-per-node", 2, "--strategy", "lars"]
    launch += ["--set", "sharding=true", "--set", "sharding.stage=2"]
    script = warm(EXAMPLES / "digits.py", "--epochs", 4, "--checkpoints", tmp_path)
    out = output_of(sys.executable, *warm(*launch, *script))
    assert {"lars", "sharding"} <= set(out.split())
    accuracy = float(re.search(r"held-out accuracy: (\S+)%", out)[1])
    assert accuracy == pytest.approx(82.4, abs=0.3)  # The release's own. One image is 0.2%.
    assert re.search(r"updates +44\b", record.output_of("inspect", tmp_path))


WORDS = ["end", "a", "rank", "window", "closes", "waits"]
LINES = ["a rank waits", "a window closes", "a rank closes a window", "window"]


def tiny_gpt2(folder):
    """Saves a model and a tokenizer. Returns the losses of three updates in one process."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "n_positions": 8, "vocab_size": len(WORDS)}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(folder)

    rows = [torch.tensor([[*map(WORDS.index, line.split()), 0]]) for line in LINES]
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(3):
        total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
        (loss := total / sum(row.numel() - 1 for row in rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def finetune(cluster, arguments, losses):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.syspath_prepend(EXAMPLES)
        patch.setattr(sys, "argv", ["finetune_gpt2.py", *map(str, arguments)])
        sys.modules.pop("resuming", None)  # Today's examples have a module of this name too.
        runpy.run_path(str(EXAMPLES / "finetune_gpt2.py"), run_name="__main__")
        del sys.modules["resuming"]
    printed = [float(x) for x in re.findall(r"loss (\S+)", out.getvalue())]
    assert printed == pytest.approx(losses if cluster.is_main else [], abs=1e-4)


@pytest.mark.parametrize("stage", [1, 3])
def test_finetuning_follows_one_process(on_ranks, tmp_path, stage):
    losses = tiny_gpt2(tmp_path / "model")
    (tmp_path / "lines.txt").write_text("\n".join(LINES))
    arguments = [tmp_path / "lines.txt", "--model", tmp_path / "model", "--stage", stage]
    arguments += ["--batch", 1, "--epochs", 3, "--lr", 0.01, "--dropout", 0]
    on_ranks(2, finetune, arguments=[*arguments, "--output", tmp_path / "tuned"], losses=losses)
    assert (tmp_path / "tuned/model.safetensors").exists()
