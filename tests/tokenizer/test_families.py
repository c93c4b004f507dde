"""Every family in use runs natively, with the reference's ids."""

import random

import pytest
import tokenizers
from helpers import ASCII_PIECES, OTHER_PIECES, edge_cases, encoded, random_texts

from benchmarks.real_tokenizers import FAMILIES, config_of, write_tokenizer
from tokenmill import Tokenizer

pytestmark = pytest.mark.slow
AWKWARD = [*ASCII_PIECES, *OTHER_PIECES, *"▁▁漢字かナ。，…।²¹¼$+|(", "1234567", "<0x41>", "<s>", " the", "\r\n"]


def awkward_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(AWKWARD, k=rng.choice([1, 2, 3, 8, 40]))) for _ in range(count)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_reference_s_ids(tmp_path, documents, family):
    path = write_tokenizer(config_of(family), tmp_path / "family.json")
    reference = tokenizers.Tokenizer.from_file(str(path))
    texts = [*documents, *edge_cases(["<s>", "<|eot_id|>", "<think>"]), *random_texts(0), *awkward_texts(3000)]
    for parse in (False, True) if family in ("Llama 3", "Llama 2", "Mistral 7B") else (False,):
        tokenizer = Tokenizer.from_pretrained(path, engine="native", parse_special_tokens=parse)
        reference.encode_special_tokens = not parse
        expected = [encoding.ids for encoding in reference.encode_batch_fast(texts, add_special_tokens=False)]
        assert tokenizer.encode_batch(texts).to_pylist() == list(map(tokenizer.encode, texts)) == expected
        assert tokenizer.decode_batch(expected) == reference.decode_batch(expected, skip_special_tokens=False)
    options = {"tokenizer_name": path, "parse_special_tokens": parse, "append_eos": False}
    source = encoded(tmp_path / "out", dataset=documents, **options).meta["sources"]["default"]
    assert source["bytes_without_token"] == source["unknown_tokens"] == source["special_tokens_as_text"] == 0


def test_tokens_that_span_spaces_are_not_cut(tmp_path, documents):
    """Gemma's vocabulary has such tokens, so one is trained here that has many."""
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True))
    reference.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2000, special_tokens=["<unk>"], show_progress=False)
    reference.train_from_iterator(documents[:300], trainer)
    assert sum("▁" in token.strip("▁") for token in reference.get_vocab()) > 100
    reference.save(str(tmp_path / "tokenizer.json"))
    texts = [*documents, *awkward_texts(1000)]
    expected = [encoding.ids for encoding in reference.encode_batch(texts)]
    assert Tokenizer.from_pretrained(tmp_path, engine="native").encode_batch(texts).to_pylist() == expected
