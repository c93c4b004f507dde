"""Duplicates, epochs and counting."""

import json

import pytest
from helpers import decoded, encode, encoded, is_held_out, make_documents, run_command, snapshot, validate, write_jsonl
from limits import set_limits

from tokenmill import TokenmillError


@pytest.fixture
def overlapping(tmp_path, monkeypatch, small_chunks):
    """Two sources and held-out data that share documents, in many buckets and files of duplicates."""
    set_limits(monkeypatch, bucket_records=40, held_records=90, numbers_per_file=16)
    texts = make_documents(200)
    files = {
        "a": texts[:120] + texts[10:40],
        "b": texts[100:] + texts[150:155],
        "held": texts[:5] + texts[3:5] + texts[190:],
    }
    paths = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", own)) for name, own in files.items()}
    sources = [{"name": name, "train_file": paths[name]} for name in "ab"]
    sources[1]["validation_file"] = paths["held"]
    return sources, texts


@pytest.mark.slow
def test_the_first_of_equal_documents_stays_and_a_held_out_one_wins(tmp_path, trained, overlapping):
    sources, texts = overlapping
    options = {"tokenizer_name": trained, "sources": sources, "val_fraction": 0}
    tokens = encoded(tmp_path / "out", deduplicate=True, shuffle=False, num_workers=3, **options)
    assert (decoded(tokens.train, trained), decoded(tokens.val, trained)) == (texts[5:190], texts[:5] + texts[190:])
    assert [source["duplicates"] for source in tokens.meta["sources"].values()] == [35, 37]
    encode(tmp_path / "alone", deduplicate=True, shuffle=False, num_workers=1, **options)
    assert snapshot(tmp_path / "alone") == snapshot(tmp_path / "out")
    assert validate(tmp_path / "out", **options).passed


@pytest.mark.slow
def test_a_budget_is_met_with_distinct_documents(tmp_path, trained, overlapping):
    options = {"tokenizer_name": trained, "sources": overlapping[0], "val_fraction": 0.1}
    tokens = encoded(tmp_path / "out", deduplicate=True, max_train_tokens=20_000, shuffle=True, **options)
    texts = decoded(tokens.train, trained) + decoded(tokens.val, trained)
    assert (len(set(texts)), len(tokens.train) >= 20_000) == (len(texts), True)
    assert validate(tmp_path / "out", **options).passed


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [3, 1.5, 0.25])
def test_epochs_repeat_the_training_documents_and_no_others(tmp_path, trained, documents, small_chunks, epochs):
    texts = documents[:100]
    options = {
        "tokenizer_name": trained,
        "train_file": write_jsonl(tmp_path / "a.jsonl", ["", *texts]),
        "val_fraction": 0.2,
    }
    tokens = encoded(tmp_path, epochs=epochs, **options)
    once = [text for text in texts if not is_held_out(text, 0.2)]
    assert decoded(tokens.train, trained) == (once * 3)[: round(epochs * len(once))]
    assert decoded(tokens.val, trained) == [text for text in texts if text not in once]
    assert tokens.meta["sources"]["default"]["skipped"]["empty_documents"] == 1
    assert tokens.train.locate(-1).line == 2 + texts.index(decoded(tokens.train, trained)[-1])
    assert validate(tmp_path, **options).passed


def test_a_small_source_meets_its_share_by_epochs(tmp_path, trained, corpus):
    small = {"name": "small", "train_file": str(write_jsonl(tmp_path / "a.jsonl", make_documents(30, 1))), "weight": 1}
    sources = [{"name": "large", "train_file": str(corpus), "weight": 1}, small]
    options = {"tokenizer_name": trained, "sources": sources, "val_fraction": 0.1}
    with pytest.raises(TokenmillError, match=r"small's share .* epochs"):
        encode(tmp_path, max_train_tokens=20_000, **options)
    small["epochs"] = 100
    tokens = encoded(tmp_path, max_train_tokens=20_000, **options)
    assert 10_000 <= tokens.meta["sources"]["small"]["train"]["tokens"] < 10_600
    held_out = decoded(tokens.val, trained)
    assert len(set(held_out)) == len(held_out)
    assert validate(tmp_path, **options).passed


@pytest.mark.slow
def test_counting_gives_the_figures_of_a_real_run_and_writes_nothing(tmp_path, trained, overlapping, capsys):
    flags = ["--tokenizer_name", str(trained), "--sources", json.dumps(overlapping[0]), "--deduplicate"]
    flags += ["--output_dir", str(tmp_path / "out")]
    assert run_command("encode", [*flags, "--count_only"], "test") == 0
    assert not (tmp_path / "out").exists()
    said = capsys.readouterr().out
    meta = encoded(tmp_path / "out", tokenizer_name=trained, sources=overlapping[0], deduplicate=True).meta
    for name, source in meta["sources"].items():
        assert f"{name}: {source['documents']:,} documents, {source['tokens']:,} tokens" in said


def test_epochs_far_past_a_budget_change_nothing(tmp_path, trained, documents):
    options = {"tokenizer_name": trained, "train_file": write_jsonl(tmp_path / "a.jsonl", documents[:20])}
    budget = {"val_fraction": 0.2, "max_train_tokens": 9000, "val_tokens": 10**6, "allow_short_corpus": True}
    few = encoded(tmp_path / "few", epochs=50, **options, **budget)
    many = encoded(tmp_path / "many", epochs=1e12, **options, **budget)
    assert many.meta["splits"] == few.meta["splits"]
    assert validate(tmp_path / "many", **options).passed


def test_a_text_that_comes_more_often_than_a_bucket_holds(tmp_path, trained, documents, overlapping):
    texts = ["again"] * 300 + documents[:30] + ["again"] * 100 + documents[:40]
    options = {"tokenizer_name": trained, "train_file": write_jsonl(tmp_path / "c.jsonl", texts), "val_fraction": 0}
    tokens = encoded(tmp_path / "out", deduplicate=True, **options)
    assert decoded(tokens.train, trained) == ["again", *documents[:40]]
    assert tokens.train.origin(0).line == 1


def test_an_empty_train_split_is_given_its_true_cause(tmp_path, trained, corpus):
    options = {"tokenizer_name": trained, "train_file": corpus}
    with pytest.raises(TokenmillError, match="raise --epochs"):
        encode(tmp_path, epochs=1e-9, **options)
    with pytest.raises(TokenmillError, match="also in the validation data"):
        encode(tmp_path, validation_file=corpus, deduplicate=True, **options)


@pytest.mark.parametrize("max_documents", [None, 3])
def test_deduplicating_a_stream_says_that_it_is_read_to_its_end(tmp_path, trained, caplog, max_documents):
    stream = iter(["a", "b", "a"])
    result = encode(tmp_path, stream, tokenizer_name=trained, deduplicate=True, max_documents=max_documents)
    assert result.train_documents == 2
    assert ("reads this stream to its end" in caplog.text) == (max_documents is None)
