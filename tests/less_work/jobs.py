"""Models and batches in which there is something to skip."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.axes import jobs as axes
from tests.support.jobs import toggle
from tests.tensor_parallel.models import VOCABULARY

SKIPPING = {"remove_padding": True, "shared_prefix": True}
LESS_WORK = SKIPPING | toggle("fused_loss", chunk_size=5)
WIDTH = 12


def chat(step, data_rank, rows=5, left=False):
    """Two prompts, whose rows are mixed and have answers of many lengths. No row has all."""
    generator = torch.Generator().manual_seed(1000 * step + data_rank)
    length = 14 + (step + data_rank) % 4
    ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
    ids[2:, :4], ids[3:, 4:6] = ids[0, :4].clone(), ids[2, 4:6].clone()
    lengths = torch.randint(8, length - 1, (rows,), generator=generator)
    lengths[(step + 1) % rows], lengths[step % rows] = length, 7
    mask = torch.arange(length) < lengths[:, None]
    labels = ids.masked_fill(~mask, -100)
    if left:
        ids, mask, labels = ids.flip(1), mask.flip(1), labels.flip(1)
    else:
        labels[:, :3] = -100
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def batches(model, step, data_rank, **options):
    """The arguments of `train_batch`."""
    device = next(model.parameters()).device
    inputs = {key: value.to(device) for key, value in chat(step, data_rank, **options).items()}
    return inputs, None, None


def job(strategy, model=axes.llama, batches=batches, **more):
    return axes.job(strategy, model, batches=batches, **{"optimizer": axes.gentle_sgd, **more})


def next_token_loss(logits, labels):
    targets = labels[:, 1:].flatten()
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), targets), int(targets.ne(-100).sum())


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.norm, self.mlp, self.extra = nn.LayerNorm(WIDTH), Mlp(), extra()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, allowed):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, allowed).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(self.extra(x))


class Decoder(nn.Module):
    """As a user writes one. The first `seen` positions of a row all see each other."""

    def __init__(self, extra=nn.Identity, blocks=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(extra) for _ in range(blocks))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.seen = 0
        self.double()

    def forward(self, ids, attention_mask):
        places = torch.arange(ids.shape[1], device=ids.device)
        allowed = (places <= places[:, None]) | (places < self.seen)
        allowed = allowed & attention_mask.bool()[:, None, None] | (places == places[:, None])
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, allowed)
        return self.head(x)


def own_loss(model, step, data_rank, **options):
    inputs = batches(model, step, data_rank, **options)[0]
    return next_token_loss(model(inputs["input_ids"], inputs["attention_mask"]), inputs["labels"])
