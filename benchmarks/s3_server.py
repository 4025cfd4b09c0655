"""A real S3 server on loopback, for the fault run and the tests: SeaweedFS.

Its program, `weed`, is taken from the PATH, or else from where `.ci/run` installs it.
"""

import contextlib
import json
import os
import shutil
import socket
import time
from pathlib import Path

import psutil

_INSTALLED = Path(__file__).parents[1] / ".venv/seaweedfs/bin"
WEED = shutil.which("weed") or shutil.which("weed", path=_INSTALLED)
MISSING = "needs SeaweedFS: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs"
BUCKET = "bucket"

_KEY, _SECRET = "made-up-key", "made-up-secret"
_PARTS = ("master", "volume", "filer", "s3")
_START_SECONDS = 120


def environment(port: int) -> dict[str, str]:
    """With these, a client finds a server on that port, and looks for keys nowhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


class S3Server:
    """Has one bucket. It keeps its ports and its data when it is stopped and started."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.environment = environment(self._ports["s3.port"])

    def __enter__(self) -> "S3Server":
        self._folder.mkdir(parents=True, exist_ok=True)
        keys = [{"accessKey": _KEY, "secretKey": _SECRET}]
        user = {"name": "user", "credentials": keys, "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        for part in _PARTS:  # No option moves these into its folder.
            port = self._ports[f"{part}.port.grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def start(self) -> None:
        options = {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            **self._ports,
            "s3.port.iceberg": 0,
            "s3.config": "s3.json",
            "s3.localSocket": "s3.socket",
            "filer.localSocket": "filer.socket",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
        }
        command = [WEED, "server", "-s3", *(f"-{key}={value}" for key, value in options.items())]
        with (self._folder / "log").open("a") as log:
            self.process = psutil.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        try:
            self._wait_until_it_stores()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """As a crash would."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()

    def _wait_until_it_stores(self) -> None:
        import botocore.config
        import botocore.exceptions
        import botocore.session

        client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=_KEY,
            aws_secret_access_key=_SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        errors = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(*errors):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"?")
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()}")


def _free_ports(count: int) -> list[int]:
    """Below those that the system hands out, so that none is taken while the server is stopped."""
    ports, port = [], 10_000 + os.getpid() * count % 20_000
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := port + 1))
            ports.append(port)
    return ports
