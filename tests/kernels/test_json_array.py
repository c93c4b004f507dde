import json

from hypothesis import given
from hypothesis import strategies as st

from tokenmill.kernels.json_array import ArrayToLines

strings = st.lists(st.sampled_from([*'a"\\[]{},\n é', "b" * 61])).map("".join)
values = st.recursive(
    st.integers() | strings, lambda inner: st.lists(inner) | st.dictionaries(strings, inner), max_leaves=6
)


@given(st.lists(values, max_size=5), st.sampled_from([None, 2]), st.integers(1, 9) | st.integers(60, 999))
def test_each_element_lands_on_a_line_however_the_chunks_fall(elements, indent, size):
    text, array = json.dumps(elements, indent=indent).encode(), ArrayToLines()
    lines = b"".join(array.rewrite(text[at : at + size]) for at in range(0, len(text), size))
    assert [json.loads(line) for line in lines.split(b"\n") if line.strip()] == elements
    assert lines.count(b"\r") == text.count(b"\n")
    assert not array.lacks_closing_bracket
