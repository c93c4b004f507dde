import json

import pytest
from helpers import encode, make_documents, snapshot, train, write_jsonl


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """A JSON file that takes every kind of task, and what a local run makes of it."""
    folder = tmp_path_factory.mktemp("job")
    write_jsonl(folder / "dataset/train.jsonl", make_documents(1500, seed=1))
    sources = [
        {"name": "files", "weight": 3, "train_file": str(write_jsonl(folder / "a.jsonl", make_documents(6000)))},
        {"name": "dataset", "weight": 1, "dataset_name": str(folder / "dataset"), "cache_dir": str(folder / "cache")},
    ]
    shared = {"sources": sources, "val_fraction": 0.1}
    training, encoding = {"vocab_size": 600, "max_train_bytes": 1_200_000}, {"shuffle": True, "shard_tokens": 200_000}
    (folder / "args.json").write_text(json.dumps(shared | training | encoding | {"show_progress": False}))
    train(folder / "local", **shared, **training)
    encode(folder / "local", **shared, **encoding)
    return folder / "args.json", snapshot(folder / "local")
