import hashlib
import json
import shutil

import numpy as np
import pytest
from helpers import (
    edit_json,
    encode,
    failed_checks,
    is_held_out,
    make_documents,
    read_json,
    reference_ids,
    run_command,
    train,
    validate,
    write_jsonl,
)
from tokenizers.processors import TemplateProcessing


@pytest.fixture
def folder(tmp_path, trained):
    return shutil.copytree(trained, tmp_path / "out")


@pytest.fixture
def tokens(folder, corpus):
    return encode(folder, train_file=corpus, val_fraction=0.1).tokens_dir


def rewrite(tokens, name, dtype, change):
    """Change a file and its recorded checksum, as a faulty writer would."""
    old = hashlib.sha256((tokens / name).read_bytes()).hexdigest()
    values = np.fromfile(tokens / name, dtype)
    change(values)
    values.tofile(tokens / name)
    meta = tokens / "meta.json"
    meta.write_text(meta.read_text().replace(old, hashlib.sha256(values).hexdigest()))


def test_a_sound_folder_passes_and_the_figures_are_right(folder, tokens, corpus, documents):
    result = validate(folder, train_file=corpus)
    report, held = read_json(folder / "report.json"), [text for text in documents if is_held_out(text, 0.1)]
    count, size = sum(map(len, reference_ids(folder / "tokenizer.json", held))), len("".join(held).encode())
    assert result.passed
    assert (report["passed"], len(report["checks"]), report["info"]["fits_uint16"]) == (True, 20, True)
    assert report["domains"]["default"] == {
        "documents": len(held),
        "bytes": size,
        "tokens": count,
        "tokens_per_word": count / len(" ".join(held).split()),
        "bytes_per_token": size / count,
        "held_out": True,
        "held_out_detail": "held out by val_fraction 0.1",
    }


def test_whether_text_was_really_held_out(tmp_path, folder, corpus):
    def held_out(**options):
        return validate(folder, overwrite_output_dir=True, max_eval_documents=3, **options).domains["default"].held_out

    assert held_out(train_file=corpus, val_fraction=0.05)
    assert not held_out(train_file=corpus, val_fraction=0.2)
    assert not held_out(train_file=corpus, val_fraction=0.1, split_seed=1)
    assert not held_out(train_file=corpus, val_fraction=1e-9)
    assert held_out(validation_file=write_jsonl(tmp_path / "new.jsonl", ["new text"]))
    assert not held_out(validation_file=shutil.copy(corpus, tmp_path / "copy.jsonl"))


@pytest.mark.parametrize("options", [{"normalizer": "nfkc"}, {"add_prefix_space": True}])
def test_intended_changes_are_no_failure(tmp_path, corpus, options):
    train(tmp_path, train_file=corpus, vocab_size=400, **options)
    encode(tmp_path, train_file=corpus)
    assert not failed_checks(tmp_path, train_file=corpus, max_eval_documents=50)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "FacebookAI/roberta-base",
        "EleutherAI/pythia-70m",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
    ],
)
def test_published_tokenizers_pass(tmp_path, corpus, name):
    options = {"tokenizer_name": name, "train_file": corpus, "val_fraction": 0.05}
    encode(tmp_path, **options, **({"eos_token": "[SEP]"} if "uncased" in name else {}))
    checks = {check.name: check for check in validate(tmp_path, **options).checks}
    assert [check for check in checks.values() if not check.passed] == []
    moot = {
        "round_trip_tokenizers",
        "round_trip_transformers",
        "byte_coverage",
        "documents_decode",
        "reference_same_ids",
    }
    assert {key for key in checks if checks[key].status == "not_applicable"} <= moot
    assert checks["round_trip_tokenizers"].applies != name.startswith("google")


@pytest.mark.slow
@pytest.mark.parametrize("extended", [False, True])
def test_a_published_tokenizer_s_quirks_are_advice_until_they_touch_the_corpus(tmp_path, documents, extended):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"  # which has no token for the byte 4
    options = {"train_file": write_jsonl(tmp_path / "a.jsonl", documents), "val_fraction": 0.1}
    if extended:
        name = train(tmp_path / "extended", extend_tokenizer=name, vocab_size=49_200, **options).output_dir
    encode(tmp_path / "out", tokenizer_name=name, **options)
    result = validate(tmp_path / "out", tokenizer_name=name, **options)
    assert (result.passed, "byte_coverage" in [advice["topic"] for advice in result.figures["advice"]]) == (True, True)
    write_jsonl(tmp_path / "a.jsonl", [*documents, "a\x04b"])
    encode(tmp_path / "lossy", tokenizer_name=name, **options)
    assert "byte_coverage" in failed_checks(tmp_path / "lossy", tokenizer_name=name, **options)


def test_a_tokenizer_that_learned_nothing_fails(tmp_path, trained):
    train(tmp_path / "new", ["abc"], vocab_size=400)
    train(tmp_path / "extended", ["qz"], extend_tokenizer=trained, vocab_size=900)
    assert failed_checks(tmp_path / "new") == failed_checks(tmp_path / "extended") == {"learned_tokens"}


def drop_byte(config):
    config["model"]["vocab"]["<hole>"] = config["model"]["vocab"].pop("ā")  # byte 1


@pytest.mark.parametrize(
    ("file", "change", "check"),
    [
        ("tokenizer.json", lambda config: config.update(decoder=None), "round_trip_tokenizers"),
        ("tokenizer.json", drop_byte, "byte_coverage"),
        ("tokenizer.json", lambda config: config["model"]["vocab"].update({"ā": 40}), "ids_unique_and_dense"),
        ("tokenizer.json", lambda config: config["model"]["vocab"].update({"ā": 900}), "ids_unique_and_dense"),
        ("tokenizer.json", lambda config: config["model"]["merges"].append(["no", "pe!"]), "tokenizer_loads"),
        ("tokenizer.json", lambda config: config["model"]["merges"].reverse(), "tokenizer_files_agree"),
        ("tokenizer.json", lambda config: config.update(normalizer={"type": "Lowercase"}), "tokenizer_files_agree"),
        (
            "tokenizer.json",
            lambda config: config["added_tokens"].append(config["added_tokens"][0] | {"content": "in"}),
            "special_tokens",
        ),
        ("vocab.json", lambda vocab: vocab.update(a=vocab["b"], b=vocab["a"]), "tokenizer_files_agree"),
        ("training.json", lambda training: training.update(vocab_size=50257), "tokenizer_files_agree"),
        ("tokenizer_config.json", lambda config: config.update(eos_token="<gone>"), "special_tokens"),
        (
            "tokenizer_config.json",
            lambda config: config.update(tokenizer_class="BertTokenizer"),
            "round_trip_transformers",
        ),
        (
            "tokenizer_config.json",
            lambda config: config.update(tokenizer_class="Qwen2Tokenizer"),
            "transformers_same_ids",
        ),
    ],
)
def test_a_broken_tokenizer_fails_its_check(folder, file, change, check):
    edit_json(folder / file, change)
    assert check in failed_checks(folder)


TEMPLATE = json.loads(TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)]).__getstate__())
ROBERTA = {
    "type": "RobertaProcessing",
    "sep": ["</s>", 2],
    "cls": ["<s>", 1],
    "trim_offsets": True,
    "add_prefix_space": False,
}
PADDING = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None, "pad_type_id": 0}


@pytest.mark.parametrize(
    ("file", "values", "cause"),
    [
        (
            "tokenizer.json",
            {"post_processor": TEMPLATE | {"special_tokens": {"<s>": {"id": "<s>", "ids": [800], "tokens": ["<s>"]}}}},
            "post-processor in tokenizer.json has the id 800",
        ),
        (
            "tokenizer.json",
            {"post_processor": {"type": "Sequence", "processors": [ROBERTA]}},
            "gives '<s>' the id 1, and the vocabulary 0",
        ),
        ("tokenizer.json", {"padding": PADDING | {"pad_id": 9999, "pad_token": "<pad>"}}, "padding in tokenizer.json"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"7": {"content": "<s>"}}}, "gives '<s>' the id 7"),
        (
            "config.json",
            {"eos_token_id": [5, 50256], "pad_token_id": -1},
            "eos_token_id in config.json has the id 50256",
        ),
        ("generation_config.json", {"bos_token_id": 800}, "generation_config.json has the id 800"),
        ("new_tokens.json", {"new_tokens": {"799": [3, 801]}}, "new_tokens.json has the id 801"),
        ("tokenizer.tiktoken.json", {"special_tokens": {"<s>": 4}}, "gives '<s>' the id 4"),
    ],
)
def test_an_id_that_any_file_mentions_must_be_the_vocabulary_s(folder, file, values, cause):
    stored = read_json(folder / file) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(stored | values))
    checks = {check.name: check for check in validate(folder).checks}
    assert (checks["ids_in_vocabulary"].passed, cause in checks["ids_in_vocabulary"].detail) == (False, True)


@pytest.mark.parametrize("token_id", [40, 4_000_000_000])
def test_a_wrong_id_is_blamed_on_its_token_and_not_on_a_missing_byte(folder, token_id):
    edit_json(folder / "tokenizer.json", lambda config: config["model"]["vocab"].update({"ā": token_id}))
    failed = {check.name: check.detail for check in validate(folder).checks if not check.passed}
    assert "'ā'" in failed["ids_unique_and_dense"]
    assert "byte_coverage" not in failed


def test_a_missing_tokenizer_file_fails(folder):
    (folder / "merges.txt").unlink()
    assert failed_checks(folder) == {"tokenizer_files_agree"}


def test_a_flipped_bit_fails_the_checksums(folder, tokens):
    data = bytearray((tokens / "train.bin").read_bytes())
    data[0] ^= 1
    (tokens / "train.bin").write_bytes(data)
    assert failed_checks(folder) == {"token_file_checksums"}


@pytest.mark.parametrize("name", ["val.bin", "train.bin.index"])
def test_a_cut_or_missing_file_fails_the_sizes(folder, tokens, name):
    (tokens / name).write_bytes((tokens / name).read_bytes()[:-8])
    assert failed_checks(folder) == {"token_file_checksums", "token_file_sizes"}
    (tokens / name).unlink()
    assert failed_checks(folder) == {"token_file_checksums", "token_file_sizes"}


@pytest.mark.parametrize(
    ("name", "dtype", "change", "check"),
    [
        ("train.bin", "<u2", lambda ids: ids.put(1, 800), "token_id_range"),
        ("train.bin", "<u2", lambda ids: ids.put(-1, 99), "document_index"),
        ("train.bin", "<u2", lambda ids: ids.put(1, 5), "document_index"),
        ("train.bin.index", "<u8", lambda ends: ends.put(3, ends[3] - 1), "document_index"),
        ("train.bin.index", "<u8", lambda ends: ends.put(3, 0), "document_index"),
        ("train.bin.index", "<u8", lambda ends: ends.put(-1, ends[-2]), "document_index"),
        ("train.bin.index", "<u8", lambda ends: ends.put(0, 2**63 + 1), "document_index"),
    ],
)
def test_wrong_contents_fail_even_with_matching_checksums(folder, tokens, name, dtype, change, check):
    rewrite(tokens, name, dtype, change)
    assert failed_checks(folder) == {check}


def test_a_megatron_index_that_disagrees_with_itself_fails(folder, corpus):
    tokens = encode(folder, train_file=corpus, output_format="megatron").tokens_dir
    rewrite(tokens, "train.idx", "u1", lambda data: data.put(34, data[34] - 1))  # the first length, without its EOS
    assert failed_checks(folder) == {"document_index"}


def test_a_damaged_or_missing_meta_json_fails(folder, tokens):
    edit_json(tokens / "meta.json", lambda meta: meta["splits"]["val"].update(num_tokens=1))
    assert failed_checks(folder) == {"token_file_sizes"}
    (tokens / "meta.json").write_text("{")
    assert failed_checks(folder) == {"token_file_meta"}
    (tokens / "meta.json").unlink()
    assert failed_checks(folder) == {"token_file_meta"}


def test_token_files_from_another_tokenizer_fail(folder, tokens, corpus):
    train(folder, train_file=corpus, vocab_size=801, overwrite_output_dir=True)
    assert failed_checks(folder) == {"token_file_tokenizer"}


def test_documents_that_are_not_in_the_corpus_fail(tmp_path, folder, tokens):
    other = write_jsonl(tmp_path / "other.jsonl", make_documents(20, seed=3))
    assert failed_checks(folder, train_file=other) == {"documents_in_corpus"}


def test_no_verdict_is_reused(folder, tokens, capsys):
    words = ["--output_dir", str(folder), "--no_show_progress"]
    assert run_command("validate", words, "test") == 0
    assert "Not checked: that the token files hold the corpus" in capsys.readouterr().out
    (folder / "generation_config.json").write_text('{"eos_token_id": 800}')
    assert run_command("validate", words, "test") == 1
    assert "FAILED: ids_in_vocabulary" in capsys.readouterr().out
    assert read_json(folder / "report.json")["passed"] is False


def test_users_text_stays_text_in_the_terminal(folder, corpus, capsys):
    sources = f'[{{"name": "[/red]\\u001b[2J", "train_file": "{corpus}"}}]'
    assert run_command("validate", ["--output_dir", str(folder), "--sources", sources], "test") == 0
    out, err = capsys.readouterr()
    assert r"[/red]\x1b[2J" in out
    assert "\x1b[2J" not in out + err
