import os
import pty
import subprocess

import pytest
from helpers import command_line, run_command, run_ok, write_jsonl
from limits import set_limits


@pytest.mark.slow
def test_bars_are_drawn_on_a_terminal_and_never_in_a_log(tmp_path, corpus):
    command = command_line("train", train_file=corpus, vocab_size=300, output_dir=tmp_path / "a")
    assert not {"\r", "|"} & set(run_ok(command).stderr)
    reader, terminal = pty.openpty()
    command = command_line("train", train_file=corpus, vocab_size=300, output_dir=tmp_path / "b")
    subprocess.run(command, stderr=terminal, env=os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}, check=True)
    assert b"B/s" in os.read(reader, 1 << 16)


def test_a_log_gets_a_line_now_and_then(tmp_path, monkeypatch, caplog):
    set_limits(monkeypatch, log_every_seconds=0)
    corpus = write_jsonl(tmp_path / "a.jsonl", ["word " * 2000] * 200)
    assert run_command("train", ["--train_file", str(corpus), "--output_dir", str(tmp_path)], "test") == 0
    assert "Counting words: 2 of 2 MB." in caplog.messages
