"""Corpora and tokenizers behind a URL: in a bucket, and on a web server."""

import functools
import gzip
import io
import itertools
import json
import os
import re
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import command_line, encode, encoded, ids_of, read, reference_ids, run, run_ok, snapshot, train, validate
from hypothesis import given, settings
from hypothesis import strategies as st
from limits import set_limits
from store_stand_in import KEY, SECRET

import tokenmill
from tokenmill import TokenmillError


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts, **columns):
    stream = io.BytesIO()
    pq.write_table(pa.table({"text": texts, **columns}), stream, row_group_size=40, compression="none")
    return stream.getvalue()


def zipped(data):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("inner.jsonl", data)
    return stream.getvalue()


@pytest.fixture
def few_chunks(monkeypatch):
    set_limits(monkeypatch, min_chunk_bytes=30_000)


@pytest.fixture
def folder(tmp_path, documents):
    files = {
        "a.jsonl": jsonl(documents[:300]),
        "b c/aé#1.parquet": parquet(documents[300:500]),
        "b c/z.jsonl.gz": gzip.compress(jsonl(documents[500:550])),
        "d.zip": zipped(jsonl(documents[550:])),
        "empty.txt": b"",
        ".hidden/x.txt": b"never read",
    }
    for name, data in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(data)
    return tmp_path / "data"


def test_a_bucket_reads_as_the_same_folder_on_disk(tmp_path, bucket, folder, documents, trained, few_chunks):
    url = bucket.put_folder(folder, "data")
    assert read(url) == read(f"{url}/") == documents
    assert read(f"{url}/**/*.parquet") == documents[300:500]
    assert read([f"{url}/d.zip", f"{url}/?.jsonl"]) == read([folder / "d.zip", folder / "a.jsonl"])
    for name, place in (("local", folder), ("remote", url)):
        encode(tmp_path / name, train_file=place, tokenizer_name=trained, val_fraction=0.1)
    local, remote = (snapshot(tmp_path / name) for name in ("local", "remote"))
    assert {name for name in local if local[name] != remote[name]} == {"tokens/meta.json"}  # by its fingerprint


@pytest.mark.parametrize(
    "keys",
    [("d//b", "d//c/e", "d/a"), ("d///a",), ("d/a", "d/a/b"), ("d", "d/a"), ("d/", "d/a/", "d/a/b")],
    ids=["doubled slash", "tripled slash", "a file with a folder's name", "an empty one", "folder marks"],
)
def test_keys_that_no_disk_could_hold_are_read(bucket, keys):
    texts = [key for key in keys if key != "d" and not key.endswith("/")]
    for key in keys:
        bucket.put(key, key.encode() if key in texts else b"")
    assert read(f"{bucket.url}/d") == texts


def test_plain_files_and_parquet_are_read_in_ranges(bucket, documents, few_chunks):
    unwanted = [str(number) * 3000 for number in range(100, 700)]
    stored = {"a.jsonl": jsonl(documents * 2), "b.parquet": parquet(documents, unwanted=unwanted)}
    assert read(bucket.put("a.jsonl", stored["a.jsonl"])) == documents * 2
    assert read(bucket.put("b.parquet", stored["b.parquet"])) == documents
    fetched = {name: [] for name in stored}
    for request in bucket.store.requests:
        if request.range:
            first, last = map(int, re.findall(r"\d+", request.range))
            fetched[request.path.rpartition("/")[2]].append(last + 1 - first)
    assert max(fetched["a.jsonl"]) < len(stored["a.jsonl"]) / 2
    assert sum(fetched["b.parquet"]) < len(stored["b.parquet"]) / 2


@pytest.mark.parametrize("fault", [500, 503, "drop", "cut", "short"])
def test_a_passing_fault_is_retried(bucket, documents, few_chunks, fault):
    url = bucket.put("a.jsonl", jsonl(documents))
    numbers = itertools.count()
    bucket.store.fault = lambda request: fault if request.range and next(numbers) in (0, 3, 4) else None
    assert read(url) == documents
    assert next(numbers) > 5


def test_a_reply_that_stays_short_is_never_the_end_of_the_file(tmp_path, bucket, trained):
    url = bucket.put("a.txt", b"line\n" * 40_000)
    bucket.store.fault = lambda request: "short" if request.range and request.range != "bytes=0-65535" else None
    with pytest.raises(TokenmillError, match=r"a\.txt cannot be read .* bytes came where"):
        encode(tmp_path / "out", train_file=url, tokenizer_name=trained)
    assert not (tmp_path / "out").exists()


def test_a_change_is_told_by_the_etag(tmp_path, bucket, trained):
    text = b"line\n" * 40_000
    options = {"train_file": bucket.put("a.txt", text), "tokenizer_name": trained}
    encode(tmp_path, **options)
    bucket.put("a.txt", text)
    assert encode(tmp_path, **options).up_to_date
    bucket.put("a.txt", text[:-2] + b"x\n")
    with pytest.raises(TokenmillError, match="other inputs"):
        encode(tmp_path, **options)


@pytest.mark.parametrize("loader", [None, "text"])
def test_a_file_that_is_replaced_during_the_run_is_an_error(tmp_path, bucket, trained, loader):
    text = b"line\n" * 40_000
    url = bucket.put("a.txt", text)
    corpus = {"dataset_name": loader, "data_files": url, "cache_dir": tmp_path} if loader else {"train_file": url}

    def replace(request):
        if request.range and request.range != "bytes=0-65535":
            bucket.put("a.txt", text.upper())

    bucket.store.fault = replace
    with pytest.raises(TokenmillError, match="changed during the run"):
        encode(tmp_path, tokenizer_name=trained, **corpus)
    bucket.store.reset()
    bucket.put("a.txt", text)
    assert set(read(**corpus)) == {"line"}


def test_messages_say_what_is_wrong_and_hold_no_credential(bucket, monkeypatch):
    bucket.put("bad.jsonl", b'{"text": "fine"}\n{"text": 7}\n')
    cases = {
        f"{bucket.url}/bad.jsonl": r"bad\.jsonl, line 2",
        f"{bucket.url}/none/*.txt": "matches no file",
        "s3://no-such-bucket/a.txt": "s3://no-such-bucket/a.txt",
        f"s3://{KEY}:{SECRET}@{bucket.name}/bad.jsonl": "has a credential in its URL",
        "nonsense://a/b": "no known kind of store",
    }
    for url, message in cases.items():
        with pytest.raises(TokenmillError, match=message) as raised:
            read(url)
        assert KEY not in str(raised.value)
    bucket.store.fault = lambda request: 403
    with pytest.raises(TokenmillError, match="Check the credentials") as raised:
        read(f"{bucket.url}/bad.jsonl")
    assert KEY not in str(raised.value)
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(TokenmillError, match=r"needs gcsfs.*\[gcs\]"):
        read("gcs://bucket/a.txt")


def test_credentials_come_from_a_profile_and_a_public_bucket_needs_none(tmp_path, bucket, trained):
    bucket.client.put_object(Bucket=bucket.name, Key="a.jsonl", Body=jsonl(["one", "two"]), ACL="public-read")
    (tmp_path / "credentials").write_text(f"[mine]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    bare = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    bare |= {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"), "AWS_CONFIG_FILE": os.devnull}
    command = command_line("encode", train_file=f"{bucket.url}/a.jsonl", tokenizer_name=trained, count_only=True)
    assert "Set up AWS credentials" in run(command, env=bare).stderr
    run_ok(command, env=bare | {"AWS_PROFILE": "mine"})
    run_ok(command, env=bare | {"FSSPEC_S3_ANON": "true"})


class GoogleStorage(BaseHTTPRequestHandler):
    """It has one object with `Content-Encoding: gzip`, which it serves as Google's docs on transcoding say."""

    stored = gzip.compress(jsonl(["one", "two"]))

    def log_message(self, *args):
        pass

    def do_GET(self):
        status, headers = 200, {}
        about = {"kind": "storage#object", "bucket": "b", "name": "a.jsonl", "size": len(self.stored), "etag": "1"}
        if "/forbidden/" in self.path:
            status, body = 403, json.dumps({"error": {"code": 403, "message": "No access."}}).encode()
        elif "alt=media" not in self.path:
            body = json.dumps(about if "/o/a.jsonl" in self.path else {"kind": "storage#objects"}).encode()
        elif "gzip" in self.headers.get("Accept-Encoding", ""):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            status, headers, body = 206, {"Content-Encoding": "gzip"}, self.stored[first : last + 1]
        else:
            body = gzip.decompress(self.stored)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.slow
def test_google_storage_s_gzip_encoded_and_forbidden_objects(trained):
    with ThreadingHTTPServer(("127.0.0.1", 0), GoogleStorage) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        local = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{server.server_port}", "FSSPEC_GCS_TOKEN": "anon"}
        command = command_line("encode", tokenizer_name=trained, count_only=True)
        counted = run_ok([*command, "--train_file", "gs://b/a.jsonl"], env=os.environ | local)
        refused = run([*command, "--train_file", "gs://forbidden/a.jsonl"], env=os.environ | local)
        server.shutdown()
    assert "2 documents" in counted.stdout
    assert (refused.returncode, "(HTTP 403). Check the credentials" in refused.stderr) == (2, True)


def test_a_tokenizer_in_a_bucket(tmp_path, bucket, trained, corpus, documents):
    url = bucket.put_folder(trained, "tokenizer")
    expected = reference_ids(trained / "tokenizer.json", documents)
    for name in (url, f"{url}/tokenizer.json", bucket.put("other.json", (trained / "tokenizer.json").read_bytes())):
        assert tokenmill.Tokenizer.from_pretrained(name).encode_batch(documents).to_pylist() == expected
    tokens = encoded(tmp_path, train_file=corpus, tokenizer_name=url, val_fraction=0)
    assert [ids[:-1] for ids in ids_of(tokens.train)] == expected
    with pytest.raises(TokenmillError, match=r"no tokenizer at s3://.*/nothing"):
        encode(tmp_path, train_file=corpus, tokenizer_name=f"{bucket.url}/nothing")
    with pytest.raises(TokenmillError, match="would be overwritten"):
        train(url, train_file=corpus, extend_tokenizer=url, vocab_size=900)


class PlainServer(SimpleHTTPRequestHandler):
    """Python's own, which ignores ranges and lists folders as pages."""

    withheld = ()

    def log_message(self, *args):
        pass

    def send_header(self, name, value):
        if name not in self.withheld:
            super().send_header(name, value)


@pytest.fixture
def web(tmp_path, own_cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(PlainServer, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_server_with_no_ranges(tmp_path, web, folder, documents, trained, few_chunks):
    assert read(f"{web}/data") == documents
    assert read(f"{web}/data/*.jsonl") == documents[:300]
    local = encoded(tmp_path / "out", train_file=folder, tokenizer_name=trained)
    assert ids_of(tokenmill.load_tokens(f"{web}/out").train) == ids_of(local.train)
    options = {"tokens_dir": f"{web}/out/tokens", "tokenizer_name": f"{web}/out/tokens", "train_file": f"{web}/data"}
    assert validate(tmp_path / "report", **options).passed
    with pytest.raises(TokenmillError, match="only read"):
        encode(f"{web}/new", train_file=folder, tokenizer_name=trained)


def test_a_reply_with_no_length_is_refused(web, folder, monkeypatch):
    monkeypatch.setattr(PlainServer, "withheld", ["Content-Length"])
    with pytest.raises(TokenmillError, match=r"a\.jsonl comes with no length"):
        read(f"{web}/data/a.jsonl")


@pytest.mark.parametrize("loader", [None, "text"])
def test_a_file_with_no_version_is_read_as_it_is_now(tmp_path, web, monkeypatch, loader):
    monkeypatch.setattr(PlainServer, "withheld", ["Last-Modified"])
    url = f"{web}/a.txt"
    corpus = {"dataset_name": loader, "data_files": url, "cache_dir": tmp_path} if loader else {"train_file": url}
    for text in ("old", "new", "longer"):
        (tmp_path / "a.txt").write_text(text)
        assert read(**corpus) == [text]


def test_a_url_as_dataset_name_is_refused_with_no_secret(web):
    with pytest.raises(TokenmillError, match="pass files as --train_file") as raised:
        read(dataset_name=web.replace("://", "://me:hidden@") + "/a?signature=hidden")
    assert "hidden" not in str(raised.value)


def test_a_signed_url_leaves_no_signature_anywhere(tmp_path, bucket, documents, few_chunks, caplog):
    bucket.put("a.jsonl", jsonl(documents))

    def signed(seconds):
        return bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "a.jsonl"}, seconds)

    caplog.set_level("DEBUG", "tokenmill")
    out = tmp_path / "out"
    train(out, train_file=signed(1000), vocab_size=300)
    assert encode(out, train_file=signed(2000)).train_documents > 590
    assert validate(out, train_file=signed(3000)).passed
    assert train(out, train_file=signed(4000), vocab_size=300).up_to_date
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file()) + caplog.text.encode()
    assert KEY in signed(1000)
    assert KEY.encode() not in written


@settings(max_examples=25)
@given(st.integers(16, 900), st.integers(200, 9000), st.sampled_from(["a.jsonl", "a.parquet", "a.jsonl.gz", "a.zip"]))
def test_a_remote_file_reads_alike_wherever_requests_fall(own_cache, span_bytes, chunk_bytes, name):
    texts = [f"document {number}" for number in range(200)]
    stored = {"a.jsonl": jsonl, "a.parquet": parquet}.get(name, jsonl)(texts)
    stored = {"a.jsonl.gz": gzip.compress, "a.zip": zipped}.get(name, bytes)(stored)
    fsspec.filesystem("memory").pipe_file(f"memory://ranges/{name}", stored)
    with pytest.MonkeyPatch.context() as patch:
        set_limits(patch, span_bytes=span_bytes, min_span_bytes=16, ahead_bytes=2 * span_bytes)
        set_limits(patch, fetched_held_bytes=4 * span_bytes, min_chunk_bytes=chunk_bytes, batch_bytes=chunk_bytes // 3)
        assert read(f"memory://ranges/{name}") == texts
