"""A parameter that an axis has split reads and changes as a whole one does."""

import pytest
import torch
from torch import nn

import metaopt
from tests.axes.jobs import STAGES, expert, job, plain, tensor, train
from tests.support import jobs


def set_to_the_mean(weight):
    weight[-2:] = weight.mean(0)


def edit_through_an_older_view(weight):
    row = weight[1]
    weight.mul_(2)
    row.add_(weight[-1])


def fill_by_a_mask(weight):
    weight[weight.abs() < 0.1] = 0


EDITS = {
    "a slice": lambda weight: weight[1:5].mul_(0.8),
    "a row of its data": lambda weight: weight.data[0].zero_(),
    "a column of a detached one": lambda weight: weight.detach()[..., -1].fill_(0.1),
    "its transpose": lambda weight: weight.transpose(0, 1)[::2].neg_(),
    "a flat view": lambda weight: weight.view(-1)[3:-3:7].add_(0.25),
    "its chunks": lambda weight: [part.div_(1 + n) for n, part in enumerate(weight.chunk(3))],
    "by an index": lambda weight: weight.index_fill_(0, torch.tensor([0, 5]), 0.5),
    "a copy": lambda weight: weight.copy_(torch.linspace(-1, 1, weight.numel()).view_as(weight)),
    "its norm": lambda weight: weight.div_(weight.norm(dim=0, keepdim=True)),
    "an initialiser": lambda weight: nn.init.normal_(
        weight, std=0.2, generator=torch.Generator().manual_seed(0)
    ),
    **{
        edit.__name__: edit
        for edit in (set_to_the_mean, edit_through_an_older_view, fill_by_a_mask)
    },
}


@pytest.mark.parametrize(
    ("cluster", "axis", "stage"),
    [
        *((2, "tensor", "stage0"), (4, "tensor", "stage1"), (4, "tensor", "stage3")),
        *((3, "expert", "stage0"), (4, "expert", "stage2"), (4, "expert", "stage3")),
    ],
)
@pytest.mark.ranks
def test_an_edit_between_steps_is_kept(cluster, axis, stage):
    def edit(model, optimizer, step):
        block = model.blocks[0]
        split = [block.q.weight, block.down.weight] if axis == "tensor" else [block.experts.up]
        with torch.no_grad():
            for weight in split:
                list(EDITS.values())[step](weight)

    strategy = tensor(plain) if axis == "tensor" else expert(plain, 2 + cluster.world_size % 2)
    wanted = job(strategy | STAGES[stage], lambda: plain(blocks=2), len(EDITS), before=edit)
    wanted.optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.02, 0.5)
    model, optimizer = jobs.compose(cluster, wanted)
    for step in range(wanted.steps):
        edit(model, optimizer, step)
        train(wanted, model, optimizer, [step])
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, wanted), 1e-9)


@pytest.mark.ranks(2)
def test_a_read_gives_whole_values(cluster):
    model, _ = jobs.compose(cluster, job(tensor(plain)))
    whole = metaopt.full_state_dict(model)["blocks.0.q.weight"]
    weight = model.blocks[0].q.weight
    assert weight[-1].tolist() == whole[-1].tolist()
    assert weight.max().item() == whole.max().item()
    assert torch.equal(weight, whole)
    jobs.assert_close(torch.linalg.svdvals(weight), torch.linalg.svdvals(whole))


@pytest.mark.ranks(2)
def test_new_memory_for_its_data_is_an_error(cluster):
    model, _ = jobs.compose(cluster, job(tensor(plain)))
    weight = model.blocks[0].q.weight
    for values in (weight.data * 2, torch.zeros(weight.shape, dtype=weight.dtype)):
        with pytest.raises(metaopt.MetaoptError, match="copy_"):
            weight.data = values
