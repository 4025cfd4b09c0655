"""`metaopt plan`'s seconds for an update, with hardware from `metaopt doctor`, beside real ones.

    python benchmarks/forecasts.py

Two CPU ranks run on one host, and on two with a link of 1 Gbit/s. The constants of
metaopt/planning/prices/cpu.py come from single kernels and from a GPT-NeoX, not from these models.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import instruments
import planning_tables
import run

from metaopt import cli

ROWS, LENGTH = 4, 192
_SIZES = {"hidden_size": 384, "num_hidden_layers": 4, "vocab_size": 4096, "use_cache": False}
_SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2}
MODELS = {
    "Llama": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **_SIZES}
    | {"intermediate_size": 1024},
    "Mixtral": {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], **_SIZES}
    | {"intermediate_size": 384, "num_local_experts": 4},
}
LAYOUTS = {
    "no sharding": ([], ROWS // 2),
    **{f"stage {n}": (["sharding=true", f"sharding.stage={n}"], ROWS // 2) for n in (1, 2, 3)},
    "tensor": (["tensor_parallel=true"], ROWS),
    "context": (["context_parallel=true"], ROWS),
    "pipeline": (["pipeline=true"], ROWS),
    "expert": (["expert_parallel=true"], ROWS // 2),
}
"""Each with what it sets, and a rank's batch size."""


@dataclass(frozen=True)
class Place:
    """Where two ranks run. `rate` is that of the link, if they are on two hosts."""

    name: str
    rate: str | None = None

    def measure_hardware(self, file: Path) -> Path:
        command = ["-m", "metaopt", "doctor", "--save", str(file)]
        if self.rate:
            run.on_two_hosts(command, 2, self.rate)
        else:
            subprocess.run([run.HERE.parent / "launch/torchrun.sh", "2", *command], check=True)
        print(file.read_text(), flush=True)
        return file

    def launch(self, script: str, task: object) -> object:
        """The figures of a script, which finds `task` in the file that follows its name."""
        with tempfile.NamedTemporaryFile("w") as file:
            print(json.dumps(task), file=file, flush=True)
            part = run.Part(f"{script} {file.name}", apart=bool(self.rate), rate=self.rate)
            return run.measure(part)

    def plan(self, hardware: Path, case: dict, *more: object) -> dict:
        """What `metaopt plan` prints. It runs in this process, which saves the imports."""
        (empty := hardware.with_name(f"empty-{os.getpid()}.json")).write_text("{}")
        words = ["plan", empty, "--model", case["model"], "--hardware", hardware, "--json", *more]
        words += ["--nodes" if self.rate else "--procs-per-node", 2]
        words += ["--sequence-length", case["length"], *(f"--set={s}" for s in case["set"])]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if cli.main(list(map(str, words))):
                raise RuntimeError(f"metaopt plan has failed for {case}.")
        return json.loads(output.getvalue())

    def forecast(self, hardware: Path, case: dict) -> float:
        return self.plan(hardware, case, "--batch-size", case["batch_size"])["seconds_per_update"]


PLACES = (Place("one host"), Place("two hosts, 1 Gbit/s", "1gbit"))


def use_cpus() -> None:
    os.environ.update(PYTHON=sys.executable, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


def two_planners() -> ProcessPoolExecutor:
    """Processes for `Place.plan`. They must be idle while anything is timed."""
    return ProcessPoolExecutor(2, get_context("spawn"))


def model_folder(parent: Path, name: str) -> str:
    (folder := parent / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    return str(folder)


def main() -> None:
    args, figures = instruments.parser_for(__doc__).parse_args(), []
    use_cpus()
    names = [
        (m, layout) for m in MODELS for layout in LAYOUTS if (m, layout) != ("Llama", "expert")
    ]
    with tempfile.TemporaryDirectory() as folder, two_planners() as planners:
        cases = [
            {"model": model_folder(Path(folder), model), "length": LENGTH, "rows": ROWS}
            | dict(zip(("set", "batch_size"), LAYOUTS[layout], strict=True))
            for model, layout in names
        ]
        for place in PLACES:
            hardware = place.measure_hardware(Path(folder, "hardware.yaml"))
            reals = place.launch("real_steps.py", cases)
            forecasts = planners.map(place.forecast, [hardware] * len(cases), cases)
            for (model, layout), real, forecast in zip(names, reals, forecasts, strict=True):
                figures.append({"place": place.name, "model": model, "layout": layout})
                figures[-1] |= {"real": real, "forecast": forecast}
    instruments.publish(args, figures, planning_tables.forecasts)


if __name__ == "__main__":
    main()
