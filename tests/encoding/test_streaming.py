"""Every way through the pipeline gives the same files."""

import gzip

import pytest
from faults import Stopped, forbid_spilling, spill_every_chunk, stop_before_publishing
from helpers import encode, snapshot, write_jsonl


def token_files(folder):
    return {
        name: digest
        for name, digest in snapshot(folder).items()
        if name not in ("tokens/meta.json", "tokens/origins.parquet")
    }


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"shard_tokens": 7000, "output_format": "llmc"}, {"output_format": "npy"}])
def test_streamed_and_spilled_ids_and_an_archive_read_for_all_agree(
    tmp_path, trained, corpus, documents, small_chunks, monkeypatch, options
):
    options |= {"tokenizer_name": trained, "val_fraction": 0.2, "num_workers": 3}
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    encode(tmp_path / "streamed", train_file=corpus, **options)
    encode(tmp_path / "archive", train_file=tmp_path / "a.jsonl.gz", **options)
    spill_every_chunk(monkeypatch)
    encode(tmp_path / "spilled", train_file=corpus, **options)
    assert snapshot(tmp_path / "streamed") == snapshot(tmp_path / "spilled")
    assert token_files(tmp_path / "streamed") == token_files(tmp_path / "archive")


def test_a_plain_run_writes_each_id_once(tmp_path, trained, corpus, monkeypatch):
    forbid_spilling(monkeypatch)
    assert encode(tmp_path, tokenizer_name=trained, train_file=corpus, shard_tokens=9000).train_tokens > 0


@pytest.mark.parametrize("shuffle", [False, True])
def test_chunks_with_no_document_are_counted(tmp_path, trained, documents, small_chunks, shuffle):
    corpus = write_jsonl(tmp_path / "a.jsonl", [""] * 300 + documents[:9] + [" "] * 300)
    folder = encode(tmp_path, tokenizer_name=trained, train_file=corpus, shuffle=shuffle).tokens_dir
    assert '"empty_documents": 600' in (folder / "meta.json").read_text()


def test_a_checkpoint_is_not_taken_up_by_a_run_with_other_epochs(tmp_path, trained, corpus, monkeypatch):
    options = {"train_file": corpus, "tokenizer_name": trained}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_before_publishing(patch)
        encode(tmp_path / "out", **options)
    for name in ("out", "fresh"):
        encode(tmp_path / name, epochs=2, **options)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "fresh")
