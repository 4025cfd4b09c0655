"""`metaopt launch` on one machine, under the real launchers."""

import json
import signal
import sys

import psutil
import pytest

from metaopt import DistributedStrategy
from tests.cluster.test_jobs import LAUNCHERS, WHO
from tests.launch.awkward import ECHO, WORDS
from tests.support.commands import finish, output_of, run, script, start, wait_until
from tests.support.warm import warm


def launch(*words):
    return [sys.executable, *warm("-m", "metaopt", "launch", *words)]


def alive(told):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for rank in told for pid in rank["processes"] if running(pid)]


def start_waiting(folder, via):
    job = start(*launch("--via", via, "--procs-per-node=2", script(folder, ECHO)), THEN="wait")
    return job, [json.loads(job.stdout.readline()) for _ in range(2)]


def test_help_imports_no_torch():
    for words in (["--help"], ["launch", "--help"], ["doctor", "--help"]):
        ended = run(sys.executable, "-X", "importtime", "-m", "metaopt", *words)
        imported = {line.split("|")[-1].strip() for line in ended.stderr.splitlines()}
        assert (ended.returncode, "argparse" in imported) == (0, True)
        assert not imported & {"torch", "numpy", "yaml", "psutil"}


@pytest.mark.parametrize("via", LAUNCHERS)
def test_words_and_strategy_go_in_and_the_exit_status_comes_out(tmp_path, monkeypatch, via):
    (folder := tmp_path / 'it\'s $$ $(a) "folder"\n').mkdir()
    options = ["--via", via, "--strategy=sharded", "--set", "lars=true", "--env", "THEN=7"]
    ended = run(*launch(*options, script(folder, ECHO), *WORDS), cwd=folder)
    told = json.loads(ended.stdout)
    assert (ended.returncode, told["arguments"], alive([told])) == (7, WORDS, [])
    assert not (folder / "marker").exists()

    expected = DistributedStrategy.load("sharded")
    expected.lars = True
    monkeypatch.setenv("METAOPT_STRATEGY", told["strategy"])
    assert DistributedStrategy.from_env() == expected


@pytest.mark.parametrize(
    ("via", "sent", "heard"),
    [
        ("torchrun", "SIGTERM", "SIGTERM"),
        ("torchrun", "SIGINT", "SIGINT"),
        pytest.param("mpirun", "SIGTERM", "SIGUSR1", marks=LAUNCHERS[1].marks),
    ],
)
def test_signals_reach_every_rank(tmp_path, via, sent, heard):
    job, told = start_waiting(tmp_path, via)
    job.send_signal(signal.Signals[sent])
    ended = finish(job)
    assert (ended.returncode, ended.stdout.split()) == (128 + signal.Signals[sent], [heard] * 2)
    assert not alive(told)


@pytest.mark.parametrize("via", LAUNCHERS)
def test_a_launcher_that_is_killed_leaves_nothing_behind(tmp_path, via):
    job, told = start_waiting(tmp_path, via)
    assert len(alive(told)) == 4
    job.kill()
    finish(job)
    wait_until(lambda: not alive(told), limit=15)


def test_ranks_meet_again_after_a_restart(tmp_path):
    flaky = f"import os{WHO}c.barrier()\nsys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    command = launch("--procs-per-node=2", "--max-restarts=1", *warm(script(tmp_path, flaky)))
    assert output_of(*command) == "torchrun 2 2 0.5 []\n" * 2


def test_two_jobs_on_one_machine_do_not_fight_over_a_port(tmp_path):
    # Neither job ends before the other one has joined.
    meeting = f"{WHO}\nif c.is_main: open('pipe', sys.argv[1]).close()"
    output_of("mkfifo", tmp_path / "pipe")
    command = launch("--procs-per-node=2", *warm(script(tmp_path, meeting)))
    jobs = {mode: start(*command, mode, cwd=tmp_path) for mode in "rw"}
    for mode, job in jobs.items():
        assert finish(job).stdout == f"torchrun 2 2 0.5 ['{mode}']\n"
