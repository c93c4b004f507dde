import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.kernels.csv_rows import QUOTES_ARE_TEXT, QUOTES_ENCLOSE, Dialect, extract_column

cells = st.lists(st.sampled_from(['"', ",", "\n", "\r", "\r\n", " ", "é", "\0", "a", "b" * 61]), max_size=8).map(
    "".join
)
tables = st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=5)


def written(table, line_end="\r\n"):
    file = io.StringIO()
    csv.writer(file, lineterminator=line_end, quoting=csv.QUOTE_ALL if line_end == "\n" else 0).writerows(table)
    return file.getvalue().encode()


@given(tables, st.sampled_from(["\n", "\r\n"]), st.integers(0, 2))
def test_rows_that_csv_wrote_are_all_taken(table, line_end, column):
    block = written(table, line_end)
    rows = extract_column(memoryview(block), Dialect(ord(","), QUOTES_ENCLOSE, 3, column, 4))
    assert rows.texts.to_strings() == [row[column] for row in table]
    assert (rows.size, rows.lines[-1]) == (len(block), len(block.splitlines()))
    assert rows.short_cells.decode() == "".join(
        f"{cell}\n" for row in table for cell in row if 0 < len(cell.encode()) <= 4
    )


@settings(max_examples=60)
@given(tables, st.booleans(), st.randoms(use_true_random=True))
def test_a_damaged_row_is_never_read_otherwise_than_csv_reads_it(table, has_quotes, rng):
    block = written(table)
    dialect = Dialect(ord(","), QUOTES_ENCLOSE if has_quotes else QUOTES_ARE_TEXT, 3, 1, 4)
    for _ in range(100):
        at = rng.randrange(len(block) + 1)
        debris = rng.choice([b"", b'"', b",", b"\n", b"\r", b"\xff", b"x"])
        damaged = block[:at] + debris + block[at + rng.choice([0, 0, 1, 2, 999]) :]
        if rows := extract_column(memoryview(damaged), dialect):
            lines = map(bytes.decode, damaged[: rows.size].splitlines(keepends=True))
            reader = csv.reader(lines, strict=True, quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE)
            expected = [(row or [""] * 3, reader.line_num) for row in reader]
            assert all(len(row) == 3 for row, _ in expected)
            assert [(row[1], end) for row, end in expected] == list(
                zip(rows.texts.to_strings(), rows.lines[1:], strict=True)
            )
