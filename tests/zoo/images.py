"""Batches for vision-language models, laid out as each model's processor would lay them out."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from .batches import ROWS, answers, labels_of, length, padded_words
from .configs import FIRST_WORD, SPECIAL_IDS, VOCABULARY

PATCH = 4
PATCH_VALUES = 3 * PATCH * PATCH
IMAGE, START, END = (SPECIAL_IDS[name] for name in ("image", "vision_start", "vision_end"))
# The height and the width, in patches, of each image for models that take any size.
GRIDS = [(4, 4), (2, 4), (6, 2), (2, 2)]
# The number of images in each row. Batches take these in turn.
COUNTS = [[2, 0, 1, 1], [1, 1, 0, 0]]


class Scene:
    """The images of one batch, and the text around them."""

    def __init__(self, config, seed, random):
        self.config, self.seed, self.random = config, seed, random
        self.counts = COUNTS[seed % len(COUNTS)]

    @property
    def total(self):
        return sum(self.counts)

    def one_image_in_each_row(self):
        self.counts = [1] * ROWS

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random)

    def pixels(self, side=8):
        return self.normal(self.total, 3, side, side)

    def grids(self):
        return [GRIDS[(self.seed + image) % len(GRIDS)] for image in range(self.total)]

    def by_row(self, tensor):
        """Groups a tensor of images by row, and pads the rows with images of zeros."""
        return pad_sequence(tensor.split(self.counts), batch_first=True)

    def text(self, tokens, before=(), after=(), lead=1):
        """Returns text that has `tokens` placeholders for each image, or `tokens[i]` for image i.

        The first image of a row follows `lead` words, and a word follows each image.
        """
        sizes = iter([tokens] * self.total if isinstance(tokens, int) else tokens)
        _, mask = padded_words(self.config, length(self.seed), self.random)
        rows = []
        for count, wanted in zip(self.counts, mask.sum(1).tolist(), strict=True):
            row = self.words(lead)
            for _ in range(count):
                row += [*before, *[IMAGE] * next(sizes), *after, *self.words(1)]
            rows.append(torch.tensor(row + self.words(max(wanted - len(row), 4))))
        ids = pad_sequence(rows, batch_first=True, padding_value=SPECIAL_IDS["pad"])
        mask = (ids != SPECIAL_IDS["pad"]).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": labels_of(ids)}

    def words(self, count):
        return torch.randint(FIRST_WORD, VOCABULARY, (count,), generator=self.random).tolist()

    def answers(self):
        return answers(self.config, self.seed, self.random)


def placeholders(inputs):
    return (inputs["input_ids"] == IMAGE).long()


def squares(tokens=4, side=8, key="pixel_values"):
    """Every image has the same size and the same number of placeholders, as in LLaVA."""
    return lambda scene: scene.text(tokens) | {key: scene.pixels(side)}


def merged(height, width):
    return height * width // 4


def flat_patches(shape=(2 * PATCH_VALUES,), tokens=merged):
    """The patches of all images are concatenated, and a grid gives each size, as in Qwen-VL."""

    def layout(scene):
        grids = scene.grids()
        inputs = scene.text([tokens(*grid) for grid in grids], [START], [END])
        return inputs | {
            "pixel_values": scene.normal(sum(h * w for h, w in grids), *shape),
            "image_grid_thw": torch.tensor([(1, h, w) for h, w in grids]),
        }

    return layout


def padded_images(tokens, patch=PATCH):
    """Images of different sizes are padded to the largest, as in Pixtral."""

    def layout(scene):
        grids = scene.grids()
        sizes = patch * torch.tensor(grids)
        pixels = scene.normal(scene.total, 3, *sizes.amax(0).tolist())
        inputs = scene.text([tokens(*grid) for grid in grids])
        return inputs | {"pixel_values": pixels, "image_sizes": sizes}

    return layout


def tiles(tokens):
    """Each image is a thumbnail and two tiles side by side, as in LLaVA-NeXT."""
    return lambda scene: (
        scene.text(tokens)
        | {
            "pixel_values": scene.normal(scene.total, 3, 3, 8, 8),
            "image_sizes": torch.tensor([(8, 16)] * scene.total),
        }
    )


def padded_rows(scene):
    return scene.text(4) | {"pixel_values": scene.by_row(scene.pixels(16))}


def captions(scene):
    """The model puts the one image of a row before the text, or attends to it."""
    scene.one_image_in_each_row()
    return scene.text(0) | {"pixel_values": scene.pixels()}


def image_to_text(side):
    def layout(scene):
        scene.one_image_in_each_row()
        return {"pixel_values": scene.pixels(side), "labels": scene.answers()}

    return layout


def with_answers(layout):
    return lambda scene: layout(scene) | {"labels": scene.answers()}


def aria(scene):
    return squares()(scene) | {"pixel_mask": torch.ones(scene.total, 8, 8, dtype=torch.bool)}


def blip2(scene, tokens=4):
    scene.one_image_in_each_row()
    return scene.text(tokens, lead=0) | {"pixel_values": scene.pixels()}


def instructblip(scene, tokens=4):
    ids, mask = padded_words(scene.config, 12, scene.random)
    return blip2(scene, tokens) | {"qformer_input_ids": ids, "qformer_attention_mask": mask}


def instructblip_video(scene):
    inputs = instructblip(scene, tokens=8)
    inputs["input_ids"][inputs["input_ids"] == IMAGE] = SPECIAL_IDS["video"]
    return inputs | {"pixel_values": scene.normal(ROWS, 2, 3, 8, 8)}


def deepseek_hybrid(scene):
    return squares()(scene) | {"high_res_pixel_values": scene.pixels(32)}


def evolla(scene):
    """The second modality is a protein."""
    ids, mask = padded_words(scene.config, 12, scene.random)
    return scene.text(0) | {"protein_input_ids": ids, "protein_attention_mask": mask}


def fuyu(scene):
    return scene.text(4) | {"pixel_values": scene.normal(1, 4 * scene.total, PATCH_VALUES)}


def formulanet(scene):
    inputs = image_to_text(32)(scene)
    previous = F.pad(inputs["labels"][:, :-1].clamp(min=0), (1, 0), value=SPECIAL_IDS["bos"])
    return inputs | {"decoder_input_ids": previous}


def gemma3(scene):
    inputs = squares(side=16)(scene)
    return inputs | {"token_type_ids": placeholders(inputs)}


def paligemma(scene):
    """The images and the first words are the prefix, which attends in both directions."""
    inputs = scene.text(4, lead=0) | {"pixel_values": scene.pixels()}
    suffix = torch.arange(inputs["labels"].shape[1]) >= 11
    inputs["labels"][:, ~suffix] = -100
    return inputs | {"token_type_ids": suffix * inputs["attention_mask"]}


def coordinates(height, width):
    """Returns the column and the row of each patch."""
    return torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)


def gemma4(pooling):
    def layout(scene):
        grids = [(h // pooling, w // pooling) for h, w in scene.grids()]
        places = [coordinates(*grid) for grid in grids]
        places = pad_sequence(places, batch_first=True, padding_value=-1)
        shape = *places.shape[:2], PATCH_VALUES * pooling**2
        pixels = torch.rand(shape, generator=scene.random)
        inputs = scene.text([merged(*grid) for grid in scene.grids()])
        return inputs | {"pixel_values": pixels, "image_position_ids": places}

    return layout


def granite_docling(scene):
    present = scene.by_row(torch.ones(scene.total, dtype=torch.bool))
    return padded_rows(scene) | {"pixel_attention_mask": present}


def latest_image(inputs, images):
    """Returns a mask by which each position attends to the last image before it."""
    return F.one_hot(placeholders(inputs).cumsum(1), images + 1)[..., 1:]


def idefics(scene):
    inputs = scene.text(1) | {"pixel_values": scene.by_row(scene.pixels())}
    return inputs | {"image_attention_mask": latest_image(inputs, max(scene.counts))}


def mllama(scene):
    """Each image has two tiles, one above the other."""
    inputs = scene.text(1)
    present = scene.by_row(torch.ones(scene.total, dtype=torch.long))
    visible = latest_image(inputs, max(scene.counts))
    return inputs | {
        "pixel_values": scene.by_row(scene.normal(scene.total, 2, 3, 8, 8)),
        "aspect_ratio_ids": 3 * present,
        "aspect_ratio_mask": torch.stack([torch.ones_like(present), present], -1),
        "cross_attention_mask": torch.stack([visible, visible], -1),
    }


def inkling(scene):
    return scene.text(4) | {"pixel_values": scene.normal(4 * scene.total, 2, PATCH, PATCH, 3)}


def inkling2(scene):
    """A patch here is as large as the four patches that become one token."""
    inputs = flat_patches((PATCH_VALUES,))(scene)
    inputs["image_grid_thw"][:, 1:] //= 2
    return inputs | {"pixel_values": inputs["pixel_values"].view(-1, 2 * PATCH, 2 * PATCH, 3)}


def kosmos(scene):
    inputs = blip2(scene)
    return inputs | {"image_embeds_position_mask": placeholders(inputs)}


def numbered_patches(scene):
    """Each patch starts with its row and its column, counted from 1. Padding is all zeros."""
    scene.one_image_in_each_row()
    patches = [
        torch.cat([coordinates(h, w).flip(1) + 1, scene.normal(h * w, PATCH_VALUES)], 1)
        for h, w in scene.grids()
    ]
    return pad_sequence(patches, batch_first=True)


def kosmos2_5(scene):
    inputs = kosmos(scene)
    del inputs["pixel_values"]
    return inputs | {"flattened_patches": numbered_patches(scene)}


def pix2struct(scene):
    patches = numbered_patches(scene)
    mask = (patches[..., 0] > 0).float()
    return {"flattened_patches": patches, "attention_mask": mask, "labels": scene.answers()}


def lfm2(scene):
    grids = scene.grids()
    patches = pad_sequence([scene.normal(h * w, PATCH_VALUES) for h, w in grids], batch_first=True)
    return scene.text([merged(*grid) for grid in grids]) | {
        "pixel_values": patches,
        "spatial_shapes": torch.tensor(grids),
        "pixel_attention_mask": patches.any(-1).long(),
    }


def minicpm(scene):
    """The patches of all images form one strip, and 4 or 16 patches become one token."""
    scale = 1 if scene.config.downsample_mode == "4x" else 2
    grids = [(scale * h, scale * w) for h, w in scene.grids()]
    strip = scene.normal(1, 3, PATCH, PATCH * sum(h * w for h, w in grids))
    inputs = scene.text([merged(*grid) for grid in scene.grids()], [START], [END])
    return inputs | {"pixel_values": strip, "target_sizes": torch.tensor(grids)}


def molmo(scene):
    """Each image is a thumbnail and one crop, and the 4 patches of each pool into one token."""
    return scene.text(2, [START], [END]) | {
        "pixel_values": scene.normal(2 * scene.total, 4, PATCH_VALUES),
        "image_token_pooling": torch.arange(8).view(2, 4).repeat(scene.total, 1),
        "image_grids": torch.ones(scene.total, 4, dtype=torch.long),
        "image_num_crops": torch.full((scene.total,), 2),
    }


def molmo3(scene):
    places = F.pad(coordinates(2, 2), (1, 0))  # The first coordinate is the time.
    return molmo(scene) | {"image_position_ids": places.repeat(2 * scene.total, 1, 1)}


def robot(scene):
    """A policy sees two cameras, of which some are off, and denoises a chunk of actions."""
    scene.counts = [count or 1 for count in scene.counts]
    inputs = scene.text(4, lead=0)
    del inputs["labels"]
    shape = ROWS, scene.config.chunk_size, scene.config.max_action_dim
    if scene.config.model_type == "pi0":
        inputs["state"] = scene.normal(ROWS, scene.config.max_state_dim)
    return inputs | {
        "pixel_values": scene.normal(ROWS, 2, 3, 8, 8),
        "pixel_attention_mask": torch.arange(2) < torch.tensor(scene.counts)[:, None],
        "actions": scene.normal(*shape),
        "noise": scene.normal(*shape),
        "timestep": torch.rand(ROWS, generator=scene.random),
    }


def diffusion_gemma(scene):
    """The decoder restores a canvas in which every second word was replaced."""
    inputs = gemma4(pooling=1)(scene)
    clean, noise = torch.tensor(scene.words(2 * ROWS * 8)).view(2, ROWS, 8)
    canvas = torch.where(torch.arange(8) % 2 == 0, clean, noise)
    return inputs | {
        "mm_token_type_ids": placeholders(inputs),
        "decoder_input_ids": canvas,
        "decoder_attention_mask": F.pad(inputs["attention_mask"], (0, 8), value=1),
        "labels": clean,
    }


def nemotron(scene):
    inputs = flat_patches((PATCH_VALUES,))(scene)
    grids = inputs.pop("image_grid_thw")
    return inputs | {"image_grid_hw": grids[:, 1:]}


def udop(scene):
    inputs = with_answers(captions)(scene)
    corners = torch.rand(*inputs["input_ids"].shape, 2, generator=scene.random) * 0.8
    return inputs | {"bbox": torch.cat([corners, corners + 0.2], -1)}


def video_llama(scene):
    inputs = flat_patches((PATCH_VALUES,))(scene)
    return inputs | {"image_merge_sizes": torch.full((scene.total,), 2)}


# The layouts by model type. The others take `flat_patches()` if they take a grid, else `squares()`.
LAYOUTS = {
    "apertus1p5": padded_images(merged, patch=1),
    "aria": aria,
    "aya_vision": squares(side=16),
    "blip": captions,
    "blip-2": blip2,
    "chameleon": squares(side=4),
    "cohere2_vision": squares(side=16),
    "cosmos3_edge": flat_patches((PATCH_VALUES,)),
    "deepseek_ocr2": squares(145, side=32),  # The code fixes 144 queries, and adds a separator.
    "deepseek_vl_hybrid": deepseek_hybrid,
    "diffusion_gemma": diffusion_gemma,
    "dots3_note": flat_patches((PATCH_VALUES,)),
    "emu3": padded_images(lambda h, w: h // 2 * (w // 2 + 1), patch=1),
    "ernie4_5_vl_moe": flat_patches((PATCH_VALUES,)),
    "evolla": evolla,
    "florence2": with_answers(squares(5, side=16)),
    "fuyu": fuyu,
    "gemma3": gemma3,
    "gemma4": gemma4(pooling=1),
    "gemma4_unified": gemma4(pooling=2),
    "git": captions,
    "got_ocr2": squares(side=32),
    "granite4_vision": tiles(4),
    "granite_docling": granite_docling,
    "hunyuan_vl": flat_patches((PATCH_VALUES,), lambda h, w: h // 2 * (w // 2 + 1) + 2),
    "hy_v4_vl": flat_patches((PATCH_VALUES,), lambda h, w: h // 2 * (w // 2 + 1)),
    "idefics": idefics,
    "idefics2": padded_rows,
    "idefics3": padded_rows,
    "inkling2": inkling2,
    "inkling2_loop": inkling2,
    "inkling_mm_model": inkling,
    "instructblip": instructblip,
    "instructblipvideo": instructblip_video,
    "internvl": squares(side=16),
    "kimi_k25": flat_patches((3, PATCH, PATCH)),
    "kosmos-2": kosmos,
    "kosmos-2.5": kosmos2_5,
    "lfm2_vl": lfm2,
    "lighton_ocr": padded_images(merged),
    "llama4": squares(side=16),
    "llava_next": tiles(14),
    "llava_next_video": tiles(14),
    "llava_onevision": tiles(14),
    "llava_onevision1_5": flat_patches((PATCH_VALUES,)),
    "minicpm_ocr": minicpm,
    "minicpmv4_6": minicpm,
    "minicpmv4_7": minicpm,
    "mistral3": padded_images(merged),
    "mistral_large4": padded_images(merged),
    "mllama": mllama,
    "molmo2": molmo,
    "molmo3": molmo3,
    "nemotron_h_omni": nemotron,
    "ovis2_5": flat_patches((PATCH_VALUES,)),
    "paddleocr_vl": flat_patches((3, PATCH, PATCH)),
    "paligemma": paligemma,
    "pi0": robot,
    "pi05": robot,
    "pix2struct": pix2struct,
    "pp_formulanet": formulanet,
    "qianfan_ocr": squares(side=16),
    "smolvlm": padded_rows,
    "step3p7": squares(side=32),
    "t5gemma2": with_answers(squares(side=16)),
    "udop": udop,
    "unlimited_ocr": squares(7, side=32),
    "video_llama_3": video_llama,
    "video_llava": squares(key="pixel_values_images"),
    "vision-encoder-decoder": image_to_text(8),
}


def batch(model_type, config, arguments, seed, random):
    """Returns the inputs of a model whose forward takes the named `arguments`."""
    default = flat_patches() if "image_grid_thw" in arguments else squares()
    inputs = LAYOUTS.get(model_type, default)(Scene(config, seed, random))
    for key in {"mm_token_type_ids", "moe_mm_token_type_ids"} & set(arguments):
        inputs[key] = placeholders(inputs)
    return inputs
