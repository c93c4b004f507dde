"""Conversations as people store them all give the same ids and masks."""

import csv
import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_samples import (
    TEMPLATES,
    TOOLS,
    assistant,
    calling,
    learned_texts,
    masked_documents,
    result,
    system,
    user,
    write_chats,
    write_records,
)
from helpers import encode, encoded, read, read_json, train

from tokenmill import Tokenizer, TokenmillError

CHATS = [
    [system("Be brief."), user("Rain?"), calling(city="Oslo"), result("Wet"), assistant("Yes.")],
    [user("Snow?"), calling(days=2), result("Dry"), assistant("No, 雪なし.")],
    [user("Hi"), assistant("Hello")],
]
RECORDS = [{"messages": CHATS[0], "tools": TOOLS}, {"messages": CHATS[1], "tools": TOOLS}, {"messages": CHATS[2]}]


@pytest.fixture
def documents_of(tmp_path, chat_model):
    def run(train_file=None, **options):
        options = {"messages_column": "messages", "val_fraction": 0, "overwrite_output_dir": True} | options
        return masked_documents(encoded(tmp_path, tokenizer_name=chat_model, train_file=train_file, **options).train)

    return run


def as_parquet(path):
    rows = [
        {"tools": None} | record for record in json.loads(json.dumps(RECORDS).replace('"parameters": {}', '"z": 1'))
    ]
    pq.write_table(pa.Table.from_pylist(rows), path / "a.parquet")
    return path / "a.parquet"


def as_csv(path):
    with (path / "a.csv").open("w", newline="") as file:
        rows = [
            [json.dumps(each["messages"]), json.dumps(each["tools"]) if "tools" in each else ""] for each in RECORDS
        ]
        csv.writer(file).writerows([["messages", "tools"], *rows])
    return path / "a.csv"


def as_array(path):
    (path / "a.json.gz").write_bytes(gzip.compress(json.dumps(RECORDS, indent=2).encode()))
    return path / "a.json.gz"


def with_nulls(path):
    nulls = {"name": None, "tool_calls": None}
    records = [{"tools": None} | each | {"messages": [nulls | one for one in each["messages"]]} for each in RECORDS]
    return write_records(path / "a.jsonl", records)


@pytest.mark.parametrize("store", [as_csv, as_array, with_nulls])
def test_every_way_to_store_them(tmp_path, documents_of, store):
    assert documents_of(store(tmp_path)) == documents_of(write_records(tmp_path / "clean.jsonl", RECORDS))


def test_a_table_s_nulls_for_other_rows_keys_are_left_out(tmp_path, documents_of):
    records = json.loads(json.dumps(RECORDS).replace('"parameters": {}', '"z": 1'))
    expected = documents_of(write_records(tmp_path / "clean.jsonl", records))
    path = as_parquet(tmp_path)
    assert documents_of(path) == expected
    assert documents_of(dataset=datasets.Dataset(pq.read_table(path))) == expected
    assert documents_of(dataset=iter(records)) == expected


def test_sharegpt(tmp_path, documents_of):
    turns = [
        ("system", "Be brief."),
        ("human", "Rain?"),
        ("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("observation", "Wet"),
        ("gpt", "Yes."),
    ]
    record = {"conversations": [{"from": role, "value": value} for role, value in turns], "tools": json.dumps(TOOLS)}
    expected = documents_of(write_records(tmp_path / "clean.jsonl", RECORDS[:1]))
    assert documents_of(write_records(tmp_path / "a.jsonl", [record]), messages_column="conversations") == expected


def test_of_a_prompt_and_a_completion_only_the_completion_is_learned(tmp_path, documents_of, chat_model):
    records = [
        {"q": "Hi", "a": "Hello"},
        {"q": [user("1?"), assistant("Shown"), user("2?")], "a": [assistant("Learned")]},
    ]
    options = {"messages_column": None, "prompt_column": "q", "completion_column": "a"}
    found = documents_of(write_records(tmp_path / "a.jsonl", records), chat_template=TEMPLATES["gemma"], **options)
    tokenizer = Tokenizer.from_pretrained(chat_model)
    assert [learned_texts(tokenizer, *each) for each in found] == [["Hello<end_of_turn>"], ["Learned<end_of_turn>"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([user("a"), {"role": "bot", "content": "b"}], "message 2 .* unknown role 'bot'"),
        ([system("a"), user("b")], "no assistant turn"),
        ([], "no assistant turn"),
        ([user("a"), assistant(None)], "has no content"),
        ([user(7), assistant("b")], "content that is a number"),
        ([user([{"type": "image"}]), assistant("b")], "not text, such as an image"),
        (["a", "b"], "is text, not an object"),
        ("[{'role': 'user'}]", "text that is not JSON"),
        ([user("a"), user("b"), assistant("c")], "the chat template refuses .*Roles must alternate"),
    ],
)
def test_a_bad_record_is_named_or_counted(tmp_path, documents_of, chats, small_chunks, messages, problem):
    path = write_chats(tmp_path / "a.jsonl", [*chats[:30], messages, *chats[30:40]])
    with pytest.raises(TokenmillError, match=f"a.jsonl, line 31: .*{problem}.*--on_bad_record skip"):
        documents_of(path, chat_template=TEMPLATES["gemma"])
    assert len(documents_of(path, chat_template=TEMPLATES["gemma"], on_bad_record="skip")) == 40
    assert read_json(tmp_path / "tokens/meta.json")["sources"]["default"]["skipped"]["bad_records"] == 1


def test_a_refused_record_is_found_wherever_a_chunk_starts(tmp_path, documents_of, small_chunks):
    for line in range(5, 12):
        chats = [[user(f"Q{number}"), assistant("A")][:: -1 if number == line else 1] for number in range(1, 21)]
        with pytest.raises(TokenmillError, match=f"a.jsonl, line {line}: the chat template refuses"):
            documents_of(write_chats(tmp_path / "a.jsonl", chats), chat_template=TEMPLATES["gemma"])


def test_plain_text_among_conversations_is_a_bad_record(tmp_path, documents_of):
    write_chats(tmp_path / "data/a.jsonl", CHATS)
    (tmp_path / "data/notes.txt").write_text("Some notes")
    with pytest.raises(TokenmillError, match=r"notes\.txt: this is plain text"):
        documents_of(tmp_path / "data")


def test_a_forgotten_argument_is_suggested(tmp_path):
    with pytest.raises(TokenmillError, match="--messages_column messages"):
        read(write_chats(tmp_path / "a.jsonl", CHATS))
    with pytest.raises(TokenmillError, match="--prompt_column prompt --completion_column completion"):
        read(write_records(tmp_path / "b.jsonl", [{"prompt": "a", "completion": "b"}]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_column": "q"}, "not both"),
        ({"messages_column": None, "prompt_column": "q"}, "go together"),
        ({"messages_column": None, "loss_on": "assistant"}, "--loss_on is for conversations"),
        ({"on_overlong": "drop"}, "without --pack_length"),
        ({"output_format": "megatron"}, "cannot hold a loss mask. Pass --loss_on all"),
        ({"chat_template": "missing.jinja"}, "cannot be read"),
        ({"chat_template": "{{ messages }}"}, "path of a Jinja file"),
    ],
)
def test_arguments_that_do_not_go_together(tmp_path, chat_options, options, message):
    with pytest.raises(TokenmillError, match=message):
        encode(tmp_path, **chat_options | options)


def test_a_missing_or_broken_template(tmp_path, chat_options, trained):
    with pytest.raises(TokenmillError, match=r"has no chat template.*--chat_template"):
        encode(tmp_path, **chat_options | {"tokenizer_name": trained})
    (tmp_path / "a.jinja").write_text("\n{% for m in messages %}")
    with pytest.raises(TokenmillError, match="not valid Jinja, in line 2"):
        encode(tmp_path, chat_template=tmp_path / "a.jinja", **chat_options)


def test_a_tokenizer_is_trained_on_what_was_said(tmp_path, chats):
    said = [{"text": "\n".join(message["content"] for message in chat)} for chat in chats]
    options = {"vocab_size": 400, "val_fraction": 0}
    train(tmp_path / "a", train_file=write_chats(tmp_path / "a.jsonl", chats), messages_column="messages", **options)
    train(tmp_path / "b", train_file=write_records(tmp_path / "b.jsonl", said), **options)
    assert (tmp_path / "a/merges.txt").read_bytes() == (tmp_path / "b/merges.txt").read_bytes()
