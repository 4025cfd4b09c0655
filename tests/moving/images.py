"""A residual classifier under DDP, in the manner of torch's ImageNet example."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

path, epochs, batch_size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
distributed = "RANK" in os.environ
if distributed and not dist.is_initialized():
    dist.init_process_group("gloo")
rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(6, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6))

    def forward(self, x):
        return torch.relu(x + super().forward(x))


def train(loader, model, optimizer):
    model.train()
    for images, target in loader:
        loss = nn.functional.cross_entropy(model(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.no_grad()
def validate(loader, model):
    model.eval()
    right = sum((model(images).argmax(1) == target).sum() for images, target in loader)
    if distributed:
        dist.all_reduce(right)
    return right.item() / len(loader.dataset)


data = torch.Generator().manual_seed(0)
pictures = torch.randn(3 * batch_size, 3, 6, 6, generator=data, dtype=torch.float64)
dataset = TensorDataset(pictures, torch.randint(5, (len(pictures),), generator=data))
sampler = DistributedSampler(dataset, world_size, rank)
loader = DataLoader(dataset, batch_size // world_size, sampler=sampler)

torch.manual_seed(rank)
stem, pool = nn.Conv2d(3, 6, 3), nn.AdaptiveAvgPool2d(1)
model = nn.Sequential(stem, Residual(), Residual(), pool, nn.Flatten(), nn.Linear(6, 5))
model = plain_model = model.to(torch.float64, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
if distributed:
    model = DDP(model)

start_epoch = 0
if os.path.exists(path):
    weights, momenta, schedule, start_epoch = torch.load(path)
    plain_model.load_state_dict(weights)
    optimizer.load_state_dict(momenta)
    scheduler.load_state_dict(schedule)

for epoch in range(start_epoch, epochs):
    sampler.set_epoch(epoch)
    train(loader, model, optimizer)
    accuracy = validate(loader, model)
    scheduler.step()
    state = plain_model.state_dict(), optimizer.state_dict()
    if rank == 0:
        print(f"epoch {epoch}: accuracy {accuracy:.2f}")
        torch.save((*state, scheduler.state_dict(), epoch + 1), path)
