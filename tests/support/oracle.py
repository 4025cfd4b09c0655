"""The mathematics of docs/mathematics.md in one process, with no use of metaopt.

It keeps one whole model for each replica and plays every rank's micro-batches in turn.
"""

import copy

import torch

DEFAULTS = {
    "lars": {
        "lars_coeff": 0.001,
        "lars_weight_decay": 0.0005,
        "epsilon": 0.0,
        "exclude_from_weight_decay": [],
        "exclude_1d": False,
    },
    "amp": {"dtype": "bfloat16", "init_loss_scaling": 32768.0, "incr_every_n_steps": 1000},
    "gradient_accumulation": {"k_steps": 1, "avg": True},
    "gradient_clip": {"max_norm": 1.0, "max_value": None},
    "bmuf": {
        "global_sync_iter": 50,
        "block_momentum": None,
        "block_lr": 1.0,
        "use_nbm": False,
        "replica_size": 1,
    },
}


def as_list(optimizer):
    return optimizer if isinstance(optimizer, list) else [optimizer]


class Replica:
    def __init__(self, job, ranks, settings):
        self.job, self.ranks, self.settings = job, ranks, settings
        torch.manual_seed(0)
        self.model = job.model()
        self.optimizer = job.optimizer(self.model)
        self.scheduler = job.scheduler and job.scheduler(self.optimizer)
        self.sums, self.weight, self.micro_batches = {}, 0.0, 0
        self.velocity, self.updates, self.norms = {}, 0, []
        self.scale, self.good = 1.0, 0
        if amp := settings["amp"]:
            self._autocast(getattr(torch, amp["dtype"]))
            self.scale = amp["init_loss_scaling"] if amp["dtype"] == "float16" else 1.0

    def _autocast(self, dtype):
        plain = self.model.forward

        def forward(*args):
            with torch.autocast(self.job.device, dtype):
                output = plain(*args)
            return output.float() if output.dtype == dtype else output

        self.model.forward = forward

    def groups(self):
        return [group for each in as_list(self.optimizer) for group in each.param_groups]

    def parameters(self):
        return [p for group in self.groups() for p in group["params"]]

    def micro_batch(self, step):
        self.job.before(self.model, self.optimizer, step)
        for rank in self.ranks:
            loss, weight = self.job.loss(self.model, step, rank)
            if weight:
                (loss * self.scale).backward()
                self.weight += float(weight)
                for p in self.parameters():
                    if p.grad is not None:
                        term = float(weight) * p.grad.to(
                            torch.promote_types(p.dtype, torch.float64)
                        )
                        self.sums[p], p.grad = self.sums.get(p, 0) + term, None
        self.micro_batches += 1

    @torch.no_grad()
    def close_window(self):
        """Returns whether there was an update."""
        sums, weight, count = self.sums, self.weight, self.micro_batches
        self.sums, self.weight, self.micro_batches = {}, 0.0, 0
        if not weight:
            return False
        window = self.settings["gradient_accumulation"]
        factor = count if window and not window["avg"] else 1
        for p, total in sums.items():
            p.grad = (total * factor / weight / self.scale).to(p.dtype)
        finite = all(p.grad.isfinite().all() for p in sums)
        self._move_scale(finite)
        if finite:
            self.norms.append(sum(p.grad.abs().double().square().sum() for p in sums).item() ** 0.5)
            self._clip(list(sums))
            if self.settings["lars"]:
                self._lars(**self.settings["lars"])
            else:
                for optimizer in as_list(self.optimizer):
                    optimizer.step()
            self.updates += 1
        for p in sums:
            p.grad = None
        return finite

    def _move_scale(self, finite):
        amp = self.settings["amp"]
        if amp and amp["dtype"] == "float16":
            self.good = self.good + 1 if finite else 0
            if not finite:
                self.scale = max(self.scale / 2, 1.0)
            elif self.good == amp["incr_every_n_steps"]:
                self.scale, self.good = min(self.scale * 2, 2.0**24), 0

    def _clip(self, parameters):
        if (clip := self.settings["gradient_clip"]) and clip["max_value"]:
            torch.nn.utils.clip_grad_value_(parameters, clip["max_value"])
        elif clip:
            torch.nn.utils.clip_grad_norm_(parameters, clip["max_norm"])

    def _lars(self, lars_coeff, lars_weight_decay, epsilon, exclude_from_weight_decay, exclude_1d):
        names = {p: name for name, p in self.model.named_parameters()}
        for group in self.groups():
            for w in (p for p in group["params"] if p.grad is not None):
                if lars_weight_decay is None:
                    g, decay = w.grad, group["weight_decay"]
                else:
                    g, decay = w.grad + group["weight_decay"] * w, lars_weight_decay
                ratio = 1.0
                if any(part in names.get(w, "") for part in exclude_from_weight_decay) or (
                    exclude_1d and w.ndim <= 1
                ):
                    decay = 0.0
                elif w.norm() > 0 and g.norm() > 0:
                    ratio = lars_coeff * w.norm() / (g.norm() + decay * w.norm() + epsilon)
                step = group["lr"] * ratio * (g + decay * w)
                self.velocity[w] = group["momentum"] * self.velocity.get(w, 0) + step
                w -= self.velocity[w]


class Oracle:
    def __init__(self, job, world_size):
        self.job = job
        self.settings = {
            name: {**defaults, **job.strategy.get(f"{name}_configs", {})}
            if job.strategy.get(name)
            else None
            for name, defaults in DEFAULTS.items()
        }
        size = self.settings["bmuf"]["replica_size"] if self.settings["bmuf"] else world_size
        self.replicas = [
            Replica(job, range(first, first + size), self.settings)
            for first in range(0, world_size, size)
        ]
        self.windows, self.anchors, self.block_velocity = 0, {}, {}

    def replica_of(self, rank):
        return next(replica for replica in self.replicas if rank in replica.ranks)

    def run(self):
        window = self.settings["gradient_accumulation"]
        for step in range(self.job.steps):
            for replica in self.replicas:
                replica.micro_batch(step)
            full = self.replicas[0].micro_batches == (window["k_steps"] if window else 1)
            if full or step == self.job.steps - 1:
                self._close_window()
        return self

    def _close_window(self):
        bmuf = self.settings["bmuf"]
        for index, p in enumerate(self.replicas[0].parameters()):
            self.anchors.setdefault(index, copy.deepcopy(p.detach()))
        self.windows += 1
        for replica in self.replicas:
            if (replica.close_window() or bmuf) and replica.scheduler:
                for optimizer in as_list(replica.optimizer):
                    optimizer.step()  # With no gradients it does nothing but quiet the scheduler.
                replica.scheduler.step()
        if bmuf and self.windows % bmuf["global_sync_iter"] == 0:
            self.block_step()

    @torch.no_grad()
    def block_step(self):
        bmuf = self.settings["bmuf"]
        momentum = bmuf["block_momentum"]
        momentum = 1 - 1 / len(self.replicas) if momentum is None else momentum
        for index, copies in enumerate(zip(*(r.parameters() for r in self.replicas), strict=True)):
            a, mean = self.anchors[index], sum(copies) / len(copies)
            s = momentum * self.block_velocity.get(index, 0) + bmuf["block_lr"] * (a - mean)
            w = a - s - (momentum * s if bmuf["use_nbm"] else 0)
            self.anchors[index], self.block_velocity[index] = w, s
            for p in copies:
                p.copy_(w)
