"""Worker processes against a run on threads."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from faults import pose_as_another_release, watch_workers
from helpers import ROOT, encode, run_ok, snapshot, train, validate, write_jsonl
from limits import set_limits

from tokenmill import TokenmillError


@pytest.fixture
def processes(monkeypatch):
    """As on a machine with many cores and much text. Gives the workers that answered."""
    set_limits(monkeypatch, max_threads=1, min_bytes_for_processes=0)
    return watch_workers(monkeypatch)


@pytest.mark.slow
def test_processes_give_the_result_of_threads(tmp_path, job, processes):
    options = json.loads(job[0].read_text())
    shared = {"sources": options["sources"], "val_fraction": 0.1, "num_workers": 2}
    train(tmp_path, **shared, vocab_size=600, max_train_bytes=1_200_000)
    encode(tmp_path, **shared, shuffle=True, shard_tokens=200_000)
    assert snapshot(tmp_path) == job[1]
    assert len(processes) > 2
    assert validate(tmp_path, **shared).passed
    assert not any(Path("/proc", worker.split()[1]).exists() for worker in processes)


@pytest.mark.slow
def test_a_process_s_errors_and_log_reach_the_driver(tmp_path, trained, processes, caplog):
    (tmp_path / "a.csv").write_text("A title\n\nid,text\n1,fine\n2,not,fine\n")
    caplog.set_level("INFO")
    with pytest.raises(TokenmillError, match=r"a\.csv, line 5: 3 cell"):
        encode(tmp_path / "out", train_file=tmp_path / "a.csv", tokenizer_name=trained, num_workers=2)
    assert ("skipped 1 line(s) above the header" in caplog.text, len(processes)) == (True, 1)


MANY_CORES = """
import runpy, sys, pytest
sys.path.append("tests")
from limits import set_limits
set_limits(pytest.MonkeyPatch(), max_threads=1, min_bytes_for_processes=1)
runpy.run_module("tokenmill", run_name="__main__")
"""


@pytest.mark.slow
def test_worker_processes_end_quietly_and_never_outlive_their_parent(tmp_path, trained, job):
    words = ["encode", job[0], "--tokenizer_name", trained, "--num_workers", 2, "--output_dir"]
    command = [str(word) for word in (sys.executable, "-c", MANY_CORES, *words)]
    assert "leaked" not in run_ok([*command, tmp_path / "a"], cwd=ROOT).stderr
    with subprocess.Popen([*command, tmp_path / "b"], cwd=ROOT, stderr=subprocess.PIPE) as process:
        while not any((tmp_path / "b").rglob("*.data")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
        process.communicate(timeout=60)  # the pipe closes only once every worker has gone


@pytest.mark.slow
def test_processes_append_and_decontaminate_as_threads_do(tmp_path, trained, documents, processes):
    evaluation = write_jsonl(tmp_path / "quiz.jsonl", documents[::40])
    options = {"train_file": tmp_path / "data", "tokenizer_name": trained, "decontaminate": evaluation}
    options |= {"append": True, "deduplicate": True, "shard_tokens": 5000}
    for part in (0, 1):
        write_jsonl(tmp_path / f"data/{part}.jsonl", documents[part * 100 :][:200])
        for workers in (1, 2):
            result = encode(tmp_path / str(workers), num_workers=workers, **options)
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "2")
    assert processes
    assert result.sources["default"]["left_out"].keys() == {"contaminated", "duplicates"}
    assert validate(tmp_path / "2", train_file=tmp_path / "data", tokenizer_name=trained, num_workers=2).passed


@pytest.mark.slow
def test_a_worker_with_another_release_is_refused(tmp_path, trained, corpus, processes, monkeypatch):
    pose_as_another_release(monkeypatch)
    with pytest.raises(TokenmillError, match=r"and the driver 0\.0\.1\. Install the same one"):
        encode(tmp_path, train_file=corpus, tokenizer_name=trained, num_workers=2)
