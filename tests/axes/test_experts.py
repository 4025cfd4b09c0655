"""Modules of experts as people write them."""

import pytest
import torch
from torch import nn

from tests.axes.jobs import STAGES, Experts, check, job, plain
from tests.support.jobs import toggle


class Scaled(Experts):
    def __init__(self, count):
        super().__init__(count)
        self.register_buffer("scales", torch.linspace(0.5, 2, count))

    def forward(self, tokens, indices, weights):
        return super().forward(tokens, indices, weights * self.scales[indices])


class ByNumber(Experts):
    """An expert's number decides what it computes."""

    def forward(self, tokens, indices, weights):
        return super().forward(tokens, indices, weights * (indices % 4 + 1))


class Normalised(Experts):
    """The result is no weighted sum."""

    def forward(self, tokens, indices, weights):
        return super().forward(tokens, indices, weights / weights.sum(1, keepdim=True)).tanh()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", ["stage0", "stage3"])
@pytest.mark.parametrize(("kind", "gathers"), [(Scaled, 0), (ByNumber, 1), (Normalised, 1)])
def test_tokens_travel_only_where_that_keeps_the_result(cluster, kind, gathers, stage):
    def model():
        made = plain(blocks=2)
        for block in made.blocks:
            block.experts = kind(6).double()
            nn.init.zeros_(block.experts.down)  # No check may rely on what they give at first.
        return made

    strategy = toggle("expert_parallel", degree=cluster.world_size, experts=[kind]) | STAGES[stage]
    _, optimizer = check(cluster, job(strategy, model))
    gathering = [name for names in optimizer.plan.fallbacks.values() for name in names]
    assert gathering == ["blocks.0.experts", "blocks.1.experts"] * gathers
