"""Encoders, encoder-decoders and diffusion models, each with its batch."""

import torch
import torch.nn.functional as F
import transformers

from .batches import IGNORED, ROWS, answers, length, padded_words, text
from .configs import shrink

CLASSES = 10
MASK_TOKEN = 20


def masked_words(config, seed, random):
    inputs = text(config, seed, random)
    hidden = torch.rand(inputs["labels"].shape, generator=random) < 0.3
    hidden[:, 1] = True  # Every row has something to predict.
    hidden &= inputs["attention_mask"].bool()
    inputs["input_ids"][hidden] = MASK_TOKEN
    inputs["labels"][~hidden] = IGNORED
    return inputs, None, None


def labelled_images(config, seed, random):
    side = getattr(config, "image_size", 32)
    pixels = torch.randn(ROWS, 3, side, side, generator=random)
    labels = torch.randint(CLASSES, (ROWS,), generator=random)
    return {"pixel_values": pixels, "labels": labels}, None, None


def labelled_sound(config, seed, random):
    _, frames = padded_words(config, length(seed), random)
    mask = frames.repeat_interleave(4, dim=1)
    samples = torch.randn(mask.shape, generator=random) * mask
    labels = torch.randint(CLASSES, (ROWS,), generator=random)
    return {"input_values": samples, "attention_mask": mask, "labels": labels}, None, None


def softmax_contrast(output, targets):
    """The loss of CLIP. Image i belongs to text i, so `targets` only counts the rows."""
    logits = output.logits_per_image.float()
    pairs = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2, len(targets)


def sigmoid_contrast(output, targets):
    """The loss of SigLIP. Image i belongs to text i, so `targets` only counts the rows."""
    logits = output.logits_per_image.float()
    signs = 2 * torch.eye(len(logits), device=logits.device) - 1
    return -F.logsigmoid(signs * logits).sum(1).mean(), len(targets)


def captioned_images(config, seed, random):
    ids, mask = padded_words(config, length(seed), random)
    ids[torch.arange(ROWS), mask.sum(1) - 1] = config.text_config.eos_token_id
    side = config.vision_config.image_size
    pixels = torch.randn(ROWS, 3, side, side, generator=random)
    inputs = {"input_ids": ids, "attention_mask": mask, "pixel_values": pixels}
    loss = softmax_contrast if config.model_type == "clip" else sigmoid_contrast
    return inputs, torch.arange(ROWS), loss


def translations(config, seed, random):
    return text(config, seed, random) | {"labels": answers(config, seed, random)}, None, None


def transcripts(config, seed, random):
    shape = ROWS, config.num_mel_bins, 2 * config.max_source_positions
    features = torch.randn(shape, generator=random)
    return {"input_features": features, "labels": answers(config, seed, random)}, None, None


IMAGES = {"num_labels": CLASSES, "image_size": 16}
STAGES = {"num_labels": CLASSES, "hidden_sizes": [16, 32], "depths": [2, 2]}
T5 = {"decoder_start_token_id": 0}
# CLIP reads an end-of-text id of 2 as "pool at the largest id".
CONTRAST = {"text_config": {"eos_token_id": 3}, "vision_config": {"image_size": 16}}

# The class in transformers, its batch, and overrides of its config.
TRANSFORMERS = {
    "encoder/bert": ("BertForMaskedLM", masked_words, {}),
    "encoder/roberta": ("RobertaForMaskedLM", masked_words, {}),
    "encoder/distilbert": ("DistilBertForMaskedLM", masked_words, {}),
    "encoder/deberta-v2": (
        "DebertaV2ForMaskedLM",
        masked_words,
        {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "encoder/modernbert": ("ModernBertForMaskedLM", masked_words, {}),
    "encoder/electra": ("ElectraForMaskedLM", masked_words, {}),
    "encoder/vit": ("ViTForImageClassification", labelled_images, IMAGES),
    "encoder/dinov2": ("Dinov2ForImageClassification", labelled_images, IMAGES),
    "encoder/swin": (
        "SwinForImageClassification",
        labelled_images,
        IMAGES
        | {"patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4]}
        | {"window_size": 2},
    ),
    "encoder/convnext": (
        "ConvNextForImageClassification",
        labelled_images,
        STAGES | {"num_stages": 2, "image_size": 32, "layer_scale_init_value": 0.5},
    ),
    "encoder/resnet": ("ResNetForImageClassification", labelled_images, STAGES),
    "encoder/wav2vec2": (
        "Wav2Vec2ForSequenceClassification",
        labelled_sound,
        {
            "num_labels": CLASSES,
            "conv_dim": [16, 16],
            "conv_stride": [2, 2],
            "conv_kernel": [4, 2],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
            "classifier_proj_size": 16,
        },
    ),
    "encoder/clip": ("CLIPModel", captioned_images, CONTRAST),
    "encoder/siglip": (
        "SiglipModel",
        captioned_images,
        CONTRAST | {"text_config": {"projection_size": 16}},
    ),
    "encoder-decoder/t5": ("T5ForConditionalGeneration", translations, T5),
    "encoder-decoder/mt5": ("MT5ForConditionalGeneration", translations, T5),
    "encoder-decoder/bart": ("BartForConditionalGeneration", translations, {}),
    "encoder-decoder/marian": ("MarianMTModel", translations, {}),
    "encoder-decoder/whisper": ("WhisperForConditionalGeneration", transcripts, {}),
    "encoder-decoder/switch_transformers": (
        "SwitchTransformersForConditionalGeneration",
        translations,
        T5 | {"num_sparse_encoder_layers": 4, "num_sparse_decoder_layers": 4},
    ),
}


def squared_error(output, targets):
    sample = output[0]
    return F.mse_loss(sample.float(), targets), targets.numel()


class Draws:
    """The random inputs of a diffusion model."""

    def __init__(self, seed, random):
        self.random = random
        self.words = length(seed) // 2

    def normal(self, *shape):
        return torch.randn(ROWS, *shape, generator=self.random)

    def below(self, limit):
        return torch.randint(limit, (ROWS,), generator=self.random)

    def prompt(self):
        return self.normal(self.words, 16)

    def prompt_mask(self):
        lengths = self.words - 2 * torch.randperm(ROWS, generator=self.random)
        return (torch.arange(self.words) < lengths[:, None]).long()


def images(draw):
    return {"sample": draw.normal(4, 8, 8)}


def noisy_images(draw):
    return images(draw) | {"timestep": draw.below(1000)}


def prompted_images(draw):
    prompt = {"encoder_hidden_states": draw.prompt(), "encoder_attention_mask": draw.prompt_mask()}
    return noisy_images(draw) | prompt


def latents(draw, *shape):
    return {"hidden_states": draw.normal(*shape), "timestep": draw.below(1000)}


def dit_inputs(draw):
    return latents(draw, 4, 8, 8) | {"class_labels": draw.below(CLASSES)}


def pixart_inputs(draw):
    return latents(draw, 4, 8, 8) | {
        "encoder_hidden_states": draw.prompt(),
        "encoder_attention_mask": draw.prompt_mask(),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }


def sd3_inputs(draw):
    prompt = {"encoder_hidden_states": draw.prompt(), "pooled_projections": draw.normal(16)}
    return latents(draw, 4, 8, 8) | prompt


def flux_inputs(draw):
    """The ids of positions are shared by the rows, so they have no batch dimension."""
    return {
        "hidden_states": draw.normal(16, 4),
        "timestep": draw.below(1000) / 1000,
        "encoder_hidden_states": draw.prompt(),
        "pooled_projections": draw.normal(16),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)),
        "txt_ids": torch.zeros(draw.words, 3),
    }


def wan_inputs(draw):
    return latents(draw, 4, 2, 8, 4) | {"encoder_hidden_states": draw.prompt()}


CHANNELS = {"in_channels": 4, "out_channels": 4}
UNET = CHANNELS | {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
DIT = CHANNELS | {"num_layers": 4, "num_attention_heads": 4, "attention_head_dim": 8}
PATCHED = DIT | {"sample_size": 8, "patch_size": 2}
JOINT = {"joint_attention_dim": 16, "pooled_projection_dim": 16}

# The class in diffusers, its inputs, and its config.
DIFFUSERS = {
    "diffusion/unet": (
        "UNet2DModel",
        noisy_images,
        UNET
        | {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
    ),
    "diffusion/unet_condition": (
        "UNet2DConditionModel",
        prompted_images,
        UNET
        | {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": 16,
            "attention_head_dim": 4,
        },
    ),
    "diffusion/autoencoder_kl": (
        "AutoencoderKL",
        images,
        UNET
        | {
            "down_block_types": ("DownEncoderBlock2D",) * 2,
            "up_block_types": ("UpDecoderBlock2D",) * 2,
        },
    ),
    "diffusion/dit": (
        "DiTTransformer2DModel",
        dit_inputs,
        PATCHED | {"num_embeds_ada_norm": CLASSES + 1},
    ),
    "diffusion/pixart": (
        "PixArtTransformer2DModel",
        pixart_inputs,
        PATCHED | {"cross_attention_dim": 32, "caption_channels": 16},
    ),
    "diffusion/sd3": (
        "SD3Transformer2DModel",
        sd3_inputs,
        PATCHED | JOINT | {"caption_projection_dim": 32, "pos_embed_max_size": 8},
    ),
    "diffusion/flux": (
        "FluxTransformer2DModel",
        flux_inputs,
        DIT | JOINT | {"num_layers": 2, "num_single_layers": 2, "axes_dims_rope": (2, 2, 4)},
    ),
    "diffusion/wan": (
        "WanTransformer3DModel",
        wan_inputs,
        DIT | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 64, "rope_max_seq_len": 16},
    ),
}


def build(name):
    if name in TRANSFORMERS:
        class_name, _, own = TRANSFORMERS[name]
        model_class = getattr(transformers, class_name)
        return model_class(shrink(model_class.config_class, own=own))

    import diffusers  # The import is slow, and few entries need it.

    class_name, _, config = DIFFUSERS[name]
    model = getattr(diffusers, class_name)(**config)
    for module in model.modules():
        # DiT drops class labels at a rate that its config does not hold.
        if isinstance(module, diffusers.models.embeddings.LabelEmbedding):
            module.dropout_prob = 0.0
    return model


def batch(name, config, seed, random):
    if name in TRANSFORMERS:
        return TRANSFORMERS[name][1](config, seed, random)
    draw = Draws(seed, random)
    inputs = DIFFUSERS[name][1](draw)
    sample = inputs["sample" if "sample" in inputs else "hidden_states"]
    return inputs, draw.normal(*sample.shape[1:]), squared_error
