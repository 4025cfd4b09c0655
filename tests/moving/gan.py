"""A generator and a critic that train in turn under DDP, in the manner of torch's DCGAN example."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

path, steps, batch_size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
distributed = "RANK" in os.environ
if distributed and not dist.is_initialized():
    dist.init_process_group("gloo")
rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)

torch.manual_seed(rank)
generator = G = nn.Sequential(
    *(nn.ConvTranspose2d(4, 6, 4, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
    *(nn.ConvTranspose2d(6, 1, 4, 2, 1), nn.Tanh()),
).double()
critic = D = nn.Sequential(
    *(nn.Conv2d(1, 6, 4, 2, 1, bias=False), nn.BatchNorm2d(6), nn.LeakyReLU(0.2, inplace=True)),
    *(nn.Conv2d(6, 1, 4), nn.Sigmoid(), nn.Flatten(0)),
).double()
opt_g, opt_d = (torch.optim.Adam(net.parameters(), 0.01, betas=(0.5, 0.999)) for net in (G, D))

first_step = 0
if os.path.exists(path):
    *states, first_step = torch.load(path)
    for thing, state in zip((generator, critic, opt_g, opt_d), states, strict=True):
        thing.load_state_dict(state)
if distributed:
    G, D = DDP(G), DDP(D)


def error(judgements, label):
    return nn.functional.binary_cross_entropy(judgements, torch.full_like(judgements, label))


for step in range(first_step, steps):
    data = {"generator": torch.Generator().manual_seed(step), "dtype": torch.float64}
    real = torch.rand(batch_size, 1, 8, 8, **data)[rank::world_size]
    noise = torch.randn(batch_size, 4, 1, 1, **data)[rank::world_size]

    D.zero_grad()
    error(D(real), 1).backward()
    fake = G(noise)
    error(D(fake.detach()), 0).backward()
    opt_d.step()

    G.zero_grad()
    error(D(fake), 1).backward()
    opt_g.step()

states = [each.state_dict() for each in (generator, critic, opt_g, opt_d)]
if rank == 0:
    torch.save((*states, steps), path)
