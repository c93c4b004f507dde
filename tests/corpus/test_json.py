import json

import pandas
import pytest
from helpers import encoded, read, read_json, read_with_tally, train
from hypothesis import given, settings
from hypothesis import strategies as st
from limits import set_limits

from tokenmill import TokenmillError

LAYOUTS = {
    "lines": lambda records, **how: "".join(json.dumps(record, **how) + "\n" for record in records),
    "crlf": lambda records, **how: "\ufeff" + "\r\n\r\n".join(json.dumps(record, **how) for record in records),
    "array": json.dumps,
    "indented array": lambda records, **how: json.dumps(records, indent=2, **how),
    "indented objects": lambda records, **how: "\n".join(json.dumps(record, indent=2, **how) for record in records),
}
strings = st.text(st.sampled_from('ab "\\/\n\r\t\b\f\0{}[],:é語😀\u2028') | st.characters(codec="utf-8"), max_size=90)
others = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["text", "x"]), inner),
    max_leaves=3,
)
records = st.builds(
    lambda *fields: dict(zip(("a", "text", "z"), fields, strict=True)), others, st.none() | strings, others
)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.lists(records, min_size=1, max_size=8), st.booleans(), st.sampled_from(["a.json", "a.JSONL"]))
def test_every_layout_gives_the_texts(file, small_chunks, layout, rows, ascii_only, name):
    path = file(LAYOUTS[layout](rows, ensure_ascii=ascii_only), name)
    assert read(path) == [row["text"] for row in rows if (row["text"] or "").strip()]


def test_text_is_never_retyped_and_other_keys_do_not_matter(file):
    lines = ['{"text":"007"}', '{"text":"2024-01-01","new":{"x":NaN}}', '{"id":"\\ud83d","text":"null"}']
    assert read(file("\n".join(lines), "a.jsonl")) == ["007", "2024-01-01", "null"]


def test_a_line_over_1_mb_is_read(file):
    assert read(file(json.dumps({"text": "a" * 3_000_000}) + '\n{"text":"b"}', "a.jsonl")) == ["a" * 3_000_000, "b"]


def test_nested_dotted_and_recased_fields(file):
    lines = ['{"meta":{"body":"a"}}', '{"meta.body":"b"}', '{"Meta ":{"BODY":"c"}}', '{"meta":null}']
    assert read(file("\n".join(lines), "a.jsonl"), text_column="meta.body") == ["a", "b", "c"]
    assert read(file('["a", null, "b"]', "a.json")) == ["a", "b"]
    assert read(file('{"a\\"b":"c"}', "a.jsonl"), text_column='a"b') == ["c"]


def test_an_exact_key_wins_over_a_recased_one_in_every_record(file):
    assert read(file('{"Text":"a"}\n{"Text":"no","text":"b"}', "a.jsonl")) == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text":7}', "a number, not text"),
        (b'{"text":["a"]}', "a list, not text"),
        (b'{"content":"a","url":1}', r'no "text" field \(found: content, url\). Pass --text_column content'),
        (b'{"text":"\\ud83d"}', "half of a surrogate pair"),
        (b'{"text":"\\udc00 "}', "half of a surrogate pair"),
        (b'{"text":"caf\xe9"}', "not valid UTF-8.*--text_encoding"),
        (b'{"text":"cut o', "cut off"),
        (b'{"text":"a\\x"}', "not valid JSON"),
        (b'{"text":"a\tb"}', "not valid JSON"),
        (b'{"text":"a"} junk', "not valid JSON"),
        (b"[1]", "a list, not an object"),
        pytest.param(b'{"text":"a","x":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply", id="deep"),
    ],
)
def test_a_bad_record_is_named_or_counted(file, small_chunks, line, message):
    path = file(b'{"text":"good"}\n' * 1203 + line, "a.jsonl")
    with pytest.raises(TokenmillError, match=rf"a\.jsonl, line 1,204: .*{message}.*--on_bad_record skip"):
        read(path)
    documents, tally = read_with_tally(path, on_bad_record="skip")
    assert (documents, tally.skipped_bad_records) == (["good"] * 1203, 1)


def test_errors_in_an_array_name_the_file_s_own_line(file):
    text = json.dumps([{"text": "a"}, {"text": 1}], indent=2)
    with pytest.raises(TokenmillError, match=r"line 5: .*a number"):
        read(file(text, "a.json"))
    for cut in ('[{"text":"a"},', '[{"text":"a"}', '[{"text":"a"},{"te'):
        with pytest.raises(TokenmillError, match="cut off"):
            read(file(cut, "a.json"))


def test_skips_are_in_the_log_and_in_both_manifests(tmp_path, file, caplog):
    path = file('{"text":"a a a"}\n{"text":null}\n{"text":" "}\nbroken\n', "a.jsonl")
    options = {"train_file": [path, file("", "empty.jsonl")], "on_bad_record": "skip"}
    train(tmp_path / "out", **options)
    skipped = {"empty_documents": 2, "bad_records": 1, "binary_files": 0, "empty_files": 1}
    assert read_json(tmp_path / "out/training.json")["sources"]["default"]["skipped"] == skipped
    assert encoded(tmp_path / "out", **options).meta["sources"]["default"]["skipped"] == skipped
    assert caplog.text.count(f"skipped 1 bad record(s). The first: {path}, line 4") == 2
    with pytest.raises(TokenmillError, match="has no documents: all 4 records are bad"):
        train(tmp_path / "none", text_column="body", **options)


@settings(max_examples=60)
@given(st.lists(records, max_size=5), others, st.sampled_from([None, 2]), st.integers(1, 40), st.integers(1, 2))
def test_json_field_finds_the_list_however_the_chunks_fall(file, rows, other, indent, chunk_bytes, pages):
    wrapper = {"data": other, "é": {"x": [{"data": [{"text": "no"}]}], "data": rows, "after": other}, "z": '"é":{'}
    path = file((json.dumps(wrapper, indent=indent) + "\n") * pages, "a.json")
    with pytest.MonkeyPatch.context() as patch:
        set_limits(patch, batch_bytes=chunk_bytes)
        assert read(path, json_field="é.data") == [row["text"] for row in rows if (row["text"] or "").strip()] * pages


def test_json_field_names_lines_and_keys_and_sees_a_cut(file):
    text = json.dumps({"version": 1, "rows": [{"text": "a"}, {"text": 1}], "end": "here"}, indent=2)
    with pytest.raises(TokenmillError, match=r"line 7: .*a number"):
        read(file(text, "a.json"), json_field="rows")
    with pytest.raises(TokenmillError, match=r'no list under "data" \(found: rows\)'):
        read(file(text, "a.json"), json_field="data", on_bad_record="skip")
    for end in range(1, len(text)):
        with pytest.raises(TokenmillError, match="cut off"):
            read(file(text[:end], "a.json"), json_field="rows", on_bad_record="skip")


def test_a_wrapped_list_may_be_larger_than_a_document(file, monkeypatch):
    set_limits(monkeypatch, max_document_bytes=1000)
    path = file(json.dumps({"data": [{"text": "a"}] * 500}), "a.json")
    assert read(path, json_field="data") == ["a"] * 500
    with pytest.raises(TokenmillError, match="--json_field"):
        read(path)


FRAME = pandas.DataFrame({"id": [1, 2], "text": ["a", "b"]})
PANDAS = 'as pandas writes it.*orient="records"'


@pytest.mark.parametrize("on_bad_record", ["error", "skip"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"data": [{"text": "a"}]}, "Pass --json_field data"),
        ({"result": {"hits": [{"text": "a"}]}}, "Pass --json_field result.hits"),
        ({"data": [{"body": "a"}]}, "Pass --json_field data, and --text_column with one of: body"),
        (FRAME.to_dict("list"), "Pass --json_field text"),
        (json.loads(FRAME.to_json()), PANDAS),
        (FRAME.set_axis(["x", "y"]).to_dict(), PANDAS),
        (json.loads(FRAME.to_json(orient="index")), PANDAS),
        (json.loads(FRAME.to_json(orient="split")), PANDAS),
        (json.loads(FRAME.to_json(orient="table")), "Pass --json_field data"),
        (json.loads(FRAME["text"].to_json()), PANDAS),
    ],
)
def test_other_layouts_are_named_and_never_skipped_whole(file, value, message, indent, on_bad_record):
    with pytest.raises(TokenmillError, match=message):
        read(file(json.dumps(value, indent=indent) + "\n", "a.json"), on_bad_record=on_bad_record)


def test_one_line_that_looks_like_a_wrapper_is_only_a_bad_record(file):
    path = file('{"replies":[{"text":"no"}]}\n{"text":"a"}\n', "a.jsonl")
    documents, tally = read_with_tally(path, on_bad_record="skip")
    assert (documents, tally.skipped_bad_records) == (["a"], 1)


@pytest.mark.parametrize("line_end", ["", "\n"])
@pytest.mark.parametrize(
    "fault", ['{"text":"open},', '{"text":"a"b"},', '{"text":"b",', '{"text":"b"}', '{"text":["b"},', '"open,']
)
def test_a_skip_in_an_array_never_takes_good_records(file, fault, line_end):
    parts = ['[{"text":"a"},', fault, '{"text":"c"},', '{"text":"d"}]']
    try:
        documents = read(file(line_end.join(parts), "a.json"), on_bad_record="skip")
    except TokenmillError as error:
        assert "cannot be told apart" in str(error)
    else:
        assert documents == ["a", "b", "c", "d"]


def test_a_bad_element_with_its_brackets_in_place_is_skipped_alone(file):
    assert read(file('[{"text":"a"},{"text":b},{"text":"c"}]', "a.json"), on_bad_record="skip") == ["a", "c"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["", "\n"])
def test_joined_files_read_as_the_separate_ones(file, layout, bom, line_end):
    parts = [bom + LAYOUTS[layout]([{"text": text}] * 2).lstrip("\ufeff").rstrip() + line_end for text in "ab"]
    assert read(file("".join(parts), "a.json")) == ["a", "a", "b", "b"]


def test_an_array_joined_to_lines_is_not_skipped_as_one_record(file):
    with pytest.raises(TokenmillError, match="line 2: this is an array of records"):
        read(file('{"text":"a"}\n[{"text":"b"},{"text":"c"}]', "a.jsonl"), on_bad_record="skip")
