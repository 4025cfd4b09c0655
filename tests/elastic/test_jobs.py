"""Elastic jobs as users start them, with replicas that die."""

import json
import signal
import sys

import kubernetes_validate
import psutil
import pytest
import yaml

from tests.elastic.faults import fault_run
from tests.launch.test_requests import KUBERNETES, dry_run
from tests.support import hosts
from tests.support import slurm as slurm_rig
from tests.support.commands import finish, run, script, start, wait_until
from tests.support.warm import warm

needs_hosts = pytest.mark.skipif(bool(hosts.why_unavailable()), reason=str(hosts.why_unavailable()))

# The loop of the manual. The replica in VICTIM dies once. The others go on to their next
# checkpoint, and then let it come back before they finish, however slowly it starts.
TRAIN = """
import json, os, pathlib, signal, sys, time, torch, metaopt

def wait_for(name):
    while not (folder / name).exists():
        time.sleep(0.05)

cluster, folder = metaopt.init(), pathlib.Path(sys.argv[1])
torch.manual_seed(os.getpid())
(folder / "pid").write_text(str(os.getpid()))
model, data = torch.nn.Linear(1, 4), torch.arange(49.0)[:, None]
sampler = cluster.sampler(data, shuffle=False)
loader = torch.utils.data.DataLoader(data, 2, sampler=sampler)
if (folder / "died").exists():
    wait_for("went on")
    (folder / "ready").touch()
strategy = metaopt.DistributedStrategy.from_env()
model, optimizer = metaopt.compose(model, torch.optim.Adam(model.parameters()), strategy)
scheduler = optimizer.wrap_scheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
checkpoints, replica = metaopt.Checkpoints(folder / "run"), optimizer.topology.rank("replica")
extra = checkpoints.resume(model, optimizer)
seen, is_victim = [optimizer.windows], os.environ.get("VICTIM") == str(replica)
if is_victim and (folder / "died").exists():
    is_victim = (folder / "back").touch()
try:
    for epoch in range(sampler.epoch, int(sys.argv[2])):
        for x in cluster.iterate(loader):
            optimizer.minimize(model(x).square().mean(), len(x))
            scheduler.step()
            seen += [] if cluster.replaying else [[epoch, x.flatten().tolist()]]
            if optimizer.windows % 4 == 0:
                checkpoints.save(model, optimizer, {"by": replica})
            if is_victim and optimizer.windows == 5:
                (folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if "VICTIM" in os.environ and optimizer.windows >= 8 and not (folder / "back").exists():
                (folder / "went on").touch()
                wait_for("ready")
                time.sleep(0.5)
    optimizer.synchronize()
except metaopt.ClusterError:
    checkpoints.save(model, optimizer, {"by": "the error"})
    raise
weights = metaopt.full_state_dict(model)["weight"].tolist()
ending = [optimizer.windows, optimizer.stats()["replicas"], scheduler.get_last_lr(), weights]
(folder / f"rank-{cluster.data_rank}").write_text(json.dumps([ending, extra, seen]))
"""
DILOCO = ["--set=elastic=true", "--set=diloco=true", "--set=diloco.inner_steps=2"]


def launch(folder, epochs, *options):
    words = ["-m", "metaopt", "launch", *options, *warm(script(folder, TRAIN), folder, epochs)]
    return sys.executable, *warm(*words)


def endings_in(folder):
    endings = [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*"))]
    for path in folder.glob("rank-*"):
        path.unlink()
    assert all(each[0] == endings[0][0] for each in endings), endings
    return endings


def test_a_dead_replica_joins_again_and_the_job_restarts_at_another_size(tmp_path):
    options = ["--replicas=3", "--max-restarts=1", "--env=VICTIM=0", *DILOCO]
    result = run(*launch(tmp_path, 6, *options))
    assert result.returncode == 0, result.stderr
    assert result.stderr == "Replica 0 ended with status 137, and starts again.\n"
    (ending, extra, (joined_at, *seen)), *others = endings_in(tmp_path)
    assert ending[:3] == [54, 3, [pytest.approx(1e-3 * 0.9**54)]]  # Each epoch has 9 windows.
    assert (extra, [other[2][0] for other in others]) == ({"by": 1}, [0, 0])
    share = list(range(0, 49, 3))
    batches = [[epoch, share[i : i + 2]] for epoch in range(6) for i in range(0, 17, 2)]
    assert 6 < joined_at < 54
    assert seen == batches[joined_at:]

    result = run(*launch(tmp_path, 7, "--replicas=2", *DILOCO))
    assert (result.returncode, result.stderr) == (0, "")
    endings = endings_in(tmp_path)
    assert [(extra, seen[0]) for _, extra, seen in endings] == [({"by": 0}, 52)] * 2
    rest = [x for *_, seen in endings for epoch, batch in seen[1:] if epoch == 5 for x in batch]
    assert sorted(rest) == list(range(42, 49))


@pytest.mark.slow
def test_sharded_replicas_whose_gradients_meet(tmp_path):
    options = ["--replicas=2", "--procs-per-node=2", "--max-restarts=1", "--env=VICTIM=1"]
    strategy = ["--set=elastic=true", "--set=sharding=true", "--set=sharding.stage=3"]
    result = run(*launch(tmp_path, 12, *options, *strategy))
    assert result.returncode == 0, result.stderr
    endings = endings_in(tmp_path)
    assert endings[0][0][:2] == [84, 2]
    assert [seen[0] > 5 for *_, seen in endings] == [False, False, True, True]


def test_with_the_lighthouse_gone_a_checkpoint_can_still_be_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("METAOPT_JOB_KEY", "a key")
    lighthouse = start(sys.executable, *warm("-m", "metaopt", "lighthouse", "127.0.0.1:0"))
    port = lighthouse.stderr.readline().split()[-1].rstrip(".")
    options = ["--replicas=1", "--replica=0", f"--lighthouse=127.0.0.1:{port}", *DILOCO]
    job = start(*launch(tmp_path, 10**6, *options, "--set=elastic.timeout=2"))
    wait_until(lambda: list(tmp_path.glob("run/checkpoint-*/*.json")))
    replica = psutil.Process(int((tmp_path / "pid").read_text()))
    ports = [each.laddr for each in replica.net_connections() if each.status == "LISTEN"]
    assert {address.ip for address in ports} == {"127.0.0.1"}
    lighthouse.send_signal(signal.SIGTERM)
    assert finish(lighthouse).returncode == 0
    result = finish(job)
    assert result.returncode == 1
    assert f"The lighthouse at 127.0.0.1:{port} has not answered for 2 seconds" in result.stderr
    assert run(*launch(tmp_path, 0, "--replicas=1", *DILOCO)).returncode == 0
    assert endings_in(tmp_path)[0][1] == {"by": "the error"}


def test_replicas_without_the_toggle_do_not_train_apart(tmp_path):
    result = run(*launch(tmp_path, 1, "--replicas=2"))
    assert result.returncode == 1
    assert result.stderr.count("would train by itself without elastic") == 2


@pytest.mark.slow
@needs_hosts
@pytest.mark.parametrize(("form", "ranks"), [("plain", 1), ("streaming", 2)])
def test_kills_freezes_cut_links_and_stalls(form, ranks):
    counts = fault_run(faults=10, ranks=ranks, form=form)
    assert all(counts[kind] for kind in ("kill", "freeze", "cut", "stall", "states taken"))
    assert min(counts["checkpoints seen"], counts["exports seen"]) > 3


@pytest.mark.slow
@needs_hosts
@pytest.mark.skipif(bool(slurm_rig.why_unavailable()), reason=str(slurm_rig.why_unavailable()))
def test_under_slurm_on_hosts_that_resolve_their_own_names_to_loopback(tmp_path):
    with hosts.TwoHosts(names_on_loopback=True) as two:
        slurm = slurm_rig.Slurm(two, tmp_path)
        options = ["--via=slurm", "--replicas=2", "--max-restarts=1", "--env=VICTIM=1", *DILOCO]
        options += [f"--option=--output={tmp_path}/out"]
        result = run(*slurm.command(*launch(tmp_path, 5, *options)))
    assert result.returncode == 0, (tmp_path / "out").read_text()
    assert [seen[0] > 5 for *_, seen in endings_in(tmp_path)] == [False, True]


def test_the_manifest_has_a_job_for_each_replica_and_a_lighthouse():
    manifest = dry_run(*KUBERNETES, "--replicas=2", "--nodes=3", "train.py")
    objects = list(yaml.safe_load_all(manifest))
    for each in objects:
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
    kinds = [(each["kind"], each["metadata"]["name"]) for each in objects]
    assert kinds[3:] == [
        ("Job", "train-1"),
        ("Service", "train"),
        ("Deployment", "train"),
        ("Secret", "train"),
    ]
    variables = objects[3]["spec"]["template"]["spec"]["containers"][0]["env"]
    assert [each["value"] for each in variables[-3:]] == ["1", "2", "train:29510"]
