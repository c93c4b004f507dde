import csv
import io
import itertools

import pandas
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
def test_what_the_csv_module_writes_is_read_back(file, small_chunks, texts, delimiter, quoting, header, title):
    written = io.StringIO()
    rows = [[text if "text" in name.lower() else "1" for name in header] for text in texts]
    csv.writer(written, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    path = file(title + written.getvalue(), "a.csv")
    try:
        found = read(path)
    except TokenmillError as error:
        assert delimiter == "\t" and "--quoting csv" in str(error)
        found = read(path, quoting="csv")
    assert found == [text for text in texts if text.strip()]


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


ROWS = [f"row {i}" for i in range(2, 50)]


@pytest.mark.parametrize("later", ["", '50,"quoted, too"\n', '50,five inches: 5",extra\n'])
@pytest.mark.parametrize("on_bad_record", ["error", "skip"])
def test_an_open_quote_never_takes_good_rows_with_it(file, later, on_bad_record):
    path = file('id,text\n0,first\n1,"never closed\n' + "".join(f"2,{row}\n" for row in ROWS) + later, "a.csv")
    with pytest.raises(TokenmillError, match=r"line 3: .*never closed.*cannot be skipped alone"):
        read(path, on_bad_record=on_bad_record)
    assert read(path, quoting="none", max_documents=50) == ["first", '"never closed', *ROWS]


def test_a_bad_row_of_several_lines_is_skipped_alone(file):
    documents, tally = read_with_tally(file('id,text\n1,"two\nlines",extra\n2,b\n', "a.csv"), on_bad_record="skip")
    assert (documents, tally.skipped_bad_records) == (["b"], 1)


CELLS = ['"Quoted"', '"Stop" she said', '"a, b"', '"say ""hi"""', 'a "b" c', "plain", '"open', 'shut"', '"t\tb"']


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS)
def test_a_tsv_row_s_text_does_not_depend_on_other_rows(file, cell):
    readings = set()
    for before, after in itertools.product([None, *CELLS], repeat=2):
        if cell in ('"open', 'shut"') and {before, after} & {'"open', 'shut"'}:
            continue  # together they make one quoted cell
        rows = [f"1\t{text}\n" for text in (before, "start", cell, "end", after) if text]
        for chosen in (rows, [row for row in rows if "start" not in row and "end" not in row and not before]):
            try:
                found = read(file("id\ttext\n" + "".join(chosen), "a.tsv"))
            except TokenmillError:
                continue
            readings.update(found[found.index("start") + 1 :][:1] if "start" in found else found[:1])
    assert len(readings) == 1


def test_ambiguous_quotes_in_a_tsv_are_asked_about(file):
    path = file('id\ttext\n1\t"Quoted"\n', "a.tsv")
    with pytest.raises(TokenmillError, match=r"line 2: it is ambiguous.*--quoting csv.*--quoting none"):
        read(path, on_bad_record="skip")
    assert read(path, quoting="csv") == ["Quoted"]
    assert read(path, quoting="none") == ['"Quoted"']


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_a_tsv_from_pandas_needs_no_flag(tmp_path, quoting):
    texts = ["plain, text", '"Quoted"', "two\nlines", "a\ttab"]
    pandas.DataFrame({"text": texts}).to_csv(tmp_path / "a.tsv", sep="\t", quoting=quoting)
    assert read(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "second", ["id,text\n2,b\n", '"id","text"\r\n2,b\r\n', "Text,ID\nb,2\n", "id,url,text\n2,u,b\n"]
)
def test_joined_tables_read_as_the_separate_files(file, encoding, second):
    joined = "id,text\n1,a\n3,text\n".encode(encoding) + second.encode(encoding)
    assert read(file(joined, "a.csv")) == ["a", "text", "b"]


def test_a_repeated_header_of_one_column_is_asked_about(file):
    with pytest.raises(TokenmillError, match="line 3: this row repeats the header"):
        read(file("text\na\ntext\nb\n", "a.csv"))
    assert read(file("text\na\n\ufefftext\nb\n", "a.csv")) == ["a", "b"]
    assert read(file('text\na\n"text"\nb\n', "a.csv")) == ["a", "text", "b"]


def test_the_rest_of_a_skipped_row_is_not_a_document(file):
    path = file('id,text\n1,"he said "hi"\nand, then\nleft, at last"\n2,b\n', "a.csv")
    with pytest.raises(TokenmillError, match=r"line 2: .*may go on to line 4"):
        read(path, on_bad_record="skip")
