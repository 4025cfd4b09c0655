"""Words that a shell or a launcher might take for its own, and a script that reports them."""

WORDS = [
    *("--", "two words", "", "'", '"quoted"', "back\\slash", "*", "#", "~", "é"),
    *("$(touch marker)", "`touch marker`", "$$", "${local_rank}", "$(JOB_COMPLETION_INDEX)", "%j"),
    *("one\ntwo", "one\r\ntwo", "\n#SBATCH --nodes=9", ";", ":", "--mca", "a", "b"),
    *("--n", "--nodes", "-h", "1e-5", "y", "no", "0o17", "a: b"),
]

# THEN is an exit status, or "wait" for a signal. It leaves a child behind in a session of its own.
ECHO = """
import json, os, signal, subprocess, sys
numbers = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
quiet = {name: subprocess.DEVNULL for name in ("stdin", "stdout", "stderr")}
child = subprocess.Popen(["sleep", "60"], start_new_session=True, **quiet)
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
told = {"arguments": sys.argv[1:], "strategy": os.environ.get("METAOPT_STRATEGY")}
print(json.dumps(told | {"processes": [os.getpid(), child.pid]}) + "\\n", end="", flush=True)
if os.environ["THEN"] != "wait":
    sys.exit(int(os.environ["THEN"]))
print(signal.Signals(signal.sigwait(numbers)).name + "\\n", end="", flush=True)
"""
