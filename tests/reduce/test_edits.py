"""Whatever the user changes between updates takes effect: no hidden copy goes stale."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs
from tests.support.jobs import BMUF, ENGINES, LARS, Job, accumulate, check, regression
from tests.support.oracle import Oracle

STACKS = {
    "data_parallel": ENGINES["data_parallel"],
    "stage3": ENGINES["stage3"],
    "stage2+window+lars": ENGINES["stage2"] | accumulate(2) | LARS,
    "stage1+window": ENGINES["stage1"] | accumulate(3),
    "bmuf+window": BMUF | accumulate(2),
}
WHOLE = {name: stack for name, stack in STACKS.items() if name != "stage3"}
each_stack = pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
below_stage_3 = pytest.mark.parametrize("stack", WHOLE.values(), ids=WHOLE)
pytestmark = pytest.mark.ranks(2, 3)


@each_stack
def test_training_goes_on_from_loaded_weights(cluster, stack):
    def plain_sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    job = Job(stack, optimizer=plain_sgd, steps=18)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(50, 62))
    torch.manual_seed(0)
    model.load_state_dict(jobs.mlp().state_dict())
    jobs.train(cluster, job, model, optimizer, range(job.steps))

    fresh = Oracle(job, cluster.world_size).run().replica_of(cluster.rank)
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(fresh.optimizer))


@pytest.mark.parametrize(
    "clear",
    [
        pytest.param(lambda model, optimizer: optimizer.zero_grad(set_to_none=False), id="zeros"),
        pytest.param(lambda model, optimizer: model.zero_grad(), id="model"),
        pytest.param(lambda model, optimizer: model.zero_grad(set_to_none=False), id="model zeros"),
        pytest.param(lambda model, optimizer: None, id="never"),
    ],
)
@each_stack
def test_no_way_of_clearing_grad_touches_the_sum(cluster, stack, clear):
    def loop(model, optimizer, loss, weight):
        optimizer.backward(loss, weight)
        clear(model, optimizer)
        optimizer.step()
        assert all(p.grad is None for p in model.parameters())
        clear(model, optimizer)

    check(cluster, Job(stack), loop)


@pytest.mark.parametrize("way", ["no_grad", "data", "new data"])
@each_stack
def test_an_edit_of_the_weights_holds(cluster, stack, way):
    @torch.no_grad()
    def clamp(model, optimizer, step):
        for p in model.parameters():
            if way == "new data":
                p.data = p.data.clamp(-0.2, 0.2)
            else:
                (p.data if way == "data" else p).clamp_(-0.2, 0.2)

    check(cluster, Job(stack, before=clamp))


@each_stack
def test_a_change_of_settings_is_seen(cluster, stack):
    def change(model, optimizer, step):
        optimizer.param_groups[0].update(lr=0.1 / (1 + step), momentum=0.9 - step / 20)

    check(cluster, Job(stack, before=change))


@pytest.mark.parametrize("built_on", ["inner, before compose", "returned"])
@each_stack
def test_a_scheduler_takes_effect_without_a_warning(cluster, stack, built_on):
    job = Job(stack, scheduler=jobs.halving)
    torch.manual_seed(0)
    model = jobs.mlp()
    inner = jobs.sgd(model)
    early = jobs.halving(inner) if built_on != "returned" else None
    model, optimizer = metaopt.compose(model, inner, metaopt.DistributedStrategy(**stack))
    scheduler = optimizer.wrap_scheduler(early or jobs.halving(optimizer))
    jobs.train(cluster, job, model, optimizer, range(job.steps), scheduler=scheduler)
    optimizer.flush()
    jobs.assert_equals_oracle(cluster, optimizer, Oracle(job, cluster.world_size).run())
    assert optimizer.param_groups is inner.param_groups


@each_stack
def test_unfreezing_keeps_earlier_state(cluster, stack):
    def model():
        net = jobs.mlp()
        net[2].requires_grad_(False)
        return net

    def unfreeze(net, optimizer, step):
        net[2].requires_grad_(step >= 5)

    check(cluster, Job(stack, model, before=unfreeze, steps=14))


@pytest.mark.parametrize("through", ["returned", "inner"])
@each_stack
def test_a_new_group_keeps_earlier_state(cluster, stack, through):
    def optimizer(model):
        model.inner = [torch.optim.SGD(model[2:].parameters(), lr=0.1, momentum=0.9)]
        return model.inner[0]

    def add(model, optimizer, step):
        if step == 5:
            model[0].zero_grad()
            target = optimizer if through == "returned" else model.inner[0]
            target.add_param_group({"params": model[0].parameters(), "lr": 0.03})

    check(cluster, Job(stack, optimizer=optimizer, before=add, steps=14))


@each_stack
def test_a_new_group_of_new_parameters_starts_from_rank_0s(cluster, stack):
    model, optimizer = jobs.compose(cluster, Job(stack))
    extra = nn.Parameter(torch.full((9,), 1.0 + cluster.rank, dtype=torch.float64))
    optimizer.add_param_group({"params": [extra]})
    assert extra.tolist() == [1.0] * 9
    for step in range(6):
        optimizer.minimize(regression(model, step, cluster.rank)[0] * extra.sum())
    jobs.assert_same_on_all_ranks(cluster, [extra])
    assert (extra < 1).all()


@each_stack
def test_a_layer_that_is_frozen_later_rests(cluster, stack):
    job = Job(stack)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(6))
    before = model[2].requires_grad_(False).weight.clone()
    jobs.train(cluster, job, model, optimizer, range(6, 18))
    assert torch.equal(model[2].weight, before)


@each_stack
def test_a_plain_optimizers_history_carries_over(cluster, stack):
    def seasoned(model):
        torch.manual_seed(0)
        model.load_state_dict(jobs.mlp().state_dict())
        optimizer = jobs.sgd(model)
        regression(model, 70, 0)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    check(cluster, Job(stack, optimizer=seasoned))


@each_stack
def test_changes_that_would_cut_the_optimizer_off_are_errors(cluster, stack):
    model, optimizer = jobs.compose(cluster, Job(stack))
    with pytest.raises(metaopt.MetaoptError, match="assign=True"):
        model.load_state_dict(jobs.mlp().state_dict(), assign=True)
    with pytest.raises(metaopt.MetaoptError, match=r"0\.weight (changed its dtype|is sharded)"):
        optimizer.backward(regression(model.float(), 0, 0)[0])


@below_stage_3
def test_copies_of_the_model_are_free_of_the_optimizer(cluster, stack):
    job = Job(stack | jobs.toggle("amp"), jobs.casting_mlp)
    model, optimizer = jobs.compose(cluster, job)
    x = jobs.batch(0, 0)[0]
    expected = model(x).detach()
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    jobs.train(cluster, job, model, optimizer, range(6))
    for each in copies:
        assert torch.equal(each(x), expected)
        each.load_state_dict(model.state_dict(), assign=True)


@each_stack
def test_a_discarded_optimizer_is_freed_while_its_model_lives(cluster, stack):
    job = Job(stack)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(3))
    engine = weakref.ref(optimizer._job.reducer)
    del optimizer
    gc.collect()
    assert engine() is None
    regression(model, 0, 0)[0].backward()
    assert model[0].weight.grad.any()
