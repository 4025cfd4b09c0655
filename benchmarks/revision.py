"""Imports another revision of metaopt beside this one, so that the two can take turns in a job."""

import atexit
import importlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]
NAME = "metaopt_other"


def is_in_history(revision: str) -> bool:
    command = ["git", "-C", ROOT, "cat-file", "-e", f"{revision}:metaopt/__init__.py"]
    return bool(shutil.which("git")) and not subprocess.run(command, capture_output=True).returncode


def load(source: str) -> ModuleType:
    """`source` is a folder that holds the package, or a git revision. A process can load one."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    if (package := Path(source, "metaopt")).is_dir():
        shutil.copytree(package, folder / "metaopt", ignore=shutil.ignore_patterns("__pycache__"))
    elif is_in_history(source):
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", source, "metaopt"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    else:
        sys.exit(f"{source} is neither a git revision nor a folder that holds the package metaopt.")
    # Strings are renamed too, since they name lazy imports and keys in the job's store.
    for path in (folder / "metaopt").rename(folder / NAME).rglob("*.py"):
        path.write_bytes(re.sub(rb"\bmetaopt\b", NAME.encode(), path.read_bytes()))
    sys.path.append(str(folder))
    return importlib.import_module(NAME)
