"""dataset=: a Dataset, an IterableDataset or any iterable gives the documents that a file of the same data does."""

import itertools
import json
import sys

import datasets
import pandas
import pyarrow as pa
import pytest
from faults import watch_sent_items
from helpers import GPT2_STYLE, decoded, encode, encoded, ids_of, read, read_json, read_with_tally, run_ok, train
from msgspec import structs

from tokenmill import TokenmillError

TEXTS = [[f"document {i} é", " ", None][i % 7 // 5 + (i % 7 == 6)] for i in range(400)]
ROWS = [{"id": i, "meta": {"body": text}} for i, text in enumerate(TEXTS)]


def contents(train_file=None, **options):
    """Return the texts and their counts, without those that depend on where a file was cut."""
    texts, tally = read_with_tally(train_file, **options)
    return texts, structs.replace(tally, lines=0)


def file_contents(file, rows, **options):
    return contents(file("".join(json.dumps(row) + "\n" for row in rows), "a.jsonl"), **options)


CHANGES = {
    "none": lambda data: data,
    "filter": lambda data: data.filter(lambda row: row["id"] % 3),
    "slice": lambda data: data.select(range(100, 300)),
    "shuffle": lambda data: data.shuffle(seed=1),
    "joined": lambda data: datasets.concatenate_datasets([data.select([8, 7]), data]),
    "transform": lambda data: data.with_transform(lambda rows: {"meta": [{"body": str(i)} for i in rows["id"]]}),
    "iterable": lambda data: data.to_iterable_dataset(3).filter(lambda row: row["id"] % 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("limit", [None, 100])
def test_a_dataset_gives_what_its_rows_in_a_file_give(tmp_path, file, small_chunks, change, is_saved, limit):
    data = datasets.Dataset.from_list(ROWS)
    if is_saved:
        data.save_to_disk(tmp_path / "saved")
        data = datasets.load_from_disk(tmp_path / "saved")
    data = CHANGES[change](data)
    options = {"text_column": "meta.body", "max_documents": limit}
    assert contents(dataset=data, **options) == file_contents(file, data, **options)


def test_a_dataset_s_format_does_not_matter_and_is_left_alone():
    data = datasets.Dataset.from_dict({"id": [1], "text": ["a"]}).with_format("numpy", columns=["id"])
    assert read(dataset=data) == ["a"]
    assert data.format["type"] == "numpy"
    assert read(dataset=data.with_format(None).to_iterable_dataset().with_format("arrow")) == ["a"]


def test_a_worker_is_sent_only_its_own_rows(tmp_path, trained, small_chunks, monkeypatch):
    sizes = watch_sent_items(monkeypatch)
    texts = [f"{number} " * 50 for number in range(300)]
    encode(tmp_path, dataset=datasets.Dataset.from_dict({"text": texts}), tokenizer_name=trained)
    assert max(sizes) < sum(map(len, texts)) / 10


@pytest.mark.parametrize("is_saved", [False, True])
def test_output_is_up_to_date_only_for_the_same_texts(tmp_path, trained, is_saved):
    data = datasets.Dataset.from_dict({"text": ["a", "b", "c"]})
    if is_saved:
        data.save_to_disk(tmp_path / "saved")
        data = datasets.load_from_disk(tmp_path / "saved")

    def is_up_to_date(dataset):
        return encode(tmp_path / "out", dataset=dataset, tokenizer_name=trained, overwrite_output_dir=True).up_to_date

    versions = (data, data, data.select([0, 1]), data.select([2, 0]))
    assert list(map(is_up_to_date, versions)) == [False, True, False, False]
    for text in ("one", "two"):
        mapped = data.map(lambda row, text=text: {"text": text}, new_fingerprint="same", load_from_cache_file=False)
        assert not is_up_to_date(mapped)


@pytest.mark.parametrize("kind", [list, iter, pandas.Series, pa.array, lambda texts: ({"text": t} for t in texts)])
def test_any_iterable_gives_what_a_file_gives(file, small_chunks, kind):
    assert contents(dataset=kind(TEXTS)) == file_contents(file, ({"text": text} for text in TEXTS))


def test_an_iterator_serves_several_epochs_and_is_never_up_to_date(tmp_path, trained):
    options = {"tokenizer_name": trained, "epochs": 2, "val_fraction": 0, "overwrite_output_dir": True}
    assert decoded(encoded(tmp_path, dataset=iter("ab"), **options).train, trained) == list("abab")
    assert not encode(tmp_path, dataset=iter("ab"), **options).up_to_date


def test_an_endless_iterable_is_taken_no_further_than_needed(tmp_path, trained, small_chunks):
    numbers = itertools.count()
    options = {"tokenizer_name": trained, "val_fraction": 0, "max_train_tokens": 2000, "take_first": True}
    texts = decoded(encoded(tmp_path, dataset=map(str, numbers), **options).train, trained)
    assert texts == list(map(str, range(len(texts))))
    assert 0 < len(texts) <= next(numbers) < 3 * len(texts)
    assert read(dataset=map(str, itertools.count()), max_documents=3) == ["0", "1", "2"]


def test_bad_items_are_named_counted_or_repaired():
    items = ["a", 7, "half \ud83d", {"body": "b"}, ["c"], "d"]
    with pytest.raises(TokenmillError, match=r"dataset=, item 2: the item is a number, not a str"):
        read(dataset=items)
    texts, tally = contents(dataset=items, on_bad_record="skip", encoding_errors="replace")
    assert (texts, tally.skipped_bad_records, tally.repaired_documents) == (["a", "half \ufffd", "d"], 3, 1)


@pytest.mark.parametrize("options", [{}, {"max_train_tokens": 1000, "allow_short_corpus": True}, {"epochs": 2}])
def test_a_generator_that_failed_does_not_look_finished(tmp_path, trained, options):
    def failing():
        yield "a"
        raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        encode(tmp_path, dataset=failing(), tokenizer_name=trained, **options)


def test_a_validation_file_may_stand_beside_it(tmp_path, trained, file):
    tokens = encoded(tmp_path / "out", dataset=["a"], validation_file=file("held out"), tokenizer_name=trained)
    assert decoded(tokens.val, trained) == ["held out"]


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
def test_what_is_not_documents_is_refused(data, options, message):
    with pytest.raises(TokenmillError, match=message):
        read(dataset=data, **options)


def test_an_iterable_does_not_import_datasets(trained):
    script = (
        "import sys, tokenmill;"
        "arguments = tokenmill.EncodeArguments(tokenizer_name=sys.argv[1], count_only=True);"
        "print(tokenmill.encode_corpus(arguments, dataset=['a']).train_documents, 'datasets' in sys.modules)"
    )
    assert run_ok([sys.executable, "-c", script, trained]).stdout.split() == ["1", "False"]


@pytest.mark.parametrize("kind", [iter, lambda texts: datasets.Dataset.from_dict({"text": texts})])
def test_the_public_functions_give_what_they_give_for_a_file(tmp_path, corpus, documents, trained, kind):
    train(tmp_path / "data", dataset=kind(documents), vocab_size=800, val_fraction=0.1, **GPT2_STYLE)
    assert read_json(tmp_path / "data/tokenizer.json") == read_json(trained / "tokenizer.json")
    ours = encoded(tmp_path / "data", dataset=kind(documents))
    assert ids_of(ours.train) == ids_of(encoded(tmp_path / "file", train_file=corpus, tokenizer_name=trained).train)
