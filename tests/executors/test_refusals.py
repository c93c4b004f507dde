"""Setups that are refused before any work is done."""

import pytest
from helpers import train

from tokenmill import TokenmillError
from tokenmill.executors import processes


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"WORLD_SIZE": "2", "RANK": "1"}, {"executor": "accelerate"}, r"ranks needs accelerate.*\[distributed\]"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, {"executor": "ray"}, "Run the script once"),
        ({}, {"ray_address": "auto"}, r"needs ray.*\[ray\]"),
        ({}, {"ray_address": "auto", "executor": "local"}, "has no use"),
    ],
)
def test_no_process_does_the_job_alone_by_mistake(tmp_path, corpus, monkeypatch, variables, options, message):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TokenmillError, match=message):
        train(tmp_path / "out", train_file=corpus, **options)
    assert not (tmp_path / "out").exists()


def test_a_worker_with_another_release_is_refused_before_it_opens_the_task(tmp_path):
    packed = processes.PackedTask("0.0.1", "", tmp_path, "", b"")
    assert "Install the same one" in str(processes.run_packed(packed, b"", "worker").error)
