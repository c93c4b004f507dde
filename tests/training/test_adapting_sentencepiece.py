"""Adapting BPE over characters with byte fallback, and adding special tokens to any base."""

import json
import random

import pytest
from helpers import encode, failed_checks, read_json, reference_ids, snapshot, train, validate, write_jsonl
from sentencepiece_style import sentencepiece_style
from transformers import AutoTokenizer

from tokenmill import Tokenizer, TokenmillError

USES = {
    "extended": lambda base: {"extend_tokenizer": base, "vocab_size": 700},
    "replaced": lambda base: {"extend_tokenizer": base, "replace_tokens": 100},
    "pruned": lambda base: {"prune_tokenizer": base, "vocab_size": 450},
    "retrained": lambda base: {"pipeline_from": base, "vocab_size": 500},
}
each_base = pytest.mark.parametrize("base", ["mistral", "llama 2"], indirect=True)


@pytest.fixture(scope="module")
def base(request, tmp_path_factory, documents, trained):
    if request.param == "gpt2":
        return trained
    folder = tmp_path_factory.mktemp("base")
    sentencepiece_style([text for text in documents if text.isascii()], request.param).save(
        str(folder / "tokenizer.json")
    )
    return folder


@pytest.fixture(scope="module")
def greek():
    rng = random.Random(0)
    words = ["".join(rng.choices("αβγδεζηθικλμνξοπρστ", k=rng.randint(2, 7))) for _ in range(150)]
    return [" ".join(rng.choices(words, k=30)) + ".\n2024 ☃" * (number == 0) for number in range(200)]


@pytest.mark.parametrize("use", USES)
@each_base
def test_the_result_is_lossless_native_and_the_same_in_transformers(tmp_path, base, greek, documents, use):
    corpus = write_jsonl(tmp_path / "a.jsonl", greek + documents[:50])
    out, options = tmp_path / "out", USES[use](base)
    assert train(out, train_file=corpus, **options).vocab_size == options.get("vocab_size", 600)
    texts = [*greek, *documents[:100], "語 ☃\n\tx"]
    tokenizer = Tokenizer.from_pretrained(out, engine="native")
    ids = tokenizer.encode_batch(texts).to_pylist()
    auto = AutoTokenizer.from_pretrained(out)
    assert ids == reference_ids(out / "tokenizer.json", texts) == auto(texts, add_special_tokens=False)["input_ids"]
    assert tokenizer.decode_batch(ids[:200] + ids[-1:]) == texts[:200] + texts[-1:]
    assert auto("a")["input_ids"][0] == auto.bos_token_id
    assert not {"vocab.json", "merges.txt", "tokenizer.model"} & snapshot(out).keys()
    result = validate(out, train_file=corpus, max_eval_documents=100)
    assert (result.passed, result.figures["change_from_base"]["default"] < -0.3) == (True, use != "pruned")


@each_base
def test_frequent_characters_come_first_and_old_ids_stay(tmp_path, base, greek):
    train(tmp_path / "a", greek, extend_tokenizer=base, vocab_size=700, sweep_vocab_sizes=[610])
    train(tmp_path / "b", greek, extend_tokenizer=base, vocab_size=610)
    old, new, swept, direct = (
        read_json(each / "tokenizer.json")["model"]
        for each in (base, tmp_path / "a", tmp_path / "a/sweep/610", tmp_path / "b")
    )
    added = sorted(new["vocab"].keys() - old["vocab"].keys(), key=new["vocab"].get)
    assert (old["vocab"].items() <= new["vocab"].items(), new["merges"][: len(old["merges"])]) == (True, old["merges"])
    assert (set(added[:19]), "☃" in added, "<0x" in "".join(added)) == (set("αβγδεζηθικλμνξοπρστ"), False, False)
    assert swept == direct


@each_base
def test_no_stale_sentencepiece_model_stays_beside_the_result(tmp_path, base, greek):
    (tmp_path / "tokenizer.model").write_text("old")
    with pytest.raises(TokenmillError, match=r"tokenizer\.model exists"):
        train(tmp_path, greek, extend_tokenizer=base, vocab_size=700)
    train(tmp_path, greek, extend_tokenizer=base, vocab_size=700, overwrite_output_dir=True)
    assert not (tmp_path / "tokenizer.model").exists()


@pytest.mark.parametrize("size", [{}, {"vocab_size": 850}, {"replace_tokens": 20}], ids=json.dumps)
@pytest.mark.parametrize("base", ["mistral", "llama 2", "gpt2"], indirect=True)
def test_special_tokens_are_added_with_their_roles(tmp_path, base, greek, corpus, size):
    tokens = ["<|im_start|>", "</s>", "<|im_end|>"]
    options = {"extend_tokenizer": base, "special_tokens": tokens, "eos_token": "<|im_end|>", "pad_token": "</s>"}
    result = train(tmp_path, greek if size else None, **options, **size)
    old, auto = Tokenizer.from_pretrained(base), AutoTokenizer.from_pretrained(tmp_path)
    assert len(auto) == result.vocab_size == size.get("vocab_size", len(old) + (0 if size else 2))
    start, pad, end = auto.convert_tokens_to_ids(tokens)
    assert auto("".join(tokens), add_special_tokens=False)["input_ids"] == [start, pad, end]
    assert (auto.eos_token_id, auto.pad_token_id, pad) == (end, pad, old.token_to_id("</s>"))
    assert "replace_tokens" in size or (start, end) == (len(old), len(old) + 1)
    assert old.decode(read_json(tmp_path / "new_tokens.json")["new_tokens"][str(end)]) == "<|im_end|>"
    encode(tmp_path, train_file=corpus, max_documents=20)
    assert not failed_checks(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"special_tokens": "in"}, "is an ordinary token"),
        ({"special_tokens": "<a>", "eos_token": "<b>"}, "is not in the vocabulary"),
        ({"special_tokens": ["<a>", "<b>"], "vocab_size": 801}, "adds nothing"),
        ({"special_tokens": ["<a>", "<b>"], "replace_tokens": 1}, "takes one of the ids"),
    ],
)
def test_special_tokens_that_cannot_be_added_are_refused(tmp_path, trained, corpus, options, message):
    with pytest.raises(TokenmillError, match=message):
        train(tmp_path, train_file=corpus, extend_tokenizer=trained, **options)
