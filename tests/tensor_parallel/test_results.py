"""A split model trains as the whole one does in one process."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor import parallel as torchs

import metaopt
from metaopt.plugin import SplitAxis
from tests.support import jobs
from tests.support.jobs import CLIP, ENGINES, LARS, accumulate, toggle
from tests.support.oracle import Oracle
from tests.support.spread import on_sizes
from tests.tensor_parallel import models
from tests.tensor_parallel.models import bert, gpt2, job, llama, plain, split

STAGES = {
    name: {"sharding": True, "sharding_configs": {"stage": stage, "bucket_mb": 2**-8}}
    for stage, name in enumerate(["stage1", "stage2", "stage3"], 1)
} | {"data_parallel": {"data_parallel_configs": {"bucket_mb": 2**-8}}}
each_stage = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)

BOTH = {"sequence_parallel": True, "loss_parallel": True}
BF16, FP16 = {"dtype": "bfloat16"}, {"dtype": "float16", "mode": "master"}


def at_stage_3_and_another(names, cases):
    """Stage 3 has its own way with split weights. The other stages take turns."""
    others = itertools.cycle(["stage1", "stage2", "data_parallel"])
    return on_sizes(
        ["stage", *names],
        [
            (4, f"{label}-{stage}", STAGES[stage], *values)
            for label, values in cases.items()
            for stage in ("stage3", next(others))
        ],
    )


def tolerance_of(model):
    """Hugging Face's norms and losses compute in float32, whatever the weights are."""
    return 1e-9 if model is plain else 2e-6


@on_sizes(
    ["model", "configs"],
    [
        (2 + 2 * ((index + turn) % 2), f"{model.__name__}-{label}", model, configs)
        for index, model in enumerate([plain, llama, gpt2, bert])
        for turn, (label, configs) in enumerate([("alone", {}), ("sequence_and_loss", BOTH)])
    ],
)
def test_each_model_over_all_ranks(cluster, model, configs):
    strategy = split(cluster.world_size, model, **configs) | CLIP
    trained, _ = jobs.check(cluster, job(strategy, model), tolerance=tolerance_of(model))
    local = sum(getattr(p, "_local_tensor", p).numel() for p in trained.parameters())
    assert local < 0.7 * sum(p.numel() for p in model().parameters())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("configs", [{}, BOTH], ids=["alone", "sequence_and_loss"])
def test_a_degree_of_three(cluster, configs):
    def model():
        return llama(hidden_size=24, num_attention_heads=6, num_key_value_heads=3)

    jobs.check(cluster, job(split(3, llama, **configs), model), tolerance=2e-6)


@at_stage_3_and_another(["model"], {model.__name__: [model] for model in (llama, gpt2, bert)})
def test_each_model_with_a_data_axis(cluster, stage, model):
    strategy = split(2, model, **BOTH) | stage | LARS | CLIP | accumulate(2) | {"recompute": True}
    jobs.check(cluster, job(strategy, model), tolerance=tolerance_of(model))


def muon(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p.ndim != 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01, eps=1e-4)]


def adamw(model):
    """With a large eps, since a key's bias has a gradient that is rounding noise."""
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, foreach=True)


MIXES = {
    "adamw": ({}, adamw),
    "lars": (LARS, jobs.sgd),
    "lamb": (toggle("lamb") | CLIP, adamw),
    "clip_by_value": (toggle("gradient_clip", max_value=0.01), jobs.sgd),
    "accumulation": (accumulate(3) | toggle("ema", decay=0.5), jobs.sgd),
    "recompute": ({"recompute": True}, jobs.sgd),
    "adagrad": ({}, lambda m: torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.1)),
}


@at_stage_3_and_another(["toggles", "optimizer"], MIXES)
def test_each_toggle_with_a_data_axis(cluster, stage, toggles, optimizer):
    jobs.check(cluster, job(split() | stage | toggles, optimizer=optimizer))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", ["data_parallel", "stage2", "stage3"])
def test_muon_sees_whole_matrices(cluster, stage):
    jobs.check(cluster, job(split() | STAGES[stage] | CLIP, optimizer=muon))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("stage", "amp"),
    [
        ("data_parallel", FP16),
        ("stage1", BF16),
        ("stage2", FP16),
        ("stage3", BF16),
        ("stage3", FP16),
    ],
    ids=lambda value: value if isinstance(value, str) else value["dtype"],
)
def test_mixed_precision(cluster, stage, amp):
    """Partial sums are rounded too, so this compares with float32, within the limit of `verify`."""
    exact = job(split(2, llama, **BOTH) | STAGES[stage], lambda: llama().float(), steps=3)
    mixed = replace(exact, strategy=exact.strategy | toggle("amp", init_loss_scaling=256.0, **amp))
    model, optimizer = jobs.compose(cluster, mixed)
    start = jobs.weights(optimizer)
    jobs.train(cluster, mixed, model, optimizer, range(3))
    expected = jobs.oracle_ending(cluster, exact)["weights"]
    gap, change = (
        torch.cat([(a - b).flatten() for a, b in zip(each, expected, strict=True)]).norm()
        for each in (jobs.weights(optimizer), start)
    )
    assert optimizer.updates == 3
    assert 0 < gap < 0.05 * change


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "replicas",
    [toggle("bmuf", global_sync_iter=2), toggle("diloco", inner_steps=2), toggle("localsgd")],
    ids=["bmuf", "diloco", "localsgd"],
)
def test_replicas_that_are_as_small_as_they_can_be(cluster, replicas):
    _, optimizer = jobs.check(cluster, job(split() | replicas | LARS, steps=5))
    assert [optimizer.topology.size(axis) for axis in ("replica", "data", "tensor")] == [2, 1, 2]


@pytest.mark.slow
def test_bmuf_with_sharding_inside_on_eight_ranks(on_ranks):
    def check(cluster):
        bmuf = toggle("bmuf", global_sync_iter=2, replica_size=4)
        for stage in ("stage1", "stage3"):
            jobs.check(cluster, job(split() | bmuf | STAGES[stage] | LARS | CLIP, steps=4))

    on_ranks(8, check, keep=False)


@pytest.mark.ranks(4)
@each_stage
def test_norms_and_trust_ratios_are_those_of_whole_tensors(cluster, stage):
    lars = job(split() | stage | toggle("lars", lars_weight_decay=0.0), steps=1)
    lars.optimizer = lambda model: torch.optim.SGD(model.parameters(), lr=0.0)
    _, optimizer = jobs.check(cluster, lars)
    (replica,) = Oracle(lars, 2).run().replicas
    for p, name in replica.names.items():
        weight, gradient = p.norm().item(), replica.gradient_norms[p]
        if min(weight, gradient) > 1e-9:
            expected = [weight, gradient, 0.001 * weight / gradient]
            assert list(optimizer.layer_norms()[name].values()) == pytest.approx(expected)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 6), nn.Linear(6, 8)

    def forward(self, x):
        return self.down(self.up(self.norm(x)).tanh())


def mlp_loss(model, step, data_rank):
    x = torch.randn(2 + data_rank, 4, 8, generator=torch.Generator().manual_seed(step)).double()
    return (model(x) - x).square().mean(), len(x)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("stage", "splits_sequence"),
    [
        ("data_parallel", True),
        ("stage1", False),
        ("stage2", True),
        ("stage3", False),
        ("stage3", True),
    ],
)
def test_a_model_that_came_split(cluster, stage, splits_sequence):
    engine = ENGINES[stage]
    whole = jobs.Job(engine | LARS | split(), lambda: Mlp().double(), loss=mlp_loss, steps=3)
    torch.manual_seed(0)
    model, mesh = whole.model(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"up": torchs.ColwiseParallel(), "down": torchs.RowwiseParallel()}
    if splits_sequence:  # The norm's gradient is then a partial sum.
        plan |= {
            "norm": torchs.SequenceParallel(),
            "up": torchs.ColwiseParallel(input_layouts=Shard(1)),
        }
        model.norm.register_forward_pre_hook(lambda _, args: _own_positions(args[0], mesh["tp"]))
    torchs.parallelize_module(model, mesh["tp"], plan)
    strategy = metaopt.DistributedStrategy(**engine | LARS)
    model, optimizer = metaopt.compose(model, jobs.sgd(model), strategy)
    assert optimizer.topology.size("tensor") == optimizer.topology.data_size == 2
    jobs.train(cluster, whole, model, optimizer, range(3))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, whole), 1e-9)


def _own_positions(x, mesh):
    return x.chunk(mesh.size(), 1)[mesh.get_local_rank()]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_torchs_transformer_layers_with_attention_left_whole(cluster, sequence_parallel):
    def model():
        layers = [nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True) for _ in range(2)]
        return nn.Sequential(*layers).double()

    plan = {"*.linear1": "colwise", "*.linear2": "rowwise"}
    strategy = split(plan=plan, sequence_parallel=sequence_parallel)
    trained, _ = jobs.check(cluster, jobs.Job(strategy, model, loss=mlp_loss, steps=3))
    whole = model()
    whole.load_state_dict(metaopt.full_state_dict(trained))
    with torch.no_grad():  # The layers have a fast path for this, which reads their weights.
        jobs.assert_close(*(mlp_loss(each.eval(), 0, 0)[0] for each in (trained, whole)))


@pytest.mark.ranks(2)
def test_the_closed_styles(cluster):
    plan = {"embedding": "embedding_colwise", "blocks.*.down": "rowwise_split_input"}
    jobs.check(cluster, job(split(plan=plan | {"blocks.0.q": "colwise_gather_output"})))


def distillation(logits, labels):
    return -(logits.log_softmax(-1) * F.one_hot(labels.clamp(0), 12)).sum(-1).mean()


def edited_in_place(logits, labels):
    logits[..., 0] = -5.0
    return models.cross_entropy(logits, labels)[0]


LOSSES = {
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1].reshape(-1, z.size(-1)), y[:, 1:].flatten()),
    "smoothed": lambda z, y: F.cross_entropy(z.view(-1, 12), y.view(-1), label_smoothing=0.1),
    "summed": lambda z, y: nn.CrossEntropyLoss(reduction="sum")(z.view(-1, 12), y.view(-1)) / 9,
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "distillation": distillation,
    "edited": edited_in_place,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_on_split_logits(cluster, name):
    class Unscaled(models.Plain):
        def forward(self, ids):
            return self.head(self.blocks[0](self.embedding(ids)) / 4)

    gathered = []

    def loss(model, step, data_rank):
        ids, labels = models.batch(step, data_rank)
        logits = model(ids)
        with mock.patch.object(
            SplitAxis, "join", autospec=True, side_effect=SplitAxis.join
        ) as join:
            result = LOSSES[name](logits, labels)
        gathered.append(join.called)
        return result, 1

    strategy = split(loss_parallel=True)
    jobs.check(cluster, jobs.Job(strategy, lambda: Unscaled().double(), loss=loss, steps=2))
    assert gathered[0] == (name in ("distillation", "edited"))


@on_sizes(
    ["model", "stage"],
    [(2, "llama", llama, {}), (2, "gpt2", gpt2, {}), (4, "llama-stage3", llama, STAGES["stage3"])],
)
def test_every_rank_gets_whole_outputs_and_generates_the_same_tokens(cluster, stage, model):
    split_model, _ = jobs.compose(cluster, job(split(2, model, **BOTH) | stage, model))
    torch.manual_seed(0)
    whole, ids = model().eval(), models.batch(1, 0)[0]
    with torch.no_grad():
        found, expected = (m.eval()(ids, output_hidden_states=True) for m in (split_model, whole))
    assert {type(t) for t in (found.logits, *found.hidden_states)} == {torch.Tensor}
    jobs.assert_close(found.logits, expected.logits, 1e-6)
    jobs.assert_close(found.hidden_states, expected.hidden_states, 1e-6)
    settings = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 4, "max_new_tokens": 4}
    settings["pad_token_id"] = 0
    assert split_model.generate(ids, **settings).equal(whole.generate(ids, **settings))
