"""Models that start on the meta device, or from a file."""

import pytest
import safetensors.torch
import torch
from torch import nn

import metaopt
from metaopt.model.blocks import find_units
from metaopt.parameters.placement import is_sharded
from tests.reduce.test_awkward_parameters import Tied
from tests.reduce.test_stage3 import Tower
from tests.support import jobs
from tests.support.jobs import ENGINES, Job


def on_meta(build):
    def model():
        with torch.device("meta"):
            return build()

    return model


@pytest.mark.parametrize(("ranks", "stage"), [(1, "data_parallel"), (2, "stage1"), (3, "stage3")])
def test_initialisers_give_what_rank_0_would_have_built(on_ranks, ranks, stage):
    on_ranks(ranks, train_from_initialisers, stage=stage)


def train_from_initialisers(cluster, stage):
    def build():
        return nn.Sequential(*(nn.Linear(a, b, dtype=torch.float64) for a, b in [(5, 7), (7, 3)]))

    job = Job(ENGINES[stage], on_meta(build))
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    jobs.assert_equals_oracle(
        cluster, optimizer, jobs.Oracle(Job(model=build), cluster.world_size).run()
    )


class Parent(nn.Module):
    """Its initialiser covers its blocks, and assigns a buffer."""

    def __init__(self, log):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 4) for _ in range(3))
        self.norm, self.log = nn.BatchNorm1d(4), log
        self.register_buffer("mask", torch.empty(2, dtype=torch.bool))

    def forward(self, x):
        return x

    def reset_parameters(self):
        self.log.append(sum(not layer.linear1.weight.is_meta for layer in self.layers))
        self.mask = torch.tensor([True, False])
        for layer in self.layers:
            nn.init.constant_(layer.linear2.bias, 7)


@pytest.mark.ranks(3)
def test_a_parents_initialiser_sees_one_block_at_a_time(cluster):
    log = []
    model, _ = jobs.compose(cluster, Job(ENGINES["stage3"], on_meta(lambda: Parent(log))))
    state = metaopt.full_state_dict(model)
    assert log == ([0, 1, 1, 1, 0] if cluster.is_main else [])
    assert all(map(is_sharded, model.parameters()))
    assert state["mask"].tolist() == [True, False]
    assert state["norm.running_var"].tolist() == [1] * 4
    assert state["layers.2.linear2.bias"].tolist() == [7] * 4
    assert not state["layers.1.self_attn.out_proj.bias"].any()
    assert not torch.equal(state["layers.0.linear1.weight"], state["layers.1.linear1.weight"])
    jobs.assert_same_on_all_ranks(cluster, model.buffers())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", ["data_parallel", "stage3"])
def test_a_tensor_that_no_initialiser_sets_is_an_error_on_all_ranks(cluster, stage):
    def build():
        model = Tower()
        model.blocks[1].gain = nn.Parameter(torch.ones(3, dtype=torch.float64))
        return model

    with pytest.raises(metaopt.MetaoptError, match=r"blocks\.1\.gain .* no initialiser sets it"):
        jobs.compose(cluster, Job(ENGINES[stage], on_meta(build)))


def compose_from(cluster, build, strategy, path):
    model = build()
    return metaopt.compose(
        model, jobs.sgd(model), metaopt.DistributedStrategy(**strategy), weights=path
    )


def save(cluster, build, path, keep=lambda name: True):
    torch.manual_seed(0)
    state = {name: p.detach() for name, p in build().named_parameters() if keep(name)}
    if cluster.is_main:
        safetensors.torch.save_file(state, path)
    cluster.barrier()


@pytest.mark.parametrize(
    ("ranks", "stage", "build", "meta"),
    [
        (2, "data_parallel", Tied, True),
        (3, "stage1", Tower, False),
        (3, "stage3", Tower, True),
        (2, "stage3", Tied, True),
        (3, "stage3", Tied, False),
    ],
)
def test_weights_from_a_folder_of_files(on_ranks, tmp_path, ranks, stage, build, meta):
    on_ranks(ranks, train_from_files, tmp_path=tmp_path, stage=stage, build=build, meta=meta)


def train_from_files(cluster, tmp_path, stage, build, meta):
    save(cluster, build, tmp_path / "1.safetensors", lambda name: "bias" in name)
    save(cluster, build, tmp_path / "2.safetensors", lambda name: "bias" not in name)
    model, optimizer = compose_from(
        cluster, on_meta(build) if meta else build, ENGINES[stage], tmp_path
    )
    job = Job(model=build, steps=3)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    jobs.assert_equals_oracle(cluster, optimizer, jobs.Oracle(job, cluster.world_size).run())


@pytest.mark.ranks(2)
def test_a_file_that_does_not_fit_is_an_error_on_all_ranks(cluster, tmp_path):
    path = tmp_path / "model.safetensors"
    save(cluster, jobs.mlp, path)
    with pytest.raises(metaopt.CheckpointError, match=r"lacks 26 of .*blocks\.0"):
        compose_from(cluster, on_meta(Tower), ENGINES["stage3"], path)
    with pytest.raises(metaopt.CheckpointError, match=r"0\.weight in shape \(7, 5\), not \(2, 2\)"):
        compose_from(cluster, lambda: nn.Sequential(nn.Linear(2, 2)), {}, path)
    with pytest.raises(metaopt.CheckpointError, match="absent can't be read"):
        compose_from(cluster, jobs.mlp, {}, tmp_path / "absent" if cluster.rank else path)


@pytest.mark.ranks(2)
def test_a_hugging_face_model_takes_its_own_initialisers(cluster):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=300)
    model = on_meta(lambda: transformers.GPT2LMHeadModel(config))()
    assert [unit.name for unit in find_units(model)] == ["transformer.h.0", "transformer.h.1", ""]
    _, optimizer = compose_from(cluster, lambda: model, ENGINES["stage3"], None)

    built = transformers.GPT2LMHeadModel(config).state_dict()
    for name, value in metaopt.full_state_dict(model).items():
        assert value.norm().item() == pytest.approx(built[name].norm().item(), rel=0.15), name
    row = torch.arange(8)[None]
    assert optimizer.minimize(model(row, labels=row).loss).applied
