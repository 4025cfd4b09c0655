"""A small GPT under DDP, in the manner of nanoGPT. Without RANK it runs in one process."""

import math
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

path, last_iteration, rows_per_update = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
rows, length, width, vocabulary = 2, 8, 16, 23

ddp = "RANK" in os.environ
if ddp and not dist.is_initialized():
    dist.init_process_group("gloo")
rank, world_size = (dist.get_rank(), dist.get_world_size()) if ddp else (0, 1)
micro_steps = rows_per_update // (rows * world_size)
text = torch.randint(vocabulary, (999,), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, ids, targets):
        x = self.blocks(self.tokens(ids) + self.places(torch.arange(length)))
        logits = self.head(self.norm(x))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_batch(iteration, micro_step):
    seed = 1000 * iteration + micro_step * world_size + rank
    starts = torch.randint(900, (rows, 1), generator=torch.Generator().manual_seed(seed))
    chunks = text[starts + torch.arange(length + 1)]
    return chunks[:, :-1], chunks[:, 1:]


torch.manual_seed(1337 + rank)
model = raw_model = GPT().double()
matrices = [p for p in model.parameters() if p.ndim > 1]
vectors = [p for p in model.parameters() if p.ndim < 2]
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
scaler = torch.amp.GradScaler("cpu")

first_iteration = 0
if os.path.exists(path):
    weights, moments, first_iteration = torch.load(path)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
if ddp:
    model = DDP(model)

for iteration in range(first_iteration, last_iteration):
    for group in optimizer.param_groups:
        group["lr"] = 0.01 * (1 + math.cos(iteration / 3))
    for micro_step in range(micro_steps):
        if ddp:
            model.require_backward_grad_sync = micro_step == micro_steps - 1
        _, loss = model(*get_batch(iteration, micro_step))
        scaler.scale(loss / micro_steps).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)

state = raw_model.state_dict(), optimizer.state_dict()
if rank == 0:
    torch.save((*state, last_iteration), path)
