"""Files as visitors have them, and the page's words for what is wrong with one. No browser is needed."""

import gzip
import io
import lzma
import pickle
import re
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import is_held_out
from visiting import MAX_UPLOAD_BYTES

from tokenmill import TokenmillError
from tokenmill.errors import Setting
from tokenmill.playground.visits import Corpus, Form, Visit, resume, train
from tokenmill.playground.wording import explain

TOO_MUCH = b"word\n" * (MAX_UPLOAD_BYTES // 5 + 1)
RECORDS = b'{"text": "one"}\n{"text": "two"}\n'


@pytest.fixture
def uploaded(tmp_path):
    def uploaded(name, content):
        (tmp_path / "upload").write_bytes(content)
        return Corpus(name, tmp_path / "upload")

    return uploaded


def zipped(content):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", content)
    return packed.getvalue()


def tarred(content):
    packed = io.BytesIO()
    member = tarfile.TarInfo("a.txt.gz")
    member.size = len(inner := gzip.compress(content))
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(member, io.BytesIO(inner))
    return packed.getvalue()


def in_parquet(content):
    packed = io.BytesIO()
    pq.write_table(pa.table({"text": [content.decode()]}), packed, compression="zstd")
    return packed.getvalue()


@pytest.mark.parametrize(
    "pack", [zipped, tarred, in_parquet, gzip.compress, lambda data: lzma.compress(data, preset=0)]
)
def test_the_size_limit_holds_for_what_a_file_unpacks_to(uploaded, pack, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    content = pack(TOO_MUCH)
    assert len(content) < MAX_UPLOAD_BYTES / 100
    for name in ("a.txt", "a.jsonl", "a.csv", "a.zip.md"):
        with pytest.raises(TokenmillError) as raised:
            uploaded(name, content)
        assert "pload uncompressed text" in explain(raised.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "form", "expected"),
    [
        ("a.txt", b"", {}, "is empty. Upload a file that holds text."),
        ("a.txt", b" \n\n", {}, "Check that it is the right input"),
        ("a.txt", TOO_MUCH, {}, "over the limit of 20 MB"),
        ("a.pdf", b"text", {}, "Upload uncompressed text, as .txt"),
        ("a.md", b"\x89PNG\0\0", {}, "is a binary file"),
        ("a.txt", "déjà vu\n".encode("cp1252"), {}, "line 1: not valid UTF-8. Save the file as UTF-8"),
        ("a.csv", "text\ndéjà\n".encode("cp1252"), {}, "line 2: not valid UTF-8. Save the file as UTF-8"),
        ("a.txt", "some plain words\n".encode("utf-16-le"), {}, "is a binary file"),
        ("a.txt", RECORDS, {}, "Rename the file to end in .jsonl."),
        ("a.csv", b"id,body\n1,one\n", {}, "(found: id, body). Fill in “Text column” with body, or if the cells"),
        ("a.csv", b"id,line\n1,one\n", {}, "Fill in “Text column” with the one that holds the text"),
        ("a.csv", b'id,text\n1,"one"x\n', {}, "Double each quote"),
        ("a.csv", b'id,text\n1,"one\n2,two\n3,three\n', {}, "Close or double the quote, or save the table as JSON"),
        ("a.tsv", b"id\ttext\n0\tnone\n1\tone\ttwo\n", {}, "tick “Skip bad records”."),
        ("a.jsonl", RECORDS[:-5], {}, "Mend it, or tick “Skip bad records”."),
        ("a.jsonl", RECORDS, {"text_column": " "}, "Fill in “Text column” with the field or column"),
        ("a.jsonl", b'{"text": 1}\n', {}, "is a number, not text. Fill in “Text column”"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}\n', {}, "Give each record a field of plain text"),
        ("a.jsonl", b'{"text": null}\n', {}, "has no documents"),
        ("a.jsonl", RECORDS + b'{"text": "\\ud800"}\n', {}, "Tick “Skip bad records”."),
        ("a.jsonl", b"{\n" * 3, {"skips_bad_records": True}, "a.jsonl"),
        ("a.jsonl", b"<html><title>404</title>", {}, "Download the file itself again."),
        ("a.json", b'{"data": [{"text": "one"}]}', {}, "Save those records alone, as JSON lines."),
        ("a.json", b'{"data": [{"line": "one"}]}', {}, "Save those records alone, as JSON lines."),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_message_names_the_file_and_no_flag(uploaded, name, content, form, expected):
    with pytest.raises(TokenmillError) as raised:
        train(uploaded(name, content), Form(**form), None)
    message = explain(raised.value)
    assert expected in message
    assert name in message or "held out" in message
    assert not re.search(r"--|tokenmill-", message)


@pytest.mark.parametrize(
    ("name", "content", "form", "useless"),
    [
        ("a.txt", b" \n\n", {}, "Text column"),
        ("a.txt", "plain\n\ndéjà vu\n".encode("cp1252"), {}, "Skip"),
        ("a.jsonl", b'{"body": "one"}\n' * 3, {}, "Skip"),
        ("a.jsonl", b'{"text": 1}\n', {}, "Skip"),
        ("a.jsonl", b"{\n" * 3, {"skips_bad_records": True}, "tick"),
    ],
)
def test_no_remedy_is_offered_that_cannot_work(uploaded, name, content, form, useless):
    with pytest.raises(TokenmillError) as raised:
        train(uploaded(name, content), Form(**form), None)
    assert useless not in explain(raised.value)


def test_a_remedy_is_data_that_the_scripts_word_as_a_flag():
    error = TokenmillError(
        "a.csv: no text", "mend it", (Setting("text_column", "body"), Setting("quoting", clause="too"))
    )
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert str(each) == "a.csv: no text. Mend it, or pass --text_column body, or pass --quoting too."
        assert each.remedies[1] == Setting("text_column", "body")


def test_the_report_speaks_of_controls_and_owns_up_to_training_text(uploaded):
    corpus = uploaded("[a] --b.txt", "नमस्ते 1234567\n".encode() * 3)
    first = train(corpus, Form(sample_by="line", pre_tokenizer="gpt2"), None)
    for expected in ("choose paragraph under", "Choose o200k under “Split pattern”", "Tick “Every digit on its own”"):
        assert expected in first.report
    assert "comes from training text" in first.report
    assert "choose paragraph" not in train(uploaded("a.txt", b"one line\n\n" * 5), Form(), None).report
    assert not re.search("val_fraction|Not checked", first.report)
    assert train(corpus, Form(), first.tokenizer).compared == "your previous tokenizer"


def test_a_visit_is_resumed_by_its_key_and_its_file_goes_with_it(uploaded):
    visit = resume("key", Visit(corpus=uploaded("a.jsonl", RECORDS)))
    path = visit.corpus.path
    assert resume("key", Visit()) is visit
    assert resume("another", Visit()) is not visit
    assert path.read_bytes() == RECORDS
    del visit
    assert not path.parent.exists()
    assert resume("key", Visit()).corpus is None


def test_a_document_that_is_most_of_the_file_is_trained_on_even_if_its_hash_would_hold_it_out(uploaded):
    texts = ("\n".join(["to be or not to be"] * 50 + [f"act {number}"]) for number in range(1000))
    play = next(text for text in texts if is_held_out(text, 0.05))
    trained = train(uploaded("play.txt", "\n\n".join([*map(str, range(40)), play]).encode()), Form(), None)
    assert trained.tokenizer.vocab_size > 260
