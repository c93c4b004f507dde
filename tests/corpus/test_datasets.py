"""The real `load_dataset`, on local repositories."""

import gzip
import json
import lzma
import os

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_samples import COMPRESS
from helpers import decoded, encoded, read, run, watched, write_jsonl
from hub_stand_in import TRAIN, parquet, repository, texts

from tokenmill import TokenmillError


@pytest.fixture
def local(tmp_path, file):
    for path, data in repository().items():
        file(data, f"repo/{path}")
    return {"dataset_name": tmp_path / "repo", "cache_dir": tmp_path / "cache"}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dataset_folder(local, streaming, small_chunks):
    local["streaming"] = streaming
    assert read(**local) == TRAIN
    assert read(max_documents=400, **local) == TRAIN[:400]
    assert read(dataset_split="test", **local) == texts("data/test-0")
    assert read(dataset_config_name="two", **local) == texts("other/part")
    assert read(data_files="data/train-1.parquet", **local) == texts("data/train-1")


def test_split_expressions_and_only_the_text_column(local):
    assert read(dataset_split="train[:5]+test[:1]", **local) == [*TRAIN[:5], "data/test-0 0"]
    cached = [pa.ipc.open_stream(path).schema.names for path in local["cache_dir"].rglob("*.arrow")]
    assert cached == [["Text"], ["Text"]]


@pytest.mark.parametrize("streaming", [False, True])
def test_more_workers_than_files_and_a_validation_split(tmp_path, trained, local, streaming):
    tokens = encoded(
        tmp_path, tokenizer_name=trained, validation_split="test", num_workers=7, streaming=streaming, **local
    )
    assert (decoded(tokens.train, trained), decoded(tokens.val, trained)) == (TRAIN, texts("data/test-0"))


def test_save_to_disk_folders(tmp_path):
    dataset = datasets.Dataset.from_dict({"meta": [{"body": "a"}, {"body": None}, {"body": "b"}]})
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset.select([2])).save_to_disk(tmp_path / "both")
    assert read(dataset_name=tmp_path / "one", text_column="meta.body") == ["a", "b"]
    assert read(dataset_name=tmp_path / "both", text_column="meta.body", dataset_split="test") == ["b"]


def test_wrong_names_list_the_right_ones(local):
    for options, message in (
        ({"dataset_split": "dev"}, r"found: train, test\). Pass another --dataset_split"),
        ({"dataset_config_name": "three"}, "'one', 'two'"),
        ({"text_column": "body"}, "found: id, Text"),
    ):
        with pytest.raises(TokenmillError, match=message):
            read(**local, **options)


@pytest.mark.parametrize("streaming", [False, True])
def test_the_library_s_misreadings_are_mended_or_refused(tmp_path, file, streaming):
    def through(loader, path):
        return read(dataset_name=loader, data_files=path, cache_dir=tmp_path / "cache", streaming=streaming)

    assert through("csv", file("text\nNA\n007\n", "a.csv")) == ["NA", "007"]
    assert through("json", write_jsonl(tmp_path / "long.jsonl", ["a" * 2_000_000])) == ["a" * 2_000_000]
    assert through("json", file('{"text":"2024-01-01"}\n', "date.jsonl")) == ["2024-01-01"]
    lines = "".join(json.dumps({"text": os.urandom(99).hex()}) + "\n" for _ in range(9000))
    for name, data in (
        ("cut.jsonl.zst", COMPRESS[".zst"](lines.encode())[:-50_000]),
        ("mixed.jsonl", '{"text":"007"}\n{"text":7}\n'),
    ):
        with pytest.raises(TokenmillError, match=r"is a number, not text|cut\.jsonl\.zst is cut off"):
            through("json", file(data, name))


def test_the_library_s_cache_does_not_hide_a_change(tmp_path):
    for text in ("old", "new"):
        os.utime(path := write_jsonl(tmp_path / "a.jsonl", [text]), (1, 1))
        assert read(dataset_name="json", data_files=path, cache_dir=tmp_path / "cache") == [text]


def test_no_pickle_is_loaded(file):
    with pytest.raises(TokenmillError, match="pickles"):
        read(dataset_name="pandas", data_files=file("x", "a.pkl"))


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["train_file", "dataset_name"])
def test_local_data_uses_no_network(tmp_path, local, flag):
    options = local if flag == "dataset_name" else {"train_file": tmp_path / "repo/data"}
    for stage in ("train", "encode", "validate"):
        finished = run(watched(stage, tmp_path / "out", **options))
        assert (finished.returncode, "NETWORK" in finished.stdout) == (0, False), finished.stderr


def test_parquet_is_read_by_row_groups_with_no_arrow_copy(tmp_path, file, small_chunks):
    rows = [text.encode() for text in TRAIN]
    rows[700] = b"\xff"
    for name, part in (("a", rows[:50]), ("b", []), ("c", rows[50:])):
        table = pa.table({"text": pa.array(part, pa.binary())})
        pq.write_table(table, file(b"", f"repo/{name}.parquet"), row_group_size=37)
    options = {"dataset_name": tmp_path / "repo", "cache_dir": tmp_path / "cache"}
    assert read(on_bad_record="skip", **options) == TRAIN[:700] + TRAIN[701:]
    assert not list(tmp_path.rglob("*.arrow"))
    with pytest.raises(TokenmillError, match=r"c\.parquet, row 651: not valid UTF-8"):
        read(**options)


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"dataset_split": "train[:90%]"}])
def test_a_parquet_page_must_pass_its_checksum(tmp_path, file, options):
    path = file(b"", "repo/a.parquet")
    pq.write_table(pa.table({"text": TRAIN}), path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"train-1 150", b"trAin-1 150"))
    with pytest.raises(TokenmillError, match="checksum"):
        read(dataset_name=tmp_path / "repo", cache_dir=tmp_path / "cache", **options)


def test_local_files_that_the_library_would_read_in_part_are_refused(tmp_path, file):
    first = lzma.compress(b"first\n")
    for name, data, message in (
        ("padded.txt.xz", first + bytes(4) + first, "only the start"),
        ("damaged.txt.xz", first + b"X" + first[1:], "cut off or damaged"),
        ("a.txt", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n", "Git LFS pointer"),
    ):
        with pytest.raises(TokenmillError, match=message):
            read(
                dataset_name="text",
                data_files=file(data, name),
                cache_dir=tmp_path / "cache",
                dataset_split="train[:9]",
            )
    datasets.Dataset.from_dict({"text": TRAIN}).save_to_disk(tmp_path / "saved")
    (shard,) = (tmp_path / "saved").glob("*.arrow")
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(TokenmillError, match="no end mark"):
        read(dataset_name=tmp_path / "saved")


def test_a_card_s_filters_hold(tmp_path, file):
    file(parquet("a"), "repo/a.parquet")
    file(
        "---\nconfigs:\n- {config_name: default, data_files: a.parquet, filters: [[[id, '<', 2]]]}\n---\n",
        "repo/README.md",
    )
    assert read(dataset_name=tmp_path / "repo", cache_dir=tmp_path / "cache") == ["a 0", "a 1"]


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_only_the_wanted_columns_of_json_lines_matter(tmp_path, file, trained, small_chunks, suffix):
    others = [{}, {"meta": 1}, {"meta": "one"}, {"meta": {"a": [1]}, "more": True}]
    rows = [{"text": text, **others[number // 40 % 4]} for number, text in enumerate(TRAIN[:320])]
    rows[0]["keep"] = rows[160]["keep"] = rows[300]["keep"] = 1
    for name, part in (("a", rows[:160]), ("b", rows[160:])):
        lines = "".join(json.dumps(row) + "\n" for row in part).encode()
        file(gzip.compress(lines) if suffix.endswith(".gz") else lines, f"repo/{name}{suffix}")
    options = {"dataset_name": tmp_path / "repo", "cache_dir": tmp_path / "cache"}
    split = encoded(tmp_path / "out", tokenizer_name=trained, val_fraction=0, **options).train
    assert decoded(split, trained) == TRAIN[:320]
    origins = map(split.origin, range(320))
    assert [(each.file, each.line) for each in origins] == [(n + suffix, i + 1) for n in "ab" for i in range(160)]
    assert read(filters=[["keep", "==", 1]], **options) == [TRAIN[0], TRAIN[160], TRAIN[300]]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "".join(f"line {number}\r\n" for number in range(200))),
        ("a.json", json.dumps([{"text": text} for text in TRAIN[:9]], indent=1)),
        ("a.json", '\ufeff{"text": "one"}\n\n{"text": "two"}'),
        ("a.txt", "one\rtwo\r\nthree\nfour"),
        ("a.jsonl", '{"text": "one"}\n{"other": 1}\n{"text": "two"}'),
        ("a.tsv", "id\ttext\n1\tone, two\n"),
    ],
    ids=["text", "array", "lines", "cr", "missing", "tsv"],
)
def test_our_readers_give_the_rows_of_one_call_to_the_library(tmp_path, file, small_chunks, monkeypatch, name, data):
    folder, cache = str(file(data.encode(), f"repo/{name}").parent), str(tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # which it would send even for a folder
    expected = list(datasets.load_dataset(folder, split="train", cache_dir=cache)["text"])
    assert read(dataset_name=folder, cache_dir=cache) == list(filter(None, expected))
