"""Setups that are refused before any work is done."""

import pytest
from helpers import train

from tokenmill import TokenmillError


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
