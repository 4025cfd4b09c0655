"""`examples/grpo.py`, on a tiny model whose words are the sums."""

import re

import pytest
import torch

from tests.support.commands import ROOT, output_of
from tests.support.warm import warm

transformers = pytest.importorskip("transformers")
pytest.importorskip("trl", "1.21")

import tokenizers  # noqa: E402

WORDS = ["<pad>", "<eos>", "<unk>", *map(str, range(19))]


def save_tiny_model(folder):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template="{% for turn in messages %}{{ turn.content }} <eos> {% endfor %}",
    ).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=2, bos_token_id=None, eos_token_id=1, **sizes
    )
    torch.manual_seed(0)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    return model


def test_it_trains_on_two_ranks_and_exports_the_result(tmp_path):
    before = save_tiny_model(tmp_path / "tiny").state_dict()
    options = "--model", tmp_path / "tiny", "--output", tmp_path / "tuned", "--lr", 1e-2
    out = output_of("launch/torchrun.sh", 2, *warm("examples/grpo.py", *options, "--steps", 4))
    rewards = re.findall(r"^update (\d): reward (\S+)$", out, re.MULTILINE)
    assert [step for step, _ in rewards] == list("1234")
    assert 0 < max(float(reward) for _, reward in rewards) < 1
    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict()
    assert all(1e-3 < (after[name] - before[name]).abs().max() < 0.05 for name in before)


def test_its_rule_prefers_right_answers_and_then_short_ones(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    texts = ["12", "5 + 7 = 12", "12 is 5 + 7", "112", ""]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    assert pytest.importorskip("grpo").reward(completions, ["12"] * 5) == [1, 0.6, 0, 0, 0]
