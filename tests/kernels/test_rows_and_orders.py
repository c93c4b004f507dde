"""The algorithms that take and give plain numbers: best fit, the seeded permutation and the blend."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from limits import set_limits

from tokenmill.corpus.batch import Batch
from tokenmill.encoding import packing
from tokenmill.formats.windows import Blend, permuted
from tokenmill.kernels.ragged import Ragged, offsets_of


@given(st.lists(st.integers(0, 20), max_size=60))
def test_every_document_is_in_one_row_and_no_row_has_room_for_a_later_one(lengths):
    rows = packing.fill_rows(np.array(lengths, np.int64), 20)
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    for number, row in enumerate(rows):
        room = 20 - sum(lengths[each] for each in row)
        assert room >= 0
        assert all(lengths[later] > room for later in itertools.chain(*rows[number + 1 :]))


def batches_of(lengths, cuts):
    ids = Ragged(np.zeros(lengths.sum(), np.uint16), offsets_of(lengths))
    whole = Batch({"ids": ids, "tokens": lengths, "number": np.arange(len(lengths))})
    return (whole.slice(start, stop) for start, stop in itertools.pairwise([0, *cuts, len(lengths)]))


def test_rows_come_a_window_at_a_time_however_the_batches_are_cut(monkeypatch):
    set_limits(monkeypatch, window_tokens=20_000)
    lengths = np.random.default_rng(0).integers(1, 100, 3000)
    results = [list(packing.pack(batches_of(lengths, range(0, 3000, step)), 256)) for step in (7, 1000)]
    first, second = ([(each["number"].tolist(), each["ends_row"].tolist()) for each in result] for result in results)
    assert first == second
    assert sorted(itertools.chain(*(numbers for numbers, _ in first))) == list(range(3000))
    assert max(len(each["ids"].values) for each in results[0]) < 20_100


@pytest.mark.slow
@given(st.integers(1, 300), st.text(max_size=3))
def test_an_order_is_a_permutation(count, key):
    assert sorted(permuted(index, count, key) for index in range(count)) == list(range(count))


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5))
def test_a_blend_takes_each_stream_in_turn_and_in_its_share(weights):
    blend, counts = Blend([(0, weights)]), Counter()
    for position in range(200):
        stream, drawn = blend.locate(position)
        assert drawn == counts[stream]
        counts[stream] += 1
    assert all(abs(counts[i] - 200 * weight / sum(weights)) < len(weights) for i, weight in enumerate(weights))
