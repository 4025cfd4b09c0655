"""`weights=` with a name on the hub."""

import contextlib
import hashlib
import http.server
import json
import socket
import threading
from unittest import mock

import pytest
import safetensors

import metaopt
from tests.loading.models import assert_same, blank, class_named, compose, random_model

NAME, COMMIT = "someone/llama", "c0ffee".ljust(40, "0")


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder` as one model, and notes each download in `server.downloads`."""

    def do_HEAD(self):
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        name = self.path.rpartition("/")[2]
        if "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "oid": tags[name], "size": len(content)}
                for name, content in files.items()
            ]
            body = json.dumps(entries).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = files[name]
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", tags.get(name, "none"))
        self.end_headers()
        return body

    def do_GET(self):
        if "/resolve/" in self.path:
            self.server.downloads.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub_at(port, cache):
    from huggingface_hub import constants

    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template}
    settings |= {"HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    with mock.patch.multiple(constants, HF_HUB_OFFLINE=False, **settings):
        yield


def load_by_name(cluster, folder, port):
    kind = class_named("LlamaForCausalLM")
    with hub_at(port, folder / "cache"):
        compose(model := blank(kind, folder / "hub"), NAME)
    assert_same(model, random_model("llama"))


def test_a_host_downloads_what_is_needed_once_and_then_needs_no_hub(on_ranks, tmp_path):
    random_model("llama").save_pretrained(tmp_path / "hub", max_shard_size="10KB")
    needed = sorted(file.name for file in (tmp_path / "hub").iterdir())
    for name in ("consolidated.safetensors", "pytorch_model.bin", "README.md"):
        (tmp_path / "hub" / name).write_text(name)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.downloads = tmp_path / "hub", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            on_ranks(3, load_by_name, folder=tmp_path, port=server.server_port)
        finally:
            server.shutdown()
    assert sorted(server.downloads) == needed
    with closed_port() as port:
        on_ranks(3, load_by_name, folder=tmp_path, port=port)


@contextlib.contextmanager
def closed_port():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))  # It does not listen, and nothing else can.
        yield taken.getsockname()[1]


@pytest.mark.ranks(2)
def test_a_hub_that_cant_be_reached_is_an_error_that_names_the_model(cluster, tmp_path):
    with closed_port() as port, hub_at(port, tmp_path):
        with pytest.raises(metaopt.CheckpointError, match=f"{NAME} .* hub at http://127.0.0.1"):
            compose(random_model("llama"), NAME)
        with pytest.raises(metaopt.CheckpointError, match="absent is no file or folder"):
            compose(random_model("llama"), str(tmp_path / "absent"))


def load_bert(cluster, name):
    kind, changes = class_named("BertForSequenceClassification"), {"num_hidden_layers": 1}
    plan = compose(model := blank(kind, name, **changes), name, strict=False).plan
    assert plan.initialised == ["classifier.weight", "classifier.bias"]
    assert_same(model, kind.from_pretrained(name, **changes), but=["classifier.weight"])


@pytest.mark.slow
def test_the_real_bert_whose_keys_have_their_old_names(on_ranks):
    import huggingface_hub

    name = "google-bert/bert-base-uncased"
    try:
        file = huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"can't download {name}: {error}")
    assert safetensors.safe_open(file, "pt").get_slice("bert.embeddings.LayerNorm.gamma")
    on_ranks(2, load_bert, name=name)
