"""Origins, text_template, filters and id_column: the same in every format, and filters as pyarrow applies them."""

import datetime
import gzip
import io
import json
import tarfile

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_samples import table_bytes
from helpers import decoded, encoded, read, read_located, run_command
from hypothesis import given, settings
from hypothesis import strategies as st
from limits import set_limits

from tokenmill import EncodeArguments, TokenmillError, load_tokens


@pytest.fixture
def located(tmp_path, trained):
    def encode_and_list(**options):
        """Return each encoded document as (text, file, line, id), and the source's figures."""
        tokens = encoded(tmp_path / "out", tokenizer_name=trained, val_fraction=0, overwrite_output_dir=True, **options)
        origins = map(tokens.train.origin, range(tokens.train.num_documents))
        pairs = zip(decoded(tokens.train, trained), origins, strict=True)
        return [(text, each.file, each.line, each.id) for text, each in pairs], tokens.meta["sources"]["default"]

    return encode_and_list


LINES = {
    "a.txt": (lambda text: f"{text}\n", {"sample_by": "line"}),
    "b.txt": (lambda text: f"{text}\nmore\n\n", {"sample_by": "paragraph"}),
    "c.txt": (lambda text: f"<|x|>{text}\n", {"document_separator": "<|x|>"}),
    "a.jsonl": (lambda text: json.dumps({"text": text}) + "\n", {}),
    "b.jsonl": (lambda text: json.dumps({"TEXT": text}) + "\r\n", {}),
    "a.json": (lambda text: f'{{\n "text": "{text}"}}\n', {}),
    "a.csv": (lambda text: f'"{text}\nmore",1\n', {}),
}


@pytest.mark.parametrize("name", LINES)
@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), min_size=1, max_size=3), st.integers(9, 200))
def test_a_document_s_line_does_not_depend_on_where_chunks_fall(tmp_path_factory, name, gaps_by_file, chunk_bytes):
    folder = tmp_path_factory.mktemp("lines")
    write, options = LINES[name]
    expected = []
    for number, gaps in enumerate(gaps_by_file):
        content = "text,id\n" if name == "a.csv" else ""
        for row, gap in enumerate(gaps):
            content += "\n" * gap
            expected.append((f"doc{row}", f"{number}{name}", content.count("\n") + 1))
            content += write(f"doc{row}")
        (folder / f"{number}{name}").write_text(content)
    with pytest.MonkeyPatch.context() as patch:
        set_limits(patch, min_chunk_bytes=chunk_bytes, batch_bytes=chunk_bytes // 2)
        documents, _ = read_located(folder, **options)
    assert [(text.split()[0], file, line) for text, file, line in documents] == expected


def test_names_are_relative_and_reach_into_archives(tmp_path, file, located, monkeypatch):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name, data in (("in/z.txt", b"\nz"), ("in/empty", b""), ("in/y.txt", b"y")):
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    file(stream.getvalue(), "data/sub/a.tgz")
    file(b"\0", "data/sub/b.bin")
    file(gzip.compress(b"bad \xff\nc"), "data/sub/c.txt.gz")
    expected = [("y", "sub/a.tgz/in/y.txt", 1), ("z", "sub/a.tgz/in/z.txt", 2), ("c", "sub/c.txt.gz", 2)]
    monkeypatch.chdir(tmp_path / "data/sub")
    for folder in (tmp_path / "data", ".."):
        assert [found[:3] for found in located(train_file=folder, on_bad_record="skip")[0]] == expected


ROWS = [
    {
        "key": i * 10**14,
        "title": None if i % 11 == 0 else f"Title {{{i}}}",
        "body": f"body é {i}",
        "score": None if i % 13 == 0 else i / 4,
        "lang": [None, "en", "de", "fr"][i % 4],
        "good": i % 3 == 0,
    }
    for i in range(450)
]
TABLE = pa.Table.from_pylist(ROWS)
FORMS = ["jsonl", "json", "csv", "parquet", "arrow", "Dataset", "iterable", "named", "streamed", "sliced"]


@pytest.fixture
def stored_as(tmp_path, file):
    def store(form):
        """The arguments that read ROWS in this form, and the line of the first row."""
        if form in ("Dataset", "iterable"):
            return {"dataset": datasets.Dataset(TABLE) if form == "Dataset" else iter(ROWS)}, 1
        if form in ("named", "streamed", "sliced"):
            file(table_bytes("parquet", TABLE), "repo/a.parquet")
            split = "train[:100%]" if form == "sliced" else "train"
            options = {"dataset_split": split, "streaming": form == "streamed", "cache_dir": tmp_path / "cache"}
            return {"dataset_name": tmp_path / "repo", **options}, 1
        data = {
            "jsonl": lambda: "\n".join(map(json.dumps, ROWS)),
            "json": lambda: "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
            "csv": lambda: pandas.DataFrame(ROWS).to_csv(index=False),
            "parquet": lambda: table_bytes("parquet", TABLE),
            "arrow": lambda: table_bytes("file", TABLE),
        }[form]()
        return {"train_file": file(data, f"a.{form}")}, 1 + (form == "csv")

    return store


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("limit", [None, 7])
def test_template_filters_and_ids_in_every_form(located, stored_as, small_chunks, form, limit):
    filters = [[["score", ">", 60], ["lang", "not in", ["de"]]], [["good", "=", True], ["score", ">=", 110]]]
    options, first_line = stored_as(form)
    template = r"{title}\n{{{key}}} {body}."
    documents, described = located(
        text_template=template, filters=filters, id_column="key", max_documents=limit, **options
    )
    kept = TABLE.filter(pq.filters_to_expression(filters)).to_pylist()[:limit]
    assert [(text, line, int(key)) for text, _, line, key in documents] == [
        (f"{row['title'] or ''}\n{{{row['key']}}} {row['body']}.", ROWS.index(row) + first_line, row["key"])
        for row in kept
    ]
    assert isinstance(documents[0][3], str if form == "csv" else int)
    assert "/" not in documents[0][1]
    seen = ROWS.index(kept[-1]) + 1 if limit else len(ROWS)
    assert (described["skipped"]["filtered"], described["skipped"]["empty_documents"]) == (seen - len(kept), 0)


def conditions(field, values):
    compared = st.tuples(st.just(field), st.sampled_from(["=", "!=", "<", "<=", ">", ">="]), values)
    return compared | st.tuples(st.just(field), st.sampled_from(["in", "not in"]), st.lists(values, min_size=1))


any_condition = (
    conditions("score", st.sampled_from([0.25, 49.75, 50.0, 99.75, 500.0]))
    | conditions("key", st.sampled_from([0, 199 * 10**14, 200 * 10**14]))
    | conditions("lang", st.sampled_from(["de", "en", "zz"]))
    | conditions("body", st.sampled_from(["body é 199", "body é 3"]))
)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@settings(max_examples=40)
@given(st.lists(st.lists(any_condition, min_size=1, max_size=2), min_size=1, max_size=2))
def test_filters_keep_what_pyarrow_keeps(stored_as, form, filters):
    expected = TABLE.filter(pq.filters_to_expression(filters))["body"].to_pylist()
    assert read(text_column="body", filters=json.dumps(filters), **stored_as(form)[0]) == expected


@pytest.mark.parametrize("form", ["parquet", "named"])
def test_ruled_out_row_groups_and_other_columns_are_not_read(tmp_path, stored_as, form):
    options, _ = stored_as(form)
    (path,) = tmp_path.rglob("*.parquet")
    data = bytearray(path.read_bytes())
    metadata = pq.read_metadata(path)
    for group, column in ((0, "body"), (0, "score"), (1, "title")):
        start = metadata.row_group(group).column(TABLE.column_names.index(column)).dictionary_page_offset
        data[start : start + 20] = b"\xff" * 20
    path.write_bytes(data)
    assert len(read(text_column="body", filters=["score", ">", 50], **options)) > 200


def test_nested_fields_dates_and_categories(located, file):
    days = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
    meta = [{"title": "a", "id": "x"}, {"title": "b", "id": None}, None]
    table = pa.table({"meta": meta, "day": days, "lang": pa.array(["en"] * 3).dictionary_encode()})
    options = {"text_template": "<{meta.title}>", "id_column": "meta.id"}
    options["filters"] = [["day", ">=", "2024-01-02"], ["lang", "in", ["en"]]]
    lines = "\n".join(json.dumps(row, default=str) for row in table.to_pylist())
    for path in (file(table_bytes("parquet", table), "a.parquet"), file(lines, "a.jsonl")):
        assert located(train_file=path, **options)[0] == [("<b>", path.name, 2, None)]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "iterable"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_template": "{body}{name}"}, r'no "name" \w+ \(found: key, title.*--text_template'),
        ({"text_template": "{name}{body}"}, r'no "name" .*--text_template'),
        ({"text_template": "{body.__class__}"}, r'no "body.__class__"'),
        ({"text_column": "body", "id_column": "uid"}, r'no "uid" .*--id_column'),
        ({"text_column": "body", "filters": ["rank", ">", 1]}, r'no "rank" .*--filters'),
        ({"text_column": "body", "filters": ["lang", ">", 1]}, r'"lang" .*--filters compares it with a number'),
    ],
)
def test_a_missing_field_or_a_wrong_type_is_named_with_its_place(stored_as, form, options, message):
    with pytest.raises(TokenmillError, match=rf"(line \d|item \d|a\.parquet): {message}"):
        read(**options, **stored_as(form)[0])


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_fields_that_have_no_one_spelling_are_refused(stored_as, form):
    for options in ({"text_template": "{body}{score}"}, {"text_column": "body", "id_column": "good"}):
        with pytest.raises(TokenmillError, match="not text or"):
            read(**options, **stored_as(form)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_template": "plain"}, "names no field"),
        ({"text_template": "{a!r}"}, "only a field's name"),
        ({"text_template": "{a:>999999999}"}, "only a field's name"),
        ({"text_template": "{a[0]}"}, "only a field's name"),
        ({"text_template": "{a"}, "cannot be used"),
        ({"text_template": "{a}", "text_column": "b"}, "not both"),
        ({"filters": "score > 3"}, "not JSON"),
        ({"filters": [["a", "~", 1]]}, "none of the operators"),
        ({"filters": [["a", "in", 1]]}, "needs a list"),
        ({"filters": [["a", "in", [1, "b"]]]}, "only texts"),
        ({"filters": [["a", "==", None]]}, "for null"),
        ({"filters": [1]}, "a list of conditions"),
        ({"epochs": 0}, "above 0"),
    ],
)
def test_arguments_that_are_refused(options, message):
    with pytest.raises(TokenmillError, match=message):
        EncodeArguments(train_file="a", **options)


def test_a_template_and_filters_as_flags_and_in_sources(tmp_path, file, trained):
    path = str(file('{"a": "one", "b": "two", "c": 1}\n{"a": "three", "b": "four", "c": 2}', "a.jsonl"))
    flags = [
        "--text_template",
        r"{a}\n\\n{b}",
        "--filters",
        '[["c", "<", 2]]',
        "--epochs",
        "2.0",
        "--val_fraction",
        "0",
    ]
    places = ["--train_file", path, "--tokenizer_name", str(trained), "--output_dir", str(tmp_path / "flags")]
    assert run_command("encode", flags + places, "test") == 0
    assert decoded(load_tokens(tmp_path / "flags").train, trained) == ["one\n\\ntwo"] * 2
    sources = [{"name": "a", "train_file": path}, {"name": "b", "train_file": path, "text_column": "b"}]
    tokens = encoded(tmp_path / "out", tokenizer_name=trained, sources=sources, text_template="{a}!", val_fraction=0)
    assert sorted(decoded(tokens.train, trained)) == ["four", "one!", "three!", "two"]


def test_plain_text_has_no_fields(file):
    for flag, value in (("text_template", "{a}"), ("filters", ["a", "=", 1]), ("id_column", "a")):
        with pytest.raises(TokenmillError, match=f"--{flag} (would do nothing|cannot apply)"):
            read(file("plain"), **{flag: value})
    with pytest.raises(TokenmillError, match=r"--filters cannot apply to 1 plain text file\(s\), such as .*a\.txt"):
        read([file("plain"), file('{"text":"a","n":1}', "a.jsonl")], filters=["n", "=", 2])


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64()], ids=str)
@pytest.mark.parametrize("condition", [("in", [0.1, 0.7]), ("not in", [0.1]), ("==", 0.1), ("!=", 0.5), (">", 0.1)])
def test_filters_on_floats_keep_what_pyarrow_keeps(file, kind, condition):
    table = pa.table({"text": list("abcde"), "score": pa.array([0.1, 0.5, 0.7, None, float("nan")], kind)})
    pq.write_table(table, path := file(b"", "a.parquet"), row_group_size=1)
    filters = [("score", *condition)]
    assert read(path, filters=filters) == table.filter(pq.filters_to_expression(filters))["text"].to_pylist()


@pytest.mark.parametrize("streaming", [False, True])
def test_the_library_s_csv_loader(located, tmp_path, file, streaming):
    path = file("id,text,score\n007,NA,1\n8,b,\n9,,2\n", "a.csv")
    options = {"data_files": path, "cache_dir": tmp_path / "cache", "streaming": streaming}
    documents, _ = located(dataset_name="csv", filters=["score", ">", 0], id_column="id", **options)
    assert [(text, key) for text, _, _, key in documents] == [("NA", "007")]
