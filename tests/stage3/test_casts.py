"""Weights that training uses only through a cast travel in its dtype, and nothing else changes."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from metaopt.comm.meter import meter
from metaopt.stage3.casts import Casts
from tests.axes import jobs as axes
from tests.meta.test_compile import same_shape
from tests.reduce.test_stage3 import stage3
from tests.stage3.test_order import PATHS
from tests.support import jobs
from tests.support.jobs import CLIP, Job, accumulate, regression, toggle
from tests.support.measure import over_sockets
from tests.support.spread import on_sizes, spread


def cast_names(model):
    return {name for name, p in model.named_parameters() if p.metaopt_share.cast}


def llama_run(cluster, fields):
    """The last weights, and the bytes of the last step."""
    job = Job(stage3() | fields, lambda: axes.llama().float(), loss=same_shape)
    with over_sockets():
        model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(3))
    before = meter.bytes_sent
    jobs.train(cluster, job, model, optimizer, [3])
    sent = meter.bytes_sent - before
    return model, jobs.weights(optimizer), sent


@on_sizes(
    ["fields"],
    [
        (2, "bfloat16", toggle("amp", dtype="bfloat16")),
        (3, "float16-recompute", jobs.FLOAT16 | {"recompute": True}),
    ],
)
def test_under_autocast_a_llama_ends_with_the_same_bits_for_fewer_bytes(cluster, fields):
    model, weights, sent = llama_run(cluster, fields)
    with mock.patch.object(Casts, "note_use"):
        _, expected, in_full = llama_run(cluster, fields)
    jobs.assert_close(weights, expected, 0)
    # The head's weight is the embedding's too, which uses it as it is.
    assert cast_names(model) == {n for n, _ in model.named_parameters() if "proj.weight" in n}
    assert sent < 0.8 * in_full


USES = {
    "cast": lambda w, x: F.linear(x.float(), w.float()).double(),
    "as it is": lambda w, x: F.linear(x, w),
    "another cast": lambda w, x: F.linear(x.bfloat16(), w.bfloat16()).double(),
    "cast of a view": lambda w, x: (x.float() @ w.T.float()).double(),
    "cast and unsaved": lambda w, x: USES["cast"](w, x) + w[0],
    "edited cast": lambda w, x: F.linear(x.float(), w.float().mul_(2) - w.float()).double(),
    "none": lambda w, x: x,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.steady = (nn.Parameter(torch.randn(5, 5) / 3) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(5))

    def forward(self, x, use):
        return USES["cast"](self.steady, USES[use](self.weight, x + self.bias).tanh())


class Tower(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(block() for _ in range(4)), nn.Linear(5, 3)
        self.double()

    def forward(self, x, uses=("cast",) * 4):
        for block, use in zip(self.blocks, uses, strict=True):
            x = x if use is None else block(x, use)
        return self.head(x)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("seed", range(4))
def test_any_use_on_any_rank_at_any_step_gives_one_process(cluster, seed):
    def loss(model, step, rank):
        rng = random.Random(f"{seed} {cluster.world_size} {step} {rank}")
        uses = [rng.choice([*USES, None]) if rng.random() < 0.08 else "cast" for _ in range(4)]
        return regression(model, step, rank, uses)

    inner = jobs.sgd if seed else lambda model: torch.optim.Adafactor(model.parameters())
    fields = stage3(reshard_after_forward=seed < 3) | CLIP | accumulate(1 + seed % 2)
    with PATHS[seed % 3]():
        model, _ = jobs.check(cluster, Job(fields, Tower, inner, loss, steps=16))
    assert cast_names(model) >= {f"blocks.{index}.steady" for index in range(4)}


@spread(use=["as it is", "another cast", "cast and unsaved"])
def test_a_wrong_guess_on_one_rank_is_not_made_again_on_any(cluster, use):
    def loss(model, step, rank):
        return regression(model, step, rank, [use if (step, rank) == (4, 1) else "cast"] * 4)

    model, _ = jobs.check(cluster, Job(stage3(), Tower, loss=loss))
    assert cast_names(model) == {f"blocks.{index}.steady" for index in range(4)}


@spread(first=[0, 4])
def test_an_edit_inside_forward_holds(cluster, first):
    class Clamping(Block):
        calls = 0

        def forward(self, x, use):
            if self.calls >= first * (1 if self.is_composed() else cluster.world_size):
                self.weight.data.clamp_(-0.3, 0.3)
            self.calls += 1
            return super().forward(x, use)

        def is_composed(self):
            return "forward" in vars(self)

    model, _ = jobs.check(cluster, Job(stage3(), lambda: Tower(Clamping)))
    assert cast_names(model) == {f"blocks.{index}.steady" for index in range(4)}


@pytest.mark.ranks(2)
def test_evaluation_gives_one_process_and_leaves_the_casts(cluster):
    @torch.no_grad()
    def evaluate(model, optimizer, step):
        losses[hasattr(optimizer, "plan")].append(regression(model, 9, 0, ["as it is"] * 4)[0])

    losses = [], []
    model, _ = jobs.check(cluster, Job(stage3(), Tower, before=evaluate))
    assert len(cast_names(model)) == 8
    if cluster.is_main:
        jobs.assert_close(*losses)


@pytest.mark.ranks(2)
def test_blocks_may_be_compiled_once_training_has_begun(cluster):
    def compile_blocks(model, optimizer, step):
        for block in model.blocks if step == 3 and hasattr(optimizer, "plan") else ():
            block.compile(backend="aot_eager")

    jobs.reset_compiler()
    jobs.check(cluster, Job(stage3(), Tower, before=compile_blocks, steps=5))
