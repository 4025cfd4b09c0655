"""After a plain `backward`, `.grad` is one rank's share. To forget that is an error."""

import pytest
import torch

import metaopt
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import Job, accumulate, toggle


def assign_to_data(p):
    p.grad.data = p.grad.sign()


EDITS = {
    "clamp through data": lambda p: p.grad.data.clamp_(-0.01, 0.01),
    "replace": lambda p: setattr(p, "grad", p.grad.sign()),
    "assign to data": assign_to_data,
    "a view of data": lambda p: p.grad.data[0].sign_(),
    "clip the value": lambda p: torch.nn.utils.clip_grad_value_([p], 0.01),
}


def train(model, optimizer, rank, edit, steps=2):
    for step in range(steps):
        jobs.regression(model, step, rank)[0].backward()
        edit(model[0].weight)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.ranks(2, 3)
@plain.at_stages(0, 2)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_one_ranks_share_is_an_error(cluster, engine, edit):
    with pytest.raises(metaopt.MetaoptError, match=r"0\.weight was changed after backward"):
        train(*jobs.compose(cluster, Job(engine)), cluster.rank, EDITS[edit], steps=1)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("edit", EDITS)
def test_on_one_rank_it_holds_unless_gradients_accumulate(cluster, edit):
    (model, optimizer), expected = jobs.compose(cluster, Job()), plain.build(Job())
    for run in ((model, optimizer), expected):
        train(*run, 0, EDITS[edit])
    plain.assert_same_weights(model, expected[0])
    with pytest.raises(metaopt.MetaoptError, match="was changed after backward"):
        train(*jobs.compose(cluster, Job(accumulate(2))), 0, EDITS[edit])


@pytest.mark.ranks(2)
def test_reads_and_gradients_that_the_script_works_out_itself_are_fine(cluster):
    def loop(model, optimizer, loss, _):
        loss.backward(retain_graph=True)
        assert model[0].weight.grad.data.norm() == model[0].weight.grad.norm()
        optimizer.zero_grad()
        parameters = list(model.parameters())
        for p, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            p.grad = gradient
        optimizer.step()

    jobs.check(cluster, Job(loss=lambda *where: (jobs.regression(*where)[0], 1)), loop)


def train_with_scaler(model, optimizer, rank, **options):
    scaler = torch.amp.GradScaler("cpu", **options)
    for step in range(3):
        loss = jobs.regression(model, step, rank)[0] * (torch.inf if step + rank == 1 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("size", "fields"), [(2, {}), (3, {}), (2, toggle("localsgd")), (1, accumulate(2))], ids=str
)
def test_a_grad_scaler_that_could_skip_one_share_alone_is_an_error(on_ranks, size, fields):
    def script(cluster):
        model, optimizer = jobs.compose(cluster, Job(fields, lambda: jobs.mlp().float()))
        with pytest.raises(metaopt.MetaoptError, match="GradScaler"):
            train_with_scaler(model, optimizer, cluster.rank)
        assert not optimizer.windows
        optimizer.zero_grad()
        train_with_scaler(model, optimizer, cluster.rank, enabled=False)

    on_ranks(size, script)


@pytest.mark.ranks(1)
def test_on_one_rank_a_grad_scaler_works(cluster):
    job = Job(model=lambda: jobs.mlp().float())
    runs = [jobs.compose(cluster, job), plain.build(job)]
    for run in runs:
        train_with_scaler(*run, 0)
    plain.assert_same_weights(runs[0][0], runs[1][0], 1e-6)
