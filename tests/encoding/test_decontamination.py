"""Training documents that overlap with evaluation data are left out, as a definition in plain Python says."""

import functools
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_samples import assistant, user, write_chats, write_records
from helpers import command_line, decoded, edit_json, encode, encoded, failed_checks, is_held_out, run, write_jsonl

from tokenmill import TokenmillError

WORDS = [f"w{number}" for number in range(500)]


def phrase(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


@functools.cache
def words(text):
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+", text.casefold())


def overlaps(text, fields, length=13):
    spaced = f" {' '.join(words(text))} "
    runs = (
        each[start : start + length] for each in map(words, fields) for start in range(max(len(each) - length, 0) + 1)
    )
    return any(len(run) >= min(length, 6) and f" {' '.join(run)} " in spaced for run in runs)


ITEMS = [{"question": phrase(n, 4 + n), "answer": {"text": [phrase(-n, 15)]}} for n in range(1, 30)]
ITEMS.append({"question": "水车在河边慢慢地转动着磨坊里的石磨", "answer": {"text": ["yes"]}})
FIELDS = [text for item in ITEMS for text in (item["question"], *item["answer"]["text"])]


def leaky_documents():
    rng = random.Random(0)
    documents = [f"他说：{FIELDS[-2][1:7]}，{FIELDS[-2][7:]}。", f"{FIELDS[6]} {FIELDS[7]}"[9:50]]
    for number in range(400):
        words = rng.choice(FIELDS).split()[rng.randrange(2) :][: rng.choice([12, 13, 40])]
        leak = rng.choice([" ", ",\n ", " - "]).join(words)
        documents.append(f"{phrase(1000 + number, 30)} {leak.upper() if number % 2 else leak}! {phrase(number / 7, 9)}")
    return documents


@pytest.fixture
def options(tmp_path, trained):
    write_records(tmp_path / "quiz.jsonl", ITEMS)
    return {"train_file": write_jsonl(tmp_path / "web/1.jsonl", leaky_documents()).parent, "tokenizer_name": trained}


def matches_in(folder):
    return [json.loads(line) for line in (folder / "tokens/decontamination.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("more", [{}, {"decontaminate_words": 8, "shuffle": True}, {"decontaminate_words": 3}])
def test_exactly_the_overlapping_training_documents_are_left_out(tmp_path, options, trained, small_chunks, more):
    length = more.get("decontaminate_words", 13)
    tokens = encoded(tmp_path / "out", decontaminate=tmp_path / "quiz.jsonl", val_fraction=0.1, **options, **more)
    documents = leaky_documents()
    train = [text for text in documents if not is_held_out(text, 0.1)]
    assert sorted(decoded(tokens.train, trained)) == sorted(
        text for text in train if not overlaps(text, FIELDS, length)
    )
    assert len(decoded(tokens.val, trained)) == len(documents) - len(train)
    matches = matches_in(tmp_path / "out")
    assert [documents[match["line"] - 1] for match in matches] == [
        text for text in train if overlaps(text, FIELDS, length)
    ]
    for match in matches:
        assert match["evaluation_item"] == match["evaluation_line"]
        assert overlaps(documents[match["line"] - 1], FIELDS[2 * match["evaluation_line"] - 2 :][:2], length)
    assert tokens.meta["decontamination"] == {
        "quiz.jsonl": {
            "items": 30,
            "short_items": 0,
            "matched_items": len({match["evaluation_line"] for match in matches}),
            "documents": len(matches),
        }
    }
    assert failed_checks(tmp_path / "out", max_eval_documents=1, **options) == set()
    assert "quiz.jsonl" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    "more", [{"max_train_tokens": 3000}, {"epochs": 2.5}, {"pack_length": 32}, {"deduplicate": True}]
)
def test_validation_replays_it_with_the_other_steps(tmp_path, options, more):
    encode(tmp_path / "out", decontaminate=[tmp_path / "quiz.jsonl"], **options, **more)
    lines = [match["line"] for match in matches_in(tmp_path / "out")]
    assert 0 < len(lines) == len(set(lines))
    assert failed_checks(tmp_path / "out", max_eval_documents=1, **options) == set()
    edit_json(tmp_path / "out/tokens/meta.json", lambda meta: meta.update(decontaminate_words=14))
    assert "documents_in_corpus" in failed_checks(tmp_path / "out", max_eval_documents=1, **options)


def test_evaluation_data_may_be_any_kind_of_file_or_one_field(tmp_path, options):
    pq.write_table(
        pa.Table.from_pylist([item | {"image": {"bytes": b"\x89PNG"}} for item in ITEMS]), tmp_path / "quiz.parquet"
    )
    rows = "".join(f"{item['question']};{item['answer']['text'][0]}\n" for item in ITEMS)
    (tmp_path / "quiz.csv").write_text("Question;Answer\n" + rows)
    (tmp_path / "bare.csv").write_text(rows.replace(";", ",A,none,").replace("\n", ",A\n"))
    (tmp_path / "quiz.json").write_text(json.dumps(ITEMS))
    write_records(tmp_path / "quiz/test.jsonl", ITEMS[:10])
    write_records(tmp_path / "quiz/train.jsonl", ITEMS[10:])

    def kept(evaluation):
        return encode(
            tmp_path / "out", decontaminate=evaluation, count_only=True, val_fraction=0, **options
        ).train_documents

    for name in ("quiz.parquet", "quiz.csv", "bare.csv", "quiz.json", "quiz"):
        assert kept(str(tmp_path / name)) == sum(not overlaps(text, FIELDS) for text in leaky_documents())
    questions = {"name": "quiz", "train_file": str(tmp_path / "quiz.jsonl"), "text_column": "question"}
    assert (
        kept([questions])
        == kept(json.dumps(questions))
        == sum(not overlaps(text, FIELDS[::2]) for text in leaky_documents())
    )


def test_conversations_are_covered(tmp_path, options, chat_model):
    write_chats(tmp_path / "chats.jsonl", [[user("Hello"), assistant(text)] for text in ("Hi", FIELDS[1], "Good day")])
    options = {"train_file": tmp_path / "chats.jsonl", "messages_column": "messages", "tokenizer_name": chat_model}
    assert encode(tmp_path / "out", decontaminate=tmp_path / "quiz.jsonl", **options).train_documents == 2
    assert [(match["line"], match["evaluation_line"]) for match in matches_in(tmp_path / "out")] == [(2, 1)]


def test_appending_keeps_the_matches_and_needs_the_same_evaluation_data(tmp_path, options):
    options |= {"decontaminate": tmp_path / "quiz.jsonl", "append": True}
    encode(tmp_path / "out", **options)
    write_jsonl(tmp_path / "web/2.jsonl", ["clean", FIELDS[1]])
    assert (
        encoded(tmp_path / "out", **options).meta["decontamination"]
        == encoded(tmp_path / "fresh", **options).meta["decontamination"]
    )
    assert matches_in(tmp_path / "out") == matches_in(tmp_path / "fresh")
    write_records(tmp_path / "quiz.jsonl", ITEMS[1:])
    with pytest.raises(TokenmillError, match=r"evaluation set quiz\.jsonl"):
        encode(tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("nowhere.jsonl", "nowhere.jsonl"),
        ("short.jsonl", "no item of short.jsonl has a text of 6 words"),
        ("records.txt", "as a key of the set's entry"),
        ("broken.jsonl", "a key of the set's entry"),
        ("web", "names no training file"),
        ('{"name": "x", "dataset_name": "a/b"}', "name the split"),
        ('[{"name": "x"', "--decontaminate is not JSON"),
    ],
)
def test_bad_evaluation_data_is_refused(tmp_path, options, value, message):
    (tmp_path / "broken.jsonl").write_text('{"a": "b"}\n{"a": \n')
    write_jsonl(tmp_path / "short.jsonl", ["two words"])
    write_jsonl(tmp_path / "records.txt", ["two words"] * 3)
    write_jsonl(tmp_path / "web/1.jsonl", FIELDS[1:9:2])
    finished = run(command_line("encode", decontaminate=value, output_dir="out", **options), cwd=tmp_path)
    assert (finished.returncode, message in finished.stderr) == (2, True), finished.stderr
    assert "--train_file" not in finished.stderr
