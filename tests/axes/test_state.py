"""A split model seen from outside: its outputs, its weights, its files and its plan."""

import json
import re

import pytest
import torch

import metaopt
from metaopt.parameters.placement import stored_values
from metaopt.runtime.planner import forecast
from tests.axes.jobs import (
    STAGES,
    adamw,
    axes,
    batch,
    context,
    expert,
    job,
    llama,
    mixtral,
    pipeline,
    plain,
    tensor,
    train,
)
from tests.support import jobs
from tests.support.jobs import accumulate, toggle
from tests.support.spread import half
from tests.test_peak import plan

LAYOUTS = {
    "pipeline": (["pipeline"], "stage1"),
    "context": (["context"], "stage3"),
    "expert": (["expert"], "stage3"),
    "pipeline-tensor": (["pipeline", "tensor"], None),
    "pipeline-expert": (["pipeline", "expert"], "stage3"),
    "context-expert": (["context", "expert"], "stage2"),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def strategy_of(layout, model):
    names, stage = LAYOUTS[layout]
    return axes(model, *names) | STAGES.get(stage, {})


def whole(model):
    torch.manual_seed(0)
    return model()


@pytest.mark.ranks(4)
@each_layout
def test_every_rank_gets_whole_outputs_and_generates(cluster, layout):
    model, optimizer = jobs.compose(cluster, job(strategy_of(layout, mixtral), mixtral))
    assert "Layout" in str(optimizer.plan)
    inputs, *_ = batch(model, 1, data_rank := optimizer.topology.data_rank)
    models, options = (model.eval(), whole(mixtral).eval()), {"use_cache": False}
    with torch.no_grad():
        found, expected = (m(**inputs, **options, output_hidden_states=True) for m in models)
    for key in ("logits", "loss", "aux_loss", "hidden_states", "router_logits"):
        jobs.assert_close(found[key], expected[key], 2e-6)
    ids, options = inputs["input_ids"], {"max_new_tokens": 2 + 2 * data_rank, "pad_token_id": 0}
    for each in models:
        each.config.output_router_logits = False
    found, expected = (m.generate(ids, attention_mask=ids.ge(0).long(), **options) for m in models)
    assert found.equal(expected)


@pytest.mark.slow
@pytest.mark.ranks(4)
@half(amp={"full": {}, "master": toggle("amp", mode="master")}, layout=list(LAYOUTS))
def test_from_the_meta_device_to_an_export(cluster, tmp_path, layout, amp):
    start = whole(lambda: mixtral(tie_word_embeddings=True).float())
    metaopt.save_pretrained(start, tmp_path / "start")
    with torch.device("meta"):
        model = type(start)(start.config)
    strategy = metaopt.DistributedStrategy(**strategy_of(layout, mixtral) | amp)
    model, optimizer = metaopt.compose(model, adamw(model), strategy, weights=tmp_path / "start")
    jobs.assert_close(metaopt.full_state_dict(model), dict(start.state_dict()), 0)
    held = sum(stored_values(p).numel() for p in model.parameters())
    assert held < (0.9 if "context-" in layout else 0.6) * start.num_parameters()

    train(job({}), model, optimizer, [0])
    with metaopt.gathered(model.model.norm), torch.no_grad():
        model.model.norm.weight[0] = 3
    train(job({}), model, optimizer, [1])
    optimizer.synchronize()
    metaopt.save_pretrained(model, tmp_path / "end")
    exported = type(start).from_pretrained(tmp_path / "end").state_dict()
    jobs.assert_close(dict(exported), metaopt.full_state_dict(model), 0)
    assert exported["model.norm.weight"][0] == pytest.approx(3, abs=0.05)
    assert not any(map(torch.equal, exported.values(), start.state_dict().values()))


@pytest.mark.ranks(4)
@each_layout
def test_initial_values_on_the_meta_device_come_from_the_initialisers(cluster, layout):
    def values(fields):
        torch.manual_seed(0)
        with torch.device("meta"):
            model = mixtral()
        metaopt.compose(model, adamw(model), metaopt.DistributedStrategy(**fields))
        return metaopt.full_state_dict(model)

    found, expected = values(strategy_of(layout, mixtral)), values(STAGES["stage3"])
    for name, value in expected.items():
        assert found[name].std().item() == pytest.approx(value.std().item(), rel=0.3), name


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["pipeline", "context", "expert"])
def test_a_frozen_model(cluster, axis):
    model, _ = metaopt.compose(whole(plain), None, metaopt.DistributedStrategy(**axes(plain, axis)))
    ids = batch(model, 0, 0)[0]
    jobs.assert_close(model(ids), whole(plain)(ids).detach())


def same_rows(model, step, data_rank):
    """Every rank reads the same batch, so that the mean is that batch's in any layout."""
    return batch(model, step, 0)


def run_part(cluster, fields, folder, step):
    wanted = job(fields | toggle("ema", decay=0.5), batches=same_rows, optimizer=adamw)
    model, optimizer = jobs.compose(cluster, wanted)
    if step:
        metaopt.load(folder / str(step - 1), model, optimizer)
    train(wanted, model, optimizer, [step])
    metaopt.save(folder / str(step), model, optimizer)
    wanted.steps = step + 1
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, wanted), 1e-9)


@pytest.mark.slow
def test_a_checkpoint_goes_from_layout_to_layout(on_ranks, tmp_path):
    tour = [(4, strategy_of(layout, plain)) for layout in LAYOUTS]
    tour += [(3, pipeline(3)), (3, expert(plain, 3) | STAGES["stage1"]), (1, {})]
    tour += [(2, pipeline(schedule_mode="ZeroBubble")), (2, tensor(plain)), (2, context())]
    for step, (size, fields) in enumerate([*tour, *tour[5::-2]]):
        on_ranks(size, run_part, fields=fields, folder=tmp_path, step=step)


@pytest.mark.slow
@pytest.mark.ranks(4)
@each_layout
def test_an_open_window_resumes_bit_for_bit(cluster, tmp_path, layout):
    wanted = job(strategy_of(layout, plain) | accumulate(2), lambda: plain(dropout=0.1))
    first, second = jobs.compose(cluster, wanted), jobs.compose(cluster, wanted)
    train(wanted, *first, range(3))
    metaopt.save(tmp_path, *first)
    train(wanted, *first, [3])
    metaopt.load(tmp_path, *second)
    train(wanted, *second, [3])
    jobs.assert_close(jobs.weights(second[1]), jobs.weights(first[1]), 0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["context", "pipeline-expert"])
def test_verify(cluster, layout):
    def build():
        return (model := mixtral()), jobs.sgd(model)

    def loss(model, inputs):
        return model(**inputs).loss, inputs["labels"][:, 1:].ne(-100).sum()

    strategy = metaopt.DistributedStrategy(**strategy_of(layout, mixtral))
    data_rank = metaopt.compose(*build(), strategy)[1].topology.data_rank
    batches = [batch(mixtral(), step, data_rank)[0] for step in range(3)]
    assert (report := metaopt.verify(build, strategy, batches, loss)), str(report)

    def on_other_labels(model, optimizer, inputs):
        optimizer.train_batch(inputs | {"labels": inputs["input_ids"]})

    assert not metaopt.verify(build, strategy, batches, loss, step=on_other_labels)


def planned(model, fields, ranks, per_host=8, memory=0):
    hosts = [str(rank // per_host) for rank in range(ranks)]
    strategy = metaopt.DistributedStrategy(**fields)
    return forecast(model, [adamw(model)], strategy, hosts=hosts, device_type="cpu", memory=memory)


@pytest.mark.parametrize(
    ("model", "fields", "ranks", "message"),
    [
        (llama, pipeline(3), 4, "over 3 ranks, which does not divide 4 ranks"),
        (llama, pipeline(5), 5, "5 stages, but the model has 4 repeated blocks"),
        (llama, pipeline(3, schedule_mode="ZeroBubble"), 3, "6 stages, but the model has 4"),
        (llama, pipeline(split_points=["model.layer.2"]), 2, "model.layers.2"),
        (llama, pipeline(3, split_points=["model.layers.2"]), 3, "2 split_points, but there are 1"),
        (llama, pipeline(3, split_points=["lm_head", "model.norm"]), 3, "in the model's order"),
        (lambda: torch.nn.Linear(2, 2), context(), 2, "repeated blocks, and there is none"),
        (llama, expert(llama), 2, "no module was found that holds experts"),
        (mixtral, expert(mixtral, 4), 4, "6 experts, which a degree of 4 does not divide"),
        (mixtral, expert(mixtral, 3) | pipeline(), 4, "3 ranks, which does not divide 2 ranks"),
        (plain, toggle("expert_parallel", experts=["Linear"]), 2, "is no module of experts"),
    ],
)
def test_a_layout_that_can_not_work_names_its_numbers(model, fields, ranks, message):
    with pytest.raises(metaopt.StrategyError, match=re.escape(message)):
        planned(model(), fields, ranks)


def test_the_plan_draws_the_layout():
    text = str(planned(mixtral(), axes(mixtral, "pipeline", "expert", "tensor"), 8).plan)
    assert "rank 1: model.layers.2 to model.layers.3" in " ".join(text.split())
    assert "Layout: pipeline 2 × data 2 × tensor 2, with experts over 2." in text
    assert text.endswith("pipeline 0: [0 1] [2 3]\n  pipeline 1: [4 5] [6 7]")


def test_auto_suggests_the_axes_and_turns_none_on():
    found = planned(mixtral(max_position_embeddings=2**16), {"auto": True}, 4, 2, memory=10**4).plan
    names = {"pipeline", "context_parallel", "expert_parallel"}
    assert names <= found.suggested.keys()
    assert names.isdisjoint(found.applied)


@pytest.mark.ranks(4)
@each_layout
def test_the_plan_knows_what_the_fullest_rank_holds(cluster, layout):
    fields = strategy_of(layout, mixtral)
    model, _ = jobs.compose(cluster, job(fields, mixtral))
    held = sum(stored_values(p).nbytes for p in model.parameters())
    most = max(cluster.everyone.gather_objects(held))
    assert planned(mixtral(), fields, 4).cost().held["weights"] == pytest.approx(most, rel=0.05)


def test_a_rehearsal_reports_each_stage(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | {"num_hidden_layers": 6}))
    fields = pipeline(3, micro_batches=4) | tensor(llama) | context()
    options = ["--procs-per-node", 12, "--batch-size", 8, "--sequence-length", 256, "--json"]
    first, middle, last = plan(tmp_path, fields, *options, model=tmp_path)["stages"]
    assert first["activations"] == pytest.approx(1.5 * middle["activations"], rel=0.1)
    assert first["peak"] > last["peak"] > 4 * last["weights"]
    assert middle["sent"] > 2 * 8 * 256 * 256 * 4


@pytest.mark.ranks(2)
def test_a_rank_holds_half_of_the_experts(cluster):
    model, _ = jobs.compose(cluster, job(expert(mixtral), mixtral))
    experts = [p for name, p in model.named_parameters() if ".experts." in name]
    assert 2 * sum(len(stored_values(p)) for p in experts) == sum(p.numel() for p in experts) > 0
