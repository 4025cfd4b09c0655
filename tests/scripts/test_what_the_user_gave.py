"""Caches, inputs, gradients, buffers and an optimizer's own methods are kept as they were given."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt import DistributedStrategy, MetaoptError
from tests.scripts import plain
from tests.scripts.optimizers import ScheduleFree, WarmingSGD
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, each_engine, toggle


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).double()


@pytest.mark.ranks(2)
@plain.at_stages(0, 2)
@pytest.mark.parametrize("trains_prompt", [True, False])
def test_recompute_keeps_a_hugging_face_cache(cluster, engine, trains_prompt):
    def loss(model, step, rank):
        generator = torch.Generator().manual_seed(10 * step + rank)
        prompt, answer = torch.randint(32, (2 + rank, 9), generator=generator).split([5, 4], 1)
        with torch.set_grad_enabled(trains_prompt):
            cache = model(prompt, use_cache=True).past_key_values
        logits = model(answer[:, :-1], past_key_values=cache, use_cache=True).logits
        return F.cross_entropy(logits.transpose(1, 2), answer[:, 1:]), len(answer)

    job = Job(engine | {"recompute": True}, llama, loss=loss)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(2))
    plain_model, plain_optimizer = plain.build(job)
    plain.train(cluster, job, plain_model, plain_optimizer, range(2))
    plain.assert_same_weights(model, plain_model, 1e-6)  # Llama's norms compute in float32.


class Remembering(nn.Linear):
    def forward(self, x, cache):
        cache.append(super().forward(x).tanh())
        return sum(cache).sin()


class WithListCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Remembering(5, 5) for _ in range(3)).double()

    def forward(self, x):
        cache = []
        for block in self.blocks:
            x = block(x, cache)
        return x[:, :3]


@pytest.mark.ranks(3)
@plain.at_stages(0, 2)
def test_recompute_keeps_a_cache_that_is_a_list(cluster, engine):
    plain.check(cluster, Job(engine | {"recompute": True}, WithListCache))


class Denoiser(nn.Module):
    """bfloat16 holds only every fourth whole number near 1000, and sines tell them all apart."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, timesteps):
        angles = timesteps[:, None] * torch.logspace(0, -1, 4)
        return self.gain * self.layers(torch.cat([angles.sin(), angles.cos()], 1))


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
@pytest.mark.parametrize("mode", ["master", "memory_efficient"])
@pytest.mark.parametrize(
    "model", [Denoiser, lambda: nn.Sequential(Denoiser())], ids=["at the root", "nested"]
)
def test_half_weights_leave_inputs_their_precision(cluster, engine, mode, model):
    job, timesteps = Job(engine | toggle("amp", mode=mode), model), torch.arange(900.0, 1000.0)
    model, plain_model = jobs.compose(cluster, job)[0], plain.build(job)[0]
    with torch.no_grad():
        exact, ours = plain_model(timesteps), model(timesteps)
        with torch.autocast("cpu", torch.bfloat16):
            under_autocast = plain_model(timesteps)
    assert (ours - exact).norm() < 2 * (under_autocast - exact).norm()


@pytest.mark.ranks(2)
@each_engine
@pytest.mark.parametrize(
    "drop",
    [lambda head: setattr(head.weight, "grad", None), lambda head: head.zero_grad()],
    ids=["None", "zero_grad"],
)
def test_dropping_one_layers_gradient_in_mid_window_is_an_error(cluster, engine, drop):
    model, optimizer = jobs.compose(cluster, Job(engine | jobs.accumulate(2)))
    optimizer.backward(*jobs.regression(model, 0, cluster.rank))
    drop(model[4])
    optimizer.step()
    optimizer.backward(*jobs.regression(model, 1, cluster.rank))
    with pytest.raises(MetaoptError, match=r"4\.(weight|bias)"):
        optimizer.step()


@pytest.mark.ranks(3)
@plain.at_stages(0, 3)
@pytest.mark.parametrize(
    "zero",
    [
        lambda p: p.grad.zero_(),
        lambda p: setattr(p, "grad", torch.zeros_like(p)),
        lambda p: setattr(p, "grad", None),
    ],
    ids=["in place", "replaced", "cleared"],
)
def test_a_weight_whose_gradient_is_zeroed_after_backward_holds_still(cluster, engine, zero):
    job = Job(engine, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
    model, optimizer = jobs.compose(cluster, job)
    before = metaopt.full_state_dict(model)["4.weight"]
    optimizer.backward(*jobs.regression(model, 0, cluster.rank))
    zero(model[4].weight)
    optimizer.step()
    assert optimizer.last_step.applied
    jobs.assert_close(metaopt.full_state_dict(model)["4.weight"], before, 0)


def bfloat16_job(fields):
    def adamw(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-5)

    return Job(fields, lambda: jobs.mlp().bfloat16(), adamw)


@pytest.mark.ranks(2, 3)
@plain.at_stages(0, 3)
@pytest.mark.parametrize("form", ["bfloat16", "float16", "float32 head", "unfrozen later"])
def test_amp_keeps_masters_for_weights_that_come_in_half_precision(cluster, engine, form):
    """One process has them in float32. Without masters, hardly any weight would move."""
    dtype = "float16" if form == "float16" else "bfloat16"

    def build():
        model = jobs.mlp().to(getattr(torch, dtype))
        if form not in ("bfloat16", "float16"):
            model[4].float()
        return model.requires_grad_(form != "unfrozen later").apply(unfreeze_head)

    def unfreeze_head(module):
        if getattr(module, "out_features", None) == 3:
            module.requires_grad_()

    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=2e-5)

    scale = {"init_loss_scaling": 64.0}
    job = Job(engine | toggle("amp", dtype=dtype, **scale), build, adam, steps=6)
    job.before = lambda model, *_: model.requires_grad_()
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    assert [p.dtype for p in model.parameters()] == [p.dtype for p in build().parameters()]

    job.model = lambda: build().float()
    (expected, plain_optimizer), start = plain.build(job), plain.build(job)[0].state_dict()
    plain.train(cluster, job, expected, plain_optimizer, range(job.steps))
    for name, value in metaopt.full_state_dict(model).items():
        end = expected.state_dict()[name]
        assert (value - end).norm() < 0.1 * (start[name] - end).norm(), name


@pytest.mark.ranks(2)
@plain.at_stages(1)
def test_with_master_weights_it_moves_and_gets_no_warning(cluster, engine):
    job = bfloat16_job(engine | toggle("amp", mode="master"))
    model, optimizer = jobs.compose(cluster, job)
    before = metaopt.full_state_dict(model)
    optimizer.param_groups[0]["lr"] = 1e-4  # Still too little to change most weights in one step.
    jobs.train(cluster, job, model, optimizer, [0] * 25)
    after = metaopt.full_state_dict(model)
    assert torch.cat([(after[k] != before[k]).flatten() for k in after]).float().mean() > 0.9


def ignoring(names):
    model = jobs.mlp()
    model[2].register_buffer("own", torch.randn(3))
    model[2].register_buffer("shared", torch.randn(3))
    model._ddp_params_and_buffers_to_ignore = names
    return model


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
def test_a_parameter_on_ddps_ignore_list_is_refused_and_left_alone(cluster, engine):
    torch.manual_seed(cluster.rank)
    model = ignoring(["2.weight"])
    own = model[2].weight.detach().clone()
    with pytest.raises(MetaoptError, match=r"2\.weight"):
        metaopt.compose(model, jobs.sgd(model), DistributedStrategy(**engine))
    jobs.assert_close(model[2].weight, own, 0)


@pytest.mark.ranks(1)
def test_on_one_rank_that_parameter_trains(cluster):
    plain.check(cluster, Job(model=lambda: ignoring(["2.weight"])))


@pytest.mark.ranks(3)
@plain.at_stages(0, 3)
def test_a_buffer_on_ddps_ignore_list_stays_each_ranks_own(cluster, engine):
    job = Job(engine, lambda: ignoring(["2.own"]))
    torch.manual_seed(cluster.rank)
    own, first = job.model()[2].own, plain.build(job)[0][2].shared
    model, optimizer = jobs.compose(cluster, job)
    jobs.assert_close([model[2].own, model[2].shared], [own, first], 0)
    jobs.train(cluster, job, model, optimizer, range(2))
    optimizer.synchronize()
    jobs.assert_close(model[2].own, own, 0)


def composed_and_inner(cluster, job):
    model, inner = plain.build(job)
    return *metaopt.compose(model, inner, DistributedStrategy(**job.strategy)), inner


@pytest.mark.ranks(3)
@each_engine
@pytest.mark.parametrize("called_on", ["composed", "inner"])
def test_a_schedule_free_optimizers_train_and_eval(cluster, engine, called_on):
    job = Job(engine, optimizer=lambda model: ScheduleFree(model.parameters()))
    model, optimizer, inner = composed_and_inner(cluster, job)
    plain_model, plain_optimizer = plain.build(job)
    switched, x = optimizer if called_on == "composed" else inner, jobs.batch(99, 0)[0]
    for steps in (range(3), range(3, 6)):
        switched.train()
        jobs.train(cluster, job, model, optimizer, steps)
        switched.eval()
        plain_optimizer.train()
        plain.train(cluster, job, plain_model, plain_optimizer, steps)
        plain_optimizer.eval()
        with torch.no_grad():
            jobs.assert_close(model(x), plain_model(x))
        plain.assert_same_weights(model, plain_model)


@pytest.mark.ranks(2)
def test_an_optimizers_own_attributes_can_be_read(cluster):
    job = Job(ENGINES["stage1"], optimizer=lambda model: WarmingSGD(model.parameters(), lr=0.1))
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(3))
    assert optimizer.count == 3
    assert not hasattr(optimizer, "eval")


@pytest.mark.ranks(2)
@plain.at_stages(0, 2, 3)
@pytest.mark.parametrize("registered_on", ["composed", "inner"])
def test_a_step_hook_that_clamps_the_weights(cluster, engine, registered_on):
    @torch.no_grad()
    def clamp(optimizer, *_):
        for p in optimizer.param_groups[0]["params"]:
            p.clamp_(-0.3, 0.3)

    job = Job(engine)
    model, optimizer, inner = composed_and_inner(cluster, job)
    (optimizer if registered_on == "composed" else inner).register_step_post_hook(clamp)
    jobs.train(cluster, job, model, optimizer, range(3))
    plain_model, plain_optimizer = plain.build(job)
    plain_optimizer.register_step_post_hook(clamp)
    plain.train(cluster, job, plain_model, plain_optimizer, range(3))
    plain.assert_same_weights(model, plain_model)
