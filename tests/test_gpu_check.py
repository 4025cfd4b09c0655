"""`make gpu-check` itself, as far as it can be run with no GPU."""

import json
import re
import sys

import pytest

from tests.gpu.__main__ import Part, check, parts_for
from tests.support.commands import ROOT, output_of, run


@pytest.mark.parametrize("name", ["SYSTEM_PYTHON", "GPU_PYTHON"])
def test_with_no_gpu_it_says_so_and_neither_installs_nor_writes(tmp_path, name):
    variables = [f"{name}={sys.executable}", f"VENV={tmp_path}/v", f"REPORT={tmp_path}/r"]
    result = run("make", "gpu-check", *variables)
    assert result.returncode
    assert "error: torch sees no GPU." in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_limits_for_one_gpu_leave_half_a_minute_of_nine():
    assert sum(part.seconds for part in parts_for(1)) <= 8.5 * 60


def test_the_report_has_the_figures_and_says_what_was_skipped(tmp_path):
    parts = [
        Part("Absent", ["-c", "1 / 0"], ["pytest", "no_such_library"], 60),
        Part("Present", ["-c", "print('12 ms')"], ["pytest"], 60),
    ]
    report = tmp_path / "report.txt"
    assert check(parts, "a machine", report)
    for text in ("a machine", "Skipped: it needs no_such_library.", "12 ms", "Passed"):
        assert text in report.read_text(encoding="utf-8")


def test_a_part_that_fails_or_hangs_ends_with_its_ranks_and_the_next_one_runs(tmp_path):
    hang = "import os, time; print('rank', os.fork(), flush=True); time.sleep(600)"
    parts = [
        Part("Fails", ["-c", "1 / 0"], [], 60),
        Part("Hangs", ["-c", hang], [], 3),
        Part("Passes", ["-c", "pass"], [], 60),
    ]
    report = tmp_path / "report.txt"
    assert not check(parts, "", report)
    text = report.read_text(encoding="utf-8")
    assert re.findall(r"(?m)^(.*) after \d+ s", text) == ["Failed", "Ran out of time", "Passed"]


@pytest.mark.slow
def test_its_benchmark_runs_every_contender():
    arguments = ["benchmarks/one_gpu.py", "--model", "tiny", "--rounds", 1]
    table = output_of(sys.executable, *arguments, PYTHONPATH=str(ROOT))
    assert len(re.findall(r"(?m)^\| (DDP|FSDP2|metaopt)[^|]*\| [\d.]+ ", table)) == 6


@pytest.mark.slow
def test_its_fine_tuning_jobs_reach_their_peers_weights_with_the_operations_that_are_needed(
    tmp_path,
):
    pytest.importorskip("trl")
    arguments = ["--model", "tiny", "--updates", 1, "--jobs", "answers", "sft", "grpo"]
    path = tmp_path / "figures.json"
    script = "benchmarks/fine_tuning.py"
    output_of(sys.executable, script, *arguments, "--json", path, PYTHONPATH=str(ROOT))
    figures = json.loads(path.read_bytes())
    assert all(each["apart"] < 0.1 for race in figures.values() for each in race.values())
    for job in ("sft", "grpo"):
        assert (
            figures[job]["metaopt"]["operations"] < 1.1 < figures[job]["TRL, tuned"]["operations"]
        )
