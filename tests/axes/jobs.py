"""Jobs that go through `train_batch`, and the same mathematics for the oracle."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import jobs
from tests.support.jobs import toggle
from tests.tensor_parallel import models as split_models
from tests.tensor_parallel.models import PLAN, VOCABULARY, WIDTH, Block, cross_entropy

STAGES = {"stage0": {"data_parallel_configs": {"bucket_mb": 2**-8}}} | {
    f"stage{stage}": toggle("sharding", stage=stage, bucket_mb=2**-8) for stage in (1, 2, 3)
}


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, WIDTH, 5) / 4)
        self.down = nn.Parameter(torch.randn(count, 5, WIDTH) / 4)

    def forward(self, tokens, indices, weights):
        hidden = torch.einsum("nw,nkwh->nkh", tokens, self.up[indices]).tanh()
        return torch.einsum("nkh,nkhw,nk->nw", hidden, self.down[indices], weights)


class SparseBlock(Block):
    """No token ever goes to the last three of its six experts, which at degree 2 are one rank's."""

    def __init__(self, dropout, reachable):
        super().__init__(dropout)
        self.router, self.experts = nn.Linear(WIDTH, reachable), Experts(6)

    def forward(self, x):
        tokens = (x := super().forward(x)).flatten(0, 1)
        weights, indices = self.router(tokens).softmax(-1).topk(2)
        return x + self.experts(tokens, indices, weights).view_as(x)


class Plain(nn.Module):
    """Its head is tied, and its norm is registered before the blocks but runs after them."""

    def __init__(self, blocks=4, dropout=0.0):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.positions = nn.Parameter(torch.randn(64, WIDTH) / 4)
        self.blocks = nn.ModuleList(SparseBlock(dropout, 6 - 3 * (i % 2)) for i in range(blocks))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)) / 4


def plain(**changes):
    return Plain(**changes).double()


def llama(**changes):
    heads = {"hidden_size": 24, "num_attention_heads": 12, "num_key_value_heads": 2}
    return split_models.llama(**{"num_hidden_layers": 4, "use_cache": False, **heads, **changes})


def mixtral(**changes):
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 10, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 12, "num_key_value_heads": 2, "num_hidden_layers": 4}
    routing = {"num_local_experts": 6, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = transformers.MixtralConfig(
        **sizes | routing | changes, initializer_range=0.2, experts_implementation="eager"
    )
    return transformers.MixtralForCausalLM(config).double()


MODELS = {"plain": plain, "llama": llama, "mixtral": mixtral}


def pipeline(degree=2, **configs):
    return toggle("pipeline", degree=degree, **{"micro_batches": 3, **configs})


def context(degree=2):
    return toggle("context_parallel", degree=degree)


def expert(model, degree=2):
    return toggle("expert_parallel", degree=degree, experts=["Experts"] * (model is plain))


def tensor(model, degree=2, **configs):
    return toggle("tensor_parallel", degree=degree, plan=PLAN if model is plain else {}, **configs)


def axes(model, *names):
    """The toggles of these axes, each at degree 2."""
    toggles = {"pipeline": pipeline(), "context": context(), "data": {}}
    toggles |= {"expert": expert(model), "tensor": tensor(model)}
    return {key: value for name in names for key, value in toggles[name].items()}


def batch(model, step, data_rank):
    """The arguments of `train_batch`. Rows, lengths and counts of labels all differ.

    A Hugging Face model gets in turn plain, padded and packed sequences.
    """
    generator = torch.Generator().manual_seed(1000 * step + data_rank)
    rows, length = 1 + (3 * step + 2 * data_rank + 4) % 5, 4 + (3 * step + data_rank) % 6
    ids, labels = torch.randint(VOCABULARY, (2, rows, length), generator=generator)
    labels[0, 2:] = -100
    device = next(model.parameters()).device
    if not hasattr(model, "config"):
        return ids.to(device), labels.to(device), cross_entropy
    inputs, positions = {"input_ids": ids, "labels": labels}, torch.arange(length).repeat(rows, 1)
    if step % 3 == 1:
        inputs["attention_mask"] = (positions < length - torch.arange(rows)[:, None] % 3).long()
        labels.masked_fill_(inputs["attention_mask"] == 0, -100)
    elif step % 3 == 2:
        inputs["position_ids"] = positions % 3
    return {key: value.to(device) for key, value in inputs.items()}, None, None


def loss_in_one_process(model, inputs, targets, loss_fn, micro_batches=1):
    """The mean over all labels. A router's auxiliary loss is taken over each micro-batch."""
    total = count = 0
    rows = len(targets if loss_fn else inputs["labels"])
    for part in torch.arange(rows).tensor_split(min(rows, micro_batches)):
        if loss_fn:
            loss, weight = loss_fn(model(inputs[part]), targets[part])
        else:
            own = {key: value[part] for key, value in inputs.items()}
            is_causal = model.can_generate() and not model.config.is_encoder_decoder
            counted = own["labels"][:, 1:] if is_causal else own["labels"]
            loss, weight = model(**own).loss, int(counted.ne(-100).sum())
        total, count = total + loss * weight, count + weight
    return total / count, count


def job(strategy, model=plain, steps=3, batches=batch, **more):
    micro_batches = strategy.get("pipeline_configs", {}).get("micro_batches", 1)

    def loss(model, step, data_rank):
        return loss_in_one_process(model, *batches(model, step, data_rank), micro_batches)

    made = jobs.Job(strategy, model, loss=loss, steps=steps, **more)
    made.batches = batches
    return made


def train(job, model, optimizer, steps):
    data_rank = optimizer.topology.data_rank
    return [optimizer.train_batch(*job.batches(model, step, data_rank)) for step in steps]


def tolerance_of(model):
    """Hugging Face's norms and losses compute in float32, whatever the weights are."""
    return 2e-6 if hasattr(model, "config") else 1e-9


def check(cluster, job):
    """Run the job on the ranks, and require the oracle's first loss and its result."""
    model, optimizer = jobs.compose(cluster, job)
    assert not optimizer.plan.disabled
    losses = train(job, model, optimizer, range(job.steps))
    optimizer.flush()
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), tolerance_of(model))
    torch.manual_seed(0)
    expected, _ = job.loss(job.model(), 0, optimizer.topology.data_rank)
    jobs.assert_close(losses[0], expected.detach(), tolerance_of(model))
    return model, optimizer


def gentle_sgd(model):
    """With larger steps, these small models magnify rounding tenfold in each."""
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def muon(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p.ndim != 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01, eps=1e-4)]


def adamw(model):
    """With a large eps, since a key's bias has a gradient that is rounding noise."""
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def squared_error(output, targets):
    return F.mse_loss(output, targets), len(targets)


def scores_of(logits, labels):
    return logits.log_softmax(-1).gather(2, labels[..., None]).sum((1, 2))


def chosen_and_then_rejected(logits, labels):
    chosen, rejected = scores_of(logits, labels).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean(), len(chosen)
