"""Train a small diffusion model on scikit-learn's handwritten digits, with Accelerate's loop.

    python examples/diffusion.py
    launch/torchrun.sh 2 examples/diffusion.py --strategy sharded --output digits-ddpm

It needs metaopt's extras `accelerate` and `examples`, and diffusers.
"""

import argparse

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import metaopt
from metaopt.integrations.accelerate import Accelerator

TIMESTEPS = 100
SHADES = " .:+#"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", metavar="FILE_OR_PRESET", help="default: the launcher's")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch", type=int, default=64, help="images in an update, on all ranks")
    parser.add_argument("--output", metavar="FOLDER", help="where to save the pipeline")
    return parser.parse_args()


def build_unet() -> UNet2DModel:
    return UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )


def draw(images: torch.Tensor) -> str:
    """Side by side, in characters. Their values are from 0 to 1."""
    rows = (torch.cat(list(F.pad(images, (0, 1))), dim=1) * (len(SHADES) - 1)).round().int()
    return "\n".join("".join(SHADES[shade] for shade in row) for row in rows.tolist())


def main() -> None:
    args = parse_arguments()
    strategy = metaopt.DistributedStrategy.load(args.strategy) if args.strategy else None
    accelerator = Accelerator(strategy=strategy)
    set_seed(accelerator.process_index)  # Each batch gets noise of its own.

    digits = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1
    per_update = accelerator.num_processes * accelerator.gradient_accumulation_steps
    loader = DataLoader(digits, max(1, args.batch // per_update), shuffle=True)
    unet, noising = build_unet(), DDPMScheduler(TIMESTEPS, beta_schedule="squaredcos_cap_v2")
    optimizer = torch.optim.AdamW(unet.parameters(), lr=3e-3)
    unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
    accelerator.print(optimizer.plan)

    for epoch in range(1, args.epochs + 1):
        losses = []
        for images in loader:
            noise = torch.randn_like(images)
            timesteps = torch.randint(TIMESTEPS, (len(images),), device=images.device)
            with accelerator.accumulate(unet):
                guess = unet(noising.add_noise(images, noise, timesteps), timesteps).sample
                accelerator.backward(loss := F.mse_loss(guess, noise))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach())
        mean = accelerator.gather(torch.stack(losses)).mean()
        accelerator.print(f"epoch {epoch}: loss {mean:.3f}", flush=True)

    # All ranks sample, since each may hold only a share of the weights.
    pipeline = DDPMPipeline(unet.eval(), noising)
    pipeline.set_progress_bar_config(disable=True)
    samples = pipeline(batch_size=8, num_inference_steps=25, output_type="np").images
    accelerator.print(draw(torch.from_numpy(samples)[..., 0]))

    accelerator.wait_for_everyone()
    if args.output and accelerator.is_main_process:
        pipeline.save_pretrained(args.output)


if __name__ == "__main__":
    try:
        main()
    except metaopt.StrategyError as error:
        raise SystemExit(f"error: {error}") from None
