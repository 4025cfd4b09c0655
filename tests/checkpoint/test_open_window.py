"""A window that is open at a save keeps its sum at any other size, stage or layout."""

import pytest
import torch

import metaopt
from tests.axes import jobs as axes
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import ENGINES, FLOAT16, Job, accumulate, toggle

SPLIT = toggle("tensor_parallel", degree=2, plan={"blocks.*.0": "colwise", "blocks.*.2": "rowwise"})


class Net(torch.nn.Module):
    """Only the first micro-batch uses `rare`."""

    def __init__(self):
        super().__init__()
        linear = torch.nn.Linear
        blocks = [torch.nn.Sequential(linear(5, 6), torch.nn.Tanh(), linear(6, 5)) for _ in "ab"]
        self.blocks, self.rare, self.head = torch.nn.ModuleList(blocks), linear(5, 5), linear(5, 3)
        self.double()

    def forward(self, x, step):
        x = self.blocks[1](self.blocks[0](x))
        return self.head(x if step else self.rare(x))


def loss_fn(output, y):
    return (output - y).square().mean(), len(y)


def go_on(cluster, folder, fields, steps):
    model, optimizer = jobs.compose(cluster, Job(fields | accumulate(4), Net))
    if steps.start:
        metaopt.load(folder, model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
    for step in steps:
        x, y = jobs.batch(step, optimizer.topology.data_rank)
        optimizer.train_batch((x, step), y, loss_fn)
    if steps.stop < 4:
        metaopt.save(folder, model, optimizer)
        return
    optimizer.flush()
    assert optimizer.updates == 1
    state = metaopt.full_state_dict(model)
    if cluster.is_main:
        torch.save(state, folder / "weights")


@pytest.mark.parametrize(
    "parts",
    [
        [(2, {}, 2, 2), (3, {}, 3, 4)],
        [(3, ENGINES["stage3"], 3, 1), (2, ENGINES["stage1"], 2, 3), (1, {}, 1, 4)],
        [(1, {}, 1, 2), (2, ENGINES["stage2"] | FLOAT16, 2, 3), (3, ENGINES["stage3"], 3, 4)],
        [(2, FLOAT16, 2, 1), (3, {}, 3, 2), (3, {}, 3, 3), (2, {}, 2, 4)],
        [(4, SPLIT | ENGINES["stage1"], 2, 1), (2, axes.pipeline(), 1, 2), (2, SPLIT, 1, 4)],
    ],
    ids=["sizes", "stages", "into a loss scale", "saved again", "axes"],
)
def test_every_micro_batch_of_the_window_is_trained_on(on_ranks, tmp_path, parts):
    """Each part is the ranks, the strategy, the data ranks, and the step at which it stops."""
    (model, optimizer), terms, first = plain.build(Job(model=Net)), [], 0
    for size, fields, readers, stop in parts:
        on_ranks(size, go_on, folder=tmp_path, fields=fields, steps=range(first, stop))
        batches = [(s, *jobs.batch(s, r)) for s in range(first, stop) for r in range(readers)]
        terms, first = terms + [loss_fn(model(x, step), y) for step, x, y in batches], stop
    plain.update(optimizer, terms)
    jobs.assert_close(torch.load(tmp_path / "weights"), dict(model.state_dict()))


@pytest.mark.parametrize("fields", [{}, ENGINES["stage3"], toggle("localsgd")], ids=str)
def test_a_window_that_is_flushed_right_after_the_load(on_ranks, tmp_path, fields):
    def flush(cluster):
        model, optimizer = jobs.compose(cluster, Job(fields | accumulate(4), Net))
        metaopt.load(tmp_path, model, optimizer)
        optimizer.flush()
        expected, plain_optimizer = plain.build(Job(model=Net))
        batches = [jobs.batch(0, rank) for rank in range(2)]
        plain.update(plain_optimizer, [loss_fn(expected(x, 0), y) for x, y in batches])
        plain.assert_same_weights(model, expected)

    on_ranks(2, go_on, folder=tmp_path, fields=fields, steps=range(1))
    on_ranks(3, flush)
