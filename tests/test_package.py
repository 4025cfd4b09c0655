import ast
import re
import subprocess
import sys
import tomllib

from tests.support.commands import ROOT, output_of

TRAIN = """
import sys
sys.modules.update(deepspeed=None, mpi4py=None)  # Importing either now fails.
import pathlib, torch, metaopt
assert pathlib.Path(metaopt.__file__).parent.parent.samefile("site")
assert pathlib.Path("site/metaopt/py.typed").exists()
model = torch.nn.Linear(2, 1)
sgd = torch.optim.SGD(model.parameters(), lr=20.0)
model, optimizer = metaopt.compose(model, sgd, metaopt.DistributedStrategy.load("lars"))
before = model(torch.ones(2)).item()
optimizer.minimize(model(torch.ones(2)).sum())
print(optimizer.plan.applied[-1], model(torch.ones(2)).item() < before)
"""


def test_the_wheel_trains_outside_the_checkout_without_the_extras(tmp_path):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True, capture_output=True)
    assert output_of(sys.executable, "-c", TRAIN, cwd=tmp_path, PYTHONPATH="site") == "lars True\n"


def test_a_strategy_needs_no_compiler_whose_import_takes_seconds():
    script = "import sys, metaopt.strategy; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_what_the_package_imports_is_required_or_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {re.match(r"\w+", each)[0] for each in project["dependencies"]}
    imported = {
        name.partition(".")[0]
        for path in (ROOT / "metaopt").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in ([node.module] if hasattr(node, "module") else [a.name for a in node.names])
    }
    extras = {"deepspeed", "mpi4py", "transformers", "accelerate", "lightning", "torchft"}
    extras |= {"matplotlib"}  # The extra `plot`.
    extras |= {"huggingface_hub", "peft", "torchao"}  # For a model that comes from those.
    foreign = imported - {"metaopt", *sys.stdlib_module_names} - extras
    assert foreign == required - {"pyyaml"} | {"yaml"}
