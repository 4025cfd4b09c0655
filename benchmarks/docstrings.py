"""Real text: a function of Python's library is the prompt, and its docstring is the answer."""

import ast
import functools
import random
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch
import workloads
from torch import nn

import metaopt

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_TOKENS = 384

_UNTRAINED = {
    "tiny": functools.partial(workloads.llama, 64, 128, 2, 4096),
    "1b": functools.partial(
        workloads.llama, 2048, 8192, 16, 128_256, num_key_value_heads=8, tie_word_embeddings=True
    ),
}
"""For a machine that can't reach the hub."""
MODELS = [PRETRAINED, *_UNTRAINED]


class Pair(NamedTuple):
    prompt: str
    answer: str
    prompt_ids: list[int]
    answer_ids: list[int]


def model_named(name: str) -> nn.Module:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    if name in _UNTRAINED:
        with metaopt.init().device:
            return _UNTRAINED[name]()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)


@functools.cache
def tokenizer_for(name: str) -> object:
    import tokenizers
    import transformers

    if name not in _UNTRAINED:
        return transformers.AutoTokenizer.from_pretrained(name)
    inner = tokenizers.ByteLevelBPETokenizer()
    texts = [text for pair in _functions() for text in pair]
    inner.train_from_iterator(texts, 4096, show_progress=False, special_tokens=["<pad>", "<eos>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def pairs(name: str, count: int) -> list[Pair]:
    """A seeded sample of those that have at most `MOST_TOKENS`."""
    tokenizer, found = tokenizer_for(name), []
    for prompt, answer in _functions():
        prompt_ids, answer_ids = tokenizer([prompt, answer + tokenizer.eos_token]).input_ids
        if len(prompt_ids) + len(answer_ids) <= MOST_TOKENS:
            found.append(Pair(prompt, answer, prompt_ids, answer_ids))
        if len(found) == count:
            break
    return found


@functools.cache
def _functions() -> list[tuple[str, str]]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_function = isinstance(node, ast.FunctionDef) and len(node.body) > 1
            if is_function and (docstring := ast.get_docstring(node)):
                del node.body[0]
                found.append((f"{ast.unparse(node)}\nWhat does it do?\nAnswer:", f" {docstring}"))
    return random.Random(0).sample(found, len(found))
