"""Tokenizers that are saved as something other than one tokenizer.json."""

import json
import shutil

import pytest
import sentencepiece
from helpers import edit_json, encoded, ids_of, reference_ids, write_jsonl
from transformers import AutoTokenizer

from benchmarks.real_tokenizers import mistral_file
from tokenmill import Tokenizer, TokenmillError


def test_a_folder_with_only_vocab_and_merges(tmp_path, trained, documents):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(trained / name, tmp_path)
    whole = Tokenizer.from_pretrained(trained)
    for name in (tmp_path, tmp_path / "vocab.json"):
        tokenizer = Tokenizer.from_pretrained(name, engine="native")
        assert tokenizer.encode_batch(documents).to_pylist() == reference_ids(trained / "tokenizer.json", documents)
        assert (tokenizer.eos_token_id, tokenizer.bos_token_id) == (whole.eos_token_id, whole.bos_token_id)
        every_id = range(len(whole))
        assert tokenizer.decode(every_id, skip_special_tokens=True) == whole.decode(every_id, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("vocab", "merges", "message"),
    [('{"a": 0, "b": 1, "ab": 2}', "a b", "not byte-level"), ('{"a": 0}', "a b", "not a usable"), ("{", "", "not a")],
)
def test_vocab_and_merges_of_another_kind_are_refused(tmp_path, vocab, merges, message):
    (tmp_path / "vocab.json").write_text(vocab)
    (tmp_path / "merges.txt").write_text(merges)
    with pytest.raises(TokenmillError, match=message):
        Tokenizer.from_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"])
def test_a_sentencepiece_model_gives_sentencepiece_s_ids(tmp_path, documents, name):
    texts = [*documents, " a", "  a  ", "a[REF]b <s> <0x41>", "<0x41>", "語\U00020bb7\n"]
    expected = sentencepiece.SentencePieceProcessor(str(mistral_file(name))).encode(texts)
    assert Tokenizer.from_pretrained(mistral_file(name), engine="native").encode_batch(texts).to_pylist() == expected
    shutil.copy(mistral_file(name), tmp_path / "tokenizer.model")
    corpus = write_jsonl(tmp_path / "a.jsonl", texts)
    tokens = encoded(tmp_path / "out", tokenizer_name=tmp_path, train_file=corpus, val_fraction=0)
    assert ids_of(tokens.train) == [[*ids, 2] for ids in expected]


@pytest.mark.parametrize("content", [b"", b"IQ== 0\n", b"\n\x05\n\xff\xff\xff"])
def test_another_file_of_that_name_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(TokenmillError, match=r"tokenizer\.json"):
        Tokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("settings", "others"),
    [
        ({"added_tokens_decoder": {"801": {"content": "<b>", "special": True}, "800": {"content": "<a>"}}}, {}),
        ({"added_tokens_decoder": {"900": {"content": "<a>", "lstrip": True, "normalized": False}}}, {}),
        ({"pad_token": "<b>", "additional_special_tokens": ["<a>", "<s>"]}, {}),
        ({"image_token": "<a>", "eos_token": {"__type": "AddedToken", "content": "<b>", "rstrip": True}}, {}),
        ({}, {"added_tokens.json": {"<b>": 800, "<a>": 801}, "special_tokens_map.json": {"sep_token": "<a>"}}),
    ],
)
@pytest.mark.parametrize("parse", [False, True])
def test_tokens_that_only_the_settings_add_are_as_in_transformers(tmp_path, trained, settings, others, parse):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(trained / name, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", lambda stored: stored.update(settings))
    for name, content in others.items():
        (tmp_path / name).write_text(json.dumps(content))
    text = "one <a> two <b> three<s>"
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = Tokenizer.from_pretrained(tmp_path, parse_special_tokens=parse)
    expected = theirs(text, add_special_tokens=False, split_special_tokens=not parse)["input_ids"]
    assert tokenizer.encode_batch([text]).to_pylist() == [expected]
    assert tokenizer.vocab_size == len(theirs) > 800
