"""Both sides of each diff in docs/moving.md run under torchrun, and reach one process's weights."""

import re
import sys

import pytest
import torch

from tests.support.commands import ROOT, output_of, script
from tests.support.warm import warm

PAGE = (ROOT / "docs/moving.md").read_text(encoding="utf-8")
(TASK,) = re.findall(r"(?s)```python\n(.*?)```", PAGE)
DIFFS = dict(re.findall(r"(?s)## From (\w+).*?```diff\n(.*?)```", PAGE))


def side_of(diff, sign):
    return "\n".join(line[1:] for line in diff.splitlines() if line[:1] in (" ", sign))


def in_one_process():
    with torch.random.fork_rng():
        exec(TASK, task := {})
    model = task["model"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for window in task["rows"].split(12):
        model(window).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_the_page_has_every_move():
    assert list(DIFFS) == ["DDP", "FSDP2", "DeepSpeed", "Accelerate"]


@pytest.mark.slow
@pytest.mark.parametrize(("sign", "ranks"), [("-", 2), ("+", 3)], ids=["before", "after"])
@pytest.mark.parametrize("system", DIFFS)
def test_a_side_reaches_one_processs_weights(tmp_path, system, sign, ranks):
    (tmp_path / "task.py").write_text(TASK)
    path = script(tmp_path, side_of(DIFFS[system], sign))
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = warm(*launch, f"--nproc-per-node={ranks}", *warm(path))
    output_of(sys.executable, *words, cwd=tmp_path, DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    found = torch.load(tmp_path / "last.pt")["model"]
    torch.testing.assert_close(dict(found), dict(in_one_process()), rtol=0, atol=1e-5)
