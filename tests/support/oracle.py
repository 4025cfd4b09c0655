"""The mathematics of docs/mathematics.md in one process, with no use of metaopt.

It keeps one whole model for each replica and plays every rank's micro-batches in turn.
"""

import collections
import copy
import hashlib
import math
import struct

import torch

from tests.support import compressors, layers, streaming

_REPLICAS = {"replica_size": 1, "comm_dtype": None}
DEFAULTS = {
    "lars": {
        "lars_coeff": 0.001,
        "lars_weight_decay": 0.0005,
        "epsilon": 0.0,
        "exclude_from_weight_decay": [],
        "exclude_1d": False,
    },
    "lamb": {"lamb_weight_decay": 0.01},
    "amp": {
        "dtype": "bfloat16",
        "mode": "autocast",
        "init_loss_scaling": 32768.0,
        "incr_every_n_steps": 1000,
    },
    "gradient_accumulation": {"k_steps": 1, "avg": True},
    "gradient_clip": {"max_norm": 1.0, "max_value": None},
    "sharding": {"stage": 1},
    "asp": {"n": 2, "m": 4, "mask_algo": "mask_1d"},
    "qat": {"weight_bits": 8, "activation_bits": 8},
    "float8": {"recipe": "tensorwise"},
    "ema": {"decay": 0.999},
    "fp16_allreduce": {"dtype": "float16"},
    "powersgd": {"rank": 1, "start_step": 1000},
    "dgc": {"rampup_begin_step": 0, "rampup_step": 1, "sparsity": [0.999], "min_numel": 16384},
    "bmuf": {
        "global_sync_iter": 50,
        "block_momentum": None,
        "block_lr": 1.0,
        "use_nbm": False,
        **_REPLICAS,
    },
    "localsgd": {"k_steps": 1, "begin_step": 1, **_REPLICAS},
    "adaptive_localsgd": {"init_k_steps": 1, "begin_step": 1, **_REPLICAS},
    "diloco": {"inner_steps": 500, "outer_lr": 0.7, "outer_momentum": 0.9, **_REPLICAS},
}


def half_sum(terms, dtype):
    """Each term is rounded, and so is their sum."""
    return sum(term.to(dtype).float() for term in terms).to(dtype).double()


def round_at_random(values, seed):
    """To bfloat16, one element at a time."""
    offset = int.from_bytes(hashlib.blake2b(seed.encode(), digest_size=2).digest())
    rounded = []
    for index, value in enumerate(values.flatten().tolist()):
        (bits,) = struct.unpack("I", struct.pack("f", value))
        bits = (bits + (40503 * index + offset) % 2**16) >> 16 << 16
        rounded += struct.unpack("f", struct.pack("I", bits))
    return torch.tensor(rounded, dtype=values.dtype, device=values.device).view(values.shape)


Term = collections.namedtuple("Term", "step rank weight unit loss gradients")


def weighted_sum(p, terms):
    total = torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float64))
    for term in terms:
        if p in term.gradients:
            total += term.unit * term.gradients[p].to(total.dtype)
    return total


def as_list(optimizer):
    return optimizer if isinstance(optimizer, list) else [optimizer]


def ranks_per_batch(strategy):
    """The oracle has one rank for so many, since they read the same batch."""
    axes = ("tensor_parallel", "pipeline", "context_parallel")
    return math.prod(strategy.get(f"{axis}_configs", {}).get("degree", 1) for axis in axes)


class Replica:
    """`model` has the precise weights. Where they are stored in half, a twin of it runs."""

    def __init__(self, job, ranks, settings):
        self.job, self.ranks, self.settings = job, ranks, settings
        torch.manual_seed(0)
        self.model = self.runner = job.model()
        self.optimizer = job.optimizer(self.model)
        self.scheduler = job.scheduler and job.scheduler(self.optimizer)
        self.names = {p: name for name, p in self.model.named_parameters()}
        self.window, self.micro_batches = [], 0
        self.velocity, self.updates, self.norms = {}, 0, []
        self.scale, self.good, self.wire, self.mode = 1.0, 0, None, None
        if amp := settings["amp"]:
            self.half, self.mode = getattr(torch, amp["dtype"]), amp["mode"]
            self.scale = amp["init_loss_scaling"] if amp["dtype"] == "float16" else 1.0
            self._autocast()
        self.masks = layers.masks_for(self.model, **settings["asp"]) if settings["asp"] else {}
        self._prune()
        layers.quantise(self.runner, settings["qat"], settings["float8"])
        if settings["fp16_allreduce"]:
            self.wire = getattr(torch, settings["fp16_allreduce"]["dtype"])
        self.compressor = compressors.chosen_by(settings, self.names)
        self.averages = {p: p.detach().clone() for p in self.names}

    def _autocast(self):
        full = torch.float32
        if self.mode != "autocast":
            full, self.wire = next(self.model.parameters()).dtype, self.half
            self.runner = copy.deepcopy(self.model).to(self.half)
            if self.mode == "memory_efficient":
                self.model.load_state_dict(self.runner.state_dict())
        plain = self.runner.forward

        def forward(*args):
            with torch.autocast(self.job.device, self.half):
                output = plain(*args)
            return output.to(full) if output.dtype == self.half else output

        self.runner.forward = forward

    @torch.no_grad()
    def _prune(self):
        for p, mask in self.masks.items():
            p.mul_(mask)

    def groups(self):
        return [group for each in as_list(self.optimizer) for group in each.param_groups]

    def parameters(self):
        return [p for group in self.groups() for p in group["params"]]

    @torch.no_grad()
    def store(self, occasion):
        """With no masters, only what half precision can hold is kept."""
        for p, name in self.names.items() if self.mode == "memory_efficient" else ():
            exact = self.half is torch.float16
            p.copy_(p.to(self.half) if exact else round_at_random(p, f"{name} {occasion}"))

    def micro_batch(self, step):
        self.job.before(self.model, self.optimizer, step)
        twins = {p: p for p in self.parameters()}
        if self.runner is not self.model:
            self.runner.load_state_dict(self.model.state_dict())
            twins |= dict(zip(self.model.parameters(), self.runner.parameters(), strict=True))
        losses = {rank: self.job.loss(self.runner, step, rank) for rank in self.ranks}
        # Half precision rounds a gradient as it is computed, so the factor on the loss matters.
        unit = float(max(weight for _, weight in losses.values()))
        is_float16 = self.mode and self.half is torch.float16
        is_float16 = is_float16 or any(p.dtype is torch.float16 for p in twins.values())
        for rank, (loss, weight) in losses.items():
            if weight:
                if step < self.job.released_steps or not is_float16:
                    unit = float(weight)
                wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
                (wide * (float(weight) / unit * self.scale)).backward()
                gradients = {p: twin.grad for p, twin in twins.items() if twin.grad is not None}
                self.window.append(Term(step, rank, float(weight), unit, loss.item(), gradients))
                for twin in twins.values():
                    twin.grad = None
        self.micro_batches += 1

    @torch.no_grad()
    def close_window(self, number):
        """Returns whether there was an update."""
        terms, count, self.window, self.micro_batches = self.window, self.micro_batches, [], 0
        weight = sum(term.weight for term in terms)
        self.loss = sum(term.weight * term.loss for term in terms) / weight if weight else None
        if not weight:
            return False
        window = self.settings["gradient_accumulation"]
        factor = (count if window and not window["avg"] else 1) / self.scale / weight
        used = [p for p in self.parameters() if any(p in term.gradients for term in terms)]
        compressor = self.compressor
        compressor = compressor if compressor and compressor.begin(self.updates) else None
        for p in used:
            if compressor:
                sums = [weighted_sum(p, [t for t in terms if t.rank == r]) for r in self.ranks]
                group = next(g for g in self.groups() if any(p is q for q in g["params"]))
                seen = p.to(self.half).to(p.dtype) if self.runner is not self.model else p
                own = [each * factor * len(sums) for each in sums]
                p.grad = compressor.mean(p, own, seen, group, self.optimizer.state[p])
            elif self.wire and len(self.ranks) > 1:
                p.grad = (self._sum_on_the_wire(p, terms) * factor).to(p.dtype)
            else:
                p.grad = (weighted_sum(p, terms) * factor).to(p.dtype)
        finite = all(p.grad.isfinite().all() for p in used)
        self._move_scale(finite)
        if finite:
            self.gradient_norms = {p: p.grad.abs().double().norm().item() for p in used}
            self.norms.append(math.hypot(*self.gradient_norms.values()))
            self._clip(used)
            if compressor:
                compressor.apply()
            self._rule()
            self._prune()
            self.store(f"{number} False")
            self.updates += 1
        for p in used:
            p.grad = None
        return finite

    def _sum_on_the_wire(self, p, terms):
        """From stage 2 on, each micro-batch travels by itself."""
        stage = self.settings["sharding"]["stage"] if self.settings["sharding"] else 0
        window = self.settings["gradient_accumulation"]
        steps = sorted({term.step for term in terms})
        total = 0
        for load in [[t for t in terms if t.step == s] for s in steps] if stage > 1 else [terms]:
            unit = sum(term.weight for term in load)
            if stage > 1 or not window or window["k_steps"] == 1:
                own = [(t.gradients[p], t.unit / unit) for t in load if p in t.gradients]
                parts = [g.to(torch.promote_types(g.dtype, self.wire)) * share for g, share in own]
            else:
                by_rank = [[term for term in load if term.rank == rank] for rank in self.ranks]
                parts = [weighted_sum(p, own) / unit for own in by_rank]
            total = total + unit * half_sum([torch.zeros_like(p), *parts], self.wire)
        return total

    def _rule(self):
        if self.settings["lars"]:
            self._lars(**self.settings["lars"])
        elif self.settings["lamb"]:
            self._lamb(**self.settings["lamb"])
        else:
            for optimizer in as_list(self.optimizer):
                optimizer.step()

    def _lamb(self, lamb_weight_decay):
        for group in self.groups():
            for w in (p for p in group["params"] if p.grad is not None):
                (beta1, beta2), (m, v, n) = group["betas"], self.velocity.get(w, (0, 0, 0))
                m, v = beta1 * m + (1 - beta1) * w.grad, beta2 * v + (1 - beta2) * w.grad**2
                self.velocity[w] = m, v, (n := n + 1)
                u = m / (1 - beta1**n) / ((v / (1 - beta2**n)).sqrt() + group["eps"])
                u += lamb_weight_decay * w
                w -= group["lr"] * (w.norm() / u.norm() if w.norm() * u.norm() else 1) * u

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
        names = self.names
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
        tier = ("bmuf", "localsgd", "adaptive_localsgd", "diloco")
        self.meeting = next((name for name in tier if self.settings[name]), None)
        size = world_size
        if self.meeting:
            size = max(
                self.settings[self.meeting]["replica_size"] // ranks_per_batch(job.strategy), 1
            )
        self.replicas = [
            Replica(job, range(first, first + size), self.settings)
            for first in range(0, world_size, size)
        ]
        self.windows, self.anchors, self.block_velocity = 0, {}, {}
        self.meetings, self.first = [], None
        config = self.settings.get(self.meeting) or {}
        streams = config.keys() & {"fragments", "delay"} or "int" in str(config.get("comm_dtype"))
        self.stream = streaming.Stream(self, config) if streams else None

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
        for index, p in enumerate(self.replicas[0].parameters()):
            self.anchors.setdefault(index, copy.deepcopy(p.detach()))
        self.windows += 1
        applied = [replica.close_window(self.windows) for replica in self.replicas]
        if self.stream:
            self.stream.after_window(self._is_due())
        elif self.meeting and self._is_due():
            self.block_step()
        for replica, updated in zip(self.replicas, applied, strict=True):
            if updated and (ema := self.settings["ema"]):
                for p, e in replica.averages.items():
                    replica.averages[p] = ema["decay"] * e + (1 - ema["decay"]) * p.detach()
            if (updated or self.meeting) and replica.scheduler:
                for optimizer in as_list(replica.optimizer):
                    optimizer.step()  # With no gradients it does nothing but quiet the scheduler.
                replica.scheduler.step()

    def _is_due(self):
        config, n = self.settings[self.meeting], self.windows
        if self.meeting in ("bmuf", "diloco"):
            return n % (config.get("global_sync_iter") or config["inner_steps"]) == 0
        if self.meeting == "localsgd":
            return n <= config["begin_step"] or (n - config["begin_step"]) % config["k_steps"] == 0
        loss = sum(replica.loss for replica in self.replicas) / len(self.replicas)
        lr, k = self.replicas[0].groups()[0]["lr"], config["init_k_steps"]
        if n == 1:
            self.first, self.next_meeting = loss / lr, config["begin_step"] + k
        if n == self.next_meeting:
            self.next_meeting += min(max(math.ceil((k * loss / lr / self.first) ** 0.5), 1), 16)
            return True
        return n <= config["begin_step"]

    def outer_step(self, index, drift):
        config, s = self.settings[self.meeting], self.block_velocity.get(index, 0)
        if self.meeting == "bmuf":
            momentum = config["block_momentum"]
            momentum = 1 - 1 / len(self.replicas) if momentum is None else momentum
            s = self.block_velocity[index] = momentum * s + config["block_lr"] * drift
            return s + (momentum * s if config["use_nbm"] else 0)
        if self.meeting == "diloco":
            s = self.block_velocity[index] = config["outer_momentum"] * s + drift
            return config["outer_lr"] * (drift + config["outer_momentum"] * s)
        return drift

    @torch.no_grad()
    def block_step(self):
        config = self.settings[self.meeting]
        wire = config["comm_dtype"] and getattr(torch, config["comm_dtype"])
        for index, copies in enumerate(zip(*(r.parameters() for r in self.replicas), strict=True)):
            drifts = [self.anchors[index] - w for w in copies]
            drift = (half_sum(drifts, wire) if wire else sum(drifts)) / len(copies)
            step = self.outer_step(index, drift)
            self.anchors[index] = self.anchors[index] - (step.to(wire) if wire else step)
            for p in copies:
                p.copy_(self.anchors[index])
        for replica in self.replicas:
            replica.store(f"{self.windows} True")
        self.meetings.append(self.windows)
