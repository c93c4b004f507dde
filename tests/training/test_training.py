import json
import random

import pytest
from helpers import (
    EDGE_CASES,
    PIPELINES,
    is_held_out,
    make_documents,
    pipeline_id,
    read_json,
    reference_ids,
    run_ok,
    snapshot,
    train,
    write_jsonl,
)
from limits import set_limits
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer

from tokenmill import TokenmillError

FILES = ("vocab.json", "merges.txt", "tokenizer.json")


def files(folder):
    return [(folder / name).read_bytes() for name in FILES]


def library_files(folder, documents, vocab_size):
    tokenizer = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|startoftext|>", "<|pad|>", "<|im_start|>", "<|im_end|>"]
    special += [f"<|reserved_{i}|>" for i in range(1, 21)]
    tokenizer.train_from_iterator(documents, vocab_size=vocab_size, special_tokens=special, show_progress=False)
    folder.mkdir()
    tokenizer.save_model(str(folder))
    tokenizer.save(str(folder / "tokenizer.json"))
    return files(folder)


def test_defaults_give_the_library_s_own_files(tmp_path, corpus, documents, small_chunks):
    assert train(tmp_path / "ours", train_file=corpus).engine == "native"
    assert files(tmp_path / "ours") == library_files(tmp_path / "theirs", documents, 50257)


def test_the_all_library_path(tmp_path, corpus, documents):
    options = {"dataset_name": "json", "data_files": corpus, "cache_dir": tmp_path / "cache", "engine": "tokenizers"}
    assert train(tmp_path / "ours", vocab_size=700, **options).engine == "tokenizers"
    assert files(tmp_path / "ours") == library_files(tmp_path / "theirs", documents, 700)


@pytest.mark.parametrize("options", [*PIPELINES, {"max_token_length": 3, "min_frequency": 9}], ids=pipeline_id)
def test_both_engines_write_the_same_bytes_and_transformers_agrees(tmp_path, corpus, options):
    for engine in ("native", "tokenizers"):
        train(tmp_path / engine, train_file=corpus, vocab_size=900, engine=engine, **options)
    folder = tmp_path / "native"
    assert files(folder) == files(tmp_path / "tokenizers")
    auto, texts = AutoTokenizer.from_pretrained(folder), list(EDGE_CASES)
    ids = auto(texts)["input_ids"]
    assert ids == reference_ids(folder / "tokenizer.json", texts)
    if not options.keys() & {"normalizer", "add_prefix_space"}:
        assert [auto.decode(row) for row in ids] == texts


def test_transformers_knows_the_roles(trained):
    auto = AutoTokenizer.from_pretrained(trained)
    roles = (auto.eos_token, auto.bos_token, auto.pad_token, auto.unk_token, auto.mask_token)
    assert roles == ("<|endoftext|>", "<|startoftext|>", "<pad>", "<unk>", "<mask>")
    assert (len(auto), sorted(auto.all_special_ids)) == (800, list(range(32)))


def test_markup_in_ordinary_text_gets_no_control_id_by_default(tmp_path, corpus):
    train(tmp_path, train_file=corpus, vocab_size=400)
    auto = AutoTokenizer.from_pretrained(tmp_path)
    assert not set(auto("<s>old</s> [U1] <cls> <nl> <pad> <unk> <mask> <tab>")["input_ids"]) & set(auto.all_special_ids)
    assert (auto.eos_token, auto.bos_token, auto.pad_token) == ("<|endoftext|>", "<|startoftext|>", "<|pad|>")


def test_transformers_4_gives_the_same_ids(tmp_path, corpus, transformers4_python):
    script = """
import json, sys, transformers
assert transformers.__version__.startswith("4.57")
texts, loaded = json.load(sys.stdin), map(transformers.AutoTokenizer.from_pretrained, sys.argv[1:])
print(json.dumps([[auto(texts)["input_ids"], auto.eos_token, auto.model_max_length] for auto in loaded]))
"""
    folders = [tmp_path / pipeline_id(options) for options in PIPELINES]
    for folder, options in zip(folders, PIPELINES, strict=True):
        train(folder, train_file=corpus, vocab_size=600, model_max_length=77, **options)
    found = json.loads(run_ok([transformers4_python, "-c", script, *folders], input=json.dumps(EDGE_CASES)).stdout)
    expected = [reference_ids(folder / "tokenizer.json", list(EDGE_CASES)) for folder in folders]
    assert found == [[ids, "<|endoftext|>", 77] for ids in expected]


def test_max_token_length_admits_exactly_that_many_bytes(tmp_path, corpus):
    train(tmp_path, train_file=corpus, vocab_size=900, max_token_length=4)
    assert max(len(token) for token, i in read_json(tmp_path / "vocab.json").items() if i >= 25) == 4


def test_held_out_documents_are_not_trained_on(tmp_path, corpus, documents):
    kept = [text for text in documents if not is_held_out(text, 0.3, seed=5)]
    result = train(tmp_path / "ours", train_file=corpus, vocab_size=700, val_fraction=0.3, split_seed=5)
    assert (result.num_documents, result.num_bytes) == (len(kept), len("".join(kept).encode()))
    assert files(tmp_path / "ours") == library_files(tmp_path / "theirs", kept, 700)


def test_max_document_chars_cuts_after_the_split_is_decided(tmp_path, corpus, documents):
    kept = [text[:150] for text in documents if not is_held_out(text, 0.3)]
    train(tmp_path / "ours", train_file=corpus, vocab_size=700, val_fraction=0.3, max_document_chars=150)
    assert files(tmp_path / "ours") == library_files(tmp_path / "theirs", kept, 700)


@pytest.mark.parametrize("individual_digits", [False, True])
@pytest.mark.parametrize("pattern", [r" ?[a-z]+|[0-9]{2}", r"(?=[A-Z ])", r"[^\n]{1,9}|\n+$"])
def test_any_split_pattern_trains_natively_with_the_reference_s_merges(tmp_path, corpus, pattern, individual_digits):
    options = {"train_file": corpus, "split_pattern": pattern, "individual_digits": individual_digits}
    assert train(tmp_path / "a", vocab_size=700, sweep_vocab_sizes=[500], **options).engine == "native"
    train(tmp_path / "b", vocab_size=500, engine="tokenizers", **options)
    train(tmp_path / "c", vocab_size=700, engine="tokenizers", **options)
    train(tmp_path / "d", train_file=corpus, vocab_size=700, extend_tokenizer=tmp_path / "b")
    swept, small, large, native, extended = (
        (tmp_path / name / "tokenizer.json").read_bytes() for name in ("a/sweep/500", "b", "c", "a", "d")
    )
    assert swept == small
    assert native == large == extended


def test_a_pattern_that_is_not_native_is_cut_by_the_library_and_merged_by_the_kernels(tmp_path, corpus, caplog):
    caplog.set_level("INFO")
    options = {"train_file": corpus, "vocab_size": 400, "split_pattern": r"(\w)\1|\W", "normalizer": "nfkc"}
    assert train(tmp_path / "auto", **options).engine == "native"
    assert train(tmp_path / "library", engine="tokenizers", **options).engine == "tokenizers"
    assert files(tmp_path / "auto") == files(tmp_path / "library")
    assert "because its pattern has a back-reference" in caplog.text
    with pytest.raises(TokenmillError, match="--engine native cannot"):
        train(tmp_path, train_file=corpus, split_pattern=r"(\w)\1|\W", engine="native")
    with pytest.raises(TokenmillError, match="not a valid regex"):
        train(tmp_path, train_file=corpus, split_pattern="(")


def test_the_reference_s_overflow_stops_the_run(tmp_path, corpus, monkeypatch):
    set_limits(monkeypatch, max_pair_count=1000)
    with pytest.raises(TokenmillError, match="can overflow"):
        train(tmp_path, train_file=corpus, vocab_size=300, engine="tokenizers")


@pytest.mark.parametrize("engine", ["native", "tokenizers"])
def test_a_special_token_that_is_also_learned_is_an_error(tmp_path, engine):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["the\nthe\nthe"])
    with pytest.raises(TokenmillError, match="'the' collides"):
        train(tmp_path / "out", train_file=corpus, special_tokens=["the"], engine=engine)
    assert not (tmp_path / "out" / "tokenizer.json").exists()


@pytest.mark.parametrize("engine", ["native", "tokenizers"])
def test_a_bad_record_stops_either_engine(tmp_path, engine):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": 7}\n')
    with pytest.raises(TokenmillError, match="line 2"):
        train(tmp_path / "out", train_file=tmp_path / "a.jsonl", engine=engine)
    assert not (tmp_path / "out").exists()


def test_a_small_corpus_warns_and_records_the_real_size(tmp_path, caplog):
    result = train(tmp_path, train_file=write_jsonl(tmp_path / "a.jsonl", ["ab ab"]))
    assert result.vocab_size == read_json(tmp_path / "training.json")["vocab_size"] == 25 + 256 + 1
    assert "cannot fill the vocabulary: it has 282" in caplog.text
    assert "No training document holds a newline" in caplog.text


@pytest.mark.slow
def test_a_10_mb_word_trains_and_encodes(tmp_path):
    """A quadratic loop would take hours here; benchmarks/ has the timings."""
    from helpers import decoded, encoded

    word = "".join(random.Random(0).choices("acgt", k=5_000_000)) + "a" * 5_000_000
    corpus = write_jsonl(tmp_path / "a.jsonl", [word])
    assert train(tmp_path, train_file=corpus, vocab_size=1000).vocab_size == 1000
    assert decoded(encoded(tmp_path, train_file=corpus, val_fraction=0).train, tmp_path) == [word]


def test_a_rerun_does_nothing_and_a_change_needs_the_flag(tmp_path):
    corpus, out = write_jsonl(tmp_path / "a.jsonl", make_documents(50)), tmp_path / "out"
    train(out, train_file=corpus, vocab_size=400)
    before = snapshot(out)
    assert train(out, train_file=corpus, vocab_size=400, num_workers=3, seed=1, engine="tokenizers").up_to_date
    for change in ({"vocab_size": 401}, {"vocab_size": 400, "val_fraction": 0.1}):
        with pytest.raises(TokenmillError, match="--overwrite_output_dir"):
            train(out, train_file=corpus, **change)
    write_jsonl(corpus, make_documents(50, seed=1))
    with pytest.raises(TokenmillError, match="--overwrite_output_dir"):
        train(out, train_file=corpus, vocab_size=400)
    assert snapshot(out) == before
    assert not train(out, train_file=corpus, vocab_size=400, overwrite_output_dir=True).up_to_date


def test_an_edited_or_foreign_tokenizer_is_not_replaced_unasked(tmp_path, corpus):
    (tmp_path / "vocab.json").write_text("mine")
    with pytest.raises(TokenmillError, match=r"vocab\.json exists"):
        train(tmp_path, train_file=corpus, vocab_size=300)
    train(tmp_path, train_file=corpus, vocab_size=300, overwrite_output_dir=True)
    (tmp_path / "merges.txt").unlink()
    assert not train(tmp_path, train_file=corpus, vocab_size=300).up_to_date
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "mine"}')
    with pytest.raises(TokenmillError, match="has changed"):
        train(tmp_path, train_file=corpus, vocab_size=300)
