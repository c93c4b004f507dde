"""Finding a tokenizer's files, and copying them."""

import hashlib
import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import edit_json, encode, read_json, reference_ids, train
from huggingface_hub import constants, hf_hub_download
from transformers import AutoTokenizer

from tokenmill import Tokenizer, TokenmillError


class ModelFiles(BaseHTTPRequestHandler):
    """Serves `server.folder` as a model of the Hub, but for the files in `server.refused`."""

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        path = self.server.folder / name
        status = 403 if name in self.server.refused else 200 if path.is_file() else 404
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(trained, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelFiles) as server:
        server.folder = trained
        server.refused = ()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "config.json", "chat_template.jinja"])
def test_a_failed_fetch_is_not_a_missing_file(tmp_path, hub, name):
    hub.refused = [name]
    with pytest.raises(TokenmillError, match="could not be fetched"):
        Tokenizer.from_pretrained("me/model", cache_dir=tmp_path)


def test_a_warm_cache_serves_when_the_hub_does_not(tmp_path, hub, monkeypatch):
    whole = pickle.dumps(Tokenizer.from_pretrained("me/model", cache_dir=tmp_path))  # which holds all its files
    hub.refused = ["tokenizer.json", "tokenizer_config.json", "config.json"]
    assert pickle.dumps(Tokenizer.from_pretrained("me/model", cache_dir=tmp_path)) == whole
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(tmp_path / "models--me--model" / ".no_exist")  # as `hf download` leaves a cache
    assert pickle.dumps(Tokenizer.from_pretrained("me/model", cache_dir=tmp_path)) == whole
    next(tmp_path.rglob("snapshots/*/tokenizer_config.json")).unlink()
    with pytest.raises(TokenmillError, match="could not be fetched"):
        Tokenizer.from_pretrained("me/model", cache_dir=tmp_path)


def test_a_copy_has_the_chat_template_and_the_ids_of_tokenizer_json(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    copy = AutoTokenizer.from_pretrained(
        encode(tmp_path, ["a"], tokenizer_name=name, eos_token="<|endoftext|>").tokens_dir
    )
    assert copy.chat_template == read_json(Path(hf_hub_download(name, "tokenizer_config.json")))["chat_template"]
    assert (copy.eos_token, copy.bos_token) == ("<|endoftext|>", "<|im_start|>")
    assert [copy.encode("a  1234")] == reference_ids(hf_hub_download(name, "tokenizer.json"), ["a  1234"])


def test_templates_in_files_are_copied_and_count_in_the_fingerprint(tmp_path, trained):
    def fingerprint():
        train(tmp_path / "new", extend_tokenizer=folder, special_tokens="<|a|>", overwrite_output_dir=True)
        return read_json(tmp_path / "new/training.json")["fingerprint"]

    folder = shutil.copytree(trained, tmp_path / "a")
    fingerprints = {fingerprint()}
    (folder / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tools.jinja"):
        (folder / name).write_text(name)
        fingerprints.add(fingerprint())
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(eos_token="</s>"))
    assert len({*fingerprints, fingerprint()}) == 4
    copy = AutoTokenizer.from_pretrained(encode(tmp_path / "b", ["a"], tokenizer_name=folder).tokens_dir)
    assert copy.chat_template == {"default": "chat_template.jinja", "tools": "additional_chat_templates/tools.jinja"}


@pytest.mark.parametrize(("name", "message"), [(None, "must be a folder"), ("/no/such", "There is no tokenizer.json")])
def test_a_name_that_is_no_tokenizer_gets_a_message(name, message):
    with pytest.raises(TokenmillError, match=message):
        Tokenizer.from_pretrained(name)


def test_two_tokens_with_one_id_run_on_the_reference_and_a_huge_id_is_refused(tmp_path, trained, documents):
    path = shutil.copy(trained / "tokenizer.json", tmp_path / "odd.json")
    edit_json(path, lambda config: config["model"]["vocab"].update(e=config["model"]["vocab"]["t"]))
    assert Tokenizer.from_pretrained(path).encode_batch(documents).to_pylist() == reference_ids(path, documents)
    edit_json(path, lambda config: config["model"]["vocab"].update(e=4_000_000_000))
    with pytest.raises(TokenmillError, match="has the id 4,000,000,000"):
        Tokenizer.from_pretrained(path).encode_batch(documents)
