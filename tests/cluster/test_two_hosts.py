"""Jobs across two hosts, each of which resolves its own name to loopback."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tests.cluster.test_jobs import WHO as WHO_ALONE
from tests.cluster.test_preemption import TRAIN, assert_saved
from tests.launch.awkward import ECHO, WORDS
from tests.support import hosts as rig
from tests.support import slurm as slurm_rig
from tests.support.commands import (
    ROOT,
    finish,
    needs_mpirun,
    output_of,
    run,
    script,
    start,
    wait_until,
)
from tests.support.warm import warm

STRATEGY = ["--strategy", "all_five", "--set", "amp=false"]
BY_HOST = [*STRATEGY, "--set", "bmuf.replica_size=node"]

# The digits example, which then prints a digest of its weights. While the file "hold" exists, it
# dawdles in its second epoch, so that a test has time to interrupt it.
DIGITS = f"""
import hashlib, os, sys, time, metaopt
sys.path.insert(0, {str(ROOT / "examples")!r})
import digits
cluster = metaopt.init(timeout=float(os.environ.get("TIMEOUT", 60)))
compose, step, models = metaopt.compose, metaopt.ComposedOptimizer.step, []

def compose_and_keep(model, *others):
    models.append(model)
    return compose(model, *others)

def dawdle(optimizer):
    if optimizer.windows >= 14 and os.path.exists("hold"):
        open("held", "w").close()
        time.sleep(0.5)
    step(optimizer)

metaopt.compose, metaopt.ComposedOptimizer.step = compose_and_keep, dawdle
try:
    digits.main()
except metaopt.ClusterError as error:
    with open(f"lost-{{cluster.rank}}", "w") as file:
        file.write(str(error))
    raise
weights = b"".join(p.detach().numpy().tobytes() for p in models[0].parameters())
cluster.print("weights", hashlib.sha256(weights).hexdigest(), "on", *cluster.hosts)
"""

WHO = """
import os, metaopt, torch
c = metaopt.init(timeout=60)
strategy = metaopt.DistributedStrategy(bmuf=True, bmuf_configs={"replica_size": "node"})
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
_, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters(), lr=1), strategy)
optimizer.minimize(-c.rank * model.weight.sum())
mates = c.gather(model.weight.detach().flatten()).tolist()
c.print(c.launcher, *c.hosts, mates, os.environ["GLOO_SOCKET_IFNAME"])
"""


def launch(*words):
    return [sys.executable, *warm("-m", "metaopt", "launch", *words)]


def digits(folder, *arguments):
    return warm(script(folder, DIGITS), "--epochs", 3, *arguments)


def result(out):
    """The accuracy and the digest, and then the ranks' hosts."""
    found = re.findall(r"(?s).*held-out accuracy: (\S+%).*weights (\w+) on ([^\n]*)", out)
    assert found, out
    return found[0][:2], found[0][2]


@pytest.fixture(scope="module", autouse=True)
def _needs_namespaces():
    if reason := rig.why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def hosts():
    with rig.TwoHosts(names_on_loopback=True) as hosts:
        # Docker's bridge has one address on every machine, so it leads nowhere.
        for host in hosts.names:
            hosts.ip(host, "link", "add", "docker0", "type", "veth", "peer", "name", "inside")
            hosts.ip(host, "address", "add", "172.17.0.1/16", "dev", "docker0")
            hosts.ip(host, "link", "set", "docker0", "up")
        yield hosts


@pytest.fixture
def listed(hosts, tmp_path):
    """The options that send two ranks to each host."""
    (tmp_path / "hostfile").write_text("node0 slots=2\nnode1:2\n")
    return ["--hostfile", tmp_path / "hostfile", "--ssh", hosts.remote_shell]


@pytest.fixture(scope="module")
def on_one_machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-machine")
    out = output_of(*launch(*STRATEGY, "--procs-per-node", 4, *digits(folder)), cwd=folder)
    assert "left out" not in out
    assert {"sharding", "bmuf"} <= set(out.split())
    return result(out)[0]


@pytest.mark.slow
@pytest.mark.parametrize("via", ["torchrun", pytest.param("mpirun", marks=needs_mpirun)])
def test_digits_gives_the_one_machine_result(hosts, listed, tmp_path, on_one_machine, via):
    command = launch("--via", via, *listed, *BY_HOST, *digits(tmp_path))
    out = output_of(*hosts.command("node0", *command), cwd=tmp_path)
    assert result(out) == (on_one_machine, "node0 node0 node1 node1")
    # 33 windows, each with 38 kB of gradients: only every fourth may cross the link, both ways.
    assert 8 * 2 * 38_000 < hosts.bytes_sent() < 33 * 2 * 38_000
    wait_until(lambda: not hosts.processes(), limit=5)


@needs_mpirun
def test_replicas_follow_the_hosts_when_ranks_are_dealt_in_turn(hosts, tmp_path):
    (tmp_path / "hostfile").write_text("node1 slots=2\nnode0 slots=2\n")
    options = ["--via=mpirun", "--hostfile=hostfile", f"--ssh={hosts.remote_shell}"]
    command = launch(*options, "--option=--rank-by", "--option=node", *warm(script(tmp_path, WHO)))
    out = output_of(*hosts.command("node1", *command), cwd=tmp_path)
    assert out == "mpirun node1 node0 node1 node0 [1.0, 2.0, 1.0, 2.0] link0\n"


def test_pods_of_an_indexed_job_meet_with_no_torchrun(hosts, tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    command = [sys.executable, *warm(script(tmp_path, WHO))]
    pods = [
        start(*hosts.command(host, *command), JOB_COMPLETION_INDEX=host[-1], **job)
        for host in hosts.names
    ]
    assert [finish(pod).stdout for pod in pods] == ["kubernetes node0 node1 [0.0, 1.0] link0\n", ""]


@pytest.mark.slow
def test_a_cut_link_ends_every_rank_in_time_and_the_job_resumes(hosts, tmp_path, on_one_machine):
    def start_nodes(**variables):
        shared = [*BY_HOST, "--nodes=2", "--procs-per-node=2", "--master-addr=node0"]
        training = digits(tmp_path, "--checkpoints", "saved")
        commands = {h: launch(*shared, f"--node-rank={h[-1]}", *training) for h in hosts.names}
        return [
            start(*hosts.command(h, *c), cwd=tmp_path, **variables) for h, c in commands.items()
        ]

    (tmp_path / "hold").touch()
    nodes, timeout = start_nodes(TIMEOUT="10"), 10
    wait_until(lambda: (tmp_path / "held").exists() and any(tmp_path.glob("saved/*/manifest.json")))
    hosts.cut()
    cut_at = time.time()
    assert [finish(node, limit=40).returncode for node in nodes] == [1, 1]
    for rank in range(4):
        lost = tmp_path / f"lost-{rank}"
        assert lost.read_text().startswith("Lost contact")
        assert lost.stat().st_mtime - cut_at < timeout + 1  # A rank may have been dawdling.
    assert "Dead or frozen: rank 2, rank 3" in (tmp_path / "lost-0").read_text()
    assert "network between here and there is down" in (tmp_path / "lost-3").read_text()
    assert not hosts.processes()

    hosts.mend()
    (tmp_path / "hold").unlink()
    out, _ = (finish(node).stdout for node in start_nodes())
    assert "resuming after 11 windows" in out
    assert result(out)[0] == on_one_machine


def test_words_and_signals_reach_the_ranks_over_ssh(hosts, tmp_path):
    (folder := tmp_path / "it's $(a) folder\n").mkdir()
    (folder / "hostfile").write_text("node1\n")
    options = ["--hostfile=hostfile", f"--ssh={hosts.remote_shell}", "--env=THEN=wait"]
    job = start(
        *hosts.command("node0", *launch(*options, script(folder, ECHO), *WORDS)), cwd=folder
    )
    assert json.loads(job.stdout.readline())["arguments"] == WORDS
    job.send_signal(signal.SIGUSR1)
    ended = finish(job)
    assert (ended.returncode, ended.stdout) == (128 + signal.SIGUSR1, "SIGUSR1\n")
    assert not hosts.processes()


def test_the_doctor_measures_the_link_and_compares_the_hosts(hosts, tmp_path):
    hosts.limit_rate("200mbit")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    command = [sys.executable, *warm("-m", "metaopt", "doctor", "--shared", ".")]
    ranks = []
    for host, strategy in zip(hosts.names, ["lars", "sharded"], strict=True):
        (tmp_path / host).mkdir()
        own = {"RANK": host[-1], "METAOPT_STRATEGY": strategy, "cwd": tmp_path / host}
        ranks.append(start(*hosts.command(host, *command), **job, **own))
    first, second = map(finish, ranks)
    assert (first.returncode, second.returncode, second.stdout) == (1, 1, "")
    assert "node1, which resolves to 127.0.1.1" in first.stdout
    assert (
        0 < int(re.search(r"node1 +latency \S+ ms, bandwidth (\d+) Mbit/s", first.stdout)[1]) < 220
    )
    problems = re.findall(r"Problem: (.*)\nRemedy: +\S", first.stdout)
    assert "The link from rank 0 to rank 1 on node1 is slow." in problems
    assert "Rank 0 does not share . with node1." in problems
    assert any(
        each.startswith("The ranks differ in strategy: rank 0 on node0") for each in problems
    )
    assert not list(tmp_path.glob("node?/.*"))


def test_the_doctor_says_which_host_does_not_answer(hosts):
    job = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    command = [sys.executable, *warm("-m", "metaopt", "doctor", "--timeout", 0.5)]
    ended = run(*hosts.command("node1", *command), **job)
    assert ended.returncode == 1
    assert "Problem: Rank 1 can't join the job: node0 does not answer" in ended.stdout


@pytest.mark.skipif(bool(slurm_rig.why_unavailable()), reason=str(slurm_rig.why_unavailable()))
class TestSlurm:
    @pytest.fixture
    def slurm(self, hosts, tmp_path_factory):
        return slurm_rig.Slurm(hosts, tmp_path_factory.mktemp("slurm"))

    @pytest.mark.slow
    def test_a_pre_empted_job_is_requeued_and_resumes(self, slurm, tmp_path, on_one_machine):
        (tmp_path / "hold").touch()
        options = ["--via=slurm", "--nodes=2", "--procs-per-node=2", *BY_HOST]
        command = launch(*options, *digits(tmp_path, "--checkpoints", "saved"))
        job = start(*slurm.command(*command), cwd=tmp_path)
        wait_until((tmp_path / "held").exists)
        slurm.ask("sbatch", "--partition=urgent", "--nodes=2", "--wrap=rm hold", cwd=tmp_path)
        wait_until(lambda: not (tmp_path / "hold").exists())
        time.sleep(2)  # A node refuses a job in the second in which it ended that job's last run.
        slurm.ask("scontrol", "update", "job=1", "StartTime=now")  # or Slurm waits two minutes
        assert finish(job).returncode == 0
        assert slurm.field(1, "Restarts") == "1"
        out = (tmp_path / "slurm-1.out").read_text()
        saved = re.search(r"stopped and saved after (\d+) windows", out)[1]
        assert f"resuming after {saved} windows" in out
        assert result(out) == (on_one_machine, "node0 node0 node1 node1")

    @pytest.mark.slow
    def test_a_cancelled_step_saves_though_its_loader_has_workers(self, slurm, tmp_path):
        # Not warm, since Slurm signals the processes that descend from a task.
        srun = ["srun", "--nodes=2", sys.executable, script(tmp_path, TRAIN)]
        job = start(*slurm.command(*srun), cwd=tmp_path)
        wait_until((tmp_path / "ready").exists)
        slurm.ask("scancel", "--signal=TERM", "1.0")
        assert finish(job).returncode == 0  # The batch script requeues only after this status.
        assert_saved(tmp_path, 2)

    @pytest.mark.slow
    def test_an_interactive_shell_is_no_rank_but_its_steps_are(self, slurm, tmp_path):
        who = shlex.join([sys.executable, *warm(script(tmp_path, WHO_ALONE))])
        typed = f"{who} > alone; srun --overlap {who} > step; exit\n"
        controller, terminal = os.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        command = slurm.command("srun", "--ntasks=2", "--pty", "bash", "--norc")
        with open(controller, "wb", buffering=0) as keyboard, open(terminal):
            shell = subprocess.Popen(command, cwd=tmp_path, **streams)
            keyboard.write(typed.encode())
            assert shell.wait(60) == 0
        assert (tmp_path / "alone").read_text() == "python 1 1 0.0 []\n"
        assert (tmp_path / "step").read_text() == "srun 2 2 0.5 []\n"

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("procs", "expected"),
        [
            (1, "srun node0 node1 [0.0, 1.0]"),
            (2, "torchrun node0 node0 node1 node1 [0.5, 0.5, 2.5, 2.5]"),
        ],
    )
    def test_copies_of_metaopt_launch_make_one_job(self, slurm, tmp_path, procs, expected):
        command = launch(f"--procs-per-node={procs}", *warm(script(tmp_path, WHO)))
        assert slurm.ask("srun", "--nodes=2", *command, WORLD_SIZE="2") == f"{expected} link0"

    def test_words_and_the_exit_status_survive_sbatch_and_srun(self, slurm, tmp_path):
        command = launch("--via=slurm", "--env=THEN=7", script(tmp_path, ECHO), *WORDS)
        assert run(*slurm.command(*command), cwd=tmp_path).returncode == 7
        line = (tmp_path / "slurm-1.out").read_text().splitlines()[0]
        assert json.loads(line)["arguments"] == WORDS

    @pytest.mark.slow
    def test_the_ready_script_requeues_near_its_time_limit(self, slurm, tmp_path):
        words = [word for word in WORDS if word != ":"]  # which is sbatch's own
        submit = ["sbatch", ROOT / "launch/slurm.sh", script(tmp_path, ECHO), *words]
        slurm.ask(*submit, cwd=tmp_path, THEN="wait")
        out = tmp_path / "slurm-1.out"
        wait_until(lambda: out.exists() and out.read_text().endswith("\n"))
        slurm.ask("scancel", "--batch", "--signal=USR1", 1)  # as Slurm itself does then
        wait_until(lambda: slurm.field(1, "JobState") == "PENDING")
        told, stopped, *_ = out.read_text().splitlines()
        assert (json.loads(told)["arguments"], stopped) == (words, "SIGUSR1")
