import importlib
import os
import secrets
import shutil
import sys
from pathlib import Path

import pytest
from chat_samples import make_chats, with_markers, write_chats
from helpers import GPT2_STYLE, ROOT, make_documents, train, write_jsonl
from hypothesis import HealthCheck, settings
from limits import set_limits
from store_stand_in import Bucket, S3Server

from tokenmill.kernels.jit import always_compile

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
always_compile()  # or with an empty cache, the libraries would do these small tests in place of the kernels
# Tests get a cache folder of their own, but share the user's compiled kernels and downloads.
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("NUMBA_CACHE_DIR", str(USER_CACHE))
os.environ.setdefault("HF_HOME", str(USER_CACHE / "huggingface"))


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def no_fixed_costs():
    """Syncing each small file and zeroing 32 MB for each encoder would take a fifth of the time. Scripts do both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        set_limits(patch, job_slot_bits=16, batch_slot_bits=16)
        yield


@pytest.fixture(scope="session")
def documents():
    return make_documents(600)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, documents):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", documents)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus):
    """A small tokenizer's folder. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("trained")
    train(folder, train_file=corpus, vocab_size=800, val_fraction=0.1, **GPT2_STYLE)
    return folder


@pytest.fixture
def small_chunks(monkeypatch):
    """Cut even a small corpus into many chunks and batches."""
    importlib.import_module("tokenmill.validation.run")  # first, so that no module keeps a patched value for good
    set_limits(monkeypatch, min_chunk_bytes=500, max_held_bytes=5000, batch_bytes=257)


@pytest.fixture(scope="session")
def store():
    with S3Server() as server:
        yield server


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """The user's cache, but for the compiled kernels. Retries hardly wait."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    set_limits(monkeypatch, first_wait_seconds=0.001, renewal_seconds=0.4, lease_seconds=4)
    return tmp_path / "user-cache" / "tokenmill"


@pytest.fixture
def bucket(store, own_cache, monkeypatch):
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    store.reset()
    yield Bucket(store, f"bucket-{secrets.token_hex(4)}")
    store.reset()


def pytest_collection_modifyitems(items):
    """`make test` needs no browser, no server, and no environment but its own."""
    for item in items:
        if {"full_python", "transformers4_python", "space_python", "browser", "store", "hub"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def environment(name):
    python = ROOT / ".envs" / name / Path(sys.executable).parent.name / Path(sys.executable).name
    if not python.exists():
        missing(f".envs/{name}; run `make test-all`")
    return python


@pytest.fixture(scope="session")
def full_python():
    """Has torch and the trainers' own readers."""
    return environment("full")


@pytest.fixture(scope="session")
def transformers4_python():
    return environment("transformers4")


@pytest.fixture(scope="session")
def space_python():
    """Has what a Space's requirements.txt lists, and no tokenmill."""
    return environment("space")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        missing("Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory, trained):
    """The small tokenizer, with chat markers and a template in Qwen's style."""
    return with_markers(trained, tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture(scope="session")
def chats():
    return make_chats(150)


@pytest.fixture(scope="session")
def chat_options(tmp_path_factory, chat_model, chats):
    """The arguments that encode and validate those conversations."""
    path = write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", chats)
    return {"tokenizer_name": chat_model, "train_file": path, "messages_column": "messages", "val_fraction": 0.1}
