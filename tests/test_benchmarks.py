"""What the benchmarks count and check. They are not timed here."""

import importlib
import sys
from functools import partial
from unittest import mock

import pytest

from tests.support.commands import ROOT


def benchmark_modules(*names):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return [importlib.import_module(name) for name in names]


def test_the_manual_has_the_figures_of_the_results_file():
    (report,) = benchmark_modules("report")
    for page in report.PAGES:
        text = page.read_text(encoding="utf-8")
        assert text == report.filled(text, report.load()), "run: python benchmarks/report.py"


@pytest.mark.ranks(2)
def test_a_race_tells_those_who_reach_the_same_weights_from_those_who_do_not(cluster):
    step_time, workloads = benchmark_modules("step_time", "workloads")
    names = ["DDP", "metaopt stage 1", "no communication"]
    race = step_time.Race({name: step_time.contenders.EVERYONE[name] for name in names}, "DDP")
    small = workloads.Workload("", partial(workloads.small_tensors, 8), workloads.vectors)
    field = step_time.Field(race, small)
    assert [len(times) for times in field.times(rounds=4, seconds=100).values()] == [4, 4, 4]
    gaps = field.gaps()
    assert gaps["metaopt stage 1"] < step_time.TOLERANCE < gaps["no communication"]


@pytest.mark.slow
@pytest.mark.ranks(2, 4)
def test_tensor_parallel_by_hand_does_the_same_work_as_ours(cluster):
    step_time, workloads = benchmark_modules("step_time", "workloads")
    small = workloads.Workload("", partial(workloads.llama, 128, 32, 1), workloads.tokens)
    field = step_time.Field(step_time.RACES["tensor"], small)
    for _ in range(step_time.CHECKED_UPDATES):
        losses = field.losses()
    assert list(losses.values()) == pytest.approx([losses["by hand"]] * 3, rel=1e-5)
    assert max(field.gaps().values()) < step_time.TOLERANCE


def test_another_revision_is_imported_with_none_of_this_ones_modules(tmp_path, monkeypatch):
    (revision,) = benchmark_modules("revision")
    package = tmp_path / "metaopt"
    package.mkdir()
    (package / "errors.py").write_text("MetaoptError = 'its own'")
    (package / "__init__.py").write_text(
        "import importlib\n"
        "from metaopt.errors import MetaoptError\n"
        "lazy = importlib.import_module('metaopt.errors').MetaoptError"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    with mock.patch.dict(sys.modules):
        other = revision.load(str(tmp_path))
    assert other.MetaoptError == other.lazy == "its own"
    with pytest.raises(SystemExit, match="neither a git revision nor a folder"):
        revision.load(str(tmp_path / "missing"))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_collectives_follow_the_buckets_and_not_the_tensors(cluster, stage):
    contenders, instruments, workloads = benchmark_modules("contenders", "instruments", "workloads")

    def count(tensors, bucket_mb=16):
        model, configs = workloads.small_tensors(tensors), {"bucket_mb": bucket_mb}
        fields = {"sharding": True, "sharding_configs": {"stage": stage, **configs}}
        fields = fields if stage else {"data_parallel_configs": configs}
        contender = contenders.composed(model, contenders.adamw(model), over_tcp=True, **fields)
        return sum(instruments.collectives(partial(contender.step, [workloads.vectors(None)])))

    assert count(10) == count(100) < count(100, bucket_mb=0.1)
