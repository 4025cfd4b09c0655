"""Lazy logits against plain ones, in one process."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from metaopt.plugin import lazy_logits
from tests.support.jobs import assert_close
from tests.support.measure import linear_operations, tensor_peak

ROWS, LENGTH, WIDTH, CLASSES = 3, 7, 4, 11


def operands(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = (ROWS, LENGTH, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    return [torch.randn(s, dtype=dtype, generator=generator, requires_grad=True) for s in shapes]


def labels_for(x, classes=None):
    """Two in three are ignored."""
    numbers = torch.arange(x.shape[:-1].numel()).view(x.shape[:-1])
    return torch.where(numbers % 3 == 1, numbers % (classes or x.shape[-1]), -100)


def chosen(x):
    return x.log_softmax(-1).gather(-1, labels_for(x).clamp(min=0)[..., None]).squeeze(-1)


def edited(x):
    view = x[:, 1:]
    x /= 3
    return view


def edited_through_a_view(x):
    earlier = x * 2
    x[..., 0] = -5.0
    x[:1].mul_(2)
    return x + earlier


STEPS = {
    "shift": lambda x: x[..., :-1, :],
    "contiguous": lambda x: x.contiguous(),
    "cast": lambda x: x.float().to(torch.float64),
    "scale": lambda x: 0.5 * x / 3,
    "soft cap": lambda x: torch.tanh(x / 2) * 2,
    "fewer classes": lambda x: x[..., 1:],
    "swap rows and positions": lambda x: x.transpose(0, 1),
    "some rows": lambda x: x[torch.tensor([1, 0])],
    "reshape": lambda x: x.reshape(-1, x.shape[-1]).unflatten(0, x.shape[:-1]),
    "clone": lambda x: x.clone(),
}
WHOLE_STEPS = {
    "edit": edited,
    "edit through a view": edited_through_a_view,
    "times a tensor": lambda x: x * torch.arange(x.shape[-1]),
    "cumulative sum": lambda x: x.cumsum(1),
    "join": lambda x: torch.cat([x, x.flip(0)]),
}
AT_LABELS = {
    "mean": lambda x: F.cross_entropy(x.flatten(0, 1), labels_for(x).flatten()),
    "sum": lambda x: F.cross_entropy(x.transpose(1, 2), labels_for(x), reduction="sum"),
    "each, smoothed": lambda x: F.cross_entropy(
        x.permute(0, 2, 1), labels_for(x), reduction="none", label_smoothing=0.1
    ),
    "another ignored label": lambda x: F.cross_entropy(
        x.flatten(0, 1), labels_for(x).flatten().clamp(min=0), ignore_index=0
    ),
    "nll": lambda x: F.nll_loss(F.log_softmax(x, dim=-1).movedim(-1, 1), labels_for(x)),
    "masked rows": lambda x: F.cross_entropy(x[(y := labels_for(x)) >= 0], y[y >= 0]),
    "chosen times a mask": lambda x: (chosen(x) * (labels_for(x) >= 0)).sum(-1),
    "chosen, filled": lambda x: chosen(x).masked_fill(labels_for(x) < 0, 0.0),
    "chosen, indexed": lambda x: chosen(x)[labels_for(x) >= 0],
}
IN_CHUNKS = {
    "chosen": lambda x: chosen(x).exp(),
    "row by row": lambda x: torch.stack([torch.logsumexp(row, dim=-1) for row in x]),
    "entropy": lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
    "accuracy": lambda x: x.detach().argmax(-1) + x.mean(-1),
}
WHOLE = {
    "weights of classes": lambda x: F.cross_entropy(
        x.transpose(1, 2), labels_for(x), torch.arange(1.0, x.shape[-1] + 1).double()
    ),
    "soft labels": lambda x: F.cross_entropy(x.flatten(0, 1), x.detach().flatten(0, 1).sigmoid()),
    "squares": lambda x: x.square().mean(),
    "top": lambda x: x.topk(2).values,
    "one position": lambda x: x[0, 1].softmax(0)[1],
}
ENDS = AT_LABELS | IN_CHUNKS | WHOLE


def result_of(use, is_lazy, chunk_size=4):
    tensors = operands()
    value = use(lazy_logits(*tensors, chunk_size) if is_lazy else F.linear(*tensors))
    loss = (value * torch.arange(1.0, value.numel() + 1).view(value.shape)).sum()
    return value.detach().clone(), torch.autograd.grad(loss, tensors)


@pytest.mark.parametrize("seed", range(150))
def test_any_chain_of_operations_gives_what_plain_logits_give(seed):
    rng, table = random.Random(seed), STEPS | (WHOLE_STEPS if seed % 3 == 0 else {})
    steps, end = rng.sample(list(table), rng.randrange(4)), [*ENDS][seed % len(ENDS)]

    def use(x):
        for step in steps:
            x = table[step](x.clone() if step.startswith("edit") else x)
        return ENDS[end](x)

    found, expected = result_of(use, True, rng.choice([1, 4, 100])), result_of(use, False)
    assert_close(found, expected, 1e-4 if "cast" in steps else 1e-10)


@pytest.mark.parametrize("end", AT_LABELS)
@pytest.mark.parametrize("step", ["shift", "soft cap", "cast", "fewer classes"])
def test_a_loss_computes_only_positions_with_a_label(step, end):
    x = STEPS[step](lazy_logits(*operands(), 100))
    with linear_operations() as done:
        AT_LABELS[end](x).sum().backward()
    labelled = int(labels_for(x).gt(0 if "ignored" in end else -1).sum())
    assert done.total == 3 * 2 * WIDTH * CLASSES * labelled


@pytest.mark.parametrize("end", ["mean", "chosen times a mask", "entropy"])
def test_whole_logits_never_exist(end):
    hidden, weight = torch.randn(8, 128, 8), torch.randn(4096, 8, requires_grad=True)
    peak = tensor_peak(lambda: ENDS[end](lazy_logits(hidden, weight, None, 16)).sum().backward())
    assert peak < 8 * 128 * 4096 * 4 / 4


def test_logits_that_are_read_after_the_update_have_their_earlier_values():
    hidden, weight, bias = operands()
    lazy, plain = lazy_logits(hidden, weight, bias, 4), F.linear(hidden, weight, bias)
    AT_LABELS["mean"](lazy).backward()
    for tensor in (hidden, weight, bias):
        tensor.data.mul_(2)
    assert torch.equal(lazy.argmax(-1), plain.argmax(-1))
    assert_close(lazy.tolist(), plain.tolist())


def test_a_first_read_without_gradient_leaves_one_for_later():
    def use(x):
        with torch.no_grad():
            scale = x.std()
        return (x / scale).square()

    assert_close(result_of(use, True), result_of(use, False))


def test_a_checkpoint_and_a_custom_function_take_them():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    for use in (
        lambda x: Doubled.apply(x),
        lambda x: checkpoint(WHOLE["squares"], x, use_reentrant=False),
        lambda x: checkpoint(AT_LABELS["mean"], x, use_reentrant=False),
    ):
        assert_close(result_of(use, True), result_of(use, False))


def test_a_second_derivative():
    def penalty(make):
        tensors = operands()
        loss = AT_LABELS["mean"](make(*tensors))
        first = torch.autograd.grad(loss, tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), tensors)

    assert_close(penalty(lambda *each: lazy_logits(*each, 2)), penalty(F.linear))


def test_they_are_saved_copied_and_printed_as_plain_ones():
    tensors = [tensor.detach() for tensor in operands()]
    plain = F.linear(*tensors)
    for read in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), torch.Tensor.numpy):
        assert_close(torch.as_tensor(read(lazy_logits(*tensors, 4))), plain)
    assert repr(lazy_logits(*tensors, 4)) == repr(plain)


def test_a_batch_with_no_label_gives_what_torch_gives():
    labels = torch.full((ROWS, LENGTH), -100)

    def use(x):
        return F.cross_entropy(x.transpose(1, 2), labels, reduction="sum")

    assert_close(result_of(use, True), result_of(use, False), 0)


def test_a_label_that_is_out_of_range_is_an_error():
    x = lazy_logits(*operands(), 4)
    with pytest.raises(IndexError, match="out of bounds"):
        F.cross_entropy(x.transpose(1, 2), torch.full((ROWS, LENGTH), CLASSES))


def test_under_autocast_the_chunks_gradients_add_up_in_float32():
    hidden, weight = torch.ones(2048, 2), torch.zeros(3, 2, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        x = lazy_logits(hidden, weight, None, 1)
        assert x.dtype == torch.bfloat16
        loss = F.cross_entropy(x, torch.zeros(2048, dtype=torch.long))
    loss.backward()
    assert loss.dtype == torch.float32
    assert_close(weight.grad[:, 0], torch.tensor([-2, 1, 1]) / 3, 2e-3)
