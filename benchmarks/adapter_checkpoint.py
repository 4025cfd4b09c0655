"""The size of a LoRA run's checkpoint, with and without its frozen weights.

    launch/torchrun.sh 3 benchmarks/adapter_checkpoint.py

The model is a Llama of 30 narrow layers, so that the adapter has many small tensors.
"""

import instruments
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import metaopt


def main() -> None:
    cluster = metaopt.init()
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=30,
        num_attention_heads=4,
    )
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=4, target_modules="all-linear"))
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    needed = 3 * sum(parameter.nbytes for parameter in adapter)
    cluster.print(f"the adapter's {len(adapter)} tensors and AdamW's moments: {needed:,} bytes")

    strategy = metaopt.DistributedStrategy(sharding=True, sharding_configs={"stage": 3})
    model, optimizer = metaopt.compose(model, torch.optim.AdamW(adapter), strategy)
    tokens = torch.randint(config.vocab_size, (1, 8), device=cluster.device)
    optimizer.minimize(model(input_ids=tokens, labels=tokens).loss)

    with instruments.shared_folder() as scratch:
        for frozen in (True, False):
            metaopt.save(scratch, model, optimizer, frozen=frozen)
            size = sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
            cluster.print(f"frozen={frozen}: {size:,} bytes, {size / needed:.3f} times that")
            cluster.barrier()


if __name__ == "__main__":
    main()
