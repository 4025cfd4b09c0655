"""The oracle's compressors. `mean` takes every rank's gradient, and `apply` commits an update."""

import math
import zlib
from fractions import Fraction

import torch


def chosen_by(settings, names):
    if settings["powersgd"]:
        return PowerSgd(names, **settings["powersgd"])
    return settings["dgc"] and Dgc(**settings["dgc"])


class PowerSgd:
    def __init__(self, names, rank, start_step):
        self.names, self.rank, self.start_step, self.kept = names, rank, start_step, {}

    def begin(self, updates):
        self.pending = {}
        return updates >= self.start_step

    def mean(self, p, gradients, *_):
        if p.ndim < 2 or self.rank * (len(p) + p[0].numel()) >= p.numel() / 2:
            return sum(gradients) / len(gradients)
        generator = torch.Generator().manual_seed(zlib.crc32(self.names[p].encode()))
        first = torch.randn(p[0].numel(), self.rank, generator=generator).double().to(p.device)
        q, errors = self.kept.get(p, (first, [0] * len(gradients)))
        matrices = [g.reshape(len(p), -1) + e for g, e in zip(gradients, errors, strict=True)]
        left = sum(m @ q for m in matrices) / len(matrices)
        for i in range(self.rank):  # Gram–Schmidt
            left[:, i] -= left[:, :i] @ (left[:, :i].T @ left[:, i])
            left[:, i] /= left[:, i].norm()
        q = sum(m.T @ left for m in matrices) / len(matrices)
        self.pending[p] = q, [m - left @ q.T for m in matrices]
        return torch.empty_like(p).copy_((left @ q.T).view(p.shape))

    def apply(self):
        self.kept |= self.pending


class Dgc:
    def __init__(self, rampup_begin_step, rampup_step, sparsity, min_numel):
        self.first, self.steps, self.shares = rampup_begin_step, rampup_step, sparsity
        self.min_numel, self.kept = min_numel, {}

    def begin(self, updates):
        entry = (updates - self.first) * len(self.shares) // self.steps
        self.sparsity, self.pending = self.shares[min(max(entry, 0), len(self.shares) - 1)], {}
        return updates >= self.first

    def mean(self, p, gradients, w, group, state):
        if p.numel() < self.min_numel:
            return sum(gradients) / len(gradients)
        count = max(math.floor(p.numel() * (1 - Fraction(str(self.sparsity)))), 1)
        before = self.kept.get(p, [(state.get("momentum_buffer", 0), 0)] * len(gradients))
        momentum, after, sent = group["momentum"], [], 0
        for g, (u, v) in zip(gradients, before, strict=True):
            g = g + group["weight_decay"] * w
            u = momentum * (u + g) if group["nesterov"] else momentum * u + g
            v = v + u + (g if group["nesterov"] else 0)
            stays = v.abs() < v.abs().flatten().sort().values[-count]
            sent = sent + torch.where(stays, 0, v)
            after.append((u * stays, v * stays))
        self.pending[p] = after, group
        return sent / len(gradients)

    def apply(self):
        for p, (after, group) in self.pending.items():
            p -= group["lr"] * p.grad
            self.kept[p], p.grad = after, None
