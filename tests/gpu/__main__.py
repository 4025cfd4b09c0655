"""`make gpu-check`: all that this machine's GPUs can show, with the libraries that are there.

It installs nothing and uses no network. docs/gpus.md describes it.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]

_LIBRARIES = ("torch", "triton", "transformers", "torchao")


class Part(NamedTuple):
    title: str
    arguments: list[str]
    """For Python."""
    needs: list[str]
    seconds: float
    """The most that it may take."""


def parts_for(gpus):
    """With one GPU their limits add up to 8.5 minutes. Each further GPU brings more tests."""
    tests = ["tests/gpu", "tests/optim/test_optimizers.py::test_a_gpu_gives_what_a_cpu_does"]
    pytest = ["-m", "pytest", *tests, "-q", "-rfEsP", "-p", "no:cacheprovider"]
    return [
        Part("Tests", pytest, ["pytest", "hypothesis", "cloudpickle"], 260 * gpus),
        Part("Llama 1B", ["benchmarks/one_gpu.py", "--model", "1b"], ["transformers"], 55),
        Part("Llama 8B", ["benchmarks/one_gpu.py", "--model", "8b"], ["transformers"], 85),
        Part("Fine-tuning", ["benchmarks/fine_tuning.py", "--model", "1b"], ["transformers"], 110),
    ]


def run(part, say):
    """Returns whether nothing went wrong."""
    say(f"\n## {part.title}\n")
    if missing := [name for name in part.needs if not importlib.util.find_spec(name)]:
        say(f"Skipped: it needs {' and '.join(missing)}.")
        return True
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen(
        [sys.executable, *part.arguments],
        cwd=ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    reader = threading.Thread(target=lambda: [say(line.rstrip()) for line in process.stdout])
    reader.start()
    start = time.monotonic()
    try:
        outcome = "Failed" if process.wait(part.seconds) else "Passed"
    except subprocess.TimeoutExpired:
        outcome = "Ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its ranks too.
        reader.join()
    say(f"\n{outcome} after {time.monotonic() - start:.0f} s.")
    return outcome == "Passed"


def check(parts, machine, report):
    """Each line is in the report as soon as it is known. Returns whether all parts went well."""
    with report.open("w", encoding="utf-8", buffering=1) as file:

        def say(line):
            print(line, flush=True)
            print(line, file=file)

        say(f"{time.strftime('%Y-%m-%d')}: {machine}")
        outcomes = [run(part, say) for part in parts]
    return all(outcomes)


def version_of(name):
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", type=Path, help="the file that gets all the output")
    report = parser.parse_args().report
    if not importlib.util.find_spec("torch"):
        sys.exit(f"error: {sys.executable} has no torch (set GPU_PYTHON), so torch sees no GPU.")
    import torch

    if not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU.")
    gpus = torch.cuda.device_count()
    versions = [f"Python {platform.python_version()}", *map(version_of, _LIBRARIES)]
    machine = f"{gpus} × {torch.cuda.get_device_name()}, {', '.join(versions)}"
    is_well = check(parts_for(gpus), machine, report)
    print(f"\nThe report is in {report}.")
    sys.exit(not is_well)


if __name__ == "__main__":
    main()
