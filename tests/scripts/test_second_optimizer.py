"""`compose` again on one model gives an optimizer for other parameters, which steps by itself."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import metaopt
from tests.scripts import plain
from tests.scripts.test_plain_backward import SPLIT, even_mlp, mean_loss
from tests.support import jobs
from tests.support.jobs import ENGINES, each_engine, toggle


def build(seed, make=even_mlp):
    torch.manual_seed(seed)
    model = make()
    return model, jobs.adamw(model[:2]), jobs.sgd(model[2:])


def compose_both(cluster, fields, make=even_mlp, second=None):
    model, first, other = build(cluster.rank, make)
    _, first = metaopt.compose(model, first, metaopt.DistributedStrategy(**fields))
    _, other = metaopt.compose(model, other, metaopt.DistributedStrategy(**second or fields))
    return model, first, other


def in_turn(model, first, other, loss, steps):
    for step in steps:
        for number, optimizer in enumerate((first, other)):
            model.zero_grad()
            loss(2 * step + number).backward()
            clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
            optimizer.step()


def together(model, first, other, loss, steps):
    for step in steps:
        model.zero_grad()
        loss(step).backward()
        clip_grad_norm_(model.parameters(), 0.2)
        other.step()
        first.step()


def with_our_backward(model, first, other, loss, steps):
    for step in steps:
        model.zero_grad()
        getattr(first, "backward", torch.Tensor.backward)(loss(step))
        first.step()
        clip_grad_norm_(other.param_groups[0]["params"], 0.2)
        other.step()


each_loop = pytest.mark.parametrize("loop", [in_turn, together, with_our_backward])


def run(loop, model, first, other, steps):
    rank = first.topology.data_rank
    loop(model, first, other, lambda number: mean_loss(model, number, [rank]), steps)


def one_process(loop, size, steps, make=even_mlp):
    model, *optimizers = build(0, make)
    loop(model, *optimizers, lambda number: mean_loss(model, number, range(size)), steps)
    return model


@pytest.mark.ranks(1, 2, 3)
@each_engine
@each_loop
@pytest.mark.filterwarnings("ignore:.*nothing to shard")
def test_two_optimizers_give_one_processs_result_through_a_resume(cluster, engine, loop, tmp_path):
    fields = engine if cluster.world_size > 1 else {}
    model, *optimizers = compose_both(cluster, fields)
    run(loop, model, *optimizers, range(4))
    for number, optimizer in enumerate(optimizers):
        metaopt.save(tmp_path / str(number), model, optimizer)
    model, *optimizers = compose_both(cluster, fields)
    for number, optimizer in enumerate(optimizers):
        metaopt.load(tmp_path / str(number), model, optimizer)
    run(loop, model, *optimizers, range(4, 6))
    plain.assert_same_weights(model, one_process(loop, cluster.world_size, range(6)))


@pytest.mark.parametrize(
    ("size", "fields"),
    [(2, SPLIT), (4, SPLIT | ENGINES["stage3"]), (2, ENGINES["stage3"] | {"recompute": True})],
    ids=["tensor", "tensor and stage 3", "recompute"],
)
@each_loop
def test_they_do_under_toggles_that_change_the_model(on_ranks, size, fields, loop):
    def script(cluster):
        model, first, other = compose_both(
            cluster, fields | {"recompute_configs": {"checkpoints": ["2"]}}
        )
        run(loop, model, first, other, range(3))
        plain.assert_same_weights(model, one_process(loop, first.topology.data_size, range(3)))

    on_ranks(size, script)


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
def test_both_have_masters_that_start_from_the_full_precision(cluster, engine):
    fields = engine | toggle("amp", dtype="bfloat16", mode="master")
    model, first, other = compose_both(cluster, fields, lambda: even_mlp().float())
    plain.assert_same_weights(model, build(0, lambda: even_mlp().float())[0], 0)
    run(together, model, first, other, range(1))
    assert all(not w.equal(w.bfloat16().float()) for w in metaopt.full_state_dict(model).values())


@pytest.mark.ranks(2)
def test_only_the_toggles_that_change_the_model_must_be_the_same(cluster):
    _, first, other = compose_both(
        cluster, ENGINES["stage1"], second=jobs.LARS | jobs.accumulate(2)
    )
    assert "lars" in other.plan.applied
    assert "lars" not in first.plan.applied
    for second in (ENGINES["stage3"], {"amp": True}):
        with pytest.raises(metaopt.StrategyError, match=r"(sharding|amp) as unset.*the same"):
            compose_both(cluster, ENGINES["stage1"], second=second)


@pytest.mark.ranks(2)
def test_once_the_first_optimizer_is_gone_the_model_can_be_composed_afresh(cluster):
    model, first, other = build(0)
    metaopt.compose(model, first, metaopt.DistributedStrategy())
    _, other = metaopt.compose(model, other, metaopt.DistributedStrategy(**ENGINES["stage3"]))
    assert other.plan.reducer_settings().stage == 3


@pytest.mark.ranks(2)
def test_at_stage_3_an_optimizer_that_needs_whole_tensors_goes_first(cluster):
    def optimizers(model):
        rest = [p for p in model.parameters() if p is not model[2].weight]
        return [torch.optim.Adafactor([model[2].weight]), torch.optim.AdamW(rest)]

    strategy = metaopt.DistributedStrategy(**ENGINES["stage3"])
    model, one = build(0)[0], build(0)[0]
    run(
        together,
        model,
        *[metaopt.compose(model, o, strategy)[1] for o in optimizers(model)],
        range(3),
    )
    together(one, *optimizers(one), lambda number: mean_loss(one, number, range(2)), range(3))
    plain.assert_same_weights(model, one)

    whole, rest = optimizers(model := build(0)[0])
    _, rest = metaopt.compose(model, rest, strategy)
    with pytest.raises(metaopt.StrategyError, match="Compose this optimizer first"):
        metaopt.compose(model, whole, strategy)
