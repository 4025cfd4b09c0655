"""A Llama in stages under 1F1B, written with `torch.distributed.pipelining`."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from contenders import ADAMW, MAX_NORM, MICRO_BATCHES, Contender
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from workloads import Batch

import metaopt


class Stage(nn.Module):
    def __init__(self, model: nn.Module, rank: int, ranks: int) -> None:
        super().__init__()
        inner, size = model.model, len(model.model.layers) // ranks
        self.embedding = inner.embed_tokens if rank == 0 else nn.Identity()
        self.rotary, self.layers = inner.rotary_emb, inner.layers[rank * size : (rank + 1) * size]
        self.head = nn.Sequential(*([inner.norm, model.lm_head] if rank == ranks - 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embedding(x)
        rotations = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=rotations)
        return self.head(x)


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def build(model: nn.Module) -> Contender:
    cluster = metaopt.init()
    rank, last = cluster.rank, cluster.world_size - 1
    module = Stage(model, rank, last + 1)
    stage = PipelineStage(module, rank, last + 1, cluster.device)
    schedule = Schedule1F1B(stage, MICRO_BATCHES, cross_entropy)
    optimizer = torch.optim.AdamW(module.parameters(), **ADAMW)

    def step(window: Sequence[Batch]) -> torch.Tensor:
        ((inputs, labels),), losses = window, []
        ends = {"target": labels, "losses": losses} if rank == last else {}
        schedule.step(*[inputs] * (rank == 0), **ends, return_outputs=False)
        norm = nn.utils.get_total_norm([p.grad for p in module.parameters()])
        sums = torch.stack([norm.square(), sum(losses, norm * 0).detach() / MICRO_BATCHES])
        dist.all_reduce(sums)
        nn.utils.clip_grads_with_norm_(module.parameters(), MAX_NORM, sums[0].sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return sums[1]

    def weights() -> list[torch.Tensor]:
        stages = [None] * cluster.world_size
        dist.all_gather_object(stages, [p.detach() for p in module.parameters()])
        return [weight for each in stages for weight in each]

    return Contender(step, optimizer, weights)
