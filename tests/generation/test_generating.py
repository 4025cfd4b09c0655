"""`generating` gives one process's tokens under every layout, and gathers nothing again."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn

import metaopt
from metaopt.comm.meter import meter
from metaopt.model.chain import wrappers_of
from tests.generation.layouts import (
    DEEPSPEED,
    Pair,
    assert_same_weights,
    llama,
    lora,
    mixtral,
    positions_seen,
    stage,
    t5,
)
from tests.support import jobs, measure
from tests.support.jobs import toggle

TIGHT = {"memory_gb": 1e-6}
LESS_WORK = dict.fromkeys(["recompute", "fused_loss", "remove_padding", "shared_prefix"], True)
LAYOUTS = {
    "stage0": (llama, {}),
    "stage1": (llama, stage(1, overlap_gather=True)),
    "stage2": (llama, stage(2)),
    "stage3": (llama, stage(3)),
    "stage3-tight": (llama, stage(3) | TIGHT),
    "stage3-kept": (lora, stage(3, keep_gathered=0.5)),
    "stage3-t5": (t5, stage(3)),
    "stage3-less-work": (llama, stage(3) | LESS_WORK),
    "deepspeed2": (llama, stage(2) | DEEPSPEED),
    "deepspeed3": (llama, stage(3) | DEEPSPEED),
    "deepspeed3-lora": (lora, stage(3) | DEEPSPEED),
    "deepspeed3-tight": (llama, stage(3) | DEEPSPEED | TIGHT),
    "tensor": (lora, {"axes": ["tensor"]}),
    "context": (llama, {"axes": ["context"]}),
    "expert": (mixtral, {"axes": ["expert"]}),
    "pipeline": (lora, {"axes": ["pipeline"]}),
}
MIXES = {
    "tensor": (llama, stage(3) | {"axes": ["tensor"]}),
    "context": (llama, stage(3) | {"axes": ["context"]}),
    "expert": (mixtral, stage(3) | {"axes": ["expert"]}),
    "expert-tight": (mixtral, stage(3) | TIGHT | {"axes": ["expert"]}),
    "pipeline": (llama, stage(3) | {"axes": ["pipeline"]}),
    "pipeline-tight": (llama, stage(3) | TIGHT | {"axes": ["pipeline"]}),
    "pipeline-tensor": (llama, {"axes": ["pipeline", "tensor"]}),
    "pipeline-expert": (mixtral, {"axes": ["pipeline", "expert"]}),
}


def train_and_generate(cluster, make, layout):
    pair = Pair(cluster, make, layout)
    pair.train()
    with metaopt.generating(pair.model):
        with positions_seen(pair.model) as lengths:
            pair.assert_generates_alike()
        assert lengths[-1] == 1
        pair.train()
        with metaopt.generating(pair.model):
            if pair.rank == pair.ranks - 1:
                pair.assert_generates_alike()
        for _ in range(pair.rank):
            pair.assert_generates_alike(max_new_tokens=2)
    pair.train()
    assert_same_weights(pair)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", LAYOUTS)
def test_ranks_stop_at_their_own_lengths_or_skip_and_training_goes_on(cluster, name):
    train_and_generate(cluster, *LAYOUTS[name])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", MIXES)
def test_the_same_on_two_axes(cluster, name):
    train_and_generate(cluster, *MIXES[name])


def collectives_for_tokens(pair, count):
    """Of any kind, DeepSpeed's too."""
    with torch.profiler.profile(acc_events=True) as profile:
        pair.generate(pair.model, max_new_tokens=count)
    return sum(event.name.startswith("c10d::") for event in profile.events())


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", ["stage3", "stage3-kept", "stage3-t5", "deepspeed3", "frozen"])
def test_nothing_is_sent_for_a_token(cluster, name):
    pair = Pair(cluster, *LAYOUTS.get(name, LAYOUTS["stage3"]), frozen=name == "frozen")
    with metaopt.generating(pair.model):
        assert collectives_for_tokens(pair, 2) == 0
        pair.assert_generates_alike()
    assert collectives_for_tokens(pair, 2) > 0


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("engine", [{}, DEEPSPEED], ids=["native", "deepspeed"])
def test_only_what_memory_allows_stays_gathered(cluster, engine):
    def make():
        return (
            llama(hidden_size=48, intermediate_size=128, num_hidden_layers=10)
            .float()
            .requires_grad_(False)
        )

    def with_trained_norm():
        (model := make()).model.norm.requires_grad_()
        return model

    whole = sum(p.nbytes for p in make().parameters())
    counts, held = [], []
    for share in (0.01, 1 / cluster.world_size + 1.15, 4):
        layout = stage(3) | engine | {"memory_gb": share * whole / 1e9}
        pair = Pair(cluster, with_trained_norm, layout)
        pair.train()
        before = measure.tensor_bytes()
        with metaopt.generating(pair.model):
            held.append(measure.tensor_bytes() - before)
            counts.append(collectives_for_tokens(pair, 2))
            pair.assert_generates_alike()
        pair.train()
        assert_same_weights(pair)
    assert counts[0] > counts[1] > counts[2] == 0
    assert held[0] <= 0.01 * whole < 0.3 * whole < held[1] < 0.9 * whole < held[2] < 1.1 * whole


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["stage3", "deepspeed3"])
def test_the_whole_weights_are_freed_also_after_an_error(cluster, name):
    pair = Pair(cluster, *LAYOUTS[name])
    before, chain = measure.tensor_bytes(), wrappers_of(pair.model, "generate")
    with pytest.raises(ValueError, match="unknown"), metaopt.generating(pair.model):
        pair.generate(pair.model, unknown=pair.generate(pair.model))
    assert measure.tensor_bytes() - before < 1000
    assert wrappers_of(pair.model, "generate") == chain
    pair.train()
    assert_same_weights(pair)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", ["stage3", "deepspeed3"])
def test_edits_and_loads_inside_are_seen(cluster, name, tmp_path):
    pair = Pair(cluster, *LAYOUTS[name])
    first = copy.deepcopy(pair.plain.state_dict())
    metaopt.save(tmp_path / "run", pair.model, pair.optimizer)
    with metaopt.generating(pair.model), torch.no_grad():
        pair.assert_generates_alike()
        for model in (pair.model, pair.plain):
            if name == "stage3":
                model.model.layers[0].mlp.up_proj.weight.data.mul_(3)
                model.model.layers[1].mlp.up_proj.weight[0] = 1
            with metaopt.gathered(model.model.layers[2]):
                model.model.layers[2].mlp.up_proj.weight.neg_()
        pair.assert_generates_alike()
        metaopt.load(tmp_path / "run", pair.model, pair.optimizer)
        pair.plain.load_state_dict(first)
        pair.assert_generates_alike()
    assert_same_weights(pair)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["stage3", "deepspeed3"])
def test_averaged_weights_come_and_go_inside_and_outside(cluster, name):
    make, layout = LAYOUTS[name]
    pair, settings = Pair(cluster, make, layout | {"ema": True}), {"max_new_tokens": 2}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    pair.train()
    pair.train()
    with pair.optimizer.averaged_weights():
        expected = pair.generate(pair.model, **settings).logits
    with metaopt.generating(pair.model):
        with pair.optimizer.averaged_weights():
            jobs.assert_close(pair.generate(pair.model, **settings).logits, expected, 1e-6)
        pair.assert_generates_alike()
    pair.train()
    assert_same_weights(pair)


class Sampler(nn.Module):
    """Its `generate` runs once without gradients, and then with them."""

    def __init__(self):
        super().__init__()
        self.layers = jobs.mlp()

    def forward(self, x):
        return self.layers(x)

    def generate(self, x, with_layers):
        with torch.no_grad():
            drawn = self(x)
        return (self(x) * drawn).sum() if with_layers else self.layers[0].weight.sum()


@pytest.mark.ranks(2)
def test_a_generate_of_ones_own_has_its_gradient_or_an_error(cluster):
    def loss(model, step, rank):
        with metaopt.generating(model):
            return model.generate(jobs.batch(step, rank)[0], with_layers=True) / 100, 1

    model, optimizer = jobs.check(cluster, jobs.Job(stage(3), Sampler, loss=loss, steps=4))
    with metaopt.generating(model):
        lost = model.generate(jobs.batch(0, 0)[0], with_layers=False)
    with pytest.raises(metaopt.MetaoptError, match="its gradient would be lost"):
        optimizer.backward(lost)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.ranks(2, 3)
def test_a_loop_of_ones_own_gathers_nothing_and_an_edit_in_forward_holds(cluster):
    model, _ = jobs.compose(cluster, jobs.Job(stage(3), lambda: jobs.mlp(Clamping)))
    torch.manual_seed(0)
    plain, (x, _) = jobs.mlp(Clamping), jobs.batch(0, cluster.rank)
    with metaopt.generating(model), torch.inference_mode():
        before = meter.collectives
        outputs = [model(x) for _ in range(1 + cluster.rank)]
        assert meter.collectives == before
    jobs.assert_close(outputs[-1], plain(x))
    jobs.assert_close(metaopt.full_state_dict(model), dict(plain.state_dict()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "toggles",
    [
        toggle("amp", dtype="bfloat16"),
        toggle("amp", dtype="bfloat16", mode="master"),
        toggle("compile", backend="aot_eager"),
    ],
    ids=["autocast", "master", "compile"],
)
def test_tokens_and_training_are_bit_for_bit_as_without_it(cluster, toggles):
    results = []
    for context in (metaopt.generating, contextlib.nullcontext):
        jobs.reset_compiler()
        pair, logits = Pair(cluster, lambda: llama(num_hidden_layers=2), stage(3) | toggles), []
        for _ in range(3):
            pair.train()
            with context(pair.model):
                settings = {"return_dict_in_generate": True, "output_logits": True}
                logits.append(pair.generate(pair.model, max_new_tokens=2, **settings).logits)
        results.append((logits, metaopt.full_state_dict(pair.model)))
    jobs.assert_close(*results, 0)


def test_a_plain_model_that_was_set_up_for_training_uses_its_cache():
    model, ids = llama(use_cache=False), torch.tensor([[3, 4, 5]])
    with warnings.catch_warnings(action="ignore"):
        model.gradient_checkpointing_enable()
    expected = model.generate(ids, max_new_tokens=3)
    with metaopt.generating(model):
        with positions_seen(model) as lengths:
            assert model.generate(ids, max_new_tokens=3).equal(expected)
            model.generate(ids, max_new_tokens=2, use_cache=False)
        assert copy.deepcopy(model).generate(ids, max_new_tokens=3).equal(expected)
    assert lengths == [3, 1, 1, 3, 4]
    assert model.generation_config.use_cache is False
    assert model.model.layers[0].gradient_checkpointing
    assert "generate" not in vars(model)


def test_it_needs_a_module():
    with (
        pytest.raises(metaopt.MetaoptError, match="generating needs a torch"),
        metaopt.generating("gpt2"),
    ):
        pass
