"""The Space's folder and its server: in the Hub's frame, and against requests that the page would not send."""

import functools
import http.server
import json
import os
import sys
import threading
import urllib.error
import urllib.request

from helpers import ROOT, make_documents, run, write_jsonl
from huggingface_hub import SpaceCard
from playwright.sync_api import expect
from tokenizers import Tokenizer
from visiting import MAX_UPLOAD_BYTES, download, expect_ids, train_on, type_text, upload

EXAMPLE_INPUTS = ("Text", "text", "", False)
HUB_SANDBOX = (
    "allow-downloads allow-forms allow-modals allow-pointer-lock allow-popups allow-popups-to-escape-sandbox "
    "allow-same-origin allow-scripts allow-storage-access-by-user-activation"
)


def request(url, body=None, content_type="application/json"):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, data, {"Content-Type": content_type}), timeout=60
        ) as got:
            return got.status, got.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def call(space, name, *data, event_data=None):
    """An event as a visitor's own script could send it."""
    functions = json.loads(request(f"{space.url}/config")[1])["dependencies"]
    (number,) = (each["id"] for each in functions if each["api_name"] == name)
    body = {"data": data, "event_data": event_data, "fn_index": number, "session_hash": os.urandom(6).hex()}
    return request(f"{space.url}/gradio_api/run/predict", body)


def test_the_folder_is_a_space_that_listens_on_loopback(space):
    header, config = SpaceCard.load(space.folder / "README.md").data, json.loads(request(f"{space.url}/config")[1])
    assert (header.sdk, header.sdk_version, header.app_file) == ("gradio", config["version"], "app.py")
    assert (space.url.startswith("http://127.0.0.1:"), config["analytics_enabled"]) == (True, False)
    assert str(space.folder) not in json.dumps(config)
    assert run([sys.executable, ROOT / "tools/make_space.py", space.folder]).returncode == 2


def test_in_a_sandboxed_frame_of_another_origin(tmp_path, new_page, space):
    style = "width: 100%; height: 95vh"
    (tmp_path / "index.html").write_text(f'<iframe src="{space.url}" sandbox="{HUB_SANDBOX}" style="{style}"></iframe>')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as outer:
        threading.Thread(target=outer.serve_forever, daemon=True).start()
        page = new_page()
        page.goto(f"http://localhost:{outer.server_port}")
        frame = page.frame_locator("body > iframe")
        train_on(frame, write_jsonl(tmp_path / "mine.jsonl", make_documents(100)))
        files = download(page, frame)
        type_text(frame, "def main")
        expect_ids(frame, "right", Tokenizer.from_buffer(files["tokenizer.json"]).encode("def main").ids)
        page.reload()
        frame.get_by_role("tab", name="Train").click()
        expect(frame.locator("#status")).to_contain_text("Trained on mine.jsonl")
        assert download(page, frame) == files
        outer.shutdown()


def test_typed_text_outlasts_the_network_and_the_server(tmp_path, visitor, space):
    page = visitor()
    notice, box = page.locator("#connection p:visible"), page.get_by_role("textbox", name="Text", exact=True)
    upload(page, write_jsonl(tmp_path / "mine.jsonl", ["one"]))
    page.get_by_label("Vocabulary size").fill("777")
    page.context.set_offline(True)
    type_text(page, "Hello")
    expect(notice).to_contain_text("The server cannot be reached")
    page.mouse.wheel(0, 1000)
    box.fill("Hello world")
    expect(notice).to_be_in_viewport()
    page.context.set_offline(False)
    expect_ids(page, "right", [15496, 995])
    expect(notice).to_have_count(0)
    page.get_by_role("tab", name="Train").click()
    expect(page.locator("#received")).to_contain_text("mine.jsonl")
    expect(page.get_by_label("Vocabulary size")).to_have_value("777")

    page.get_by_role("tab", name="Compare").click()
    page.get_by_role("radio", name="Conversation").check()
    expect(page.get_by_label("Messages, as JSON")).to_be_visible()
    with space.stopped():
        page.get_by_label("Messages, as JSON").fill("[1")
        expect(notice).to_contain_text("The server cannot be reached")
    expect(notice).to_contain_text("The server has restarted. Your text is kept")
    expect(page.get_by_label("Messages, as JSON")).to_have_value("[1")
    page.get_by_role("radio", name="Text").check()
    expect(box).to_have_value("Hello world")


def test_no_request_can_name_a_file_of_the_server(tmp_path, visitor, space):
    upload(visitor(), write_jsonl(tmp_path / "mine.jsonl", ["private"]))
    (stored,) = (path for path in space.tmp.rglob("*") if path.is_file() and b"private" in path.read_bytes()[:20])
    assert request(f"{space.url}/gradio_api/file={stored}")[0] == 403
    cache = max(space.tmp.glob("tokenmill-uploads-*"), key=os.path.getmtime)  # a killed server leaves its own
    for path in (stored, cache / ".." / stored.relative_to(space.tmp), space.folder / "README.md", space.url):
        status, said = call(space, "receive", None, event_data={"name": "a.txt", "size": 1, "path": str(path)})
        assert status == 500 or "a.txt did not arrive" in said  # Gradio refuses some itself
    assert (stored.exists(), (space.folder / "README.md").exists(), status) == (True, True, 200)
    assert call(space, "show", None, "Your tokenizer", *EXAMPLE_INPUTS)[0] == 200
    assert call(space, "show", None, str(space.folder), *EXAMPLE_INPUTS)[0] == 500


def test_the_server_keeps_the_size_limit_without_the_page(space):
    head = b'--x\r\nContent-Disposition: form-data; name="files"; filename="big.txt"\r\n\r\n'
    body = head + b"a" * (MAX_UPLOAD_BYTES + 1) + b"\r\n--x--\r\n"
    assert request(f"{space.url}/gradio_api/upload", body, "multipart/form-data; boundary=x")[0] == 413
    assert not list(space.tmp.rglob("big.txt"))
