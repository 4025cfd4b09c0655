"""`metaopt plan`, run in a process that has joined no job."""

import contextlib
import io
import json

from metaopt.cli import main
from tests.support.fresh import elsewhere


def _run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        status = main(["plan", *map(str, arguments)])
    return status, out.getvalue()


def plan_command(*arguments, status=0):
    """What it prints, which is parsed if it is JSON."""
    found, out = elsewhere(_run, *arguments)
    assert found == status, out
    return json.loads(out[out.index("{\n") :]) if "--json" in arguments else out


def llama_config(folder, layers=2, width=1024, **more):
    """The path of a config, and the elements of the model's matrices, less its embedding."""
    values = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 4096}
    values |= {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    (path := folder / "config.json").write_text(
        json.dumps(values | {"num_attention_heads": 8} | more)
    )
    return path, layers * 13 * width**2 + 4096 * width
