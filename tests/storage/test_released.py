"""A rerun finds what the release of format version 1 left, and takes it as its own."""

import os
import shutil

import pytest
from helpers import ROOT, edit_json, read_json, snapshot

from tokenmill.cli.commands import run_command


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Its fingerprints hold the corpus's path, /proc/self/cwd/corpus.jsonl, and its modification time."""
    folder = shutil.copytree(ROOT / "tests/fixtures/version_1_run", tmp_path / "run")
    os.utime(folder / "corpus.jsonl", (0, 1_700_000_000))
    monkeypatch.chdir(folder)
    return folder


def test_its_output_is_up_to_date_and_validates(stored, capsys):
    before = snapshot(stored)
    for name in ("train", "encode"):
        assert run_command(name, ["args.json"], "test") == 0
        assert "Nothing to do" in capsys.readouterr().out
    assert snapshot(stored) == before
    assert run_command("validate", ["args.json"], "test") == 0
    assert read_json(stored / "out/report.json")["passed"]


def test_its_word_counts_are_reused(stored, capsys):
    assert run_command("train", ["args.json", "--vocab_size", "265", "--overwrite_output_dir"], "test") == 0
    assert "Reusing the stored word counts" in capsys.readouterr().err


def test_the_same_arguments_still_give_the_same_files(stored):
    for name in ("train", "encode"):
        assert run_command(name, ["args.json", "--output_dir", "again"], "test") == 0
    old, new = snapshot(stored / "out"), snapshot(stored / "again")
    names = [
        name for name in old if not name.startswith(("word_counts", "report", "training.json", "tokens/meta.json"))
    ]
    assert [new[name] for name in names] == [old[name] for name in names]
    old_meta, new_meta = (read_json(stored / name / "tokens/meta.json") for name in ("out", "again"))
    assert old_meta["sources"]["default"].items() <= new_meta["sources"]["default"].items()
    assert [key for key in old_meta if old_meta[key] != new_meta[key]] == ["fingerprint", "sources"]


def test_output_that_it_may_have_got_wrong_is_made_again_unasked(stored, capsys, monkeypatch):
    monkeypatch.setattr("tokenmill.encoding.version_1.was_read_rightly", lambda plan: False)
    assert run_command("encode", ["args.json"], "test") == 0
    assert "It is made again" in capsys.readouterr().err
    edit_json(stored / "args.json", lambda values: values.update(seed=1))
    assert run_command("encode", ["args.json"], "test") == 2
