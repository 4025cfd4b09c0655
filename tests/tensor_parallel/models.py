"""Small language models, and their batches. Each data rank's has its own size and length."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.jobs import Job, toggle

VOCABULARY, WIDTH, HEAD = 12, 16, 2

PLAN = {
    "blocks.*.[qkv]": "colwise",
    "blocks.*.k_norm": "replicated_with_grad_allreduce",
    "blocks.*.out": "rowwise",
    "blocks.*.gate_up": "packed_colwise",
    "blocks.*.down": "rowwise",
    "head": "colwise_gather_output",
}


class Block(nn.Module):
    """Eight query heads share four key heads."""

    def __init__(self, dropout):
        super().__init__()
        self.norm, self.mlp_norm, self.k_norm = (nn.LayerNorm(n) for n in (WIDTH, WIDTH, HEAD))
        self.q, self.k, self.v = (nn.Linear(WIDTH, n) for n in (WIDTH, WIDTH // 2, WIDTH // 2))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.gate_up, self.down = nn.Linear(WIDTH, 24), nn.Linear(12, WIDTH)
        self.inner_dropout, self.outer_dropout = nn.Dropout(dropout), nn.Dropout(dropout)

    def forward(self, x):
        h = self.norm(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(q, self.k_norm(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.outer_dropout(self.down(self.inner_dropout(F.silu(gate) * up)))


class Plain(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=7)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)) / 4


def plain():
    return Plain().double()


def llama(**changes):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 24, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 2}
    settings = sizes | heads | {"tie_word_embeddings": True, "initializer_range": 0.2} | changes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).double()


def gpt2():
    import transformers

    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=16,
        n_head=4,
        n_layer=2,
        n_positions=16,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=0,
        **no_dropout,
    )
    return transformers.GPT2LMHeadModel(config).double()


def bert():
    import transformers

    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=24,
        num_attention_heads=4,
        num_hidden_layers=2,
        max_position_embeddings=16,
        initializer_range=0.2,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return transformers.BertForMaskedLM(config).double()


def batch(step, data_rank):
    generator = torch.Generator().manual_seed(1000 * step + data_rank)
    shape = (1 + (step + data_rank) % 3, 3 + (2 * step + data_rank) % 5)
    ids, labels = torch.randint(VOCABULARY, (2, *shape), generator=generator)
    labels[0, 1] = -100
    return ids, labels


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), int(labels.ne(-100).sum())


def loss(model, step, data_rank):
    ids, labels = (t.to(next(model.parameters()).device) for t in batch(step, data_rank))
    if isinstance(model, Plain):
        return cross_entropy(model(ids), labels)
    counted = labels[:, 1:] if model.can_generate() else labels
    return model(ids, labels=labels).loss, int(counted.ne(-100).sum())


def split(degree=2, model=plain, **configs):
    plan = {} if model in (llama, gpt2, bert) else PLAN
    return toggle("tensor_parallel", **{"degree": degree, "plan": plan, **configs})


def job(strategy, model=plain, steps=4, **more):
    return Job(strategy, model, loss=loss, steps=steps, **more)
