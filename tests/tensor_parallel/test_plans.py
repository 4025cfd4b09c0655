"""Models that bring no plan, or one that their forward pass does not keep to."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.parameters.placement import stored_values
from tests.support import jobs
from tests.tensor_parallel import models
from tests.tensor_parallel.models import job, llama, plain, split
from tests.tensor_parallel.test_results import STAGES


def share_of(module):
    held = sum(stored_values(p).numel() for p in module.parameters())
    return held / sum(p.numel() for p in module.parameters())


class FusedBlock(nn.Module):
    """Its names say nothing, and it spells out its number of heads."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(24, 72), nn.Linear(24, 24)
        self.c, self.d = nn.Linear(24, 96), nn.Linear(48, 24)

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = (t.view(rows, length, 6, -1).transpose(1, 2) for t in self.a(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.b(mixed.transpose(1, 2).reshape(x.shape))
        gate, up = self.c(x).chunk(2, -1)
        return x + self.d(gate.sigmoid() * up)


def sequences(model, step, data_rank):
    generator = torch.Generator().manual_seed(10 * step + data_rank)
    x = torch.randn(2, 4 + step, 24, generator=generator).double()
    return (model(x) - x.flip(1)).square().mean(), len(x)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_plan_is_found_for_fused_projections(cluster, sequence_parallel):
    def blocks():
        return nn.Sequential(FusedBlock(), FusedBlock()).double()

    strategy = split(cluster.world_size, plan={}, sequence_parallel=sequence_parallel)
    model, optimizer = jobs.check(cluster, jobs.Job(strategy, blocks, loss=sequences, steps=3))
    assert share_of(model) < 1.05 / cluster.world_size
    assert not optimizer.plan.fallbacks


@pytest.mark.ranks(4)
def test_a_degree_above_the_number_of_key_heads(cluster):
    run = job(split(4, llama), lambda: llama(num_key_value_heads=2), steps=2)
    jobs.check(cluster, run, tolerance=2e-6)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_are_split_with_their_base(cluster, use_dora):
    peft = pytest.importorskip("peft")

    def adapted():
        options = {"target_modules": "all-linear", "init_lora_weights": False, "use_dora": use_dora}
        return peft.get_peft_model(llama(), peft.LoraConfig(r=4, **options)).double()

    sharded = STAGES["stage3"] if cluster.world_size == 4 else {}
    run = job(split(2, llama) | sharded, adapted, steps=2)
    model, optimizer = jobs.check(cluster, run, tolerance=2e-6)
    attention = model.get_base_model().model.layers[0].self_attn
    for layer in (attention.q_proj.lora_B, attention.o_proj.lora_A, attention.o_proj.base_layer):
        assert share_of(layer) == 1 / cluster.world_size
    assert use_dora or not optimizer.plan.fallbacks


@pytest.mark.ranks(2, 3)
def test_a_gradient_penalty(cluster):
    def critic():
        return nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1)).double()

    def penalised(model, step, data_rank):
        x = jobs.batch(step, data_rank)[0].requires_grad_()
        (slopes,) = torch.autograd.grad((scores := model(x)).sum(), x, create_graph=True)
        return scores.mean() + (slopes.norm(dim=1) - 1).square().mean(), len(x)

    strategy = split(cluster.world_size, plan={"0": "colwise", "2": "rowwise"})
    jobs.check(cluster, jobs.Job(strategy, critic, loss=penalised, steps=3))


@pytest.mark.ranks(2)
def test_the_plan_says_which_module_gathers_and_why(cluster):
    model, optimizer = jobs.compose(cluster, job(split(plan={})))
    model(models.batch(0, 0)[0])
    assert not optimizer.plan.fallbacks
    model.blocks[1].inner_dropout = nn.Softmax(-1)
    model(models.batch(0, 0)[0])
    reason = "gathers the input of softmax"
    assert optimizer.plan.fallbacks == {("tensor_parallel", reason): ["blocks.1"]}
    assert f"falls back tensor_parallel blocks.1 {reason}" in " ".join(str(optimizer.plan).split())


@pytest.mark.ranks(2)
def test_a_state_dict_of_another_split_is_refused(cluster):
    earlier = job(split(plan={"blocks.*.q": "colwise"}), plain, optimizer=jobs.adamw)
    jobs.train(cluster, earlier, *(run := jobs.compose(cluster, earlier)), [0])
    _, optimizer = jobs.compose(cluster, job(split(plan={}), plain, optimizer=jobs.adamw))
    with pytest.raises(metaopt.CheckpointError, match=r"blocks\.0\.k\.weight.*\['plan'\]"):
        optimizer.load_state_dict(run[1].state_dict())
