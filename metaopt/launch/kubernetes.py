"""A Kubernetes indexed Job with a torchrun in each pod, and the Service that names its pods."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
from dataclasses import replace
from typing import Any

import yaml

from metaopt.errors import ClusterError
from metaopt.launch.job import LaunchSpec
from metaopt.launch.supervision import GRACE_SECONDS, ask, find_program, follow, noting_signals
from metaopt.launch.torchrun import DEFAULT_PORT
from metaopt.options import job_key

DEFAULT_RESTARTS = 3
_IMAGES_GROUP = 1001

# A Service's name, with room left for a pod's index.
_NAME = re.compile(r"[a-z]([a-z0-9-]{0,54}[a-z0-9])?")
_VOLUME = re.compile(r"([a-z0-9][a-z0-9.-]*):(/[^:]*)")


def describe(job: LaunchSpec) -> str:
    objects = [each for part in _parts(job) for each in _objects(part, _key_variables(job))]
    if job.replicas and not job.lighthouse:
        objects += _lighthouse(job)
    if _key_variables(job):
        objects += [_secret(job)]
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1 << 20).rstrip()


def _parts(job: LaunchSpec) -> list[LaunchSpec]:
    """Each replica is a Job of its own, so that its pods fail and start again by themselves."""
    address = job.lighthouse or f"{job.name}:{job.lighthouse_port}"
    return [
        replace(job, name=f"{job.name}-{n}", environment=job.replica_environment(n, address))
        for n in range(job.replicas or 0)
    ] or [job]


def _secret(job: LaunchSpec) -> dict[str, Any]:
    key = job_key.key_in(os.environ) if job.lighthouse else job_key.new_key()
    metadata = {"name": job.name}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"key": key}}


def _key_variables(job: LaunchSpec) -> list[dict[str, Any]]:
    source = {"secretKeyRef": {"name": job.name, "key": "key"}}
    return [{"name": job_key.VARIABLE, "valueFrom": source}] * bool(job.replicas or job.lighthouse)


def _lighthouse(job: LaunchSpec) -> list[dict[str, Any]]:
    labels = {"app.kubernetes.io/name": "metaopt", "app.kubernetes.io/instance": job.name}
    container = {
        "name": "lighthouse",
        "image": job.image,
        "command": ["metaopt", "lighthouse", f"0.0.0.0:{job.lighthouse_port}"],
        "env": _key_variables(job),
        "resources": {"requests": {"cpu": "1", "memory": "1Gi"}},
    }
    deployment = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # Two at once would make two jobs.
        "selector": {"matchLabels": dict(labels)},
        "template": {"metadata": {"labels": dict(labels)}, "spec": {"containers": [container]}},
    }
    service = {"selector": labels, "ports": [{"port": job.lighthouse_port}]}
    return [
        {"apiVersion": version, "kind": kind, "metadata": {"name": job.name}, "spec": spec}
        for version, kind, spec in [
            ("v1", "Service", service),
            ("apps/v1", "Deployment", deployment),
        ]
    ]


def _objects(job: LaunchSpec, variables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not _NAME.fullmatch(job.name):
        raise ClusterError(
            f"Kubernetes can't take the name {job.name!r}. Give a --name of up to 56 lower-case "
            "letters, digits and dashes that starts with a letter."
        )
    if not job.image or not re.fullmatch(r"\w[\w./:@-]*", job.image, re.ASCII):
        found = f", but got {job.image!r}" if job.image else ""
        raise ClusterError(f"--via kubernetes needs the --image that holds your script{found}.")
    labels = {"app.kubernetes.io/name": "metaopt", "app.kubernetes.io/instance": job.name}
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": job.name},
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": dict(labels)},
    }
    restarts = DEFAULT_RESTARTS if job.max_restarts is None else job.max_restarts
    evicted = {
        "action": "Ignore",
        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
    }
    stopped = {
        "action": "Ignore",
        "onExitCodes": {"operator": "In", "values": [128 + signal.SIGTERM]},
    }
    batch = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": job.name},
        "spec": {
            "completionMode": "Indexed",
            "completions": job.nodes,
            "parallelism": job.nodes,
            "backoffLimit": restarts * job.nodes,  # One pod's failure is that of all.
            "podFailurePolicy": {"rules": [evicted, stopped]},
            "template": {"metadata": {"labels": labels}, "spec": _pod(job, variables)},
        },
    }
    return [service, batch]


def run(job: LaunchSpec) -> int:
    manifest = describe(job)
    kubectl = [find_program("kubectl", "Install it, or save what --dry-run prints."), *job.options]

    names = [part.name for part in _parts(job)]

    def status_of(name: str) -> int | None:
        try:
            record = json.loads(ask([*kubectl, "get", "job", name, "--output=json"]))
        except ClusterError as error:
            if "NotFound" in str(error):
                raise
            return None  # An API server that is out of reach says nothing about the job.
        conditions = record.get("status", {}).get("conditions") or []
        states = {each["type"] for each in conditions if each["status"] == "True"}
        return 0 if "Complete" in states else 1 if "Failed" in states else None

    def poll() -> int | None:
        if signals:
            return 128 + signals[0]
        statuses = set(map(status_of, names))
        return None if None in statuses else int(0 not in statuses)

    with noting_signals() as signals:
        ask([*kubectl, "create", "--filename=-"], manifest)
        print(f"Created the Job. To watch it: kubectl logs -f job/{names[0]}", file=sys.stderr)
        if job.detach:
            return 0
        status = follow(poll, lambda _: None, signals, longest_pause=5)
        objects = [f"{kind}/{name}" for name in names if signals for kind in ("job", "service")]
        if job.replicas and not job.lighthouse:
            objects += [f"deployment/{job.name}", f"service/{job.name}"]
        if _key_variables(job):
            objects += [f"secret/{job.name}"]
        if objects:
            ask([*kubectl, "delete", "--cascade=foreground", "--ignore-not-found", *objects])
    return status


def _pod(job: LaunchSpec, variables: list[dict[str, Any]]) -> dict[str, Any]:
    index = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
    container: dict[str, Any] = {
        "name": "train",
        "image": job.image,
        "command": ["metaopt", "launch"],
        "args": [
            f"--name={job.name}",
            f"--nodes={job.nodes}",
            f"--procs-per-node={job.procs_per_node}",
            "--node-rank=$(JOB_COMPLETION_INDEX)",
            f"--master-addr={job.name}-0.{job.name}",
            f"--master-port={job.master_port or DEFAULT_PORT}",
            *map(_literal, job.script_words),
        ],
        "env": [
            {"name": "JOB_COMPLETION_INDEX", "valueFrom": {"fieldRef": index}},
            *variables,
            *({"name": name, "value": _literal(value)} for name, value in job.environment.items()),
        ],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    procs = job.procs_per_node
    # A pod that requests nothing is the first to be starved or evicted.
    container["resources"] = {"requests": {"cpu": str(job.cpus * procs), "memory": f"{procs}Gi"}}
    if job.gpus:
        container["resources"]["limits"] = {"nvidia.com/gpu": str(procs)}
    # The default of 64 MB is too little for NCCL and for a DataLoader's workers.
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    for number, volume in enumerate(job.volumes):
        if not (parts := _VOLUME.fullmatch(_unicode(volume))):
            raise ClusterError(f"--volume takes CLAIM:/PATH, but got {volume!r}.")
        name = f"claim-{number}"
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": parts[1]}})
        container["volumeMounts"].append({"name": name, "mountPath": parts[2]})
    return {
        "subdomain": job.name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": int(2 * GRACE_SECONDS),
        # A new volume belongs to root. The policy spares later starts a walk over its files.
        "securityContext": {"fsGroup": _IMAGES_GROUP, "fsGroupChangePolicy": "OnRootMismatch"},
        "containers": [container],
        "volumes": volumes,
    }


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in arguments and variables, and reads `$$` as `$`."""
    return _unicode(text).replace("$", "$$")


def _unicode(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise ClusterError(f"A manifest holds only Unicode text, but got {text!r}.")
    return text


class _Dumper(yaml.SafeDumper):
    """Kubernetes reads more bare words as numbers or booleans than PyYAML does: `1e-5`, `y`."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        bare = re.fullmatch(r"([A-Za-z/][\w/]|--\w)[\w./=-]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
