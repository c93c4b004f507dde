import re

import pytest
from helpers import encode, read, read_with_tally
from hypothesis import given
from hypothesis import strategies as st
from limits import set_limits

from tokenmill import TokenmillError


def test_lines_keep_indentation_and_end_only_at_lf_and_crlf(file):
    documents, tally = read_with_tally(file("  a \r\n\n \t\nb\u2028c\rd\x0be\nlast"))
    assert (documents, tally.skipped_empty) == (["  a ", "b\u2028c\rd\x0be", "last"], 2)


def test_a_file_with_cr_and_no_lf_is_cut_at_cr(file):
    assert read(file("a\rb\rc")) == ["a", "b", "c"]


def test_paragraphs_separators_and_whole_files(file):
    assert read(file("\n\n a\r\nb \r\n \r\n\r\n\tc\n"), sample_by="paragraph") == [" a\r\nb ", "\tc"]
    assert read(file("a\n<|x|> b<|x|><|x|>"), document_separator="<|x|>") == ["a\n", " b"]
    assert read(file("a\r\n--\r\nb"), document_separator="\n--\n") == ["a", "b"]
    assert read(file('\ufeff{"a":\r\n1}\r\n', "a.json"), sample_by="document") == ['{"a":\r\n1}\r\n']


def by_paragraph(text):
    lines = [line if line.strip(" \r") else "\0" for line in text.split("\n")]
    chunks = "\n".join(lines).replace("\r\n\0", "\n\0").split("\0")
    return [chunk.strip("\n") for chunk in chunks]


DEFINITIONS = {
    ("sample_by", "line"): lambda text: re.split(r"\r?\n", text),
    ("sample_by", "paragraph"): by_paragraph,
    ("document_separator", "-a"): lambda text: text.split("-a"),
    ("document_separator", "--"): lambda text: text.split("--"),
    ("document_separator", "\n-"): lambda text: re.split(r"\r?\n-", text),
    ("document_separator", "\n\n"): lambda text: re.split(r"\r?\n\r?\n", text),
}


@pytest.mark.slow
@pytest.mark.parametrize("option", DEFINITIONS, ids=repr)
@given(
    text=st.lists(st.sampled_from(["a", "é", " ", "-", "\n", "\r\n", "\n\n"]), min_size=1, max_size=50).map("".join),
    bom=st.sampled_from(["", "\ufeff"]),
    chunk_bytes=st.integers(1, 20),
    batch_bytes=st.integers(1, 20),
)
def test_documents_do_not_depend_on_where_chunks_and_batches_fall(file, option, text, bom, chunk_bytes, batch_bytes):
    with pytest.MonkeyPatch.context() as patch:
        set_limits(patch, min_chunk_bytes=chunk_bytes, batch_bytes=batch_bytes)
        found = read(file(bom + text), **dict([option]))
    assert found == [document for document in DEFINITIONS[option](text) if document.strip()]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_sets_the_encoding(file, encoding, small_chunks):
    lines = [f"naïve 😀 {i}" for i in range(200)]
    assert read(file("\r\n".join(lines).encode(encoding))) == lines


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_is_skipped_by_name_and_stops_no_run(tmp_path, file, trained, encoding, caplog):
    path = file("one two\nthree\n".encode(encoding), "data/a.txt")
    with pytest.raises(TokenmillError, match=r"no documents.*--text_encoding utf-16"):
        encode(tmp_path / "out", train_file=path, tokenizer_name=trained)
    assert read(path, text_encoding=encoding) == ["one two", "three"]
    file("plain", "data/b.txt")
    assert read(path.parent) == ["plain"]
    assert "a.txt is skipped, since it is full of NULs" in caplog.text


@pytest.mark.parametrize("sample_by", ["line", "paragraph", "document"])
def test_cp1252_names_the_file_the_line_the_cause_and_the_flag(file, sample_by, small_chunks):
    path = file(b"fine\n\n" * 600 + b"also\ncaf\xe9\n")
    with pytest.raises(TokenmillError, match=r"a\.txt, line 1,202: not valid UTF-8.*--text_encoding cp1252"):
        read(path, sample_by=sample_by)
    assert "café" in read(path, sample_by=sample_by, text_encoding="cp1252")[-1]


def test_bytes_that_the_named_encoding_lacks_are_bad_records(file):
    documents, tally = read_with_tally(file(b"one\n\x81\ntwo"), text_encoding="cp1252", on_bad_record="skip")
    assert (documents, tally.skipped_bad_records) == (["one", "two"], 1)


def test_max_documents_counts_kept_documents_and_reads_no_further(file, small_chunks):
    path = file("".join(f"{i}\n\n" for i in range(1000)).encode() + b"\xff")
    documents, tally = read_with_tally(path, max_documents=1000, sample_by="line")
    assert (documents, tally.skipped_empty) == ([str(i) for i in range(1000)], 999)
    assert read(path, max_documents=400, sample_by="line") == documents[:400]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("ending", "options"),
    [("\n", {}), ("\n\n", {"sample_by": "paragraph"}), ("<|x|>", {"document_separator": "<|x|>"})],
)
def test_joined_files_lose_their_inner_byte_order_marks(file, small_chunks, encoding, ending, options):
    texts = [f"part\ufeff{i}" for i in range(200)]
    assert read(file(b"".join((text + ending).encode(encoding) for text in texts)), **options) == texts
