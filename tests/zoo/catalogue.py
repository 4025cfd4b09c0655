"""The names of the models in the zoo, and how to build each model and its batches."""

import functools
import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from . import batches, images, others
from .configs import shrink

MAPPINGS = {
    "causal": MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "vision-language": MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}

# Models that cannot be built, or cannot train in one plain process, with the reason.
UNBUILDABLE = {
    "causal/gemma4_assistant": "a draft head that needs the states of its backbone",
    "causal/gemma4_unified_assistant": "a draft head that needs the states of its backbone",
    "vision-language/fast_vlm": "its vision tower needs timm",
    "vision-language/gemma3n": "its vision tower needs timm",
    "vision-language/perception_lm": "its vision tower needs timm",
}

# Vision-language models whose batches have no images.
TEXT_ONLY = {
    "vision-language/mistral4",  # The mapping names a language model that has no vision tower.
}

# Models that compute no loss, so that the batch brings one.
OUTSIDE_LOSS = {"vision-language/diffusion_gemma"}

# Models that compare each position with its own label, so that the batch must shift the labels.
UNSHIFTED = {
    f"causal/{model_type}"
    for model_type in [
        "bart",
        "bigbird_pegasus",
        "blenderbot",
        "blenderbot-small",
        "cpmant",
        "marian",
        "mbart",
        "mvp",
        "pegasus",
        "plbart",
        "prophetnet",
        "trocr",
        "whisper",
        "xlm",
        "xlnet",
    ]
}


@functools.cache
def mapped_classes():
    """Returns the name of the class for each entry from the mappings. Each class appears once."""

    def preference(entry):
        kind, model_type, class_name = entry
        stem = model_type.replace("_", "").replace("-", "").removesuffix("text")
        is_alias = not class_name.replace("_", "").lower().startswith(stem)
        return kind == "causal", is_alias, not model_type.endswith("_text")

    entries = [(kind, *item) for kind, mapping in MAPPINGS.items() for item in mapping.items()]
    chosen = {}
    for kind, model_type, class_name in sorted(entries, key=preference):
        chosen.setdefault(class_name, f"{kind}/{model_type}")
    return dict(sorted((name, class_name) for class_name, name in chosen.items()))


def names():
    """Returns the names of the models that train here, in a fixed order."""
    everything = [*mapped_classes(), *others.TRANSFORMERS, *others.DIFFUSERS]
    return [name for name in everything if name not in UNBUILDABLE]


def build(name):
    """Returns the model in float32 and in training mode, with weights from torch's global seed."""
    model = build_mapped(name) if name in mapped_classes() else others.build(name)
    with torch.no_grad():
        for parameter in model.parameters():
            # A gate or a projection that starts near zero keeps gradient from the layers behind it.
            if parameter.requires_grad and (parameter.abs() < 1e-3).all():
                parameter.normal_(std=0.1)
        for module in model.modules():
            # The table by which DeepSeek V4 routes each token id starts with expert 0 everywhere.
            if hasattr(module, "tid2eid"):
                order = torch.rand(len(module.tid2eid), module.num_experts).argsort()
                module.tid2eid.copy_(order[:, : module.top_k])
    model.float().train()
    for name, module in model.named_modules():
        if name.endswith("vqmodel"):  # An image tokenizer is frozen, and its BatchNorm with it.
            module.eval()
    return model


def build_mapped(name):
    model_class = getattr(transformers, mapped_classes()[name])
    config_class = model_class.config_class
    # BERT and its relatives attend in both directions unless they are told otherwise.
    is_decoder = name.startswith("causal/") and hasattr(config_class, "is_decoder")
    config = shrink(config_class, own={"is_decoder": True} if is_decoder else {})
    return model_class(config)


def batch(name, model, seed):
    """Returns `(inputs, targets, loss_fn)`, from `seed` and the model's config alone.

    If `loss_fn` is None, the loss is `model(**inputs).loss`. Otherwise
    `loss_fn(model(**inputs), targets)` returns the mean loss and the number of items in that mean.
    """
    random = batches.generator(seed)
    if name not in mapped_classes():
        return others.batch(name, model.config, seed, random)
    kind, model_type = name.split("/")
    if kind == "vision-language" and name not in TEXT_ONLY:
        forward = getattr(transformers, mapped_classes()[name]).forward
        arguments = inspect.signature(forward).parameters
        inputs = images.batch(model_type, model.config, arguments, seed, random)
    elif model_type.startswith("musicgen"):
        inputs = batches.codebooks(model.config, seed, random)
    else:
        inputs = batches.text(model.config, seed, random)
    if name in UNSHIFTED:
        inputs["labels"] = batches.shifted(inputs["labels"])
    if name in OUTSIDE_LOSS:
        return inputs, inputs.pop("labels"), batches.token_loss
    return inputs, None, None
