import json

import pytest
from helpers import encoded, read, read_json, read_with_tally, train
from hypothesis import given
from hypothesis import strategies as st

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


@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.lists(records, min_size=1, max_size=8), st.booleans(), st.sampled_from(["a.json", "a.JSONL"]))
def test_every_layout_gives_the_texts(file, small_units, layout, rows, ascii_only, name):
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
def test_a_bad_record_is_named_or_counted(file, small_units, line, message):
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
