"""Optimizers of the kinds that people bring from outside torch."""

import torch

import metaopt


class ScheduleFree(torch.optim.Optimizer):
    """Trains at a point between SGD's iterate z and its running mean. `eval` moves to the mean.

    After Defazio et al., "The Road Less Scheduled".
    """

    def __init__(self, parameters, lr=0.1, beta=0.8):
        super().__init__(parameters, {"lr": lr, "beta": beta, "count": 0, "training": True})

    def train(self):
        self._move(True, lambda beta: 1 - beta)

    def eval(self):
        self._move(False, lambda beta: 1 - 1 / beta)

    @torch.no_grad()
    def _move(self, training, share):
        for group in self.param_groups:
            for p in group["params"] if group["training"] != training else ():
                if "z" in self.state[p]:
                    p.lerp_(self.state[p]["z"], share(group["beta"]))
            group["training"] = training

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["training"]
            group["count"] += 1
            lr, beta, share = group["lr"], group["beta"], 1 / group["count"]
            for p in (p for p in group["params"] if p.grad is not None):
                z = self.state[p].setdefault("z", p.clone())
                p.lerp_(z, share).sub_(p.grad, alpha=lr * (1 - beta * (1 - share)))
                z.sub_(p.grad, alpha=lr)


class Lookahead(torch.optim.Optimizer):
    """Wraps another optimizer, whose state and whose count of steps are in `state_dict` alone.

    After Zhang et al., "Lookahead Optimizer: k steps forward, 1 step back".
    """

    def __init__(self, inner, period=3):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.period, self.count = inner, period, 0
        self.param_groups = inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        used = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        slow = [self.state[p].setdefault("slow", p.clone()) for p in used]
        self.inner.step()
        self.count += 1
        if self.count % self.period == 0:
            for p, anchor in zip(used, slow, strict=True):
                p.copy_(anchor.lerp_(p, 0.5))

    def state_dict(self):
        return super().state_dict() | {"inner": self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.count = self.inner.param_groups, state["count"]


class ShardedLookahead(Lookahead):
    """The same, declared elementwise."""


class WarmingSGD(torch.optim.SGD):
    """Scales gradients by a count of steps, which it keeps in an attribute."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.grad.mul_(self.count / (self.count + 4))
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["count"]


class DecayingSGD(torch.optim.Optimizer):
    """Keeps its count of steps in `state`, under a key that is no parameter."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.sub_(p.grad, alpha=group["lr"] / self.state["count"])


for _class in (ScheduleFree, ShardedLookahead, WarmingSGD, DecayingSGD):
    metaopt.declare(_class, "elementwise")
