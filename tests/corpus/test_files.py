import io
import os
import sys
import threading
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_samples import COMPRESS, CONTENTS, TEXTS, table_bytes
from faults import before_each_chunk
from helpers import encode, read, read_with_tally, train, validate, write_jsonl
from limits import set_limits

from tokenmill import TokenmillError


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("suffix", COMPRESS)
def test_every_format_in_every_compression(file, small_chunks, name, suffix):
    assert read(file(COMPRESS[suffix](CONTENTS[name]), name + suffix)) == TEXTS


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".XZ"])
@pytest.mark.parametrize("keep", [1, 0.5, -1])
def test_a_cut_off_archive_is_always_an_error(file, suffix, keep):
    whole = COMPRESS[suffix](CONTENTS["a.jsonl"] * 20)
    path = file(whole[: len(whole) // 2 if keep == 0.5 else keep], "a.jsonl" + suffix)
    with pytest.raises(TokenmillError, match=rf"a\.jsonl{suffix} is cut off"):
        read(path, on_bad_record="skip")


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "stream.ARROW"])
def test_a_cut_off_table_is_an_error(file, name):
    with pytest.raises(TokenmillError, match="cut off"):
        read(file(CONTENTS[name][:-999], name))


def test_archives_that_were_joined_are_read_to_the_end(file):
    for suffix in (".gz", ".zst", ".bz2", ".XZ"):
        assert read(file(COMPRESS[suffix](b"a\n") + COMPRESS[suffix](b"b\n"), "a.txt" + suffix)) == ["a", "b"]


@pytest.mark.parametrize("kind", ["parquet", "file"])
@pytest.mark.parametrize(
    "dtype", [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]
)
def test_arrow_text_types_nulls_and_nesting(file, kind, dtype):
    column = pa.array(["a", None, "é", "hidden"], dtype)
    nested = pa.StructArray.from_arrays(
        [pa.array(range(4)), column], ["id", "Body"], mask=pa.array([False] * 3 + [True])
    )
    path = file(table_bytes(kind, pa.table({"meta": nested})), "a.parquet" if kind == "parquet" else "a.arrow")
    documents, tally = read_with_tally(path, text_column="meta.body")
    assert (documents, tally.skipped_empty) == (["a", "é"], 2)


def test_table_errors_name_the_cause(file):
    path = file(table_bytes("parquet", pa.table({"id": [1, 2], "content": [b"a", b"\xff"]})), "a.parquet")
    for column, message in (
        ("text", "Pass --text_column content"),
        ("id", "holds int64"),
        ("content", "row 2: not valid"),
    ):
        with pytest.raises(TokenmillError, match=message):
            read(path, text_column=column)


def test_only_the_text_column_of_a_parquet_file_is_read(file):
    data = bytearray(CONTENTS["a.parquet"])
    start = pq.ParquetFile(io.BytesIO(data)).metadata.row_group(1).column(0).data_page_offset
    data[start : start + 40] = b"\xff" * 40
    assert read(file(bytes(data), "a.parquet")) == TEXTS


def test_folders_are_walked_in_order_without_hidden_files(tmp_path, file, caplog):
    caplog.set_level("INFO")
    for name in ("b.txt", "B.txt", "a/z.txt", "a/.hidden", ".git/config", "a.txt", "README.md"):
        file(name, f"data/{name}")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    assert read(tmp_path / "data") == ["B.txt", "README.md", "a/z.txt", "a.txt", "b.txt"]
    assert "4 .txt as text, 1 .md as a document each" in caplog.text
    assert read(f"{tmp_path}/data/[ab]*.txt") == ["a.txt", "b.txt"]


def test_a_name_with_brackets_is_that_file_and_a_file_is_read_once(file, caplog):
    file("wrong", "a1.txt")
    path = file("right", "a[1].txt")
    assert read([path, path]) == ["right"]
    assert "Each is read once" in caplog.text


def test_a_source_folder_skips_and_counts_binary_files(tmp_path, file, caplog):
    for name, data in {
        "a.py": "x = 1\r\n",
        "b.json": "{",
        "c.png": b"\x89PNG\r\n\x1a\n\0",
        "d.pyc": b"\xa7\x01\x02",
        "e.py": "",
    }.items():
        file(data, name)
    assert read(tmp_path, sample_by="document") == ["x = 1\r\n", "{"]
    assert "skipped 2 binary file(s)" in caplog.text
    assert "skipped 1 empty file(s)" in caplog.text


@pytest.mark.parametrize("output", [".", "out"])
@pytest.mark.parametrize("pattern", [".", "**/*"])
def test_our_own_output_is_never_input(tmp_path, documents, monkeypatch, output, pattern):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", documents[:50])
    train(output, train_file=pattern, vocab_size=300)
    encode(output, train_file=pattern, output_format="datatrove")
    assert validate(output, train_file=pattern).passed
    assert train(output, train_file=pattern, vocab_size=300).up_to_date
    assert read(pattern, output_dir="elsewhere") == documents[:50]


def test_paths_that_cannot_be_read(tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("nowhere")
    for name, message in (
        ("no*", "matches no file"),
        ("empty", "holds no files"),
        ("pipe", "is a pipe"),
        (os.devnull, "or a device"),
        ("link", "cannot be read"),
    ):
        with pytest.raises(TokenmillError, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "start", "options"),
    [
        ("a.txt", b"", {}),
        ("a.txt.gz", b"", {}),
        ("a.txt.gz", b"", {"sample_by": "document"}),
        ("a.txt", b"", {"sample_by": "paragraph"}),
        ("a.jsonl.gz", b'{"text":"', {}),
        ("a.json.gz", b'[{"text":"', {}),
        ("a.csv.gz", b"text\n", {}),
    ],
)
def test_an_endless_document_is_refused_without_being_read(file, monkeypatch, name, start, options):
    set_limits(monkeypatch, max_document_bytes=1_000_000)
    path = file(COMPRESS[".gz" if name.endswith("gz") else ""](start + b"a" * 20_000_000), name)
    read(file('["compile the kernels"]', "first.json"))
    tracemalloc.start()
    with pytest.raises(TokenmillError, match=r"larger than the limit of 1 MB\. Cut it"):
        read(path, on_bad_record="skip", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 14_000_000


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is not UTF-8")
def test_a_file_name_that_is_not_utf8(tmp_path, file):
    assert train(tmp_path / "out", train_file=file("a b\n", os.fsdecode(b"caf\xe9.txt"))).num_documents == 1


def test_reading_part_of_a_compressed_file_leaves_no_thread_behind(file, small_chunks):
    assert read(file(COMPRESS[".gz"](CONTENTS["a.jsonl"]), "a.jsonl.gz"), max_documents=5) == TEXTS[:5]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tokenmill-inflate")]


@pytest.mark.parametrize("lines", [1, 50_000])
@pytest.mark.parametrize(
    ("now", "message"), [("new\n", "changed during"), ("old\nmore\n", "changed during"), ("", "gone")]
)
def test_a_file_that_changes_after_planning_is_an_error(tmp_path, file, trained, monkeypatch, lines, now, message):
    path = file("old\n" * lines)
    before_each_chunk(monkeypatch, lambda number: os.utime(file(now * lines), (1, 1)) if now else path.unlink())
    with pytest.raises(TokenmillError, match=message):
        encode(tmp_path / "out", train_file=path, tokenizer_name=trained)
