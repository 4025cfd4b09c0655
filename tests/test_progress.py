"""Long work shows its progress, and neither quick work nor a log file is troubled by it."""

import contextlib
import io
import re
import sys
from unittest import mock

import pytest
import torch
import tqdm.std

import metaopt
from metaopt.progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


def output_of(monkeypatch, stream, seconds, shown=True):
    """Of work that reports ten times a second, on a clock that only the work moves."""
    ticks = [0]
    monkeypatch.setattr(tqdm.std, "time", lambda: ticks[0] / 10)
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar("Loading", seconds * 10**7, "B", shown) as bar:
        for _ in range(10 * seconds):
            ticks[0] += 1
            bar.update(10**6)
    return stream.getvalue()


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_quick_work_and_other_ranks_show_nothing(monkeypatch, stream):
    assert output_of(monkeypatch, stream(), 2) == ""
    assert output_of(monkeypatch, stream(), 100, shown=False) == ""


def test_a_terminal_gets_one_line_that_is_drawn_again(monkeypatch):
    text = output_of(monkeypatch, Terminal(), 5)
    assert re.fullmatch(r"\rLoading:  60%[^\n]*\rLoading: 100%.*50.0M/50.0M.*\n", text)


def test_a_log_file_gets_two_lines_a_minute_and_one_at_the_end(monkeypatch):
    text = output_of(monkeypatch, io.StringIO(), 100)
    assert re.findall(r"^Loading: +(\d+)%", text, re.MULTILINE) == ["30", "60", "90", "100"]
    assert text.count("\n") == 4
    assert "\r" not in text


@pytest.mark.ranks(2)
def test_rank_0_shows_a_save_that_it_waits_for_and_a_load(cluster, tmp_path):
    model = torch.nn.Linear(512, 512, bias=False)  # 1.05 MB
    sgd = torch.optim.SGD(model.parameters())
    model, optimizer = metaopt.compose(model, sgd, metaopt.DistributedStrategy())
    at_once = mock.patch("metaopt.progress.QUIET_SECONDS", 0)
    with at_once, contextlib.redirect_stderr(io.StringIO()) as stderr:
        metaopt.save(tmp_path, model, optimizer, blocking=False).result()
        assert not stderr.getvalue()
        metaopt.save(tmp_path, model, optimizer)
        metaopt.load(tmp_path, model, optimizer)
    if cluster.is_main:
        assert "Saving rank 0's part: 100%" in stderr.getvalue()
        assert re.search(r"Loading rank 0's part: 1\.\d+MB.*\n$", stderr.getvalue())
    else:
        assert not stderr.getvalue()
