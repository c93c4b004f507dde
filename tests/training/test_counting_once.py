"""Stored word counts, mixtures by scaling them, and sweeps."""

import json
import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest
from helpers import ROOT, counts_of, make_documents, read_json, snapshot, train, validate, write_jsonl
from limits import set_limits, watch_chunks
from tokenizers import ByteLevelBPETokenizer, pre_tokenizers

from tokenmill import TokenmillError, TrainArguments


@pytest.fixture
def files_read(monkeypatch):
    return watch_chunks(monkeypatch)


def merges(folder):
    return read_json(folder / "tokenizer.json")["model"]["merges"]


def test_the_parquet_file_holds_the_reference_s_words(tmp_path, corpus, documents, small_chunks, monkeypatch):
    set_limits(monkeypatch, text_bytes_per_group=20_000)
    train(tmp_path, train_file=corpus, vocab_size=300)
    split = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    expected = Counter(text[start:end].encode() for text in documents for _, (start, end) in split(text))
    rows = pq.read_table(counts_of(tmp_path)).to_pylist()
    assert sorted((row["word"], row["count"]) for row in rows) == sorted(expected.items())


@pytest.mark.parametrize("text", [{}, {"max_documents": 400}, {"max_train_bytes": 90_000}, {"superword_fraction": 0.2}])
def test_another_vocabulary_reads_no_text(tmp_path, corpus, files_read, text, small_chunks):
    other = {"train_file": corpus, "vocab_size": 700, "min_frequency": 5, "special_tokens": ["<|eos|>"], **text}
    train(tmp_path / "direct", **other)
    train(tmp_path / "first", train_file=corpus, vocab_size=400, cache_dir=tmp_path / "cache", **text)
    files_read.clear()
    train(tmp_path / "second", cache_dir=tmp_path / "cache", **other)
    assert not files_read
    assert merges(tmp_path / "second") == merges(tmp_path / "direct")
    assert (
        len({json.dumps(read_json(tmp_path / name / "training.json")["sources"]) for name in ("second", "direct")}) == 1
    )


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": "cl100k"},
        {"individual_digits": True},
        {"normalizer": "nfkc"},
        {"val_fraction": 0.2},
        {"max_document_chars": 50},
        {"max_documents": 50},
        {"max_train_bytes": 50_000},
    ],
)
def test_a_change_to_the_words_counts_again(tmp_path, corpus, change):
    train(tmp_path / "a", train_file=corpus, vocab_size=900)
    before = merges(tmp_path / "a")
    for name in "ab":
        train(tmp_path / name, train_file=corpus, vocab_size=900, overwrite_output_dir=True, **change)
    assert before != merges(tmp_path / "a") == merges(tmp_path / "b")


def test_stale_counts_are_replaced_and_damaged_ones_noticed(tmp_path, caplog):
    out, options = tmp_path / "out", {"train_file": tmp_path, "vocab_size": 500, "overwrite_output_dir": True}
    for seed in (0, 1):
        write_jsonl(tmp_path / "a.jsonl", make_documents(100, seed))
        train(out, **options)
    (path,), expected = counts_of(out).iterdir(), snapshot(out)
    whole = path.read_bytes()
    for damaged in (whole[:-100], whole.replace(b"self", b"elfs"), whole.replace(b'"bytes": 3', b'"bytes": 4')):
        path.write_bytes(damaged)
        (out / "merges.txt").unlink()
        caplog.clear()
        train(out, **options)
        assert ("is damaged, so its words are counted again" in caplog.text, snapshot(out)) == (True, expected)


def test_weights_scale_the_counts_as_repeating_the_text_would(tmp_path, files_read):
    texts = {"a": make_documents(300, 1), "b": [text.upper() for text in make_documents(100, 2)]}
    sizes = {name: len("".join(documents).encode()) for name, documents in texts.items()}
    files = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", documents)) for name, documents in texts.items()}
    for times in ({"a": 1, "b": 1}, {"a": 1, "b": 4}, {"a": 3, "b": 1}):
        sources = [{"name": name, "train_file": files[name], "weight": sizes[name] * times[name]} for name in texts]
        files_read.clear()
        train(tmp_path / "out", sources=sources, vocab_size=9000, min_frequency=6, overwrite_output_dir=True)
        assert bool(files_read) == (times == {"a": 1, "b": 1})
        # min_frequency counts in a corpus of the real size, so it grows with the repeated one.
        repeated = [text for name in texts for text in texts[name] * times[name]]
        least = -(-6 * len("".join(repeated).encode()) // sum(sizes.values()))
        reference = ByteLevelBPETokenizer()
        reference.train_from_iterator(repeated, vocab_size=9000, min_frequency=least, show_progress=False)
        assert merges(tmp_path / "out") == json.loads(reference.to_str())["model"]["merges"]
        share = read_json(tmp_path / "out/training.json")["sources"]["a"]["share"]
        assert share == pytest.approx(sources[0]["weight"] / (sources[0]["weight"] + sources[1]["weight"]))


@pytest.mark.parametrize("options", [{"engine": "tokenizers"}])
def test_the_reference_engine_needs_a_budget_for_weights(tmp_path, corpus, options):
    with pytest.raises(TokenmillError, match="Pass --max_train_bytes"):
        train(tmp_path, sources=[{"name": "a", "train_file": str(corpus), "weight": 1}], **options)


@pytest.mark.parametrize(
    "options", [{}, {"engine": "tokenizers"}, {"superword_fraction": 0.25, "export_tiktoken": True}]
)
def test_each_sweep_size_is_what_training_it_directly_gives(tmp_path, corpus, options):
    train(tmp_path / "swept", train_file=corpus, vocab_size=900, sweep_vocab_sizes=[600, 400, 900, 400], **options)
    assert sorted(path.name for path in (tmp_path / "swept/sweep").iterdir()) == ["400", "600", "900"]
    for size in (400, 600, 900):
        train(tmp_path / "direct", train_file=corpus, vocab_size=size, overwrite_output_dir=True, **options)
        direct = snapshot(tmp_path / "direct")
        assert snapshot(tmp_path / f"swept/sweep/{size}") == direct
    assert validate(tmp_path / "swept").passed
    train(tmp_path / "swept", train_file=corpus, vocab_size=900, overwrite_output_dir=True, **options)
    assert not (tmp_path / "swept/sweep").exists()


@pytest.mark.parametrize(("size", "message"), [(2000, "is above --vocab_size 1000"), (100, "sizes 100 is too small")])
def test_a_sweep_size_out_of_range_is_refused(size, message):
    with pytest.raises(TokenmillError, match=message):
        TrainArguments(train_file="unread", vocab_size=1000, sweep_vocab_sizes=[size])


def test_training_says_what_to_do_before_memory_runs_out(tmp_path, corpus, monkeypatch, caplog):
    caplog.set_level("INFO")
    train(tmp_path / "a", train_file=corpus, vocab_size=300)
    words = pq.read_table(counts_of(tmp_path / "a"))["word"].to_pylist()
    needed = 30 * len(words) + 14 * sum(map(len, words))  # as the docs say
    assert f"{needed // len(words)} bytes for each" in caplog.text
    assert "--max_train_bytes" not in caplog.text
    set_limits(monkeypatch, usable_memory=lambda: needed)
    train(tmp_path / "b", train_file=corpus, vocab_size=300)
    assert "may be killed. Pass --max_train_bytes to train on a sample" in caplog.text
    set_limits(monkeypatch, usable_memory=lambda: needed / 3)
    with pytest.raises(TokenmillError, match=r"distinct words or more.*--max_train_bytes"):
        train(tmp_path / "c", train_file=corpus, vocab_size=300)


def test_the_output_holds_no_word_of_the_corpus_and_no_path(tmp_path, trained):
    path = write_jsonl(tmp_path / "private-place/a.jsonl", ["a zyzzyva once", *make_documents(50)])
    sources = [
        {"name": "a", "train_file": str(path), "validation_file": [str(write_jsonl(path.with_name("b.jsonl"), ["b"]))]}
    ]
    train(tmp_path / "new", sources=sources, vocab_size=300, cache_dir=path.parent / "cache")
    train(tmp_path / "extended", train_file=path.parent, extend_tokenizer=trained, vocab_size=810)
    for file in (*tmp_path.glob("new/**/*"), *tmp_path.glob("extended/**/*.*")):
        assert file.suffix in (".json", ".txt")
        assert [word for word in ("zyzzyva", str(tmp_path.parent)) if word in file.read_text("utf-8")] == []


def test_the_cache_drops_the_counts_that_went_unused_longest(tmp_path, corpus, monkeypatch, files_read):
    def reads_text(pattern):
        files_read.clear()
        train(tmp_path, train_file=corpus, vocab_size=300, pre_tokenizer=pattern, overwrite_output_dir=True)
        return bool(files_read)

    assert reads_text("gpt2") and reads_text("cl100k")
    sizes = [file.stat().st_size for file in counts_of(tmp_path).iterdir()]
    set_limits(monkeypatch, max_cache_bytes=1.3 * sum(sizes))
    assert [reads_text(pattern) for pattern in ("gpt2", "o200k", "gpt2", "cl100k")] == [False, True, False, True]


def test_counts_that_a_release_kept_beside_its_tokenizer_move_to_the_cache(tmp_path, corpus):
    folder = shutil.copytree(ROOT / "tests/fixtures/version_1_full/base", tmp_path / "base")
    (old,) = (folder / "word_counts").iterdir()
    words = pq.read_table(old)
    train(folder, train_file=corpus, vocab_size=300, overwrite_output_dir=True)
    assert not old.parent.exists()
    assert pq.read_table(counts_of(folder) / old.name) == words


def test_documents_that_are_also_held_out_are_not_trained_on(tmp_path, documents):
    held = write_jsonl(tmp_path / "held.jsonl", documents[:100])
    train(
        tmp_path / "a", train_file=write_jsonl(tmp_path / "all.jsonl", documents), validation_file=held, vocab_size=500
    )
    train(tmp_path / "b", train_file=write_jsonl(tmp_path / "rest.jsonl", documents[100:]), vocab_size=500)
    assert merges(tmp_path / "a") == merges(tmp_path / "b")
