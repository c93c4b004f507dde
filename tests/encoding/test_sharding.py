import gzip
import itertools
import json

import numpy as np
import pytest
from faults import before_each_batch
from helpers import decoded, encode, encoded, ids_of, is_held_out, make_documents, snapshot, write_jsonl
from limits import set_limits

from tokenmill import TokenmillError


@pytest.fixture
def options(trained, corpus, small_chunks):
    return {"tokenizer_name": trained, "train_file": corpus}


@pytest.fixture
def sources(tmp_path, small_chunks):
    files = [write_jsonl(tmp_path / f"{seed}.jsonl", make_documents(n, seed)) for seed, n in ((1, 900), (2, 300))]
    return [{"name": path.stem, "train_file": str(path)} for path in files]


def just_meets(split, budget):
    return len(split) - len(split.document(-1)) < budget <= len(split)


def test_a_shard_ends_with_the_document_that_fills_it(tmp_path, options):
    whole, sharded = encoded(tmp_path / "a", **options), encoded(tmp_path / "b", shard_tokens=5000, **options)
    assert ids_of(sharded.train) == ids_of(whole.train)
    files = sharded.meta["splits"]["train"]["files"]
    assert [file["path"] for file in files[:2]] == ["train_00000.bin", "train_00001.bin"]
    for file in files[:-1]:
        ends = np.fromfile(tmp_path / "b/tokens" / f"{file['path']}.index", "<u8")
        assert ends[-2] < 5000 <= ends[-1] == file["num_tokens"]


def test_llmc_leaves_no_tiny_last_shard(tmp_path, options):
    whole = encoded(tmp_path / "a", output_format="llmc", **options).train
    tokens = encoded(tmp_path / "b", output_format="llmc", shard_tokens=int(len(whole) / 2.1), **options)
    assert [file["path"] for file in tokens.meta["splits"]["train"]["files"]] == [
        "tokens_train_000001.bin",
        "tokens_train_000002.bin",
    ]
    assert ids_of(tokens.train) == ids_of(whole)


@pytest.mark.slow
def test_shuffle_mixes_the_whole_corpus_the_same_way_in_any_amount_of_memory(tmp_path, options, monkeypatch):
    plain, shuffled = (ids_of(encoded(tmp_path / str(on), shuffle=on, **options).train) for on in (False, True))
    assert sorted(shuffled) == sorted(plain)
    places = [plain.index(ids) for ids in shuffled]
    assert abs(np.corrcoef(places, range(len(places)))[0, 1]) < 0.15
    assert sum(abs(a - b) == 1 for a, b in itertools.pairwise(places)) < 10
    assert ids_of(encoded(tmp_path / "seed", shuffle=True, seed=1, **options).train) != shuffled
    set_limits(monkeypatch, shuffle_memory_bytes=600, shuffle_bucket_bits=2, shuffle_batch_tokens=100)
    encode(tmp_path / "spilled", shuffle=True, **options)
    assert snapshot(tmp_path / "spilled") == snapshot(tmp_path / "True")


@pytest.mark.parametrize("is_archive", [False, True])
def test_max_train_tokens_takes_a_prefix_and_stops_reading(tmp_path, options, documents, monkeypatch, is_archive):
    if is_archive:
        (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(options["train_file"].read_bytes()))
        options["train_file"] = tmp_path / "a.jsonl.gz"
    read = []
    before_each_batch(monkeypatch, read.extend)
    tokens = encoded(tmp_path, max_train_tokens=5000, val_fraction=0.2, num_workers=2, take_first=True, **options)
    train, val = (decoded(split, options["tokenizer_name"]) for split in (tokens.train, tokens.val))
    assert just_meets(tokens.train, 5000)
    assert sorted(train + val) == sorted(documents[: len(train + val)])
    assert len(read) < len(documents) / 4


def test_a_part_that_stopped_too_soon_is_taken_further(tmp_path, trained, documents, small_chunks):
    ordered = sorted(documents, key=lambda text: not is_held_out(text, 0.3))
    archive = tmp_path / "a.jsonl.gz"
    archive.write_bytes(gzip.compress(write_jsonl(tmp_path / "a.jsonl", ordered).read_bytes()))
    tokens = encoded(tmp_path, tokenizer_name=trained, train_file=archive, max_train_tokens=2000, val_fraction=0.3)
    assert just_meets(tokens.train, 2000)


@pytest.mark.slow
def test_val_tokens_caps_val_and_the_surplus_goes_nowhere(tmp_path, options):
    whole = encoded(tmp_path / "a", val_fraction=0.2, **options)
    capped = encoded(tmp_path / "b", val_fraction=0.2, val_tokens=2000, **options)
    assert just_meets(capped.val, 2000)
    assert ids_of(capped.train) == ids_of(whole.train)
    assert capped.meta["sources"]["default"]["val_surplus"]["tokens"] == len(whole.val) - len(capped.val)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_both_budgets_choose_a_fraction_that_fills_them(tmp_path, options, seed):
    budgets = {"max_train_tokens": 50_000, "val_tokens": 1000, "split_seed": seed}
    tokens = encoded(tmp_path / "a", **budgets, **options)
    assert just_meets(tokens.train, 50_000)
    assert just_meets(tokens.val, 1000)
    assert 0 < tokens.meta["val_fraction"] <= 0.1
    again = encoded(tmp_path / "b", val_fraction=tokens.meta["val_fraction"], **budgets, **options)
    assert again.meta["splits"] == tokens.meta["splits"]


def test_the_chosen_fraction_is_at_most_a_tenth(tmp_path, options):
    tokens = encoded(tmp_path, max_train_tokens=3000, val_tokens=3000, **options)
    assert (tokens.meta["val_fraction"], just_meets(tokens.val, 3000), just_meets(tokens.train, 3000)) == (
        0.1,
        True,
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["max_train_tokens", "val_tokens"])
def test_a_short_corpus_is_an_error_with_both_numbers(tmp_path, options, budget, caplog):
    options |= {budget: 10**6, "val_fraction": 0.1}
    tokens = encoded(tmp_path / "a", allow_short_corpus=True, **options)
    numbers = f"is 1,000,000 tokens, and there are only {len(tokens.val if 'val' in budget else tokens.train):,}"
    assert numbers in caplog.text
    with pytest.raises(TokenmillError, match=numbers):
        encode(tmp_path / "b", **options)
    assert not (tmp_path / "b/tokens/meta.json").exists()


def test_weights_share_both_budgets(tmp_path, trained, sources):
    sources[0]["weight"], sources[1]["weight"] = 1, 3
    tokens = encoded(tmp_path, tokenizer_name=trained, sources=sources, max_train_tokens=40_000, val_tokens=2000)
    for name, share in (("1", 0.25), ("2", 0.75)):
        figures = tokens.meta["sources"][name]
        assert figures["train"]["tokens"] == pytest.approx(40_000 * share, rel=0.01)
        assert figures["val"]["tokens"] == pytest.approx(2000 * share, rel=0.1)
        texts = [text for text in decoded(tokens.train, trained) + decoded(tokens.val, trained) if f" #{name}-" in text]
        assert (figures["documents"], figures["bytes"]) == (len(texts), len("".join(texts).encode()))
    with pytest.raises(TokenmillError, match="2's share of --max_train_tokens is 75,000"):
        encode(tmp_path / "b", tokenizer_name=trained, sources=sources, max_train_tokens=100_000)


@pytest.mark.slow
def test_with_no_weights_the_shares_are_natural_and_the_whole_corpus_can_be_had(tmp_path, trained, sources):
    options = {"tokenizer_name": trained, "sources": sources}
    whole = encoded(tmp_path / "a", **options)
    part = encoded(tmp_path / "b", max_train_tokens=len(whole.train) // 3, **options)
    shares = [tokens.meta["sources"]["1"]["tokens"] / len(tokens.train) for tokens in (whole, part)]
    assert shares[1] == pytest.approx(shares[0], abs=0.03)
    assert ids_of(encoded(tmp_path / "c", max_train_tokens=len(whole.train), **options).train) == ids_of(whole.train)


def test_budgets_with_a_validation_file(tmp_path, options):
    held = write_jsonl(tmp_path / "held.jsonl", make_documents(80, seed=7))
    assert encoded(tmp_path / "a", validation_file=held, max_train_tokens=900, **options).val.num_documents == 80
    assert just_meets(encoded(tmp_path / "b", validation_file=held, val_tokens=900, **options).val, 900)


def test_natural_shares_follow_the_text_however_it_is_stored(tmp_path, trained, small_chunks, monkeypatch):
    set_limits(monkeypatch, probe_tokens=3000)
    texts = make_documents(300)
    plain = write_jsonl(tmp_path / "plain.jsonl", texts)
    (tmp_path / "padded.jsonl").write_text(
        "".join(json.dumps({"text": text, "x": "x" * 3000}) + "\n" for text in texts)
    )
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    sources = [{"name": path.name, "train_file": str(path)} for path in sorted(tmp_path.iterdir())]
    meta = encoded(
        tmp_path / "out", tokenizer_name=trained, sources=sources, max_train_tokens=30_000, take_first=True
    ).meta
    (tokens,) = {source["train"]["tokens"] for source in meta["sources"].values()}
    assert 10_000 <= tokens < 10_600
