"""The overlap kernel against its definition in plain Python."""

import itertools
import unicodedata

from helpers import ragged
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.kernels.overlap import OverlapIndex, hash_words

PIECES = ["a ", "a ", "A, ", "b\n", "b ", "ß-", "SS ", "1", "語", "言", "ก", "\u0e34", "é", "\u0301", "_", "𠀀", "😀"]
texts = st.lists(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), min_size=1, max_size=6)


def words_of(text):
    words = []
    is_open = is_alone = False
    for character in text:
        category = unicodedata.category(character)[0]
        stands_alone = category == "L" and unicodedata.name(character).startswith(("CJK", "THAI"))
        if is_open and (category == "M" or (category in "LN" and not (is_alone or stands_alone))):
            words[-1] += character.casefold()
        elif is_open := category in "LNM":
            words.append(character.casefold())
            is_alone = stands_alone
    return words


def overlaps(text, item, length):
    ours, theirs = words_of(text), words_of(item)
    size = min(length, len(theirs))
    runs = [{tuple(each[at : at + size]) for at in range(len(each) - size + 1)} for each in (ours, theirs)]
    return size >= min(length, 6) and not runs[0].isdisjoint(runs[1])


@given(texts)
def test_equal_words_and_no_others_get_equal_hashes(strings):
    hashed = hash_words(ragged(strings))
    words = [word for text in strings for word in [*words_of(text), ""]]
    pairs = set(zip(words, hashed.values.tolist(), strict=True))
    assert len(pairs) == len(dict(pairs)) == len(set(hashed.values.tolist()))


@given(texts, texts, st.integers(2, 14), st.data())
def test_a_text_is_found_if_it_shares_enough_words_in_a_row(strings, items, length, data):
    start, stop = (data.draw(st.integers(0, 12)) for _ in range(2))
    strings = [*strings, *(f"{strings[0]} {item[start : len(item) - stop].upper()} {strings[-1]}" for item in items)]
    indexed = hash_words(ragged(items))
    found = OverlapIndex(indexed.values, length).find(ragged(strings))
    for text, place in zip(strings, found.tolist(), strict=True):
        assert (place >= 0) == any(overlaps(text, item, length) for item in items)
        assert place < 0 or overlaps(text, items[indexed.offsets.searchsorted(place, "right") - 1], length)


def test_every_place_in_a_long_item_is_covered():
    item = [f"w{number}" for number in range(60)]
    index = OverlapIndex(hash_words(ragged([" ".join(item)])).values, 13)
    for start, size in itertools.product(range(48), (12, 13)):
        assert index.find(ragged([" ".join(["x", *item[start : start + size], "y"])])) == (start if size == 13 else -1)
