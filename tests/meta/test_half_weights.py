"""amp's modes `master` and `memory_efficient`. tests/test_pairs.py has them beside the oracle."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import metaopt
from metaopt.optim.rounding import round_stochastically
from tests.checkpoint.test_resume import check_stops, go_on, noisy, start
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, check, each_engine, toggle

MASTER = toggle("amp", mode="master")
LEAN = toggle("amp", mode="memory_efficient")
HALF_MASTER = toggle("amp", mode="master", dtype="float16", init_loss_scaling=2.0**17)


def ones(fields):
    return Job(
        fields | {"sharding": True},
        lambda: nn.ParameterList([torch.ones(3000)]),
        lambda model: torch.optim.SGD(model.parameters(), lr=1e-4),
    )


def descend(model, optimizer, steps):
    for _ in range(steps):
        optimizer.minimize(model[0].float().sum())


@pytest.mark.ranks(1, 3)
def test_a_master_adds_up_steps_far_below_the_resolution(cluster):
    model, optimizer = jobs.compose(cluster, ones(MASTER))
    descend(model, optimizer, 10)
    assert model[0].dtype == torch.bfloat16
    assert (model[0] == 1).all()
    jobs.assert_close(metaopt.full_state_dict(model)["0"], torch.full((3000,), 0.999), 1e-5)
    descend(model, optimizer, 30)
    assert (model[0] == 1 - 2**-8).all()


@pytest.mark.ranks(1, 3)
def test_with_no_master_they_add_up_on_average_and_alike_on_every_rank(cluster):
    model, optimizer = jobs.compose(cluster, ones(LEAN))
    descend(model, optimizer, 40)
    assert model[0].double().mean().item() == pytest.approx(1 - 40e-4, abs=5e-5)
    jobs.assert_same_on_all_ranks(cluster, model.parameters())


def test_one_element_is_rounded_up_as_often_as_it_should_be():
    value = torch.tensor([1 + 0.3 * 2**-7])
    ups = sum(round_stochastically(value, f"w {step}").item() > 1 for step in range(3000))
    assert ups == pytest.approx(900, abs=75)


@given(st.lists(st.floats(width=32), max_size=9), st.integers(0, 9), st.integers(0, 2**40))
def test_rounding_picks_a_neighbour_however_the_tensor_is_cut(numbers, cut, first):
    values = torch.tensor(numbers)
    whole = round_stochastically(values, "seed", first)
    parts = [
        round_stochastically(values[:cut], "seed", first),
        round_stochastically(values[cut:], "seed", first + cut),
    ]
    torch.testing.assert_close(torch.cat(parts), whole, rtol=0, atol=0, equal_nan=True)
    tame = ~(values.abs() > 3e38) | values.isinf()
    torch.testing.assert_close(
        whole.float()[tame], values[tame], rtol=2**-7, atol=1e-40, equal_nan=True
    )


@pytest.mark.ranks(1, 3)
@each_engine
def test_float16_masters_with_overflows_and_large_weights(cluster, engine):
    def loss(model, step, rank):
        value, weight = jobs.regression(model, step, rank)
        return value, 50_000 * weight

    _, optimizer = check(cluster, Job(engine | HALF_MASTER | accumulate(2), loss=loss, steps=12))
    assert 0 < optimizer.updates < optimizer.windows


@pytest.mark.ranks(2)
@each_engine
def test_loaded_weights_reach_the_masters_unrounded(cluster, engine):
    def load(model, optimizer, step):
        if step == 3:
            torch.manual_seed(7)
            model.load_state_dict(jobs.mlp().state_dict())

    check(cluster, Job(engine | MASTER, before=load, steps=5))


@pytest.mark.ranks(1, 2)
def test_an_edit_of_the_half_weights_holds_and_the_other_masters_stay(cluster):
    model, optimizer = jobs.compose(cluster, ones(MASTER))
    descend(model, optimizer, 5)
    model[0].data[::2] = 0.5
    descend(model, optimizer, 5)
    expected = torch.tensor([0.4995, 0.999]).repeat(1500)
    jobs.assert_close(metaopt.full_state_dict(model)["0"], expected, 1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_a_model_with_buffers_statistics_frozen_layers_and_keep_fp32(cluster, stage):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.full((8,), 1 + 2**-12))
            self.frozen = nn.Embedding(9, 8).requires_grad_(False)
            self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 8, 0.0) for _ in "ab")
            self.statistics, self.head = nn.BatchNorm1d(8), nn.Linear(8, 2)

        def forward(self, tokens):
            x = self.frozen(tokens) + self.offset
            return self.head(self.statistics(self.layers[1](self.layers[0](x))))

    fields = toggle("amp", mode="master", keep_fp32=["head"]) | toggle("sharding", stage=stage)
    model, optimizer = jobs.compose(cluster, Job(fields, Net))
    torch.manual_seed(0)
    plain, tokens = Net(), torch.arange(9)
    output = model(tokens)
    jobs.assert_close(output, plain(tokens), 0.1)
    assert optimizer.minimize(output.square().mean()).applied
    full = {name for name, p in model.named_parameters() if p.dtype == torch.float32}
    assert full == {"statistics.weight", "statistics.bias", "head.weight", "head.bias"}
    state = metaopt.full_state_dict(model)
    assert torch.equal(state["offset"], plain.offset)
    assert [t.dtype for t in state.values()] == [t.dtype for t in plain.state_dict().values()]


@pytest.mark.ranks(2)
def test_a_copy_runs_by_itself_and_a_second_compose_starts_from_the_masters(cluster):
    model, optimizer = jobs.compose(cluster, ones(MASTER))
    descend(model, optimizer, 5)
    if cluster.is_main:
        assert metaopt.full_state_dict(copy.deepcopy(model))["0"].dtype == torch.bfloat16
    jobs.compose(cluster, Job({}, lambda: model))
    jobs.assert_close(model[0].detach(), torch.full((3000,), 0.9995), 1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fields",
    [
        ENGINES["stage1"] | HALF_MASTER | accumulate(2),
        ENGINES["stage2"] | LEAN | accumulate(2),
        ENGINES["stage3"] | MASTER | accumulate(2),
        MASTER | toggle("bmuf", global_sync_iter=2),
    ],
    ids=["stage1", "stage2", "stage3", "bmuf"],
)
def test_it_resumes_bit_for_bit(cluster, tmp_path, fields):
    def model():
        return jobs.mlp().float().insert(1, noisy()[2])

    check_stops(cluster, Job(fields, model, jobs.adamw), tmp_path, [5])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("after", [{}, ENGINES["stage3"] | MASTER], ids=["plain", "stage3"])
def test_the_masters_load_at_any_stage_and_precision(cluster, tmp_path, after):
    job = Job(ENGINES["stage1"] | MASTER, optimizer=jobs.adamw)
    saved, loaded = start(cluster, job), start(cluster, Job(after, optimizer=jobs.adamw))
    go_on(cluster, job, saved, range(3))
    metaopt.save(tmp_path, *saved[:2])
    metaopt.load(tmp_path, *loaded[:2])
    jobs.assert_close(
        jobs.weights(loaded[1]),
        jobs.oracle_ending(cluster, Job(**vars(job) | {"steps": 3}))["weights"],
    )


@pytest.mark.ranks(1, 2)
def test_state_dicts_bring_back_masters_and_moments_unrounded(cluster):
    job = Job(ENGINES["stage1"] | MASTER, optimizer=jobs.adamw)
    whole, resumed = start(cluster, job), start(cluster, job)
    go_on(cluster, job, whole, range(3))
    resumed[1].load_state_dict(whole[1].state_dict())
    resumed[0].load_state_dict(whole[0].state_dict())
    for run in (whole, resumed):
        go_on(cluster, job, run, range(3, 6))
    jobs.assert_close(jobs.weights(resumed[1]), jobs.weights(whole[1]), 0)
