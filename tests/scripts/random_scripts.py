"""Training scripts that are drawn at random from ordinary habits, and two ways to run one."""

import copy
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import lr_scheduler

import metaopt
from tests.scripts.optimizers import Lookahead, ScheduleFree, WarmingSGD
from tests.support import jobs
from tests.support.injections import INJECTIONS, side_loss

STEPS = 9

OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-4, weight_decay=0.1),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, lr=0.05, eps=1e-4, lr_decay=0.1),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.05),
    "lookahead": lambda groups: Lookahead(OPTIMIZERS["sgd"](groups), period=2),
    "subclass": lambda groups: WarmingSGD(groups, lr=0.1, momentum=0.5),
    "schedule-free": ScheduleFree,
}
SCHEDULERS = {
    "no scheduler": None,
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8),
    "stepwise": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
}
HABITS = [
    "tied weights",
    "a branch that some batches take",
    "a layer that starts frozen",
    "no decay on biases",
    "a hook that masks a gradient",
    "a hook that clamps a gradient",
    "a forward hook",
    "a step hook",
    "empty batches",
    "plain backward",
    "a layer that renormalises its weight",
    "a side loss",
    "a penalty on a weight",
    "layers that some batches skip",
    "an injected gradient",
    "a gradient that crosses ranks",
]
"""These hold for a whole script."""
EVENTS = [
    "edit in place",
    "edit through data",
    "assign to data",
    "load first weights",
    "freeze",
    "unfreeze",
    "add a group",
    "set the rate",
    "evaluate",
    "evaluate on one rank",
    "log the norms",
    "swap a weight and swap it back",
    "edit while gathered",
    "synchronize",
    "resume from a checkpoint",
    "resume from state dicts",
]
"""These happen before some micro-batch, which may lie inside a window."""
MISTAKES = ["clip by hand", "drop a gradient", "edit on one rank", "set the rate on one rank"]
"""These happen in the last micro-batch. An error is a right answer to them."""


@dataclass
class Script:
    seed: int
    strategy: dict
    optimizer: str
    scheduler: str
    habits: list[str]
    events: list[tuple[int, str, int]]
    """The step, the event and the layer that it concerns."""
    mistake: str | None

    def features(self):
        return {self.optimizer, self.scheduler, *self.habits, *(e for _, e, _ in self.events)}


def draw(seed):
    rng = random.Random(seed)
    habits = rng.sample(HABITS, rng.randint(2, 5))
    if seed % 5 == 0:  # These two must meet often.
        habits = list(dict.fromkeys([*habits, *HABITS[-2:]]))
    stage, bucket = rng.randrange(4), rng.choice([jobs.TINY_BUCKETS, {}])
    strategy = jobs.toggle("sharding", stage=stage, **bucket) if stage else {}
    strategy |= jobs.accumulate(rng.choice([1, 2, 2, 4])) | {"data_parallel_configs": bucket}
    toggles = [jobs.CLIP, {"recompute": True}, {"ema": True}, {"skip_nonfinite": False}]
    # Autocast leaves float64 alone, but the loss is scaled, which these two habits can't bear.
    if not {"plain backward", "a hook that clamps a gradient"} & set(habits):
        toggles[-1] = rng.choice([toggles[-1], jobs.FLOAT16, jobs.FLOAT16])
    for fields in toggles:
        strategy |= fields if rng.random() < 0.35 else {}
    if "a gradient that crosses ranks" in habits:
        # It needs every rank's backward, and one process has no form of one rank's share of it.
        habits = [h for h in habits if h not in ("plain backward", "a hook that clamps a gradient")]
    # What one rank does alone can't use sharded weights, or change any.
    is_shared = stage == 3 or "a layer that renormalises its weight" in habits
    possible = [event for event in EVENTS if not (is_shared and event == "evaluate on one rank")]
    events = [(rng.randrange(STEPS), e, rng.randrange(3)) for e in rng.sample(possible, 5)]
    # These take turns, so that even a short run of seeds has each of them.
    optimizer = [*OPTIMIZERS][seed % len(OPTIMIZERS)]
    scheduler = [*SCHEDULERS][seed % len(SCHEDULERS)]
    if optimizer == "adagrad" and torch.__version__ < "2.12":  # There it fails in one process too.
        events = [event for event in events if event[1] != "add a group"]
    mistake = None if seed % 9 else MISTAKES[seed // 9 % len(MISTAKES)]
    strategy = with_less_work(strategy, rng)
    return Script(seed, strategy, optimizer, scheduler, habits, sorted(events), mistake)


def with_less_work(strategy, rng):
    for name in ("fused_loss", "remove_padding", "shared_prefix"):
        strategy |= {name: True} if rng.random() < 0.5 else {}
    if "sharding" in strategy:
        strategy["sharding_configs"]["keep_gathered"] = rng.choice([0.0, 0.5, 1.0])
    choices = [{}, {"share": 0.5}, {"share": None}, {"policy": "selective"}, {"slices": 2}]
    return strategy | {"recompute_configs": rng.choice(choices)}


class Layer(nn.Linear):
    renormalises = has_side_loss = False
    injection = None
    """In one process it is `side_loss`, which the script then adds to its loss."""

    def forward(self, x):
        if self.renormalises:  # A second call changes nothing, so one process may make several.
            self.weight.data.clamp_(-0.3, 0.3)
        y = super().forward(x)
        self.side_loss = super().forward(y).square().mean() if self.has_side_loss else 0.0
        if self.injection is side_loss:
            self.injected = side_loss(y)
            return y
        return y if self.injection is None else self.injection(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(5, 5) for _ in range(3))
        self.branch = nn.Linear(5, 5)
        self.adapter = nn.Linear(5, 5).requires_grad_(False)
        self.head = nn.Linear(5, 3)
        self.double()

    def forward(self, x, branches=False, skipped=None):
        for index, layer in enumerate(self.layers):
            x = x if index == skipped else layer(x).tanh()
        x = x + self.adapter(x)
        return self.head(x + self.branch(x) if branches else x)


@torch.no_grad()
def clamp_weights(optimizer, *_):
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.clamp_(-0.4, 0.4)


def build(script, injection):
    torch.manual_seed(script.seed)
    model, habits = Net(), script.habits
    if "tied weights" in habits:
        model.layers[2].weight = model.layers[0].weight
    if "a hook that masks a gradient" in habits:
        model.layers[0].weight.register_hook(torch.tril)
    if "a hook that clamps a gradient" in habits:
        model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    model.layers[1].renormalises = "a layer that renormalises its weight" in habits
    model.layers[1].has_side_loss = "a side loss" in habits
    if "an injected gradient" in habits:
        model.layers[0].injection = injection
    if "a forward hook" in habits:
        model.layers[1].register_forward_hook(lambda _, inputs, output: output + inputs[0])
    if "a layer that starts frozen" in habits:
        model.layers[1].requires_grad_(False)
    held = [p for name, p in model.named_parameters() if "adapter" not in name]
    groups = [{"params": held}]
    if "no decay on biases" in habits:
        groups = [
            {"params": [p for p in held if p.ndim > 1]},
            {"params": [p for p in held if p.ndim == 1], "weight_decay": 0.0},
        ]
    optimizer = OPTIMIZERS[script.optimizer](groups)
    if "a step hook" in habits:
        optimizer.register_step_post_hook(clamp_weights)
    make_scheduler = SCHEDULERS[script.scheduler]
    return model, optimizer, make_scheduler and make_scheduler(optimizer)


class Run:
    """What a script does alike in one process and on the ranks."""

    def __init__(self, script, cluster):
        self.script, self.cluster = script, cluster
        self.k_steps = script.strategy["gradient_accumulation_configs"]["k_steps"]
        self.model, self.optimizer, self.scheduler = build(script, self.injection())
        self.first_weights = copy.deepcopy(self.model.state_dict())
        self.outputs = []

    def play(self):
        """Returns what the script's evaluations saw, and its last weights and rates."""
        for step in range(STEPS):
            for _, event, layer in (each for each in self.script.events if each[0] == step):
                self.happen(event, self.model.layers[layer])
            mistake = self.script.mistake if step == STEPS - 1 else None
            if mistake and mistake.endswith("on one rank") and self.is_last_rank:
                self.happen(mistake, self.model.head)
            self.micro_batch(step, mistake)
            if self.script.scheduler == "plateau" and (step + 1) % self.k_steps == 0:
                self.scheduler.step(1.0 + step)
        self.flush()
        if self.script.optimizer == "schedule-free":
            self.optimizer.eval()
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return {"outputs": self.outputs, "weights": self.weights(), "rates": rates}

    def happen(self, event, layer):
        match event:
            case "edit in place" | "edit on one rank":
                with torch.no_grad():
                    layer.weight.mul_(0.7)
            case "edit through data":
                layer.weight.data.clamp_(-0.2, 0.2)
            case "assign to data":
                layer.weight.data = layer.weight.data.flip(0)
            case "log the norms":
                self.outputs.append([p.norm().item() for p in self.model.parameters()])
            case "swap a weight and swap it back":
                earlier, layer.bias.data = layer.bias.data, torch.zeros_like(layer.bias)
                self.happen("evaluate", layer)
                layer.bias.data = earlier
            case "edit while gathered":
                with metaopt.gathered(layer), torch.no_grad():
                    layer.weight[1] = layer.weight[0] / 2
            case "load first weights":
                self.model.load_state_dict(self.first_weights)
            case "freeze":
                layer.requires_grad_(False)
            case "unfreeze":
                self.model.layers.requires_grad_(True)
            case "add a group":
                self.add_group()
            case "set the rate" | "set the rate on one rank":
                self.optimizer.param_groups[0]["lr"] *= 0.3
            case "evaluate" | "evaluate on one rank" if event == "evaluate" or self.cluster.is_main:
                with torch.no_grad():
                    self.outputs.append(self.model.eval()(jobs.batch(99, 0)[0]))
                self.model.train()

    def add_group(self):
        parameters = list(self.model.adapter.requires_grad_(True).parameters())
        self.optimizer.add_param_group({"params": parameters, "lr": 0.02})

    def loss(self, step, rank):
        habits = self.script.habits
        branches = "a branch that some batches take" in habits and (step + 2 * rank) % 5 == 0
        skipped = 2 if "layers that some batches skip" in habits and step > 4 + rank else None
        loss, rows = jobs.regression(self.model, step, rank, branches, skipped)
        loss = loss + self.model.layers[1].side_loss
        loss = loss + getattr(self.model.layers[0], "injected", 0)
        if "a gradient that crosses ranks" in habits:
            loss = loss + (self.keys(step, rank) @ self.all_keys(step).T).logsumexp(1).mean()
        if "a penalty on a weight" in habits:
            loss = loss + 0.1 * self.model.layers[0].weight[:2].abs().sum()
        if "empty batches" in habits and (step + rank) % 3 == 0 and step < STEPS - 1:
            return loss, 0
        return loss, 1 if "plain backward" in habits else rows

    def keys(self, step, rank):
        return self.model.head(jobs.batch(step, rank)[0])

    def touch_gradients(self, mistake):
        if mistake == "clip by hand":
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
        elif mistake == "drop a gradient":
            self.model.head.weight.grad = None


class InOneProcess(Run):
    """Plays every rank's batches in turn, with no use of metaopt. It never stops to resume."""

    is_last_rank = True

    def __init__(self, script, cluster):
        super().__init__(script, cluster)
        self.sums, self.total = {}, 0

    def injection(self):
        return side_loss

    def all_keys(self, step):
        return torch.cat([self.keys(step, rank) for rank in range(self.cluster.world_size)])

    def micro_batch(self, step, mistake):
        for rank in range(self.cluster.world_size):
            loss, weight = self.loss(step, rank)
            if weight:
                loss.backward()
                self.total += weight
                self.touch_gradients(mistake if mistake == "drop a gradient" else None)
                for p in (p for p in self.model.parameters() if p.grad is not None):
                    self.sums[p], p.grad = self.sums.get(p, 0) + weight * p.grad, None
        if (step + 1) % self.k_steps == 0 or step == STEPS - 1:
            self.flush(mistake)

    def flush(self, mistake=None):
        if not self.total:
            return
        for p, total in self.sums.items():
            p.grad = total / self.total
        self.touch_gradients(mistake if mistake == "clip by hand" else None)
        if clip := self.script.strategy.get("gradient_clip_configs"):
            nn.utils.clip_grad_norm_(self.model.parameters(), clip["max_norm"])
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.sums, self.total = {}, 0
        if self.scheduler and self.script.scheduler != "plateau":
            self.scheduler.step()

    def weights(self):
        return dict(self.model.state_dict())


class OnTheRanks(Run):
    def __init__(self, script, cluster, folder):
        super().__init__(script, cluster)
        self.folder, self.is_last_rank = folder, cluster.rank == cluster.world_size - 1
        self.compose()

    def injection(self):
        # A hook on an activation sees the loss scale, as it does under a GradScaler.
        names = [name for name in INJECTIONS if name != "hook" or "amp" not in self.script.strategy]
        return INJECTIONS[names[self.script.seed % len(names)]]

    def all_keys(self, step):
        return self.cluster.gather(self.keys(step, self.cluster.rank))

    def compose(self):
        strategy = metaopt.DistributedStrategy(**self.script.strategy)
        self.model, self.optimizer = metaopt.compose(self.model, self.optimizer, strategy)
        if self.script.scheduler == "plateau":
            self.optimizer.track("plateau", self.scheduler)
        elif self.scheduler:
            self.scheduler = self.optimizer.wrap_scheduler(self.scheduler)

    def happen(self, event, layer):
        match event:
            case "synchronize":
                self.optimizer.synchronize()
            case "resume from a checkpoint":
                metaopt.save(self.folder, self.model, self.optimizer)
                self.restart()
                metaopt.load(self.folder, self.model, self.optimizer)
            case "resume from state dicts":
                states = copy.deepcopy([each.state_dict() for each in self.stateful()])
                self.restart()
                for each, state in zip(self.stateful(), states, strict=True):
                    each.load_state_dict(state)
            case _:
                super().happen(event, layer)

    def stateful(self):
        return [self.model, self.optimizer, *([self.scheduler] if self.scheduler else [])]

    def restart(self):
        """Build everything anew, and add and freeze what the script had added and frozen."""
        old = self.model
        self.model, self.optimizer, self.scheduler = build(self.script, self.injection())
        self.compose()
        if old.adapter.weight.requires_grad:
            self.add_group()
        for new, former in zip(self.model.parameters(), old.parameters(), strict=True):
            new.requires_grad_(former.requires_grad)

    def micro_batch(self, step, mistake):
        loss, weight = self.loss(step, self.cluster.rank)
        if "plain backward" not in self.script.habits:
            self.optimizer.backward(loss, weight)
        elif weight:
            loss.backward()
        self.touch_gradients(mistake)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler and self.script.scheduler != "plateau":
            self.scheduler.step()

    def flush(self):
        self.optimizer.flush()

    def weights(self):
        return metaopt.full_state_dict(self.model)
