import functools
import itertools
import json

import numpy as np
import pytest
from helpers import ASCII_PIECES, OTHER_PIECES, PIPELINES, pipeline_id, ragged, texts
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import TrainArguments
from tokenmill.arguments.new_tokenizer import resolve_vocabulary
from tokenmill.kernels.chars import blank_rows
from tokenmill.kernels.ragged import Ragged
from tokenmill.kernels.split import split_words
from tokenmill.kernels.utf8 import invalid_rows
from tokenmill.tokenizer.files import to_bytes
from tokenmill.tokenizer.patterns import GPT2_PATTERN, cl100k_pattern
from tokenmill.tokenizer.recognise import recognise
from tokenmill.training.building import untrained_tokenizer

RESPELLED = [{"split_pattern": cl100k_pattern(digits)} for digits in (r"\p{N}", r"\p{N}{1,2}")]
RESPELLED += [{"superword_fraction": 0.2, **options} for options in PIPELINES[:4]]
RESPELLED += [{"split_pattern": GPT2_PATTERN, "individual_digits": digits} for digits in (False, True)]


@functools.cache
def build(**options):
    tokenizer = untrained_tokenizer(resolve_vocabulary(TrainArguments(train_file="unread", **options)))
    return tokenizer, recognise(json.loads(tokenizer.to_str()))


def native_words(documents, options):
    words, firsts, *_ = build(**options)[1].apply(ragged(documents))
    words = words.to_bytes()
    return [words[firsts[i] : firsts[i + 1]] for i in range(len(documents))]


def reference_words(text, options):
    tokenizer = build(**options)[0]
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    return [to_bytes(word) for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


def test_an_example_to_check_by_eye():
    assert native_words(["It's  1234 cats!\n"], {}) == [[b"It", b"'s", b" ", b" 1234", b" cats", b"!", b"\n"]]


@pytest.mark.parametrize("options", PIPELINES + RESPELLED, ids=lambda options: pipeline_id(options)[:40])
@given(documents=st.lists(texts, max_size=6))
def test_words_equal_the_reference(options, documents):
    assert native_words(documents, options) == [reference_words(text, options) for text in documents]


@pytest.mark.slow
@pytest.mark.parametrize("options", PIPELINES[:6] + RESPELLED, ids=lambda options: pipeline_id(options)[:40])
@given(rng=st.randoms(use_true_random=True))
def test_long_texts_with_runs_equal_the_reference(options, rng):
    """Vector code works in blocks, so runs and contractions must fall across every block edge."""
    pieces = rng.sample(ASCII_PIECES, rng.randint(2, 12)) + rng.sample(OTHER_PIECES, rng.choice([0, 0, 1, 4]))
    documents = [
        "".join(rng.choice(pieces) * rng.choice([1] * 20 + [2, 3, 70]) for _ in range(rng.randrange(200)))
        for _ in range(3)
    ]
    assert native_words(documents, options) == [reference_words(text, options) for text in documents]


@pytest.mark.parametrize("options", PIPELINES[:6] + RESPELLED, ids=lambda options: pipeline_id(options)[:40])
def test_the_vector_path_equals_the_scalar_definition(options):
    """Every text of four pieces, each alone and then all in a row, so that they meet every window edge."""
    pieces = [*"asS1' \n\t/.", "  ", "ll", *"éÉſ語\u0301४\xa0😀"]
    documents = ["".join(four) for four in itertools.product(pieces, repeat=4)]
    common = [text for text in documents if not {"४", "\xa0"} & set(text)]
    batch, splitter = ragged([*documents, "".join(documents), "".join(common)]), build(**options)[1].steps[0].splitter
    (fast, fast_firsts), (slow, slow_firsts) = (split_words(batch, splitter, vectorized=on) for on in (True, False))
    assert np.array_equal(fast.offsets, slow.offsets)
    assert np.array_equal(fast_firsts, slow_firsts)


@given(st.lists(st.text(" \t\n\x1c\x1f\x85\xa0\u2003\u3000\u200ba語", max_size=4)))
def test_blank_is_what_strip_empties(documents):
    assert blank_rows(ragged(documents)).tolist() == [not text.strip() for text in documents]


@given(
    st.lists(
        st.lists(st.sampled_from(b"a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xdf\xe0\xe1\xed\xef\xf0\xf4\xf5"), max_size=5)
    )
)
def test_utf8_check_agrees_with_python(rows):
    rows = [padding + bytes(row) for row in rows for padding in (b"", "é語😀".encode())]
    rows += [b"a" * before + row + b"a" * 64 for row in rows for before in range(50, 65)]  # across a window's edge
    expected = [row.decode(errors="ignore").encode() != row for row in rows]
    assert invalid_rows(Ragged.from_bytes(rows)).tolist() == expected
    valid_together = [b"a", b"\xc3", b"", b"\xa9b", b"c", b"\xc3\xa9"]
    assert invalid_rows(Ragged.from_bytes(valid_together)).tolist() == [False, True, False, True, False, False]
