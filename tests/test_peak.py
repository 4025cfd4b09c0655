"""`metaopt plan` with a batch: the peak that it finds by rehearsal, and what it then advises."""

import contextlib
import ctypes
import gc
import io
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.cli import main
from metaopt.launch import handover
from tests.support.fresh import elsewhere
from tests.support.jobs import accumulate, adamw, toggle
from tests.support.measure import needs_proc, over_sockets

RECOMPUTE = toggle("recompute")
AUTOCAST, MASTER = (toggle("amp", dtype="bfloat16", mode=m) for m in ("autocast", "master"))
BATCH = (8, 64)


def stage(number):
    return toggle("sharding", stage=number, bucket_mb=1.0)


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Linear(256, 1000))


def _plan(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        status = main(["plan", *map(str, arguments)])
    return status, out.getvalue()


def plan(folder, fields, *options, model=f"{__name__}:transformer", status=0):
    metaopt.DistributedStrategy(**fields).save(path := folder / "strategy.yaml")
    found, out = elsewhere(_plan, path, "--model", model, *options)
    assert found == status, out
    return json.loads(out[out.index("{\n") :]) if "--json" in options else out


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(cluster, fields, expected):
    """The growth of the rank's resident memory, once an earlier run has loaded all the code."""

    def train():
        model = transformer()
        strategy = metaopt.DistributedStrategy(**fields)
        with over_sockets():
            model, optimizer = metaopt.compose(model, adamw(model), strategy)
        ids = torch.randint(1000, BATCH)
        Path("/proc/self/clear_refs").write_text("5")
        while optimizer.updates < 3:  # Stage 3 prefetches from its third pass on.
            optimizer.minimize(F.cross_entropy(model(ids).flatten(0, 1).float(), ids.flatten()))
        return resident("VmHWM")

    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 2**14)  # M_MMAP_THRESHOLD: the memory of a freed tensor goes back at once.
    train()
    peaks = []
    for _ in range(3):  # When gloo's threads let go of a message varies from run to run.
        gc.collect()
        libc.malloc_trim(0)
        idle = resident("VmRSS")
        peaks.append(cluster.gather(torch.tensor([train() - idle])).max().item())
    most = sorted(peaks)[1]
    assert expected == pytest.approx(most, rel=0.1), f"{expected} planned, and {most} measured"


@needs_proc
@pytest.mark.parametrize(
    ("size", "fields"),
    [
        (2, stage(1) | MASTER),
        (2, stage(2) | AUTOCAST | accumulate(2)),
        (3, stage(3) | RECOMPUTE),
    ],
)
def test_the_peak_is_within_a_tenth_of_what_is_measured(on_ranks, tmp_path, size, fields):
    batch = ["--batch-size", BATCH[0], "--sequence-length", BATCH[1]]
    facts = plan(tmp_path, fields, "--procs-per-node", size, "--device", "cpu", *batch, "--json")
    # New processes. One that has run other tests puts tensors in its heap's holes, and keeps those.
    on_ranks(size, lambda cluster: None, keep=False)
    on_ranks(size, measure, keep=False, fields=fields, expected=facts["peak_memory_per_rank"])


LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32000}
LLAMA |= {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 2}


def test_a_hugging_face_model_that_does_not_fit_gets_settings_with_which_it_does(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    options = ["--procs-per-node", 8, "--device", "cuda", "--memory-gb", 9, "--json"]
    options += ["--batch-size", 2, "--sequence-length", 1024]
    facts = plan(tmp_path, {}, *options, model=tmp_path)
    count = 2 * 32000 * 4096 + 2 * (4 * 4096**2 + 3 * 4096 * 11008) + 5 * 4096
    assert facts["trainable_parameters"] == count
    assert facts["peak_memory_per_rank"] > 16 * count
    assert facts["activations_per_rank"] > 2 * 1024 * 32000 * 4  # The logits.
    assert not facts["fits"]

    remedy, strategy = facts["remedy"], metaopt.DistributedStrategy()
    assert (remedy["fits"], remedy["batch_size"]) == (True, 2)
    handover.apply_settings(strategy, remedy["set"])
    again = plan(tmp_path, strategy.to_dict(), *options, model=tmp_path / "config.json")
    assert again["peak_memory_per_rank"] == remedy["memory_per_rank"] <= 9e9
    assert again["fits"]


def test_the_text_says_when_nothing_helps(tmp_path):
    options = ["--batch-size", 2, "--sequence-length", 8, "--memory-gb", 0.001]
    out = plan(tmp_path, {}, *options)
    assert "That does not fit in 1.0 MB." in out
    assert "--set" not in out  # The activations are too few for any setting to matter.
    assert "Nothing that was tried" in out


def convolution():
    return nn.Conv2d(3, 8, 3)


def convolution_with_an_example():
    model = convolution()
    model.example_input_array = torch.zeros(1, 3, 100, 100)
    return model


def test_a_model_may_bring_an_example_of_its_input(tmp_path):
    model = f"{__name__}:convolution_with_an_example"
    facts = plan(tmp_path, {}, "--batch-size", 50, "--json", model=model)
    assert facts["peak_memory_per_rank"] >= 4 * 50 * (3 * 100**2 + 8 * 98**2)


@pytest.mark.parametrize(
    ("model", "message"),
    [("transformer", "needs --sequence-length"), ("convolution", "example_input_array")],
)
def test_an_input_that_is_unknown_is_one_line(tmp_path, model, message):
    out = plan(tmp_path, {}, "--batch-size", 2, model=f"{__name__}:{model}", status=1)
    assert message in out
    assert out.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "message"), [('{"model_type": "lama"}', "no model_type"), ('{"model', "is none")]
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (path := tmp_path / "config.json").write_text(text)
    out = plan(tmp_path, {}, model=path, status=1)
    assert str(path) in out
    assert message in out
