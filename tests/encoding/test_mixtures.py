"""Mixtures and budgets give what was asked for, and every document is written or counted."""

import collections
import gzip
import itertools
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults import lose_documents_in_a_step
from helpers import decoded, encode, encoded, failed_checks, ids_of, read_json, write_jsonl
from limits import set_limits
from tokenizers import Tokenizer, processors

from tokenmill import TokenmillError

WORDS = ["river", "stone", "mill", "grain", "wheel", "north", "bread", "water", "field", "slow", "turns", "under"]


def sentences(count, prefix="", words=20):
    rng = random.Random(prefix)
    return [f"{prefix} {number} " + " ".join(rng.choices(WORDS, k=words)) for number in range(count)]


@pytest.fixture
def run(tmp_path, trained):
    """Encode, prove the result, and check that each source's documents are all accounted for."""
    numbers = itertools.count()

    def encode_and_prove(**options):
        folder = tmp_path / f"out-{next(numbers)}"
        tokens = encoded(folder, **{"tokenizer_name": trained, "val_fraction": 0} | options)
        reading = {name: options[name] for name in ("train_file", "validation_file", "sources") if name in options}
        assert failed_checks(folder, tokenizer_name=trained, max_eval_documents=1, **reading) == set()
        return tokens

    return encode_and_prove


@pytest.fixture
def two(tmp_path):
    return [
        {"name": name, "train_file": str(write_jsonl(tmp_path / f"{name}/part.jsonl", sentences(1000, name)))}
        for name in "ab"
    ]


def test_several_sources_are_shuffled_unless_told_not_to(run, two, trained):
    assert {text[0] for text in decoded(run(sources=two).train, trained)[:50]} == {"a", "b"}
    assert decoded(run(sources=two, shuffle=False).train, trained) == sentences(1000, "a") + sentences(1000, "b")


@pytest.mark.parametrize(("epochs", "shuffle"), [(1, None), (1, False), (2.5, None)])
def test_weights_with_no_budget_give_the_largest_mixture(run, two, epochs, shuffle):
    two[0] |= {"weight": 3, "epochs": epochs}
    two[1] |= {"weight": 1}
    a, b = run(sources=two, shuffle=shuffle).meta["sources"].values()
    assert (a["documents"], a["left_out"]) == (1000 * epochs, {})
    assert b["tokens"] == pytest.approx(a["tokens"] / 3, rel=0.01)
    assert b["documents"] + b["left_out"]["past_quota"] == 1000


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_long_document_does_not_overshoot_a_budget(tmp_path, run, shuffle):
    path = write_jsonl(tmp_path / "a.jsonl", [*sentences(50), *sentences(1, "long", 20_000), *sentences(1000, "b")])
    tokens = run(train_file=path, max_train_tokens=20_000, shuffle=shuffle)
    assert 20_000 <= len(tokens.train) <= 20_200
    assert tokens.meta["sources"]["default"]["left_out"]["past_quota"] >= 1
    assert run(train_file=path, max_train_tokens=20_000, take_first=True).train.num_documents == 51


@pytest.mark.parametrize(("budget", "count"), [(0.1, 1), (1.3, 1), (1.7, 2)])
def test_a_budget_that_whole_documents_cannot_meet_is_met_as_nearly_as_they_can(tmp_path, run, budget, count):
    path = write_jsonl(tmp_path / "a.jsonl", ["mill " * 500] * 5)
    each = len(run(train_file=path).train) // 5
    assert run(train_file=path, max_train_tokens=int(budget * each)).train.num_documents == count


def test_under_a_shuffle_a_budget_samples_the_whole_source_however_it_is_stored(tmp_path, run, trained):
    texts = sentences(2000, "A") + sentences(2000, "B")
    options = {"max_train_tokens": 60_000, "val_tokens": 3000, "val_fraction": 0.1, "shuffle": True}
    tokens = run(train_file=write_jsonl(tmp_path / "a.jsonl", texts), **options)
    for split in (tokens.train, tokens.val):
        assert collections.Counter(text[0] for text in decoded(split, trained))[
            "B"
        ] / split.num_documents == pytest.approx(0.5, abs=0.2)
    assert len(tokens.train) == pytest.approx(60_000, rel=0.01)
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=100)
    assert ids_of(run(train_file=tmp_path / "a.parquet", **options).train) == ids_of(tokens.train)
    assert ids_of(run(train_file=tmp_path / "a.parquet", seed=1, **options).train) != ids_of(tokens.train)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_sample_of_a_large_source_reads_chunks_from_all_over_it(tmp_path, run, trained, monkeypatch, is_compressed):
    set_limits(monkeypatch, min_sampled_bytes=60_000, min_chunk_bytes=500)
    texts = sentences(2000, "A") + sentences(2000, "B")
    path = write_jsonl(tmp_path / "data/a.jsonl", texts)
    if is_compressed:
        lines = path.read_bytes().splitlines(keepends=True)
        path.unlink()
        for start in range(0, 4000, 100):
            path.with_name(f"{start:04}.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[start : start + 100])))
    tokens = run(train_file=path.parent, max_train_tokens=10_000, shuffle=True)
    found = decoded(tokens.train, trained)
    figures = tokens.meta["sources"]["default"]
    assert {text[0] for text in found} == {"A", "B"}
    assert figures["documents"] + figures["left_out"]["past_quota"] < 1500
    origins = map(tokens.train.origin, range(len(found)))
    assert found == [texts[int(each.file[:4] if is_compressed else 0) + each.line - 1] for each in origins]


@pytest.mark.parametrize(
    "ending",
    [{"max_train_tokens": 1000}, {"max_train_tokens": 1000, "take_first": True}, {"epochs": 0.5}, {"epochs": 1.5}],
    ids=str,
)
def test_a_document_that_is_split_for_packing_is_taken_whole_or_not_at_all(tmp_path, run, trained, ending):
    texts = [*sentences(3), *sentences(1, "long", 600), *sentences(2, "b")]
    whole = run(train_file=write_jsonl(tmp_path / "a.jsonl", texts)).train
    train = run(train_file=tmp_path / "a.jsonl", pack_length=64, **ending).train
    tokens = collections.Counter()
    for number, ids in enumerate(train.documents()):
        tokens[train.origin(number).line] += len(ids)
    assert all(count % len(whole.document(line - 1)) == 0 for line, count in tokens.items())


def test_held_out_documents_leave_training_in_every_source_and_are_not_cut(tmp_path, run, two):
    held = write_jsonl(tmp_path / "held.jsonl", [*sentences(4, "a"), *sentences(2, "b"), *sentences(44, "new")])
    two[0]["validation_file"] = str(held)
    a, b = run(sources=two, max_documents=30).meta["sources"].values()
    assert (a["train"]["documents"], a["val"]["documents"], b["train"]["documents"]) == (26, 50, 28)
    assert (a["left_out"], b["left_out"]) == ({"also_held_out": 4}, {"also_held_out": 2})


def test_bos_comes_first_where_the_tokenizer_itself_puts_it(tmp_path, trained, corpus, documents):
    folder = shutil.copytree(trained, tmp_path / "model")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos, eos = map(reference.token_to_id, ("<|startoftext|>", "<|endoftext|>"))
    template = processors.TemplateProcessing(single="<|startoftext|> $A", special_tokens=[("<|startoftext|>", bos)])
    reference.post_processor = processors.Sequence([processors.ByteLevel(), template])
    reference.save(str(folder / "tokenizer.json"))
    ids = reference.encode(documents[0]).ids

    def first(name, model, **options):
        return ids_of(
            encoded(tmp_path / name, tokenizer_name=model, train_file=corpus, val_fraction=0, **options).train
        )[0]

    assert first("a", folder) == [*ids, eos]
    assert first("b", folder, prepend_bos=False) == first("c", trained) == [*ids[1:], eos]
    assert first("d", folder, output_format="llmc") == ids


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"pack_length": 400}], ids=str)
def test_nothing_is_published_if_a_step_loses_a_document(tmp_path, trained, corpus, monkeypatch, options):
    options |= {"tokenizer_name": trained, "train_file": corpus, "overwrite_output_dir": True}
    encode(tmp_path, seed=1, val_fraction=0.2, **options)
    before = read_json(tmp_path / "tokens/meta.json")
    lose_documents_in_a_step(monkeypatch)
    with pytest.raises(TokenmillError, match=r"default: 60\d documents were read, but \d+ were kept and 0 left out"):
        encode(tmp_path, **options)
    assert read_json(tmp_path / "tokens/meta.json") == before


def test_a_refused_rerun_names_what_differs(tmp_path, trained, documents):
    files = [write_jsonl(tmp_path / f"data/{name}.jsonl", documents[:50]) for name in "ab"]
    options = {"tokenizer_name": trained, "train_file": tmp_path / "data"}
    encode(tmp_path / "out", **options)
    with pytest.raises(TokenmillError, match="shard_tokens was unset and is now 9000"):
        encode(tmp_path / "out", shard_tokens=9000, **options)
    write_jsonl(files[1], documents[:51])
    with pytest.raises(TokenmillError, match=r"\(b\.jsonl has changed\)"):
        encode(tmp_path / "out", **options)
