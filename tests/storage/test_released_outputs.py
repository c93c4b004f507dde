"""What 4f863cb wrote opens whole and validates: origins, masks, packed rows, Parquet, OLMo and an adapted tokenizer.

`arguments.json` in the fixture has each folder's arguments, and `contents.json` what that release read back.
"""

import shutil

import pytest
from helpers import ROOT, ids_of, read_json, validate

import tokenmill

FIXTURE = ROOT / "tests/fixtures/version_1_full"
ARGUMENTS = read_json(FIXTURE / "arguments.json")
CONTENTS = read_json(FIXTURE / "contents.json")
READING = ("tokenizer_name", "train_file", "sources", "messages_column", "id_column")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored"))


@pytest.mark.parametrize("name", CONTENTS)
def test_token_files_open_whole(name):
    tokens = tokenmill.load_tokens(name)
    for split, stored in ((tokens.train, CONTENTS[name]["train"]), (tokens.val, CONTENTS[name]["val"])):
        origins = map(split.origin, range(split.num_documents))
        assert stored == {
            "ids": ids_of(split),
            "mask": None if split.loss_mask is None else "".join(map(str, split.loss_mask[:].astype(int))),
            "rows": [split.row(row).stop for row in range(split.num_rows)],
            "origins": [[origin.source, origin.file, origin.line, origin.id] for origin in origins],
        }


@pytest.mark.parametrize("name", CONTENTS)
def test_token_files_are_proved_with_the_arguments_that_made_them(name):
    reading = {key: value for key, value in ARGUMENTS[name].items() if key in READING}
    result = validate("report", tokens_dir=name, **reading)
    assert [check for check in result.checks if not check.passed] == []
    assert "documents_in_corpus" in [check.name for check in result.checks]


def test_an_extended_tokenizer_validates():
    assert validate("extended", train_file="corpus/texts.jsonl").passed
    assert tokenmill.Tokenizer.from_pretrained("extended").vocab_size == 276
