"""Without the job's key, nobody joins an elastic job, reads its weights or ends it."""

import contextlib
import http.client
import json
import os
import shlex
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
import yaml

import metaopt
from metaopt.cli import main
from metaopt.elastic.lighthouse import Client, Lighthouse
from metaopt.elastic.signed_http import Connection, OtherKey
from metaopt.elastic.transport import PeerLost, Server
from metaopt.options.job_key import JobKey
from tests.elastic.test_jobs import DILOCO
from tests.launch.test_requests import KUBERNETES, dry_run
from tests.support.commands import finish, run, script, start, wait_until
from tests.support.warm import warm

SECRET = "s3cr3t-of-the-job"
KEY, OTHER = JobKey(SECRET), JobKey("another")

# It trains until the file "end" exists, and notes where it met whom.
TRAIN = """
import json, os, pathlib, sys, time, torch, metaopt

folder, cluster = pathlib.Path(sys.argv[1]), metaopt.init()
model, counts = torch.nn.Linear(2, 2), set()
strategy = metaopt.DistributedStrategy.from_env()
model, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters(), 0.1), strategy)
place = {name: os.environ[f"METAOPT_{name}"] for name in ("LIGHTHOUSE", "JOB_KEY")}
(folder / "draft").write_text(json.dumps(place | {"pid": os.getpid()}))
(folder / "draft").replace(folder / "place")
while not cluster.everyone.largest([(folder / "end").exists()])[0]:
    optimizer.minimize(model(torch.ones(2)).square().sum())
    counts.add(optimizer.stats()["replicas"])
    time.sleep(0.01)
cluster.print("replicas", sorted(counts))
"""
ONE_OF_TWO = [*DILOCO, "--set=elastic.timeout=1"]


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("METAOPT_JOB_KEY", raising=False)


def launch(folder, *options):
    folder.mkdir(exist_ok=True)
    words = ["-m", "metaopt", "launch", *options, *warm(script(folder, TRAIN), folder)]
    return sys.executable, *warm(*words)


def assert_strangers_are_refused(folder, address, replicas=1):
    """A second job with the same model and settings, with another key and with none."""
    stranger = launch(folder, f"--replicas={replicas}", f"--lighthouse={address}", *ONE_OF_TWO)
    result = run(*stranger, METAOPT_JOB_KEY="another key")
    assert result.returncode == 1
    assert "METAOPT_JOB_KEY is not that of the job there" in result.stderr
    assert "METAOPT_JOB_KEY is not set" in run(*stranger).stderr
    seat = {"METAOPT_REPLICA": "0", "METAOPT_REPLICAS": "1", "METAOPT_LIGHTHOUSE": address}
    by_hand = run(sys.executable, *warm(folder / "train.py", folder), **seat)
    assert "ClusterError: METAOPT_JOB_KEY is not set" in by_hand.stderr
    assert not (folder / "place").exists()


def assert_goes_on(job, folder):
    wait_until((folder / "place").exists)
    place = json.loads((folder / "place").read_text())
    assert_strangers_are_refused(folder / "second", place["LIGHTHOUSE"])
    commands = [each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])]
    assert not any(place["JOB_KEY"] in word for command in commands for word in command)
    (folder / "end").touch()
    result = finish(job)
    assert (result.returncode, result.stdout) == (0, "replicas [1.0]\n"), result.stderr
    assert place["JOB_KEY"] not in result.stderr
    return place["JOB_KEY"]


def test_a_second_job_on_the_first_ones_lighthouse_is_refused(tmp_path):
    job = start(*launch(tmp_path, "--replicas=1", *ONE_OF_TWO), METAOPT_JOB_KEY="another key")
    assert len(assert_goes_on(job, tmp_path)) == 64


@pytest.mark.slow
def test_so_it_is_under_the_slurm_script(tmp_path):
    """A stand-in for srun runs the step here. The test of the two hosts has the real one."""
    words = ["--via=slurm", "--replicas=1", *ONE_OF_TWO, *warm(script(tmp_path, TRAIN), tmp_path)]
    text = dry_run(*words).replace("port=29510", f"port={free_port()}")
    (tmp_path / "job.sh").write_text(text.replace("0.0.0.0", "127.0.0.1"))
    (tmp_path / "srun").write_text('#!/bin/bash\nshift 3\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "job.sh").write_text(
        (tmp_path / "job.sh").read_text().replace('timeout": 1.0', 'timeout": 20.0')
    )
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURMD_NODENAME": "127.0.0.1"}
    job = start("bash", tmp_path / "job.sh", **variables)
    assert assert_goes_on(job, tmp_path) not in text


@pytest.mark.slow
def test_so_it_is_under_the_kubernetes_manifest(tmp_path):
    """Each container's command runs here, with the variables that its pod would have."""
    words = [*KUBERNETES, "--replicas=1", *DILOCO, *warm(script(tmp_path, TRAIN), tmp_path)]
    text, address = dry_run("--name=train", *words), f"127.0.0.1:{free_port()}"
    objects = {each["kind"]: each for each in yaml.safe_load_all(text)}
    secret = objects["Secret"]

    def start_pod(kind):
        (container,) = objects[kind]["spec"]["template"]["spec"]["containers"]
        variables = {}
        for each in container["env"]:
            source = each.get("valueFrom", {}).get("secretKeyRef")
            assert not source or source["name"] == secret["metadata"]["name"]
            value = secret["stringData"][source["key"]] if source else each.get("value", "0")
            variables[each["name"]] = value.replace("train:29510", address)
        command = [*container["command"], *container.get("args", [])]
        command = [w.replace("0.0.0.0:29510", address) for w in command]
        command = [w.replace("$(JOB_COMPLETION_INDEX)", "0") for w in command]
        return start(sys.executable, *warm("-m", *command), **variables)

    lighthouse = start_pod("Deployment")
    try:
        assert text.count(assert_goes_on(start_pod("Job"), tmp_path)) == 1
    finally:
        lighthouse.terminate()
    assert finish(lighthouse).returncode == 0
    assert secret["stringData"]["key"] not in dry_run("--name=train", *words)


def free_port():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        return server.server_port


@pytest.mark.parametrize("via", ["torchrun", "mpirun", "slurm"])
def test_the_key_is_in_no_command_or_script(tmp_path, monkeypatch, via):
    monkeypatch.setenv("METAOPT_JOB_KEY", SECRET)
    (tmp_path / "hosts").write_text("node0\nnode1\n")
    hosts = [] if via == "slurm" else [f"--hostfile={tmp_path / 'hosts'}"]
    seat = ["--replicas=2", "--replica=1", "--lighthouse=node0:1"]
    text = dry_run(f"--via={via}", *hosts, *seat, "train.py")
    assert SECRET not in text
    assert via == "slurm" or "METAOPT_JOB_KEY" in text  # sbatch passes on all variables.


def test_the_key_reaches_another_host_through_the_input_of_ssh(tmp_path):
    (tmp_path / "hosts").write_text("elsewhere\n")
    ssh = tmp_path / "ssh"
    ssh.write_text(
        f'#!/bin/bash\necho "$@" > {shlex.quote(str(tmp_path))}/words\n'
        'exec env -u METAOPT_JOB_KEY sh -c "${@: -1}"\n'
    )
    ssh.chmod(0o755)
    (tmp_path / "end").touch()
    with contextlib.closing(Lighthouse("127.0.0.1:0", KEY)) as lighthouse:
        seat = ["--replicas=1", "--replica=0", f"--lighthouse=127.0.0.1:{lighthouse.port}"]
        hosts = [f"--hostfile={tmp_path / 'hosts'}", f"--ssh={ssh}"]
        result = run(*launch(tmp_path, *seat, *hosts, *DILOCO), METAOPT_JOB_KEY=SECRET)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "place").read_text())["JOB_KEY"] == SECRET
    assert SECRET not in (tmp_path / "words").read_text()


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["lighthouse", "127.0.0.1:0"], "METAOPT_JOB_KEY is not set"),
        (["launch", "--env=METAOPT_JOB_KEY=x", "--dry-run", "train.py"], "--env would show"),
        (
            ["launch", "--dry-run", *KUBERNETES, "--replicas=2", "--lighthouse=a:1", "train.py"],
            "METAOPT_JOB_KEY is not set",
        ),
    ],
)
def test_commands_that_lack_the_key_or_would_show_it(capsys, words, problem):
    assert main(words)
    assert problem in capsys.readouterr().err


@pytest.fixture
def lighthouse():
    with contextlib.closing(Lighthouse("127.0.0.1:0", KEY, dead_after=0.5)) as server:
        yield server


@pytest.fixture
def replica():
    with contextlib.closing(Server("127.0.0.1:1", KEY, silence=1)) as server:
        server.post("setup", [memoryview(b'"weights"')])
        yield server


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("path", ["/", "/setup", "/quorum", "/status", "/replica/0/kill"])
def test_a_request_with_no_signature_gets_nothing(lighthouse, replica, method, path):
    for server in (lighthouse, replica):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            assert response.status == 403
            assert b"weights" not in response.read()


def test_a_replica_answers_only_requests_that_were_signed_for_it_with_its_key(replica):
    assert replica.read_json(replica.name, "setup") == "weights"
    for key, name in [(OTHER, replica.name), (KEY, "127.0.0.1:1"), (KEY, "lighthouse")]:
        connection = Connection(replica.name, key, name)
        with contextlib.closing(connection), pytest.raises(OtherKey):
            connection.request("setup", b"", 1)


def test_what_answers_on_a_dead_replicas_port_is_not_believed(replica):
    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response_only(200)
            self.send_header("Metaopt-Signature", self.headers["Metaopt-Signature"])
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.wfile.write(b"\1\1\1\1")

    with HTTPServer(("127.0.0.1", 0), Echo) as other:
        threading.Thread(target=other.handle_request).start()
        room = bytearray(4)
        with pytest.raises(PeerLost, match="not signed"):
            replica.fetch(f"127.0.0.1:{other.server_port}", "x/sums", [memoryview(room)], 1)
    assert not any(room)


def test_torchfts_own_port_is_on_loopback_and_its_unsigned_reports_reach_nobody(lighthouse):
    from torchft.coordination import LighthouseClient

    port = int(lighthouse._torchft.address().rpartition(":")[2])
    sockets = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets if each.laddr.port == port} == {"127.0.0.1"}

    address, second = f"127.0.0.1:{lighthouse.port}", timedelta(seconds=5)
    with contextlib.closing(Client(address, KEY, "ours", 5)) as client:
        local, quorums = LighthouseClient(f"http://127.0.0.1:{port}", second), []
        local.heartbeat("local", second)
        data = {"report": '{"windows": 99}', "signature": "0"}
        thread = threading.Thread(
            target=lambda: quorums.append(local.quorum("local", second, data=data))
        )
        thread.start()
        assert client.quorum({"windows": 1}, 5) == [{"windows": 1}]
        thread.join()
    assert len(quorums[0].participants) == 2
    with pytest.raises(metaopt.ClusterError, match="refuses this replica"):
        Client(address, OTHER, "theirs", 5)
