"""A dataset mixes the sources of one output by a schedule, and leads back from a step or a text to the documents."""

import collections
import json
import pickle
import re
import sys

import numpy as np
import pytest
from helpers import encode, ids_of, make_documents, read_json, run, run_ok, validate, write_jsonl
from limits import set_limits
from sentencepiece_style import sentencepiece_style

from tokenmill import TokenDataset, TokenmillError, load_tokens

LENGTH = 64
EARLY, LATE = {"web": 3, "code": 1}, {"web": 1, "code": 1, "books": 2}
SHOW = [sys.executable, "-m", "tokenmill", "show"]


@pytest.fixture(scope="module", params=["ordered", "shuffled", "appended"])
def folder(request, tmp_path_factory, trained):
    root = tmp_path_factory.mktemp("mix")
    sources = [{"name": name, "train_file": str(root / name)} for name in LATE]
    with pytest.MonkeyPatch.context() as patch:
        set_limits(patch, row_group_documents=50)
        for part in range(1 + (request.param == "appended")):
            for seed, name in enumerate(LATE):
                write_jsonl(root / name / f"{part}.jsonl", make_documents(80, seed + 3 * part))
            options = {"shuffle": request.param == "shuffled", "shard_tokens": 7000, "val_fraction": 0.1}
            encode(root / "out", sources=sources, tokenizer_name=trained, append=True, **options)
    return root / "out"


def windows_by_source(folder):
    """Each source's windows, as the id, the label and the document of each token."""
    split = load_tokens(folder).train
    tokens = collections.defaultdict(list)
    for number, ids in enumerate(ids_of(split)):
        tokens[split.origin(number).source] += [(each, each if at else -100, number) for at, each in enumerate(ids)]
    return {name: np.array(own[: len(own) // LENGTH * LENGTH]).reshape(-1, LENGTH, 3) for name, own in tokens.items()}


def rows_of(data, steps):
    """Yield each row's source, and its ids, labels and documents."""
    for step in steps:
        batch = data.batch(step, 4)
        for ids, labels, origins in zip(batch["input_ids"], batch["labels"], data.origins(step, 4), strict=True):
            (source,) = {origin.source for origin in origins}
            yield source, (tuple(ids), tuple(labels), tuple(origin.document for origin in origins))


def test_each_source_goes_on_where_it_stopped_and_repeats_nothing_until_it_is_used_up(folder):
    windows = windows_by_source(folder)
    data = TokenDataset(folder, LENGTH, weights=[(0, EARLY), (25 * 4 * LENGTH, LATE)])
    rows = list(rows_of(data, range(25 + max(map(len, windows.values())))))
    assert collections.Counter(source for source, _ in rows[:100]) == {"web": 75, "code": 25}
    assert collections.Counter(source for source, _ in rows[100:200]) == {"web": 25, "code": 25, "books": 50}
    for name, own in windows.items():
        expected = [
            (tuple(ids), tuple(labels), tuple(dict.fromkeys(numbers)))
            for ids, labels, numbers in own.transpose(0, 2, 1)
        ]
        assert sorted([row for source, row in rows if source == name][: len(own)]) == sorted(expected)
    drawn = collections.Counter(source for source, _ in rows)
    assert data.epochs(len(rows) * LENGTH) == {name: drawn[name] / len(own) for name, own in windows.items()}


def test_a_batch_depends_on_the_step_and_the_seed_alone(folder):
    weights = [(0, EARLY), (1e4, LATE | {"web": 0})]
    data = TokenDataset(folder, LENGTH, weights=weights)
    for step in (19, 10**12):
        whole = data.batch(step, 8)["input_ids"]
        copies = [pickle.loads(pickle.dumps(data)), TokenDataset(folder, LENGTH, weights=weights)]
        assert (
            np.vstack([copy.batch(step, 8, rank, 2)["input_ids"] for rank, copy in enumerate(copies)]) == whole
        ).all()
    assert (TokenDataset(folder, LENGTH, seed=1, weights=weights).batch(10**12, 8)["input_ids"] != whole).any()
    assert {origin.source for row in data.origins(10**12, 8) for origin in row} == {"code", "books"}


def test_folders_follow_a_schedule_too(tmp_path, trained):
    for name in "ab":
        encode(
            tmp_path / name,
            train_file=write_jsonl(tmp_path / f"{name}.jsonl", make_documents(50)),
            tokenizer_name=trained,
            pack_length=LENGTH,
        )
    a, b = tmp_path / "a", tmp_path / "b"
    data = TokenDataset([a, b], weights=[(0, {a: 1}), (8 * LENGTH, {str(b): 1})])
    assert [{origin.file for row in data.origins(step, 8) for origin in row} for step in (0, 1)] == [
        {"a.jsonl"},
        {"b.jsonl"},
    ]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"wbe": 1}, "wbe, which is not one of web, code, books"),
        ({"web": 0}, "weight above 0"),
        ({"web": -1}, "at least 0"),
        ([(5, EARLY)], "start at 0"),
        ([(0, EARLY), (0, LATE)], "rise"),
        ([0.5, 0.5], "weights must be"),
    ],
)
def test_bad_weights_are_refused(folder, weights, message):
    with pytest.raises(TokenmillError, match=message):
        TokenDataset(folder, LENGTH, weights=weights)


def shown_documents(*words):
    output = run_ok([*SHOW, *words]).stdout
    return [(split, int(number)) for split, number in re.findall(r"^=== (\w+) document (\d+)", output, re.MULTILINE)]


@pytest.mark.parametrize("folder", ["shuffled"], indirect=True)
def test_show_names_a_step_s_documents(folder):
    origins = TokenDataset(folder, LENGTH, weights=EARLY).origins(1700, 3)
    shown = shown_documents(
        folder, "--step", 1700, "--batch_size", 3, "--seq_len", LENGTH, "--weights", json.dumps(EARLY)
    )
    assert shown == [("train", origin.document) for row in origins for origin in row]
    assert run([*SHOW, folder, "--step", 1]).returncode == 2


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_show_finds_text_wherever_its_tokens_begin(tmp_path, trained, documents, style):
    texts = ["the foundation 語", "unfoundation 語x, oundation 語", "a found", "ation 語", "oundation"] * 2
    if style == "sentencepiece":
        trained = tmp_path / "tokenizer.json"
        sentencepiece_style(documents, "llama 2").save(str(trained))
    options = {"validation_file": write_jsonl(tmp_path / "b.jsonl", ["no", "Foundation 語"]), "append_eos": False}
    encode(
        tmp_path / "out",
        train_file=write_jsonl(tmp_path / "a.jsonl", texts),
        tokenizer_name=trained,
        shard_tokens=30,
        **options,
    )
    assert shown_documents(tmp_path / "out", "--find", "oundation 語") == [
        *(("train", n) for n in (0, 1, 5, 6)),
        ("val", 1),
    ]


@pytest.mark.parametrize("folder", ["shuffled"], indirect=True)
def test_the_report_lists_the_ids_that_token_counts_never_counts(folder, trained):
    tokens = load_tokens(folder)
    counted = collections.Counter(each for ids in ids_of(tokens.train) for each in ids)
    assert tokens.train.token_counts().tolist() == [counted[each] for each in range(tokens.meta["vocab_size"])]
    validate(folder, tokenizer_name=trained)
    unseen = read_json(folder / "report.json")["token_files"]["unseen_ids"]
    assert unseen == [each for each in range(tokens.meta["vocab_size"]) if not counted[each]] != []
    assert "Ids that training never sees" in (folder / "report.html").read_text()
