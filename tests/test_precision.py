"""`full_float32` under each way in which a script may have turned on TF32 or bfloat16."""

import contextlib

import pytest
import torch

from metaopt.plugin import full_float32

BACKENDS = torch.backends
SCRIPTS = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "BACKENDS.cuda.matmul.allow_tf32 = True",
    "BACKENDS.cudnn.allow_tf32 = False",
    "BACKENDS.fp32_precision = 'tf32'",
    "BACKENDS.cuda.matmul.fp32_precision = 'tf32'",
    "BACKENDS.mkldnn.matmul.fp32_precision = BACKENDS.mkldnn.conv.fp32_precision = 'bf16'",
]
OPERATIONS = ["cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv"]
NEWER = [f"BACKENDS.{name}.fp32_precision" for name in OPERATIONS]
OLDER = ["torch.get_float32_matmul_precision()", "BACKENDS.cuda.matmul.allow_tf32"]
OLDER += ["BACKENDS.cudnn.allow_tf32"]


def read(switches):
    """Those that torch is willing to read."""
    found = {}
    for switch in switches:
        with contextlib.suppress(RuntimeError):
            found[switch] = eval(switch)
    return found


def check(script):
    x = torch.linspace(-1, 1, 256**2).view(256, 256)
    product = x @ x
    exec(script)
    before = read(NEWER + OLDER)
    with full_float32():
        assert set(read(NEWER).values()) <= {"none", "ieee"}
        assert read(OLDER).keys() >= before.keys() - set(NEWER)
        assert torch.equal(x @ x, product)
    assert read(NEWER + OLDER) == before


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_turns_every_shortcut_off_and_on_again(on_ranks, script):
    on_ranks(1, lambda cluster: check(script), keep=False)
