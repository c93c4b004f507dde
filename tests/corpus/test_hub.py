"""The real clients of the Hub, against a stand-in for it."""

import gzip
import io
import itertools
import json
import random
import time

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults import forget_downloads
from helpers import decoded, encode, encoded, read, read_json, run_ok, snapshot, train, validate, watched
from hub_stand_in import TRAIN, Hub, repository, texts
from limits import set_limits

from tokenmill import TokenmillError, load_tokens

WORDS = [f"{random.Random(number).getrandbits(40):x}" for number in range(5000)]
NAME = {"dataset_name": "org/data"}


def shard(number, kind):
    """About 400 kB of text."""
    rng = random.Random(number)
    rows = [f"{number} " + " ".join(rng.choices(WORDS, k=90)) for _ in range(400)]
    if kind == "parquet":
        stream = io.BytesIO()
        pq.write_table(pa.table({"text": rows}), stream, row_group_size=50, compression="none")
        return stream.getvalue()
    lines = "".join(json.dumps({"text": row}) + "\n" for row in rows).encode()
    return gzip.compress(lines, 1) if kind.endswith(".gz") else lines


def start_anew():
    """As in another process."""
    forget_downloads()
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture
def hub(tmp_path, own_cache, monkeypatch):
    with Hub({"org/data": {"main": repository(), "old": repository("old")}}, gated=["org/gated"]) as server:
        constants = huggingface_hub.constants
        for module, name, value in (
            (constants, "ENDPOINT", server.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
            (datasets.config, "HF_ENDPOINT", server.url),
            (datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "datasets/downloads"),
        ):
            monkeypatch.setattr(module, name, value)
        start_anew()
        yield server
        start_anew()


@pytest.fixture
def go_offline(monkeypatch):
    def switch():
        start_anew()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    return switch


@pytest.mark.parametrize(
    ("options", "expected", "fetched"),
    [
        ({}, TRAIN, 3),
        ({"streaming": True}, TRAIN, 3),
        ({"data_files": "data/train-1.parquet"}, texts("data/train-1"), 1),
        ({"dataset_revision": "old", "dataset_config_name": "two"}, texts("other/partold"), 1),
        ({"dataset_split": "test[:2]"}, texts("data/test-0")[:2], 1),
    ],
    ids=["whole", "streaming", "one file", "revision", "slice"],
)
def test_only_what_is_asked_for_is_fetched(hub, options, expected, fetched):
    assert read(**NAME, **options) == expected
    assert len(hub.downloads - {"README.md"}) == fetched


@pytest.mark.parametrize(
    ("kind", "streaming"), [("parquet", False), ("parquet", True), ("jsonl", False), ("jsonl.gz", True)]
)
def test_a_budget_fetches_little_more_than_it_uses(tmp_path, hub, trained, kind, streaming):
    stored = hub.repos["org/data"]["main"] = {f"train-{number:02}.{kind}": shard(number, kind) for number in range(20)}
    options = NAME | {"streaming": streaming, "num_workers": 8}

    def shards_fetched_by(job, **more):
        start_anew()
        hub.sent_bytes = 0
        job(tmp_path / "out", cache_dir=tmp_path / f"cache-{len(hub.requests)}", overwrite_output_dir=True, **more)
        return hub.sent_bytes / len(stored[f"train-00.{kind}"])

    assert shards_fetched_by(encode, tokenizer_name=trained, max_train_tokens=50_000, take_first=True, **options) < 1.5
    # Each document is over 1% of this budget, so a thousand more are tried for one that fits.
    assert shards_fetched_by(encode, tokenizer_name=trained, max_train_tokens=50_000, **options) < 4
    assert shards_fetched_by(encode, tokenizer_name=trained, max_documents=100, **options) < 1.5
    assert shards_fetched_by(train, vocab_size=300, max_train_bytes=100_000, **options) < 5
    assert 99_000 < read_json(tmp_path / "out/training.json")["sources"]["default"]["bytes"] <= 100_000


def test_a_sample_is_fetched_once_and_does_not_depend_on_the_workers(tmp_path, hub):
    stored = hub.repos["org/data"]["main"] = {f"{number}.parquet": shard(number, "parquet") for number in range(8)}
    options = NAME | {"vocab_size": 400, "max_train_bytes": 1_200_000, "val_fraction": 0.1}
    train(tmp_path / "a", num_workers=1, streaming=True, **options)
    assert hub.sent_bytes < 0.7 * sum(map(len, stored.values()))
    train(tmp_path / "b", num_workers=5, **options)
    assert snapshot(tmp_path / "a")["tokenizer.json"] == snapshot(tmp_path / "b")["tokenizer.json"]


def test_a_stream_that_is_shorter_than_the_budget_is_used_whole(tmp_path, hub):
    small = {f"{number}.jsonl.gz": gzip.compress(b'{"text": "short"}\n') for number in range(1, 4)}
    hub.repos["org/data"]["main"] = {"0.jsonl.gz": shard(0, "jsonl.gz")} | small
    for name, budget in (("all", None), ("budget", 10_000_000), ("uneven", 300_000)):
        train(tmp_path / name, vocab_size=300, streaming=True, max_train_bytes=budget, val_fraction=0.1, **NAME)
    everything, sampled, uneven = (
        read_json(tmp_path / name / "training.json")["sources"]["default"] for name in ("all", "budget", "uneven")
    )
    assert sampled | {"budget_bytes": None} == everything
    assert 299_000 < uneven["bytes"] <= 300_000


@pytest.mark.parametrize("more", [{}, {"dataset_split": "train[:500]"}, {"max_documents": 10}])
def test_what_was_downloaded_works_offline(tmp_path, hub, go_offline, more):
    train(tmp_path / "out", vocab_size=300, **NAME, **more)
    go_offline()
    hub.requests.clear()
    assert train(tmp_path / "out", vocab_size=300, **NAME, **more).up_to_date
    encode(tmp_path / "out", id_column="id", **NAME, **more)
    assert validate(tmp_path / "out", **NAME, **more).passed
    assert not hub.requests


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "HTTP 500"])
@pytest.mark.parametrize("downloader", ["tokenmill", "load_dataset"])
def test_out_of_reach_a_revision_is_itself_or_an_error(hub, go_offline, monkeypatch, downloader, is_offline):
    if downloader == "tokenmill":
        read(**NAME)
    else:
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        datasets.load_dataset("org/data")
    hub.fault = lambda method, path: 500
    (go_offline if is_offline else start_anew)()
    assert read(**NAME) == TRAIN
    with pytest.raises(TokenmillError, match="unreachable, and its revision old has not been downloaded"):
        read(dataset_revision="old", **NAME)


@pytest.mark.parametrize("options", [{}, {"streaming": True}])
def test_an_empty_reply_is_retried_and_then_an_error(hub, options):
    hub.repos["org/data"]["main"] = {f"{number}.jsonl": b'{"text": "a"}\n' * 100 for number in range(4)}
    hub.fault = lambda method, path: "empty" if path.endswith("2.jsonl") else None
    with pytest.raises(TokenmillError, match=r"2\.jsonl cannot be read \(0 bytes came"):
        read(**NAME, **options)
    tries = itertools.count()
    hub.fault = lambda method, path: "empty" if path.endswith("2.jsonl") and next(tries) < 2 else None
    assert len(read(**NAME, **options)) == 400


@pytest.mark.parametrize("route", ["/revision/", "/tree/", "train-1.parquet"])
def test_a_rate_limit_is_waited_out(hub, route):
    times = []

    def once(method, path):
        if route in path:
            times.append(time.monotonic())
            return 429 if len(times) == 1 else None
        return None

    hub.fault = once
    assert read(**NAME) == TRAIN
    assert times[1] - times[0] >= 1


def test_a_new_commit_is_a_changed_input(tmp_path, hub, trained):
    options = NAME | {"tokenizer_name": trained}
    encode(tmp_path / "out", **options)
    assert encode(tmp_path / "out", **options).up_to_date
    hub.repos["org/data"]["main"] = repository("new")
    with pytest.raises(TokenmillError, match="--overwrite_output_dir"):
        encode(tmp_path / "out", **options)


def test_workers_keep_to_the_driver_s_commit_and_never_ask_the_api(tmp_path, hub, trained, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "workers"))
    set_limits(monkeypatch, max_threads=1, min_bytes_for_processes=0)
    revisions = hub.repos["org/data"]

    def commit_once_planned(method, path):
        if path.endswith(".parquet") and "before" not in revisions:
            revisions.update(before=revisions["main"], main=repository("new"))
            hub.requests.clear()

    hub.fault = commit_once_planned
    tokens = encoded(tmp_path / "out", tokenizer_name=trained, val_fraction=0, num_workers=2, streaming=True, **NAME)
    assert decoded(tokens.train, trained) == TRAIN
    assert hub.requests
    assert not [path for path in hub.requests if "/api/" in path]


def test_a_script_that_stops_early_ends_cleanly_and_talks_to_the_hub_alone(tmp_path, hub, trained, monkeypatch):
    hub.repos["org/data"]["main"] = {f"{number}.parquet": shard(number, "parquet") for number in range(3)}
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    finished = run_ok(watched("encode", tmp_path / "out", tokenizer_name=trained, max_documents=10, **NAME))
    assert ("NETWORK" in finished.stdout, "Traceback" in finished.stderr) == (False, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_name": "org/gated"}, "is gated"),
        ({"dataset_name": "org/missing"}, "was not found"),
        (NAME | {"dataset_revision": "nope"}, "no such revision"),
        (NAME | {"dataset_split": "train[:9]", "streaming": True}, "Pass --max_documents"),
    ],
)
def test_errors_say_which(hub, options, message):
    with pytest.raises(TokenmillError, match=message):
        read(**options)


def test_files_on_the_hub_by_their_url(tmp_path, hub, trained):
    assert read("hf://datasets/org/data/data/train-*.parquet") == TRAIN
    assert read("hf://datasets/org/data@old/other") == texts("other/partold")
    assert read(dataset_name="parquet", data_files="hf://datasets/org/data/data/train-*") == TRAIN
    hub.repos["org/tokenizer"] = {"main": {path.name: path.read_bytes() for path in trained.glob("*.json")}}
    options = {"train_file": "hf://datasets/org/data/other", "val_fraction": 0}
    tokens = encoded(tmp_path / "out", tokenizer_name="hf://datasets/org/tokenizer", **options)
    assert decoded(tokens.train, trained) == texts("other/part")


def test_token_files_on_the_hub_stay_at_the_commit_that_was_opened(tmp_path, hub, trained):
    local = encoded(tmp_path / "out", tokenizer_name=trained, val_fraction=0, **NAME)
    stored = {path.name: path.read_bytes() for path in (tmp_path / "out/tokens").iterdir()}
    hub.repos["org/tokens"] = {"main": stored}
    tokens = load_tokens("hf://datasets/org/tokens")
    hub.repos["org/tokens"] = {"old": stored, "main": stored | {"train.bin": b"later"}}
    assert tokens.train[:].tolist() == local.train[:].tolist()
