"""The models that the benchmarks train, each with its batches and its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 4096

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    title: str
    layers: Callable[[], nn.Module]
    draw: Callable[[torch.Generator], Batch]

    def model(self, device: torch.device) -> nn.Module:
        """The same at every call."""
        torch.manual_seed(0)
        return self.layers().to(device)

    def batch(self, generator: torch.Generator, device: torch.device) -> Batch:
        inputs, labels = self.draw(generator)
        return inputs.to(device), labels.to(device)


def loss_of(model: Callable, batch: Batch) -> torch.Tensor:
    inputs, labels = batch
    outputs = model(inputs)
    return F.cross_entropy(getattr(outputs, "logits", outputs).flatten(0, -2), labels.flatten())


def transformer(width: int = 384, inner: int = 1536, depth: int = 6) -> nn.Sequential:
    layers = [
        nn.TransformerEncoderLayer(width, width // 64, inner, 0.0, batch_first=True)
        for _ in range(depth)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))


def tokens(generator: torch.Generator, rows: int = 2, length: int = 128) -> Batch:
    """Few distinct ones, so that there is something to learn and a wrong update shows."""
    drawn = torch.randint(64, (rows, length + 1), generator=generator)
    return drawn[:, :-1], drawn[:, 1:]


def llama(
    width: int = 384,
    inner: int = 1024,
    depth: int = 6,
    vocabulary: int = VOCABULARY,
    **more: object,
) -> nn.Module:
    """By default its embeddings are not tied, as the transformer's are not."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    sizes |= {"vocab_size": vocabulary, "num_attention_heads": width // 64}
    sizes |= {"tie_word_embeddings": False}
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes | more))


def mixtral() -> nn.Module:
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 384, "intermediate_size": 256, "num_hidden_layers": 4}
    sizes |= {"vocab_size": VOCABULARY, "num_attention_heads": 6, "num_key_value_heads": 6}
    return MixtralForCausalLM(MixtralConfig(num_local_experts=8, use_cache=False, **sizes))


def resnet18() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    return ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))


def images(generator: torch.Generator) -> Batch:
    pixels = torch.randn(4, 3, 224, 224, generator=generator)
    return pixels, torch.randint(10, (4,), generator=generator)


class Residual(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.add(x, super().forward(x).tanh(), alpha=0.02)


def small_tensors(count: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(32, 32) for _ in range(count // 2)))


def vectors(generator: torch.Generator) -> Batch:
    inputs = torch.randn(32, 32, generator=generator)
    return inputs, inputs.argmin(1)


TRANSFORMER = Workload("Transformer, 13.8M", transformer, tokens)
WORKLOADS = {
    "transformer": TRANSFORMER,
    "large": Workload("Transformer, 138M", partial(transformer, 1024, 4256, 10), tokens),
    "llama": Workload("Llama, 13.8M", llama, tokens),
    "llama_8_rows": Workload("Llama, 13.8M, 8 rows", llama, partial(tokens, rows=8)),
    "mixtral": Workload("Mixtral, 15.0M", mixtral, tokens),
    "resnet": Workload("ResNet-18", resnet18, images),
    "tensors": Workload("2,000 small tensors", partial(small_tensors, 2000), vectors),
}
