"""What the first release left still opens and validates."""

import os
import shutil

import pytest
from helpers import ROOT, read_json, run_command, snapshot


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Its fingerprints hold the corpus's path, /proc/self/cwd/corpus.jsonl, and its modification time."""
    folder = shutil.copytree(ROOT / "tests/fixtures/version_1_run", tmp_path / "run")
    os.utime(folder / "corpus.jsonl", (0, 1_700_000_000))
    monkeypatch.chdir(folder)
    return folder


def test_its_output_validates_and_is_replaced_only_when_asked(stored, capsys):
    before = snapshot(stored)
    for name in ("train", "encode"):
        assert run_command(name, ["args.json"], "test") == 2
        assert "--overwrite_output_dir" in capsys.readouterr().err
    assert snapshot(stored) == before
    assert run_command("validate", ["args.json"], "test") == 0
    assert read_json(stored / "out/report.json")["passed"]
    assert run_command("encode", ["args.json", "--overwrite_output_dir"], "test") == 0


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
