"""Llama-70B's shape on 512 ranks, with tensor, pipeline and data axes, on one machine.

python benchmarks/rehearsal.py
"""

import json
import tempfile
import time
from pathlib import Path

import instruments
import tables

import metaopt
from metaopt.planning.peak import BatchShape
from metaopt.runtime.planner import Planner

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "use_cache": False,
}
TOGGLES = {
    "tensor_parallel": {"degree": 8, "loss_parallel": True},
    "pipeline": {"degree": 4, "micro_batches": 8},
    "sharding": {"stage": 1},
    "amp": {"dtype": "bfloat16", "mode": "master"},
}


def main() -> None:
    args, start = instruments.parser_for(__doc__).parse_args(), time.perf_counter()
    configs = {f"{name}_configs": each for name, each in TOGGLES.items()}
    strategy = metaopt.DistributedStrategy(**dict.fromkeys(TOGGLES, True), **configs)
    hosts = [str(rank // 8) for rank in range(512)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        planner = Planner(folder, None, hosts=hosts, device_type="cuda", memory=0)
        facts = planner.answer(strategy, BatchShape(8, 4096)).to_dict()
    figures = {key: facts[key] for key in ("stages", "layout", "trainable_parameters")}
    instruments.publish(args, figures | {"seconds": time.perf_counter() - start}, tables.rehearsal)


if __name__ == "__main__":
    main()
