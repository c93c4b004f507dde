import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import counts_of, make_documents, read_json, snapshot, train, validate, write_jsonl
from limits import set_limits, watch_chunks


def numbered(name, count):
    """Each document has a word of its own: a number, whose first digit tells its source."""
    return [f"{name} {['web', 'edu', 'code'].index(name)}{i:05d}\n" + "filler " * 12 for i in range(count)]


@pytest.fixture
def sources(tmp_path):
    counts = {"web": 20000, "edu": 9000, "code": 6000}
    files = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", numbered(name, n))) for name, n in counts.items()}
    return [
        {"name": name, "weight": weight, "train_file": files[name]}
        for name, weight in zip(files, (45, 35, 20), strict=True)
    ]


def sampled(folder, num_bytes):
    """The numbers of the documents that were counted, each once, for that many bytes in all."""
    counts = [(row["word"], row["count"]) for row in pq.read_table(counts_of(folder)).to_pylist()]
    assert sum(len(word) * count for word, count in counts) == num_bytes
    numbers = {int(word): count for word, count in counts if word.strip().isdigit()}
    assert set(numbers.values()) == {1}
    return list(numbers)


def figures(folder, key):
    return [source[key] for source in read_json(folder / "training.json")["sources"].values()]


def test_the_sample_has_the_shares_and_comes_from_all_over(tmp_path, sources):
    result = train(tmp_path / "out", sources=sources, max_train_bytes=600_000, vocab_size=300)
    assert 599_000 < result.num_bytes <= 600_000
    assert figures(tmp_path / "out", "share") == pytest.approx([0.45, 0.35, 0.20], abs=0.001)
    assert {each // 5000 for each in sampled(tmp_path / "out", result.num_bytes) if each < 100_000} == {0, 1, 2, 3}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"val_fraction": 0.2, "max_document_chars": 90}])
def test_the_sample_does_not_depend_on_how_the_documents_are_stored(tmp_path, small_chunks, options):
    texts = make_documents(500)
    plain = write_jsonl(tmp_path / "a.jsonl", texts)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    (tmp_path / "padded.jsonl").write_text("".join(json.dumps({"text": t, "x": "x" * 600}) + "\n\n" for t in texts))
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=37)
    write_jsonl(tmp_path / "two/a.jsonl", texts[:123])
    write_jsonl(tmp_path / "two/b.jsonl", texts[123:])
    made = set()
    for name in ("a.jsonl", "a.jsonl.gz", "padded.jsonl", "a.parquet", "two"):
        folder = tmp_path / f"out-{name}"
        train(folder, train_file=tmp_path / name, max_train_bytes=20_000, vocab_size=400, **options)
        made.add((snapshot(folder)["merges.txt"], *figures(folder, "bytes"), *figures(folder, "held_out_documents")))
    assert len(made) == 1


def test_a_sample_of_long_runs_fills_its_budget_and_reads_few_chunks_twice(
    tmp_path, sources, monkeypatch, small_chunks
):
    set_limits(monkeypatch, runs_per_sample=8)
    chunks = watch_chunks(monkeypatch)
    result = train(tmp_path / "out", train_file=sources[0]["train_file"], max_train_bytes=100_000, vocab_size=300)
    assert 99_900 < result.num_bytes <= 100_000
    assert len(sampled(tmp_path / "out", result.num_bytes)) == result.num_documents
    assert 64 + 4 < len(chunks) <= 64 + 18


def test_repeated_documents_are_sampled_like_any_others(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["same text\n"] * 5000)
    assert train(tmp_path / "out", train_file=corpus, max_train_bytes=1000, vocab_size=300).num_documents == 100


def test_a_single_archive_is_sampled_from_end_to_end(tmp_path, sources):
    archive = tmp_path / "web.jsonl.gz"
    archive.write_bytes(gzip.compress((tmp_path / "web.jsonl").read_bytes()))
    result = train(tmp_path / "out", train_file=archive, max_train_bytes=50_000, vocab_size=300)
    assert 49_800 < result.num_bytes <= 50_000
    assert {each // 2000 for each in sampled(tmp_path / "out", result.num_bytes)} == set(range(10))


def test_the_sample_depends_on_the_seed_alone(tmp_path, sources):
    def tokenizer(name, **options):
        train(tmp_path / name, sources=sources, max_train_bytes=200_000, vocab_size=500, **options)
        return snapshot(tmp_path / name)["tokenizer.json"]

    assert tokenizer("a", num_workers=1) == tokenizer("b", num_workers=5) == tokenizer("c", engine="tokenizers")
    assert tokenizer("d", seed=1) != tokenizer("a", num_workers=1)


def test_with_no_weights_the_shares_are_natural(tmp_path, sources):
    unweighted = [{key: value for key, value in source.items() if key != "weight"} for source in sources]
    train(tmp_path / "out", sources=unweighted, max_train_bytes=500_000, vocab_size=300)
    assert figures(tmp_path / "out", "share") == pytest.approx([20 / 35, 9 / 35, 6 / 35], abs=0.01)


def test_a_short_source_is_reported_with_its_share(tmp_path, sources, caplog):
    sources[2]["max_documents"] = 100
    train(tmp_path / "out", sources=sources, max_train_bytes=1_000_000, vocab_size=300)
    assert "code ran short: it gave 9,600 of its 200,000 bytes, so its share is 1.2%, not 20.0%" in caplog.text


def test_validation_reports_each_source_on_its_own_held_out_documents(tmp_path, sources):
    sources[1]["validation_file"] = str(write_jsonl(tmp_path / "held.jsonl", ["one", "two"]))
    train(tmp_path / "out", sources=sources, max_train_bytes=100_000, vocab_size=300, val_fraction=0.01)
    domains = validate(tmp_path / "out", sources=sources, val_fraction=0.01, max_eval_documents=30).domains
    assert {name: (domain.documents, domain.held_out) for name, domain in domains.items()} == {
        "web": (30, True),
        "edu": (2, True),
        "code": (30, True),
    }
