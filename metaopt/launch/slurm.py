"""A batch job under Slurm, with one task for each rank."""

from __future__ import annotations

import os
import re
import shlex
import signal
import sys

from metaopt.errors import ClusterError
from metaopt.launch.job import LaunchSpec, new_key_line
from metaopt.launch.supervision import ask, find_program, follow, noting_signals

_REQUEUE_OPTIONS = ("--requeue", "--open-mode=append", "--signal=B:USR1@120")
_CPU_OPTIONS = ("--cpus-per", "--exclusive")

_BODY = """\
# Some versions of srun don't take this number from the job.
((${SLURM_CPUS_PER_TASK:-1} > 1)) && export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# As one word, because srun takes a lone ":" for its own.
srun --kill-on-bad-exit bash -c "exec $(printf '%q ' "${command[@]}")" &
step=$! saving='' preempted=''
trap 'saving=1; kill -USR1 "$step"' USR1 # The time limit is near.
trap 'saving=' TERM # Cancelled, or requeued by Slurm. The ranks get it too, and need time.
while :; do # A signal ends the wait, but not the step.
  wait "$step"
  status=$?
  kill -0 "$step" 2>/dev/null || break
done
# A job that ends by itself in a pre-emption's grace time would count as finished.
[[ $(squeue -h -j "$SLURM_JOB_ID" -O PreemptTime) == [0-9]* ]] && preempted=1
[[ $preempted || ($saving && $status == 0) ]] && scontrol requeue "$SLURM_JOB_ID"
exit "$status"
"""

# Each replica is a step on nodes of its own. A step that fails starts again where there is room.
_ELASTIC_BODY = """\
((${SLURM_CPUS_PER_TASK:-1} > 1)) && export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
if [[ ! ${METAOPT_LIGHTHOUSE:-} ]]; then
  "${command[0]}" -m metaopt lighthouse "0.0.0.0:$port" &
  lighthouse=$!
  export METAOPT_LIGHTHOUSE=${SLURMD_NODENAME:-$(hostname)}:$port
fi
finished=$(mktemp)
replica() {
  for ((life = 0; life <= restarts; life++)); do
    METAOPT_REPLICA=$1 srun --kill-on-bad-exit --nodes="$nodes" --ntasks="$ranks" \\
      bash -c "exec $(printf '%q ' "${command[@]}")" && echo "$1" >>"$finished"
    [[ -s $finished ]] && break
  done
}
steps=()
for ((number = 0; number < METAOPT_REPLICAS; number++)); do
  replica "$number" &
  steps+=($!)
done
wait "${steps[@]}"
[[ -s $finished ]]
status=$?
rm "$finished"
[[ ${lighthouse:-} ]] && kill "$lighthouse"
exit "$status"
"""
_ELASTIC_OPTIONS = ("--no-kill", "--requeue", "--open-mode=append")

_ENDINGS = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)


def describe(job: LaunchSpec) -> str:
    options = [f"--job-name={job.name}", f"--nodes={job.nodes * (job.replicas or 1)}"]
    options += [f"--ntasks-per-node={job.procs_per_node}"]
    if job.cpus_per_proc or not any(option.startswith(_CPU_OPTIONS) for option in job.options):
        options += [f"--cpus-per-task={job.cpus}"]
    if job.gpus:
        options += [f"--gpus-per-node={job.procs_per_node}"]
    options += _ELASTIC_OPTIONS if job.replicas else _REQUEUE_OPTIONS
    environment = dict(job.environment)
    if job.replicas:
        environment = job.replica_environment(0, job.lighthouse or "")
    lines = [
        "#!/usr/bin/env bash",
        *(_directive(option) for option in (*options, *job.options)),
        *(f"export {name}={_quote(value)}" for name, value in environment.items()),
        f"command=({' '.join(map(_quote, job.rank_command))})",
    ]
    if job.replicas:
        sizes = f"nodes={job.nodes} ranks={job.nodes * job.procs_per_node}"
        lines += [f"{sizes} restarts={job.max_restarts or 0} port={job.lighthouse_port}"]
        lines += [] if job.lighthouse else [new_key_line()]
    return "\n".join([*lines, (_ELASTIC_BODY if job.replicas else _BODY).rstrip()])


def run(job: LaunchSpec) -> int:
    find_program("sbatch", "Run this on a login node, or save what --dry-run prints.")
    with noting_signals() as signals:
        number = ask(["sbatch", "--parsable"], describe(job) + "\n").strip().partition(";")[0]
        print(f"Submitted Slurm job {number}.", file=sys.stderr)
        if job.detach:
            return 0

        def relay(received: signal.Signals) -> None:
            to_requeue = ["--batch", "--signal=USR1"] if received == signal.SIGUSR1 else []
            ask(["scancel", *to_requeue, number])

        status = follow(lambda: _poll(number), relay, signals, longest_pause=15)
    return next((128 + each for each in signals if each != signal.SIGUSR1), status)


def _poll(number: str) -> int | None:
    try:
        record = ask(["scontrol", "--oneliner", "show", "job", number])
    except ClusterError as error:
        if "Invalid job id" in str(error):
            raise
        return None  # A controller that is busy or restarting says nothing about the job.
    found = re.search(r" JobState=(\w+) .*? ExitCode=(\d+):(\d+)", record)
    if found is None or found[1] not in _ENDINGS:
        return None
    if found[1] == "COMPLETED":
        return 0
    print(f"error: Slurm job {number} ended as {found[1]}.", file=sys.stderr)
    return int(found[2]) or -int(found[3]) or 1


def _directive(option: str) -> str:
    if not option.isprintable() or re.search(r"""["'\\]""", option):
        raise ClusterError(
            f"An option for sbatch can't hold quotes, backslashes or line breaks: {option!r}."
        )
    return f'#SBATCH "{option}"' if re.search(r"[ #]", option) else f"#SBATCH {option}"


def _quote(word: str) -> str:
    """For bash, and on one line: sbatch refuses a script that has a CRLF anywhere."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"
