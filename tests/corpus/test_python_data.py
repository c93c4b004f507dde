"""dataset=: a Dataset, an IterableDataset or any iterable gives the documents that a file of the same data does."""

import itertools
import json
import pickle
import sys

import datasets
import pandas
import pyarrow as pa
import pytest
from helpers import GPT2_STYLE, encoded, ids_of, read_json, read_with_tally, run_ok, train
from msgspec import structs

import tokenmill
from tokenmill import TokenmillError
from tokenmill.arguments.sources import source_specs
from tokenmill.corpus.batch import Tally
from tokenmill.corpus.plan import plan_corpus
from tokenmill.storage.store import Store

TEXTS = [[f"document {i} é", " ", None][i % 7 // 5 + (i % 7 == 6)] for i in range(900)]
ROWS = [{"id": i, "meta": {"body": text}} for i, text in enumerate(TEXTS)]


@pytest.fixture
def plan(tmp_path):
    def make(data, **options):
        sources = source_specs(tokenmill.EncodeArguments(**options), data)
        return plan_corpus(sources, tmp_path / "out", show_progress=False, scratch=Store(tmp_path / "scratch"))[0]

    return make


def counts(tally):
    """Without what depends on where a file was cut."""
    return structs.replace(tally, lines=0)


def file_contents(file, rows, **options):
    path = file("".join(json.dumps(row) + "\n" for row in rows), "a.jsonl")
    texts, tally = read_with_tally(path, **options)
    return texts, counts(tally)


def contents(chunks):
    batches = [batch for chunk in chunks for batch in chunk.read()]
    texts = [text for batch in batches for text in batch["text"].to_strings()]
    return texts, counts(Tally.total(batch.tally for batch in batches))


CHANGES = {
    "none": lambda data: data,
    "filter": lambda data: data.filter(lambda row: row["id"] % 3),
    "slice": lambda data: data.select(range(100, 500)),
    "shuffle": lambda data: data.shuffle(seed=1),
    "joined": lambda data: datasets.concatenate_datasets([data.select([8, 7]), data]),
    "transform": lambda data: data.with_transform(lambda rows: {"meta": [{"body": str(i)} for i in rows["id"]]}),
    "iterable": lambda data: data.to_iterable_dataset(3).filter(lambda row: row["id"] % 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("limit", [None, 200])
def test_a_dataset_gives_what_its_rows_in_a_file_give(tmp_path, file, plan, small_chunks, change, is_saved, limit):
    data = datasets.Dataset.from_list(ROWS)
    if is_saved:
        data.save_to_disk(tmp_path / "saved")
        data = datasets.load_from_disk(tmp_path / "saved")
    data = CHANGES[change](data)
    options = {"text_column": "meta.body", "max_documents": limit}
    expected = file_contents(file, data, **options)
    chunks = plan(data, **options).train.chunks
    assert len(list(chunks)) > 1
    assert contents(chunks) == contents(pickle.loads(pickle.dumps(list(chunks)))) == expected


def test_a_dataset_s_format_does_not_matter_and_is_left_alone(plan):
    data = datasets.Dataset.from_dict({"id": [1], "text": ["a"]}).with_format("numpy", columns=["id"])
    assert contents(plan(data).train.chunks)[0] == ["a"]
    assert data.format["type"] == "numpy"
    assert contents(plan(data.with_format(None).to_iterable_dataset().with_format("arrow")).train.chunks)[0] == ["a"]


def test_a_chunk_carries_only_its_own_rows(plan, small_chunks):
    chunks = plan(datasets.Dataset.from_dict({"text": TEXTS * 9})).train.chunks
    assert len(pickle.dumps(chunks[0])) < sum(chunk.size for chunk in chunks) / 10


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_dataset_s_identity_follows_its_texts(tmp_path, plan, is_saved):
    data = datasets.Dataset.from_dict({"text": ["a", "b", "c"]})
    if is_saved:
        data.save_to_disk(tmp_path / "saved")
        data = datasets.load_from_disk(tmp_path / "saved")
    assert plan(data).train.is_repeatable
    assert plan(data).train.identity == plan(data).train.identity
    identities = [plan(each).train.identity for each in (data, data.select([0, 1]), data.select([2, 0]))]
    for text in ("one", "two"):
        mapped = data.map(lambda row, text=text: {"text": text}, new_fingerprint="same", load_from_cache_file=False)
        identities.append(plan(mapped).train.identity)
    assert len(set(map(repr, identities))) == 5


@pytest.mark.parametrize("kind", [list, iter, pandas.Series, pa.array, lambda texts: ({"text": t} for t in texts)])
def test_any_iterable_gives_what_a_file_gives_as_often_as_asked(file, plan, small_chunks, kind):
    given = plan(kind(TEXTS)).train
    assert (given.is_repeatable, given.is_stream, given.size) == (False, False, 0)
    expected = file_contents(file, ({"text": text} for text in TEXTS))
    assert contents(given.chunks) == contents(given.chunks) == expected


def test_an_endless_iterable_is_taken_no_further_than_asked(tmp_path, plan, small_chunks):
    numbers = itertools.count()
    chunks = plan(map(str, numbers)).train.chunks
    assert not (tmp_path / "scratch").exists()
    texts, _ = contents(itertools.islice(chunks, 2))
    assert texts == [str(number) for number in range(next(numbers))]
    assert contents(plan(map(str, itertools.count()), max_documents=3).train.chunks)[0] == ["0", "1", "2"]


def test_bad_items_are_named_counted_or_repaired(plan):
    items = ["a", 7, "half \ud83d", {"body": "b"}, ["c"], "d"]
    with pytest.raises(TokenmillError, match=r"dataset=, item 2: the item is a number, not a str"):
        contents(plan(items).train.chunks)
    texts, tally = contents(plan(items, on_bad_record="skip", encoding_errors="replace").train.chunks)
    assert (texts, tally.skipped_bad_records, tally.repaired_documents) == (["a", "half \ufffd", "d"], 3, 1)


def test_a_generator_that_failed_does_not_look_finished(plan):
    def failing():
        yield "a"
        raise KeyError("the user's own")

    chunks = plan(failing()).train.chunks
    for _ in range(2):
        with pytest.raises(KeyError, match="the user's own"):
            list(chunks)


def test_a_validation_file_may_stand_beside_it(plan, file):
    assert contents(plan(["a"], validation_file=file("held out")).validation.chunks)[0] == ["held out"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("a.txt", {}, "For files pass train_file"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), {}, r"dataset=data\['train'\]"),
        ({"text": ["a"]}, {}, "Pass its texts"),
        (pandas.DataFrame({"text": ["a"]}), {}, "Pass its column"),
        (pa.table({"text": ["a"]}), {}, "Pass its column"),
        ({"a"}, {}, "order changes"),
        (lambda: ["a"], {}, "Call it"),
        (7, {}, "not this int"),
        (datasets.Dataset.from_dict({"body": ["a"]}), {}, "--text_column body"),
        (["a"], {"train_file": "a.txt"}, "dataset= or train_file, not both"),
        (["a"], {"dataset_name": "a"}, "dataset= or dataset_name, not both"),
        (["a"], {"sample_by": "paragraph"}, "applies only to files"),
    ],
)
def test_what_is_not_documents_is_refused(plan, data, options, message):
    with pytest.raises(TokenmillError, match=message):
        plan(data, **options)


def test_an_iterable_does_not_import_datasets(tmp_path):
    script = (
        "import sys; from tokenmill.arguments.sources import DataArguments, source_specs;"
        "from tokenmill.corpus.plan import plan_corpus; from pathlib import Path;"
        "plans = plan_corpus(source_specs(DataArguments(), ['a']), Path('out'), show_progress=False);"
        "print(len(list(plans[0].train.chunks)), 'datasets' in sys.modules)"
    )
    assert run_ok([sys.executable, "-c", script]).stdout.split() == ["1", "False"]


@pytest.mark.parametrize("kind", [iter, lambda texts: datasets.Dataset.from_dict({"text": texts})])
def test_the_public_functions_give_what_they_give_for_a_file(tmp_path, corpus, documents, trained, kind):
    train(tmp_path / "data", dataset=kind(documents), vocab_size=800, val_fraction=0.1, **GPT2_STYLE)
    assert read_json(tmp_path / "data/tokenizer.json") == read_json(trained / "tokenizer.json")
    ours = encoded(tmp_path / "data", dataset=kind(documents))
    assert ids_of(ours.train) == ids_of(encoded(tmp_path / "file", train_file=corpus, tokenizer_name=trained).train)
