"""`from_config` on live ranks."""

import json
import math
import warnings

import pytest
import torch
from torch import nn

import metaopt
from metaopt.config.optimizers import CLASSES
from metaopt.strategy import preset_files
from tests.support import jobs, reference
from tests.support.commands import ROOT
from tests.support.jobs import ENGINES, Job, Oracle

FIXTURE = ROOT / "tests/fixtures/recipe-v1.yaml"


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=metaopt.StrategyWarning):
        return metaopt.from_config(*arguments, **options)


def start(cluster, recipe, model=jobs.mlp, **options):
    torch.manual_seed(cluster.rank)
    return quietly(model(), recipe, **options)


def train(cluster, started, steps):
    model, optimizer, scheduler = started
    jobs.train(cluster, Job(), model, optimizer, steps, scheduler=scheduler)
    return metaopt.full_state_dict(model)


@pytest.mark.ranks(1, 3)
def test_cerebras_optimizers_give_the_reference_numbers(cluster):
    for case in json.loads((ROOT / "tests/reference/optimizers.json").read_text())["cases"]:
        norm = nn.LayerNorm(2, bias=False)
        model = nn.ModuleDict({"dense": nn.Linear(3, 2), "norm": norm}).double()
        model.load_state_dict(reference.tensors(case["weights"]))
        with warnings.catch_warnings(record=True, action="always") as caught:
            model, optimizer, scheduler = metaopt.from_config(
                model, {"optimizer": case["config"]}, strategy={"sharding": cluster.world_size > 1}
            )
        is_torchs = case["name"] == "nadam"  # Cerebras's has a slip.
        is_assumed = case["config"]["optimizer_type"].lower() == "adamw" and (
            "correct_bias" not in case["config"]
        )
        expected_notes = ["NAdam is torch's"] * is_torchs + ["correct_bias is absent"] * is_assumed
        for warning, note in zip(caught, expected_notes, strict=True):
            assert note in str(warning.message)
        tolerance = 1.1 * case["torch"]["difference"] if is_torchs else case["tolerance"]
        for gradients, expected in zip(case["gradients"], case["expected"], strict=True):
            optimizer.minimize(reference.loss_with(model, gradients))
            scheduler.step()
            actual = {case["name"]: dict(model.state_dict())}
            jobs.assert_close(actual, {case["name"]: reference.tensors(expected)}, tolerance)


@pytest.mark.ranks(1)
def test_cerebras_schedules_give_the_reference_numbers_across_a_resume(cluster, tmp_path):
    for case in json.loads((ROOT / "tests/reference/schedules.json").read_text())["cases"]:
        section = {"optimizer_type": "sgd", "adjust_learning_rate": {"decoder_kernel": 0.5}}
        config, found = {"optimizer": section | case["config"]}, []
        for step in range(len(case["expected"])):
            if step in (0, 3):
                model = nn.ModuleDict({"dense": nn.Linear(1, 1)})
                model, optimizer, scheduler = quietly(model, config)
            if step == 3:
                metaopt.load(tmp_path / case["name"], model, optimizer)
            kernel, bias = (group["lr"] for group in optimizer.param_groups)
            assert kernel == bias / 2
            found.append(bias)
            optimizer.minimize(model.dense.weight.sum())
            scheduler.step()
            if step == 2:
                metaopt.save(tmp_path / case["name"], model, optimizer)
        tolerance = case["tolerance"] * max(case["expected"])
        assert found == pytest.approx(case["expected"], abs=tolerance), case["name"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CLASSES)
def test_each_optimizer_at_each_stage_equals_one_process(cluster, name):
    settings = {"lr": 0.02} | ({} if name == "rprop" else {"weight_decay": 0.1})
    settings |= {"momentum": 0.9} if name.startswith(("sgd", "rmsprop")) else {}
    spec, kind = {"type": name.upper(), **settings}, CLASSES[name]
    kind = getattr(torch.optim, kind.__name__) if name in ("adam", "adamw") else kind
    recipe = {"optimizer": spec}
    if name == "muon":
        recipe = {"optimizer": "sgd", "groups": [{"kind": "matrix", "optimizer": spec}]}

    def by_hand(model):
        if name != "muon":
            return kind(model.parameters(), **settings)
        matrices, rest = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        return [torch.optim.SGD(rest), kind(matrices, **settings)]

    expected = Oracle(Job(optimizer=by_hand, steps=3), 3).run().replicas[0].model.state_dict()
    for stage in ("stage1", "stage2", "stage3"):
        started = start(cluster, recipe, strategy=ENGINES[stage])
        assert not started[1].plan.lowered
        assert "sharding" in started[1].plan.applied
        jobs.assert_close(train(cluster, started, range(3)), dict(expected))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "own"), [("lars", {"lars_coeff": 0.1}), ("lamb", {"max_weight_norm": 0.5})]
)
def test_a_rule_takes_the_settings_of_each_group(cluster, name, own):
    plain = {"weight_decay": 0.0, "trust_ratio": False}
    recipe = {
        "optimizer": {"type": name, "lr": 0.05},
        "groups": [{"kind": "bias", **plain}, {"match": "0.weight", **own}],
    }

    def by_hand(m):
        biases = [layer.bias for layer in m[::2]]
        groups = [{"params": m[0].weight, **own}, {"params": biases, **plain}]
        return CLASSES[name]([*groups, {"params": [m[2].weight, m[4].weight]}], lr=0.05)

    started = start(cluster, recipe, strategy=ENGINES["stage3"])
    assert {name, "sharding"} <= set(started[1].plan.applied)
    oracle = Oracle(Job(optimizer=by_hand, steps=4), 2).run().replicas[0].model
    jobs.assert_close(train(cluster, started, range(4)), dict(oracle.state_dict()))


@pytest.mark.ranks(1, 3)
def test_a_recipe_of_version_1(cluster):
    def by_hand(m):
        groups = [
            {"params": m[0].weight, "lr": 0.01 / 8},
            {"params": m[0].bias, "lr": 0.01 / 8, "weight_decay": 0},
            {"params": m[2].bias, "lr": 0.01 / 4, "weight_decay": 0},
            {"params": m[4].weight, "lr": 0.01 / 2},
        ]
        m[4].bias.requires_grad_(False)
        adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.1)
        return [adamw, torch.optim.SGD([m[2].weight], 0.2 * 0.1 / 4)]

    def schedule(model, optimizers, t):
        share = min(1, t / 2) if t < 4 else 0.1 + 0.45 * (1 + math.cos(math.pi * (t - 4) / 4))
        for group in (group for each in optimizers for group in each.param_groups):
            group["lr"] = share * group.setdefault("first", group["lr"])

    job = Job(jobs.CLIP, optimizer=by_hand, before=schedule)
    oracle = Oracle(job, cluster.world_size).run().replicas[0].model
    started = start(cluster, FIXTURE, strategy="sharded")
    assert started[1].param_groups[0]["fused"]
    jobs.assert_close(train(cluster, started, range(8)), dict(oracle.state_dict()))


@pytest.mark.parametrize(
    ("name", "dtype"), [("adamw", "float16"), ("lamb", "bfloat16"), ("lars", "bfloat16")]
)
def test_half_moments_resume_in_their_dtype_on_other_ranks(on_ranks, tmp_path, name, dtype):
    recipe = {
        "optimizer": {"type": name, "lr": 0.05, "state_dtype": dtype},
        "schedule": {"type": "linear", "steps": 8},
    }

    def step(started):
        model, optimizer, scheduler = started
        optimizer.minimize(*jobs.regression(model, optimizer.updates, 0))
        scheduler.step()

    def first(cluster):
        started = start(cluster, recipe, strategy=ENGINES["stage1"])
        for _ in range(4):
            step(started)
            if started[1].updates == 2:
                metaopt.save(tmp_path / "saved", *started[:2])
        torch.save(metaopt.full_state_dict(started[0]), tmp_path / f"{cluster.rank}.pt")

    def second(cluster):
        model, optimizer, _ = started = start(cluster, recipe, strategy=ENGINES["stage3"])
        metaopt.load(tmp_path / "saved", model, optimizer)
        moments = [v for state in optimizer.state.values() for k, v in state.items() if k != "step"]
        assert {moment.dtype for moment in moments} == {getattr(torch, dtype)}
        for _ in range(2):
            step(started)
        jobs.assert_close(metaopt.full_state_dict(model), torch.load(tmp_path / "0.pt"))

    on_ranks(3, first)
    on_ranks(2, second)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["master", "memory_efficient"])
@pytest.mark.parametrize("name", ["adamw", "adagrad", "lamb", "lars", "lion"])
def test_half_precision_weights_follow_float32(cluster, name, mode):
    recipe = {"optimizer": {"type": name, "lr": 10.0 if name == "lars" else 0.02}}
    half = jobs.toggle("amp", dtype="bfloat16", mode=mode) | ENGINES["stage1"]
    moves = []
    for strategy in (half, {}):
        started = start(cluster, recipe, lambda: jobs.mlp().float(), strategy=strategy)
        assert not started[1].plan.disabled
        before, after = train(cluster, started, []), train(cluster, started, range(6))
        moves.append(torch.cat([(after[k].float() - before[k].float()).flatten() for k in after]))
    assert (moves[0] - moves[1]).norm() < 0.25 * moves[1].norm()


@pytest.mark.ranks(2)
def test_a_loss_module_is_trained_and_stays_the_same_on_all_ranks(cluster):
    loss = nn.Linear(3, 1, bias=False).double()
    nn.init.constant_(loss.weight, 1.0 + cluster.rank)
    recipe = {"optimizer": {"type": "sgd", "lr": 0.1}, "groups": [{"match": "loss", "lr": 0.5}]}
    model, optimizer, scheduler = start(cluster, recipe, loss=loss)
    optimizer.minimize(jobs.regression(model, 0, 0)[0] + (1 + cluster.rank) * loss.weight.sum())
    assert loss.weight.tolist() == [[0.25] * 3]

    optimizer.param_groups[0]["lr"] = 0.7  # With no schedule, the rate is the user's to set.
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.7


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", sorted(preset_files("recipes")))
def test_a_preset_trains_by_name(cluster, name):
    values = {"replica_size": 1} if name == "bmuf_nodes" else {}  # The ranks share a node.
    torch.manual_seed(0)
    started = metaopt.from_config(
        jobs.mlp().float(), name, values=values, strategy={"strict": True}
    )
    before, after = train(cluster, started, []), train(cluster, started, range(3))
    assert started[1].updates == 3
    assert not after["0.weight"].equal(before["0.weight"])


@pytest.mark.ranks(3)
def test_what_one_rank_finds_is_raised_on_all(cluster, tmp_path):
    model = jobs.mlp()
    with pytest.raises(metaopt.StrategyError, match="neither a file nor a preset"):
        metaopt.from_config(model, tmp_path / "absent.yaml" if cluster.rank == 1 else FIXTURE)
    with pytest.raises(metaopt.ClusterError, match="differ in the schedule"):
        metaopt.from_config(
            model, FIXTURE, values={"schedule": {"type": "linear", "steps": 9 + cluster.rank}}
        )
    with pytest.raises(metaopt.StrategyError, match="lars needs"):
        metaopt.from_config(model, FIXTURE, strategy={"lars": True, "strict": True})
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.ranks(1)
def test_what_is_refused_or_listed(cluster):
    for recipe, message in [
        ({"train_batch_size": 8}, "names no optimizer"),
        ({"optimizer": "muon"}, "group of kind matrix"),
        ({"optimizer": {"type": "sgd", "nesterov": True}}, "sgd refuses: Nesterov"),
        ({"optimizer": "lamb", "strategy": {"lamb": True}}, "in one place"),
    ]:
        with pytest.raises(metaopt.StrategyError, match=message):
            metaopt.from_config(jobs.mlp(), recipe)
    with pytest.warns(
        metaopt.StrategyWarning, match=r"(?s)every point:\n- flags:1: --sentence-avg"
    ):
        metaopt.from_config(jobs.mlp(), "--optimizer adam --lr 1e-3 --sentence-avg")
