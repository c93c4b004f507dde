"""Generated tokenizers, with any steps in any order, give the reference's ids."""

import json

import pytest
import tokenizers
from helpers import ragged
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

import tokenmill
from tokenmill.tokenizer import model as bpe
from tokenmill.tokenizer.backend import Backend
from tokenmill.tokenizer.files import FALLBACK_TOKENS, TokenizerFiles
from tokenmill.tokenizer.patterns import GPT2_PATTERN, cl100k_pattern, o200k_pattern

BEHAVIORS = ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
PARTS = [*"aaabbe   12.,'\n", *"é語▁²४😀ﬁ\u0301", "  ", "<a>", "ab", "'s", "<0x61>", "<u>"]
REGEXES = [r"\s+", r"\p{L}+", r" ?\w+|\s", r"\A +| +\z", " {2,}", r"\A▁", "[0-9]{2}", r"(?<=a).", "Ġ?[a-zÃ]+", "."]
COMMON = [GPT2_PATTERN, cl100k_pattern(), o200k_pattern(r"\p{N}", contractions=False)]


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    make = bpe.WordEncoder
    monkeypatch.setattr(bpe, "WordEncoder", lambda *args, slot_bits: make(*args, slot_bits=6))


def random_pattern(rng, more=()):
    return Regex(rng.choice([*REGEXES, *more])) if rng.random() < 0.6 else rng.choice([" ", "▁", "ab", ".", "é", "a"])


def random_normalizer(rng):
    return rng.choice(
        [
            normalizers.Prepend(rng.choice(["▁", " ", "ab"])),
            normalizers.Replace(" ", "▁"),
            normalizers.Replace(random_pattern(rng), rng.choice(["", " ", "▁▁", "語語語"])),
            getattr(normalizers, rng.choice(["NFC", "NFKC", "NFD"]))(),
        ]
    )


def random_split(rng):
    return rng.choice(
        [
            pre_tokenizers.Split(random_pattern(rng, [r"\b"]), rng.choice(BEHAVIORS), rng.random() < 0.3),
            pre_tokenizers.Split(
                Regex(rng.choice(COMMON)), rng.choice(["isolated"] * 4 + BEHAVIORS), rng.random() < 0.3
            ),
            pre_tokenizers.Digits(rng.random() < 0.5),
            pre_tokenizers.Punctuation(rng.choice(BEHAVIORS)),
            pre_tokenizers.Metaspace(rng.choice("▁▁▁a"), rng.choice(["always", "first", "never"]), rng.random() < 0.5),
            pre_tokenizers.ByteLevel(add_prefix_space=rng.random() < 0.3, use_regex=rng.random() < 0.5),
        ]
    )


def random_model(rng, words):
    """Merges that occur in `words`, over an alphabet that may have holes."""
    kept = rng.choice([1, 1, 0.8])
    alphabet = sorted({*"".join(words), *pre_tokenizers.ByteLevel.alphabet()})
    tokens = ["<u>", *(char for char in alphabet if rng.random() < kept)]
    kept = rng.choice([1, 1, 0.9, 0])
    tokens += [token for token in FALLBACK_TOKENS if rng.random() < kept]
    spelled = [list(word) for word in words]
    merges = [("<u>", "<u>")] * (rng.random() < 0.05)
    tokens += ["<u><u>"]
    for word in rng.choices(spelled, k=60) if spelled else ():
        at = rng.randrange(len(word))
        pair = tuple(word[at : at + 2])
        if len(pair) == 2 and set(pair) <= set(tokens):
            word[at : at + 2] = ["".join(pair)]
            merges.append(pair)
            tokens.append("".join(pair))
    if rng.random() < 0.2:
        rng.shuffle(merges)
    tokens += rng.choices([word[:3] for word in words], k=5) if words else []  # which no merge may make
    options = {name: rng.random() < 0.5 for name in ("fuse_unk", "byte_fallback", "ignore_merges")}
    options |= {"unk_token": "<u>"} if rng.random() < 0.6 else {}
    return models.BPE({token: number for number, token in enumerate(dict.fromkeys(tokens))}, merges, **options)


def check_random_pipeline(rng, split_counts):
    """Returns whether it ran natively."""
    texts = ["".join(rng.choices(PARTS, k=rng.choice([0, 1, 2, 5, 30]))) for _ in range(25)]
    normalizer = normalizers.Sequence([random_normalizer(rng) for _ in range(rng.choice([0, 0, 1, 2]))])
    splits = pre_tokenizers.Sequence([random_split(rng) for _ in range(rng.choice(split_counts))])
    words = [word for text in texts for word, _ in splits.pre_tokenize_str(normalizer.normalize_str(text))]
    reference = tokenizers.Tokenizer(random_model(rng, list(filter(None, words))))
    reference.normalizer = normalizer
    reference.pre_tokenizer = splits
    for content in rng.sample(["<a>", "ab", "é", " 1"], rng.choice([0, 0, 1, 2])):
        flags = {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "normalized")}
        reference.add_tokens([AddedToken(content, **flags)])
    serialized = reference.to_str()
    tokenizer = Backend(TokenizerFiles("generated", None, {"tokenizer.json": serialized.encode()}))
    if tokenizer.pre_tokenizer is None:
        return False
    ids = tokenizer.encode_documents(ragged(texts))
    described = {key: json.loads(serialized)[key] for key in ("added_tokens", "normalizer", "pre_tokenizer")}
    public = tokenmill.Tokenizer(tokenizer)
    for row, text in enumerate(texts):
        assert ids[row].tolist() == public.encode(text) == reference.encode(text).ids, (text, described)
    surprises = tokenizer.count_surprises(ragged(texts), ids)
    assert not (tokenizer.lossless and (surprises["bytes_without_token"] or surprises["unknown_tokens"]))
    return True


@pytest.mark.slow
@pytest.mark.parametrize("split_counts", [[0, 1, 2, 3, 4], [0, 1, 1]], ids=["any", "often one for single calls"])
@settings(max_examples=300)
@given(rng=st.randoms(use_true_random=True))
def test_generated_pipelines_give_the_reference_s_ids(split_counts, rng):
    if not check_random_pipeline(rng, split_counts):
        reject()
