import re

from tests.support.commands import needs_mpirun, output_of, run
from tests.support.warm import warm


def accuracy(out):
    return float(re.fullmatch(r"held-out accuracy: (\d+\.\d)%", out.splitlines()[-1])[1])


def test_digits_in_one_process():
    assert accuracy(output_of("launch/python.sh", "examples/digits.py")) >= 95


@needs_mpirun
def test_digits_with_all_five_toggles_is_the_same_under_both_launchers():
    arguments = [4, *warm("examples/digits.py", "--strategy", "all_five")]
    torchrun, mpirun = (
        output_of(f"launch/{name}.sh", *arguments) for name in ("torchrun", "mpirun")
    )
    assert torchrun == mpirun
    assert accuracy(torchrun) >= 95
    assert "left out" not in torchrun
    assert {"lars", "amp", "gradient_accumulation", "sharding", "bmuf"} <= set(torchrun.split())


def test_digits_with_a_wrong_strategy_says_so_in_one_line():
    result = run("launch/python.sh", "examples/digits.py", "--strategy", "all_fife")
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "error: 'all_fife' is neither a file nor a preset. Did you mean 'all_five'?"
    ]
