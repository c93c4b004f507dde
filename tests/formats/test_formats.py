import json
import shutil
import struct

import numpy as np
import pytest
from faults import huge_megatron_files
from helpers import (
    FORMATS,
    ROOT,
    decoded,
    edit_json,
    encode,
    encoded,
    failed_checks,
    ids_of,
    read_json,
    run_ok,
    write_jsonl,
)
from limits import set_limits

import tokenmill
from tokenmill import TokenmillError

FIXTURES = ROOT / "tests" / "fixtures"


def padded(trained, folder, vocab_size):
    """The small tokenizer, with filler so that the word "LAST" gets the highest id."""
    shutil.copytree(trained, folder, ignore=shutil.ignore_patterns("training.json", "vocab.json", "merges.txt"))

    def pad(config):
        config["model"]["vocab"] |= {f"filler{i}": i for i in range(800, vocab_size - 1)} | {"LAST": vocab_size - 1}
        config["model"]["ignore_merges"] = True

    edit_json(folder / "tokenizer.json", pad)
    return folder


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shard_tokens", [None, 20_000])
def test_every_format_reads_back_and_validates(tmp_path, trained, corpus, documents, name, shard_tokens, monkeypatch):
    set_limits(monkeypatch, chunk_items=100)
    options = {"tokenizer_name": trained, "train_file": corpus, "val_fraction": 0.1}
    tokens = encoded(tmp_path, output_format=name, shard_tokens=shard_tokens, **options)
    assert sorted(decoded(tokens.train, trained) + decoded(tokens.val, trained)) == sorted(documents)
    assert not failed_checks(tmp_path, max_eval_documents=5, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocab_size", "megatron", "others"),
    [(65499, "uint16", "uint16"), (65500, "int32", "uint16"), (65536, "int32", "uint16"), (65537, "int32", "uint32")],
)
def test_the_dtype_follows_each_format_s_rule(tmp_path, trained, vocab_size, megatron, others):
    options = {"tokenizer_name": padded(trained, tmp_path / "big", vocab_size)}
    options["train_file"] = write_jsonl(tmp_path / "a.jsonl", ["LAST"])
    for name in FORMATS:
        tokens = encoded(tmp_path / name, output_format=name, **options)
        assert (
            tokens.meta["dtype"]
            == tokens.train.dtype.name
            == {"megatron": megatron, "parquet": "int32"}.get(name, others)
        )
        assert sorted(tokens.train[:].tolist()) == [5, vocab_size - 1]
        if tokens.meta["dtype"] != "uint16" and name != "parquet":
            with pytest.raises(TokenmillError, match="too narrow"):
                encode(tmp_path / "narrow", output_format=name, dtype="uint16", **options)


def test_a_dtype_that_the_format_lacks_is_an_error(tmp_path, trained, corpus):
    with pytest.raises(TokenmillError, match="does not exist in the megatron format"):
        encode(tmp_path, tokenizer_name=trained, train_file=corpus, output_format="megatron", dtype="uint32")


def test_numpy_opens_npy(tmp_path, trained, corpus):
    tokens = encoded(tmp_path, tokenizer_name=trained, train_file=corpus, output_format="npy")
    assert np.array_equal(np.load(tmp_path / "tokens/train.npy", mmap_mode="r"), tokens.train)


@pytest.mark.parametrize(("dtype", "magic"), [("uint16", (20240520, 1)), ("uint32", (20240801, 7))])
def test_the_llmc_header(tmp_path, trained, corpus, dtype, magic):
    tokens = encoded(
        tmp_path, tokenizer_name=trained, train_file=corpus, output_format="llmc", dtype=dtype, val_fraction=0.1
    )
    data = (tmp_path / "tokens/tokens_val_000000.bin").read_bytes()
    assert struct.unpack("<256i", data[:1024]) == (*magic, len(tokens.val), *[0] * 253)
    assert np.array_equal(np.frombuffer(data[1024:], dtype), tokens.val)


@pytest.mark.parametrize("name", ["bin", "megatron"])
def test_offsets_past_2_to_the_31(tmp_path, name):
    shard = huge_megatron_files(tmp_path)
    counts = {"num_tokens": shard.num_tokens, "num_documents": shard.num_documents}
    splits = {"train": {**counts, "files": [{"path": "train.bin", **counts}]}}
    splits["val"] = {"num_tokens": 0, "num_documents": 0, "files": []}
    (tmp_path / "meta.json").write_text(json.dumps({"format": name, "dtype": "uint16", "splits": splits}))
    train = tokenmill.load_tokens(tmp_path).train
    assert train.document(5).tolist() == train[-3:].tolist() == [7, 8, 9]


def test_megatron_core_reads_our_files(tmp_path, trained, documents, full_python):
    script = """
import json, sys
from megatron.core.datasets.indexed_dataset import IndexedDataset
huge, *others = map(IndexedDataset, sys.argv[1:])
assert huge[5].tolist() == [7, 8, 9]
assert all(data.document_indices.tolist() == list(range(len(data) + 1)) for data in others)
print(json.dumps([[data[i].tolist() for i in range(len(data))] for data in others]))
"""
    huge_megatron_files(tmp_path)
    corpus, expected = write_jsonl(tmp_path / "a.jsonl", ["LAST", *documents[:50]]), []
    for size in (65499, 65500):
        tokenizer = padded(trained, tmp_path / str(size), size)
        expected.append(ids_of(encoded(tokenizer, train_file=corpus, output_format="megatron").train))
    prefixes = [tmp_path / "train", tmp_path / "65499/tokens/train", tmp_path / "65500/tokens/train"]
    assert json.loads(run_ok([full_python, "-c", script, *prefixes]).stdout.splitlines()[-1]) == expected


def test_datatrove_reads_our_files_and_writes_the_same_bytes(tmp_path, trained, documents, full_python):
    script = """
import json, sys
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.utils.dataset import DatatroveFolderDataset
texts, rows = json.load(sys.stdin), []
for folder, width in zip(sys.argv[1:], (2, 4)):
    step = DocumentTokenizer(f"{folder}/theirs", f"{folder}/tokenizer.json", eos_token="<|endoftext|>",
                             shuffle_documents=False)
    step.run(iter([Document(text, str(i)) for i, text in enumerate(texts)]))
    data = DatatroveFolderDataset(f"{folder}/tokens/train", seq_len=63, token_size=width)
    rows.append([token for i in range(len(data)) for token in data[i]["input_ids"].tolist()])
print(json.dumps(rows))
"""
    texts = ["LAST", *documents[:50]]
    corpus = write_jsonl(tmp_path / "a.jsonl", texts)
    folders = [padded(trained, tmp_path / str(size), size) for size in (65536, 65537)]
    ours = [encoded(folder, train_file=corpus, output_format="datatrove", val_fraction=0).train for folder in folders]
    read = json.loads(run_ok([full_python, "-c", script, *folders], input=json.dumps(texts)).stdout.splitlines()[-1])
    assert read == [split[: len(split) // 64 * 64].tolist() for split in ours]
    for folder in folders:
        for suffix in ("ds", "ds.index", "ds.metadata"):
            (theirs,) = folder.glob(f"theirs/*.{suffix}")
            expected = theirs.read_bytes().replace(b"/tokenizer.json|", b"|")
            assert (folder / f"tokens/train/train.{suffix}").read_bytes() == expected


@pytest.mark.parametrize("name", ["bin", "npy", "megatron", "llmc", "datatrove"])
def test_format_version_1_still_opens(tmp_path, name):
    folder = shutil.copytree(FIXTURES / "version_1", tmp_path / "stored")
    tokens, texts = tokenmill.load_tokens(folder / name), read_json(folder / "texts.json")
    assert {"train": decoded(tokens.train, folder), "val": decoded(tokens.val, folder)} == texts
    assert not failed_checks(folder, tokens_dir=folder / name)
