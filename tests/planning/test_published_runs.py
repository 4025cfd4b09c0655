"""The planner against runs that others have published, and which its constants never saw."""

import collections

import pytest
import torch

from metaopt.model.families.transformers_weights import class_and_config
from tests.test_benchmarks import benchmark_modules

pytest.importorskip("transformers")
runs, rehearsals = benchmark_modules("published.runs", "published.rehearsals")
RUNS = [run for run in runs.all_runs() if not run.why_left_out]
KNOWN_MISS = pytest.mark.xfail(
    reason="It is 27% too low: the rate of attention is fitted to runs with older kernels.",
    raises=AssertionError,
    strict=True,
)


def first_held_out():
    """The first of each system on each GPU, unless it needs a float8 that metaopt refuses."""
    found = {}
    for run in RUNS:
        if not (run.is_fitted or run.has_refused_float8 or run.count("ep") > 1):
            name = f"{run.row['system']} on {run.row['gpu']}"
            marks = [KNOWN_MISS] if "Bridge" in name else []
            found.setdefault(name, pytest.param(run, id=name, marks=marks))
    return list(found.values())


@pytest.mark.slow
@pytest.mark.parametrize("run", first_held_out())
def test_a_held_out_run_is_forecast_within_a_quarter(run, tmp_path):
    timing = rehearsals.planner_for(run, tmp_path).answer(run.strategy, run.batch).timing
    assert timing.tokens == run.count("global_batch") * run.count("seq_len")
    assert timing.tokens_per_second == pytest.approx(run.tokens_per_second, rel=0.25)


def test_between_a_third_and_about_half_of_the_runs_are_fitted_and_all_have_a_source():
    sides = collections.Counter(run.is_fitted for run in RUNS)
    assert 0.33 < sides[True] / len(RUNS) < 0.55
    assert all(run.row["source"].startswith(("github.com/", "arXiv ")) for run in runs.all_runs())


def test_the_stand_ins_for_mpt_have_the_published_number_of_parameters():
    for run in {run.row["model"]: run for run in RUNS if run.row["params"]}.values():
        kind, config = class_and_config("", run.config)
        with torch.device("meta"):
            assert kind(config).num_parameters() == run.count("params"), run.row["model"]
