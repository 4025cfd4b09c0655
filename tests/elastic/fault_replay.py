"""The job of the fault run, and what one process makes of the meetings that its replicas record."""

import copy
import itertools
from dataclasses import dataclass, field

import torch

REPLICAS, RATE, MOMENTUM, OUTER_RATE, OUTER_MOMENTUM = 3, 0.02, 0.5, 0.7, 0.6
FORMS = {
    "plain": {"inner_steps": 2, "fragments": 1, "delay": 0},
    "streaming": {"inner_steps": 4, "fragments": 2, "delay": 1, "local_share": 0.5},
}
"""In both, the replicas meet after every second window, from `inner_steps` on."""


def batch(window, data_rank):
    generator = torch.Generator().manual_seed(100 * window + data_rank)
    return torch.randn(3, 8, dtype=torch.float64, generator=generator).split([5, 3], dim=1)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(5, 3, bias=False) for _ in range(2))
        self.register_buffer("windows", torch.tensor(0))
        self.double()

    def forward(self, x):
        return self.blocks[0](x) + self.blocks[1](x.square())

    def weights(self):
        return torch.stack([block.weight.detach() for block in self.blocks])


@dataclass
class State:
    """Of one replica. Each tensor has a row for each block."""

    weights: torch.Tensor
    anchor: torch.Tensor
    momentum: torch.Tensor
    velocity: torch.Tensor
    windows: int = 0
    in_flight: list = field(default_factory=list)

    def train_to(self, windows, data_ranks, form):
        while self.windows < windows:
            batches = [batch(self.windows, rank) for rank in data_ranks]
            x, y = map(torch.cat, zip(*batches, strict=True))
            inputs = torch.stack([x, x.square()])
            error = (inputs @ self.weights.mT).sum(0) - y
            self.momentum = MOMENTUM * self.momentum + 2 * error.T @ inputs / y.numel()
            self.weights, self.windows = self.weights - RATE * self.momentum, self.windows + 1
            self.apply_what_is_due(form)

    def apply_what_is_due(self, form):
        if self.in_flight and self.in_flight[0] == self.windows:
            (_, rows, drift), self.in_flight = self.in_flight, []
            self.velocity[rows] = OUTER_MOMENTUM * self.velocity[rows] + drift
            self.anchor[rows] -= OUTER_RATE * (drift + OUTER_MOMENTUM * self.velocity[rows])
            share = form.get("local_share", 0)
            self.weights[rows] = share * self.weights[rows] + (1 - share) * self.anchor[rows]


def replay(records, ranks, form):
    """Requires every recorded weight from the recorded membership. Returns the largest gap."""
    form, first = FORMS[form], Model().weights()
    counted = {}  # By meeting and replica, the state as the step of that meeting ends.
    taken = {(r["lineage"], r["replica"]): r["donor"] for r in records if "donor" in r}
    loaded = {(r["lineage"], r["replica"]): r["loaded"] for r in records if "loaded" in r}

    def state_of(lineage, replica):
        return counted[lineage, taken.get((lineage, replica), replica)]

    for meeting in (each for each in records if "counted" in each):
        lineage, windows, states = meeting["lineage"], meeting["windows"], {}
        for number in meeting["counted"] if (lineage, meeting["replica"]) not in counted else ():
            start = State(first, first, 0 * first, 0 * first)
            if windows:
                start = state_of(*loaded.get(key := (meeting["parent"], number), key))
            states[number] = State(**{k: copy.deepcopy(v) for k, v in vars(start).items()})
            states[number].train_to(windows, range(number * ranks, (number + 1) * ranks), form)
        rows = [0, 1] if form["fragments"] == 1 else [windows // 2 % 2]
        drift = sum((each.anchor - each.weights)[rows] / len(states) for each in states.values())
        for number, state in states.items():
            state.in_flight = [windows + form["delay"], rows, drift] if windows else []
            state.apply_what_is_due(form)
            counted[lineage, number] = state

    gap = 0.0
    for each in (each for each in records if "weights" in each and each["is_current"]):
        found = torch.tensor(each["weights"], dtype=torch.float64)
        gap = max(gap, (found - state_of(each["lineage"], each["replica"]).weights).abs().max())
    assert gap < 1e-9, gap
    return float(gap)


def check_exports(exports, records):
    """Each is the mean of what some replicas held, at the window that it names."""
    held = {}
    for each in (each for each in records if "weights" in each):
        held.setdefault(each["windows_so_far"], []).append(each["weights"])
    for export in exports:
        found = torch.tensor([export[f"blocks.{n}.weight"] for n in (0, 1)], dtype=torch.float64)
        views = torch.tensor(held[export["windows"]], dtype=torch.float64)
        sets = (s for n in range(REPLICAS) for s in itertools.combinations(views, n + 1))
        assert any((torch.stack(each).mean(0) - found).abs().max() < 1e-12 for each in sets), export
