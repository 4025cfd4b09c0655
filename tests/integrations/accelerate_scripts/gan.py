"""Trains a tiny GAN, with two optimizers. Arguments: a folder, and an epoch to resume at."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

folder, first_epoch = Path(sys.argv[1]), int(sys.argv[2])
project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(project_config=project)

torch.manual_seed(0)
data = TensorDataset(torch.randn(12, 4) + 1, torch.randn(12, 3))
loader = accelerator.prepare(DataLoader(data, batch_size=6 // accelerator.num_processes))
generator = accelerator.prepare(nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 4)))
critic = accelerator.prepare(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)))
for_generator = accelerator.prepare(torch.optim.Adam(generator.parameters(), lr=0.02))
for_critic = accelerator.prepare(torch.optim.SGD(critic.parameters(), lr=0.1, momentum=0.5))
if first_epoch:
    accelerator.load_state()

for epoch in range(first_epoch, 4):
    for real, noise in loader:
        fake = generator(noise)
        for_critic.zero_grad()
        accelerator.backward(F.softplus(-critic(real)).mean())
        accelerator.backward(F.softplus(critic(fake.detach())).mean())
        for_critic.step()

        for_generator.zero_grad()
        accelerator.backward(F.softplus(-critic(fake)).mean())
        for_generator.step()
    if epoch < 3:
        accelerator.save_state()

accelerator.save_model(generator, folder / "result" / "generator")
accelerator.save_model(critic, folder / "result" / "critic")
