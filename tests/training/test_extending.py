"""Merges learned on top of others: extension, and superwords."""

import itertools
import json
import shutil
from collections import Counter

import pytest
from helpers import (
    EDGE_CASES,
    GPT2_STYLE,
    PIPELINES,
    decoded,
    edit_json,
    encoded,
    failed_checks,
    ids_of,
    make_documents,
    pipeline_id,
    read_json,
    reference_ids,
    run_ok,
    snapshot,
    train,
    write_jsonl,
)
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tokenmill import TokenmillError

CYRILLIC = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопярстувшщыз")
MULTILINE = [{"multiline_superwords": True, "pre_tokenizer": name} for name in ("gpt2", "cl100k")]
BASES = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m",
    "FacebookAI/roberta-base",
]


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    texts = [text.translate(CYRILLIC) for text in make_documents(300, seed=3)]
    return write_jsonl(tmp_path_factory.mktemp("foreign") / "a.jsonl", texts), texts


def model_of(folder):
    return read_json(folder / "tokenizer.json")["model"]


def plain_continuation(tokenizer, first_merges, texts, how_many):
    """The definition: cut each word with the earlier merges, then go on as BPE does."""
    config = json.loads(tokenizer.to_str())
    vocab = config["model"]["vocab"]
    config["model"]["merges"] = first_merges
    earlier = Tokenizer.from_str(json.dumps(config)).model
    pieces = Counter(piece for text in texts for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    words = {" " + "  ".join(token.value for token in earlier.tokenize(piece)) + " ": n for piece, n in pieces.items()}
    merges = []
    for _ in range(how_many):
        pairs = Counter()
        for word, count in words.items():
            for pair in itertools.pairwise(word.split()):
                pairs[pair] += count
        left, right = min(pairs, key=lambda pair: (-pairs[pair], vocab[pair[0]], vocab[pair[1]]))
        words = {word.replace(f" {left}  {right} ", f" {left}{right} "): count for word, count in words.items()}
        merges.append([left, right])
    return merges


@pytest.mark.slow
@pytest.mark.parametrize("name", BASES)
def test_a_published_tokenizer_keeps_all_it_had_and_gains_reachable_tokens(tmp_path, foreign, name):
    corpus, texts = foreign
    old, old_auto = Tokenizer.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    size = old.get_vocab_size()
    assert train(tmp_path, train_file=corpus, extend_tokenizer=name, vocab_size=size + 300).vocab_size == size + 300
    new, auto = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), AutoTokenizer.from_pretrained(tmp_path)
    before, after = json.loads(old.to_str()), json.loads(new.to_str())
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert after["model"]["merges"][:-300] == before["model"]["merges"]
    assert after | {"model": None} == before | {"model": None}
    assert auto.chat_template == old_auto.chat_template
    assert old_auto.special_tokens_map.items() <= auto.special_tokens_map.items()
    spellings = read_json(tmp_path / "new_tokens.json")["new_tokens"]
    assert list(spellings) == [str(token_id) for token_id in range(size, size + 300)]
    for token_id, old_ids in spellings.items():
        token = new.id_to_token(int(token_id))
        assert [each.id for each in new.model.tokenize(token)] == [int(token_id)]
        assert [each.id for each in old.model.tokenize(token)] == old_ids
    ids = reference_ids(tmp_path / "tokenizer.json", texts)
    assert auto(texts, add_special_tokens=False)["input_ids"] == ids
    assert [
        row[:-1] for row in ids_of(encoded(tmp_path, train_file=corpus, val_fraction=0, prepend_bos=False).train)
    ] == ids
    assert sum(map(len, ids)) < 0.7 * sum(len(old.encode(text, add_special_tokens=False)) for text in texts)
    assert not failed_checks(tmp_path)


def test_extending_on_the_same_text_is_training_further(tmp_path, trained, corpus):
    options = {"train_file": corpus, "vocab_size": 1200, "val_fraction": 0.1}
    train(tmp_path / "direct", **options, **GPT2_STYLE)
    train(tmp_path / "extended", extend_tokenizer=trained, sweep_vocab_sizes=[1000], **options)
    assert model_of(tmp_path / "extended") == model_of(tmp_path / "direct")
    assert model_of(tmp_path / "extended/sweep/1000")["merges"] == model_of(tmp_path / "direct")["merges"][:-200]


def test_extension_equals_the_definition(tmp_path, trained, foreign):
    train(tmp_path, train_file=foreign[0], extend_tokenizer=trained, vocab_size=860)
    merges, tokenizer = model_of(tmp_path)["merges"], Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert merges[-60:] == plain_continuation(tokenizer, merges[:-60], foreign[1], 60)


def test_text_that_has_an_id_or_is_too_long_is_passed_over(tmp_path, trained):
    base = shutil.copytree(trained, tmp_path / "base")
    edit_json(base / "tokenizer.json", lambda config: config["model"]["vocab"].update(qz=800))  # no merge makes it
    (base / "chat_template.jinja").write_text("{{ messages }}")
    corpus = write_jsonl(tmp_path / "a.jsonl", ["qz"] * 9 + ["jq"] * 5 + ["jqjq"] * 3)
    train(tmp_path / "out", train_file=corpus, extend_tokenizer=base, vocab_size=810, max_token_length=3)
    assert {token: i for token, i in model_of(tmp_path / "out")["vocab"].items() if i >= 800} == {"qz": 800, "jq": 801}
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "{{ messages }}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extend_tokenizer": "google-bert/bert-base-uncased", "vocab_size": 40_000}, "cannot be extended.*WordPiece"),
        ({"extend_tokenizer": "no/such/folder"}, "pass --extend_tokenizer with"),
        ({"vocab_size": None}, "needs --vocab_size"),
        ({"vocab_size": 800}, "adds nothing to the 800 ids"),
        ({"pre_tokenizer": "cl100k"}, "--pre_tokenizer cannot be used"),
        ({"num_reserved_tokens": 2}, "--num_reserved_tokens cannot be used"),
        ({"eos_token": "<new>"}, "not in the vocabulary"),
        ({"engine": "tokenizers"}, "has no --extend_tokenizer"),
        ({"extend_tokenizer": None, "superword_fraction": 20}, "For 20%, pass 0.2"),
        ({"extend_tokenizer": None, "multiline_superwords": True}, "needs --superword_fraction"),
        ({"extend_tokenizer": None, "superword_fraction": 0.9}, "leaves no room"),
        ({"extend_tokenizer": None, "superword_fraction": 0.2, "add_prefix_space": True}, "Leave one out"),
    ],
)
def test_refusals(tmp_path, trained, corpus, options, message):
    with pytest.raises(TokenmillError, match=message):
        train(tmp_path / "out", **{"train_file": corpus, "extend_tokenizer": trained, "vocab_size": 900} | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("text", ["|||IP_ADDRESS|||", "the"], ids=["an added token", "an old token"])
def test_text_with_nothing_to_merge_leaves_the_base_as_it_is(tmp_path, text, caplog):
    corpus = write_jsonl(tmp_path / "a.jsonl", [text] * 3)
    base = Tokenizer.from_pretrained(BASES[0])
    base.add_tokens(["|||IP_ADDRESS|||"])
    base.save(str(tmp_path / "base.json"))
    result = train(tmp_path / "out", train_file=corpus, extend_tokenizer=tmp_path / "base.json", vocab_size=60_000)
    assert (result.vocab_size, "cannot fill" in caplog.text) == (50_258, True)


def test_the_base_is_never_overwritten(tmp_path, trained, corpus):
    base = shutil.copytree(trained, tmp_path / "base")
    with pytest.raises(TokenmillError, match="would be overwritten"):
        train(base, train_file=corpus, extend_tokenizer=base, vocab_size=900, overwrite_output_dir=True)
    assert snapshot(base) == snapshot(trained)


@pytest.mark.slow
@pytest.mark.parametrize("options", [*PIPELINES[:4], PIPELINES[-1], *MULTILINE], ids=pipeline_id)
def test_superwords_follow_plain_bpe_and_encode_natively(tmp_path, corpus, documents, options):
    train(tmp_path / "plain", train_file=corpus, vocab_size=2000, **options | {"multiline_superwords": False})
    out = train(tmp_path / "super", train_file=corpus, vocab_size=2000, superword_fraction=0.2, **options).output_dir
    merges, tokenizer = model_of(out)["merges"], Tokenizer.from_file(str(out / "tokenizer.json"))
    assert (len(merges), merges[:-400]) == (2000 - 281, model_of(tmp_path / "plain")["merges"][:-400])
    assert ["of", "Ġthe"] in merges or ["Ġof", "Ġthe"] in merges
    spans_lines = any("Ċ" in "".join(pair).strip("Ċč") for pair in merges[-400:])
    assert spans_lines == ("multiline_superwords" in options)
    if "normalizer" not in options:
        assert merges[-400:-385] == plain_continuation(tokenizer, merges[:-400], documents, 15)
    texts = [text for text in [*make_documents(100, seed=9), *EDGE_CASES] if text.strip()]
    held = write_jsonl(tmp_path / "held.jsonl", texts)
    tokens = encoded(out, train_file=held, val_fraction=0, engine="native", append_eos=False).train
    assert ids_of(tokens) == reference_ids(out / "tokenizer.json", texts)
    assert "normalizer" in options or decoded(tokens, out) == texts
    assert not failed_checks(out)


def test_a_special_token_in_the_text_does_not_become_a_superword(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["<|eos|>", "a b"] * 50)
    train(tmp_path, train_file=corpus, vocab_size=400, special_tokens=["<|eos|>"], superword_fraction=0.2)
    learned = ["".join(pair) for pair in model_of(tmp_path)["merges"]]
    assert ("aĠb" in learned, "<|eos|>" in learned, failed_checks(tmp_path)) == (True, False, set())


def test_transformers_4_loads_both_kinds(tmp_path, corpus, documents, transformers4_python):
    train(tmp_path / "0", train_file=corpus, vocab_size=900, superword_fraction=0.2)
    train(tmp_path / "1", train_file=corpus, vocab_size=49_300, extend_tokenizer=BASES[1])
    script = """
import json, sys, transformers
texts, loaded = json.load(sys.stdin), map(transformers.AutoTokenizer.from_pretrained, sys.argv[1:])
print(json.dumps([[auto(texts)["input_ids"], bool(auto.chat_template)] for auto in loaded]))
"""
    said = run_ok([transformers4_python, "-c", script, tmp_path / "0", tmp_path / "1"], input=json.dumps(documents))
    assert json.loads(said.stdout) == [
        [reference_ids(tmp_path / f"{i}/tokenizer.json", documents), bool(i)] for i in (0, 1)
    ]
