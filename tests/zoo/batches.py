"""Batches of text, and the losses that the models do not compute themselves."""

import torch
import torch.nn.functional as F

from .configs import FIRST_WORD, VOCABULARY

ROWS = 4
IGNORED = -100
PROMPT = 10


def generator(seed):
    return torch.Generator().manual_seed(seed)


def length(seed):
    return 24 + 2 * (seed % 5)


def padded_words(config, positions, random):
    """Returns ids and their mask. One row is full, and the others end up to 9 positions early."""
    ids = torch.randint(FIRST_WORD, VOCABULARY, (ROWS, positions), generator=random)
    missing = torch.tensor([0, 2, 5, 8]) + torch.randint(2, (ROWS,), generator=random)
    missing[0] = 0
    lengths = positions - missing[torch.randperm(ROWS, generator=random)]
    mask = torch.arange(positions) < lengths[:, None]
    pad = getattr(config.get_text_config(), "pad_token_id", None) or 0
    return ids.masked_fill(~mask, pad), mask.long()


def labels_of(ids):
    """Special tokens, which include padding and the placeholders of images, are not predicted."""
    return ids.masked_fill(ids < FIRST_WORD, IGNORED)


def text(config, seed, random):
    ids, mask = padded_words(config, length(seed), random)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels_of(ids)}


def share_prompt(inputs, labels):
    """All rows get the first one's opening tokens, which are not predicted."""
    if (ids := inputs["input_ids"]).shape == labels.shape:
        ids[:, :PROMPT] = ids[0, :PROMPT].clone()
        labels[:, :PROMPT] = IGNORED


def codebooks(config, seed, random):
    """MusicGen takes one row of ids for each codebook, and labels with the codebooks last."""
    ids, mask = padded_words(config, length(seed), random)
    ids = torch.stack([ids, ids.flip(0).clamp(min=FIRST_WORD) * mask], dim=1)
    labels = shifted(labels_of(ids)).transpose(1, 2).contiguous()
    return {"input_ids": ids.flatten(0, 1), "attention_mask": mask, "labels": labels}


def answers(config, seed, random):
    """Returns the labels of a decoder, which are shorter than the input of its encoder."""
    return labels_of(padded_words(config, length(seed) - 6, random)[0])


def token_loss(output, targets):
    loss = F.cross_entropy(output.logits.flatten(0, -2).float(), targets.flatten())
    return loss, int((targets != IGNORED).sum())


def shifted(labels):
    """Returns for each position the label of the next one."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED)
