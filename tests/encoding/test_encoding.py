import hashlib
import pickle
import shutil

import numpy as np
import pytest
from faults import change_ids
from helpers import (
    EDGE_CASES,
    PIPELINES,
    decoded,
    edge_cases,
    edit_json,
    encode,
    encoded,
    ids_of,
    is_held_out,
    make_documents,
    pipeline_id,
    random_texts,
    read_json,
    reference_ids,
    snapshot,
    train,
    write_jsonl,
)
from huggingface_hub import hf_hub_download
from limits import set_limits
from tokenizers import Tokenizer

import tokenmill
from tokenmill import TokenmillError

EOS, BOS = 5, 6


def test_the_files_hold_the_reference_s_ids_split_by_hash(tmp_path, trained, corpus, documents, small_chunks):
    encode(tmp_path, tokenizer_name=trained, train_file=corpus, val_fraction=0.2, split_seed=3)
    folder = tmp_path / "tokens"
    meta = read_json(folder / "meta.json")
    for split in ("train", "val"):
        texts = [text for text in documents if is_held_out(text, 0.2, 3) == (split == "val")]
        rows = [[*ids, EOS] for ids in reference_ids(trained / "tokenizer.json", texts)]
        assert np.fromfile(folder / f"{split}.bin", "<u2").tolist() == [token for row in rows for token in row]
        assert np.fromfile(folder / f"{split}.bin.index", "<u8").tolist() == np.cumsum(list(map(len, rows))).tolist()
        (file,) = meta["splits"][split]["files"]
        assert (file["num_documents"], file["num_tokens"]) == (len(rows), sum(map(len, rows)))
        assert file["sha256"] == hashlib.sha256((folder / file["path"]).read_bytes()).hexdigest()
    assert (meta["dtype"], meta["vocab_size"], meta["eos_id"], meta["format_version"]) == ("uint16", 800, EOS, 1)
    assert (folder / "tokenizer.json").read_bytes() == (trained / "tokenizer.json").read_bytes()
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "shard_tokens": 9000, "max_train_tokens": 30_000, "val_tokens": 1000}],
    ids=["plain", "shaped"],
)
def test_workers_and_engines_give_the_same_bytes(tmp_path, trained, corpus, options, small_chunks):
    snapshots = []
    for run in ({"num_workers": 1}, {"num_workers": 2}, {"num_workers": 5}, {"engine": "tokenizers"}):
        encode(tmp_path / str(len(snapshots)), tokenizer_name=trained, train_file=corpus, **run, **options)
        snapshots.append(snapshot(tmp_path / str(len(snapshots))))
    assert snapshots == [snapshots[0]] * 4


def test_duplicates_stay_together_and_added_files_move_nothing(tmp_path, trained, corpus, documents):
    more = write_jsonl(tmp_path / "more.jsonl", documents[::2] + make_documents(100, seed=1))
    alone = encoded(tmp_path / "a", tokenizer_name=trained, train_file=corpus, val_fraction=0.3)
    both = encoded(tmp_path / "b", tokenizer_name=trained, train_file=[more, corpus], val_fraction=0.3, seed=9)
    val, train = set(decoded(both.val, trained)), set(decoded(both.train, trained))
    assert not val & train
    assert val & set(documents) == set(decoded(alone.val, trained))


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ({"prepend_bos": True}, [BOS], [EOS]),
        ({"prepend_bos": True, "append_eos": False}, [BOS], []),
        ({"append_eos": False}, [], []),
        ({"eos_token": "</s>"}, [], [2]),
        ({"output_format": "llmc"}, [EOS], []),
        ({"output_format": "llmc", "prepend_bos": True}, [BOS], []),
        ({"output_format": "llmc", "append_eos": True}, [], [EOS]),
    ],
)
def test_delimiters(tmp_path, trained, options, before, after):
    texts = ["<s>Yay!</s>", "two"]
    tokens = encoded(tmp_path, tokenizer_name=trained, train_file=write_jsonl(tmp_path / "a.jsonl", texts), **options)
    assert ids_of(tokens.train) == [before + ids + after for ids in reference_ids(trained / "tokenizer.json", texts)]


def test_special_tokens_in_text_are_parsed_only_when_asked(tmp_path, trained):
    options = {"tokenizer_name": trained, "train_file": write_jsonl(tmp_path / "a.jsonl", ["<s></s>"])}
    assert ids_of(encoded(tmp_path / "a", parse_special_tokens=True, **options).train) == [[0, 2, EOS]]
    assert min(encoded(tmp_path / "b", **options).train[:-1]) >= 32


@pytest.mark.slow
@pytest.mark.parametrize("parse", [False, True])
@pytest.mark.parametrize(
    ("name", "engine", "eos"),
    [
        ("openai-community/gpt2", "native", 50256),
        ("FacebookAI/roberta-base", "native", 2),
        ("EleutherAI/pythia-70m", "native", 0),
        ("HuggingFaceTB/SmolLM2-135M", "native", 0),
        ("google-bert/bert-base-uncased", "tokenizers", 102),
        ("google-t5/t5-small", "tokenizers", 1),
    ],
)
def test_published_tokenizers(tmp_path, documents, caplog, name, engine, eos, parse):
    caplog.set_level("INFO")
    special = ["<|endoftext|>", "<mask>", "</s>", "[SEP]", "<|im_start|>"]
    texts = [text for text in documents[:200] + edge_cases(special) + random_texts(0) if text.strip()]
    if "t5" in name and not parse:  # the library makes its EOS out of plain text, which we do not
        texts = [text for text in texts if "</s>" not in text]
    options = {"eos_token": "[SEP]"} if "bert-base" in name else {}
    corpus = write_jsonl(tmp_path / "a.jsonl", texts)
    tokens = encoded(
        tmp_path, tokenizer_name=name, train_file=corpus, val_fraction=0, parse_special_tokens=parse, **options
    )
    assert f"Engine: {engine}" in caplog.text
    assert ids_of(tokens.train) == [
        [*[0] * ("roberta" in name), *ids, eos]
        for ids in reference_ids(hf_hub_download(name, "tokenizer.json"), texts, parse)
    ]
    assert ("have no token" in caplog.text) == ("SmolLM2" in name or engine == "tokenizers")


def test_a_missing_delimiter_or_tokenizer_is_an_error(tmp_path, trained, corpus):
    with pytest.raises(TokenmillError, match=r"No eos_token .*\[SEP\]"):
        encode(tmp_path, tokenizer_name="google-bert/bert-base-uncased", train_file=corpus)
    with pytest.raises(TokenmillError, match="not in the vocabulary"):
        encode(tmp_path, tokenizer_name=trained, train_file=corpus, eos_token="<nope>")
    with pytest.raises(TokenmillError, match="Train a tokenizer"):
        encode(tmp_path, train_file=corpus)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(TokenmillError, match="not a usable tokenizer"):
        encode(tmp_path, train_file=corpus)


def test_a_folder_with_only_older_files_is_converted(tmp_path, trained, corpus):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(trained / name, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    converted, direct = (
        encoded(tmp_path, train_file=corpus),
        encoded(tmp_path / "b", tokenizer_name=trained, train_file=corpus),
    )
    assert np.array_equal(converted.train, direct.train)


@pytest.mark.parametrize("engine", ["native", "tokenizers"])
def test_stored_truncation_padding_dropout_and_templates_change_nothing(tmp_path, trained, corpus, engine):
    from tokenizers.processors import TemplateProcessing

    tokenizer = Tokenizer.from_file(str(trained / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=999)
    tokenizer.model.dropout = 0.5
    tokenizer.post_processor = TemplateProcessing("<s> $A $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "odd.json"))
    odd = encoded(tmp_path / "a", tokenizer_name=tmp_path / "odd.json", train_file=corpus, engine=engine)
    assert np.array_equal(odd.train, encoded(tmp_path / "b", tokenizer_name=trained, train_file=corpus).train)


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config.update(normalizer={"type": "Lowercase"}),
        lambda config: config["model"].update(end_of_word_suffix="</w>"),
        lambda config: config["added_tokens"][0].update(single_word=True),
        lambda config: config.update(
            pre_tokenizer={
                "type": "Sequence",
                "pretokenizers": [{"type": "Whitespace"}, config["pre_tokenizer"]],
            }
        ),
    ],
)
def test_anything_off_the_allow_list_is_not_native(tmp_path, trained, corpus, change):
    shutil.copy(trained / "tokenizer.json", tmp_path)
    edit_json(tmp_path / "tokenizer.json", change)
    with pytest.raises(TokenmillError, match="--engine native cannot"):
        encode(tmp_path, train_file=corpus, engine="native")


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_a_difference_from_the_reference_stops_the_run(tmp_path, trained, monkeypatch, repeats):
    change_ids(monkeypatch, lambda text, ids: [each ^ 1 for each in ids])
    with pytest.raises(TokenmillError, match="different ids"):
        encode(tmp_path, tokenizer_name=trained, train_file=write_jsonl(tmp_path / "a.jsonl", ["some text " * repeats]))
    assert not (tmp_path / "tokens").exists()


def test_an_empty_val_split_warns_and_has_no_files(tmp_path, trained, caplog):
    tokens = encoded(tmp_path, tokenizer_name=trained, train_file=write_jsonl(tmp_path / "a.jsonl", ["one"]))
    assert "Raise --val_fraction" in caplog.text
    assert (len(tokens.val), tokens.val[:].tolist(), list(tmp_path.glob("tokens/val*"))) == (0, [], [])


def test_a_validation_file_replaces_the_hash_split(tmp_path, trained, documents, caplog):
    write_jsonl(tmp_path / "data" / "a.jsonl", documents[:500])
    held = write_jsonl(tmp_path / "data" / "held.jsonl", documents[498:])
    tokens = encoded(tmp_path, tokenizer_name=trained, train_file=tmp_path / "data", validation_file=held)
    assert (decoded(tokens.train, trained), decoded(tokens.val, trained)) == (documents[:498], documents[498:])
    assert "left out 2 training document(s) that are also held out" in caplog.text


def test_a_rerun_does_nothing_unless_the_output_is_damaged(tmp_path, trained, corpus):
    options = {"tokenizer_name": trained, "train_file": corpus}
    encode(tmp_path, **options)
    before = snapshot(tmp_path)
    assert encode(tmp_path, seed=1, val_fraction=0.001, dtype="uint16", **options).up_to_date
    for change in ({"shuffle": True}, {"prepend_bos": True}, {"split_seed": 1}, {"max_documents": 9}):
        with pytest.raises(TokenmillError, match="--overwrite_output_dir"):
            encode(tmp_path, **options, **change)
    with (tmp_path / "tokens" / "train.bin").open("r+b") as file:
        file.write(b"\xff")
    assert not encode(tmp_path, **options).up_to_date
    assert snapshot(tmp_path) == before


def test_load_tokens_slices_across_shards_and_pickles_small(tmp_path, trained, corpus):
    whole = encoded(tmp_path / "a", tokenizer_name=trained, train_file=corpus).train
    encode(tmp_path / "b", tokenizer_name=trained, train_file=corpus, shard_tokens=400)
    sharded, flat = tokenmill.load_tokens(tmp_path / "b").train, np.fromfile(tmp_path / "a/tokens/train.bin", "<u2")
    assert isinstance(whole[5:9], np.memmap)
    for where in (slice(None), slice(390, 2000), slice(-5, None), slice(3, 9000, 701), slice(None, None, -3), 999, -1):
        assert np.array_equal(sharded[where], flat[where])
    assert ids_of(sharded) == ids_of(whole)
    assert np.array_equal(sharded.document(-1), whole.document(whole.num_documents - 1))
    assert len(pickle.dumps(whole)) < 2000
    with pytest.raises(IndexError):
        sharded[len(flat)]
    with pytest.raises(TokenmillError, match=f"has {len(flat):,} tokens, and 1,000,000 are needed"):
        tokenmill.load_tokens(tmp_path / "a", min_train_tokens=10**6)


def test_load_tokens_refuses_what_is_not_whole(tmp_path, trained, corpus):
    folder = encode(tmp_path, tokenizer_name=trained, train_file=corpus).tokens_dir
    (folder / "train.bin").write_bytes(b"12")
    with pytest.raises(TokenmillError, match=r"train\.bin has 2 bytes"):
        tokenmill.load_tokens(folder)
    edit_json(folder / "meta.json", lambda meta: meta["splits"]["train"]["files"][0].update(path="../x"))
    with pytest.raises(TokenmillError, match="is damaged"):
        tokenmill.load_tokens(folder)
    edit_json(folder / "meta.json", lambda meta: meta.update(format_version=99))
    with pytest.raises(TokenmillError, match="newer tokenmill"):
        tokenmill.load_tokens(folder)


@pytest.mark.parametrize("pipeline", PIPELINES, ids=pipeline_id)
def test_long_documents_are_cut_where_no_id_changes(tmp_path, documents, monkeypatch, pipeline):
    texts = [
        " ".join([*documents[:10], *(text[:200] for text in EDGE_CASES)]),
        "It's\n\n a 's<s> b\n" * 30,
        "short",
        "語" * 100,
    ]
    options = {"train_file": write_jsonl(tmp_path / "a.jsonl", texts), "val_fraction": 0}
    train(tmp_path / "whole", vocab_size=500, special_tokens=["<s>"], eos_token="<s>", **options, **pipeline)
    set_limits(monkeypatch, stretch_bytes=7)
    train(tmp_path, vocab_size=500, special_tokens=["<s>"], eos_token="<s>", **options, **pipeline)
    assert (tmp_path / "merges.txt").read_bytes() == (tmp_path / "whole/merges.txt").read_bytes()
    tokens = encoded(tmp_path, append_eos=False, parse_special_tokens=True, **options)
    assert ids_of(tokens.train) == reference_ids(tmp_path / "tokenizer.json", texts, parse_special_tokens=True)
