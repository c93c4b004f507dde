import json

from helpers import texts
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.kernels.json_lines import extract_field

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
keys = st.sampled_from(["text", "tex", "texts", "", "é"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=6)


@st.composite
def lines(draw):
    record = draw(st.dictionaries(keys, values, max_size=3)) | {"text": draw(texts) * draw(st.sampled_from([1, 9]))}
    separators = draw(st.sampled_from([(",", ":"), (" ,\t", " : ")]))
    return json.dumps(record, ensure_ascii=draw(st.booleans()), separators=separators).encode()


@given(st.lists(lines(), max_size=4), st.sampled_from([b"\n", b"\r\n", b"\n \n"]), st.booleans())
def test_ordinary_lines_give_what_json_gives(records, line_end, ends_the_last):
    block = line_end.join(records) + line_end * ends_the_last
    found, _, newlines = extract_field(block, b"text")
    assert (found.to_strings(), newlines) == ([json.loads(line)["text"] for line in records], block.count(b"\n"))


@settings(max_examples=60)
@given(lines(), st.randoms(use_true_random=True))
def test_a_damaged_line_is_never_read_otherwise_than_json_reads_it(line, rng):
    debris = [
        *(bytes([byte]) for byte in b'"\\{}[],:0-.eEu \n\r\x00\xff\xc3'),
        b"",
        b"\\ud83d",
        b"\\udc00",
        b'"text":"",',
    ]
    for _ in range(300):
        at = rng.randrange(len(line) + 1)
        damaged = line[:at] + rng.choice(debris) + line[at + rng.choice([0, 0, 1, 1, 2, 999]) :]
        if (found := extract_field(damaged, b"text")) is not None:
            records = [part.decode() for part in damaged.splitlines() if part.strip()]
            assert found[0].to_strings() == [json.loads(record)["text"] for record in records]
