"""Output in a bucket: the bytes of a local run, whole at every moment, and read back from there."""

import hashlib
import itertools
import json
import pickle
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from faults import Stopped, stop_after_chunk, stop_before_publishing
from helpers import FORMATS, command_line, encode, encoded, ids_of, make_documents, train, validate, write_jsonl
from limits import set_limits

import tokenmill
from tokenmill import TokenmillError


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def files_in(*folders):
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


@pytest.fixture
def options(corpus, trained, monkeypatch):
    set_limits(monkeypatch, min_chunk_bytes=30_000)
    return {"train_file": corpus, "tokenizer_name": trained, "val_fraction": 0.1}


@pytest.mark.parametrize("output_format", FORMATS)
def test_each_format_has_the_bytes_of_a_local_run(tmp_path, bucket, own_cache, options, output_format):
    options |= {"output_format": output_format, "shard_tokens": 28_000}
    local = encoded(tmp_path / "local", **options)
    assert encode(f"{bucket.url}/out", **options).tokens_dir == f"{bucket.url}/out/tokens"
    assert bucket.contents("out") == contents(tmp_path / "local")
    assert not files_in(own_cache / "work")
    remote = tokenmill.load_tokens(f"{bucket.url}/out")
    assert (ids_of(remote.train), remote.meta) == (ids_of(local.train), local.meta)
    assert remote.val.locate(99) == local.val.locate(99)


@pytest.mark.parametrize(
    "more",
    [
        {"shuffle": True, "shard_tokens": 40_000, "deduplicate": True},
        {"max_train_tokens": 50_000, "shard_tokens": 20_000},
    ],
    ids=["shuffled", "budget"],
)
def test_all_three_stages_in_a_bucket(tmp_path, bucket, options, more):
    del options["tokenizer_name"]
    for folder in (tmp_path / "out", f"{bucket.url}/out"):
        train(folder, vocab_size=300, **options)
        encode(folder, **options, **more)
        assert validate(folder, **options).passed
    assert bucket.contents("out") == contents(tmp_path / "out")
    assert train(folder, vocab_size=300, **options).up_to_date
    assert encode(folder, **options, **more).up_to_date


def test_a_store_of_another_kind_goes_through_fsspec_s_own_methods(tmp_path, own_cache, options):
    files, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    files.pipe_file(f"{url}/data/a.jsonl", options["train_file"].read_bytes())
    options |= {"train_file": f"{url}/data", "overwrite_output_dir": True}
    for shard_tokens in (20_000, 50_000):
        for folder in (tmp_path / "out", f"{url}/out"):
            encode(folder, shard_tokens=shard_tokens, **options)
    stored = {name.partition("/out/")[2]: files.cat_file(name) for name in files.find(f"{url}/out")}
    assert stored == contents(tmp_path / "out")
    assert tokenmill.load_tokens(f"{url}/out").val.locate(9).file == "a.jsonl"


def test_validation_finds_damage_in_a_bucket_and_the_next_run_mends_it(bucket, options):
    url = f"{bucket.url}/out"
    encode(url, **options)
    whole = bucket.get("out/tokens/train.bin")
    bucket.put("out/tokens/train.bin", whole[2:4] + whole[:2] + whole[4:])
    failed = {check.name for check in validate(url, **options).checks if not check.passed}
    assert failed == {"token_file_checksums", "documents_in_corpus"}
    assert not encode(url, **options).up_to_date
    assert bucket.get("out/tokens/train.bin") == whole
    bucket.store.fault = lambda request: 403 if request.path.endswith("train.bin") else None
    with pytest.raises(TokenmillError, match="cannot be read"):  # which is no verdict on the files
        validate(url, **options)


def test_files_of_others_are_not_replaced_unasked(bucket, options):
    bucket.put("out/tokens/train_00001.bin", b"mine")
    with pytest.raises(TokenmillError, match=r"train_00001\.bin exists"):
        encode(f"{bucket.url}/out", shard_tokens=28_000, **options)
    assert bucket.get("out/tokens/train_00001.bin") == b"mine"


@pytest.mark.parametrize("more", [{}, {"epochs": 2}], ids=["straight", "spilled"])
def test_shards_leave_the_disk_as_they_finish(tmp_path, bucket, own_cache, options, more):
    sizes = []

    def measure(request):
        if request.is_change:
            files = files_in(tmp_path / "work", own_cache)
            sizes.append(sum(path.suffix in (".bin", ".data") for path in files))

    bucket.store.fault = measure
    encode(
        f"{bucket.url}/out", shard_tokens=4000 * more.get("epochs", 1), work_dir=tmp_path / "work", **options, **more
    )
    assert len([key for key in bucket.names() if key.endswith(".bin")]) > 18
    assert 0 < max(sizes) <= 8
    assert not files_in(tmp_path / "work")


def seen_by_a_reader(bucket):
    """By meta.json alone, as another tool would read the folder."""
    stored = bucket.contents("out/tokens")
    if "meta.json" not in stored:
        return None
    shards = [shard for split in json.loads(stored["meta.json"])["splits"].values() for shard in split["files"]]
    for file in [*shards, *(companion for shard in shards for companion in shard["companions"])]:
        assert hashlib.sha256(stored[file["path"]]).hexdigest() == file["sha256"]
    ours = tokenmill.load_tokens(f"{bucket.url}/out")
    assert np.concatenate([ours.train[:], ours.val[:]]).tobytes() == b"".join(stored[each["path"]] for each in shards)
    return [shard["sha256"] for shard in shards]


@pytest.mark.parametrize("replaces", [False, True])
def test_a_reader_sees_the_old_output_or_the_new_wherever_a_run_ends(tmp_path, bucket, options, replaces):
    url = f"{bucket.url}/out"
    encode(tmp_path / "old", shard_tokens=30_000, split_seed=1, **options)
    options |= {"shard_tokens": 50_000, "overwrite_output_dir": True}

    def start(changes):
        """After that many, nothing more reaches the store."""
        bucket.clear("out")
        if replaces:
            bucket.put_folder(tmp_path / "old", "out")
        before = seen_by_a_reader(bucket)
        numbers = itertools.count()
        bucket.store.reset()
        bucket.store.fault = lambda request: 403 if request.is_change and next(numbers) >= changes else None
        return before

    old = start(1000)
    encode(url, **options)
    total = sum(request.is_change for request in bucket.store.requests)
    new, whole, seen = seen_by_a_reader(bucket), bucket.contents("out"), []
    for changes in range(1, total, 4):
        start(changes)
        with pytest.raises(TokenmillError, match="HTTP 403"):
            encode(url, **options)
        bucket.store.reset()
        seen.append(seen_by_a_reader(bucket))
        encode(url, **options)
        assert bucket.contents("out") == whole
    assert [state for state, _ in itertools.groupby(seen)] == [old, new]


@pytest.mark.parametrize("output_format", ["bin", "llmc", "parquet"])
def test_a_stopped_run_neither_reads_nor_uploads_again_what_it_had(
    tmp_path, bucket, options, monkeypatch, output_format
):
    options |= {"shard_tokens": 12_000, "output_format": output_format}
    encode(tmp_path / "local", **options)
    stop_after_chunk(monkeypatch, 5)
    with pytest.raises(Stopped):
        encode(f"{bucket.url}/out", **options)
    first_shard = "out/tokens/" + tokenmill.load_tokens(tmp_path / "local").meta["splits"]["train"]["files"][0]["path"]
    assert first_shard in bucket.names()
    started = stop_after_chunk(monkeypatch)
    bucket.store.reset()
    encode(f"{bucket.url}/out", **options)
    assert min(started) > 0
    assert not [
        request for request in bucket.store.requests if request.is_change and request.path.endswith(first_shard)
    ]
    assert bucket.contents("out") == contents(tmp_path / "local")


@pytest.mark.parametrize("next_machine", ["same", "other"])
def test_a_killed_run_is_finished_from_any_machine(tmp_path, bucket, trained, caplog, next_machine):
    corpus = write_jsonl(tmp_path / "a.jsonl", make_documents(6000))
    options = {"train_file": corpus, "tokenizer_name": trained, "shard_tokens": 100_000}
    encode(tmp_path / "local", **options)
    command = command_line("encode", output_dir=f"{bucket.url}/out", **options)
    with subprocess.Popen([*command, "--work_dir", tmp_path / "same"]) as process:
        bucket.store.fault = lambda request: process.kill() if request.path.endswith("tokens/train_00007.bin") else None
    assert process.returncode == -signal.SIGKILL
    bucket.store.reset()
    with pytest.raises(TokenmillError, match="no complete token files"):
        tokenmill.load_tokens(f"{bucket.url}/out/tokens")
    caplog.set_level("INFO", "tokenmill")
    encode(f"{bucket.url}/out", work_dir=tmp_path / next_machine, **options)
    assert ("Resuming" in caplog.text) == ("whether it is alive" not in caplog.text) == (next_machine == "same")
    assert bucket.contents("out") == contents(tmp_path / "local")


@pytest.mark.parametrize("is_up_to_date", [False, True])
def test_a_second_run_is_refused_while_the_first_one_s_lease_is_live(tmp_path, bucket, options, is_up_to_date):
    url = f"{bucket.url}/out"
    encode(url, split_seed=1, **options)
    options |= {"overwrite_output_dir": True, "shard_tokens": 50_000, "epochs": 2}
    encode(tmp_path / "local", **options)
    second = {"shard_tokens": None, "epochs": None, "split_seed": 1} if is_up_to_date else {"split_seed": 2}
    refusals = []

    def meanwhile(request):
        if request.method == "PUT" and request.path.endswith("/0.json"):
            bucket.store.reset()
            with pytest.raises(TokenmillError, match="Another run is writing") as refusal:
                encode(url, work_dir=tmp_path / "other", **options | second)
            refusals.append(refusal)

    bucket.store.fault = meanwhile
    encode(url, **options)
    assert refusals
    assert bucket.contents("out") == contents(tmp_path / "local")
    assert not files_in(tmp_path / "other")


def test_a_killed_upload_s_parts_are_aborted_and_those_of_others_are_not(tmp_path, bucket, options):
    encode(f"{bucket.url}/out", **options)
    for key in ("out/tokens/.tokenmill-encode/new/val.bin", "out/tokens/train.bin", "out/tokens/mine.bin"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    encode(f"{bucket.url}/out", split_seed=1, overwrite_output_dir=True, **options)
    assert bucket.uploads() == ["out/tokens/mine.bin"]


def test_a_failed_upload_leaves_no_parts(tmp_path, bucket, trained):
    corpus = write_jsonl(tmp_path / "a.jsonl", make_documents(3000))
    bucket.store.fault = lambda request: 403 if "partNumber=2" in request.query else None
    with pytest.raises(TokenmillError, match=r"train\.bin cannot be written"):
        encode(f"{bucket.url}/out", train_file=corpus, tokenizer_name=trained, dtype="uint32", epochs=6)
    assert not bucket.uploads()


def test_a_file_of_4_tib_is_replaced_in_no_more_parts_than_s3_allows(bucket, options):
    """The store only says that the staged file is that large, and refuses the first part."""
    encode(f"{bucket.url}/out", **options)
    ranges = []

    def pretend(request):
        if request.method == "HEAD" and request.path.endswith("new/train.bin"):
            return 200, {"Content-Length": 4 << 40, "ETag": '"a"'}, b""
        if "partNumber=1&" in f"{request.query}&":
            ranges.append(request.range)
        return 403 if "partNumber" in request.query else None

    bucket.store.fault = pretend
    with pytest.raises(TokenmillError, match="HTTP 403"):
        encode(f"{bucket.url}/out", split_seed=1, overwrite_output_dir=True, **options)
    part_bytes = int(ranges[0].removeprefix("bytes=0-")) + 1
    assert (4 << 40) / 10_000 <= part_bytes <= 5 << 30
    assert not bucket.uploads()


def test_a_request_timeout_is_retried(tmp_path, bucket, options):
    numbers = itertools.count()
    bucket.store.fault = lambda request: 400 if request.path.endswith("/tokens/val.bin") and not next(numbers) else None
    for folder in (tmp_path / "out", f"{bucket.url}/out"):
        encode(folder, **options)
    uploads = [request for request in bucket.store.requests if request.path.endswith("/tokens/val.bin")]
    assert [request.is_conditional for request in uploads] == [True, True]
    assert bucket.contents("out") == contents(tmp_path / "out")


@pytest.mark.parametrize("replaces", [False, True])
def test_an_upload_that_outlasts_its_run_s_lease_replaces_nothing(tmp_path, bucket, options, replaces):
    url = f"{bucket.url}/out"
    options["overwrite_output_dir"] = True
    encode(tmp_path / "local", split_seed=1, **options)
    if replaces:
        encode(url, split_seed=2, **options)
    has_uploaded, has_landed = threading.Event(), threading.Event()
    pool, later = ThreadPoolExecutor(1), []

    def hold_the_commit(request):
        if request.method == "PUT" and request.path.endswith("/meta.json") and "/claims/" not in request.path:
            has_uploaded.set()
            has_landed.wait(60)

    def hold_an_upload(request):
        if request.method == "PUT" and request.path.endswith("/train.bin") and "/claims/" not in request.path:
            bucket.store.fault = hold_the_commit
            bucket.client.delete_object(Bucket=bucket.name, Key="out/tokens/.tokenmill-encode/lease.json")
            later.append(pool.submit(encode, url, split_seed=1, work_dir=tmp_path / "other", **options))
            has_uploaded.wait(60)

    bucket.store.fault = hold_an_upload
    with pytest.raises(TokenmillError, match="Another run"):
        encode(url, **options)
    has_landed.set()
    later[0].result()
    assert bucket.contents("out") == contents(tmp_path / "local")


def test_a_store_with_no_conditional_writes(tmp_path, bucket, options):
    bucket.store.fault = lambda request: 501 if request.is_conditional else None
    for folder in (tmp_path / "out", f"{bucket.url}/out"):
        encode(folder, **options)
    assert any(request.is_conditional for request in bucket.store.requests)
    assert bucket.contents("out") == contents(tmp_path / "out")


def refusing(ending):
    return lambda request: 403 if request.method == "PUT" and request.path.endswith(ending) else None


def stop_after_the_switch(bucket, **options):
    bucket.store.fault = refusing("tokens/train.bin")
    with pytest.raises(TokenmillError, match="HTTP 403"):
        encode(f"{bucket.url}/out", overwrite_output_dir=True, **options)
    bucket.store.reset()


def test_a_run_that_fails_keeps_what_the_one_before_had_committed(tmp_path, bucket, options):
    url = f"{bucket.url}/out"
    encode(url, **options)
    stop_after_the_switch(bucket, split_seed=1, work_dir=tmp_path / "other", **options)
    committed = seen_by_a_reader(bucket)
    bucket.store.fault = refusing("new/train.bin")
    with pytest.raises(TokenmillError, match="HTTP 403"):
        encode(url, split_seed=2, overwrite_output_dir=True, **options)
    assert committed == seen_by_a_reader(bucket)


def test_a_folder_whose_staged_files_were_deleted_can_be_written_again(tmp_path, bucket, options):
    for folder in (tmp_path / "out", f"{bucket.url}/out"):
        encode(folder, **options)
    stop_after_the_switch(bucket, split_seed=1, **options)
    bucket.clear("out/tokens/.tokenmill-encode")
    encode(f"{bucket.url}/out", overwrite_output_dir=True, **options)
    assert bucket.contents("out") == contents(tmp_path / "out")


@pytest.mark.parametrize("is_remote", [False, True])
def test_work_dir_takes_the_work_of_a_local_output(tmp_path, bucket, options, monkeypatch, is_remote):
    options |= {"shuffle": True, "shard_tokens": 40_000}
    encode(tmp_path / "usual", **options)
    options["work_dir"] = f"{bucket.url}/work" if is_remote else tmp_path / "work"
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_before_publishing(patch)
        encode(tmp_path / "out", **options)
    assert not files_in(tmp_path / "out")
    assert any(str(name).endswith("0.data") for name in bucket.names() + files_in(tmp_path / "work"))
    stop_after_chunk(monkeypatch, -1)
    encode(tmp_path / "out", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "usual")
    assert not bucket.names() + list(tmp_path.glob("work/*"))


def test_shards_are_fetched_when_needed_and_once_for_all_ranks(tmp_path, bucket, options):
    local = encoded(tmp_path / "local", shard_tokens=28_000, **options)
    url, cache = bucket.put_folder(tmp_path / "local", "out"), tmp_path / "cache"

    def fetched():
        gets = [request.path for request in bucket.store.requests if request.method == "GET"]
        return [path.rpartition("/")[2] for path in gets if path.endswith(".bin")]

    def first_window(rank):
        data = tokenmill.TokenDataset(url, seq_len=64, cache_dir=cache)
        return pickle.loads(pickle.dumps(data))[0]["input_ids"].tolist()

    assert list(ThreadPoolExecutor(4).map(first_window, range(4))) == [local.train[:64].tolist()] * 4
    assert fetched() == ["train_00000.bin"]
    copy = cache / local.meta["splits"]["train"]["files"][0]["sha256"]
    copy.write_bytes(bytes(copy.stat().st_size))
    assert first_window(0) == local.train[:64].tolist()
    assert fetched() == ["train_00000.bin"] * 2


def test_a_shard_that_is_not_the_manifest_s_is_never_handed_out(tmp_path, bucket, options):
    encode(f"{bucket.url}/out", shard_tokens=28_000, **options)
    tokens = tokenmill.load_tokens(f"{bucket.url}/out")
    bucket.put("out/tokens/train_00001.bin", bytes(len(bucket.get("out/tokens/train_00001.bin"))))
    assert len(tokens.train[:100]) == 100
    with pytest.raises(TokenmillError, match=r"train_00001\.bin is missing or damaged"):
        tokens.train[30_000]
    bucket.client.delete_object(Bucket=bucket.name, Key="out/tokens/train_00002.bin")
    with pytest.raises(TokenmillError, match=r"train_00002\.bin is missing"):
        tokenmill.load_tokens(f"{bucket.url}/out")
