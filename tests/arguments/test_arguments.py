import dataclasses
import io
import json
import re
import tomllib
from contextlib import redirect_stderr
from unittest import mock

import pytest
from helpers import ROOT, decoded, encoded, read_json, run_command

import tokenmill
from tokenmill import EncodeArguments, TokenmillError, TrainArguments, ValidateArguments

KINDS = {"train": TrainArguments, "encode": EncodeArguments, "validate": ValidateArguments}
SCRIPTS = dict(
    zip(KINDS.values(), zip(KINDS, ("train_tokenizer", "encode_corpus", "validate"), strict=True), strict=True)
)


def parse(*words, kind=TrainArguments):
    """Return the arguments with which a script calls its function, or raise the error that it prints."""
    name, function = SCRIPTS[kind]
    with mock.patch.object(tokenmill, function, side_effect=SystemExit) as job, redirect_stderr(io.StringIO()) as said:
        if run_command(name, list(map(str, words)), "test"):
            raise TokenmillError(said.getvalue())
    return job.call_args.args[0]


def vocabulary_of(folder, arguments):
    tokenmill.train_tokenizer(dataclasses.replace(arguments, train_file=None, output_dir=folder), dataset=["text"])
    return read_json(folder / "training.json")["vocabulary"]


@pytest.fixture
def json_file(tmp_path):
    def write(encoding="utf-8", **values):
        path = tmp_path / "args.json"
        path.write_text(json.dumps({"train_file": "a.txt"} | values), encoding)
        return path

    return write


def test_flags_override_the_json_file_and_sibling_keys_are_ignored(json_file):
    path = json_file(vocab_size=500, min_frequency=7, individual_digits=True, output_format="npy")
    arguments = parse(path, "--vocab-size", "6e2", "--individual_digits", "false", "--train_file", "b.txt")
    assert (arguments.vocab_size, arguments.min_frequency, arguments.individual_digits) == (600, 7, False)
    assert arguments.train_file == ["b.txt"]
    assert parse(path, kind=EncodeArguments).output_format == "npy"


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        *((name, value, EncodeArguments) for name, value in (("output_format", "BIN"), ("num_workers", "3"))),
        *((name, value, EncodeArguments) for name, value in (("shuffle", "No"), ("shuffle", 1), ("text_column", 2))),
        *((name, value, TrainArguments) for name, value in (("val_fraction", "1e-2"), ("max_train_bytes", "2e9"))),
        *((name, value, TrainArguments) for name, value in (("sweep_vocab_sizes", "300"), ("normalizer", "NFC"))),
    ],
)
def test_a_json_value_is_read_as_its_flag_would_be(json_file, name, value, kind):
    assert parse(json_file(**{name: value}), kind=kind) == parse(json_file(), f"--{name}", value, kind=kind)


@pytest.mark.parametrize("kind", KINDS.values())
def test_a_null_is_unset(json_file, kind):
    nulls = {field.name: None for field in dataclasses.fields(kind) if field.name != "train_file"}
    assert parse(json_file(**nulls), kind=kind) == parse(json_file(), kind=kind)


def test_the_values_of_a_source_are_read_as_flags_too(tmp_path, trained):
    (tmp_path / "a.txt").write_text("one\ntwo")
    (tmp_path / "b.jsonl").write_text('{"text": "other", "body": "three"}')
    sources = [
        {"name": 2024, "train_file": str(tmp_path / "a.txt"), "epochs": "2", "sample_by": "LINE"},
        {"name": "b", "train_file": str(tmp_path / "b.jsonl"), "text_column": None},
    ]
    tokens = encoded(tmp_path, tokenizer_name=trained, sources=sources, text_column="body", shuffle=False)
    assert (list(tokens.meta["sources"]), decoded(tokens.train, trained)) == (
        ["2024", "b"],
        ["one", "two"] * 2 + ["three"],
    )


def test_a_flag_at_its_default_value_still_overrides(json_file):
    assert parse(json_file(min_frequency=7), "--min_frequency", 2).min_frequency == 2


def test_a_repeated_list_flag_adds_up():
    assert parse("--train_file", "a", "b", "--train_file", "c").train_file == ["a", "b", "c"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_dashed_keys_are_read(json_file, encoding):
    assert parse(json_file(encoding, **{"vocab-size": 999})).vocab_size == 999


def test_a_string_in_a_list_field_is_one_item(tmp_path, json_file):
    vocabulary = vocabulary_of(tmp_path, parse(json_file(special_tokens="<|end|>", num_reserved_tokens=0)))
    assert (vocabulary["special_tokens"], vocabulary["roles"]) == (["<|end|>"], {"eos_token": "<|end|>"})


def test_no_args_file_is_loaded_unasked(tmp_path, monkeypatch):
    (tmp_path / "script.args").write_text("--vocab_size 999")
    monkeypatch.setattr("sys.argv", [str(tmp_path / "script.py")])
    assert parse("--train_file", "a").vocab_size is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"vocab_sise": 1}, "Did you mean vocab_size"),
        ({"individual_digits": "maybe"}, 'must be true or false, not "maybe"'),
        ({"vocab_size": "many"}, "whole number"),
        ({"vocab_size": True}, "whole number"),
        ({"vocab_size": 500.5}, "whole number"),
        ({"special_tokens": [True]}, "--special_tokens must be a list"),
        ({"special_tokens": [""]}, "empty value"),
        ({"engine": "fast"}, "one of auto, native, tokenizers"),
        ({"vocab_size": 280}, "at least 281"),
        ({"val_fraction": 1}, "under 1"),
        ({"val_fraction": float("nan")}, "must be a number"),
        ({"num_workers": 0}, "at least 1"),
        ({"max_token_length": 1}, "at least 2"),
        ({"dataset_name": "x"}, "not both"),
        ({"data_files": "x"}, "needs --dataset_name"),
        ({"val_fraction": 0.1, "validation_file": "v"}, "only one"),
        ({"split_pattern": "a", "pre_tokenizer": "gpt2"}, "not both"),
        ({"add_prefix_space": True, "pre_tokenizer": "cl100k"}, "only with"),
        ({"sample_by": "line", "document_separator": "x"}, "not both"),
        ({"text_encoding": "rot13"}, "no known encoding"),
        ({"delimiter": ";;"}, "one character"),
        ({"special_tokens": ["<s>", "<s>"]}, "twice"),
        ({"special_tokens": ["<|reserved_1|>"]}, "twice"),
        ({"special_tokens": ["é"]}, "collides"),
        ({"eos_token": "!"}, "collides"),
        ({"special_tokens": ["<é>"]}, "would not decode"),
        ({"sources": [{"name": "a", "train_file": "x"}]}, "cannot stand beside"),
    ],
)
def test_bad_values_are_refused(json_file, values, message):
    with pytest.raises(TokenmillError, match=message):
        parse(json_file(**values))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("[{", "not JSON"),
        ("[]", "list of objects"),
        ('[{"train_file": "x"}]', "entry 1: it has no name"),
        ('[{"name": "a"}]', "names no input"),
        ('[{"name": "a", "train_fiel": "x"}]', "Did you mean train_file"),
        ('[{"name": "a", "train_file": "x", "weight": 0}]', "above 0"),
        ('[{"name": "a", "train_file": "x"}, {"name": "a", "train_file": "y"}]', "Two sources"),
        ('[{"name": "a", "train_file": "x", "weight": 1}, {"name": "b", "train_file": "y"}]', "or to none"),
    ],
)
def test_bad_sources_are_refused(sources, message):
    with pytest.raises(TokenmillError, match=message):
        parse("--sources", sources)


def test_a_source_inherits_what_applies_to_it(tmp_path, trained):
    (tmp_path / "a.txt").write_text("one\ntwo")
    (tmp_path / "b.jsonl").write_text('{"body": "three", "own": "four"}')
    sources = [
        {"name": "a", "train_file": [str(tmp_path / "a.txt"), str(tmp_path / "b.jsonl")]},
        {"name": "b", "dataset_name": "json", "data_files": str(tmp_path / "b.jsonl"), "text_column": "own"},
    ]
    shared = {"text_column": "body", "sample_by": "paragraph", "shuffle": False}
    tokens = encoded(tmp_path, tokenizer_name=trained, sources=sources, **shared)
    assert decoded(tokens.train, trained) == ["one\ntwo", "three", "four"]


def test_roles_take_usual_names_and_named_ones_are_added_before_the_reserved(tmp_path):
    vocabulary = vocabulary_of(
        tmp_path,
        TrainArguments(train_file="a", special_tokens=["</s>", "<|bos|>"], pad_token="<p>", num_reserved_tokens=1),
    )
    assert vocabulary["special_tokens"] == ["</s>", "<|bos|>", "<p>", "<|reserved_1|>"]
    assert vocabulary["roles"] == {"eos_token": "</s>", "bos_token": "<|bos|>", "pad_token": "<p>"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vocab", "5"], "Did you mean --vocab_size"),
        (["--decontaminated"], "not an argument. See --help"),
        (["--learning_rate", "1"], "not an argument. See --help"),
        (["--shuffle"], "another script"),
        (["--vocab_size", "many"], "--vocab_size"),
        ([], "No corpus"),
        (["missing.json"], "must be a JSON file"),
        ([__file__], "line 1: not valid JSON"),
    ],
)
def test_a_bad_command_line_gets_one_line_and_exit_2(words, message, capsys):
    assert run_command("train", words, "test") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("name", KINDS)
def test_every_field_is_in_the_help_and_the_docs(name, capsys):
    assert run_command(name, ["--help"], "test") == 0
    shown, manual = capsys.readouterr().out, (ROOT / "docs" / "arguments.md").read_text("utf-8")
    first = re.findall(r"^  --(\w+)", shown.partition("Common arguments:")[2].partition("\n\n")[0], re.MULTILINE)
    assert (sorted(first), shown.count(":\n", 0, shown.index("Common"))) == (sorted(KINDS[name].common), 1)
    for field in dataclasses.fields(KINDS[name]):
        assert f"--{field.name} " in shown
        assert f"`{field.name}`" in manual
        assert field.metadata["help"]


def test_the_docs_tables_are_up_to_date():
    from tools.write_argument_docs import PAGE, page

    assert PAGE.read_text("utf-8") == page(), "run tools/write_argument_docs.py"


@pytest.mark.parametrize("recipe", sorted((ROOT / "args").glob("*.json")), ids=lambda path: path.name)
@pytest.mark.parametrize("kind", KINDS.values())
def test_every_recipe_drives_every_script(recipe, kind):
    assert parse(recipe, kind=kind).val_fraction > 0


def test_the_args_package_exports_the_dataclasses():
    import args

    assert args.TrainArguments is TrainArguments


def test_requirements_txt_is_in_step_with_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if re.match(r"\w", line)]
    assert sorted(listed) == sorted(project["dependencies"] + project["optional-dependencies"]["distributed"])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("train", "tokenizer_name"),
        ("train", "tokens_dir"),
        ("encode", "max_document_chars"),
        ("validate", "max_document_chars"),
    ],
)
def test_what_a_script_has_no_use_for_is_refused_as_a_flag_alone(json_file, name, key):
    with pytest.raises(TokenmillError, match=f"--{key} belongs to another script"):
        parse("--train_file", "a", f"--{key}", 100, kind=KINDS[name])
    value = 100 if key == "max_document_chars" else "shared"
    assert getattr(parse(json_file(**{key: value}), kind=KINDS[name]), key) == value


@pytest.mark.parametrize(
    "words",
    [
        ["--text_column", "title", "--text-column", "body"],
        ["--vocab_size=500", "--vocab_size", "600"],
        ["--show_progress", "--no_show_progress"],
        ["--individual_digits", "--individual_digits", "false"],
    ],
)
def test_a_flag_with_two_values_is_refused(words):
    with pytest.raises(TokenmillError, match="is given twice"):
        parse("--train_file", "a", *words)
    assert parse("--train_file", "a", "--seed", 1, "--seed", 1).seed == 1


@pytest.mark.parametrize(
    ("function", "given", "message"),
    [
        ("train_tokenizer", iter(["text"]), "takes TrainArguments first, not list_iterator.*dataset="),
        ("encode_corpus", TrainArguments(), "takes EncodeArguments first, not TrainArguments"),
        ("validate", {"output_dir": "out"}, "takes ValidateArguments first, not dict"),
        ("load_tokens", ["a", "b"], "one folder, not list"),
        ("load_tokens", __file__, "is a file"),
    ],
)
def test_a_function_that_is_given_the_wrong_thing_says_what_it_takes(function, given, message):
    with pytest.raises(TokenmillError, match=message):
        getattr(tokenmill, function)(given)
