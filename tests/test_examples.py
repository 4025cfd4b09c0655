import re

import pytest

from tests.support.commands import needs_mpirun, output_of, run
from tests.support.warm import warm


def accuracy(out):
    return float(re.fullmatch(r"held-out accuracy: (\d+\.\d)%", out.splitlines()[-1])[1])


def test_digits_in_one_process():
    assert accuracy(output_of("launch/python.sh", *warm("examples/digits.py"))) >= 95


def with_all_five(launcher, *arguments):
    script = warm("examples/digits.py", "--strategy", "all_five", *arguments)
    return output_of(f"launch/{launcher}.sh", 4, *script)


@pytest.mark.slow
def test_digits_with_all_five_toggles():
    out = with_all_five("torchrun")
    assert accuracy(out) >= 95
    assert "left out" not in out
    assert {"lars", "amp", "gradient_accumulation", "sharding", "bmuf"} <= set(out.split())


@needs_mpirun
def test_digits_is_the_same_under_both_launchers():
    assert with_all_five("torchrun", "--epochs", 3) == with_all_five("mpirun", "--epochs", 3)


def test_digits_with_a_wrong_strategy_says_so_in_one_line():
    result = run("launch/python.sh", *warm("examples/digits.py", "--strategy", "all_fife"))
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "error: 'all_fife' is neither a file nor a preset. Did you mean 'all_five'?"
    ]
