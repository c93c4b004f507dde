"""Every Unicode scalar value, in contexts that tell all its classes apart."""

import itertools
import json

import numpy as np
import pytest
from helpers import PIPELINES, pipeline_id, ragged
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from tokenmill import TrainArguments
from tokenmill.arguments.new_tokenizer import resolve_vocabulary
from tokenmill.kernels.split import split_words
from tokenmill.tokenizer.recognise import recognise
from tokenmill.tokenizer.steps import Normalize, PreTokenizer
from tokenmill.training.building import untrained_tokenizer

pytestmark = pytest.mark.slow
SCALARS = [chr(code) for code in range(0x110000) if not 0xD800 <= code <= 0xDFFF]


def in_context(template):
    return ["".join(template.replace("_", char) for char in SCALARS[i : i + 256]) for i in range(0, len(SCALARS), 256)]


@pytest.mark.parametrize("options", PIPELINES[:6], ids=pipeline_id)
def test_splitting(options):
    tokenizer = untrained_tokenizer(resolve_vocabulary(TrainArguments(train_file="unread", **options)))
    splitter = recognise(json.loads(tokenizer.to_str())).steps[0].splitter
    # One token for each word gives the reference's word boundaries, on all cores.
    reference = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    reference.pre_tokenizer = tokenizer.pre_tokenizer
    documents = in_context("a_A_1 _'_e")
    for start in range(0, len(documents), 256):
        batch = documents[start : start + 256]
        words, firsts = split_words(ragged(batch), splitter)
        chars_before = np.concatenate(([0], np.cumsum(words.values & 0xC0 != 0x80)))[words.offsets]
        for encoding, (first, last) in zip(reference.encode_batch(batch), itertools.pairwise(firsts), strict=True):
            assert (chars_before[first:last] - chars_before[first]).tolist() == [at for at, _ in encoding.offsets]


@pytest.mark.parametrize("form", ["NFC", "NFKC", "NFD", "NFKD"])
def test_normalizing(form):
    reference = getattr(normalizers, form)()
    documents = in_context("_\ne_\u0323\n")
    assert PreTokenizer((Normalize(form),)).words(ragged(documents)).to_strings() == [
        reference.normalize_str(text) for text in documents
    ]


def test_the_byte_alphabet_is_the_reference_s():
    from tokenmill.tokenizer.files import BYTE_OF

    assert list(BYTE_OF) == sorted(pre_tokenizers.ByteLevel.alphabet())
