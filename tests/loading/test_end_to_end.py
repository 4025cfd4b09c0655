"""From the meta device through training to an export, against the same in one process."""

import pytest
import torch
import torch.nn.functional as F

import metaopt
from tests.loading.models import (
    MODELS,
    adapted,
    assert_same,
    blank,
    class_named,
    compose,
    save,
    with_matrices_of,
)

CASES = {  # The saved model, another class to load it into, and an adapter.
    **{name: (name, None, None) for name in ("llama", "mixtral", "t5", "vit", "whisper")},
    "bert_with_a_new_head": ("bert", "BertForSequenceClassification", None),
    "lora": ("tied_llama", None, {"target_modules": "all-linear"}),
    "dora": ("llama", None, {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
}
UPDATES = 2


def loss_of(model, inputs, rank):
    """Each rank has other inputs and labels."""
    logits = model(**{key: value + rank for key, value in inputs.items()}).logits.flatten(0, -2)
    return F.cross_entropy(logits, (torch.arange(len(logits)) + rank) % logits.shape[-1])


def train_alone(model, inputs, ranks):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for _ in range(UPDATES):
        torch.stack([loss_of(model, inputs, rank) for rank in range(ranks)]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fine_tune(cluster, folder, case, strategy):
    import peft

    (name, other_kind, adapter), hub, export = CASES[case], folder / "hub", folder / "export"
    kind, inputs = save(cluster, name, hub, max_shard_size="10KB"), MODELS[name][2]
    kind = class_named(other_kind) if other_kind else kind
    model = adapted(blank(kind, hub), **adapter) if adapter else blank(kind, hub)
    optimizer = compose(model.eval(), hub, strategy, strict=False)

    expected, report = kind.from_pretrained(hub, output_loading_info=True)
    if name == "whisper":  # Its class freezes these, which from_pretrained undoes.
        expected.model.encoder.embed_positions.requires_grad_(False)
    if adapter:
        expected = with_matrices_of(model, expected, adapter).eval()
    else:
        assert set(optimizer.plan.initialised) == set(report["missing_keys"])
        drawn = metaopt.full_state_dict(model)
        expected.load_state_dict({key: drawn[key] for key in report["missing_keys"]}, strict=False)
    assert_same(model, expected)

    for _ in range(UPDATES):
        optimizer.minimize(loss_of(model, inputs, optimizer.topology.data_rank))
    metaopt.save_pretrained(model, export, max_shard_size=10_000)
    if cluster.is_main:
        untrained = expected(**inputs).logits
        train_alone(expected, inputs, optimizer.topology.data_size)
        loaded = kind.from_pretrained(hub if adapter else export)
        loaded = peft.PeftModel.from_pretrained(loaded, export) if adapter else loaded
        torch.testing.assert_close(loaded(**inputs).logits, expected(**inputs).logits)
        assert (untrained - expected(**inputs).logits).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("case", "ranks", "strategy"),
    [*((case, 3, "stage3") for case in CASES), ("llama", 2, "tensor"), ("mixtral", 2, "stage0")],
)
def test_the_export_gives_one_processs_logits(on_ranks, tmp_path, case, ranks, strategy):
    on_ranks(ranks, fine_tune, folder=tmp_path, case=case, strategy=strategy)
