"""For the oracle: masks one entry at a time, and torchao's own layers in the place of torch's."""

import itertools
import math

import torch
from torch import nn


def masks_for(model, **config):
    kinds = nn.Linear | nn.Conv2d
    weights = [layer.weight for layer in model.modules() if isinstance(layer, kinds)]
    tied = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    weights = [w for w in weights if w.shape[1] >= config["m"] and w not in tied]
    return {weight: mask_for(weight.detach(), **config) for weight in weights}


def mask_for(weight, n, m, mask_algo):
    mask, height = torch.zeros_like(weight), 1 if mask_algo == "mask_1d" else m
    starts = range(0, len(weight), height), range(0, weight.shape[1], m)
    for top, left, *rest in itertools.product(*starts, *map(range, weight.shape[2:])):
        tile = weight[top : top + height, left : left + m, *rest].abs().tolist()
        sizes = {(i, j): size for i, row in enumerate(tile) for j, size in enumerate(row)}
        for i, j in (best if mask_algo == "mask_2d_best" else greedy)(sizes, n, m):
            mask[top + i, left + j, *rest] = 1
    return mask


def greedy(sizes, n, m):
    kept = []
    for i, j in sorted(sizes, key=sizes.get, reverse=True):
        if sum(i == row for row, _ in kept) < n and sum(j == column for _, column in kept) < n:
            kept.append((i, j))
    return kept


def best(sizes, n, m):
    choices = itertools.product(itertools.combinations(range(m), n), repeat=m)
    full = (rows for rows in choices if all(sum(rows, ()).count(j) == n for j in range(m)))
    masks = (
        [(i, j) for i, row in enumerate(rows) for j in row if (i, j) in sizes] for rows in full
    )
    return max(masks, key=lambda mask: math.fsum(map(sizes.get, mask)))


def quantise(model, qat, float8):
    if float8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = vars(Float8LinearConfig.from_recipe_name(float8["recipe"])) | {"emulate": True}
        convert_to_float8_training(
            model,
            module_filter_fn=lambda layer, _: not any(n % 16 for n in layer.weight.shape),
            config=Float8LinearConfig(**config),
        )
    for layer in model.modules() if qat else ():
        if isinstance(layer, nn.Linear):
            fake_quantise(layer, **qat)


def at_most_float32(tensor):
    return torch.float32 if tensor.dtype is torch.float64 else tensor.dtype


def fake_quantise(layer, weight_bits, activation_bits):
    """A parametrization would rename the weight, and torchao's layer would drop a subclass."""
    from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

    def rounder(bits, *settings, **more):
        config = bits and IntxFakeQuantizeConfig(getattr(torch, f"int{bits}"), *settings, **more)
        return lambda x: (
            IntxFakeQuantizer(config)(x.to(at_most_float32(x))).to(x.dtype) if bits else x
        )

    weights = rounder(weight_bits, "per_channel")
    inputs = rounder(activation_bits, "per_token", is_symmetric=False)

    def forward(x):
        vars(layer)["weight"] = weights(layer.weight)
        try:
            return type(layer).forward(layer, inputs(x))
        finally:
            del vars(layer)["weight"]

    layer.forward = forward
