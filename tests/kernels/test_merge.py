import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
from helpers import PIPELINES, pipeline_id, ragged, texts
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers, trainers

from tokenmill import TrainArguments
from tokenmill.arguments.new_tokenizer import resolve_vocabulary
from tokenmill.kernels import merge
from tokenmill.kernels.count import WordCounter, WordCounts
from tokenmill.kernels.pair_index import lay_out
from tokenmill.kernels.ragged import Ragged
from tokenmill.tokenizer.recognise import recognise
from tokenmill.training.building import untrained_tokenizer
from tokenmill.training.merging import merge_words, spell_words


def plain_bpe(counts, how_many):
    """The definition: the commonest pair wins, the smallest on a tie, and is replaced from the left."""
    words, merges = {tuple(word): count for word, count in counts.items()}, []
    while len(merges) < how_many:
        pairs = Counter()
        for word, count in words.items():
            for pair in itertools.pairwise(word):
                pairs[pair] += count
        if not pairs:
            break
        merges.append(min(pairs, key=lambda pair: (-pairs[pair], pair)))
        old, new = "".join(map(chr, merges[-1])), chr(255 + len(merges))
        words = {tuple(map(ord, "".join(map(chr, word)).replace(old, new))): count for word, count in words.items()}
    return merges


def kernel_bpe(counts, how_many, threads=1):
    counted = WordCounts(Ragged.from_bytes(list(counts)), np.array(list(counts.values()), np.int64))
    words = lay_out(counted, np.arange(256), 256 + how_many, threads)
    return [tuple(pair) for pair in merge.learn_merges(words, 1, 2**40, threads=threads)]


def test_an_example_to_check_by_eye():
    a, b, c = b"abc"
    assert kernel_bpe({b"aaab": 2, b"bc": 3}, 9) == [(a, a), (b, c), (a, b), (256, 258)]


def test_a_pair_counted_three_billion_times_merges_first():
    counter = WordCounter()
    for _ in range(3):
        counter.update(WordCounts(Ragged.from_bytes([b"zz", b"ab"]), np.array([10**9, 5])))
    words, counts = counter.export()
    assert kernel_bpe(dict(zip(words.to_bytes(), counts, strict=True)), 2) == [tuple(b"zz"), tuple(b"ab")]
    assert counts.max() == 3 * 10**9


word_counts = st.dictionaries(st.text("aabc", min_size=1, max_size=30).map(str.encode), st.integers(1, 4), max_size=20)


@given(word_counts, st.integers(0, 80), st.integers(1, 4))
def test_merges_equal_the_definition(counts, how_many, threads):
    assert kernel_bpe(counts, how_many, threads) == plain_bpe(counts, how_many)


def test_dropping_too_many_pairs_costs_a_second_reading_but_no_exactness(monkeypatch):
    rng = random.Random(0)
    counts = {bytes(rng.choices(b"abcdef", k=rng.randint(2, 12))): rng.randint(1, 50) for _ in range(300)}
    readings, index_pairs, prune = [], merge.index_pairs, merge.prune
    monkeypatch.setattr(merge, "index_pairs", lambda *args: readings.append(1) or index_pairs(*args))
    monkeypatch.setattr(merge, "prune", lambda index, keep, spare: prune(index, 3, spare))
    assert kernel_bpe(counts, 150) == plain_bpe(counts, 150)
    assert len(readings) > 1


@given(st.lists(st.lists(st.text("ab\0", max_size=40).map(str.encode).filter(len)), max_size=4))
def test_counts_equal_a_counter_through_growth(batches):
    counter, total = WordCounter(slot_bits=2), WordCounter(slot_bits=2)
    for batch in batches:
        counter.add(Ragged.from_bytes(batch))
    total.update(counter.export())
    total.update(counter.export())
    words, counts = total.export()
    assert dict(zip(words.to_bytes(), counts, strict=True)) == Counter(2 * list(itertools.chain(*batches)))


def test_long_words_with_one_hash_stay_apart():
    # 300,000 words under a 32-bit hash hold about ten collisions.
    rng, counter = random.Random(0), WordCounter()
    counter.add(Ragged.from_bytes([rng.randbytes(24) for _ in range(300_000)]))
    assert len(counter) == 300_000


@pytest.mark.parametrize("options", PIPELINES, ids=pipeline_id)
@settings(max_examples=60)
@given(
    documents=st.lists(texts | st.text("ab ", max_size=60), min_size=1, max_size=8),
    vocab_size=st.integers(257, 400),
    min_frequency=st.integers(0, 3),
    longest=st.none() | st.integers(2, 6),
)
def test_merges_equal_the_reference(options, documents, vocab_size, min_frequency, longest):
    limits = {"vocab_size": vocab_size, "min_frequency": min_frequency}
    given_arguments = {"special_tokens": ["<|eos|>"], "num_reserved_tokens": 0, "max_token_length": longest}
    vocabulary = resolve_vocabulary(TrainArguments(train_file="unread", **limits, **given_arguments, **options))
    reference = untrained_tokenizer(vocabulary)._tokenizer
    pipeline, counter = recognise(json.loads(reference.to_str())), WordCounter(slot_bits=4)
    counter.add(pipeline.words(ragged(documents)))
    trainer = trainers.BpeTrainer(
        **limits,
        special_tokens=["<|eos|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=longest + 1 if longest else 10**9,
        show_progress=False,
    )
    reference.train_from_iterator(documents, trainer)
    merges = merge_words(spell_words(counter.export(), vocabulary), min_frequency, vocabulary, False)
    assert list(map(list, merges)) == json.loads(reference.to_str())["model"]["merges"]
