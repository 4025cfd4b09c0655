"""What an elastic job has stored is never replaced by less, and it exports once."""

import json
import signal
import sys

import psutil
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from metaopt.elastic.standing import Standing
from tests.support.commands import finish, run, script, start, wait_until
from tests.support.warm import warm

# The replicas in STALL stop themselves at window 3. The arguments say what each stores.
TRAIN = """
import json, os, pathlib, signal, sys, torch, metaopt
from metaopt.export.folder import StagedFolder

folder, ways, cluster = pathlib.Path(sys.argv[1]), sys.argv[2:], metaopt.init()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2)).double()
strategy = metaopt.DistributedStrategy.from_env()
model, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters(), 0.1), strategy)
replica, checkpoints = optimizer.topology.rank("replica"), metaopt.Checkpoints(folder / "run", 2)
(folder / f"pid-{replica}").write_text(str(os.getpid()))

def commit(self, check, commit=StagedFolder.commit):
    if f"dies in the export {replica}" in ways:
        os.kill(os.getpid(), signal.SIGKILL)
    commit(self, check)
    with (folder / "commits").open("a") as file:
        file.write(f"{self.path.name} by {replica}\\n")

def state():
    return {k: v.tolist() for k, v in model.state_dict().items()}

StagedFolder.commit = commit
while optimizer.windows < 11:
    generator = torch.Generator().manual_seed(100 * optimizer.windows + cluster.data_rank)
    x = torch.randn(4, 3, dtype=torch.float64, generator=generator)
    optimizer.minimize((model(x) - x[:, :2]).square().mean())
    if optimizer.windows == 3 and str(replica) in os.environ.get("STALL", ""):
        os.kill(os.getpid(), signal.SIGSTOP)
    if optimizer.windows % 2 == 0 and "rotating" in ways:
        checkpoints.save(model, optimizer, blocking="background" not in ways)
    if optimizer.windows == 5 and f"early export by {replica}" in ways:
        metaopt.save_pretrained(model, folder / "early")
if "last" in ways:
    metaopt.save(folder / "last", model, optimizer)
before = state()
(folder / f"state-{cluster.data_rank}").write_text(json.dumps(before))
if "export" in ways:
    metaopt.save_pretrained(model, folder / (f"export-{replica}" if "own" in ways else "export"))
assert state() == before
"""
DILOCO = ["--set=elastic=true", "--set=diloco=true", "--set=diloco.inner_steps=2"]


def launch(folder, ways, *options):
    words = ["-m", "metaopt", "launch", *options, *warm(script(folder, TRAIN), folder, *ways)]
    return sys.executable, *warm(*words)


def stored_in(folder):
    roots = [folder / name for name in ("run", "last", "export")]
    return {path: path.read_bytes() for r in roots for path in r.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("replicas", "stalled", "ways"),
    [
        (3, "0", ["rotating", "export"]),
        pytest.param(3, "2", ["rotating", "background"], marks=pytest.mark.slow),
        pytest.param(2, "0", ["export"], marks=pytest.mark.slow),
        pytest.param(3, "1", ["last"], marks=pytest.mark.slow),
        pytest.param(3, "01", ["rotating"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_replica_that_wakes_after_the_end_writes_nothing(tmp_path, replicas, stalled, ways):
    job = start(*launch(tmp_path, ways, f"--replicas={replicas}", *DILOCO), STALL=stalled)
    wait_until(lambda: len(list(tmp_path.glob("state-*"))) == replicas - len(stalled))
    pids = {str(n): int((tmp_path / f"pid-{n}").read_text()) for n in range(replicas)}
    wait_until(lambda: not any(psutil.pid_exists(pids[n]) for n in pids.keys() - set(stalled)))
    before = stored_in(tmp_path)
    for number in stalled:
        psutil.Process(pids[number]).send_signal(signal.SIGCONT)
    result = finish(job)
    assert result.returncode == 0  # The others have finished the job.
    for number in stalled:
        assert f"Replica {number} is behind what the job has stored" in result.stderr
        assert f"Replica {number} ended with status 1" in result.stderr
    assert before
    assert stored_in(tmp_path) == before


def assert_is_mean(folder, name, data_ranks):
    states = [json.loads((folder / f"state-{rank}").read_text()) for rank in data_ranks]
    for key, value in safetensors.torch.load_file(folder / name / "model.safetensors").items():
        views = torch.tensor([state[key] for state in states], dtype=torch.float64)
        torch.testing.assert_close(value.double(), views.mean(0), rtol=0, atol=1e-14)
    assert states[0]["0.running_mean"] != states[1]["0.running_mean"]


@pytest.mark.parametrize(
    ("ways", "options", "commits", "counted"),
    [
        ([], ["--replicas=3", *DILOCO], ["export by 0"], range(3)),
        (["dies in the export 0"], ["--replicas=3", *DILOCO], ["export by 1"], [1, 2]),
        (["own"], ["--replicas=2", *DILOCO], ["export-0 by 0", "export-1 by 1"], range(2)),
        (["early export by 1"], ["--replicas=2", *DILOCO], ["early by 1", "export by 0"], range(2)),
        pytest.param(
            [],
            ["--replicas=2", "--procs-per-node=2", "--set=sharding=true", *DILOCO],
            ["export by 0"],
            range(4),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["all call", "the writer dies", "own folders", "one calls alone", "sharded"],
)
def test_one_replica_exports_the_mean_in_mid_block(tmp_path, ways, options, commits, counted):
    result = run(*launch(tmp_path, ["export", *ways], *options))
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert (tmp_path / "commits").read_text().splitlines() == commits
    name = commits[-1].split()[0]
    assert_is_mean(tmp_path, name, counted)
    assert sorted(p.name for p in (tmp_path / name).iterdir())[1:] == ["model.safetensors"]


def test_a_new_job_replaces_the_export_of_a_longer_one(tmp_path):
    for replicas in (2, 1):
        assert run(*launch(tmp_path, ["export"], f"--replicas={replicas}", *DILOCO)).returncode == 0
    assert (tmp_path / "commits").read_text().splitlines() == ["export by 0"] * 2


@given(*[st.lists(st.integers(1, 3), min_size=1, max_size=5)] * 3)
def test_a_state_is_ahead_of_its_past_and_of_two_forks_at_least_one_is_behind(past, one, other):
    """Each list has the number of replicas in each of some meetings."""

    def standing(name, meetings):
        return Standing("job", len(meetings), sum(meetings), name)

    before, forks = standing("past", past), [standing("a", past + one), standing("b", past + other)]
    assert all(before.is_behind(fork) and not fork.is_behind(before) for fork in forks)
    assert forks[0].is_behind(forks[1]) or forks[1].is_behind(forks[0])
    assert not before._replace(job="another").is_behind(forks[0])
