"""The playground as a Space runs it: from its own folder, with no tokenmill installed, in a real browser."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, run, run_ok
from hub_stand_in import Hub
from huggingface_hub import hf_hub_download
from playwright.sync_api import expect
from visiting import CHAT, FAILING, GPT2, SLOW

FILES = ("tokenizer.json", "tokenizer_config.json")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def hub(trained):
    """Published tokenizers come from here, so that a test can make the Hub fail."""
    with Hub() as hub:
        hub.models = {
            name: {each: Path(hf_hub_download(name, each)).read_bytes() for each in FILES} for name in (GPT2, CHAT)
        }
        hub.models |= {name: {each: (trained / each).read_bytes() for each in FILES} for name in (SLOW, FAILING)}
        yield hub


@pytest.fixture(scope="session")
def space(tmp_path_factory, space_python, trained, hub):
    root = tmp_path_factory.mktemp("space")
    run_ok([sys.executable, ROOT / "tools/make_space.py", root / "space", trained])
    assert run([space_python, "-c", "import tokenmill"], cwd=root, env={}).returncode == 1
    (root / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PYTHONUNBUFFERED": "1", "TMPDIR": str(root / "tmp")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": "read", "HF_HUB_CACHE": str(root / "hub")}
    options = {"cwd": root / "space", "env": environment, "stdout": subprocess.PIPE, "text": True}

    @contextlib.contextmanager
    def serve(*flags):
        with subprocess.Popen([space_python, "app.py", *flags], **options) as server:
            try:
                yield next(found for line in server.stdout if (found := re.search(r"http://\S+", line))).group()
            finally:
                server.send_signal(signal.SIGKILL)

    with contextlib.ExitStack() as running:
        url = running.enter_context(serve())

        @contextlib.contextmanager
        def stopped():
            running.close()
            try:
                yield
            finally:
                running.enter_context(serve("--port", url.rstrip("/").rpartition(":")[2]))

        yield SimpleNamespace(url=url, folder=root / "space", tmp=root / "tmp", stopped=stopped)


@pytest.fixture
def new_page(browser):
    """Each in a browser profile of its own. No request may leave this machine."""
    contexts, outside = [], []

    def new_page(**options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        elsewhere = re.compile(r"^https?://(?!(127\.0\.0\.1|localhost):)")
        page.route(elsewhere, lambda route: (outside.append(route.request.url), route.abort()))
        return page

    yield new_page
    for context in contexts:
        context.close()
    assert not outside


@pytest.fixture
def visitor(new_page, space):
    def arrive(**options):
        page = new_page(**options)
        page.goto(space.url)
        expect(page.locator("#left .mill-ids")).to_be_visible()
        return page

    return arrive
