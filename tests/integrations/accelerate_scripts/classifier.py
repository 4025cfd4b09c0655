"""Trains a small classifier with Accelerate. Arguments: a folder, and an epoch to resume at."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

folder, first_epoch = Path(sys.argv[1]), int(sys.argv[2])
accelerator = Accelerator(gradient_accumulation_steps=2)

torch.manual_seed(0)
data = TensorDataset(torch.randn(30, 8), torch.randint(3, (30,)))
loader = DataLoader(data, batch_size=6 // accelerator.num_processes)
model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if first_epoch:
    accelerator.load_state(folder / f"epoch-{first_epoch}")

for epoch in range(first_epoch, 2):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder / f"epoch-{epoch + 1}")

accelerator.save_model(model, folder / "result")
