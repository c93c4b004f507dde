"""The playground as a Space runs it: from its own folder, with no tokenmill installed, in a real browser."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, make_documents, reference_ids, run, run_ok, write_jsonl
from huggingface_hub import SpaceCard
from playwright.sync_api import expect
from tokenizers import Tokenizer

from tokenmill import TokenmillError
from tokenmill.playground.visit import MAX_UPLOAD_MB, MAX_VOCAB_SIZE, Visit

ATTACK = "<script>document.title='run'</script>${document.title='run'}{{x}}<img/src=x/onerror=document.title='run'>"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def space(tmp_path_factory, space_python, trained):
    root = tmp_path_factory.mktemp("space")
    run_ok([sys.executable, ROOT / "tools/make_space.py", root / "space", trained])
    assert run([space_python, "-c", "import tokenmill"], cwd=root).returncode == 1
    (root / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PYTHONUNBUFFERED": "1", "TMPDIR": str(root / "tmp")}
    options = {"cwd": root / "space", "env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([space_python, "app.py"], **options) as server:
        try:
            url = next(found for line in server.stdout if (found := re.search(r"http://\S+", line))).group()
            yield SimpleNamespace(url=url, folder=root / "space", tmp=root / "tmp")
        finally:
            server.send_signal(signal.SIGKILL)


@pytest.fixture
def visitor(browser, space):
    contexts, outside = [], []

    def arrive():
        contexts.append(browser.new_context())
        page = contexts[-1].new_page()
        page.route(
            re.compile(rf"^https?://(?!{re.escape(space.url[7:])})"),
            lambda route: (outside.append(route.request.url), route.abort()),
        )
        page.goto(space.url)
        expect(page.locator("#left .mill-ids")).to_be_visible()
        return page

    yield arrive
    for context in contexts:
        context.close()
    assert not outside


def upload(page, path):
    page.get_by_role("tab", name="Train").click()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload a corpus").click()
    chooser.value.set_files(path)


def request(url, body=None):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def test_the_folder_is_a_space_that_listens_on_loopback(space):
    header, config = SpaceCard.load(space.folder / "README.md").data, json.loads(request(f"{space.url}/config")[1])
    assert (header.sdk, header.sdk_version, header.app_file) == ("gradio", config["version"], "app.py")
    assert (space.url.startswith("http://127.0.0.1:"), config["analytics_enabled"]) == (True, False)
    assert str(space.folder) not in json.dumps(config)
    assert run([sys.executable, ROOT / "tools/make_space.py", space.folder]).returncode == 2


def test_two_tokenizers_side_by_side(visitor, trained):
    page, text = visitor(), f"It's 1234 東京\n\t{ATTACK}"
    page.get_by_label("Text", exact=True).fill(text)
    ours, gpt2 = (
        reference_ids(trained / "tokenizer.json", [text])[0],
        Tokenizer.from_pretrained("openai-community/gpt2"),
    )
    for side, ids in (("#left", ours), ("#right", gpt2.encode(text).ids)):
        expect(page.locator(f"{side} .mill-ids")).to_have_text(" ".join(map(str, ids)))
        expect(page.locator(f"{side} strong")).to_have_text(f"{len(ids)} tokens")
        expect(page.locator(f"{side} .tokens")).to_contain_text(ATTACK)
    assert page.title() == "tokenmill playground"


def test_upload_train_read_and_download_in_private(tmp_path, visitor, space):
    page, corpus = visitor(), write_jsonl(tmp_path / "mine.jsonl", [f"{ATTACK} {text}" for text in make_documents(300)])
    upload(page, corpus)
    expect(page.locator("#received")).to_contain_text("mine.jsonl")
    page.get_by_label("Text column").fill("body")
    page.get_by_role("button", name="Train the tokenizer").click()
    expect(page.locator("#result [role=alert]")).to_contain_text(re.compile(r'^mine\.jsonl, line 1: no "body" field'))
    page.get_by_label("Text column").fill("text")
    page.get_by_label("Special tokens").fill(f"<|endoftext|> {ATTACK[:37]}")
    page.get_by_role("button", name="Train the tokenizer").click()
    report = page.frame_locator("#result iframe")
    expect(report.locator("h1")).to_contain_text("checks passed")
    expect(report.locator(".sample").first).to_contain_text(ATTACK)
    expect(report.locator("#samples .chips")).to_contain_text(ATTACK[:37])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the tokenizer").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert not any(str(space.tmp).encode() in archive.read(name) for name in archive.namelist())
        archive.extractall(tmp_path / "got")
    page.get_by_role("tab", name="Compare").click()
    ids = reference_ids(tmp_path / "got/tokenizer.json", [page.get_by_label("Text", exact=True).input_value()])[0]
    expect(page.locator("#right .mill-ids")).to_have_text(" ".join(map(str, ids)))
    assert page.title() == "tokenmill playground"

    other = visitor()
    other.get_by_label("Tokenizer on the right").click()
    other.get_by_role("option", name="Your tokenizer").click()
    expect(other.locator("#right")).to_contain_text("Train one in the other tab")
    (stored,) = space.tmp.rglob("mine.jsonl")  # and no copy is left in the shared cache
    assert request(f"{space.url}/gradio_api/file={stored}")[0] == 403
    for path in (stored, space.folder / "README.md", f"{space.url}/config"):
        said = call(space, "receive", {"path": str(path), "meta": {"_type": "gradio.FileData"}}, None)
        assert (said["success"], stored.exists()) == (False, True)
    assert "Upload the file itself" in json.dumps(said)
    assert not call(space, "compare", "text", str(stored.parent.parent / "output"), "Your tokenizer", None)["success"]


def call(space, name, *data):
    """An event as a visitor's own script could send it."""
    functions = json.loads(request(f"{space.url}/config")[1])["dependencies"]
    (number,), session = [each["id"] for each in functions if each["api_name"] == name], os.urandom(6).hex()
    assert (
        request(f"{space.url}/gradio_api/queue/join", {"data": data, "fn_index": number, "session_hash": session})[0]
        == 200
    )
    events = request(f"{space.url}/gradio_api/queue/data?session_hash={session}")[1]
    return next(json.loads(line[5:]) for line in events.splitlines() if "process_completed" in line)


def test_an_upload_over_the_limit_is_refused(tmp_path, visitor, space):
    page = visitor()
    (tmp_path / "big.txt").write_bytes(b"word\n" * (MAX_UPLOAD_MB * 200_000 + 1))
    upload(page, tmp_path / "big.txt")
    expect(page.locator("#received")).to_contain_text(f"up to {MAX_UPLOAD_MB} MB")
    expect(page.get_by_text(re.compile("exceed", re.IGNORECASE)).first).to_be_visible()
    assert not list(space.tmp.rglob("big.txt"))


def test_a_visit_s_limits_and_its_end(tmp_path):
    visit = Visit()
    (tmp_path / "a.txt").write_bytes(gzip.compress(b"word\n" * 1000))
    with pytest.raises(TokenmillError, match="uncompressed"):
        visit.receive(tmp_path / "a.txt")
    visit.receive(write_jsonl(tmp_path / "a.jsonl", ["text"]))
    with pytest.raises(TokenmillError, match="at most 65,536"):
        visit.train(special_tokens=[], compare_with=None, vocab_size=MAX_VOCAB_SIZE + 1)
    folder = Path(visit.corpus).parent.parent
    visit.leave()
    assert not folder.exists()
