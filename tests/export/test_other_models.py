"""An export never takes the place of another model."""

import pytest
import safetensors.torch
import torch

import metaopt
from tests.export.test_modules import network
from tests.loading import models


def llama_as_pickle(folder):
    model = models.random_model("llama")
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


HOLDS = {
    "llama": lambda folder: models.random_model("llama").save_pretrained(folder),
    "llama in shards": lambda f: models.random_model("llama").save_pretrained(
        f, max_shard_size=999
    ),
    "llama as a pickle": llama_as_pickle,
    "module": lambda f: safetensors.torch.save_file({"a": torch.ones(1)}, f / "model.safetensors"),
    "adapter": lambda f: models.adapted(models.random_model("llama")).save_pretrained(f),
}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("held", "exported", "problem"),
    [
        ("llama", "module", "a model of type 'llama'"),
        ("llama in shards", "module", "a model of type 'llama'"),
        ("llama as a pickle", "module", "a model of type 'llama'"),
        ("llama", "gpt2", "a model of type 'llama'"),
        ("module", "llama", "another module"),
        ("module", "module", "another module"),
        ("adapter", "llama", "holds an adapter"),
    ],
)
def test_a_folder_with_another_model_is_refused(cluster, tmp_path, held, exported, problem):
    if cluster.is_main:
        HOLDS[held](tmp_path)
    cluster.barrier()
    before = files_in(tmp_path)
    model = network() if exported == "module" else models.random_model(exported)
    with pytest.raises(metaopt.CheckpointError, match=problem):
        metaopt.save_pretrained(model, tmp_path)
    assert files_in(tmp_path) == before


@pytest.mark.ranks(2)
def test_the_same_model_replaces_its_files_whoever_wrote_them(cluster, tmp_path):
    kind = models.save(cluster, "llama", tmp_path / "llama", max_shard_size=999)
    metaopt.save_pretrained(
        model := models.random_model("llama", num_hidden_layers=1), tmp_path / "llama"
    )
    models.assert_same(kind.from_pretrained(tmp_path / "llama"), model)

    metaopt.save_pretrained(network(0), tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mine"}')
    cluster.barrier()
    metaopt.save_pretrained(network(1), tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert saved["0.weight"].equal(network(1)[0].weight)
