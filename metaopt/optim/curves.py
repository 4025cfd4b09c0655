"""Learning rates as pure functions of the step, and how a config names them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field
from typing import Any, Literal

from metaopt.errors import StrategyError
from metaopt.options.config_file import Section
from metaopt.options.typed import filled, located, option, pick, squeezed


@dataclass(kw_only=True)
class Curve:
    """A constant rate, and what all curves have. `steps` includes the warm-up."""

    lr: float = option(MISSING, "The rate where the curve begins.", at_least=0)
    steps: int | None = option(None, "How long it lasts in a list.", at_least=1)
    warmup_steps: int = option(0, "The curve begins after a ramp of this length.", at_least=0)
    warmup_lr: float = option(0.0, "The rate where the ramp begins.", at_least=0)
    warmup_type: Literal["linear", "log"] = option("linear", "The shape of the ramp.")
    interval: float = option(1.0, "The rate changes only this often.", at_least=1)
    offset: int = option(0, "Added to the step.", at_least=0)

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < self.warmup_steps:
            raise ValueError("steps includes the warm-up, so it can't be below warmup_steps.")

    def __call__(self, step: int) -> float:
        t = _floor((step + self.offset) / self.interval) * self.interval
        if t >= self.warmup_steps:
            return self.rate(t - self.warmup_steps)
        done = t / self.warmup_steps
        if self.warmup_type == "log":
            done = math.log(t + 1, max(2, self.warmup_steps))
        return _between(self.warmup_lr, self.rate(0), done)

    def rate(self, t: float) -> float:
        """`t` counts from the end of the warm-up."""
        return self.lr


@dataclass(kw_only=True)
class _Descent(Curve):
    steps: int = option(MISSING, "The step at which it reaches end_lr.", at_least=1)
    end_lr: float = option(0.0, "The rate from then on.", at_least=0)

    def _done(self, t: float) -> float:
        span = self.steps - self.warmup_steps
        return t / span if t < span else float(t > 0)


@dataclass(kw_only=True)
class Linear(_Descent):
    def rate(self, t: float) -> float:
        return _between(self.lr, self.end_lr, self._done(t))


@dataclass(kw_only=True)
class Polynomial(_Descent):
    power: float = option(1.0, "Of the share of steps that are left.", above=0)

    def rate(self, t: float) -> float:
        return _between(self.end_lr, self.lr, (1 - self._done(t)) ** self.power)


@dataclass(kw_only=True)
class CosineDecay(_Descent):
    def rate(self, t: float) -> float:
        return _between(self.end_lr, self.lr, _cosine(self._done(t)))


@dataclass(kw_only=True)
class CosineAnnealing(Curve):
    period: int = option(MISSING, "Steps down to end_lr. Then it climbs again.", at_least=1)
    end_lr: float = option(0.0, "The lowest rate.", at_least=0)

    def rate(self, t: float) -> float:
        return _between(self.end_lr, self.lr, _cosine(t / self.period))


@dataclass(kw_only=True)
class WarmRestarts(CosineAnnealing):
    period_factor: float = option(1.0, "Each period is this times the last.", at_least=1)
    gamma: float = option(1.0, "Multiplies both ends at each restart.", at_least=0)

    def rate(self, t: float) -> float:
        done, growth = t / self.period, self.period_factor
        if growth == 1:
            restarts, done = divmod(done, 1)
        else:
            restarts = _floor(math.log(1 + done * (growth - 1), growth))
            done = (done - (growth**restarts - 1) / (growth - 1)) / growth**restarts
        return _between(self.end_lr, self.lr, _cosine(done)) * math.pow(self.gamma, restarts)


@dataclass(kw_only=True)
class _Decay(Curve):
    gamma: float = option(MISSING, "How fast it decays.", at_least=0)
    decay_steps: float = option(1.0, "The unit of time.", above=0)
    staircase: bool = option(False, "Counts only whole units.")

    def _units(self, t: float) -> float:
        return _floor(t / self.decay_steps) if self.staircase else t / self.decay_steps


@dataclass(kw_only=True)
class Exponential(_Decay):
    min_lr: float = option(0.0, "A floor.", at_least=0)

    def rate(self, t: float) -> float:
        return max(self.lr * math.pow(self.gamma, self._units(t)), self.min_lr)


@dataclass(kw_only=True)
class InverseExponentialTimeDecay(_Decay):
    step_exponent: float = option(1.0, "The power of the step.", at_least=0)

    def rate(self, t: float) -> float:
        return self.lr / (1 + self.gamma * self._units(t**self.step_exponent))


@dataclass(kw_only=True)
class InverseSqrt(Curve):
    flat_steps: int = option(1, "The decay begins here, or after the warm-up.", at_least=1)
    scale: float = option(1.0, "Multiplies the rate.", at_least=0)

    def rate(self, t: float) -> float:
        start = max(self.flat_steps, self.warmup_steps)
        return self.lr * self.scale * math.sqrt(start / max(t + self.warmup_steps, start))


@dataclass(kw_only=True)
class Step(Curve):
    step_size: int = option(MISSING, "Steps from one drop to the next.", at_least=1)
    gamma: float = option(0.1, "The factor of a drop.", at_least=0)

    def rate(self, t: float) -> float:
        return self.lr * math.pow(self.gamma, t // self.step_size)


@dataclass(kw_only=True)
class MultiStep(Curve):
    milestones: list[float] = option(MISSING, "The drops, from the start of the warm-up.")
    gamma: float = option(0.1, "The factor of a drop.", at_least=0)

    def rate(self, t: float) -> float:
        now = t + self.warmup_steps + _SLACK
        return self.lr * self.gamma ** sum(milestone <= now for milestone in self.milestones)


@dataclass(kw_only=True)
class PiecewiseConstant(Curve):
    values: list[float] = option(MISSING, "The rates.", at_least=0)
    boundaries: list[int] = option(MISSING, "Where each later one begins.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.values) != len(self.boundaries) + 1 or self.boundaries != sorted(
            self.boundaries
        ):
            raise ValueError("boundaries must rise, and be one fewer than values.")
        self.lr = self.values[0]

    def rate(self, t: float) -> float:
        return self.values[bisect.bisect_right(self.boundaries, t + self.warmup_steps)]


@dataclass(kw_only=True)
class Multiplicative(Curve):
    gamma: float = option(MISSING, "Multiplies the rate at each step.", at_least=0)

    def rate(self, t: float) -> float:
        return self.lr * math.pow(self.gamma, t)


@dataclass(kw_only=True)
class Lambda(Curve):
    # A function's repr has its address, and ranks compare their curves by repr.
    function: Literal["cerebras"] | Callable[[int], float] = field(repr=False)
    """From the step to a factor. A file can hold no code, but can name Cerebras's fixed one."""

    def rate(self, t: float) -> float:
        if self.function == "cerebras":
            return self.lr**2 * t / 30 * math.pow(0.95, t)
        return self.lr * self.function(int(t))


@dataclass(kw_only=True)
class Cyclic(Curve):
    max_lr: float = option(MISSING, "The peak.", at_least=0)
    step_size_up: int = option(2000, "Steps up to the peak.", at_least=1)
    step_size_down: int | None = option(None, "Steps back. None is as many.", at_least=1)
    mode: Literal["triangular", "triangular2", "exp_range"] = option(
        "triangular", "triangular2 halves the height each cycle. exp_range scales it by gamma^t."
    )
    gamma: float = option(1.0, "For exp_range.", at_least=0)
    peak_gamma: float = option(1.0, "Multiplies max_lr after each cycle.", at_least=0)

    def rate(self, t: float) -> float:
        up, down = self.step_size_up, self.step_size_down or self.step_size_up
        cycles, within = divmod(t, up + down)
        height = min(within / up, (up + down - within) / down)
        if self.mode != "triangular":
            height *= 0.5**cycles if self.mode == "triangular2" else self.gamma**t
        return _between(self.lr, self.max_lr * self.peak_gamma**cycles, height)


@dataclass(kw_only=True)
class OneCycle(Curve):
    steps: int = option(MISSING, "The length of the cycle.", at_least=1)
    max_lr: float = option(MISSING, "The peak.", at_least=0)
    pct_start: float = option(0.3, "The share of the steps that rise.", at_least=0, at_most=1)
    final_div_factor: float = option(1e4, "It ends at lr divided by this.", above=0)
    three_phase: bool = option(False, "Comes back to lr as fast as it rose, then goes on down.")
    anneal_strategy: Literal["cos", "linear"] = option("cos", "The shape of each phase.")

    def rate(self, t: float) -> float:
        steps = self.steps - self.warmup_steps
        peak, last = self.pct_start * steps - 1, self.lr / self.final_div_factor
        back = [(2 * peak, self.lr)] if self.three_phase else []
        points = [(0, self.lr), (peak, self.max_lr), *back, (steps - 1, last)]
        for (start, first), (end, second) in itertools.pairwise(points):
            if t < end:
                done = (t - start) / (end - start)
                shape = done if self.anneal_strategy == "linear" else 1 - _cosine(done)
                return _between(first, second, shape)
        return last


@dataclass(kw_only=True)
class Succession(Curve):
    """Each but the last lasts for its `steps`, and the next begins at its own step 0."""

    schedules: list[Curve]

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(curve.steps is None for curve in self.schedules[:-1]):
            raise ValueError("each entry of a list but the last needs steps.")
        self.lr = self.schedules[0].lr

    def rate(self, t: float) -> float:
        for curve in self.schedules[:-1]:
            assert curve.steps is not None
            if t < curve.steps:
                return curve(int(t))
            t -= curve.steps
        return self.schedules[-1](int(t))


@dataclass(kw_only=True)
class Chain(Curve):
    """The first one's rate, times each other's rate divided by its `lr`."""

    schedules: list[Curve]

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(curve.lr == 0 for curve in self.schedules[1:]):
            raise ValueError(
                "the later entries of a chain are divided by their lr, so it can't be 0."
            )
        self.lr = self.schedules[0].lr

    def rate(self, t: float) -> float:
        first, *others = self.schedules
        return first(int(t)) * math.prod(curve(int(t)) / curve.lr for curve in others)


CURVES: dict[str, type[Curve]] = {
    "constant": Curve,
    "linear": Linear,
    "polynomial": Polynomial,
    "cosine_decay": CosineDecay,
    "cosine_annealing": CosineAnnealing,
    "warm_restarts": WarmRestarts,
    "exponential": Exponential,
    "inverse_exponential_time_decay": InverseExponentialTimeDecay,
    "inverse_sqrt": InverseSqrt,
    "step": Step,
    "multi_step": MultiStep,
    "piecewise_constant": PiecewiseConstant,
    "multiplicative": Multiplicative,
    "lambda": Lambda,
    "cyclic": Cyclic,
    "one_cycle": OneCycle,
    "sequence": Succession,
    "chain": Chain,
}
_ALIASES = {
    "cosine": "cosine_decay",
    "cosineannealingwarmrestarts": "warm_restarts",
    "inversesquareroot": "inverse_sqrt",
    "inversesquarerootdecay": "inverse_sqrt",
    "sequential": "sequence",
    "chained": "chain",
    "chainedscheduler": "chain",
}


def curve_name(spelling: object) -> str:
    """A key of `CURVES`. The spelling may end in `LR`, as the names of torch's classes do."""
    bare = squeezed(spelling).removesuffix("lr")
    known = {squeezed(name): name for name in CURVES} | _ALIASES
    return known.get(bare) or pick(spelling, CURVES, "schedule")


def read_curve(spec: Any, lr: float, label: str = "schedule") -> Curve:
    """`spec` is part of a document: a name, a mapping or a list. `lr` is the default rate."""
    if isinstance(spec, list | str):
        parts = spec
        spec = Section()
        spec.update(
            {"type": "sequence", "schedules": parts} if isinstance(parts, list) else {"type": parts}
        )
    if not isinstance(spec, Mapping):
        raise StrategyError(f"{label} must be a name, a mapping or a list, but got {spec!r:.80}.")
    assert isinstance(spec, Section)
    with located(spec, "type"):
        if "type" not in spec:
            raise StrategyError(
                f"{label} needs a type, but has only {', '.join(spec) or 'nothing'}."
            )
        kind = CURVES[curve_name(spec["type"])]
    values = spec.without("type")
    values.setdefault("lr", lr)
    if kind in (Succession, Chain) and "schedules" in values:
        with located(spec, "schedules"):
            if not (isinstance(parts := values["schedules"], list) and parts):
                raise StrategyError(f"{label} needs a list of at least one schedule.")
            values["schedules"] = [
                read_curve(part, values["lr"], f"{label}[{i}]") for i, part in enumerate(parts)
            ]
    with located(spec, "type"):
        return filled(kind, values, label)


_SLACK = 1e-9
"""An interval need not be whole, and 0.3/0.1 must not round down to 2."""


def _floor(x: float) -> int:
    return math.floor(x + _SLACK)


def _between(start: float, end: float, share: float) -> float:
    return start * (1 - share) + end * share


def _cosine(x: float) -> float:
    return (1 + math.cos(math.pi * x)) / 2
