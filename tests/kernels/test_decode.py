import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.kernels.decode import Spellings
from tokenmill.kernels.ragged import Ragged

TOKENS = [b"", b"a", b"b", b"\0", b"ab", b"a" * 8, b"a" * 9, b"ab" * 9]
rows = st.lists(st.integers(0, len(TOKENS) - 1), max_size=6)


def spelled(ids):
    return b"".join(TOKENS[i] for i in ids)


@given(st.lists(st.tuples(rows, st.none() | rows), max_size=5))
def test_ids_spell_a_text_only_if_their_bytes_join_to_it(cases):
    texts = [spelled(ids if other is None else other) for ids, other in cases]
    values = np.array([i for ids, _ in cases for i in ids], np.uint16)
    ids = Ragged(values, np.cumsum([0, *(len(ids) for ids, _ in cases)]))
    same = Spellings(TOKENS).spell(ids, Ragged.from_bytes(texts))
    assert same.tolist() == [spelled(ids) == text for (ids, _), text in zip(cases, texts, strict=True)]


def test_an_id_outside_the_vocabulary_spells_nothing():
    ids = Ragged(np.array([len(TOKENS)], np.uint16), np.array([0, 1]))
    assert not Spellings(TOKENS).spell(ids, Ragged.from_bytes([b""]))[0]
