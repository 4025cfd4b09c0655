"""`verify`: a few updates on the ranks, beside the same updates in one process."""

from __future__ import annotations

import copy
import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.cluster import Cluster, init
from metaopt.comm.agreement import together
from metaopt.errors import MetaoptError, StrategyWarning
from metaopt.model.batch import Batch, checked_loss
from metaopt.model.names import names_in
from metaopt.model.precision import full_float32
from metaopt.optim.norms import widened
from metaopt.planning.plan import Plan
from metaopt.plugin import registry
from metaopt.runtime.compose import compose_on
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of
from metaopt.runtime.state_dict import full_state_dict
from metaopt.strategy import DistributedStrategy

Build = Callable[[], tuple[nn.Module, Any]]
Loss = Callable[[Any, Any], Any]
Step = Callable[[Any, ComposedOptimizer, Any], object]

_NO_TWIN = ("replica", "compression")
"""The tiers whose very purpose is a result that one process would not get."""


@dataclass
class Report:
    """What `verify` found. It is true if all is well, and prints as a few lines."""

    updates: int
    tolerance: float
    differing: dict[str, float] = field(default_factory=dict)
    """The parameters that differ, each with the difference as a share of how far it moved."""
    problems: list[str] = field(default_factory=list)
    """Mistakes in the script, such as ranks that read the same data."""
    unchecked: list[str] = field(default_factory=list)
    """The toggles that were off in both runs, since one process has no form of them."""

    def __bool__(self) -> bool:
        return not (self.differing or self.problems)

    def __str__(self) -> str:
        verdict = "the ranks compute what one process does" if self else "something is wrong"
        lines = [f"After {self.updates} updates, {verdict} (tolerance {self.tolerance:g})."]
        lines += [f"  {problem}" for problem in self.problems]
        worst = sorted(self.differing.items(), key=lambda item: -item[1])
        lines += [f"  {name} differs by {share:.2g} of its change." for name, share in worst[:10]]
        lines += [f"  So do {len(worst) - 10} more parameters."] * (len(worst) > 10)
        lines += [f"  {name} was off: one process has no form of it." for name in self.unchecked]
        return "\n".join(lines)


def verify(
    build: Build,
    strategy: DistributedStrategy,
    batches: Iterable[Any],
    loss: Loss,
    *,
    step: Step | None = None,
    updates: int = 3,
    tolerance: float | None = None,
) -> Report:
    """Collective. Check that the ranks train as one process does on all their batches.

    Rank 0 runs that one process, so it must have room for the whole model. TF32 is off in both.

    Args:
        build: Returns a new model on `cluster.device`, and its optimizer.
        batches: This rank's.
        loss: `loss(model, batch)` returns the mean loss, or that and the number of items in it.
        step: `step(model, optimizer, batch)` is the body of your own loop, to run on the ranks.
        tolerance: By default 1e-3, or 5e-2 under half precision.
    """
    cluster = init()
    group, unchecked = cluster.everyone, []
    gpus = [cluster.device] if cluster.device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), full_float32():
        with together(group):
            if not (isinstance(updates, int) and updates > 0):
                raise MetaoptError(f"updates must be a whole number above 0, but is {updates!r}.")
            strategy, built = copy.deepcopy(strategy), build()
            # Both runs seed each micro-batch, so `compose` must not give forward other seeds.
            torch.default_generator.manual_seed(cluster.rank)
            for member in registry.members():
                lacks_twin = member.tier in _NO_TWIN or member.name == "elastic"
                if lacks_twin and getattr(strategy, member.name):
                    member.disable(strategy)
                    unchecked.append(member.name)
        model, optimizer = compose_on(cluster, *built, strategy)
        plan, start = optimizer.plan, full_state_dict(model)
        window = plan.innermost().micro_batches
        with together(group):
            own = list(itertools.islice(batches, updates * window))
            if len(own) < updates * window:
                raise MetaoptError(
                    f"{updates} updates take {updates * window} batches on each rank, but there "
                    f"are {len(own)}. Lower updates."
                )
        on_ranks, units = _Run(model, optimizer, loss, step), []
        for number, batch in enumerate(own):
            on_ranks.micro_batch(batch, number, optimizer.topology.data_rank)
            units.append(driver_of(optimizer).job.window.last_unit)
        ended, every_batch = full_state_dict(model), cluster.of_each_batch(own)

        halves = any(member.tier == "precision" for member, _ in plan.stack) or any(
            parameter.dtype.itemsize == 2 for parameter in model.parameters()
        )
        default = 5e-2 if halves else 1e-3
        report = Report(updates, default if tolerance is None else tolerance, unchecked=unchecked)
        report.problems += _repeated_data(every_batch)
        with together(group):
            if cluster.is_main:
                alone = _run_alone(cluster, build, plan, start, every_batch, loss, units)
                report.problems += alone.divides_by(window) + on_ranks.strays_from(alone, report)
                report.differing = alone.differences(start, ended, report.tolerance)
    return group.gather_objects(report)[0]  # type: ignore[no-any-return]


def _run_alone(
    cluster: Cluster,
    build: Build,
    plan: Plan,
    start: dict[str, Any],
    every_batch: Sequence[Sequence[Any]],
    loss: Loss,
    units: Sequence[float | None],
) -> _Run:
    """Each rank's micro-batches in turn, as one long window."""
    strategy, ranks = copy.deepcopy(plan.strategy), len(every_batch)
    window = plan.innermost().micro_batches
    for member, context in plan.stack:
        if member.claim_axis(context):
            member.disable(strategy)
    strategy.sharding, strategy.auto, strategy.engine = False, False, "native"
    strategy.gradient_accumulation = True
    strategy.gradient_accumulation_configs["k_steps"] = window * ranks
    undoes_mean = window > 1 and not strategy.gradient_accumulation_configs["avg"]
    strategy.gradient_accumulation_configs["avg"] = not undoes_mean
    with warnings.catch_warnings(action="ignore", category=StrategyWarning):
        model, optimizer = compose_on(cluster.alone(), *build(), strategy)
    getattr(model, "_orig_mod", model).load_state_dict(start)
    if plan.innermost().axis_size("pipeline") > 1:
        loss = _in_parts(loss, plan.strategy.pipeline_configs["micro_batches"])
    run = _Run(model, optimizer, loss, None)
    run.watch_gradients()
    for number, batches in enumerate(zip(*every_batch, strict=True)):
        if undoes_mean and number % window == 0:
            driver_of(optimizer).job.window.factor /= ranks
        for rank, batch in enumerate(batches):
            # Half precision then rounds as on the ranks.
            driver_of(optimizer).job.window.unit = units[number]
            run.micro_batch(_to(batch, cluster.device), number, rank)
    return run


def _as_batch(loss: Loss, model: nn.Module, batch: Any) -> Batch:
    """A loss that comes with no weight counts 1 for the whole batch, and each row alike."""
    rows = Batch.computed_by(lambda _: None, batch).rows

    def weighted(part: Any) -> Any:
        if isinstance(result := loss(model, part), tuple):
            return result
        return result, Batch.computed_by(weighted, part).rows / rows if rows else 1.0

    return Batch.computed_by(weighted, batch)


def _in_parts(loss: Loss, count: int) -> Loss:
    """What couples rows, such as a router's auxiliary loss, sees one of a pipeline's parts."""

    def whole(model: nn.Module, batch: Any) -> tuple[torch.Tensor, float]:
        terms = [part.loss(model) for part in _as_batch(loss, model, batch).split(count)]
        total = sum(weight for _, weight in terms)
        shares = [mean * (weight / total) for mean, weight in terms if weight]
        return checked_loss(torch.stack(shares).sum() if shares else terms[0][0], total)

    return whole


class _Run:
    def __init__(
        self, model: nn.Module, optimizer: ComposedOptimizer, loss: Loss, step: Step | None
    ) -> None:
        self._model, self._optimizer, self._loss, self._step = model, optimizer, loss, step
        self._norms: list[float] = []
        self._last_factors: set[float] = set()
        self._pull: dict[str, torch.Tensor] = {}
        """For each element, the smallest gradient other than 0 that a window gave it."""
        self._sums: dict[str, torch.Tensor] = {}
        self._weight = 1.0

    def watch_gradients(self) -> None:
        for parameter, name in names_in(self._model).items():

            def note(gradient: torch.Tensor, name: str = name) -> None:
                self._sums[name] = self._sums.get(name, 0.0) + self._weight * gradient.to(
                    widened(gradient.dtype)
                )

            if parameter.requires_grad:
                parameter.register_hook(note)

    def micro_batch(self, batch: Any, number: int, rank: int) -> None:
        torch.manual_seed(number * 1_000_003 + rank)  # So that dropout draws alike in both runs.
        if self._step is not None:
            self._step(self._model, self._optimizer, batch)
        elif driver_of(self._optimizer).needs_train_batch:
            driver_of(self._optimizer).run_batch(_as_batch(self._loss, self._model, batch))
            self._optimizer.step()
        else:
            result = self._loss(self._model, batch)
            loss, weight = result if isinstance(result, tuple) else (result, 1.0)
            factor = _last_factor(loss)
            self._last_factors.add(
                1.0 if math.isclose(factor * weight, 1, rel_tol=1e-2) else factor
            )
            self._weight = float(weight)
            self._optimizer.minimize(loss, weight)
        if (norm := self._optimizer.last_step.grad_norm) is not None:
            self._norms.append(norm)
            for name, total in self._sums.items():
                size = total.abs().nan_to_num(0.0, 0.0) / self._optimizer.last_step.loss_scale
                least = self._pull.get(name, size)
                self._pull[name] = torch.where(
                    (least > 0) & (size > 0), least.minimum(size), least + size
                )
            self._sums.clear()

    def divides_by(self, window: int) -> list[str]:
        if window > 1 and all(
            math.isclose(f * window, 1, rel_tol=1e-2) for f in self._last_factors
        ):
            return [_DIVIDES.format(window)]
        return []

    def strays_from(self, alone: _Run, report: Report) -> list[str]:
        """Adam or LARS would hide a gradient of the wrong size from the weights."""
        if not alone._optimizer.updates:
            return ["No update was applied, so nothing was compared. Is the loss finite?"]
        if len(self._norms) != len(alone._norms):
            return [f"The ranks closed {len(self._norms)} windows. Call step() after every batch."]
        window = self._optimizer.plan.innermost().micro_batches
        for found, expected in zip(self._norms, alone._norms, strict=True):
            if math.isfinite(expected) and not abs(found - expected) <= report.tolerance * expected:
                problem = f"The gradient's norm is {found:.4g}, but in one process {expected:.4g}."
                divided = math.isclose(found * window, expected, rel_tol=report.tolerance)
                return [problem, _DIVIDES.format(window)][: 1 + divided]
        return []

    def differences(
        self, start: dict[str, Any], ended: dict[str, Any], tolerance: float
    ) -> dict[str, float]:
        """Elements count by their least gradient. Where that is rounding, so is Adam's step."""
        expected, sums = full_state_dict(self._model), {}
        for name in names_in(self._model).values():
            pull = self._pull.get(name, 1.0)
            gap, change = ((state[name] - expected[name]).abs() for state in (ended, start))
            sums[name] = (gap * pull).sum().item(), (change * pull).sum().item()
        floor = tolerance * sum(sums[name][1] for name in self._pull) / max(len(self._pull), 1)
        shares = {name: gap / max(change, floor, 1e-300) for name, (gap, change) in sums.items()}
        return {name: share for name, share in shares.items() if not share <= tolerance}


_DIVIDES = "The loss is divided by k_steps ({}), but the window takes the mean itself. Don't."


def _last_factor(loss: Any) -> float:
    """The number by which the loss's last operation multiplied it."""
    node = getattr(loss, "grad_fn", None)
    if node is None or not node.name().startswith(("DivBackward", "MulBackward")):
        return 1.0
    with torch.no_grad():
        factors = [each for each in node(torch.ones_like(loss)) if each is not None]
    return float(factors[0]) if len(factors) == 1 else 1.0


def _repeated_data(every_batch: Sequence[Sequence[Any]]) -> list[str]:
    seen: dict[bytes, int] = {}
    for rank, batches in enumerate(every_batch):
        digest = hashlib.blake2b()
        torch_private.map_leaves(lambda leaf, into=digest: into.update(_bytes(leaf)), batches)  # type: ignore[misc]
        if (first := seen.setdefault(digest.digest(), rank)) != rank:
            return [f"Ranks {first} and {rank} read the same data. Use cluster.sampler(dataset)."]
    return []


def _bytes(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        flat = leaf.detach().cpu().to_dense().reshape(-1).contiguous()
        return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return repr(leaf).encode()


def _to(batch: Any, device: torch.device) -> Any:
    """A tensor from another rank's GPU goes to this one's."""
    return torch_private.map_leaves(
        lambda leaf: leaf.to(device) if getattr(leaf, "is_cuda", False) else leaf, batch
    )
