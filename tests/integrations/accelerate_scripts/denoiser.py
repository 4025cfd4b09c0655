"""Trains a tiny U-Net and its moving average, in the manner of diffusers' scripts.

Arguments: a folder, and the number of updates to resume at. Each image comes with its noise and its
timestep, so that the result does not depend on the number of processes.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from torch.utils.data import DataLoader, TensorDataset

folder, updates = Path(sys.argv[1]), int(sys.argv[2])
accelerator = Accelerator(gradient_accumulation_steps=2)

torch.manual_seed(0)
data = TensorDataset(torch.rand(18, 1, 4, 4), torch.randn(18, 1, 4, 4), torch.randint(50, (18,)))
loader = DataLoader(data, batch_size=6 // accelerator.num_processes)
noise_scheduler = DDPMScheduler(num_train_timesteps=50)
blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
unet = UNet2DModel(
    4, 1, 1, block_out_channels=[4, 8], layers_per_block=1, norm_num_groups=2, **blocks
)
ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)


def save_models(models, weights, path):
    if accelerator.is_main_process:
        ema.save_pretrained(Path(path, "unet_ema"))
        for model in models:
            model.save_pretrained(Path(path, "unet"))
            weights.pop()


def load_models(models, path):
    ema.load_state_dict(EMAModel.from_pretrained(Path(path, "unet_ema"), UNet2DModel).state_dict())
    while models:
        model, saved = models.pop(), UNet2DModel.from_pretrained(path, subfolder="unet")
        model.register_to_config(**saved.config)
        model.load_state_dict(saved.state_dict())


accelerator.register_save_state_pre_hook(save_models)
accelerator.register_load_state_pre_hook(load_models)

optimizer = torch.optim.AdamW(unet.parameters(), lr=0.01, eps=1e-3)
scheduler = get_scheduler("cosine", optimizer, None, 0, 5 * accelerator.num_processes)
unet, optimizer, loader, scheduler = accelerator.prepare(unet, optimizer, loader, scheduler)
if updates:
    accelerator.load_state(folder / f"checkpoint-{updates}")

for _ in range(updates // 2, 2):
    for images, noise, timesteps in loader:
        with accelerator.accumulate(unet):
            noisy = noise_scheduler.add_noise(images, noise, timesteps)
            loss = F.mse_loss(unet(noisy, timesteps).sample, noise)
            mean_loss = accelerator.gather(loss.detach()[None]).mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(unet.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            ema.step(unet.parameters())
            updates += 1
            accelerator.log({"loss": mean_loss.item()}, step=updates)
            if accelerator.is_main_process and updates < 4:
                accelerator.save_state(folder / f"checkpoint-{updates}")

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    DDPMPipeline(accelerator.unwrap_model(unet), noise_scheduler).save_pretrained(folder / "result")
    ema.save_pretrained(folder / "result" / "unet_ema")
accelerator.end_training()
