"""`metaopt plan --search`, `--plot`, and the layouts among which it chooses."""

import math
import random

import pytest
from torch import nn

import metaopt
from metaopt.launch.handover import apply_settings
from metaopt.planning.changes import changed
from metaopt.planning.devices import hardware_named
from metaopt.planning.layouts import all_layouts, recompute_shares
from metaopt.planning.peak import BatchShape
from metaopt.runtime.planner import Planner
from metaopt.strategy import fields_in_use
from tests.support.fresh import elsewhere
from tests.support.planning import plan_command


def stack():
    blocks = [nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)) for _ in "123"]
    return nn.Sequential(*blocks)


def options(*more, ranks=2):
    model = ["--model", f"{__name__}:stack", "--optimizer", "SGD"]
    return ["sharded", *model, "--nodes", ranks, "--hardware", "h100", "--node-gbps", 50, *more]


def as_options(settings):
    return [word for setting in settings for word in ("--set", setting)]


def test_every_layout_keeps_the_batch_and_its_settings_give_its_strategy():
    for seed in range(25):
        chance = random.Random(seed)
        hosts = [str(node) for node in range(chance.randint(1, 4))] * chance.choice([1, 3, 4])
        rows, base = chance.choice([6, 12, 48]), metaopt.DistributedStrategy(auto=seed % 2 == 0)
        base.sharding = seed % 3 == 0
        layouts = list(all_layouts(sorted(hosts), rows, blocks=8, experts=4, length=12))
        assert len(set(layouts)) == len(layouts) > 0
        for layout in chance.sample(layouts, min(len(layouts), 4)):
            strategy, settings = changed(base, layout.toggles())
            split = [strategy.pipeline_configs, strategy.context_parallel_configs]
            on = [strategy.pipeline, strategy.context_parallel, strategy.tensor_parallel]
            pairs = zip([*split, strategy.tensor_parallel_configs], on, strict=True)
            readers = len(hosts) / math.prod(c["degree"] for c, is_on in pairs if is_on)
            steps = strategy.gradient_accumulation_configs["k_steps"]
            assert readers * layout.batch_size * steps == rows
            apply_settings(again := changed(base, {})[0], settings)
            assert fields_in_use(again) == fields_in_use(strategy)


def cost_of_every_layout(rows):
    hardware = hardware_named("h100")
    planner = Planner(f"{__name__}:stack", "SGD", hosts="aa", device_type="cuda", memory=0)
    rehearser, costs = planner.rehearser("SGD"), []
    for layout in all_layouts("aa", rows, blocks=3, experts=0, length=None):
        for share in recompute_shares(3) if layout.passes <= 2 else ():
            toggles = layout._replace(recompute=share).toggles()
            try:
                _, found = planner.choose_optimizer(
                    changed(metaopt.DistributedStrategy(), toggles)[0]
                )
            except metaopt.StrategyError:
                continue
            rehearsal = rehearser.rehearse(found.plan, BatchShape(layout.batch_size))
            costs.append(
                (rehearser.timing(rehearsal, hardware).seconds_per_update, rehearsal.peak.total)
            )
    return costs


@pytest.mark.slow
def test_the_first_choice_is_as_fast_as_any_of_a_sweep_that_fits():
    costs = elsewhere(cost_of_every_layout, rows := 8192)
    limit = 0.9 * min(costs)[1]  # So that the fastest of all does not fit.
    given = ["--model", f"{__name__}:stack", "--optimizer", "SGD", "--procs-per-node", 2]
    given += ["--hardware", "h100", "--memory-gb", limit / 1e9, "--json"]
    found = plan_command(
        "sharded", *given, "--set", "amp=false", "--search", "--global-batch-size", rows
    )
    times = [layout["seconds_per_update"] for layout in found["layouts"]]
    assert times == sorted(times)
    assert times[0] <= 1.001 * min(seconds for seconds, peak in costs if peak <= limit)

    for layout in found["layouts"][:2]:
        again = plan_command(
            "sharded", *given, *as_options(layout["set"]), "--batch-size", layout["batch_size"]
        )
        assert again["fits"]
        for key in ("seconds_per_update", "peak_memory_per_rank", "tokens_per_second"):
            assert again[key] == pytest.approx(layout[key])
        assert again["seconds_per_update"] * again["tokens_per_second"] == pytest.approx(rows)


def test_what_is_set_stays_and_the_layouts_are_drawn(tmp_path):
    fixed = ["sharding=true", "sharding.stage=2", "recompute=false"]
    picture = ["--plot", path := tmp_path / "layouts.svg", "--json"]
    found = plan_command(
        *options("--search", "--global-batch-size", 4, *as_options(fixed), *picture)
    )
    assert len(found["layouts"]) == found["considered"] == 2
    for layout in found["layouts"]:
        assert layout["set"][:3] == fixed
        assert not any(each.startswith(("sharding", "recompute")) for each in layout["set"][3:])
    assert "waiting for collectives" in path.read_text()


def test_if_nothing_fits_it_shows_the_smallest():
    out = plan_command(*options("--search", "--global-batch-size", 2, "--memory-gb", 0.01))
    assert "None fits in 0.01 GB" in out
    assert "--batch-size" in out


def test_one_plan_is_drawn_too(tmp_path):
    out = plan_command(*options("--batch-size", 8, "--plot", path := tmp_path / "plan.PNG"))
    assert "tokens a second" in out
    assert path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "--hardware needs --batch-size"),
        (["--search"], "needs --global-batch-size"),
        (["--global-batch-size", 4, "--batch-size", 1], "is for --search"),
        (["--search", "--global-batch-size", 4, "--batch-size", 2], "chooses --batch-size"),
        (["--search", "--global-batch-size", 3, "--set", "sharding=true"], "batch of 3 rows"),
        (["--batch-size", 1, "--device", "cpu"], "describes cuda"),
        (["--batch-size", 1, "--set", "shardin=true"], "Did you mean 'sharding'"),
        (["--batch-size", 1, "--plot", "plan.txt"], ".png, .svg, .pdf"),
        (["--batch-size", 1, "--plot", "nowhere/plan.png"], "is no folder"),
    ],
)
def test_bad_options_are_one_line(more, message):
    out = plan_command(*options(*more), status=1)
    assert message in out
    assert out.count("\n") == 1
