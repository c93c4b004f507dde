"""The public `Tokenizer`."""

import multiprocessing
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from helpers import EDGE_CASES, reference_ids, run_ok
from limits import set_limits

from tokenmill import Tokenizer, TokenmillError


@pytest.fixture(scope="module", params=["native", "tokenizers"])
def tokenizer(trained, request):
    return Tokenizer.from_pretrained(trained, engine=request.param)


@pytest.fixture(scope="module")
def texts(documents):
    return [*documents, *EDGE_CASES, "a <s> b", "a <s> b" * 99]


@pytest.fixture(scope="module")
def expected(trained, texts):
    return reference_ids(trained / "tokenizer.json", texts)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    set_limits(monkeypatch, encode_batch_bytes=4000)


def test_encode_gives_the_reference_s_ids_and_decode_the_text(tokenizer, texts, expected):
    assert list(map(tokenizer.encode, texts)) == expected
    assert list(map(tokenizer.decode, expected)) == texts


def test_special_tokens_are_parsed_when_asked(trained, texts):
    tokenizer = Tokenizer.from_pretrained(trained / "tokenizer.json", parse_special_tokens=True)
    expected = reference_ids(trained / "tokenizer.json", texts[-2:], parse_special_tokens=True)
    assert list(map(tokenizer.encode, texts[-2:])) == tokenizer.encode_batch(texts[-2:]).to_pylist() == expected
    assert tokenizer.decode(expected[0]) == "a <s> b"


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        lambda texts: np.array(texts, object),
        pa.array,
        lambda texts: pa.array(texts, pa.large_string()),
        lambda texts: pa.array(texts, pa.string_view()),
        lambda texts: pa.array(texts, pa.string()).dictionary_encode(),
        lambda texts: pa.array(["cut off", *texts])[1:],
        lambda texts: pa.chunked_array([texts[:7], [], texts[7:]], pa.string()),
    ],
)
def test_encode_batch_takes_strings_however_they_are_held(tokenizer, texts, expected, convert):
    ids = tokenizer.encode_batch(convert(texts))
    assert (ids.type, ids.to_pylist()) == (pa.list_(pa.int32()), expected)
    assert tokenizer.decode(ids[3]) == texts[3]
    assert tokenizer.encode_batch(convert([])).to_pylist() == []
    assert tokenizer.encode_batch(convert(["", ""])).to_pylist() == [[], []]


@pytest.mark.parametrize(
    ("verb", "value", "message"),
    [
        ("encode", None, "must be a str, not NoneType"),
        ("encode", b"a", "must be a str, not bytes"),
        ("encode", ["a"], "must be a str, not list"),
        ("encode", "a\ud800", "lone surrogate.* at character 1"),
        ("encode", "a" * 999 + "\ud800", "lone surrogate"),
        ("encode_batch", "a", "not str"),
        ("encode_batch", None, "not NoneType"),
        ("encode_batch", ["a", None], "Text 1 must be a str"),
        ("encode_batch", ["a" * 9000, "b", "\udc00"], "Text 2 has a lone surrogate"),
        ("encode_batch", pa.array(["a", None]), "Text 1 is null"),
        ("encode_batch", pa.array([1]), "not of int64"),
        ("encode_batch", pa.array([b"a", b"\xe8\xaa", b"\x9e"]).view(pa.string()), "Text 1 is not valid UTF-8"),
        ("decode", [5, 800], "Id 800 is not in the vocabulary"),
        ("decode", [-100], "Id -100 is not"),
        ("decode", [[1, 2]], "flat list"),
        ("decode", [1.5], "whole numbers"),
        ("decode", "text", "whole numbers"),
        ("decode", None, "whole numbers"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_gets_a_message(tokenizer, verb, value, message):
    with pytest.raises(TokenmillError, match=message):
        getattr(tokenizer, verb)(value)


def test_a_pickle_is_small_unchanged_by_use_and_needs_no_folder(tmp_path, trained, texts, expected):
    folder = shutil.copytree(trained, tmp_path / "copy")
    tokenizer = Tokenizer.from_pretrained(folder)
    tokenizer.encode_batch(texts)
    pickled = pickle.dumps(tokenizer)
    assert pickled == pickle.dumps(Tokenizer.from_pretrained(folder))
    assert len(pickled) < (folder / "tokenizer.json").stat().st_size
    shutil.rmtree(folder)
    restored = pickle.loads(pickled)
    assert (restored.encode_batch(texts).to_pylist(), restored.eos_token_id) == (expected, 5)
    assert pickle.dumps(restored) == pickled


def test_threads_share_the_single_calls_while_their_cache_keeps_filling(trained, texts, expected, monkeypatch):
    set_limits(monkeypatch, single_call_slot_bits=11)
    tokenizer = Tokenizer.from_pretrained(trained)
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(tokenizer.encode, texts * 3)) == expected * 3
        assert list(pool.map(tokenizer.decode, expected * 3)) == texts * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_after_a_fork(tokenizer, texts, expected):
    tokenizer.encode_batch(texts)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(tokenizer.encode_batch(texts).to_pylist() != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


MAP = """
import sys, datasets, tokenmill
tokenizer = tokenmill.Tokenizer.from_pretrained(sys.argv[1])
def add_ids(batch):
    return batch.append_column("input_ids", tokenizer.encode_batch(batch["text"]))
dataset = datasets.Dataset.from_dict({"text": ["one", "two words"] * 99})
dataset = dataset.with_format("arrow").map(add_ids, batched=True, num_proc=2).with_format(None)
def more_ids(batch):
    return {"more": tokenizer.encode_batch(batch["text"]).to_numpy(zero_copy_only=False)}
dataset = dataset.map(more_ids, batched=True)
assert dataset[197]["more"] == dataset[197]["input_ids"]
print(dataset._fingerprint, dataset[197]["input_ids"])
"""


@pytest.mark.slow
def test_datasets_map_has_the_same_fingerprint_in_every_process(trained):
    first, second = (run_ok([sys.executable, "-c", MAP, trained]).stdout for _ in range(2))
    assert first == second
    assert first.endswith(f" {reference_ids(trained / 'tokenizer.json', ['two words'])[0]}\n")
