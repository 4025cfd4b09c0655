"""Whatever a block does with a split tensor, it gives one process's result."""

import os
import random

import pytest
import torch
from torch import nn

import metaopt
from tests.split.operations import OPERATIONS
from tests.support.jobs import toggle

MODELS_IN_A_CASE = int(os.environ.get("RANDOM_MODELS", 8))
WIDTH, LENGTHS = 12, (3, 7, 16)
PLAN = {"*.up": "colwise", "*.down": "rowwise"}

LAYOUTS = {
    "tensor": lambda n: toggle("tensor_parallel", degree=n, plan=PLAN),
    "sequence": lambda n: toggle("tensor_parallel", degree=n, sequence_parallel=True),
    "context": lambda n: toggle("context_parallel", degree=n),
    "context and sequence": lambda _: LAYOUTS["context"](2) | LAYOUTS["sequence"](2),
}
MOST_OFF = {torch.float64: 1e-9, torch.float32: 1e-3}


class Block(nn.Module):
    """It has operations between its split layers, and others behind a gate that starts at zero."""

    def __init__(self, in_region, in_block):
        super().__init__()
        self.in_region, self.in_block = in_region, in_block
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale, self.gate = nn.Parameter(torch.rand(WIDTH) + 1), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        x = x + self.down(apply(self.in_region, self.up(x) * self.scale))
        return x + self.gate * apply(self.in_block, x).tanh()


def apply(operations, x):
    for name, dim in operations:
        x = OPERATIONS[name](x, dim)
    return x


def build(operations, dtype, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Block(*each) for each in operations))
    return model.to(device, dtype)


def loss_fn(output, targets):
    return (output - targets).square().mean(), len(targets)


def batches(dtype, device):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, 2, n, WIDTH, generator=generator).to(device, dtype) for n in LENGTHS]


def flat(state):
    return torch.cat([tensor.double().flatten() for tensor in state.values()])


def in_one_process(operations, dtype, device, is_half=False):
    model = build(operations, dtype, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for x, y in batches(dtype, device):
        with torch.autocast(device, torch.bfloat16, enabled=is_half):
            output = model(x)
        loss_fn(output.to(dtype), y)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    return flat(model.state_dict())


def check(operations, strategy, dtype, device="cpu"):
    is_half, dtype = dtype == torch.bfloat16, torch.promote_types(dtype, torch.float32)
    model, strategy = build(operations, dtype, device), strategy | {"amp": is_half}
    start, expected = flat(model.state_dict()), in_one_process(operations, dtype, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    model, optimizer = metaopt.compose(model, optimizer, metaopt.DistributedStrategy(**strategy))
    for x, y in batches(dtype, device):
        optimizer.train_batch(x, y, loss_fn)
    gap, limit = (flat(metaopt.full_state_dict(model)) - expected).norm(), MOST_OFF[dtype]
    limit *= (expected - start).norm()
    if is_half:  # A few times as far from float32 as one process is in bfloat16.
        limit = 4 * (in_one_process(operations, dtype, device, is_half) - expected).norm()
    assert gap <= limit, operations


def drawn(choose):
    def some():
        return [(choose.choice(list(OPERATIONS)), choose.randrange(3)) for _ in range(2)]

    return [(some(), some()), (some(), some())]


SIZES = [(n, name) for name in LAYOUTS for n in ([4] if "and" in name else [2, 3])]
each_layout = pytest.mark.parametrize(("cluster", "layout"), SIZES)


@pytest.mark.ranks
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_random_operations(cluster, layout, dtype):
    choose = random.Random(f"{cluster.world_size} {layout} {dtype}")
    for _ in range(MODELS_IN_A_CASE):
        check(drawn(choose), LAYOUTS[layout](cluster.world_size), dtype)


@pytest.mark.ranks
@each_layout
@pytest.mark.parametrize("share", range(2))
def test_each_operation_along_each_dimension(cluster, layout, share):
    for name in list(OPERATIONS)[share::2]:
        operations = [([(name, dim)], [(name, dim)]) for dim in range(3)]
        check(operations, LAYOUTS[layout](cluster.world_size), torch.float64)
