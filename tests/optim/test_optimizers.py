import copy
import io

import pytest
import torch
from torch import nn

from metaopt import optim
from tests.support import jobs, reference

OURS = {
    "Adafactor": lambda p, **k: optim.Adafactor(p, beta1=0.9, weight_decay=0.1, **k),
    "AdamW": lambda p, **k: optim.AdamW(p, 0.01, amsgrad=True, eps_before_correction=True, **k),
    "Lamb": lambda p, **k: optim.Lamb(p, 0.01, **k),
    "Lars": lambda p, **k: optim.Lars(p, lars_coeff=0.01, **k),
    "Lion": lambda p, **k: optim.Lion(p, 0.001, weight_decay=0.1, **k),
    "RMSpropTF": lambda p, **k: optim.RMSpropTF(p, momentum=0.9, centered=True, **k),
    "SGDW": lambda p, **k: optim.SGDW(p, 0.01, 0.9, 0.1, **k),
}
each_of_ours = pytest.mark.parametrize("build", OURS.values(), ids=OURS)


def parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return [
        nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in [(5, 4), (7,), (), (2, 3, 2)]
    ]


def train(optimizer, weights, steps, size=1.0):
    for step in steps:
        torch.manual_seed(step + 1)
        for p in weights:
            p.grad = (
                size * torch.randn(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
            ).to(p.dtype)
        optimizer.step()
    return weights


def follow(case, model, optimizer):
    for step, (gradients, expected) in enumerate(
        zip(case["gradients"], case["expected"], strict=True)
    ):
        for group in optimizer.param_groups if "lrs" in case["config"] else ():
            group["lr"] = case["config"]["lrs"][step]
        optimizer.zero_grad()
        reference.loss_with(model, gradients).backward()
        optimizer.step()
        jobs.assert_close(dict(model.state_dict()), reference.tensors(expected), case["tolerance"])


def grouped(model, excluded):
    out = [p for n, p in model.named_parameters() if any(part in n for part in excluded)]
    rest = [p for p in model.parameters() if not any(p is other for other in out)]
    return [{"params": rest}, {"params": out, "weight_decay": 0.0, "trust_ratio": False}]


@reference.cases("rmsprop_tf")
def test_rmsprop_gives_the_reference_numbers(case):
    model = reference.model_with(case["weights"])
    follow(case, model, optim.RMSpropTF(model.parameters(), **case["config"]["optimizer"]))


@reference.cases("lamb")
def test_lamb_gives_the_reference_numbers(case):
    model, configs = reference.model_with(case["weights"]), dict(case["config"]["lamb_configs"])
    groups = grouped(model, configs.pop("exclude_from_weight_decay", []))
    configs["weight_decay"] = configs.pop("lamb_weight_decay", 0.01)
    follow(case, model, optim.Lamb(groups, **case["config"]["optimizer"], **configs))


@reference.cases("lars")
def test_lars_gives_the_reference_numbers(case):
    model, config = reference.model_with(case["weights"]), case["config"]
    own, sgd = config["lars_configs"], config["optimizer"]
    lars = optim.Lars(
        grouped(model, own.get("exclude_from_weight_decay", [])),
        sgd["lr"],
        sgd.get("momentum", 0.0),
        own.get("lars_weight_decay", 0.0005),
        lars_coeff=own.get("lars_coeff", 0.001),
        eps=own.get("epsilon", 0.0),
    )

    @lars.register_step_pre_hook
    def add_sgds_own_decay(*_):
        for p in model.parameters():
            p.grad += sgd.get("weight_decay", 0.0) * p.detach()

    follow(case, model, lars)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_adam_with_none_of_its_extras_is_torchs(name, dtype):
    results = []
    for home in (optim, torch.optim):
        weights = parameters(dtype)
        adam = getattr(home, name)(weights, 0.1, weight_decay=0.2, amsgrad=True, maximize=True)
        results.append(train(adam, weights, range(4)))
    jobs.assert_close(*results, 1e-12)


def test_sgdw_is_sgd_after_a_decay():
    ours, theirs = parameters(torch.float64), parameters(torch.float64)
    sgd = torch.optim.SGD(theirs, 0.1, 0.9, nesterov=True)
    sgd.register_step_pre_hook(lambda *_: [p.data.mul_(1 - 0.1 * 0.2) for p in theirs] and None)
    train(optim.SGDW(ours, 0.1, 0.9, 0.2, nesterov=True), ours, range(4))
    jobs.assert_close(ours, train(sgd, theirs, range(4)), 1e-12)


def test_adafactor_with_a_relative_step_and_momentum_is_that_of_transformers():
    peer = pytest.importorskip("transformers.optimization").Adafactor
    settings = {"beta1": 0.9, "weight_decay": 0.1, "relative_step": True, "clip_threshold": 0.5}
    ours, theirs = parameters(), parameters()
    train(optim.Adafactor(ours, **settings), ours, range(4))
    jobs.assert_close(ours, train(peer(theirs, **settings), theirs, range(4)), 1e-6)


def test_lamb_holds_the_ratio_within_its_bounds():
    w = nn.Parameter(torch.tensor([30.0, 40.0]))
    w.grad = torch.ones(2)
    optim.Lamb([w], 1.0, eps=0.0, weight_decay=0.0, trust_bounds=(0.01, 0.25)).step()
    assert w.tolist() == pytest.approx([29.75, 39.75])


def test_lion_on_a_tensor_that_takes_several_chunks():
    w = nn.Parameter(torch.ones(3, 100_001))
    w.grad = torch.randn_like(w)
    lion = optim.Lion([w], 0.1, weight_decay=0.5)
    lion.step()
    torch.testing.assert_close(w, 0.95 - 0.1 * w.grad.sign())
    torch.testing.assert_close(lion.state[w]["exp_avg"], 0.01 * w.grad)


@each_of_ours
def test_a_step_for_each_tensor_in_any_layout_is_one_step_for_all(build):
    together = parameters()
    train(build(together), together, range(3))
    apart = parameters()
    apart[0].data = torch.zeros(5, 8)[:, ::2].copy_(apart[0].data)
    apart[3].data = apart[3].data.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    optimizer = build(apart)
    for step in range(3):
        torch.manual_seed(step + 1)
        for p in apart:
            optimizer.zero_grad()
            p.grad = torch.randn(p.shape)
            before = p.grad.clone()
            optimizer.step()
            assert p.grad.equal(before)
    jobs.assert_close(apart, together, 1e-6)


@each_of_ours
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.float32, torch.bfloat16), (torch.float32, "float16"), (torch.bfloat16, None)],
    ids=str,
)
def test_moments_keep_their_dtype_through_a_state_dict(build, dtype, state_dtype):
    weights = parameters(dtype)
    optimizer = build(weights, state_dtype=state_dtype)
    train(optimizer, weights, range(3))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    copies = copy.deepcopy(weights)
    resumed = build(copies)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    expected = getattr(torch, str(state_dtype or "float32").removeprefix("torch."))
    assert {v.dtype for k, v in resumed.state[copies[1]].items() if k != "step"} == {expected}
    jobs.assert_close(
        train(resumed, copies, range(3, 5)), train(optimizer, weights, range(3, 5)), 0
    )


@pytest.mark.parametrize("state_dtype", ["bfloat16", "float16"])
def test_half_moments_decay_and_hold_small_gradients(state_dtype):
    """To the nearest bfloat16 v would stay at its peak, and in float16 1e-4² is 0."""
    moves = []
    for dtype in (state_dtype, None):
        w = nn.Parameter(torch.zeros(4, dtype=torch.float64))
        adam = optim.Adam([w], state_dtype=dtype)
        for step in range(1000):
            w.grad = torch.tensor([1e-4, 3e-4, 1.0, 7.0]).double() * (30 if step == 0 else 1)
            before = w.detach().clone()
            adam.step()
        moves.append(w.detach() - before)
    torch.testing.assert_close(*moves, rtol=0.03, atol=0)


@pytest.mark.parametrize(
    "setting", [{"lr": -1}, {"betas": (0.9, 1)}, {"state_dtype": torch.int8}], ids=str
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        optim.Lamb(parameters(), **setting)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_of_ours
def test_a_gpu_gives_what_a_cpu_does(build):
    on_cpu = parameters()
    on_gpu = [nn.Parameter(p.detach().cuda()) for p in on_cpu]
    ours, theirs = build(on_gpu), build(on_cpu)
    for step in range(3):
        for p, twin in zip(on_gpu, train(theirs, on_cpu, [step]), strict=True):
            p.grad = twin.grad.cuda()
        ours.step()
    jobs.assert_close([p.cpu() for p in on_gpu], on_cpu, 1e-5)
