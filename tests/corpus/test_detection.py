"""Files whose names do not say what they hold, and files that are not data at all."""

import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_samples import COMPRESS, CONTENTS, TEXTS
from helpers import encode, read

from tokenmill import TokenmillError

RECORDS = {
    "jsonl": CONTENTS["a.jsonl"],
    "json": CONTENTS["a.JSON"],
    "csv": "".join(f"1;{text}\r\n" for text in ["text", *TEXTS]).encode(),
    "tsv": CONTENTS["a.tsv"],
    "parquet": CONTENTS["a.parquet"],
    "arrow": CONTENTS["stream.ARROW"],
}


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("name", ["wiki_00", "part.dat", "a.jsonl.1"])
@pytest.mark.parametrize("compression", ["", ".gz", ".zst"])
def test_records_under_another_name_or_none(file, kind, name, compression):
    assert read(file(COMPRESS[compression](RECORDS[kind]), name), text_column="text") == TEXTS


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_records_named_as_text_are_asked_about(file, kind, name):
    path = file(COMPRESS[name[5:]](RECORDS[kind]), name)
    with pytest.raises(TokenmillError, match=f"Pass --file_type {kind} "):
        read(path, on_bad_record="skip")
    assert read(path, file_type=kind) == TEXTS


def test_file_type_overrides_the_name_but_not_a_signature(file):
    assert read(file('{"text":"a"}\n', "a.jsonl"), file_type="text") == ['{"text":"a"}']
    with pytest.raises(TokenmillError, match="Pass --file_type jsonl"):
        read(file(RECORDS["jsonl"], "a.csv"))
    with pytest.raises(TokenmillError, match="is parquet, not csv"):
        read(file(RECORDS["parquet"], "a"), file_type="csv")
    assert read(file(RECORDS["parquet"], "a.json")) == TEXTS


def test_unnamed_records_without_the_text_field_are_asked_about(file):
    with pytest.raises(TokenmillError, match=r"--text_column.*--file_type text"):
        read(file('{"message":"a"}\n{"message":"b"}\n', "server.log"))
    with pytest.raises(TokenmillError, match="--text_column content"):
        read(file("id,content\n1,a\n", "export"))


@pytest.mark.parametrize("name", ["a.txt", "notes"])
@pytest.mark.parametrize(
    "text",
    [
        '{"text": "an example"}\nis how a record looks,\nand this is prose.',
        "text, as we know it, is old\nand so on\nand on",
        "[1] A footnote\n[2] Another",
        "{name} went home\n{name} slept",
        '{\n  "indent": 2\n}',
        "PAR1 is a receptor",
        "ORCS ride at dawn",
        "<b>Bold</b> words",
        "version https://git-lfs.github.com/spec/v1 is how a pointer starts",
    ],
)
def test_prose_that_looks_a_little_like_something_else(file, name, text):
    assert read(file(text, name)) == text.split("\n")


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".XZ"])
def test_compressed_text_under_any_name(file, suffix):
    assert read(file(COMPRESS[suffix](b"a\nb\n"), "dump.bin")) == ["a", "b"]
    assert read(file(gzip.compress(COMPRESS[suffix](b"a\nb\n")), "twice.txt.gz")) == ["a", "b"]


@pytest.mark.parametrize("start", [b"7z\xbc\xaf\x27\x1c\0", b"\x04\x22\x4d\x18\0", b"Obj\x01\0", b"FEA1\0\0"])
def test_data_that_cannot_be_read_is_not_skipped_like_a_picture(tmp_path, file, start):
    file("About the data.", "README.md")
    file(start + bytes(50), "part-0")
    with pytest.raises(TokenmillError, match=r"part-0 is .*which tokenmill cannot read"):
        read(tmp_path)


STAND_INS = {
    "Git LFS pointer": f"version https://git-lfs.github.com/spec/v1\r\noid sha256:{'0' * 64}\r\nsize 5\r\n",
    "git-annex pointer": f"/annex/objects/SHA256E-s5--{'0' * 64}.txt\n",
    "DVC pointer": f"outs:\n- md5: {'0' * 32}\n  size: 5\n  path: a.txt\n",
    "server's error message": "404: Not Found",
    "web page": "\n<!DOCTYPE html>\n<html><head><title>403 Forbidden</title></head></html>\n",
}


@pytest.mark.parametrize("what", STAND_INS)
@pytest.mark.parametrize("name", ["a.txt", "a", "a.jsonl", "a.csv", "a.parquet", "a.jsonl.zst", "a.zip", "a.tar.gz"])
@pytest.mark.parametrize("options", [{"on_bad_record": "skip"}, {"sample_by": "document"}])
def test_a_stand_in_is_not_data(file, what, name, options):
    with pytest.raises(TokenmillError, match=f"is a {what}"):
        read(file(STAND_INS[what], name), **options)


def test_a_web_page_is_data_where_it_is_meant(file):
    page = "<html><title>A mill</title></html>"
    assert read(file(page, "a.html")) == read(file(page), file_type="text") == [page]
    assert read(file(page), sample_by="document") == [page]


def test_a_link_to_data_that_git_annex_has_not_fetched(tmp_path):
    (tmp_path / "a.txt").symlink_to(".git/annex/objects/a/b")
    with pytest.raises(TokenmillError, match="git annex get"):
        read(tmp_path)


@pytest.fixture
def saved(tmp_path):
    datasets.Dataset.from_dict({"text": ["old", "older"]}).save_to_disk(tmp_path / "saved/train", num_shards=2)
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS[:5]})).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"length": len(row["text"])}).shuffle(seed=0)
    return tmp_path / "saved"


def test_what_datasets_leaves_is_not_data(saved):
    for named in (saved, f"{saved}/**/*", f"{saved}/*/*.arrow", sorted(saved.glob("train/*")), sorted(saved.glob("*"))):
        assert read(named) == TEXTS[:5]
    assert read(max(saved.glob("train/cache-*"), key=lambda path: b"length" in path.read_bytes())) == TEXTS[:5]


BOOKKEEPING = [
    "_SUCCESS",
    "_metadata",
    "_committed_123",
    "_temporary/0/part-1.txt",
    "_spark_metadata/0",
    "day=1_$folder$",
    "__MACOSX/day=1/part-0.txt",
    "day=1/Thumbs.db",
    "day=1/part-0.txt.dvc",
]


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*.*"])
def test_what_spark_hive_and_macos_leave_is_not_data(tmp_path, file, pattern, caplog):
    caplog.set_level("INFO")
    data = ["__init__.py", "_private/_notes.txt", "day=1/part-0.txt"]
    for name in BOOKKEEPING + data:
        file(name, name)
    assert read(f"{tmp_path}{pattern}", sample_by="document") == data
    assert "of bookkeeping" in caplog.text


def test_a_user_s_own_state_json_is_data(tmp_path, file):
    file('{"text":"Ohio"}', "state.json")
    assert read(tmp_path) == ["Ohio"]


def test_a_delta_table_is_its_latest_version(tmp_path, file):
    def commit(number, *actions):
        file("\n".join(map(json.dumps, actions)), f"_delta_log/{number:020}.json")

    file("old", "day=a b/old.txt")
    file("new", "day=a b/new.txt")
    commit(0, {"add": {"path": "day=a%20b/old.txt"}})
    commit(1, {"remove": {"path": "day=a%20b/old.txt"}}, {"add": {"path": "day=a%20b/new.txt"}})
    assert read(tmp_path) == read(f"{tmp_path}/**/*.txt") == ["new"]
    file("never committed", "day=a b/stray.txt")
    assert read(tmp_path) == ["new"]
    (tmp_path / f"_delta_log/{0:020}.json").unlink()
    with pytest.raises(TokenmillError, match="log is damaged or incomplete"):
        read(tmp_path)
    checkpoint = pa.table({"add": [{"path": "day=a%20b/old.txt"}, {"path": "day=a%20b/stray.txt"}, None]})
    pq.write_table(checkpoint, tmp_path / f"_delta_log/{0:020}.checkpoint.parquet")
    assert read(tmp_path) == ["new", "never committed"]
    commit(2, {"add": {"path": "day=a%20b/new.txt", "deletionVector": {"cardinality": 1}}})
    with pytest.raises(TokenmillError, match="still hold deleted rows"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [
        ("a.txt", "text_column", "body"),
        ("a.txt", "delimiter", ";"),
        ("a.txt", "json_field", "data"),
        ("a.jsonl", "quoting", "none"),
        ("a.jsonl", "sample_by", "paragraph"),
        ("a.Csv", "document_separator", "--"),
        ("a.parquet", "text_encoding", "cp1252"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(file, name, flag, value):
    with pytest.raises(TokenmillError, match=f"--{flag} would do nothing"):
        read(file(CONTENTS[name], name), **{flag: value})


def test_an_inherited_flag_need_only_act_on_one_source(tmp_path, file, trained):
    sources = [
        {"name": "prose", "train_file": str(file("a"))},
        {"name": "wrapped", "train_file": str(file('{"d":[{"body":"b"}]}', "b")), "file_type": "json"},
    ]
    result = encode(tmp_path / "out", tokenizer_name=trained, sources=sources, text_column="body", json_field="d")
    assert [source["files"] for source in result.sources.values()] == [{"text": 1}, {"json": 1}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_file": "a", "streaming": True}, "--streaming needs --dataset_name"),
        ({"dataset_name": "a", "file_type": "csv"}, "--file_type applies only to files"),
        ({"train_file": "a", "file_type": "csv", "sample_by": "document"}, "reads each file whole"),
        ({"sources": [{"name": "a", "train_file": "a"}], "dataset_split": "test"}, "would do nothing"),
        ({"sources": '[{"name": "a", "train_file": "a", "train_file": "b"}]'}, "'train_file' twice"),
        ({"train_file": "s3://key:secret@bucket/a"}, "has a credential in its URL"),
    ],
)
def test_arguments_that_cannot_work(options, message):
    with pytest.raises(TokenmillError, match=message):
        read(**options)


def test_unnamed_records_whose_first_line_is_long_or_bad(file):
    lines = '{"text":"a"}\n{"text":"b"}\n'
    assert read(file(json.dumps({"meta": {}, "page": "x" * 99_000, "text": "0"}) + "\n" + lines, "a")) == [
        "0",
        "a",
        "b",
    ]
    assert read(file("the end of a cut line\n" + lines, "a"), on_bad_record="skip") == ["a", "b"]


def test_a_file_of_zeros_is_not_text(file):
    with pytest.raises(TokenmillError, match="nothing but zeros"):
        read(file(bytes(5000)))
