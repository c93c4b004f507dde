"""Replacing output: whatever fails, and whoever is reading, the old is whole or the new is."""

import errno
import fcntl
import itertools
import os
import resource
import shutil

import numpy as np
import pytest
from helpers import (
    command_line,
    encode,
    encoded,
    ids_of,
    make_documents,
    run,
    run_ok,
    snapshot,
    train,
    validate,
    write_jsonl,
)

import tokenmill
from tokenmill import TokenmillError


@pytest.fixture
def options(trained, corpus):
    return {"tokenizer_name": trained, "train_file": corpus, "val_fraction": 0.1, "overwrite_output_dir": True}


def published(folder):
    return {name: digest for name, digest in snapshot(folder).items() if ".tokenmill" not in name}


@pytest.mark.parametrize("obstacle", ["train", "val", "val/val.ds/mine", "train/train.ds.index/mine"])
def test_something_in_the_way_is_named_and_nothing_is_lost(tmp_path, options, obstacle):
    folder = encode(tmp_path, **options).tokens_dir
    (folder / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (folder / obstacle).write_text("mine")
    before = published(tmp_path)
    with pytest.raises(TokenmillError, match=r"where a (file|folder) must go"):
        encode(tmp_path, output_format="datatrove", **options)
    assert published(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from then on"])
def test_a_swap_that_fails_at_any_step_loses_nothing(tmp_path, options, monkeypatch, lasting):
    options["max_documents"] = 40
    encode(tmp_path / "old", **options)
    encode(tmp_path / "new", output_format="datatrove", **options)
    old, new, folder = published(tmp_path / "old"), published(tmp_path / "new"), tmp_path / "out"

    def failing(function, steps, at):
        def step(*args, **more):
            number = next(steps)
            if number == at or (lasting and number > at):
                raise OSError(errno.EIO, "Input/output error")
            return function(*args, **more)

        return step

    outcomes = set()
    for at in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)
        with monkeypatch.context() as patch:
            steps = itertools.count()
            patch.setattr(shutil, "move", failing(shutil.move, steps, at))
            patch.setattr(os, "fsync", failing(os.fsync, steps, at))
            try:
                encode(folder, output_format="datatrove", **options)
                break
            except TokenmillError as error:
                is_untouched = "Earlier output is untouched" in str(error)
                outcomes.add(is_untouched)
                assert published(folder) == old if is_untouched else "run the same command to finish" in str(error)
        encode(folder, output_format="datatrove", **options)
        assert snapshot(folder) == new
    assert (at > 25, outcomes) == (True, {True, not lasting})


@pytest.mark.slow
@pytest.mark.parametrize("shard_tokens", [None, 10**6])
def test_megatron_trains_on_the_new_files_and_not_on_its_cache_of_the_old(tmp_path, options, full_python, shard_tokens):
    script = """
import sys, numpy as np, types
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
tokenizer = types.SimpleNamespace(vocab_size=800, eod=5, unique_identifiers={})
flags = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
config = GPTDatasetConfig(random_seed=0, sequence_length=16, tokenizer=tokenizer, **flags)
config.mock = False
data = IndexedDataset(sys.argv[1])
dataset = GPTDataset(data, sys.argv[1], np.arange(len(data), dtype=np.int32), None, Split.train, config)
print(len(dataset.document_index))
"""
    options |= {"output_format": "megatron", "shard_tokens": shard_tokens}
    prefix = tmp_path / "tokens" / ("train_00000" if shard_tokens else "train")
    encode(tmp_path, max_documents=50, **options)
    run_ok([full_python, "-c", script, prefix])
    assert any(prefix.glob("cache/*/*"))
    (prefix / "notes.txt").write_text("mine")
    documents = encode(tmp_path, **options).train_documents
    assert [path.name for path in prefix.iterdir()] == ["notes.txt"]
    assert int(run_ok([full_python, "-c", script, prefix]).stdout.splitlines()[-1]) == documents


@pytest.mark.parametrize("change", [{"shuffle": True}, {"max_documents": 100}, {"output_format": "npy"}])
def test_an_open_split_gives_the_old_ids_or_an_error(tmp_path, options, change):
    used, unused = (encoded(tmp_path, **options).train for _ in range(2))
    before = np.array(used)
    encode(tmp_path, **options, **change)
    assert np.array_equal(used, before)
    for read in (lambda: unused[:10], lambda: unused.document(0)):
        with pytest.raises(TokenmillError, match="has changed since it was opened"):
            read()


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["bin", "megatron"])
def test_many_shards_need_few_open_files(tmp_path, trained, output_format):
    options = {"tokenizer_name": trained, "train_file": write_jsonl(tmp_path / "a.jsonl", make_documents(300))}
    expected = ids_of(encoded(tmp_path / "whole", **options).train)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, limits[1]))
    try:
        split = encoded(tmp_path, shard_tokens=1, output_format=output_format, **options).train
        assert [ids.tolist() for ids in list(split.documents())] == expected
        assert split[:].tolist() == [token for ids in expected for token in ids]
        assert tokenmill.validate(tokenmill.ValidateArguments(output_dir=tmp_path, **options)).passed
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("name", "url", "message"),
    [
        ("output_dir", "odd://bucket/out", "no known kind of store"),
        ("tokens_dir", "odd:/bucket/out", "no known kind of store"),  # as pathlib spells it
        ("work_dir", "odd://bucket/out", "no known kind of store"),
        ("output_dir", "simplecache::odd://me/out", "chains file systems"),
        ("cache_dir", "odd://bucket/out", "is a URL, and must be local"),
    ],
)
def test_a_url_never_becomes_a_local_folder(tmp_path, trained, corpus, own_cache, monkeypatch, name, url, message):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(TokenmillError, match=message):
        tokenmill.encode_corpus(tokenmill.EncodeArguments(train_file=corpus, tokenizer_name=trained, **{name: url}))
    assert not any((tmp_path / "here").iterdir())


@pytest.mark.filterwarnings("ignore:flock")
def test_with_no_flock_a_dead_run_s_lock_is_named(tmp_path, corpus, monkeypatch):
    def missing(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", missing)
    lock = tmp_path / ".tokenmill-train/lock"
    lock.parent.mkdir()
    lock.write_text("4242\nanother-host\n")
    with pytest.raises(TokenmillError, match=f"remove {lock}"):
        train(tmp_path, train_file=corpus, vocab_size=300)
    lock.unlink()
    assert train(tmp_path, train_file=corpus, vocab_size=300).vocab_size == 300


def test_a_second_slurm_task_is_told_how_to_launch(tmp_path, corpus):
    (tmp_path / ".tokenmill-train").mkdir()
    with (tmp_path / ".tokenmill-train/lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        task = os.environ | {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}
        finished = run(command_line("train", train_file=corpus, output_dir=tmp_path), env=task)
    assert (finished.returncode, "srun --ntasks-per-node=1 torchrun" in finished.stderr) == (2, True)


def test_a_lock_on_a_file_that_was_just_replaced_is_no_lock(tmp_path, corpus, monkeypatch):
    """Between this run's open and its flock, one run finishes and removes the file, and another locks a new one."""
    lock, flock, others = tmp_path / ".tokenmill-train/lock", fcntl.flock, []

    def late(descriptor, operation):
        if not others and lock.exists() and os.path.samestat(os.fstat(descriptor), lock.stat()):
            lock.unlink()
            others.append(lock.open("w"))
            flock(others[0], fcntl.LOCK_EX)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", late)
    with pytest.raises(TokenmillError, match="Another run is writing"):
        train(tmp_path, train_file=corpus, vocab_size=300)
    others[0].close()


@pytest.mark.parametrize("again", ["train", "encode"])
def test_a_report_goes_when_its_subject_changes(tmp_path, corpus, again):
    options = {"train_file": corpus, "max_documents": 100, "overwrite_output_dir": True}
    train(tmp_path, vocab_size=300, **options)
    encode(tmp_path, **options)
    assert validate(tmp_path, **options).passed
    assert train(tmp_path, vocab_size=300, **options).up_to_date
    assert encode(tmp_path, **options).up_to_date
    assert len(list(tmp_path.glob("report.*"))) == 2
    train(tmp_path, vocab_size=320, **options) if again == "train" else encode(tmp_path, shuffle=True, **options)
    assert not list(tmp_path.glob("report.*"))
    (tmp_path / "report.html").write_text("mine")
    encode(tmp_path, output_format="npy", **options)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_output_dir_does_not_open_as_tokens_while_its_tokenizer_is_another(tmp_path, trained, corpus):
    tokens = len(encoded(tmp_path, train_file=corpus, tokenizer_name=trained).train)
    assert len(tokenmill.load_tokens(tmp_path).train) == tokens
    train(tmp_path, train_file=corpus, vocab_size=300)
    for opener in (tokenmill.load_tokens, tokenmill.TokenDataset):
        with pytest.raises(TokenmillError, match="encoded with another tokenizer"):
            opener(tmp_path)
    assert len(tokenmill.load_tokens(tmp_path / "tokens").train) == tokens
    encode(tmp_path, train_file=corpus, overwrite_output_dir=True)
    assert tokenmill.load_tokens(tmp_path).meta["vocab_size"] == 300
