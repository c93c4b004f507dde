import functools
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ASCII_PIECES, OTHER_PIECES, PIPELINES, pipeline_id, ragged, reference_ids, texts
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

import tokenmill
from tokenmill import TrainArguments
from tokenmill.arguments.new_tokenizer import resolve_vocabulary
from tokenmill.kernels.bpe import new_model
from tokenmill.kernels.encode import WordEncoder
from tokenmill.kernels.ragged import Ragged
from tokenmill.tokenizer import model as bpe
from tokenmill.tokenizer.files import NotNativeError
from tokenmill.tokenizer.recognise import recognise
from tokenmill.training.building import untrained_tokenizer


def plain_encode(word, merges):
    """The definition: apply the lowest-ranked merge that fits, at its leftmost place, until none does."""
    ids = list(word)
    while fitting := [(merges.index(pair), at) for at, pair in enumerate(itertools.pairwise(ids)) if pair in merges]:
        rank, at = min(fitting)
        ids[at : at + 2] = [256 + rank]
    return ids


@given(st.randoms(use_true_random=True))
def test_words_equal_the_definition_with_a_cache_that_keeps_filling(rng):
    known, merges = list(b"ab\0"), []
    for _ in range(rng.randrange(25)):
        if (pair := (rng.choice(known), rng.choice(known))) not in merges:
            known.append(256 + len(merges))
            merges.append(pair)
    words = [
        bytes(rng.choices(b"aab\0", k=rng.choice([1, 2, 3, 7, 8, 9, 15, 16, 17, 30, 31, 32, 62]))) for _ in range(30)
    ]
    words = [*rng.choices(words, k=60), b"ab" * rng.choice([1] * 20 + [511, 512])]
    model = new_model(np.arange(256), np.array([(*pair, 256 + i) for i, pair in enumerate(merges)], int).reshape(-1, 3))
    dtype = np.dtype(rng.choice([np.uint16, np.uint32]))
    ids = WordEncoder(model, dtype, slot_bits=3).encode(Ragged.from_bytes(words), np.arange(len(words) + 1))
    assert [ids[i].tolist() for i in range(len(words))] == [plain_encode(word, merges) for word in words]


@functools.cache
def trained_json(**options):
    rng = random.Random(0)
    tokenizer = untrained_tokenizer(resolve_vocabulary(TrainArguments(train_file="unread", **options)))
    sample = ["".join(rng.choices(ASCII_PIECES + OTHER_PIECES, k=40)) for _ in range(300)]
    tokenizer.train_from_iterator(sample, vocab_size=700, special_tokens=["<s>"], show_progress=False)
    return tokenizer.to_str()


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(bpe, "WordEncoder", lambda *args, slot_bits: WordEncoder(*args, slot_bits=6))


def assert_same_ids(reference, documents, parse_special_tokens):
    reference.encode_special_tokens = not parse_special_tokens
    config = json.loads(reference.to_str())
    pieces = recognise(config, parse_special_tokens=parse_special_tokens).apply(ragged(documents))
    ids = pieces.join(bpe.BPE(config["model"], np.dtype("u2")).encode(pieces.texts, pieces.first_pieces))
    expected = [reference.encode(text, add_special_tokens=False).ids for text in documents]
    assert [ids[i].tolist() for i in range(len(ids))] == expected


@pytest.mark.parametrize("options", PIPELINES, ids=pipeline_id)
@settings(max_examples=60)
@given(documents=st.lists(texts | st.just("a<s> b" + "a" * 99), max_size=6), parse=st.booleans())
def test_ids_equal_the_reference(options, documents, parse):
    assert_same_ids(Tokenizer.from_str(trained_json(**options)), documents, parse)


added_tokens = st.builds(
    AddedToken,
    st.sampled_from(["<a>", "<a", "a>", "  ", "   ", "é!", "e\u0301!", "<b> ", "\n"]),
    lstrip=st.booleans(),
    rstrip=st.just(False) | st.booleans(),
    normalized=st.booleans(),
    special=st.booleans(),
)
around_added = st.lists(st.sampled_from(["<a>", "<", "a", ">", " ", "\u3000", "é", "e\u0301", "!", "<b>", "\n"]))


@settings(max_examples=300)
@given(
    options=st.sampled_from([{}, {"normalizer": "nfc"}, {"add_prefix_space": True}]),
    tokens=st.lists(added_tokens, max_size=4, unique_by=lambda token: token.content),
    documents=st.lists(around_added.map("".join), max_size=4),
    parse=st.booleans(),
)
def test_added_tokens_equal_the_reference(options, tokens, documents, parse):
    reference = Tokenizer.from_str(trained_json(**options))
    reference.add_tokens(tokens)
    try:
        assert_same_ids(Tokenizer.from_str(reference.to_str()), documents, parse)
    except NotNativeError:
        reject()


@settings(max_examples=40)
@given(st.lists(texts, max_size=6))
def test_ignore_merges_and_missing_bytes_equal_the_reference(documents):
    config = json.loads(trained_json())
    model = config["model"]
    model["ignore_merges"] = True
    model["merges"] = [pair for pair in model["merges"][::2] if "t" not in pair]
    del model["vocab"]["t"]
    assert_same_ids(Tokenizer.from_str(json.dumps(config)), documents, False)


def test_many_threads_share_a_few_caches(trained, documents, monkeypatch):
    made, make = [], bpe.WordEncoder
    monkeypatch.setattr(bpe, "WordEncoder", lambda *args, **named: made.append(1) or make(*args, **named))
    tokenizer, expected = (
        tokenmill.Tokenizer.from_pretrained(trained),
        reference_ids(trained / "tokenizer.json", documents),
    )
    for _ in range(3):
        with ThreadPoolExecutor(32) as pool:
            assert list(pool.map(lambda text: tokenizer.encode_batch([text])[0].as_py(), documents)) == expected
    assert 1 <= len(made) <= bpe.usable_cores()


def test_a_key_that_a_later_library_adds_is_not_native(trained):

    config = json.loads((trained / "tokenizer.json").read_bytes())
    config["model"]["novelty"] = 1
    with pytest.raises(NotNativeError, match="novelty"):
        recognise(config)
