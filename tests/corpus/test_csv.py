import csv
import io

import pytest
from helpers import read, read_with_tally
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import TokenmillError


@given(
    texts=st.lists(st.text('ab,;\t|" \n\ré', min_size=1, max_size=12), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.sampled_from([["text"], ["id", "text"], [" Text ", "id"], ["id", "TEXT", "more"]]),
    title=st.sampled_from(["", "\ufeff", "My export\r\n\r\n", "sep=;\r\n"]),
)
def test_what_the_csv_module_writes_is_read_back(file, small_units, texts, delimiter, quoting, header, title):
    written = io.StringIO()
    rows = [[text if "text" in name.lower() else "1" for name in header] for text in texts]
    csv.writer(written, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    assert read(file(title + written.getvalue(), "a.csv")) == [text for text in texts if text.strip()]


def test_cells_are_never_retyped(file):
    assert read(file("id,text\n1,NA\n2,null\n,\n3,007\n", "a.csv")) == ["NA", "null", "007"]


def test_one_column_keeps_its_commas(file):
    assert read(file('text\nHello, world\n"a, ""b"""\n', "a.csv")) == ["Hello, world", 'a, "b"']


@pytest.mark.parametrize(
    "texts",
    [['"Open quote', "plain", 'closed"'], ['"Hi" she said', "b"], ['a "b" c', '"whole"'], ['"whole"', "plain"]],
)
def test_quotes_in_a_plain_tsv_are_text(file, texts):
    assert read(file("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts), "a.tsv")) == texts


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,Hello, world", "3 cell.s. where the header has 2"),
        (b"1", "1 cell"),
        (b'1,"open', "never closed"),
        (b"1,caf\xe9", "UTF-8"),
    ],
)
def test_a_row_that_does_not_fit_is_a_bad_record(file, row, message):
    path = file(b'id,text\n1,"two\nlines"\n' + row, "a.csv")
    with pytest.raises(TokenmillError, match=f"line 4: .*{message}"):
        read(path)
    documents, tally = read_with_tally(path, on_bad_record="skip")
    assert (documents, tally.skipped_bad_records) == (["two\nlines"], 1)


def test_a_missing_column_names_those_found(file):
    with pytest.raises(
        TokenmillError, match=r'line 2: no "text" column \(found: kind, content\). Pass --text_column content'
    ):
        read(file("Title\nkind;content\ntext;a\ntext;b\n", "a.csv"))


def test_a_title_that_is_the_column_s_name_and_a_named_delimiter(file):
    assert read(file("Text\nid,text\n1,a\n", "a.csv")) == ["a"]
    assert read(file("id:text\n1:a,b\n", "a.csv"), delimiter=":") == ["a,b"]


@pytest.mark.parametrize(("header", "expected"), [("id, text", ["one", " a, b"]), ("id,text", [" one"])])
def test_a_space_after_the_delimiter_is_layout_only_where_the_header_has_it_too(tmp_path, header, expected):
    (tmp_path / "a.csv").write_text(f"{header}\n1, one\n" + '2, " a, b"\n' * (len(expected) - 1))
    assert read(tmp_path / "a.csv") == expected
