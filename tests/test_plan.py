"""Plans need no cluster."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from metaopt import Context, DistributedStrategy, StrategyError
from metaopt.planning.plan import make_plan
from metaopt.plugin import registry
from tests.support import jobs
from tests.support.jobs import toggle
from tests.support.plugins import plugin, registered

FIVE = dict.fromkeys(["lars", "amp", "gradient_accumulation", "sharding", "bmuf"], True)


def context_of(fields, hosts="aaaa", optimizer=jobs.sgd):
    with torch.device("meta"):
        model = jobs.mlp()
    strategy = DistributedStrategy(**fields)
    return Context.of(model, [optimizer(model)], strategy, hosts=hosts, device=torch.device("cpu"))


def plan_of(*args, **kwargs):
    return make_plan(context_of(*args, **kwargs))


def test_the_table_of_a_full_stack():
    fields = FIVE | toggle("bmuf", replica_size="node") | toggle("lars", lars_coeff=0.01)
    context = dataclasses.replace(context_of(fields, "aabb"), fast_half_dtypes={torch.bfloat16})
    assert str(make_plan(context)) == (
        "metaopt plan for 4 ranks on cpu, from the outside in:\n"
        "  window       gradient_accumulation\n"
        "  replica      bmuf                   replica_size='node'; 2 replicas of size 2\n"
        "  parallel     sharding\n"
        "  precision    amp                    runs in bfloat16\n"
        "  gradient     skip_nonfinite\n"
        "  rule         lars                   lars_coeff=0.01; SGD's weight_decay and "
        "lars_weight_decay both\n"
        "                                      apply\n"
        "  optimizer    SGD"
    )


@pytest.mark.parametrize(
    ("fields", "arguments", "name", "reason"),
    [
        (FIVE, {}, "sharding", "nothing to shard"),
        ({"sharding": True}, {"hosts": "a"}, "sharding", "nothing to shard"),
        ({"bmuf": True}, {"hosts": "a"}, "bmuf", "needs two replicas"),
        (toggle("bmuf", replica_size="node"), {}, "bmuf", "needs two replicas"),
        (toggle("bmuf", replica_size=3), {}, "bmuf", "unequal sizes"),
        (toggle("bmuf", replica_size="node"), {"hosts": "aab"}, "bmuf", "unequal sizes"),
        ({"lars": True}, {"optimizer": jobs.adamw}, "lars", "SGD inside, but got AdamW"),
        ({"sharding": True, "data_parallel": True}, {}, "data_parallel", "holds one"),
    ],
)
def test_what_is_left_out_has_a_reason(fields, arguments, name, reason):
    plan = plan_of(fields, **arguments)
    assert list(plan.disabled) == [name]
    assert reason in plan.disabled[name]
    assert f"left out     {name}" in str(plan)
    with pytest.raises(StrategyError, match=f"{name} can't be applied: .*{reason}"):
        plan_of(fields | {"strict": True}, **arguments)


def test_disable_runs_on_a_copy():
    context = context_of(toggle("lars", epsilon=1), optimizer=jobs.adamw)
    assert make_plan(context).strategy == DistributedStrategy()
    assert context.strategy == DistributedStrategy(**toggle("lars", epsilon=1))


def test_enable_chooses_settings():
    context = context_of({})
    for name in ("lars", "amp"):
        registry.names()[name].enable(context.strategy, context)
    assert context.strategy == DistributedStrategy(amp=True, **toggle("lars", lars_coeff=0.01))


def test_a_device_without_bfloat16():
    def plan(dtype):
        context = context_of(toggle("amp", dtype=dtype))
        return make_plan(dataclasses.replace(context, has_bfloat16=False))

    assert "runs in float16" in str(plan("auto"))
    assert "no bfloat16" in plan("bfloat16").disabled["amp"]


@pytest.mark.parametrize(
    ("attributes", "left_out", "reason"),
    [
        ({"black_list": {"lars"}}, "mine", "lars is on the black list of mine"),
        ({"black_list": {"amp"}}, "amp", "amp is on the black list of mine"),
        ({"black_list": {"lars", "skip_nonfinite"}}, "mine", "black list"),  # The larger set wins.
        ({"white_list": {"gradient"}}, "mine", "lars is not on the white list of mine"),
        ({"tier": "rule"}, "mine", "which holds one"),
        ({"needs": "global"}, "sharding", "set Mine.needs"),
        ({"can_apply": classmethod(lambda cls, context: False)}, "mine", "can_apply"),
    ],
)
def test_clashes(attributes, left_out, reason):
    with registered(plugin("mine", **attributes)):
        plan = plan_of({"mine": True, "lars": True, "amp": True, "sharding": True})
    assert list(plan.disabled) == [left_out]
    assert reason in plan.disabled[left_out]


def test_toggles_that_only_save_cost_displace_nothing_however_many_they_are():
    with registered(plugin("mine", black_list={"amp", "sharding"})):
        plan = plan_of({"mine": True, "amp": True, "sharding": True})
    assert set(plan.disabled) == {"amp", "sharding"}


def test_order_within_a_tier():
    with registered(plugin("b"), plugin("a"), plugin("first", order=-1)):
        plan = plan_of(dict.fromkeys(["a", "b", "first", "gradient_clip"], True))
    assert plan.applied == ["data_parallel", "first", "skip_nonfinite", "gradient_clip", "a", "b"]


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (plugin("lars"), "belongs to metaopt.meta.lars"),
        (plugin("Mine"), "lower-case identifier"),
        (plugin("save"), "reserved"),
        (plugin("mine", tier="gradients"), "Did you mean 'gradient'"),
        (plugin("mine", tier="parallel"), "must derive from metaopt.plugin.ParallelTier"),
        (plugin("mine", needs="all"), "no valid needs"),
        (plugin("mine", black_list="lars"), "sets of names"),
        (plugin("mine", Config=dict), "must be a dataclass"),
        (plugin("mine", Config=dataclasses.make_dataclass("Config", [("x", int)])), "a default"),
        (dict, "derive from"),
    ],
)
def test_a_bad_plugin_is_refused(cls, message):
    with pytest.raises(StrategyError, match=message), registered(cls):
        pass


NAMES = ["p0", "p1", "p2", "p3", "p4"]


@given(st.sets(st.tuples(st.sampled_from(NAMES), st.sampled_from(NAMES)), max_size=6))
def test_the_plan_is_a_largest_set_without_a_clash(pairs):
    def peaceful(names):
        return not any(a != b and a in names and b in names for a, b in pairs)

    classes = [plugin(name, black_list={b for a, b in pairs if a == name}) for name in NAMES]
    with registered(*classes):
        plan = plan_of(dict.fromkeys(NAMES, True))
    kept = set(plan.applied) & set(NAMES)
    subsets = [{n for i, n in enumerate(NAMES) if mask >> i & 1} for mask in range(32)]
    assert peaceful(kept)
    assert len(kept) == max(map(len, filter(peaceful, subsets)))
    assert set(plan.disabled) == set(NAMES) - kept
