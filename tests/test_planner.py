"""`metaopt plan`, `metaopt list` and `strategy.auto`."""

import dataclasses
import json
from unittest import mock

import pytest
import torch
from torch import nn

import metaopt
from metaopt.cli import main
from metaopt.planning.plan import make_plan
from metaopt.plugin import registry
from metaopt.runtime.planner import forecast
from metaopt.runtime.rehearsal import gauge
from metaopt.runtime.rehearsal.gauge import Gauge
from tests.support import jobs
from tests.support.jobs import Job, accumulate, toggle
from tests.support.measure import bytes_written, needs_proc, over_sockets, tensor_bytes
from tests.support.plugins import plugin, registered

BUCKETS = {"bucket_mb": 0.07}
MASTER = toggle("amp", mode="master")


def layers():
    return nn.Sequential(*(nn.Linear(132, 132) for _ in range(20)))


def seventy_billion():
    layer = nn.TransformerEncoderLayer(8192, 64, 36864, bias=False)
    return nn.Sequential(nn.Embedding(32000, 8192), nn.TransformerEncoder(layer, 80, None, False))


def stage(number, **more):
    return toggle("sharding", stage=number, **BUCKETS, **more)


@needs_proc
@pytest.mark.parametrize(
    ("size", "fields"),
    [
        (2, {}),
        (3, {"fp16_allreduce": True, "ema": True}),
        (2, stage(1) | MASTER),
        (3, stage(1) | MASTER | accumulate(2)),
        (3, stage(2) | accumulate(2)),
        (3, stage(3)),
        (2, stage(3) | toggle("amp", dtype="bfloat16")),
        (4, stage(3, sharding_degree=2) | MASTER),
        (4, stage(1) | toggle("bmuf", replica_size=2, global_sync_iter=1)),
        (3, toggle("diloco", inner_steps=1, comm_dtype="bfloat16")),
        (4, stage(3) | toggle("diloco", inner_steps=1, comm_dtype="int8", replica_size=2)),
        (2, toggle("powersgd", rank=8, start_step=0)),
        (3, toggle("dgc", sparsity=[0.9])),
    ],
    ids=lambda value: (
        "+".join(k for k, on in value.items() if on is True) if isinstance(value, dict) else None
    ),
)
def test_the_forecast_is_within_a_tenth_of_what_is_measured(on_ranks, size, fields):
    on_ranks(size, compare_with_measurement, fields=fields)


def muon_on_every_other_matrix(model):
    model.requires_grad_(False)
    return torch.optim.Muon([layer.weight.requires_grad_() for layer in model[::2]])


@needs_proc
@pytest.mark.ranks(3)
def test_the_forecast_holds_for_frozen_and_whole_tensors_at_stage_3(cluster):
    compare_with_measurement(cluster, stage(3), muon_on_every_other_matrix)


def compare_with_measurement(cluster, fields, optimizer=jobs.adamw):
    fields = {"data_parallel_configs": BUCKETS, **fields}
    job = Job(fields, layers, jobs.sgd if "dgc" in fields else optimizer)
    with torch.device("meta"):
        model = layers()
    strategy, hosts = metaopt.DistributedStrategy(**fields), ["a"] * cluster.world_size
    expected = forecast(model, [job.optimizer(model)], strategy, hosts=hosts, device_type="cpu")

    def step(self):
        if self.windows == 2:
            held.append(tensor_bytes())
        self.inner.step()

    held, written = [tensor_bytes()], []
    with registered(plugin("probe", step=step)), over_sockets():
        model, optimizer = jobs.compose(
            cluster, dataclasses.replace(job, strategy=fields | {"probe": True})
        )
    while optimizer.updates < 2:
        if optimizer.minimize(model(torch.ones(132)).sum()).applied:
            cluster.barrier()
            written.append(bytes_written())
    facts = expected.to_dict()
    memory = sum(facts["memory_per_rank"].values())
    most = cluster.gather(torch.tensor([held[1] - held[0]])).max().item()
    assert memory == pytest.approx(most, rel=0.1), f"{memory} planned, and {most} measured"
    sent = sum(kind["inside_nodes"] for kind in facts["sent_per_rank_and_update"].values())
    assert sent == pytest.approx(cluster.mean(written[1] - written[0]), rel=0.1)


def command(capsys, *arguments):
    status = main([str(each) for each in arguments])
    return status, "".join(capsys.readouterr())


def plan_of(capsys, tmp_path, fields, *options, model="seventy_billion"):
    metaopt.DistributedStrategy(**fields).save(path := tmp_path / "strategy.yaml")
    status, out = command(capsys, "plan", path, "--model", f"{__name__}:{model}", *options)
    assert status == 0, out
    return json.loads(out) if "--json" in options else out


def test_seventy_billion_parameters_on_1024_ranks(capsys, tmp_path):
    fields = stage(3, sharding_degree=8) | MASTER
    cluster = ["--nodes", 128, "--procs-per-node", 8, "--device", "cuda", "--json"]
    facts = plan_of(capsys, tmp_path, fields, *cluster)
    count = facts["trainable_parameters"]
    assert count == pytest.approx(70e9, rel=0.01)
    memory, sent = facts["memory_per_rank"], facts["sent_per_rank_and_update"]
    assert [memory[k] * 8 / count for k in ("weights", "gradients", "state")] == pytest.approx(
        [2, 4, 12], rel=1e-4
    )
    embedding = 32000 * 8192
    gathered = 2 * count - embedding - 2 * (count - embedding) // 80
    assert sent["weights"] == {"inside_nodes": 2 * gathered * 7 // 8, "between_nodes": 0}
    assert sent["gradients"]["between_nodes"] == pytest.approx(2 * 2 * count / 8 * 127 / 128)


def test_the_table_says_what_was_left_out_and_finds_the_optimizer(capsys, tmp_path):
    out = plan_of(
        capsys, tmp_path, {"lars": True, "sharding": True, "strict": False}, model="layers"
    )
    assert "nothing to shard" in out
    assert ["optimizer", "SGD"] in [line.split() for line in out.splitlines()]
    assert ["weights", "1.4", "MB"] in [line.split() for line in out.splitlines()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "lars", "--model", "no such model"], "package.module:factory"),
        (["plan", "lars", "--model", "a:b", "--batch-size", 10**9], "16,777,216 tokens"),
        (["plan", "lars", "--model", f"{__name__}:layer"], "no attribute 'layer'"),
        (["plan", "lars", "--model", "builtins:dict"], "must return a model"),
        (["plan", "lars", "--model", "torch.nn:ReLU"], "nothing to train"),
        (["plan", "lars", "--model", f"{__name__}:layers", "--optimizer", "adan"], "'adam'"),
        (["plan", "lars", "--model", "a:b", "--nodes", 10**9], "131,072 ranks"),
        (["list", "shardin"], "Did you mean 'sharding'"),
    ],
)
def test_bad_input_is_one_line(capsys, arguments, message):
    status, out = command(capsys, *arguments)
    assert (status, out.count("\n")) == (1, 1)
    assert message in out


def test_the_list_has_every_member_with_its_options_and_partners(capsys):
    with registered(plugin("mine", black_list={"ema"})):
        entries = {e["name"]: e for e in json.loads(command(capsys, "list", "--json")[1])}
        assert list(entries) == [member.name for member in registry.members()]
    assert list(entries["ema"]["clashes_with"]) == ["mine"]
    assert {"lars", "lamb", "powersgd"} < set(entries["dgc"]["clashes_with"])
    assert "sharding" in entries["dgc"]["stacks_with"]
    assert "k_steps = 1" in command(capsys, "list", "Gradient_Merge")[1]


def automatic(memory_per_parameter, hosts="aabb", fast=(), **fields):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(80)))
    strategy, optimizers = metaopt.DistributedStrategy(auto=True, **fields), [jobs.adamw(model)]
    context = metaopt.Context.of(
        model, optimizers, strategy, hosts=hosts, device=torch.device("cpu")
    )
    memory = int(memory_per_parameter * context.model_bytes / 4)
    context = dataclasses.replace(context, memory=memory, fast_half_dtypes=frozenset(fast))
    return make_plan(Gauge(optimizers).attach(context))


@pytest.mark.parametrize(
    ("memory", "hosts", "number", "degree"),
    [
        (100, "aabb", 1, None),
        (19, "aabb", 2, None),
        (17, "aaaabbbb", 2, 4),
        (9, "aaaabbbb", 3, 4),
        (9, "abababab", 3, None),
        (1, "aabb", 3, None),
    ],
)
def test_auto_shards_as_far_as_memory_asks(memory, hosts, number, degree):
    plan = automatic(memory, hosts)
    configs = plan.strategy.sharding_configs
    assert (configs["stage"], configs["sharding_degree"]) == (number, degree)
    assert set(plan.chosen) == {"sharding", "recompute"}
    assert plan.strategy.recompute_configs["share"] is None
    assert "only if a batch would not fit" in plan.chosen["recompute"]
    axes = ["pipeline", "tensor_parallel"] * (number == 3)
    assert set(plan.suggested) == {"diloco", "fp16_allreduce", *axes}
    assert set(plan.suggested).isdisjoint(plan.applied)


def test_auto_takes_amp_only_where_it_is_fast_and_overrules_nothing():
    assert list(automatic(100, "a").chosen) == ["recompute"]
    assert set(automatic(100, "a", fast=[torch.bfloat16]).chosen) == {"amp", "recompute"}
    assert automatic(1, sharding=True).strategy.sharding_configs["stage"] == 1
    assert automatic(100, sharding_configs={"stage": 3}).strategy.sharding_configs["stage"] == 3
    assert "powersgd" in automatic(1, powersgd=True).applied


@pytest.mark.ranks(3)
def test_auto_keeps_the_mathematics(cluster):
    _, optimizer = jobs.check(cluster, Job({"auto": True, "strict": True} | jobs.LARS))
    assert "sharding" in optimizer.plan.applied
    assert "auto chose" in str(optimizer.plan)


def blocks():
    layers = (nn.TransformerEncoderLayer(512, 8, 2048) for _ in range(12))
    return nn.Sequential(nn.Embedding(1000, 512), *layers)


def cost_of(fields, hosts="aabb"):
    with torch.device("meta"):
        model = blocks()
    strategy = metaopt.DistributedStrategy(**fields)
    return forecast(model, [jobs.adamw(model)], strategy, hosts=hosts, device_type="cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [toggle("sharding") | MASTER, toggle("sharding", stage=3, keep_gathered=0.5)]
)
def test_a_few_blocks_tell_the_cost_of_all(monkeypatch, fields):
    short = cost_of(fields)
    figures = [short.needed, short.cost().in_pass, *short.traffic["weights"]]
    monkeypatch.setattr(gauge, "_FEW_TENSORS", 10**6)
    full = cost_of(fields)
    expected = [full.needed, full.cost().in_pass, *full.traffic["weights"]]
    assert figures == pytest.approx(expected, rel=0.1)


def test_a_plugins_cost_is_measured_for_it():
    def step(self):
        self.inner.step()
        self.copies = [shard.weight.clone() for shard in self.shards()]

    plain = cost_of({}, "a").cost()
    with registered(plugin("copies", step=step)):
        more = cost_of({"copies": True}, "a").cost()
    assert more.total - plain.total == pytest.approx(plain.held["weights"], rel=1e-3)


def test_a_plugin_that_cannot_be_rehearsed_is_named():
    def step(self):
        self.model.get_submodule("0").weight.sum()

    with registered(plugin("fussy", step=step)), pytest.warns(match="fussy are not counted"):
        assert cost_of({"fussy": True}, "a").needed == cost_of({}, "a").needed


@pytest.mark.ranks(3)
def test_a_live_rank_rehearses_without_a_trace_and_only_if_it_must(cluster):
    def composed(**fields):
        torch.manual_seed(cluster.rank)
        model = layers()
        strategy = metaopt.DistributedStrategy(auto=True, amp=False, **fields)
        with mock.patch.object(gauge, "measure", wraps=gauge.measure) as measure:
            model, optimizer = metaopt.compose(model, jobs.adamw(model), strategy)
        assert optimizer.minimize(model(torch.ones(132)).sum()).applied
        return optimizer.plan, measure.call_count, torch.rand(())

    plan, rehearsals, draw = composed(memory_gb=0.006)
    assert rehearsals > 0
    assert plan.reducer_settings().stage > 1
    shares = cluster.gather(torch.tensor(plan.innermost().share_of_memory(), dtype=torch.float64))
    assert shares.unique().numel() == 1
    assert composed(memory_gb=100)[1:] == (0, draw)


@pytest.mark.slow
def test_the_advice_names_each_way_that_fits_and_no_other(capsys, tmp_path):
    cluster = ["--procs-per-node", 8, "--device", "cuda", "--memory-gb", 80, "--json"]
    facts = plan_of(capsys, tmp_path, {}, *cluster)
    assert facts["remedy"]["fits"]
    assert "sharding.offload=true" in facts["remedy"]["set"]
    nodes, *others = facts["alternatives"]
    assert nodes["nodes"] == 2  # 16 bytes for each of 70e9 parameters, over 16 ranks, are 70 GB.
    assert nodes["memory_per_rank"] == pytest.approx(70e9, rel=0.02)
    assert [(way["eight_bit_state"], way["lora"]) for way in others] == [(True, None), (False, 16)]
    assert all(way["fits"] for way in others)
