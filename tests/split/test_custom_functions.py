"""A custom autograd function that is called through a name from before `compose`."""

import functools

import pytest
import torch
from torch import nn

import metaopt
from tests.axes.jobs import check, context, job, pipeline
from tests.axes.test_pipeline_values import rows
from tests.support.jobs import toggle

STRATEGIES = {"tensor": toggle("tensor_parallel"), "context": context(), "pipeline": pipeline()}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(4, 6), nn.Linear(6, 4), function

    def forward(self, x):
        return self.down(self.function(self.up(x)).tanh())


class Model(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = block(x) + block.function(x) / 4
        return x


@pytest.mark.parametrize("name", STRATEGIES)
def test_it_keeps_its_gradient_or_is_an_error(on_ranks, name):
    def train(cluster):
        blocks = functools.partial(map, Block, [Doubled.apply] * 2)
        wanted = job(STRATEGIES[name], lambda: Model(blocks()).double(), batches=rows)
        if torch.__version__ < "2.14":
            check(cluster, wanted)
        else:
            with pytest.raises(metaopt.MetaoptError, match=r"MyFunction\.apply"):
                check(cluster, wanted)

    on_ranks(2, lambda cluster: None, keep=False)  # The name must be older than any compose.
    on_ranks(2, train, keep=False)
