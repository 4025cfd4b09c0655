"""Any mix of axes and toggles trains as one process does."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import metaopt
from metaopt.parameters.placement import is_dtensor
from tests.axes.jobs import (
    MODELS,
    STAGES,
    Plain,
    adamw,
    axes,
    check,
    context,
    expert,
    gentle_sgd,
    job,
    llama,
    mixtral,
    muon,
    pipeline,
    plain,
    tensor,
    train,
)
from tests.axes.test_pipeline import unpacked
from tests.support import jobs
from tests.support.jobs import CLIP, LARS, accumulate, toggle
from tests.support.spread import half, on_sizes

NEW_AXES = ("pipeline", "context", "expert")
each_axis = pytest.mark.parametrize("axis", NEW_AXES)


def models_for(*names):
    return {name: m for name, m in MODELS.items() if not (m is llama and "expert" in names)}


@on_sizes(
    ["axis", "model"],
    [
        (size, f"{axis}-{name}", axis, model)
        for axis in NEW_AXES
        for name, model in models_for(axis).items()
        for size in (2, 3)
        if (axis, size, model) != ("context", 3, plain)  # It has eight heads.
    ],
)
def test_each_axis_over_all_ranks(cluster, axis, model):
    size = cluster.world_size
    strategy = {"pipeline": pipeline(size), "context": context(size), "expert": expert(model, size)}
    check(cluster, job(strategy[axis] | CLIP, model))


@on_sizes(
    ["pair", "model"],
    [
        (4, f"{'-'.join(pair)}-{name}", pair, model)
        for pair in itertools.combinations((*NEW_AXES, "tensor", "data"), 2)
        for name, model in models_for(*pair).items()
        if pair != ("tensor", "data")
    ],
)
def test_each_pair_of_axes(cluster, pair, model):
    check(cluster, job(axes(model, *pair) | LARS | CLIP, model))


@pytest.mark.slow
def test_three_axes_on_eight_ranks(on_ranks):
    def run(cluster):
        check(cluster, job(axes(llama, "tensor", "pipeline") | STAGES["stage1"] | CLIP, llama))
        check(cluster, job(axes(plain, "tensor", "pipeline") | STAGES["stage3"] | LARS))
        check(cluster, job(axes(mixtral, *NEW_AXES, "tensor") | STAGES["stage2"], mixtral))
        check(cluster, job(axes(plain, "expert", "tensor") | STAGES["stage3"] | LARS))
        bmuf = toggle("bmuf", global_sync_iter=2, replica_size=4)
        check(cluster, job(axes(plain, "pipeline", "expert") | bmuf | STAGES["stage3"]))

    on_ranks(8, run, keep=False)


TOGGLES = {
    "lars": (LARS | accumulate(2), jobs.sgd),
    "lamb": (toggle("lamb") | CLIP, adamw),
    "muon": (CLIP, muon),
    "recompute": ({"recompute": True} | toggle("ema", decay=0.5), adamw),
}


@pytest.mark.ranks(4)
@half(name=list(TOGGLES), stage=list(STAGES), axis=NEW_AXES)
def test_each_axis_at_each_stage_with_each_toggle(cluster, axis, stage, name):
    toggles, optimizer = TOGGLES[name]
    check(cluster, job(axes(plain, axis) | STAGES[stage] | toggles, optimizer=optimizer))


@pytest.mark.ranks(4)
@each_axis
@pytest.mark.parametrize("stage", ["stage1", "stage3"])
def test_a_mixture_of_experts_at_a_stage(cluster, axis, stage):
    check(cluster, job(axes(mixtral, axis) | STAGES[stage] | {"recompute": True}, mixtral))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["tensor", "expert"])
@pytest.mark.parametrize("optimizer", [jobs.sgd, muon])
def test_split_weights_at_stage_3_in_blocks_that_checkpoint_themselves(cluster, axis, optimizer):
    def model():
        (model := mixtral()).gradient_checkpointing_enable()
        return model

    steps = 1 if optimizer is muon else 2  # Its bfloat16 would magnify float32's rounding.
    check(cluster, job(axes(mixtral, axis) | STAGES["stage3"], model, steps, optimizer=optimizer))


@pytest.mark.ranks(4)
@each_axis
@pytest.mark.parametrize(
    ("stage", "mode"),
    [("stage0", "master"), ("stage1", "autocast"), ("stage2", "master"), ("stage3", "master")],
)
def test_float16_with_loss_scaling(cluster, axis, stage, mode):
    """It compares with float32, within the limit of `verify`. The first scale overflows."""
    model = mixtral if axis == "expert" else llama
    changes = {"num_experts_per_tok": 6} if axis == "expert" else {}  # Rounding reroutes no token.
    exact = job(axes(model, axis) | STAGES[stage], lambda: model(**changes).float())
    exact.optimizer = gentle_sgd
    amp = toggle("amp", dtype="float16", mode=mode, init_loss_scaling=2.0**30)
    amp["amp_configs"] |= {"decr_every_n_nan_or_inf": 1, "decr_ratio": 2.0**-22}
    trained, optimizer = jobs.compose(cluster, replace(exact, strategy=exact.strategy | amp))
    start = jobs.weights(optimizer)
    train(exact, trained, optimizer, [0, 0, 1, 2])
    expected = jobs.oracle_ending(cluster, exact)["weights"]
    gap, change = (
        torch.cat([(a - b).flatten() for a, b in zip(each, expected, strict=True)]).norm()
        for each in (jobs.weights(optimizer), start)
    )
    assert (optimizer.windows, optimizer.updates) == (4, 3)
    assert 0 < gap < 0.05 * change


@pytest.mark.ranks(4)
@each_axis
@pytest.mark.parametrize(
    ("name", "configs"), [("bmuf", {"global_sync_iter": 2}), ("diloco", {"inner_steps": 2})]
)
def test_each_axis_inside_replicas(cluster, axis, name, configs):
    replicas = toggle(name, replica_size=2, **configs)
    stage = {} if axis == "pipeline" else STAGES["stage2"]
    _, optimizer = check(cluster, job(axes(plain, axis) | replicas | stage | LARS, steps=5))
    assert (optimizer.topology.size("replica"), optimizer.topology.size(axis)) == (2, 2)


@st.composite
def mixes(draw):
    name = draw(st.sampled_from(list(MODELS)))
    possible = [a for a in (*NEW_AXES, "tensor") if (a, name) != ("expert", "llama")]
    chosen = draw(st.sets(st.sampled_from(possible), min_size=1, max_size=2))
    strategy = axes(MODELS[name], *chosen)
    if "pipeline" in chosen:
        mode = draw(st.sampled_from(["1F1B", "GPipe", "Interleaved1F1B", "ZeroBubble"]))
        strategy |= pipeline(schedule_mode=mode, micro_batches=draw(st.integers(1, 5)))
    if "tensor" in chosen and draw(st.booleans()):
        strategy |= tensor(MODELS[name], loss_parallel=True, sequence_parallel=name == "llama")
    if chosen != {"pipeline", "tensor"}:
        strategy |= draw(st.sampled_from(list(STAGES.values())))
    for each in (LARS, CLIP, accumulate(2), {"recompute": True}):
        strategy |= each if draw(st.booleans()) else {}
    return name, strategy


def check_mix(cluster, name, strategy):
    check(cluster, job(strategy, MODELS[name]))


@pytest.mark.slow
def test_drawn_mixes(on_ranks):
    @settings(max_examples=12, phases=[Phase.generate])
    @given(mixes())
    def run(mix):
        on_ranks(4, check_mix, name=mix[0], strategy=mix[1])

    run()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stray", [-1, 6])
def test_a_token_for_an_expert_that_does_not_exist_is_an_error(cluster, stray):
    model, _ = jobs.compose(cluster, job(expert(plain)))
    tokens, indices = torch.ones(2, 16).double(), torch.tensor([[0, 5], [stray, 3]])
    with pytest.raises(metaopt.MetaoptError, match=f"goes to expert {stray} of 6"):
        model.blocks[0].experts(tokens, indices, tokens[:, :2])


def llama4(**changes):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "intermediate_size_mlp": 8, "head_dim": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.Llama4TextConfig(vocab_size=12, num_local_experts=2, **sizes, **changes)
    return transformers.Llama4ForCausalLM(config).double()


@pytest.mark.ranks(4)
def test_the_tensor_axis_splits_each_expert_unless_the_expert_axis_has_them(cluster):
    for more, axis in (({}, "tensor"), (expert(llama4), "expert")):
        model, _ = check(cluster, job(tensor(llama4) | more, llama4, batches=unpacked))
        layer = model.model.layers[0].feed_forward
        assert is_dtensor(layer.shared_expert.up_proj.weight)
        assert {p.device_mesh.mesh_dim_names for p in layer.experts.parameters()} == {(axis,)}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_rank_that_has_finished_generating_from_padded_prompts_lends_its_experts(
    cluster, use_cache
):
    def model():
        return mixtral(output_router_logits=False).eval()

    split, _ = jobs.compose(cluster, job(expert(mixtral, cluster.world_size), model))
    torch.manual_seed(0)
    ids = torch.tensor([[0, 0, 3, 4], [5, 6, 7, 8 + cluster.rank]])
    options = {"attention_mask": ids.ne(0).long(), "use_cache": use_cache, "pad_token_id": 0}
    options |= {"max_new_tokens": 1 + 3 * cluster.rank, "eos_token_id": None}
    expected = model().generate(ids, **options)
    assert split.generate(ids, **options).equal(expected)


@pytest.mark.ranks(2)
def test_a_plain_models_own_preparation_for_generating_is_left_alone(cluster):
    class Preparing(Plain):
        def prepare_inputs_for_generation(self, ids):
            return ids[-1:]

    model, _ = jobs.compose(cluster, job(expert(plain), lambda: Preparing().double()))
    assert model.prepare_inputs_for_generation([1, 2]) == [2]
