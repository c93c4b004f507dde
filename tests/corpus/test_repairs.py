"""--encoding_errors: the result is Python's, in every format, and each repaired document is counted."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encoded, read, read_with_tally
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill import TokenmillError


def parquet(texts):
    stream = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), stream)
    return stream.getvalue()


FORMATS = {
    "a.txt": b"\n".join,
    "a.jsonl": lambda texts: b"".join(b'{"text":"%b"}\n' % text for text in texts),
    "a.json": lambda texts: b'["%b"]' % b'","'.join(texts),
    "a.csv": lambda texts: b"id,text\n" + b"".join(b"1,%b\n" % text for text in texts),
    "a.parquet": parquet,
}
fragments = st.sampled_from([b"a", b" ", "é".encode(), b"\xe9", b"\xe2\x82", b"\xed\xa0\x80", b"\xff", b"\xef\xbf\xbd"])


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=40)
@given(st.lists(st.lists(fragments).map(lambda parts: b"x" + b"".join(parts)), min_size=1), st.booleans())
def test_repairs_are_python_s(file, small_chunks, name, texts, drops):
    errors = "ignore" if drops else "replace"
    documents, tally = read_with_tally(file(FORMATS[name](texts), name), encoding_errors=errors)
    assert documents == [text.decode(errors=errors) for text in texts]
    assert tally.repaired_documents == sum(text != text.decode(errors="ignore").encode() for text in texts)


@given(st.integers(0, 130), st.lists(fragments, max_size=6))
def test_a_whole_file_is_repaired_as_python_would(file, start, parts):
    text = b"x" + "é".encode() * start + b"".join(parts)
    assert read(file(text), sample_by="document", encoding_errors="replace") == [text.decode(errors="replace")]


@pytest.mark.parametrize("name", FORMATS)
def test_the_error_names_the_flag(file, name):
    with pytest.raises(TokenmillError, match="--encoding_errors replace"):
        read(file(FORMATS[name]([b"caf\xe9"]), name))


@pytest.mark.parametrize("errors", ["replace", "ignore"])
@pytest.mark.parametrize("sample_by", ["line", "paragraph", "document"])
@pytest.mark.parametrize(("encoding", "data"), [("cp1252", b"caf\xe9 \x81"), ("utf-16", b"\xff\xfea\0\0\xd8b\0c")])
def test_other_encodings(file, errors, sample_by, encoding, data):
    found = read(file(data), text_encoding=encoding, encoding_errors=errors, sample_by=sample_by)
    assert found == [data.decode(encoding, errors)]


def test_half_a_surrogate_pair_in_json(file):
    assert read(file('{"text":"a\\ud83d b"}', "a.jsonl"), encoding_errors="replace") == ["a\ufffd b"]


def test_only_repairs_before_max_documents_count(file):
    _, tally = read_with_tally(file(b"a\xff\nb\nc\xff\n"), encoding_errors="ignore", max_documents=2)
    assert tally.repaired_documents == 1


def test_each_source_s_repairs_are_in_the_log_and_the_manifest(tmp_path, file, trained, caplog):
    sources = [
        {"name": "rough", "train_file": str(file(b"a\xff\nb\n")), "encoding_errors": "replace"},
        {"name": "clean", "train_file": str(file("c", "b.txt"))},
    ]
    described = encoded(tmp_path / "out", tokenizer_name=trained, sources=sources, val_fraction=0).meta["sources"]
    assert described["rough"]["repaired_documents"] == 1
    assert not described["clean"].get("repaired_documents")
    assert "rough: repaired invalid text in 1 document(s)" in caplog.text
