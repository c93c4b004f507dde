"""Each method of the public `Tokenizer` equals `tokenizers` or transformers, for byte-level and SentencePiece BPE."""

import json
import os
import sys

import numpy as np
import pytest
import tokenizers
from helpers import ROOT, edit_json, encode, failed_checks, reference_ids, run_ok, texts, train
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece_style import sentencepiece_style
from tokenizers import pre_tokenizers, processors
from transformers import AutoTokenizer

from tokenmill import Tokenizer, TokenmillError

marked = st.lists(texts | st.sampled_from(["<s>", "</s>", " ", "▁", "the"]), max_size=4).map("".join)


@pytest.fixture(scope="module", params=["gpt2", "roberta", "mistral", "llama 2"])
def folder(request, tmp_path_factory, trained, documents):
    tokenizer = tokenizers.Tokenizer.from_file(str(trained / "tokenizer.json"))
    if request.param == "roberta":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    elif request.param != "gpt2":
        tokenizer = sentencepiece_style(documents, request.param)
    folder = tmp_path_factory.mktemp("served")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
    }
    config |= (
        {"padding_side": "left", "truncation_side": "left", "model_max_length": 9} if request.param == "mistral" else {}
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"add_prefix_space": request.param == "roberta"}))
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    return Tokenizer.from_pretrained(folder, parse_special_tokens=True)


@pytest.fixture(scope="module")
def library(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def auto(folder):
    return AutoTokenizer.from_pretrained(folder)


@settings(max_examples=60)
@given(text=marked)
def test_ids_counts_and_offsets(ours, library, text):
    bare = library.encode(text, add_special_tokens=False)
    assert (ours.encode(text), ours.count(text), ours.offsets(text)) == (bare.ids, len(bare.ids), bare.offsets)
    assert ours.encode(text, add_special_tokens=True) == library.encode(text).ids


@settings(max_examples=60)
@given(rows=st.lists(st.lists(st.integers(0, 599), max_size=8), max_size=3), skip=st.booleans())
def test_any_ids_decode(ours, library, rows, skip):
    expected = library.decode_batch(rows, skip_special_tokens=skip)
    assert ours.decode_batch(rows, skip) == [ours.decode(np.array(row), skip) for row in rows] == expected


@settings(max_examples=60)
@given(
    batch=marked | st.lists(marked, min_size=1, max_size=3),
    padding=st.sampled_from([False, True, "max_length"]),
    truncation=st.booleans(),
    max_length=st.none() | st.integers(3, 30),
)
@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
def test_a_call_equals_transformers(ours, auto, batch, padding, truncation, max_length):
    options = {"padding": padding, "truncation": truncation, "max_length": max_length}
    assert ours(batch, **options) == dict(auto(batch, **options, verbose=False))


def test_tensors_roles_and_tokens(ours, auto):
    for batch in ("one", ["one", "and two"]):
        found, expected = (each(batch, padding=True, return_tensors="np") for each in (ours, auto))
        assert all(np.array_equal(found[name], expected[name]) for name in ("input_ids", "attention_mask"))
    roles = ("eos_token_id", "bos_token_id", "pad_token_id")
    assert [len(ours), *(getattr(ours, role) for role in roles)] == [
        len(auto),
        *(getattr(auto, role) for role in roles),
    ]
    tokens = auto.convert_ids_to_tokens(range(len(auto)))
    assert list(map(ours.id_to_token, range(-1, len(ours) + 1))) == [None, *tokens, None]
    assert list(map(ours.token_to_id, [*tokens, "no such token"])) == [*range(len(auto)), None]
    assert ours.decode_batch(ours.encode_batch(["one", "two"])) == [
        ours.decode(ours.encode(each)) for each in ("one", "two")
    ]


def test_texts_and_lists_past_the_single_calls_room(ours, library):
    for text in ("a" * 65_536, " " * 65_536, "a " * 32_768 + "b", "語" * 21_846, "<s>" * 21_845):
        assert ours.encode(text) == library.encode(text, add_special_tokens=False).ids
    longest = max(range(len(ours)), key=lambda each: len(ours.id_to_token(each)))
    assert ours.decode([longest] * 400_000) == library.decode([longest] * 400_000, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "left"}, "padding must be one of"),
        ({"return_tensors": "tf"}, "return_tensors must be one of"),
        ({"return_tensors": "np"}, "Pass padding=True"),
        ({"max_length": -1}, "max_length must be"),
    ],
)
def test_a_bad_call_gets_a_message(trained, options, message):
    with pytest.raises(TokenmillError, match=message):
        Tokenizer.from_pretrained(trained)(["one", "two and three"], **options)


def test_nothing_else_is_public(trained):
    assert {name for name in dir(Tokenizer.from_pretrained(trained)) if not name.startswith("_")} == {
        *("from_pretrained", "encode", "encode_batch", "count", "offsets", "decode", "decode_batch"),
        *("token_to_id", "id_to_token", "vocab_size", "eos_token_id", "bos_token_id", "pad_token_id"),
    }


def test_a_first_call_imports_no_compiler(trained):
    script = "import sys, tokenmill; t = tokenmill.Tokenizer.from_pretrained(sys.argv[1]); "
    script += "print(t.decode(t.encode('Hi')), 'numba' in sys.modules)"
    assert run_ok([sys.executable, "-c", script, trained]).stdout == "Hi False\n"


def test_torch_tensors_go_in_and_out(trained, full_python):
    script = "import sys, tokenmill; t = tokenmill.Tokenizer.from_pretrained(sys.argv[1]); "
    script += "ids = t(['a', 'b c d'], padding=True, return_tensors='pt')['input_ids']; "
    script += "print(ids.dtype, t.decode_batch(ids, skip_special_tokens=True), t.decode(ids[1]))"
    assert run_ok([full_python, "-c", script, trained]).stdout == "torch.int64 ['a', 'b c d'] b c d\n"


@pytest.mark.parametrize("name", ["tokenizer.model", ""])
def test_a_tiktoken_ranks_file_is_named_for_what_it_is(tmp_path, name):
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\nIw== 2\n")
    with pytest.raises(TokenmillError, match=r"tiktoken ranks file.*Pass the model's tokenizer\.json"):
        Tokenizer.from_pretrained(tmp_path / name)


RESAVE = """
import json, sys, tokenizers
source, target, pattern = sys.argv[1:]
tokenizer = tokenizers.Tokenizer.from_file(source)
if pattern:
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern))
tokenizer.save(target)
print(json.dumps([tokenizer.compile().encode(text).ids for text in json.load(sys.stdin)]))
"""


def saved_by_version_1(source, target, texts, pattern=""):
    """Have tokenizers 1.0, which is unpacked aside, load a file and save it. Returns its ids for the texts."""
    folder = ROOT / ".envs/tokenizers-1"
    if not folder.exists():
        run_ok([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, "tokenizers==1.0.1"])
    command = [sys.executable, "-c", RESAVE, source, target, pattern]
    ids = json.loads(run_ok(command, input=json.dumps(texts), env=os.environ | {"PYTHONPATH": folder}).stdout)
    assert json.loads(target.read_bytes())["version"] == "2.0"
    return ids


@pytest.mark.slow
def test_what_tokenizers_1_saved_gives_its_ids(tmp_path, folder, documents):
    expected = saved_by_version_1(folder / "tokenizer.json", tmp_path / "tokenizer.json", documents)
    tokenizer = Tokenizer.from_pretrained(tmp_path, parse_special_tokens=True, engine="native")
    assert [tokenizer.encode(text, add_special_tokens=True) for text in documents] == expected


@pytest.mark.slow
def test_a_pattern_in_the_dialect_of_tokenizers_1_keeps_its_meaning(tmp_path, trained, documents):
    saved = tmp_path / "tokenizer.json"
    expected = saved_by_version_1(trained / "tokenizer.json", saved, documents, r"\w{1,3}+|\s++$|^.|\s")
    assert Tokenizer.from_pretrained(saved).encode_batch(documents).to_pylist() == expected
    edit_json(saved, lambda config: config["pre_tokenizer"]["pattern"]["Regex"].update(pattern=r"a{1,3}+b"))
    with pytest.raises(TokenmillError, match=r"saved by tokenizers 1\.0"):
        Tokenizer.from_pretrained(saved)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pre_tokenizer": "o200k", "normalizer": "nfc", "individual_digits": True}])
def test_tokenizers_1_loads_ours_and_all_three_jobs_take_what_it_saves(tmp_path, corpus, documents, options):
    ours = train(tmp_path / "ours", train_file=corpus, vocab_size=600, **options).output_dir / "tokenizer.json"
    saved = tmp_path / "saved.json"
    assert saved_by_version_1(ours, saved, documents) == reference_ids(ours, documents)
    encode(tmp_path / "out", train_file=corpus, tokenizer_name=saved)
    assert not failed_checks(tmp_path / "out", train_file=corpus, tokenizer_name=saved)
    assert train(tmp_path / "more", train_file=corpus, extend_tokenizer=saved, vocab_size=650).vocab_size == 650
