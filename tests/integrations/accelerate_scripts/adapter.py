"""Trains LoRA on a diffusion transformer together with a small encoder, as DreamBooth scripts do.

Arguments: a folder, and the number of updates to resume at.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import DiTTransformer2DModel
from peft import (
    LoraConfig,
    get_peft_model_state_dict,
    inject_adapter_in_model,
    set_peft_model_state_dict,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

folder, updates = Path(sys.argv[1]), int(sys.argv[2])
accelerator = Accelerator()

torch.manual_seed(0)
data = TensorDataset(torch.rand(12, 2, 4, 4), torch.randint(5, (12,)))
loader = DataLoader(data, batch_size=6 // accelerator.num_processes)
encoder, target = nn.Conv2d(2, 2, 1), nn.Linear(4, 4).requires_grad_(False)
transformer = DiTTransformer2DModel(
    6, 2, 2, num_layers=2, sample_size=4, num_embeds_ada_norm=5, norm_num_groups=2
)
transformer.requires_grad_(False).eval()  # In training mode it would drop labels at random.
lora = LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
inject_adapter_in_model(lora, transformer)
trained = [p for p in (*transformer.parameters(), *encoder.parameters()) if p.requires_grad]


def write_adapter(path):
    adapter = get_peft_model_state_dict(accelerator.unwrap_model(transformer))
    Path(path).mkdir(exist_ok=True)
    safetensors.torch.save_file(adapter, Path(path, "adapter.safetensors"))
    safetensors.torch.save_file(encoder.state_dict(), Path(path, "encoder.safetensors"))


def save_models(models, weights, path):
    if accelerator.is_main_process:
        write_adapter(path)
        weights.clear()


def load_models(models, path):
    models.clear()
    adapter = safetensors.torch.load_file(Path(path, "adapter.safetensors"))
    set_peft_model_state_dict(transformer, adapter)
    encoder.load_state_dict(safetensors.torch.load_file(Path(path, "encoder.safetensors")))


accelerator.register_save_state_pre_hook(save_models)
accelerator.register_load_state_pre_hook(load_models)

optimizer = torch.optim.AdamW(trained, lr=0.01, eps=1e-3)
transformer, encoder, target, optimizer, loader = accelerator.prepare(
    transformer, encoder, target, optimizer, loader
)
if updates:
    accelerator.load_state(folder / f"checkpoint-{updates}")

for _ in range(updates // 2, 2):
    for images, labels in loader:
        with accelerator.accumulate(transformer, encoder):
            prediction = transformer(encoder(images), labels * 10, labels).sample
            accelerator.backward(F.mse_loss(prediction, target(images)))
            accelerator.clip_grad_norm_(trained, 0.1)
            optimizer.step()
            optimizer.zero_grad()
        updates += 1
        accelerator.save_state(folder / f"checkpoint-{updates}")

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    write_adapter(folder / "result")
accelerator.end_training()
